"""On a vLLM that we have not reviewed, an engine follows what changed, or refuses by name at start.

Each case is a copy of the newest release with changes of the kinds that upstream makes.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import vllm_fl_patches
from support import later_release, models, processes
from support.releases import NEWEST

pytestmark = [pytest.mark.engine, pytest.mark.releases(f"=={NEWEST}")]

RUNNER, LAYERS = "v1/worker/gpu", "model_executor/layers"

# A kernel's meaning: the temperature counts twice.
HOTTER = [
    (
        f"{RUNNER}/sample/gumbel.py",
        "logits / temperature\n    tl.store",
        "logits / (2 * temperature)\n    tl.store",
    )
]
# A new argument of a kernel: min_p counts half.
SCALED_MIN_P = [
    (
        f"{RUNNER}/sample/min_p.py",
        "tl.constexpr,\n):",
        "tl.constexpr,\n    SCALE: tl.constexpr,\n):",
    ),
    (f"{RUNNER}/sample/min_p.py", "tl.log(min_p)", "tl.log(min_p * SCALE)"),
    (f"{RUNNER}/sample/min_p.py", "BLOCK_SIZE=BLOCK_SIZE,", "BLOCK_SIZE=BLOCK_SIZE, SCALE=0.5,"),
]
NEW_KERNEL = """
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import _murmur3_rotl32

class Favour:
    @staticmethod
    @triton.autotune(configs=[triton.Config({{"BONUS": 1.0}})], key=[])
    @triton.heuristics({{"WIDTH": lambda arguments: 512}})
    @triton.jit
    def _favour_kernel(logits_ptr, stride, BONUS: tl.constexpr, WIDTH: tl.constexpr):
        row = logits_ptr + tl.program_id(0) * stride
        token = _murmur3_rotl32(tl.full((), 3, tl.uint32), 1)
        tl.store(row + token, {best} + BONUS)

_favour_kernel = Favour._favour_kernel

class Sampler:"""


def new_kernel(best, condition="True"):
    """A kernel that makes token 6 the likeliest by 1."""
    step = "        logprobs_dims = self.get_logprobs_dims(idx_mapping_np)\n"
    launch = f"        if {condition}: _favour_kernel[(len(logits),)](logits, logits.stride(0))\n"
    path = f"{RUNNER}/sample/sampler.py"
    return [(path, "\nclass Sampler:", NEW_KERNEL.format(best=best)), (path, step, launch + step)]


FAVOURS = new_kernel("tl.load(row + tl.arange(0, WIDTH)).max(0)")
# Changed layer bodies: the gate's result doubles, and so does each routed expert's weight.
DOUBLED_GATE = [
    (
        f"{LAYERS}/activation.py",
        "return F.silu(x[..., :d]) * x[..., d:]",
        "return 2 * F.silu(x[..., :d]) * x[..., d:]",
    )
]
DOUBLED_ROUTING = [
    (
        f"{LAYERS}/fused_moe/router/grouped_topk_router.py",
        "topk_weights = topk_weights / topk_weights.sum(",
        "topk_weights = 2 * topk_weights / topk_weights.sum(",
    )
]
# A changed default: what marks a setting as unset is no longer false.
TRUTHY_SENTINEL = [
    (
        "config/utils.py",
        "(self) -> bool:\n        return False",
        "(self) -> bool:\n        return True",
    )
]
PHIMOE_MOVES = dict(
    moves=[("model_executor/models/phimoe.py", "model_executor/models/phi_moe.py")],
    edits=[("model_executor/models/registry.py", '("phimoe", ', '("phi_moe", ')],
)

SERVE = """
import json, sys
from vllm import SamplingParams
from support import engines

def serve(model):
    is_healthy, options = False, dict(logprobs_mode="processed_logprobs", max_model_len=64)
    cases = [dict(temperature=0), dict(temperature=0.7, min_p=0.1)]
    params = [SamplingParams(max_tokens=1, logprobs=20, detokenize=False, **c) for c in cases]
    try:
        with engines.running_tiny(model, **options) as llm:
            is_healthy = True
            found = engines.generate(llm, [[3, 4, 5]] * 2, params)
            steps = (each.outputs[0].logprobs[0] for each in found)
            mode = llm.llm_engine.vllm_config.compilation_config.mode
            return [int(mode), *({t: p.logprob for t, p in step.items()} for step in steps)]
    except Exception as error:
        assert not is_healthy, "the engine died on a request"
        return str(error)

print("RESULT", json.dumps([serve(model) for model in sys.argv[1:]]))
"""


def serve(variables, *folders, prelude=""):
    """For each model: the refusal, or the compilation mode and two requests' log probabilities."""
    process = processes.python("-c", prelude + SERVE, *folders, **variables)
    return processes.result(process), process.stdout + process.stderr


def assert_follows(found, logits, heat=0.7, min_p=0.1):
    assert not isinstance(found, str), found
    mode, *answers = found
    warm = logits / heat
    warm = warm.masked_fill(warm < warm.max() + torch.tensor(min_p).log(), -torch.inf)
    for answer, expected in zip(answers, (logits, warm), strict=True):
        wanted = expected.log_softmax(0)[[int(token) for token in answer]]
        torch.testing.assert_close(torch.tensor([*answer.values()]), wanted, atol=1e-3, rtol=0)
    assert mode == 0


def favoured(logits):
    return logits.index_fill(0, torch.tensor(6), logits.max() + 1)


def test_the_engine_follows_seven_changes_and_refuses_just_the_moved_model(tmp_path):
    edits = [*HOTTER, *SCALED_MIN_P, *FAVOURS, *DOUBLED_GATE, *DOUBLED_ROUTING, *TRUTHY_SENTINEL]
    variables = later_release.changed(
        tmp_path, edits + PHIMOE_MOVES["edits"], PHIMOE_MOVES["moves"]
    )
    model, phimoe = (models.tiny(shape, tmp_path / shape) for shape in ("deepseek", "phimoe"))
    models.edit_config(Path(phimoe), architectures=["PhiMoEForCausalLM"])
    reference = models.Reference(model)
    for name, weight in reference.model.state_dict().items():
        if ".mlp." in name and "down_proj" in name:
            weight *= 2  # of dense layers and shared experts for the gate, of others for the router
    # Its drift is allowed, so that only the new argument can keep that fallback out. vLLM's own
    # router would spend a minute in torch.compile.
    variables |= dict(PATCHKIT_ALLOW_DRIFT="runner.twin-min-p", TORCHDYNAMO_DISABLE="1")
    (served, refusal), log = serve(variables, model, phimoe)

    assert_follows(served, favoured(reference.logits([3, 4, 5])[-1]), heat=1.4, min_p=0.05)
    assert "model:PhiMoEForCausalLM needs the patch models.phimoe-bias (failed: " in refusal
    assert "the kernel takes SCALE, which the fallback does not know" in log
    for kernel in ("_temperature_kernel", "_min_p_kernel", "_favour_kernel"):
        assert log.count(f"{kernel} runs under Triton's interpreter, which is slower") == 1


@pytest.mark.nightly
def test_a_new_kernel_is_interpreted_also_where_vllm_has_the_real_triton(tmp_path):
    variables = later_release.changed(tmp_path, FAVOURS) | dict(CUDA_VISIBLE_DEVICES="")
    model = models.tiny("llama", tmp_path / "llama")
    (served,), _ = serve(variables, model)
    assert_follows(served, favoured(models.Reference(model).logits([3, 4, 5])[-1]))


@pytest.mark.nightly
def test_what_cannot_follow_is_refused_at_the_start(tmp_path):
    greedy = "self.sampling_states.any_greedy(idx_mapping_np)"
    assembly = 'tl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], tl.float32, True, 1)'
    edits = [
        *new_kernel(assembly, greedy),
        (f"{LAYERS}/mamba/short_conv.py", "y = C_p * Bx", "y = 2 * C_p * Bx"),
        (
            f"{LAYERS}/fused_moe/unquantized_fused_moe_method.py",
            "return self.moe_kernel.apply(",
            "return 2 * self.moe_kernel.apply(",
        ),
        (
            "model_executor/models/phimoe.py",
            "(self.lm_head, hidden_states)",
            "(self.lm_head, hidden_states) + self.lm_head.bias",
        ),
    ]
    shapes = ("llama", "lfm2", "qwen3-moe", "phimoe")
    folders = [models.tiny(shape, tmp_path / shape) for shape in shapes]
    models.edit_config(Path(folders[-1]), architectures=["PhiMoEForCausalLM"])
    refusals, _ = serve(later_release.changed(tmp_path, edits), *folders)
    names = ("_favour_kernel", "recurrent.short-convolution", "moe.experts", "models.phimoe-bias")
    for refusal, name in zip(refusals, names, strict=True):
        assert name in refusal


WITHOUT_TRITON = """
from vllm_fl import _machine
found = _machine.package_folder
_machine.package_folder = lambda name: None if name == "triton" else found(name)
"""


@pytest.mark.parametrize(
    ("edits", "prelude", "reason"),
    [
        pytest.param(
            [
                (file, "enable_prompt_embeds", "allow_prompt_embeds")
                for file in ("config/model.py", "engine/arg_utils.py", "config/vllm.py")
            ],
            "",
            "has no ModelConfig.enable_prompt_embeds",
            id="a refused feature's field is renamed",
            marks=pytest.mark.nightly,
        ),
        pytest.param(
            [("config/model.py", "use_fp64_gumbel: bool = False", "use_fp64_gumbel: bool = True")],
            "",
            "float64 Gumbel noise",
            id="a refused feature is on by default",
            marks=pytest.mark.nightly,
        ),
        pytest.param(
            [(f"{RUNNER}/block_table.py", "block_numbers * ", "(block_numbers + 1) * ")],
            "",
            "serving needs the patch runner.twin-slot-mappings (failed",
            id="a kernel that takes pointers changes",
            marks=pytest.mark.nightly,
        ),
        pytest.param(
            HOTTER,
            WITHOUT_TRITON,
            "sampling without Triton needs the patch runner.twin-temperature (failed",
            id="a kernel changes without Triton",
            marks=pytest.mark.nightly,
        ),
        pytest.param(
            FAVOURS,
            WITHOUT_TRITON,
            "_favour_kernel: it has no torch version in effect, and Triton",
            id="a kernel is new without Triton",
            marks=pytest.mark.nightly,
        ),
    ],
)
def test_a_change_that_no_model_can_follow_is_refused(tmp_path, edits, prelude, reason):
    model = models.tiny("llama", tmp_path / "llama")
    (refusal,), _ = serve(later_release.changed(tmp_path, edits), model, prelude=prelude)
    assert reason in refusal


@pytest.mark.nightly
def test_verify_accepts_a_harmless_change_and_not_a_new_meaning(tmp_path):
    harmless = (f"{RUNNER}/sample/min_p.py", "BLOCK_SIZE = 1024", "BLOCK_SIZE = 512")
    variables = later_release.changed(tmp_path, [*HOTTER, harmless])
    shutil.copytree(Path(vllm_fl_patches.__file__).parent, tmp_path / "vllm_fl_patches")
    fallbacks = ("runner.twin-min-p", "runner.twin-temperature")
    command = ("-m", "patchkit", "verify", "--accept", "--json", "--timeout", "400", *fallbacks)
    report = json.loads(processes.python(*command, **variables).stdout)
    verdicts = {row["id"]: row["verdict"] for row in report["results"]}
    assert verdicts == dict(zip(fallbacks, ("proven", "failed"), strict=True))

    model = models.tiny("llama", tmp_path / "llama")
    (served,), log = serve(variables, model)
    assert_follows(served, models.Reference(model).logits([3, 4, 5])[-1], heat=1.4)
    assert "_temperature_kernel runs under" in log and "_min_p_kernel runs under" not in log
