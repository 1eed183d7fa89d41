"""On a vLLM whose weight transfer has moved, only an engine that is set up for it stops."""

import pytest

from support import models, processes

pytestmark = [pytest.mark.engine, pytest.mark.releases(">=0.17")]

# A new parameter moves a target as far as a patch can tell, and leaves vLLM running.
SCRIPT = """
import inspect, json, sys

def move(owner, name):
    old = getattr(owner, name)
    def new(*args, **kwargs):
        return old(*args, **kwargs)
    signature = inspect.signature(old)
    extra = inspect.Parameter("novelty", inspect.Parameter.KEYWORD_ONLY)
    new.__signature__ = signature.replace(parameters=[*signature.parameters.values(), extra])
    setattr(owner, name, new)

from vllm.distributed.weight_transfer import factory
from vllm.v1.engine.core import EngineCore

from support import engines

move(EngineCore, "step")
factory.WeightTransferEngineFactory.register_engine = None

with engines.running_tiny(sys.argv[1]) as llm:
    tokens = engines.greedy(llm, json.loads(sys.argv[2]), 4)
try:
    with engines.running_tiny(sys.argv[1], weight_transfer_config={"backend": "nccl"}):
        refusal = None
except Exception as error:
    refusal = f"{type(error).__name__}: {error}"
print("RESULT", json.dumps([tokens, refusal]))
"""


@pytest.mark.nightly(also_in_ci=["0.20.2"])
def test_moved_targets_stop_only_an_engine_that_takes_updates(tmp_path):
    model, prompts = models.tiny("llama", tmp_path), models.random_prompts(9)
    process = processes.python("-c", SCRIPT, model, str(prompts))
    tokens, refusal = processes.result(process)
    assert tokens == models.Reference(model).greedy(prompts, 4)
    assert refusal.startswith("RequiredPatchError: ")
    for cause in ("weight transfer needs the patches", "core.step (failed", "novelty"):
        assert cause in refusal
