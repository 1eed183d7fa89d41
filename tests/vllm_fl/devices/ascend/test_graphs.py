"""Decode graphs on the published torch-npu wheel, which the stand-in records and replays."""

from unittest.mock import patch

import pytest
import torch

from cann import graphs
from support import engines, logprob_checks, models, modelslim, npu, npu_models, quantized
from support.releases import NEWEST
from vllm_fl.ops import Spec
from vllm_fl.probes.quantization import rounding

pytestmark = [pytest.mark.engine, pytest.mark.releases(">=0.35")]

OPTIONS = logprob_checks.OPTIONS | dict(
    worker_extension_cls="support.npu_probe.NPUProbe", num_gpu_blocks_override=20, dtype="float16"
)
UNTRIED = dict(VLLM_FL_TRIAL="0")
EAGER = "runs eagerly, without graphs: "


def answer(llm):
    """The answers, and how many steps were replayed. Requests end at different steps."""
    llm.collective_rpc("probe_launches")
    prompts = models.random_prompts(1, 9, 60, 125, 250)
    params = [logprob_checks.params(steps) for steps in (3, 10, 5, 8, 9)]
    found = logprob_checks.answers(engines.generate(llm, prompts, params))
    return found, llm.collective_rpc("probe_launches")[-1].get("aclmdlRIExecuteAsync", 0)


def serve(model, options):
    with engines.running_tiny(model, **OPTIONS | options) as llm:
        return answer(llm)


def tiny(shape, folder, seed=0):
    sizes = dict(moe_intermediate_size=64) if shape == "qwen3-moe" else {}
    model = npu_models.tiny(shape, folder, seed=seed, **sizes)
    if shape == "qwen3-moe":
        models.widen_router_margins(model)
    return model


def case(chip, shape, form="", *in_ci, **options):
    name, marks = (
        "-".join(filter(None, [chip, shape, form, *options])),
        pytest.mark.nightly(also_in_ci=in_ci),
    )
    return pytest.param(chip, shape, form, options, id=name, marks=marks)


@pytest.mark.parametrize(
    ("chip", "shape", "form", "options"),
    [
        case("A2", "qwen3-moe", "modelslim", NEWEST),
        case("A2", "qwen3-moe", tensor_parallel_size=2),
        case("A2", "qwen3-moe", tensor_parallel_size=2, enable_expert_parallel=True),
        case("A2", "mistral", block_size=256),
        case("310P", "llama", block_size=256),
        case("A2", "gpt-oss", "mxfp4", dtype="bfloat16"),
        case("310P", "qwen3-moe", tensor_parallel_size=2),
        case("310P", "qwen3-moe", "modelslim"),
        case("A5", "llama"),
    ],
)
def test_replayed_steps_follow_transformers(tmp_path, chip, shape, form, options):
    if form == "mxfp4":  # each token takes every expert, or a rounding would send some to another
        plain = npu_models.tiny(shape, tmp_path / "plain", num_local_experts=2)
        model = quantized.mxfp4(tmp_path / "plain", tmp_path / "ours")
    else:
        model = plain = tiny(shape, tmp_path / "plain")
    if form == "modelslim":
        modelslim.smooth(plain)
        model = modelslim.write(plain, tmp_path / "ours", modelslim.EVERY_TYPE)
    outcome = npu.run(serve, chip, model, options, VLLM_FL_STRICT="1")
    found, replays = outcome.value
    assert replays >= 8, outcome.output
    assert EAGER not in outcome.output
    half = modelslim.reference(plain, getattr(torch, (OPTIONS | options)["dtype"]))
    exact, rough = (
        modelslim.reference(plain).logits,
        rounding(half) if form == "modelslim" else half.logits,
    )
    logprob_checks.assert_follows(found, exact, 2 * logprob_checks.own_error(found, exact, rough))


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("chip", "shape", "options", "variables", "reason"),
    [
        ("A2", "llama", dict(enforce_eager=True), UNTRIED, "as was asked"),
        ("A2", "llama", {}, dict(CANN_FAULT="frozen length"), "in a graph, attention"),
        (
            "A2",
            "llama",
            {},
            UNTRIED | dict(CANN_FAULT="aclmdlRICaptureTaskGrpBegin"),
            "a capture failed",
        ),
        (
            "A2",
            "llama",
            dict(tensor_parallel_size=2),
            UNTRIED | dict(CANN_FAULT="stale sum"),
            "a capture failed with collectives that give other results",
        ),
        ("A2", "llama", dict(dtype="float32"), UNTRIED, "the attention of model.layers.0"),
        ("A2", "lfm2", {}, UNTRIED, "recurrent layers"),
        ("310P", "mistral", {}, UNTRIED, "in model.layers.0.self_attn.attn, this chip's mask"),
    ],
)
def test_what_cannot_be_captured_runs_eagerly_and_says_so_once(
    tmp_path, chip, shape, options, variables, reason
):
    variables = variables | dict(VLLM_CACHE_ROOT=str(tmp_path))  # no earlier trial's verdict
    outcome = npu.run(serve, chip, model := tiny(shape, tmp_path), options, **variables)
    found, replays = outcome.value
    ranks = options.get("tensor_parallel_size", 1)
    assert (replays, outcome.output.count(EAGER)) == (0, ranks), outcome.output
    assert EAGER + reason in outcome.output
    logprob_checks.assert_follows_roughly(found, model, "float16")


def try_attention(fault):
    """What the trial of graphs says about the attention kernel, with a fault in our code."""
    import torch_npu

    from vllm_fl.devices.ascend import attention, graph_trial

    torch_npu.npu.set_device(0)
    shape = dict(heads=4, kv_heads=2, head_size=64, adjusted=False, block_size=128)
    spec = graph_trial.spec_for(Spec.of("attention", torch.float16, **shape))
    write = attention.AscendPages.write

    def write_padding(self, step, *rows):
        if step.graph_inputs:  # to the first slot of the block that each row had before
            former = torch.arange(1, 11, 2, device="npu") * 128
            step.slots = torch.where(step.slots < 0, former, step.slots)
        write(self, step, *rows)

    faults = {
        "missed event": patch.object(torch_npu.npu.ExternalEvent, "record"),
        "padding": patch.object(attention.AscendPages, "write", write_padding),
    }
    if fault in faults:
        faults[fault].start()
    try:
        return graph_trial.disagreement(spec, torch.device("npu"))
    except RuntimeError as error:
        return str(error)


@pytest.mark.nightly(also_in_ci=[NEWEST])
@pytest.mark.parametrize(
    ("chip", "fault", "verdict"),
    [
        ("A2", "", None),
        ("310P", "", None),
        ("A2", "frozen length", "disagrees"),
        ("A2", "missed event", graphs.HANGS),
        ("A2", "padding", "disagrees"),
        ("310P", "padding", "disagrees"),
    ],
)
def test_the_trial_catches_each_fault(chip, fault, verdict):
    found = npu.run(try_attention, chip, fault, CANN_FAULT=fault).value
    assert found is None if verdict is None else verdict in found


def try_experts(spec, is_frozen):
    """What the trial of graphs says about a grouped matmul, which may keep its group sizes."""
    import torch_npu

    from vllm_fl.devices.ascend import graph_trial, graphs

    torch_npu.npu.set_device(0)
    product, kept = torch_npu.npu_grouped_matmul, []

    def frozen(*args, group_list, **kwargs):
        if not graphs._capturing:
            kept[:] = [group_list.clone()]
        return product(*args, group_list=kept[0], **kwargs)

    if is_frozen:
        patch.object(torch_npu, "npu_grouped_matmul", frozen).start()
    return graph_trial.disagreement(graph_trial.spec_for(spec), torch.device("npu"))


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("op", "form"),
    [
        ("grouped_linear", {}),
        ("quantized_grouped_linear", dict(kind="int8", groups=1, offsets=False, round_inputs=True)),
    ],
)
def test_the_trial_catches_frozen_groups_of_experts(op, form):
    spec = Spec.of(op, torch.float16, experts=8, rows=64, columns=64, **form)
    assert npu.run(try_experts, "A2", spec, False).value is None
    assert "disagrees" in npu.run(try_experts, "A2", spec, True).value


def serve_with_a_bad_router(model):
    """The router's kernel is chosen only at the model's first pass."""
    from vllm_fl.ops.manager import OpManager

    def problems(self, specs, module):
        return {each: "disagrees" for each in specs if each["of"].op == "topk_routing"}

    patch.object(OpManager, "problems", problems).start()
    return serve(model, {})


@pytest.mark.nightly
def test_a_router_that_fails_in_a_graph_turns_graphs_off(tmp_path):
    model = tiny("qwen3-moe", tmp_path)
    variables = dict(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_FL_PREFER="vendor")
    outcome = npu.run(serve_with_a_bad_router, "A2", model, **variables)
    found, replays = outcome.value
    assert replays == 0
    assert f"{EAGER}in a graph, topk_routing" in outcome.output
    logprob_checks.assert_follows_roughly(found, model, "float16")


def hook_one_rank(model):
    with engines.running_tiny(model, **OPTIONS, tensor_parallel_size=2) as llm:
        llm.collective_rpc("probe_hook", args=(True,))
        hooked = answer(llm)
        seen, _ = llm.collective_rpc("probe_hook", args=(False,))
        return hooked, seen, answer(llm)


@pytest.mark.nightly
def test_a_hook_on_one_rank_makes_all_run_eagerly_while_it_stays(tmp_path):
    model = tiny("llama", tmp_path)
    (hooked, none), seen, (later, replays) = npu.run(hook_one_rank, "A2", model, **UNTRIED).value
    assert none == 0
    assert min(seen, replays) >= 8
    logprob_checks.assert_follows_roughly(hooked + later, model, "float16")


def change_weights(old, new):
    """After each change: whose weights the engine should have, and what it answers."""
    found = []
    with engines.running_tiny(old, enable_sleep_mode=True, **OPTIONS) as llm:
        answer(llm)  # which fills the prefix cache
        llm.collective_rpc("probe_load", args=(new,))
        found.append((new, *answer(llm)))
        llm.sleep(1)
        llm.wake_up()
        found.append((new, *answer(llm)))
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        found.append((old, *answer(llm)))
        llm.collective_rpc("reload_weights", kwargs=dict(weights_path=new))
        found.append((new, *answer(llm)))
    return found


@pytest.mark.parametrize(
    ("chip", "shape", "form", "options"),
    [
        case("310P", "llama", "", NEWEST),
        case("A2", "qwen3-moe"),
        case("A2", "qwen3-moe", "fp8"),
        case("A2", "qwen3-moe", "awq"),
        case("310P", "qwen3-moe", "awq"),
        case("310P", "llama", "fp8"),
        case("A2", "qwen3-moe", "fp8", VLLM_RELOAD_MODE="layerwise"),
        case("310P", "qwen3-moe", "w8a8", VLLM_RELOAD_MODE="layerwise"),
        case("310P", "qwen3-moe", "w8a8"),
    ],
)
def test_an_update_a_sleep_and_a_reload_leave_no_stale_graph(tmp_path, chip, shape, form, options):
    writers = {
        "": lambda plain, _: plain,
        "fp8": lambda *folders: quantized.fp8(*folders, block=[16, 16]),
        "awq": quantized.awq,
        "w8a8": lambda *folders: quantized.compressed(*folders, quantized.W8A8),
    }
    plains = [tiny(shape, tmp_path / f"plain{seed}", seed) for seed in (0, 1)]
    served = {writers[form](each, tmp_path / str(at)): each for at, each in enumerate(plains)}
    for model, found, replays in npu.run(change_weights, chip, *served, **UNTRIED, **options).value:
        assert replays >= 8
        exact, half = (
            models.Reference(served[model]).logits,
            models.Reference(served[model], torch.float16),
        )
        rough = rounding(half) if form == "w8a8" else half.logits
        logprob_checks.assert_follows(
            found, exact, 2 * logprob_checks.own_error(found, exact, rough)
        )


def move_a_weight(model, is_noticed):
    from vllm_fl.devices.ascend import graph_runner

    if not is_noticed:
        patch.object(graph_runner._Captured, "is_stale", lambda self: False).start()
        patch("vllm_fl.devices.ascend.graphs.drop_all").start()
    with engines.running_tiny(model, **OPTIONS) as llm:
        engine = llm.llm_engine
        logprob_checks.leave_running(engine, models.random_prompts(120)[0], 40)
        llm.collective_rpc("probe_move")
        while engine.has_unfinished_requests():
            requests = engine.step()
        found, replays = answer(llm)
        return found + logprob_checks.answers(requests), replays


@pytest.mark.nightly
@pytest.mark.parametrize("is_noticed", [True, False])
def test_a_moved_tensor_is_captured_again_and_would_show_otherwise(tmp_path, is_noticed):
    model = tiny("llama", tmp_path)
    found, replays = npu.run(move_a_weight, "A2", model, is_noticed, **UNTRIED).value
    assert replays >= 8
    error = logprob_checks.errors(found, models.Reference(model).logits).max()
    assert error < 0.05 if is_noticed else error > 0.5


def room_for_the_cache(model, is_eager):
    """In bytes, and what the worker has set aside for graphs."""
    options = OPTIONS | dict(num_gpu_blocks_override=None, enforce_eager=is_eager)
    with engines.running_tiny(model, **options) as llm:
        config = llm.llm_engine.vllm_config.cache_config
        (aside,) = llm.collective_rpc(
            lambda worker: getattr(worker, "cudagraph_memory_estimate", 0)
        )
        return config.num_gpu_blocks * config.block_size * 2 * 2 * 32 * 2, aside


@pytest.mark.nightly
def test_memory_is_set_aside_for_graphs(tmp_path):
    model, variables = tiny("llama", tmp_path), UNTRIED | dict(VLLM_ENABLE_V1_MULTIPROCESSING="0")
    (eager, _), (room, aside) = (
        npu.run(room_for_the_cache, "A2", model, is_eager, **variables).value
        for is_eager in (True, False)
    )
    assert aside > 0
    assert eager - room == pytest.approx(aside, rel=0.5)
