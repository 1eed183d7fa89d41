"""Whole engines on the published torch-npu wheel. Each engine's run serves every test here."""

import math
from types import SimpleNamespace

import pytest
import torch
from vllm import EngineArgs, SamplingParams

from cann import ledger, table
from support import engines, models, npu, npu_models, sampling
from support.releases import NEWEST
from vllm_fl.support import releases as release

pytestmark = pytest.mark.engine

# Up to three blocks of 128, in chunks that mix prefills with decodes.
PROMPTS = models.random_prompts(1, 7, 40, 125, 270)
STEPS = 10
VOCAB = 4507  # a prime, by which a tensor over the vocabulary is known in any shape
WIDTHS = (VOCAB, VOCAB + 1, 4512, 4544)  # also padded to 32 and to 64
HAS_BUDGETS = hasattr(SamplingParams(), "thinking_token_budget")
THINK, DONE = 4000, 4001
OPTIONS = dict(
    max_num_batched_tokens=96,
    max_num_seqs=16,
    max_logprobs=-1,
    logprobs_mode="processed_logprobs",
    num_gpu_blocks_override=64,
    worker_extension_cls="support.npu_probe.NPUProbe",
)

NORMS = {"npu_rms_norm", "npu_add_rms_norm", "npu_swiglu"}
PAGED, DECODE = {"_npu_reshape_and_cache", "_npu_rotary_embedding"}, "_npu_paged_attention"
FUSED, SPLIT = "npu_fused_infer_attention_score", "_npu_paged_attention_splitfuse"
LATENT = {"_npu_reshape_and_cache_siso", "_npu_paged_attention_mla", "_npu_rotary_embedding"}
FIXED = f"{SPLIT}_v2"
EXPERTS, ROUTER = "npu_grouped_matmul", "npu_moe_gating_top_k"
GEMMA = {"npu_gemma_rms_norm", "npu_rotary_mul"}


def serve(model, options):
    found = SimpleNamespace(limited_uses=[])
    with engines.running(model, **OPTIONS | options) as llm:

        def watched(prompts, params):
            llm.collective_rpc("probe_uses")
            requests = engines.generate(llm, prompts, params)
            return requests, [ledger.Use(*use) for use in llm.collective_rpc("probe_uses")[-1]]

        greedy = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True)
        requests, found.greedy_uses = watched(PROMPTS, greedy)
        requests += engines.generate(llm, PROMPTS[-1:], greedy)
        found.greedy = [list(request.outputs[0].token_ids) for request in requests]
        found.prefix_hits = requests[-1].num_cached_tokens

        params = [sampling.params(name) for name in sampling.OPTIONS]
        requests, found.sampled_uses = watched(PROMPTS[1:2] * len(params), params)
        found.sampled = dict(zip(sampling.OPTIONS, map(_drawn, requests), strict=True))
        found.again = _drawn(engines.generate(llm, PROMPTS[1:2], sampling.params("top_k"))[0])

        scored = SamplingParams(max_tokens=1, prompt_logprobs=1, logprobs=2, n=2)
        (request,), found.scored_uses = watched(PROMPTS[3:4], scored)
        pairs = zip(request.prompt_logprobs[1:], PROMPTS[3][1:], strict=True)
        found.prompt_logprobs = [step[token].logprob for step, token in pairs]

        if HAS_BUDGETS:
            limited = SamplingParams(temperature=0, max_tokens=4, thinking_token_budget=2)
            named = SamplingParams(max_tokens=2, logprobs=4, logprob_token_ids=sampling.FEW)
            (request,), found.limited_uses = watched([[9, THINK]], limited)
            found.limited = list(request.outputs[0].token_ids)
            (request,), uses = watched(PROMPTS[1:2], named)
            found.scored_uses += uses
            step = request.outputs[0].logprobs[0]
            found.named = [step[token].logprob for token in sampling.FEW]

        found.ranks = llm.collective_rpc("probe_npu")
        found.patches = llm.collective_rpc("probe_patches")[0]
        if len(found.ranks) > 1:
            found.collectives = llm.collective_rpc("probe_collectives")
    return found


def _drawn(request):
    (output,) = request.outputs
    rows = [[step[token].logprob for token in range(VOCAB)] for step in output.logprobs]
    return list(output.token_ids), rows


def case(chip, shape, ranks, dtype, operators, *releases):
    if npu_models.runs_on_transformers(shape):
        operators = operators - {"npu_add_rms_norm", "_npu_rotary_embedding"}
    if npu_models.LACKS_FIXED_MASK and FIXED in operators:
        operators = operators - {FIXED} | {SPLIT}
    if EXPERTS in operators:
        operators = operators | {"npu_moe_init_routing_v2"}
    name, marks = f"{chip}-{shape}-{dtype}-tp{ranks}", pytest.mark.nightly(also_in_ci=releases)
    return pytest.param((chip, shape, ranks, dtype, operators), id=name, marks=marks)


V1, V2 = "0.20.2", NEWEST  # by their model runner
CASES = [
    case("A2", "qwen2", 1, "bfloat16", {*NORMS, *PAGED, FUSED}, V1),
    case("A2", "qwen2", 2, "float16", {*NORMS, *PAGED, FUSED}),
    case("A2", "gemma3", 1, "bfloat16", {*GEMMA, *PAGED, FUSED}, V2),
    case("A2", "gemma3", 2, "bfloat16", {*GEMMA, *PAGED, FUSED}),
    case("A2", "gemma2", 1, "bfloat16", {"npu_gemma_rms_norm"}),
    case("A2", "deepseek", 1, "float32", {*NORMS, "npu_rotary_mul", EXPERTS, ROUTER}),
    case("A2", "deepseek", 2, "float16", {*NORMS, *LATENT, FUSED, EXPERTS, ROUTER}),
    case("A2", "qwen2-moe", 2, "float32", {*NORMS, EXPERTS, f"{ROUTER}_softmax"}, "0.13.0", V1),
    case("310P", "qwen2", 1, "float16", {*NORMS, *PAGED, DECODE, FIXED}),
    case("310P", "qwen2", 2, "float16", {*NORMS, *PAGED, DECODE, FIXED}),
    case("310P", "gemma3", 1, "float32", {"npu_rms_norm"}, V1),
    case("310P", "gemma3", 2, "float32", {"npu_rms_norm"}),
    case("310P", "deepseek", 2, "float16", {*NORMS, "_npu_rotary_embedding", EXPERTS}),
    case("310P", "qwen2-moe", 1, "float16", {*NORMS, *PAGED, DECODE, FIXED, EXPERTS}, V1, V2),
    case("310P", "mistral", 1, "float16", {*NORMS, *PAGED, DECODE, SPLIT}, "0.13.0"),
    case("A5", "mistral", 1, "bfloat16", {*NORMS, "npu_apply_rotary_pos_emb", FUSED}),
    case("Ascend910A", "qwen2", 1, "float16", set()),
]


@pytest.fixture(scope="module", params=CASES)
def run(request, tmp_path_factory):
    chip, shape, ranks, dtype, operators = request.param
    model = npu_models.tiny(shape, tmp_path_factory.mktemp(shape), vocab_size=VOCAB)
    if dtype == "float16" and shape in ("deepseek", "qwen2-moe"):
        models.widen_router_margins(model)
    tokenizer = sampling.tokenizer(tmp_path_factory.mktemp("tokenizer"), VOCAB)
    asked = dtype if chip == "A2" or dtype == "float32" else "auto"
    options = dict(tokenizer=tokenizer, tensor_parallel_size=ranks, dtype=asked)
    if HAS_BUDGETS:
        markers = ("reasoning_start_str", "reasoning_end_str")
        options["reasoning_config"] = dict(zip(markers, sampling.text(THINK, DONE), strict=True))
    if ranks > 1 and "device_ids" in EngineArgs.__dataclass_fields__:
        options["device_ids"] = [2, 3]
    outcome = npu.run(serve, chip, model, options, VLLM_FL_TRIAL="0")
    known = dict(chip=chip, shape=shape, dtype=dtype, operators=operators, outcome=outcome)
    known |= dict(
        devices=options.get("device_ids", range(ranks)),
        tolerance=tolerance(model, dtype, prompt_logprobs),
        next_tolerance=tolerance(model, dtype, next_logprobs),
    )
    return SimpleNamespace(**vars(outcome.value), **known, reference=models.Reference(model))


def prompt_logprobs(reference):
    prompt = PROMPTS[3]
    return reference.logits(prompt).float().log_softmax(dim=1)[range(len(prompt) - 1), prompt[1:]]


def next_logprobs(reference):
    return reference.logits(PROMPTS[1])[-1].float().log_softmax(dim=0)


def tolerance(model, dtype, logprobs):
    """In log probability: twice transformers' own error in this dtype, at the 95th percentile."""
    exact, rounded = models.Reference(model), models.Reference(model, getattr(torch, dtype))
    errors = (logprobs(rounded) - logprobs(exact)).abs()
    return max(1e-3, 2 * errors.quantile(0.95).item())


def test_greedy_tokens_follow_transformers(run):
    gaps = []
    for prompt, answer in zip([*PROMPTS, PROMPTS[-1]], run.greedy, strict=True):
        logits = run.reference.logits(prompt + answer)[len(prompt) - 1 : -1]
        gaps += (logits.amax(dim=1) - logits[range(STEPS), answer]).tolist()
    most, share = {"float32": (0, 1), "float16": (0.03, 0.95), "bfloat16": (0.2, 0.85)}[run.dtype]
    assert max(gaps) <= most
    assert gaps.count(0) >= share * len(gaps)
    assert run.prefix_hits >= 128


def test_prompt_logprobs_follow_transformers(run):
    errors = (torch.tensor(run.prompt_logprobs) - prompt_logprobs(run.reference)).abs()
    assert errors.quantile(0.95) <= run.tolerance


def test_each_sampling_option_gives_transformers_distribution(run):
    prompt, errors = PROMPTS[1], {}
    for name, (tokens, rows) in run.sampled.items():
        logits = run.reference.logits(prompt + tokens)[len(prompt) - 1 : -1]
        for step, row in enumerate(torch.tensor(rows)):
            expected = sampling.expected(name, logits[step], prompt, tokens[:step])
            if name == "greedy":  # Model Runner V1 reports these before any processing
                assert row[tokens[step]] == row.max()
            assert row[tokens[step]] > -math.inf, (name, step)
            if run.dtype == "float32" or name.split()[0] not in ("top_k", "top_p", "min_p"):
                assert row.isfinite().equal(expected.isfinite()), (name, step)
            else:  # a rounding may move a token across the cut
                both = row.isfinite() & expected.isfinite()
                assert both.sum() >= 0.7 * max(row.isfinite().sum(), expected.isfinite().sum())
                row, expected = (x[both].log_softmax(dim=0) for x in (row, expected))
            errors[name, step] = (row - expected)[expected.isfinite()].abs().mean().item()
    assert {case: error for case, error in errors.items() if not error <= run.tolerance} == {}
    assert run.sampled["min_tokens"][0][3:] == [9]
    assert run.again[0][0] == run.sampled["top_k"][0][0]


def test_each_step_draws_anew(run):
    """In a distribution this flat, the same noise at each step keeps to one block of 64 tokens."""
    tokens, rows = run.sampled["hot"]
    assert len({token // 64 for token in tokens}) >= sampling.STEPS - 1
    assert (torch.tensor(rows).argmax(dim=1) == torch.tensor(tokens)).sum() <= 1


@pytest.mark.releases(">=0.20")
def test_a_thinking_budget_and_named_logprobs(run):
    assert run.limited.index(DONE) == 2
    errors = (torch.tensor(run.named) - next_logprobs(run.reference)[sampling.FEW]).abs()
    assert errors.max() <= run.next_tolerance
    assert errors.mean() <= run.tolerance


def test_the_vendors_operators_do_the_work(run):
    called = {use.operator.partition("::")[2] for use in run.greedy_uses}
    called = {name for name in called if "npu_" in name and "_cast" not in name}
    assert called >= run.operators
    assert (EXPERTS in run.operators) == any("moe_token_unpermute" in name for name in called)
    assert bool(called) == bool(run.operators)
    assert not {"failed", "displaced"} & set(run.patches.values()), run.outcome.output
    assert "but the original" not in run.outcome.output
    for index, rank in zip(run.devices, run.ranks, strict=True):
        assert rank["devices"] == [f"npu:{index}"] * 2
        assert (rank["dtype"], rank["pinned"]) == (f"torch.{run.dtype}", True)
        is_fractal = any("o_proj" in name for name in rank["fractal"])
        assert is_fractal == ((run.chip, run.dtype) == ("310P", "float16"))
    if len(run.ranks) > 1:
        assert "HcclAllReduce" in {use.kernel for use in run.greedy_uses}
        assert run.collectives == [[2**40 + 1, 2**41 + 1, 2**40 + 1]] * 2


def test_no_step_puts_the_vocabulary_on_the_ai_cpu(run):
    def is_wide(use):
        """A flat view of rows that are padded ends before the last one's padding."""
        sizes = [math.prod(shape) for shape in use.shapes]
        return any(n >= VOCAB and n % width in (0, VOCAB) for n in sizes for width in WIDTHS)

    uses = [*run.greedy_uses, *run.sampled_uses, *run.scored_uses]
    # Model Runner V1 ends a thinking budget with an indexed assignment.
    if run.chip != "310P" or not release.has_v1_runner():
        uses += run.limited_uses
    assert any(map(is_wide, uses))
    assert [use for use in uses if use.unit == table.CPU and is_wide(use)] == []


def test_none_of_our_code_waits_for_the_device(run):
    uses = [*run.greedy_uses, *run.sampled_uses, *run.scored_uses, *run.limited_uses]
    ours = [use for use in uses if use.kernel == "wait" and use.caller.startswith("vllm_fl")]
    # The rotary operator's own adapter uploads its token count.
    assert [use for use in ours if use.operator != "atb::_npu_rotary_embedding"] == []


def test_noise_comes_from_the_host_and_only_when_needed(run):
    everything = {use.operator.partition("::")[2].strip("_") for use in run.outcome.uses}
    assert not everything & {"lshift", "rshift", "bitwise_left_shift", "bitwise_right_shift"}
    assert "searchsorted" not in everything
    assert run.chip != "310P" or "index_fill" not in everything

    def drawn(uses):
        return [use for use in uses if use.caller.endswith((":_race", ":exponential_noise"))]

    assert "aten::uniform_" not in {use.operator for use in [*run.greedy_uses, *run.sampled_uses]}
    assert drawn(run.sampled_uses)
    assert not drawn(run.greedy_uses)
