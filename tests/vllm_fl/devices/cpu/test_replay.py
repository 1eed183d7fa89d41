"""Steps that the CPU replays follow transformers, also once the model has changed.

The prompts repeat, so a prefix cache that outlived the change would show too.
"""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import engines, logprob_checks, models
from support.releases import NEWEST
from vllm_fl.support import releases

pytestmark = pytest.mark.engine


def answers(llm, seed):
    """Enough steps of one token and of three for a recording, and then some."""
    batches = models.random_prompts(30, seed=seed), models.random_prompts(3, 20, 70, seed=seed)
    found = (engines.generate(llm, batch, logprob_checks.params(24)) for batch in batches)
    return logprob_checks.answers([request for some in found for request in some])


@pytest.mark.parametrize(
    "shape", ["llama", *(pytest.param(s, marks=pytest.mark.nightly) for s in ("qwen2", "gemma3"))]
)
def test_it_follows_transformers(tmp_path, shape):
    # The new weights would not fit the old ones' dtype.
    old = models.tiny(shape, tmp_path / "old", 0, torch.bfloat16, hidden_size=256)
    new = models.tiny(shape, tmp_path / "new", 1, hidden_size=256)
    with engines.running_tiny(old, **logprob_checks.OPTIONS) as llm:
        logprob_checks.assert_follows(
            answers(llm, 0) + answers(llm, 1), models.Reference(old).logits
        )
        assert llm.collective_rpc("probe_graphs") == [2]
        assert llm.collective_rpc("probe_dtypes") == [["torch.bfloat16"]]
        if releases.is_in(">=0.16"):
            llm.collective_rpc("reload_weights")
            logprob_checks.assert_follows(answers(llm, 0), models.Reference(old).logits)
            assert llm.collective_rpc("probe_dtypes") == [["torch.bfloat16"]]
        for model, moved in [(new, False), (old, True)]:
            llm.collective_rpc("probe_load", args=(model, moved))
            logprob_checks.assert_follows(answers(llm, 0), models.Reference(model).logits)
            assert llm.collective_rpc("probe_graphs") == [2]
        assert answers(llm, 0)[-1].cached, "a call that only reads has dropped the prefix cache"

        without_mlp = models.Reference(old)
        without_mlp.model.model.layers[0].mlp.down_proj.weight.data.zero_()
        for how in ("hook", "layer"):
            llm.collective_rpc("probe_steer", args=(how,))
            logprob_checks.assert_follows(answers(llm, 0), without_mlp.logits)
            assert llm.collective_rpc("probe_calls")[0] >= 2 * 24
            llm.collective_rpc("probe_steer", args=("undo",))
            logprob_checks.assert_follows(answers(llm, 0), models.Reference(old).logits)
            assert llm.collective_rpc("probe_graphs") == [2]

        if releases.is_in(">=0.16"):
            llm.collective_rpc("reload_weights", kwargs=dict(weights_path=new))
            tensors = load_file(f"{old}/model.safetensors")
            kept = {name: x.clone() for name, x in tensors.items() if name != "model.norm.weight"}
            save_file(kept, f"{old}/model.safetensors")
            with pytest.raises(Exception, match=r"lacks model.norm.weight; no weight has changed"):
                llm.collective_rpc("reload_weights", kwargs=dict(weights_path=old))
            logprob_checks.assert_follows(answers(llm, 0), models.Reference(new).logits)


@pytest.mark.nightly(also_in_ci=[NEWEST])
def test_one_recording_serves_decodes_and_the_chunks_of_a_prefill(tmp_path):
    model = models.tiny("llama", tmp_path, hidden_size=256)
    with engines.running_tiny(model, max_num_seqs=12, max_num_batched_tokens=12) as llm:
        found = []
        for lengths, steps in [([250], 1), ([1] * 12, 8), ([249], 1)]:
            prompts = models.random_prompts(*lengths, seed=len(found))
            found += engines.generate(llm, prompts, logprob_checks.params(steps))
            assert llm.collective_rpc("probe_graphs") == [1]
    logprob_checks.assert_follows(logprob_checks.answers(found), models.Reference(model).logits)


@pytest.mark.nightly
def test_enforce_eager_turns_it_off(tmp_path):
    with engines.running_tiny(
        models.tiny("llama", tmp_path), enforce_eager=True, **logprob_checks.OPTIONS
    ) as llm:
        answers(llm, 0)
        assert llm.collective_rpc("probe_graphs") == [0]
