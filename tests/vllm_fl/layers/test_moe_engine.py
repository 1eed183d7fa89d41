"""MoE models run with no flag, through our router, and give transformers' tokens."""

import pytest

from patchkit import Engine, Patch, PatchSet, Replace
from support import engines, models
from support.releases import NEWEST
from vllm_fl_patches import PATCHES

pytestmark = pytest.mark.engine

PROMPTS = models.random_prompts(3, 20, 45)
STEPS = 24
ROUTERS = {"moonlight": "topk_routing", "deepseek": "grouped_topk", "qwen3-moe": "topk_routing"}


def routers(llm):
    """A routing kernel is chosen at its first call, so one that is listed has run."""
    by_rank = llm.collective_rpc("probe_operators")
    assert all(choices == by_rank[0] for choices in by_rank)
    return {choice["op"] for choice in by_rank[0]} & set(ROUTERS.values())


@pytest.mark.parametrize(
    ("shape", "ranks"),
    [
        pytest.param("moonlight", 1, marks=pytest.mark.nightly(also_in_ci=["0.13.0"])),
        pytest.param("deepseek", 1, marks=pytest.mark.nightly(also_in_ci=["0.13.0", "0.20.2"])),
        pytest.param("qwen3-moe", 1, marks=pytest.mark.nightly(also_in_ci=["0.20.2", NEWEST])),
        pytest.param("moonlight", 2, marks=pytest.mark.nightly(also_in_ci=["0.20.2"])),
        pytest.param("deepseek", 2, marks=pytest.mark.nightly),
        pytest.param("qwen3-moe", 2, marks=pytest.mark.nightly),
    ],
)
def test_tokens_equal_transformers(tmp_path, shape, ranks):
    model = models.tiny(shape, tmp_path)
    with engines.running_tiny(model, tensor_parallel_size=ranks) as llm:
        assert engines.greedy(llm, PROMPTS, STEPS) == models.Reference(model).greedy(PROMPTS, STEPS)
        assert routers(llm) == {ROUTERS[shape]}


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_disabling_the_patch_restores_vllms_router(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHKIT_DISABLE", "moe.grouped-topk*")
    model = models.tiny("deepseek", tmp_path)
    with engines.running_tiny(model) as llm:
        assert engines.greedy(llm, PROMPTS, STEPS) == models.Reference(model).greedy(PROMPTS, STEPS)
        assert routers(llm) == set()


def broken_routing(self, hidden_states, router_logits, indices_type, *, input_ids=None):
    """What a plugin once installed: vLLM has a closure of nearly this name, and no method."""
    if self._valid_grouping(router_logits):
        return router_logits.topk(self.top_k)


@pytest.mark.releases(">=0.15")
def test_a_router_that_calls_a_missing_method_is_refused(tmp_path):
    (target,) = PATCHES["moe.grouped-topk-router"].targets
    broken = Patch(id="broken", target=str(target), change=Replace(broken_routing), why="A bug.")
    engine = Engine(PatchSet(name="other-plugin", host="vllm", patches=[broken]))
    model = models.tiny("deepseek", tmp_path)
    engines.preload(model)
    try:
        outcome = engine.apply("worker")["broken"]
        assert outcome.status == "failed"
        assert "self._valid_grouping" in outcome.reason
        with engines.running_tiny(model) as llm:
            assert engines.greedy(llm, PROMPTS, 8) == models.Reference(model).greedy(PROMPTS, 8)
    finally:
        engine.revert()
