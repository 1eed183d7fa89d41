"""The adapters on each simulated chip, and the simulator's own strictness."""

import os

import pytest
import torch

from support import npu
from vllm_fl.ops import Spec, backends, trial
from vllm_fl.ops.samples import Samples, typical_specs

pytestmark = [pytest.mark.vllm, pytest.mark.releases(">=0.20")]

VENDOR, REFERENCE = "vllm_fl.ops.backends.ascend", "vllm_fl.ops.backends.reference"
HALF = torch.float16


def rotary(dtype, size, width, neox):
    return Spec.of("rotary_embedding", dtype, head_size=size, rotary_dim=width, neox=neox)


def attention(heads, kv_heads, size, block, dtype=HALF):
    shape = dict(heads=heads, kv_heads=kv_heads, head_size=size, block_size=block)
    return Spec.of("attention", dtype, **shape)


def try_kernels(specs):
    import torch_npu

    kernels = backends.kernels(VENDOR)
    taken = [spec for spec in specs if spec.op in kernels and not kernels[spec.op].refusal(spec)]
    verdicts = {str(spec): trial.run(trial.Trial(spec, VENDOR, "npu", None)) for spec in taken}
    torch.npu.synchronize()
    return {name: v.problem for name, v in verdicts.items() if v.problem}, set(torch_npu.calls)


def try_attention(spec):
    import torch_npu

    from vllm_fl.ascend import attention_trial, pages

    problem = pages.refusal(spec) or attention_trial.disagreement(spec, torch.device("npu"))
    return problem, set(torch_npu.calls), dict(torch_npu.reads)


@pytest.mark.parametrize("chip", npu.SOCS)
def test_every_kernel_agrees_with_the_reference(chip):
    specs = [
        s for dtype in (HALF, torch.bfloat16, torch.float32) for s in typical_specs(dtype, 128)
    ]
    routing = dict(experts=24, top_k=4, scaled=True, groups=4, top_groups=2)
    specs += [
        Spec.of("grouped_topk", torch.float32, scoring=s, biased=b, renormalize=r, **routing)
        for s in ("softmax", "sigmoid")
        for b in (False, True)
        for r in (False, True)
    ]
    specs.append(Spec.of("silu_and_mul", HALF, size=24))
    problems, calls = npu.run(try_kernels, chip, specs).value
    assert problems == {}
    assert {"npu_rms_norm", "npu_add_rms_norm", "npu_swiglu", "npu_grouped_matmul"} <= calls
    assert ("npu_moe_gating_top_k" in calls) == (chip != "310P")


@pytest.mark.parametrize("chip", ["310P", "A2", "A5"])
@pytest.mark.parametrize(("size", "width", "neox"), [(128, 64, True), (80, 32, False)])
def test_partial_rotary_with_two_tables(chip, size, width, neox):
    problems, calls = npu.run(try_kernels, chip, [rotary(HALF, size, width, neox)]).value
    assert problems == {}
    assert ("npu_apply_rotary_pos_emb" if chip == "A5" else "_npu_rotary_embedding") in calls


PAGED, FUSED = "_npu_paged_attention", "npu_fused_infer_attention_score"
SPLIT = "_npu_paged_attention_splitfuse"


@pytest.mark.parametrize(
    ("chip", "spec", "operators"),
    [
        ("A2", attention(14, 2, 64, 128), {PAGED, FUSED}),
        ("A3", attention(2, 2, 32, 256, torch.bfloat16), {PAGED, FUSED}),
        ("A2", attention(4, 1, 256, 128), {FUSED}),
        ("A5", attention(4, 2, 64, 128), {FUSED}),
        ("310P", attention(14, 2, 64, 128), {PAGED, SPLIT}),
        ("310P", attention(4, 1, 256, 64), {PAGED, SPLIT}),
    ],
    ids=str,
)
def test_attention_agrees_and_reads_nothing_back(chip, spec, operators):
    problem, calls, reads = npu.run(try_attention, chip, spec).value
    assert problem is None
    assert calls & {PAGED, FUSED, SPLIT} == operators
    # The trial fetches three steps' results, with a window and without.
    assert reads == {"vllm_fl.ascend.attention_trial:disagreement": 6}


@pytest.mark.parametrize(
    ("chip", "spec", "reason"),
    [
        ("310P", attention(4, 1, 256, 128), "blocks of 128 with a head size of 256"),
        ("310P", attention(4, 1, 512, 64), "head sizes up to 256"),
        ("310P", attention(4, 1, 64, 128, torch.bfloat16), "do not take bfloat16"),
        ("A2", attention(4, 1, 72, 128), "in steps of 16"),
        ("A2", attention(71, 1, 64, 128), "71 heads on 1 key heads"),
    ],
    ids=str,
)
def test_attention_outside_the_limits_is_refused(chip, spec, reason):
    assert reason in npu.run(try_attention, chip, spec).value[0]


def count_reads(module):
    import torch_npu

    for spec in typical_specs(HALF, 128):
        if kernel := backends.kernels(module).get(spec.op):
            kernel.function(*Samples(spec, torch.device("npu"))(19))
    return dict(torch_npu.reads)


def test_no_vendor_kernel_reads_back_where_the_reference_experts_do():
    assert npu.run(count_reads, "A2", VENDOR).value == {}
    assert npu.run(count_reads, "A2", REFERENCE).value == {f"{REFERENCE}:fused_experts": 1}


def rotate(dtype, head_size):
    import torch_npu

    query, key, table = (torch.ones(2, 64, dtype=dtype, device="npu") for _ in range(3))
    positions = torch.arange(2, device="npu")
    torch_npu._npu_rotary_embedding(positions, query, key, head_size, table, True)
    print("the call returned", flush=True)
    try:
        torch.npu.synchronize()
    finally:
        print("the process lives", flush=True)


@pytest.mark.parametrize(
    ("chip", "dtype", "head_size", "fatal"),
    [("A2", torch.bfloat16, 64, False), ("310P", torch.bfloat16, 64, True), ("A2", HALF, 32, True)],
)
def test_the_simulator_fails_late_and_for_good(chip, dtype, head_size, fatal):
    outcome = npu.run(rotate, chip, dtype, head_size)
    assert "the call returned" in outcome.output
    assert ("RopeOperation setup failed" in outcome.output) == fatal
    assert ("the process lives" in outcome.output) != fatal


def misuse(what):
    torch.distributed.init_process_group(
        "hccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    ours = torch.ones(2, dtype=torch.int64, device="npu")
    {
        "mixed devices": lambda: ours + torch.ones(2),
        "broadcast": lambda: torch.distributed.broadcast(ours, 0),
        "all-reduce": lambda: torch.distributed.all_reduce(ours),
    }[what]()


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("mixed devices", "is on cpu, the others on npu"),
        ("broadcast", "HCCL has no broadcast"),
        ("all-reduce", "HCCL has no all-reduce on int64"),
    ],
)
def test_the_simulated_310p_rejects(what, message):
    assert message in npu.run(misuse, "310P", what).output


def try_in_child(patience):
    from vllm_fl.ascend.child import Child

    child = Child(patience)
    verdict = child.run(trial.Trial(rotary(HALF, 64, 64, True), VENDOR, "npu:0", None))
    child.close()
    with pytest.raises(ChildProcessError):
        os.wait()
    return verdict


def test_a_child_that_hangs_is_ended_and_its_verdict_is_not_kept():
    verdict = npu.run(try_in_child, "A2", 0.001).value
    assert verdict == trial.Verdict("gave no answer in 0.001 s", lasting=False)


def test_a_child_that_cannot_start_says_why():
    verdict = npu.run(try_in_child, "A2", 300, ASCEND_RT_VISIBLE_DEVICES="7").value
    assert "did not start: AssertionError: Invalid device id" in verdict.problem
    assert not verdict.lasting
