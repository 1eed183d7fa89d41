"""The adapters on each chip, through the published torch-npu wheel."""

import math
import os
from itertools import accumulate, pairwise

import pytest
import torch

from cann import ledger
from support import npu, npu_models
from support.releases import NEWEST
from vllm_fl.ops import Spec, backends, trial
from vllm_fl.ops.attention.metadata import AttentionMetadata
from vllm_fl.ops.attention.mla import Expansion
from vllm_fl.ops.attention.pages import Heads
from vllm_fl.ops.attention.trial import empty_cache
from vllm_fl.ops.samples import TOLERANCE, Samples, typical_specs

pytestmark = pytest.mark.vllm

VENDOR, REFERENCE = "vllm_fl.devices.ascend.kernels", "vllm_fl.ops.backends.reference"
HALF = torch.float16


def shown(value):
    """A parameter's part of a test id, which is the same in every process."""
    return "+".join(sorted(value)) if isinstance(value, set | frozenset) else str(value)


def rotary(dtype, size, width, neox):
    return Spec.of("rotary_embedding", dtype, head_size=size, rotary_dim=width, neox=neox)


def attention(heads, kv_heads, size, block, dtype=HALF, **extras):
    shape = dict(heads=heads, kv_heads=kv_heads, head_size=size, block_size=block)
    return Spec.of("attention", dtype, adjusted=False, **shape, **extras)


def latent(rank=512, block=128):
    sizes = dict(rank=rank, rope_size=64, key_size=128, value_size=128)
    return Spec.of("latent_attention", HALF, heads=4, block_size=block, **sizes)


def convolution(width=3):
    return Spec.of("causal_conv1d", HALF, channels=256, width=width, bias=False, silu=False)


def called():
    return {use.operator.partition("::")[2] for use in ledger.recent}


def waits():
    return {use.caller for use in ledger.recent if use.kernel == "wait"}


def try_kernels(specs):
    from vllm_fl.devices.ascend.trial_process import activate

    activate(0)
    kernels = backends.kernels(VENDOR)
    taken = [spec for spec in specs if spec.op in kernels and not kernels[spec.op].refusal(spec)]
    problems = {}
    for spec in taken:
        # Against the CPU, so that a mistake of the stand-in cannot cancel out.
        ours, theirs = (Samples(spec, torch.device(place))(19) for place in ("npu", "cpu"))
        found = trial.comparable(spec, kernels[spec.op].function(*ours))
        expected = trial.comparable(spec, backends.kernels(REFERENCE)[spec.op].function(*theirs))
        for a, b in zip(found, expected, strict=True):
            if a.dtype != b.dtype or (a - b).abs().max() > TOLERANCE[spec.dtype] * b.abs().max():
                problems[str(spec)] = "differs from the CPU"
        if problem := trial.run(trial.Trial(spec, VENDOR, "npu", None)).problem:
            problems[str(spec)] = problem
    return problems, called()


def dense_attention(query, key, value, window):
    """One request's ``[tokens, heads, size]``, each query on its own."""
    shared, rows = query.shape[1] // key.shape[1], []
    for position, heads in enumerate(query.double()):
        seen = slice(max(0, position + 1 - (window or len(key))), position + 1)
        keys, values = (x[seen].double().repeat_interleave(shared, dim=1) for x in (key, value))
        weights = ((keys * heads).sum(dim=2) / heads.shape[1] ** 0.5).softmax(dim=0)
        rows.append((weights[..., None] * values).sum(dim=0))
    return torch.stack(rows)


def pretend_cann(release):
    torch.npu.utils.get_cann_version = lambda: release  # torch_npu asked CANN as it was imported


def empty_pages(spec, blocks):
    from vllm_fl.devices.ascend import attention as pages
    from vllm_fl.devices.ascend import chips

    cache = empty_cache(spec, torch.device("meta" if chips.current().fractal else "npu"), blocks)
    return pages.bind(cache, torch.device("npu"))


def attend(spec, window, cann="9.1.0"):
    """Three requests, through prefills, later chunks and decodes. Gives the largest error."""
    from vllm_fl.devices.ascend.trial_process import activate

    activate(0)
    pretend_cann(cann)
    torch.manual_seed(0)
    block, size, heads = spec["block_size"], spec["head_size"], spec["heads"]
    steps = [(block + 9, 1, 30), (17, 1, block - 31), (1, 45, 1), (1, 1, 1)]
    totals = [sum(counts) for counts in zip(*steps, strict=True)]
    requests = [
        [torch.randn(n, h, size).to(spec.dtype) for h in (heads, *[spec["kv_heads"]] * 2)]
        for n in totals
    ]
    table = torch.tensor([[5, 2], [1, 7], [6, 3]], dtype=torch.int32)
    cache, done, found = empty_pages(spec, 8), [0] * 3, []
    for counts in steps:
        rows = [(r, at) for r, count in enumerate(counts) for at in range(done[r], done[r] + count)]
        done = [before + count for before, count in zip(done, counts, strict=True)]
        slots = torch.tensor([table[r, at // block] * block + at % block for r, at in rows]).long()
        step = AttentionMetadata([0, *accumulate(counts)], done, table.npu(), block, slots.npu())
        query, key, value = (
            torch.stack([requests[r][part][at] for r, at in rows]).npu() for part in range(3)
        )
        cache.write(step, key, value)
        output = torch.empty_like(query)
        cache.attend(step, query, Heads(heads, size**-0.5, window), output)
        found += zip(rows, output.cpu(), strict=True)
    expected = [dense_attention(*request, window) for request in requests]
    error = torch.stack([(row - expected[r][at]).abs().max() for (r, at), row in found]).max()
    return error.item(), called(), waits()


def refusal(spec):
    return backends.kernels(VENDOR)[spec.op].refusal(spec)


@pytest.mark.nightly(also_in_ci=["0.13.0"])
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
    specs.append(Spec.of("moe_dispatch", HALF, size=128, experts=24, top_k=4))
    problems, calls = npu.run(try_kernels, chip, specs).value
    assert problems == {}
    assert {"npu_rms_norm", "npu_add_rms_norm", "npu_swiglu", "npu_grouped_matmul"} <= calls
    assert "npu_moe_init_routing_v2" in calls
    assert calls & {"npu_moe_token_unpermute", "_npu_moe_token_unpermute"}
    assert ("npu_moe_gating_top_k" in calls) == (chip != "310P")


@pytest.mark.parametrize("chip", ["310P", "A2", "A5"])
@pytest.mark.parametrize(("size", "width", "neox"), [(128, 64, True), (80, 32, False)])
def test_partial_rotary_with_two_tables(chip, size, width, neox):
    problems, calls = npu.run(try_kernels, chip, [rotary(HALF, size, width, neox)]).value
    assert problems == {}
    assert ("npu_apply_rotary_pos_emb" if chip == "A5" else "_npu_rotary_embedding") in calls


PAGED, FUSED = "_npu_paged_attention", "npu_fused_infer_attention_score"
SPLIT = "_npu_paged_attention_splitfuse"
FIXED = SPLIT if npu_models.LACKS_FIXED_MASK else f"{SPLIT}_v2"


@pytest.mark.parametrize(
    ("chip", "spec", "operators"),
    [
        ("A2", attention(14, 2, 64, 128), {FUSED}),
        ("A3", attention(2, 2, 32, 256, torch.bfloat16), {FUSED}),
        ("A2", attention(4, 1, 512, 128), {FUSED}),
        ("A5", attention(4, 2, 64, 128), {FUSED}),
        ("310P", attention(14, 2, 64, 128), {PAGED, SPLIT}),
        ("310P", attention(4, 1, 256, 64), {PAGED, SPLIT}),
        ("310P", attention(4, 1, 256, 128), {PAGED, SPLIT}),
    ],
    ids=shown,
)
@pytest.mark.parametrize("window", [None, 40])
def test_attention_equals_dense_attention_and_never_waits(chip, spec, operators, window):
    error, calls, waiting = npu.run(attend, chip, spec, window).value
    assert error < (0.004 if spec.dtype == HALF else 0.03)
    if chip == "310P" and window is None:
        operators = {PAGED, FIXED}
    assert {name for name in calls if "attention" in name} == operators
    assert not [caller for caller in waiting if caller.startswith("vllm_fl")]


def test_a_cann_before_9_1_gets_no_fixed_mask():
    error, calls, _ = npu.run(attend, "310P", attention(2, 2, 32, 64), None, "9.0.0").value
    assert error < 0.004
    assert {name for name in calls if "attention" in name} == {PAGED, SPLIT}


def enter_stale_blocks(spec, is_told, chunk_end=None):
    """A request's first tokens, a chunk into its second block, and decodes into its third.

    Each block is NaN until the request enters it. Gives the largest error.
    """
    from vllm_fl.devices.ascend.trial_process import activate

    activate(0)
    torch.manual_seed(0)
    block, number, is_latent = spec["block_size"], spec["heads"], spec.op == "latent_attention"
    if is_latent:
        shapes, cache = [(number, 192), (512,), (1, 64)], torch.empty(4, block, 576, dtype=HALF)
    else:
        shapes, cache = [(number, 32), (1, 32), (1, 32)], empty_cache(spec, "cpu", 4)
    tokens = [torch.randn(3 * block, *shape).half() for shape in shapes]
    weight, table, outputs = (
        torch.randn(number, 256, 512).half() / 23,
        torch.tensor([[2, 3, 1]]),
        [],
    )
    for module, place in ((VENDOR, "npu"), (REFERENCE, "cpu")):
        stale = torch.full_like(cache, torch.nan, device="cpu")
        stale = stale.to(place) if is_latent else stale.transpose(1, 2).to(place).transpose(1, 2)
        pages = backends.kernels(module)[spec.op].function(stale, torch.device(place))
        expansion = [Expansion(*weight.to(place).chunk(2, dim=1))] * is_latent
        outputs.append([])
        for start, stop in pairwise(
            [0, 5, chunk_end or block + 9, *range(2 * block, 2 * block + 3)]
        ):
            at = torch.arange(start, stop)
            slots = (table[0, at // block] * block + at % block).to(place)
            step = AttentionMetadata([0, len(at)], [stop], table.int().to(place), block, slots)
            step.has_stale_states = is_told
            query, *written = (x[start:stop].to(place) for x in tokens)
            output = query.new_empty(len(at), number, 128 if is_latent else 32)
            pages.write(step, *written)
            pages.attend(step, query, *expansion, Heads(number, 0.07), output)
            outputs[-1].append(output.cpu())
    found, expected = map(torch.cat, outputs)
    return (found - expected).abs().max().item(), waits()


@pytest.mark.parametrize(
    ("chip", "spec"),
    [
        ("A2", attention(2, 1, 32, 128)),
        ("A2", attention(2, 1, 32, 640)),
        ("A5", attention(2, 1, 32, 256)),
        ("A2", latent(block=256)),
    ],
    ids=shown,
)
@pytest.mark.nightly(also_in_ci=[NEWEST])
def test_a_block_that_held_a_state_is_cleared_before_it_is_read(chip, spec):
    error, waiting = npu.run(enter_stale_blocks, chip, spec, True).value
    assert error < 0.01
    assert not [caller for caller in waiting if caller.startswith("vllm_fl")]
    assert math.isnan(npu.run(enter_stale_blocks, chip, spec, False).value[0])


@pytest.mark.nightly(also_in_ci=[NEWEST])
def test_mla_decodes_the_token_that_a_prefills_chunks_leave_over():
    """The second step has 513 tokens."""
    assert npu.run(enter_stale_blocks, "A2", latent(block=512), True, 518).value[0] < 0.01


def run_trial(spec):
    from vllm_fl.devices.ascend.trial_process import activate

    activate(0)
    return trial.run(trial.Trial(spec, VENDOR, "npu", None)).problem, called()


DELTA = Spec.of(
    "gated_delta_rule", torch.bfloat16, heads=4, key_heads=2, key_size=128, value_size=128
)
CHUNKED, FROM_0_35 = "npu_chunk_gated_delta_rule", pytest.mark.releases(">=0.35")


@pytest.mark.parametrize(
    ("chip", "spec", "operators"),
    [
        ("A2", attention(4, 2, 64, 128, sinks=True), {FUSED}),
        ("A5", attention(4, 2, 64, 128, sinks=True, images=True), {FUSED}),
        ("A2", attention(4, 2, 64, 256, images=True), {FUSED}),
        ("A2", latent(), {"_npu_reshape_and_cache_siso", "_npu_paged_attention_mla", FUSED}),
        pytest.param("A2", DELTA, {CHUNKED, "npu_recurrent_gated_delta_rule"}, marks=FROM_0_35),
        pytest.param("A5", DELTA, {CHUNKED}, marks=FROM_0_35),
        pytest.param("A5", convolution(), {"npu_fused_causal_conv1d"}, marks=FROM_0_35),
    ],
    ids=shown,
)
@pytest.mark.nightly(also_in_ci=[NEWEST])
def test_the_rarer_kernels_pass_their_trials(chip, spec, operators):
    problem, calls = npu.run(run_trial, chip, spec).value
    assert problem is None
    assert calls >= operators


@pytest.mark.parametrize(
    ("spec", "fault"),
    [(latent(), "short context"), pytest.param(DELTA, "steep decay", marks=FROM_0_35)],
    ids=shown,
)
@pytest.mark.nightly(also_in_ci=[NEWEST])
def test_their_trials_catch_a_fault(spec, fault):
    problem, _ = npu.run(run_trial, "A2", spec, CANN_FAULT=fault).value
    assert problem.startswith("disagrees with the reference")


def mask_memory(tokens, context):
    """The peak while a step is planned, in bytes for each pair of a query and a key."""
    from vllm_fl.devices.ascend.trial_process import activate

    activate(0)
    cache = empty_pages(attention(2, 2, 32, 128), 2)
    table = torch.ones(1, context // 128, dtype=torch.int32, device="npu")
    step = AttentionMetadata([0, tokens], [context], table, 128, None)
    before = torch.npu.memory_allocated()
    list(cache._plan(step, Heads(2, 1.0)))
    return (torch.npu.max_memory_allocated() - before) / (tokens * context)


def test_the_310ps_mask_takes_what_the_manual_says():
    """With so long a context, a newer CANN's fixed mask is not safe either."""
    assert 2 < npu.run(mask_memory, "310P", 1024, 16384).value < 4.1


def prefill_latents(context):
    """The error of an MLA prefill after that context, and the most bytes that it took."""
    from vllm_fl.devices.ascend.trial_process import activate

    activate(0)
    torch.manual_seed(0)
    cache, table = (
        torch.randn(context // 128 + 1, 128, 576).half(),
        torch.arange(context // 128 + 1),
    )
    query, weight = torch.randn(100, 4, 192).half(), torch.randn(4, 256, 512).half() / 23
    found = []
    for module, place in ((REFERENCE, "cpu"), (VENDOR, "npu")):
        pages = backends.kernels(module)["latent_attention"].function(
            cache.to(place), torch.device(place)
        )
        slots = torch.arange(context, context + 100, device=place)
        step = AttentionMetadata([0, 100], [context + 100], table[None].int().to(place), 128, slots)
        output, expansion = (
            query.new_empty(100, 4, 128).to(place),
            Expansion(*weight.to(place).chunk(2, dim=1)),
        )
        before = torch.npu.memory_allocated()
        pages.attend(step, query.to(place), expansion, Heads(4, 0.2), output)
        found.append(output.cpu())
    return (found[0] - found[1]).abs().max().item(), torch.npu.max_memory_allocated() - before


@pytest.mark.nightly
def test_an_mla_prefill_takes_no_more_memory_after_a_longer_context():
    (error, short), (other, long) = (
        npu.run(prefill_latents, "A2", n).value for n in (8192, 20_480)
    )
    assert max(error, other) < 0.02
    assert long < 1.05 * short


@pytest.mark.parametrize(
    ("chip", "spec", "reason"),
    [
        ("310P", attention(4, 1, 256, 96), "blocks of 96 with a head size of 256"),
        ("310P", attention(4, 1, 512, 64), "head sizes up to 256"),
        ("310P", attention(4, 1, 64, 128, torch.bfloat16), "does not take bfloat16"),
        ("A2", attention(4, 1, 72, 128), "in steps of 16"),
        ("A2", attention(71, 1, 64, 128), "71 heads on 1 key heads"),
        ("310P", attention(4, 1, 64, 128, sinks=True), "does not take attention sinks"),
        ("A2", latent(rank=1024), "rows up to 576 wide"),
        ("A5", latent(), "only on the A2 and A3"),
        ("A5", convolution(width=4), "a width of 3"),
        ("A2", Spec.of("gated_delta_rule", torch.bfloat16, overshoots=True), "beta exceeds 1"),
        ("A2", convolution(), "only on the A5"),
    ],
    ids=shown,
)
def test_a_layer_outside_the_limits_is_refused(chip, spec, reason):
    assert reason in npu.run(refusal, chip, spec).value


def run_kernels(module):
    for spec in typical_specs(HALF, 128):
        if (kernel := backends.kernels(module).get(spec.op)) and not kernel.refusal(spec):
            kernel.function(*Samples(spec, torch.device("npu"))(19))
    # The samples are uploaded, and the rotary operator's own adapter uploads its token count.
    ours = {caller for caller in waits() if caller.startswith("vllm_fl.")}
    return {caller for caller in ours if "ops.samples:" not in caller and "rotary" not in caller}


def test_no_vendor_kernel_waits_where_the_reference_experts_do():
    assert npu.run(run_kernels, "A2", VENDOR).value == set()
    assert npu.run(run_kernels, "A2", REFERENCE).value == {f"{REFERENCE}:grouped_linear"}


def try_in_child(timeout):
    from vllm_fl.devices.ascend.trial_process import TrialProcess

    child = TrialProcess(timeout)
    verdict = child.run(trial.Trial(rotary(HALF, 64, 64, True), VENDOR, "npu:0", None))
    child.close()
    with pytest.raises(ChildProcessError):
        os.wait()
    return verdict


def test_a_child_that_hangs_is_ended_and_its_verdict_is_not_kept():
    verdict = npu.run(try_in_child, "A2", 0.001).value
    assert verdict == trial.TrialResult("gave no answer in 0.001 s", lasting=False)


def test_a_child_that_cannot_start_says_why():
    verdict = npu.run(try_in_child, "A2", 300, ASCEND_RT_VISIBLE_DEVICES="7").value
    assert "could not be tried, since the child did not start" in verdict.problem
    assert not verdict.lasting
