"""vLLM's Ray executor, on a cluster that was started without patchkit's variables."""

import os

import pytest

from support import engines, models, ray_head

pytestmark = [pytest.mark.engine, pytest.mark.nightly(also_in_ci=["0.20.2"])]


@pytest.fixture
def cluster():
    assert "PATCHKIT_DISABLE" not in os.environ
    with ray_head.cluster():
        yield


def test_tensor_parallel_workers_obey_patchkit_disable(cluster, tmp_path, monkeypatch):
    # The alias has been applied in a worker before Ray hands it the variable.
    disabled = {"envs.use-v1", "models.sampling-metadata"}
    monkeypatch.setenv("PATCHKIT_DISABLE", ",".join(disabled))
    model, prompts = models.tiny("llama", tmp_path / "model"), models.random_prompts(5, 40)
    options = dict(tensor_parallel_size=2, distributed_executor_backend="ray")
    with engines.running_tiny(model, **options) as llm:
        assert engines.greedy(llm, prompts, 12) == models.Reference(model).greedy(prompts, 12)
        by_worker = llm.collective_rpc("probe_patches")
    assert len(by_worker) == 2
    for statuses in by_worker:
        assert {id for id, status in statuses.items() if status == "disabled"} == disabled
        assert statuses["device.cuda-stream-class"] == "applied"
