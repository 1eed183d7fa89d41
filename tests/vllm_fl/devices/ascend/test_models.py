"""Each kind of model on the published torch-npu wheel. An engine's run serves several tests."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer
from vllm.lora.request import LoRARequest

from cann import ledger
from support import engines, logprob_checks, models, npu, npu_models, pooling, vision
from support.releases import NEWEST
from vllm_fl.probes import lora as adapters

pytestmark = [pytest.mark.engine, pytest.mark.releases(">=0.35")]

PROBE = dict(worker_extension_cls="support.npu_probe.NPUProbe")
UNTRIED = dict(VLLM_FL_TRIAL="0")
WRITE, PAGED = "_npu_reshape_and_cache", "_npu_paged_attention"
FUSED, DENSE = "npu_fused_infer_attention_score", "npu_fusion_attention_v3"
ATTENTION, LATENT = {WRITE, FUSED}, {f"{WRITE}_siso", f"{PAGED}_mla", FUSED}
CHUNKED, RECURRENT = "npu_chunk_gated_delta_rule", "npu_recurrent_gated_delta_rule"
EXPERTS, NORM = "npu_grouped_matmul", "npu_rms_norm"
# In half precision a rounding sends some token to another expert, in transformers too, and that
# error would drown all others. There each token takes every expert; float32 tests the choice.
NO_CHOICE = {
    "qwen3-next": dict(num_experts=4, num_experts_per_tok=4),
    "deepseek": dict(n_routed_experts=4, n_group=1, topk_group=1),
    "gpt-oss": dict(num_local_experts=4, num_experts_per_tok=4),
    "llama4": dict(num_local_experts=1),
}


def recent_uses(llm):
    return [ledger.Use(*use) for use in llm.collective_rpc("probe_uses")[-1]]


def report(llm, requests):
    return SimpleNamespace(
        answers=requests,
        block=llm.llm_engine.vllm_config.cache_config.block_size,
        preemptions=engines.metric(llm, "vllm:num_preemptions"),
        uses=recent_uses(llm),
    )


def serve_text(model, options):
    with engines.running_tiny(model, **options) as llm:
        recent_uses(llm)
        answers = logprob_checks.run(llm)
        # Each soon needs another block, of which there are too few. So blocks also change hands.
        length = llm.llm_engine.vllm_config.cache_config.block_size - 6
        crowd = engines.generate(
            llm, models.random_prompts(*[length] * 8), logprob_checks.params(20)
        )
        return report(llm, logprob_checks.answers(crowd) + answers)


def serve_in_rounds(model, options, requests, asked):
    with engines.running(model, **options) as llm:
        recent_uses(llm)
        found = logprob_checks.with_preemption(llm, requests, **asked)
        return report(llm, logprob_checks.answers(found + llm.generate(requests, **asked)))


def text(shape, folder, dtype):
    """Gives how to serve, and by dtype transformers' logits for each answer, in a cycle."""
    changes = {} if dtype == "float32" else NO_CHOICE.get(shape, {})
    # With the first seed, Qwen3-Next's router has two logits that differ in their last bit.
    model = npu_models.tiny(shape, folder, seed=1, **changes)
    options = dict(enable_prefix_caching=True) if shape == "mamba2" else {}  # off by default
    return (serve_text, model, options), lambda dtype: [models.Reference(model, dtype).logits]


def images(shape, folder, dtype):
    model, cases = vision.tiny(shape, folder), vision.prompts(shape)
    if shape == "gemma3":  # the engine has another torchvision than we do, which resizes otherwise
        cases = [(words, [each.resize((56, 56)) for each in some]) for words, some in cases]

    def oracles(dtype):
        reference = vision.Reference(model, dtype)
        return [reference.logits_for(*case) for case in cases]

    options, asked = dict(max_num_batched_tokens=96), dict(sampling_params=vision.params(8))
    return (serve_in_rounds, model, options, vision.requests(cases), asked), oracles


def lora(shape, folder, dtype):
    """Three adapters and the base model share two slots and a batch."""
    model = npu_models.tiny(shape, folder / "base")
    everything = (*adapters.DENSE, "embed_tokens", "lm_head")
    kinds = {1: (everything, 8), 2: (("q_proj", "v_proj"), 4), 3: (adapters.DENSE, 16)}

    def oracles(dtype):
        merged = [
            adapters.adapter(model, folder / str(number), number, *kind, dtype=dtype)
            for number, kind in kinds.items()
        ]
        return [reference.logits for reference in (models.Reference(model, dtype), *merged)]

    oracles(torch.float32)  # saves them
    choices = [None, *(LoRARequest(str(n), n, str(folder / str(n))) for n in kinds)]
    prompts = models.random_prompts(3, 200, 40, 1, 90, 17, 60, 200)
    options = dict(enable_lora=True, enable_lora_embedding_modules=True, skip_tokenizer_init=True)
    options |= dict(max_loras=2, max_cpu_loras=3)
    asked = dict(sampling_params=logprob_checks.params(8), lora_request=choices * 2)
    requests = [dict(prompt_token_ids=prompt) for prompt in prompts]
    return (serve_in_rounds, model, options, requests, asked), oracles


def case(
    chip, kind, shape, dtype, operators, blocks=20, *, block=128, ranks=1, in_ci=False, tried=False
):
    """``tried`` starts as a user does. Timings then choose among kernels, and mean nothing here."""
    known, name = SimpleNamespace(**locals()), f"{chip}-{kind.__name__}-{shape}-{dtype}-tp{ranks}"
    return pytest.param(
        known, id=name + "-tried" * tried, marks=pytest.mark.nightly(also_in_ci=[NEWEST] * in_ci)
    )


DELTA = {*ATTENTION, CHUNKED}
CASES = [
    case("A2", text, "qwen3-next", "bfloat16", {*DELTA, RECURRENT}, block=256, ranks=2),
    case("A2", text, "qwen3-next", "float32", {EXPERTS}, block=256),
    case("A2", text, "qwen3.5", "bfloat16", DELTA, block=256, in_ci=True),
    case("A2", text, "qwen3.5", "float32", set(), ranks=2),
    case("A2", text, "mamba2", "float32", {NORM}, 12, block=64),
    case("A2", text, "falcon-h1", "bfloat16", ATTENTION),
    case("A2", text, "lfm2", "float16", ATTENTION),
    case("A2", text, "deepseek", "float16", {*LATENT, EXPERTS}, 12, in_ci=True),
    case("A2", text, "deepseek", "float32", {EXPERTS}, 12),
    case("A2", text, "gpt-oss", "bfloat16", {WRITE, FUSED, EXPERTS}),
    case("A2", text, "gpt-oss", "float32", {EXPERTS}),
    case("A2", text, "llama4", "float16", {*ATTENTION, EXPERTS}),
    case("A2", text, "llama4", "float32", {EXPERTS}),
    case("A2", text, "gemma4", "bfloat16", ATTENTION),
    case("A2", images, "qwen3-vl", "bfloat16", {*ATTENTION, DENSE}, 40),
    case("A2", images, "qwen3-vl", "float32", {DENSE}, 40),
    case("A2", images, "qwen2.5-vl", "float16", {*ATTENTION, DENSE}, 40),
    case("A2", images, "gemma3", "float32", {DENSE}, 40),
    case("A2", images, "gemma3", "bfloat16", {*ATTENTION, DENSE}, 40),
    case("A2", lora, "llama", "float16", ATTENTION, 40),
    case("A2", lora, "llama", "bfloat16", ATTENTION, 40, ranks=2),
    case("A2", text, "qwen3.5", "bfloat16", ATTENTION, block=256, tried=True),
    case("A2", text, "deepseek", "bfloat16", LATENT, 12, tried=True),
    case("A5", text, "qwen3.5", "bfloat16", {FUSED, CHUNKED}, block=256),
    case("A5", text, "lfm2", "bfloat16", {FUSED, "npu_fused_causal_conv1d"}),
    case("310P", text, "qwen3.5", "float16", {NORM}, block=256),
    case("310P", text, "deepseek", "float16", {EXPERTS}, 12),
    case("310P", lora, "llama", "float16", {WRITE, PAGED}, 40),
]


@pytest.fixture(scope="module", params=CASES)
def run(request, tmp_path_factory):
    known = request.param
    folder = tmp_path_factory.mktemp("model")
    (serve, model, options, *rest), oracles = known.kind(known.shape, folder, known.dtype)
    options = logprob_checks.OPTIONS | PROBE | options | dict(dtype=known.dtype)
    options |= dict(tensor_parallel_size=known.ranks, num_gpu_blocks_override=known.blocks)
    outcome = npu.run(serve, known.chip, model, options, *rest, **{} if known.tried else UNTRIED)
    return SimpleNamespace(known=known, oracles=oracles, log=outcome.output, **vars(outcome.value))


def assert_close(ours, theirs, exact, dtype):
    """``theirs()`` is what transformers gives in that dtype."""
    errors = (ours - exact).abs()
    if dtype == "float32":
        print(f"largest error: {errors.max():.2g}")
        assert errors.max() <= 1e-3
        return
    own = (theirs() - exact).abs()
    print(f"largest error: {errors.max():.2g}; transformers' own: {own.max():.2g}")
    assert errors.max() <= 2 * own.max()
    assert errors.mean() <= 2 * own.mean()


def assert_done_without_waiting(uses, operators):
    assert {use.operator.partition("::")[2] for use in uses} >= operators
    ours = [use for use in uses if use.kernel == "wait" and use.caller.startswith("vllm_fl")]
    # The rotary operator's own adapter uploads its token count.
    assert [use for use in ours if use.operator != "atb::_npu_rotary_embedding"] == []


def test_log_probabilities_follow_transformers(run):
    def expected(dtype):
        oracles, found = run.oracles(getattr(torch, dtype)), []
        for number, answer in enumerate(run.answers):
            logits = oracles[number % len(oracles)](answer.prompt + answer.tokens[:-1])
            rows = logits[len(answer.prompt) - 1 :].float().log_softmax(dim=1)
            found += [row[list(step)] for row, step in zip(rows, answer.logprobs, strict=True)]
        return torch.cat(found)

    ours = [x for answer in run.answers for step in answer.logprobs for x in step.values()]
    dtype = run.known.dtype
    assert len({token for answer in run.answers for token in answer.tokens}) > 4
    assert_close(torch.tensor(ours), lambda: expected(dtype), expected("float32"), dtype)


def test_requests_hit_the_prefix_cache_and_are_preempted(run):
    assert run.block == run.known.block
    assert run.answers[-1].cached >= run.block
    assert run.preemptions > 0


def test_the_vendors_operators_do_the_work_and_our_code_never_waits(run):
    assert_done_without_waiting(run.uses, run.known.operators)
    assert "is dropped" not in run.log


QUERY = "What is the capital of France?"


def pool(model, options, task, *inputs):
    with engines.running(model, **PROBE, **options, max_model_len=256) as llm:
        recent_uses(llm)
        field = dict(embed="embedding", classify="probs", score="score")[task]
        found = [getattr(each.outputs, field) for each in getattr(llm, task)(*inputs)]
        return found, recent_uses(llm)


def embedder(folder):
    """Gives the call, and from transformers' outputs for some inputs what it should return."""
    inputs = list(
        map(AutoTokenizer.from_pretrained(models.published(pooling.EMBEDDER)), pooling.TEXTS)
    )
    call = (models.published(pooling.EMBEDDER), {}, "embed", pooling.TEXTS)
    return call, inputs, lambda states: F.normalize(states.mean(dim=0), dim=0)


def reranker(folder):
    tokenizer = AutoTokenizer.from_pretrained(models.published(pooling.RERANKER))
    inputs = [tokenizer(QUERY, each) for each in pooling.TEXTS]
    return (
        (models.published(pooling.RERANKER), {}, "score", QUERY, pooling.TEXTS),
        inputs,
        lambda logits: logits[0],
    )


def classifier(folder):
    prompts = models.random_prompts(1, 2, 15, 17, 16, 70, 130, 150)
    model, requests = (
        pooling.tiny("bert-classifier", folder),
        [dict(prompt_token_ids=p) for p in prompts],
    )
    call = (model, dict(skip_tokenizer_init=True), "classify", requests)
    return (
        call,
        [dict(input_ids=prompt) for prompt in prompts],
        lambda logits: logits.softmax(dim=0),
    )


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        pytest.param(embedder, "float16", marks=pytest.mark.nightly),
        pytest.param(reranker, "float32", marks=pytest.mark.nightly(also_in_ci=[NEWEST])),
        pytest.param(classifier, "bfloat16", marks=pytest.mark.nightly),
    ],
)
def test_pooling_follows_transformers_and_our_code_never_waits(tmp_path, kind, dtype):
    (model, options, *call), inputs, pooled = kind(tmp_path)
    options |= dict(dtype=dtype, max_num_batched_tokens=512, max_num_seqs=8)
    found, uses = npu.run(pool, "A2", model, options, *call, **UNTRIED).value

    def expected(dtype):
        return torch.stack(
            [pooled(x) for x in pooling.outputs(model, inputs, getattr(torch, dtype))]
        )

    assert_close(torch.tensor(found), lambda: expected(dtype), expected("float32"), dtype)
    assert_done_without_waiting(uses, {DENSE})


def profiled_peak(model, context):
    options = dict(
        max_model_len=context, max_num_batched_tokens=512, max_num_seqs=2, dtype="float16"
    )
    with engines.running_tiny(model, **options) as llm:
        return llm.collective_rpc(lambda worker: worker.peak_activation_memory)[0]


@pytest.mark.nightly
@pytest.mark.releases(">=0.35")
def test_the_profiling_run_sees_what_an_mla_prefill_takes(tmp_path):
    """On the 310P that is the reference's masks, which grow with the context."""
    model = npu_models.tiny("deepseek", tmp_path, max_position_embeddings=8192)
    variables = dict(VLLM_FL_TRIAL="0", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    short, long = (npu.run(profiled_peak, "310P", model, n, **variables).value for n in (512, 8192))
    assert long - short > 512 * (8192 - 512)
