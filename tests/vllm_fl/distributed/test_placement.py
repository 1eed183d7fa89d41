"""What an assignment of devices means on the CPU, which its workers share."""

import pytest
from vllm.engine.arg_utils import EngineArgs

from support import engines, models
from vllm_fl import _log
from vllm_fl.distributed import placement

pytestmark = [pytest.mark.vllm, pytest.mark.releases(">=0.24")]


def test_device_ids_have_no_effect_and_a_line_says_so(tmp_path, capfd):
    _log.warning_once.cache_clear()
    model = models.tiny("llama", tmp_path)
    engines.preload(model)
    config = EngineArgs(model, skip_tokenizer_init=True, device_ids=[4]).create_engine_config()
    assert capfd.readouterr().err.count("--device-ids has no effect on the CPU") == 1
    assert [placement.claim(rank, config.parallel_config) for rank in (0, 1)] == [0, 1]
