"""The forms of speculative decoding that are refused as the configuration is built."""

import pytest
from vllm.engine.arg_utils import EngineArgs

from support import engines, models, spec_decode

pytestmark = pytest.mark.vllm

NEWEST = pytest.mark.releases(">=0.35")


def configure(shape, folder, **changes):
    model = models.tiny(shape, folder)
    engines.preload(model)
    config = spec_decode.NGRAM | changes
    arguments = EngineArgs(model=model, skip_tokenizer_init=True, speculative_config=config)
    return arguments.create_engine_config()


@pytest.mark.parametrize(
    ("shape", "changes", "message"),
    [
        ("llama", dict(num_speculative_tokens=33), "33 drafts a step. Set .* to 32 or less"),
        pytest.param(
            "qwen3-next", {}, "recurrent layers on this vLLM", marks=pytest.mark.releases("<0.34")
        ),
        pytest.param("llama", dict(method="suffix"), "by suffix. Take one of", marks=NEWEST),
        pytest.param(
            "llama",
            dict(rejection_sample_method="block"),
            "rejection_sample_method=block. Leave rejection_sample_method out",
            marks=NEWEST,
        ),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, shape, changes, message):
    with pytest.raises(ValueError, match=message):
        configure(shape, tmp_path, **changes)
