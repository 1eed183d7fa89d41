"""A script: real vLLM on the pretend GPUs, with its kernels (``full``) or without (``empty``).

It starts as a Ray driver does, with every GPU hidden. Each case then runs in a fork of its own.
"""

import gc
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from support import fake_gpu
from support.fake_gpu import CARDS, MIG

VISIBLE = "CUDA_VISIBLE_DEVICES"
FOLDER = tempfile.TemporaryDirectory()
LLAMA = dict(
    architectures=["LlamaForCausalLM"],
    model_type="llama",
    hidden_size=64,
    intermediate_size=128,
    num_attention_heads=4,
    num_hidden_layers=1,
    torch_dtype="bfloat16",
)


def forked(case, *args, **environment):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_guarded, case, args, environment).result()


def _guarded(case, args, environment):
    os.environ.pop(VISIBLE)
    os.environ.update(environment)
    try:
        return case(*args)
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"


def configure(**options):
    from vllm.engine.arg_utils import EngineArgs

    arguments = EngineArgs(FOLDER.name, skip_tokenizer_init=True, enforce_eager=True, **options)
    return arguments.create_engine_config()


def choices():
    """What is chosen when nothing is asked for, as forecast and then in fact."""
    from vllm_fl import _selection

    del os.environ["VLLM_FL_PLATFORM"]
    _selection._decided = None
    return [_selection.current().device, _selection.decide().device]


def cards():
    """Each visible card as the platform describes it, and as torch numbers it."""
    import torch
    from vllm.platforms import current_platform as platform

    return [
        {
            "torch": torch.cuda._get_nvml_device_index(index),
            "physical": platform.device_id_to_physical_device_id(index),
            "card": [
                platform.get_device_name(index),
                platform.get_device_uuid(index),
                platform.get_device_capability(index),
                platform.get_device_total_memory(index),
            ],
        }
        for index in range(torch.cuda.device_count())
    ]


def first_card():
    from vllm.platforms import current_platform

    configure()
    return current_platform.get_device_name()


def card_after_ray_sets_the_variable():
    from vllm.platforms import current_platform

    before = current_platform.fl_device.name()
    os.environ[VISIBLE] = "3"
    return [before, current_platform.fl_device.name()]


class Placed(Exception):
    """vLLM's worker has its device and its groups. Its next step would need CUDA."""


def start_worker(config, local_rank=0):
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.worker import gpu_worker

    from vllm_fl.worker import FLWorker

    type(current_platform).dist_backend = "gloo"
    type(current_platform).set_device = staticmethod(torch.cuda.set_device)  # vLLM's allocates
    torch.cuda.is_available = lambda: True
    gpu_worker.set_random_seed = mock.Mock(side_effect=Placed)
    whole = gpu_worker.Worker.init_device

    def first_half(self):
        with suppress(Placed):
            whole(self)

    gpu_worker.Worker.init_device = first_half
    with set_current_vllm_config(config):
        worker = FLWorker(config, local_rank, 0, f"file://{FOLDER.name}/{os.getpid()}")
        worker.init_device()
    return worker


def place(local_rank, options):
    from vllm.distributed import get_tp_group, get_world_group

    worker = start_worker(configure(**options), local_rank)
    groups = (get_world_group(), get_tp_group())
    return {
        "devices": sorted({str(x.device) for x in (worker, *groups)}),
        "selected": sorted(set(fake_gpu.selected)),
        "local_ranks": sorted({group.local_rank for group in groups}),
    }


def placements():
    from vllm.engine.arg_utils import EngineArgs

    two_uuids = {VISIBLE: f"{CARDS[3].uuid},{CARDS[1].uuid}"}
    found = {
        "plain": forked(place, 1, {}),
        "uuids": forked(place, 1, {}, **two_uuids),
        "too few": forked(place, 1, {}, **{VISIBLE: "2"}),
    }
    if hasattr(EngineArgs, "device_ids"):
        ids = dict(device_ids=[3, 2])
        found |= {
            "ids": forked(place, 1, ids),
            "ids among uuids": forked(place, 0, dict(device_ids=[1]), **two_uuids),
            "uuid as id": forked(place, 0, dict(device_ids=[CARDS[3].uuid])),
            "too few ids": forked(place, 2, ids),
            "no such id": forked(place, 0, dict(device_ids=[7])),
            "unpatched": forked(place, 1, ids, PATCHKIT_DISABLE="placement.*"),
        }
    return found


def rotary_with_flashinfer():
    """DeepSeek's, whose table vLLM then keeps in float32. The kernel only marks its arguments."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding import deepseek_scaling_rope as rope

    def mark(positions, query, key, *rest):
        query.fill_(7)
        key.fill_(7)

    torch.ops.vllm.flashinfer_rotary_embedding = mark
    rope.has_flashinfer = lambda: True
    config = configure()
    start_worker(config)
    with set_current_vllm_config(config), on_the_host():
        layer = rope.DeepseekScalingRotaryEmbedding(64, 64, 16, 1e4, False, 4.0, torch.bfloat16)
    query, key = (torch.randn(5, heads, 64, dtype=torch.bfloat16) for heads in (4, 1))
    results = layer(torch.arange(5), query, key)
    return {
        "layer": type(layer).__name__,
        "table": str(layer.cos_sin_cache.dtype),
        "results": [[str(result.dtype), bool((result == 7).all())] for result in results],
    }


@contextmanager
def on_the_host():
    from vllm.platforms import current_platform

    from vllm_fl.layers import custom_ops as layers

    with (
        mock.patch.object(layers, "resolve"),
        mock.patch.object(type(current_platform), "device_type", "cpu"),
    ):
        yield


def substitutions():
    """The layers of vLLM's that a worker replaces, and whether it would hand torch to FlagGems."""
    from vllm.model_executor import custom_op
    from vllm.v1.worker import gpu_worker

    from vllm_fl.ops import aten

    for name, module in list(sys.modules.items()):
        if name.endswith(".batch_invariant"):
            module.init_batch_invariance = mock.Mock()  # it would ask CUDA
            module.VLLM_BATCH_INVARIANT = "VLLM_BATCH_INVARIANT" in os.environ  # read at import
    gpu_worker.init_batch_invariance = mock.Mock()
    aten.override_torch = mock.Mock()
    start_worker(configure()).fl_operators.after_loading()
    registry = getattr(custom_op, "op_registry_oot", None)
    if registry is None:
        registry = custom_op.CustomOp.op_registry_oot
    return [sorted(registry), aten.override_torch.called]


def main(wheel):
    os.environ.update({VISIBLE: "", "VLLM_FL_PLATFORM": "cuda"})
    fake_gpu.install(kernels=wheel == "full")
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.platforms import current_platform

    import vllm_fl.worker

    vllm_fl.apply_global_patches()
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    Path(FOLDER.name, "config.json").write_text(json.dumps(LLAMA))
    facts = {
        "platform": type(current_platform).__name__,
        "driver's dtype": str(configure().model_config.dtype),
        "ray": getattr(type(current_platform), "ray_noset_device_env_vars", None),
    }
    gc.freeze()
    lists = ["2,0", f"{CARDS[3].uuid},{CARDS[1].uuid}", "GPU-b2"]
    facts |= {
        "hidden": forked(choices, **{VISIBLE: ""}),
        "shown": forked(choices),
        "cards": [forked(cards, **{VISIBLE: listed}) for listed in lists],
        "mig": forked(first_card, **{VISIBLE: MIG}),
        "ambiguous": forked(first_card, **{VISIBLE: "GPU-a"}),
        "late variable": forked(card_after_ray_sets_the_variable),
        "placements": placements(),
        "rotary": wheel == "full" and forked(rotary_with_flashinfer),
        "usual": forked(substitutions, VLLM_FL_PREFER="flagos"),
        "invariant": forked(substitutions, VLLM_FL_PREFER="flagos", VLLM_BATCH_INVARIANT="1"),
    }
    print("RESULT", json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1])
