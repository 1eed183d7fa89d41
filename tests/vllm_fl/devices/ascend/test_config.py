"""The platform resolves, and builds or refuses a configuration, on every release."""

import os
import re
from types import SimpleNamespace
from unittest.mock import ANY, patch

import pytest
import torch
from vllm import EngineArgs

from support import engines, npu, npu_models
from vllm_fl.support import releases

pytestmark = pytest.mark.vllm


def configure(folder, options=None, shape="qwen2", **overrides):
    from vllm.platforms import current_platform

    model = npu_models.tiny(shape, folder, **overrides)
    (folder / "model.safetensors").unlink()  # whatever happens here, happens before weights load
    current_platform.pre_register_and_update()
    engines.preload(model)
    config = EngineArgs(model, skip_tokenizer_init=True, **options or {}).create_engine_config()
    return dict(
        platform=type(current_platform).__name__,
        names=(current_platform.dist_backend, current_platform.ray_device_key),
        visible=current_platform.device_control_env_var,
        device=config.device_config.device_type,
        worker=config.parallel_config.worker_cls,
        dtype=config.model_config.dtype,
        context=config.model_config.max_model_len,
        block_size=config.cache_config.block_size,
        modes=(int(config.compilation_config.mode), str(config.compilation_config.cudagraph_mode)),
        ahead=config.scheduler_config.async_scheduling,
        started=torch.npu.is_initialized(),
        start_method=os.environ.get("VLLM_WORKER_MULTIPROC_METHOD"),
    )


def configure_wide_heads(folder):
    return configure(folder, head_dim=256, max_position_embeddings=100_000)


@pytest.mark.parametrize(
    ("chip", "dtype"), [("A2", "bfloat16"), ("A3", "bfloat16"), ("310P", "float16")]
)
def test_defaults(tmp_path, chip, dtype):
    asked = dict(compilation_config={"mode": 3}, async_scheduling=True)
    outcome = npu.run(configure, chip, tmp_path, asked)
    assert outcome.value == dict(
        platform="NPUPlatform",
        names=("hccl", "NPU"),
        visible="ASCEND_RT_VISIBLE_DEVICES",
        device="npu",
        worker="vllm_fl.worker.FLWorker",
        dtype=getattr(torch, dtype),
        context=ANY,
        block_size=128,
        modes=(0, "NONE" if releases.has_v1_runner() else "FULL_DECODE_ONLY"),
        ahead=chip != "310P" or not releases.has_v1_runner(),
        started=False,
        start_method=None,
    )
    assert outcome.output.count(f"Ascend {chip}: runs eagerly") == releases.has_v1_runner()


def test_the_310p_takes_smaller_blocks_for_wide_heads_and_caps_the_context(tmp_path):
    found = npu.run(configure_wide_heads, "310P", tmp_path).value
    assert (found["block_size"], found["context"]) == (64, 65_504)


def configure_too_long(folder):
    return configure(folder, dict(max_model_len=65_505), max_position_embeddings=100_000)


def configure_gemma(folder):
    return configure(folder, shape="gemma3")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (configure_too_long, "positions past 65504"),
        (configure_gemma, "gemma3_text, which overflows"),
    ],
)
def test_the_310p_refuses_what_it_would_compute_wrongly(tmp_path, case, message):
    outcome = npu.run(case, "310P", tmp_path)
    assert outcome.status == 1 and message in outcome.output


def test_an_unknown_chip_gets_the_careful_profile(tmp_path):
    outcome = npu.run(configure, "Ascend910A", tmp_path)
    assert outcome.value["dtype"] == torch.float16
    assert len(re.findall(r"Ascend910A \(SoC version \d+\) is unknown", outcome.output)) == 1


def configure_renamed(folder):
    from vllm_fl.devices.ascend import chips

    chips.by_name = lambda name: None  # torch_npu knows the name, and we do not
    return configure(folder)


def test_a_new_name_is_known_by_its_number_and_rules_out_forking(tmp_path):
    found = npu.run(configure_renamed, "A3", tmp_path).value
    assert (found["dtype"], found["start_method"]) == (torch.bfloat16, "spawn")


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({"dtype": "bfloat16"}, {}, "cannot compute in bfloat16; pass --dtype float16"),
        ({"block_size": 16}, {}, "--block-size 16 with a head size of 16; pass a multiple of 64"),
        ({}, {"VLLM_FL_ASCEND_CHIP": "910"}, "'910' is none of 310P, A2, A3, A5, careful"),
        ({}, {"ASCEND_RT_VISIBLE_DEVICES": "1,0"}, "whose numbers must ascend"),
        ({}, {"ASCEND_RT_VISIBLE_DEVICES": "7"}, "finds no NPU: check ASCEND_RT_VISIBLE_DEVICES"),
    ],
)
def test_refusals_name_the_remedy(tmp_path, options, variables, message):
    outcome = npu.run(configure, "310P", tmp_path, options, **variables)
    assert outcome.status == 1
    assert message in outcome.output


def has_expandable_segments(options):
    from vllm_fl.devices.ascend.device import NPU

    with patch("vllm_fl.devices.ascend.kv_cache_format.note_model"):
        NPU().activate(0, SimpleNamespace(model_config=SimpleNamespace(**options)))
    kept = torch.empty(2**22, device="npu")
    (segment,) = (x for x in torch.npu.memory_snapshot() if x["total_size"] >= kept.nbytes)
    return segment["is_expandable"]


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("options", "variables", "expected"),
    [
        ({}, {}, True),
        (dict(enable_sleep_mode=True), {}, False),
        ({}, dict(PYTORCH_NPU_ALLOC_CONF="max_split_size_mb:64"), False),
    ],
)
def test_the_allocator_grows_its_segments_unless_that_would_harm(options, variables, expected):
    assert npu.run(has_expandable_segments, "A2", options, **variables).value == expected
