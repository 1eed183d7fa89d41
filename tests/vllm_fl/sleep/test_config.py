"""Sleep mode on pretend GPUs: ours keeps no addresses, and the full wheel keeps vLLM's own."""

import pytest

from support.processes import python, result

pytestmark = [pytest.mark.vllm, pytest.mark.nightly, pytest.mark.releases(">=0.35")]

SCRIPT = """
import json, os, sys
from unittest import mock
from support import fake_gpu

os.environ["VLLM_FL_PLATFORM"] = "cuda"
fake_gpu.install(kernels=sys.argv[1] == "full")
from vllm import EngineArgs
from vllm.v1.worker.gpu_worker import Worker
from support import engines, models
from vllm_fl.worker import FLWorker

def graphs(shape, **options):
    model = models.tiny(shape, f"{sys.argv[2]}/{shape}")
    engines.preload(model)
    try:
        config = EngineArgs(model, skip_tokenizer_init=True, **options).create_engine_config()
    except ValueError as error:
        return str(error)
    return config.compilation_config.cudagraph_mode.name

if sys.argv[1] == "full":
    with mock.patch.object(Worker, "sleep") as sleep, mock.patch.object(Worker, "wake_up") as wake:
        worker = object.__new__(FLWorker)
        worker.sleep(2), worker.wake_up(["weights"])
    found = [sleep.call_args.args, wake.call_args.args]
else:
    on = dict(enable_sleep_mode=True)
    found = [
        graphs("llama"),
        graphs("llama", **on),
        graphs("llama", **on, compilation_config=dict(cudagraph_mode="PIECEWISE")),
        graphs("llama", **on, sleep_mode_backend="criu"),
        graphs("lfm2", **on),
    ]
print("RESULT", json.dumps(found))
"""


def test_what_would_keep_an_address_is_turned_off_or_refused(tmp_path):
    usual, asleep, asked, backend, hybrid = result(python("-c", SCRIPT, "empty", str(tmp_path)))
    assert (usual != "NONE", asleep) == (True, "NONE")
    assert "sleep mode with graphs. Leave cudagraph_mode out" in asked
    assert "the sleep mode backend criu. Leave out --sleep-mode-backend" in backend
    assert "sleep mode with recurrent layers" in hybrid


def test_with_vllms_kernels_its_own_worker_sleeps(tmp_path):
    assert result(python("-c", SCRIPT, "full", str(tmp_path))) == [[2], [["weights"]]]
