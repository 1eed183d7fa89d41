"""Quantized checkpoints, beside the same weights dequantized in transformers."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from support import engines, logprob_checks, models, quantized, vision
from support.quantized import W8A8
from support.releases import NEWEST
from vllm_fl.probes import lora

pytestmark = pytest.mark.engine

OPTIONS = logprob_checks.OPTIONS | dict(
    worker_extension_cls="support.quantized_probe.QuantizedProbe"
)
EP = dict(tensor_parallel_size=2, enable_expert_parallel=True)
TP = dict(tensor_parallel_size=2)


def library(*groups, **options):
    return lambda plain, folder: quantized.compressed(plain, folder, *groups, **options)


def weights(bits, strategy, targets=("Linear",), inputs=None, **settings):
    settings = dict(num_bits=bits, strategy=strategy, **settings)
    return dict(targets=list(targets), weights=settings, input_activations=inputs)


STATIC = dict(num_bits=8, strategy="tensor", symmetric=False)
FP8_TOKENS = dict(num_bits=8, type="float", strategy="token", dynamic=True)
SPARE_O = quantized.PROJECTIONS.replace(".*", r"(?!.*0\.self_attn\.o_proj).*", 1)
WITH_HEAD = f"lm_head|{quantized.PROJECTIONS}"
WITH_INDEXER = rf".*indexer\.(wk|wq_b)$|(?!.*weights_proj){quantized.PROJECTIONS}"
WRITERS = {
    "w8a8": library(W8A8),
    "w8a8-static": library(weights(8, "tensor", inputs=STATIC), ignore=["lm_head", "re:.*0.mlp"]),
    "w4a16": library(weights(4, "group", group_size=32)),
    "w4a16-zeros": library(weights(4, "group", group_size=16, symmetric=False, actorder="weight")),
    "w8a16-and-w4a16": library(
        weights(8, "channel", ["re:.*attn.*proj"]), weights(4, "channel", ["re:.*mlp.*proj"])
    ),
    # The library takes the least of the patterns that match, and not the first.
    "overlapping": library(
        weights(4, "channel", ["re:model.*proj"]), weights(8, "channel", ["re:.*attn.*proj"])
    ),
    "fp8-channels": library(weights(8, "channel", type="float", inputs=FP8_TOKENS)),
    "awq": partial(quantized.awq, layers=SPARE_O),
    "gptq": partial(quantized.gptq, layers=WITH_HEAD, lm_head=True),
    "gptq-zeros": partial(quantized.gptq, sym=False, group=8),
    "gptq-8-v2": partial(quantized.gptq, bits=8, group=-1, sym=False, checkpoint_format="gptq_v2"),
    "fp8": partial(quantized.fp8, layers=SPARE_O, ignored_layers=["layers.0.self_attn.o_proj"]),
    # Some rows and columns end inside a block.
    "fp8-blocks": partial(quantized.fp8, block=[16, 48], fmt="float8_e4m3fn"),
    # As DeepSeek-V3.2 and GLM-5 are published.
    "fp8-indexer": partial(quantized.fp8, block=[16, 16], layers=WITH_INDEXER),
    "mxfp4": quantized.mxfp4,
}


def case(scheme, shape, *in_ci, marks=(), **options):
    name = "-".join([scheme, shape, *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(
        scheme, shape, options, id=name, marks=[pytest.mark.nightly(also_in_ci=in_ci), *marks]
    )


def write(scheme, shape, folder, **changes):
    """Gives the quantized checkpoint, and the plain one with the same weights."""
    plain = models.tiny(shape, folder / "plain", **changes)
    return WRITERS[scheme](folder / "plain", folder / "quantized"), plain


def layer_bytes(model):
    tensors = load_file(Path(model, "model.safetensors"))
    return sum(x.nbytes for name, x in tensors.items() if "_proj" in name)


@pytest.mark.parametrize(
    ("scheme", "shape", "options"),
    [
        case("w8a8", "qwen3-moe", NEWEST),
        case("overlapping", "llama", NEWEST),
        case("w8a8", "qwen3-moe", **EP),
        case("w8a8-static", "llama", **TP),
        case("w4a16", "qwen3-next", "0.20.2"),
        case("w4a16-zeros", "qwen3-moe"),
        case("w8a8", "qwen3.5", marks=[pytest.mark.releases(">=0.35")]),
        case("gptq", "llama", marks=[pytest.mark.releases(">=0.35")], compilation_config=3),
        case("w8a16-and-w4a16", "llama"),
        case("fp8-channels", "qwen2"),
        case("awq", "qwen3-moe", **TP),
        case("gptq", "qwen2", "0.13.0"),
        case("gptq-zeros", "qwen3-moe"),
        case("gptq-8-v2", "llama"),
        case("fp8", "qwen3-moe"),
        case("fp8-blocks", "deepseek", NEWEST, **TP),
        case("fp8-indexer", "deepseek-v3.2", marks=[pytest.mark.releases(">=0.35")]),
    ],
)
def test_it_follows_transformers_and_stays_compressed(tmp_path, scheme, shape, options):
    model, plain = write(scheme, shape, tmp_path)
    with engines.running_tiny(model, **OPTIONS, **options) as llm:
        found, held = logprob_checks.run(llm), sum(llm.collective_rpc("probe_bytes"))
    # The CPU rounds no activations, so even float32's tolerance holds.
    logprob_checks.assert_follows(found, models.Reference(plain).logits)
    # Scales weigh more in layers this small, and more in float32 than in the file.
    assert layer_bytes(plain) / 9 < held < min(1.75 * layer_bytes(model), layer_bytes(plain) * 0.6)


@pytest.mark.parametrize(
    ("scheme", "shape", "options"),
    [
        case("mxfp4", "gpt-oss", NEWEST),
        case("mxfp4", "gpt-oss", **TP),
        case("mxfp4", "gpt-oss", **EP),
    ],
)
def test_gpt_oss_in_mxfp4(tmp_path, scheme, shape, options):
    model, plain = write(scheme, shape, tmp_path, intermediate_size=96)  # no two equal shards
    with engines.running_tiny(model, **OPTIONS, **options) as llm:
        found = logprob_checks.run(llm)
    logprob_checks.assert_follows(found, models.Reference(plain).logits)


@pytest.mark.nightly
@pytest.mark.releases(">=0.35")
def test_stacked_and_transposed_experts_in_fp8(tmp_path):
    """Qwen3-VL-MoE's checkpoints hold all experts in one tensor, with the inputs first."""
    plain = vision.tiny("qwen3-vl-moe", tmp_path / "plain")
    weights = quantized.copy_config(plain, model := tmp_path / "ours")
    packed = dict(weights)
    for name in [name for name in weights if name.endswith("_proj")]:
        blocks = weights[name].unflatten(2, (-1, 16)).unflatten(1, (-1, 16))
        scales = blocks.abs().amax(dim=(2, 4), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        packed |= {
            name: codes.view(weights[name].shape),
            f"{name}_scale_inv": scales.squeeze((2, 4)),
        }
        weights[name] = (codes.float() * scales).view(weights[name].shape)
        packed |= {key: packed[key].mT for key in (name, f"{name}_scale_inv")}
    assert packed[name.replace("down", "gate_up")].shape == (8, 64, 96)
    quantized.save_weights(weights, plain)
    quantized.save_weights(packed, model)
    settings = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[16, 16])
    models.edit_config(model, quantization_config=settings)
    for file in Path(plain).glob("*.jinja"):
        shutil.copy(file, model)
    with engines.running(str(model), **OPTIONS, limit_mm_per_prompt=dict(image=0, video=0)) as llm:
        found = logprob_checks.run(llm)
    logprob_checks.assert_follows(found, models.Reference(plain).logits)


@pytest.mark.nightly
@pytest.mark.releases("<0.21")  # later, Bloom takes every tensor for an unpacked one
def test_a_model_may_reorder_the_heads_of_a_packed_weight(tmp_path):
    """Bloom's checkpoint holds q, k and v in one tensor, head by head."""
    model, plain = write("awq", "bloom", tmp_path)
    with engines.running_tiny(model, **OPTIONS) as llm:
        found = logprob_checks.run(llm)
    with engines.running_tiny(plain, **OPTIONS) as llm:  # its GELU is not transformers'
        expected = logprob_checks.run(llm)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs == [pytest.approx(step, abs=1e-3) for step in theirs.logprobs]


@pytest.mark.parametrize(
    ("scheme", "shape", "options"),
    [case("w8a8", "llama", dtype="bfloat16"), case("awq", "llama", dtype="float16")],
)
def test_half_precision_errs_as_transformers_does(tmp_path, scheme, shape, options):
    model, plain = write(scheme, shape, tmp_path)
    with engines.running_tiny(model, **OPTIONS, **options) as llm:
        found = logprob_checks.run(llm)
    logprob_checks.assert_follows_roughly(found, plain, options["dtype"])


@pytest.mark.parametrize(
    ("scheme", "shape", "options"), [case("awq", "llama"), case("w8a8", "llama", "0.13.0")]
)
def test_lora_adapts_a_quantized_base(tmp_path, scheme, shape, options):
    model, plain = write(scheme, shape, tmp_path)
    merged = lora.adapter(plain, tmp_path / "adapter", seed=1)
    request = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
    prompts = [dict(prompt_token_ids=each) for each in models.random_prompts(40, 70)]
    with engines.running_tiny(model, **OPTIONS, enable_lora=True) as llm:
        adapted, base = logprob_checks.answers(
            llm.generate(prompts, logprob_checks.params(12), lora_request=[request, None])
        )
    logprob_checks.assert_follows([adapted], merged.logits)
    logprob_checks.assert_follows([base], models.Reference(plain).logits)


@pytest.mark.releases(">=0.20")
@pytest.mark.parametrize(
    ("scheme", "shape", "options"),
    [
        case("fp8-blocks", "deepseek", "0.20.2"),
        case("w4a16-zeros", "qwen3-moe"),
        case("gptq", "llama"),
    ],
)
def test_an_update_takes_quantized_weights_and_refuses_plain_ones(tmp_path, scheme, shape, options):
    from support import trainers
    from vllm_fl.weight_transfer import WeightTransferError

    old, _ = write(scheme, shape, tmp_path / "old")
    new, plain = write(scheme, shape, tmp_path / "new", seed=1)
    options = OPTIONS | options | dict(weight_transfer_config={"backend": "ipc"})
    with engines.running_tiny(old, **options) as llm:
        live = trainers.Live(old, "ipc", options.get("tensor_parallel_size", 1), llm)

        def train(engine):
            sender = live.sender(engine)
            with pytest.raises(WeightTransferError, match="does not take"):
                sender.send(load_file(Path(plain, "model.safetensors")))
            sender.send(load_file(Path(new, "model.safetensors")))

        outcome = trainers.run(train, llm)
        assert outcome.error is None, outcome.error
        found = logprob_checks.run(llm)
    logprob_checks.assert_follows(found, models.Reference(plain).logits)


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (None, "lacks model.layers.1.self_attn.k_proj.weight_scale"),
        (torch.ones(33, 1), r"weight_scale for \S+qkv_proj has 33 rows where its weight needs 32"),
        (torch.ones(32, 1, dtype=torch.uint8), r"weight_scale for \S+qkv_proj is torch.uint8"),
        (torch.ones(32, 2), r"weight_scale for \S+qkv_proj has the shape \[32, 2\]"),
    ],
)
def test_a_checkpoint_that_belies_its_settings_stops_the_start(tmp_path, damage, reason):
    model, _ = write("w8a8", "llama", tmp_path)
    path, name = Path(model, "model.safetensors"), "model.layers.1.self_attn.k_proj.weight_scale"
    tensors = load_file(path) | {name: damage}
    save_file({name: x.clone() for name, x in tensors.items() if x is not None}, path)
    with pytest.raises(RuntimeError, match=reason), engines.running_tiny(model):
        pass


@pytest.mark.nightly(also_in_ci=[NEWEST])
@pytest.mark.parametrize("name", ["mlp.down_proj.weight", "input_layernorm.weight"])
def test_a_missing_tensor_stops_the_start(tmp_path, name):
    model, _ = write("w8a8", "llama", tmp_path)
    tensors = load_file(path := Path(model, "model.safetensors"))
    save_file({key: x.clone() for key, x in tensors.items() if not key.endswith(f"1.{name}")}, path)
    with pytest.raises(RuntimeError, match=f"layers.1.{name}"), engines.running_tiny(model):
        pass


@pytest.mark.nightly(also_in_ci=[NEWEST])
@pytest.mark.parametrize(("rows", "columns"), [(2, 1), (1, 2)])
def test_a_weight_that_is_too_large_stops_the_start(tmp_path, rows, columns):
    model, _ = write("w8a8", "llama", tmp_path)
    path = Path(model, "model.safetensors")
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    name = "model.layers.1.self_attn.k_proj.weight"
    tensors[name] = tensors[name].repeat(rows, columns)
    tensors[f"{name}_scale"] = tensors[f"{name}_scale"].repeat(rows, 1)
    save_file(tensors, path)
    reason = r"weight for \S+1.self_attn.qkv_proj has (64 rows|128 columns) where the model has"
    with pytest.raises(RuntimeError, match=reason), engines.running_tiny(model):
        pass


@pytest.mark.nightly(also_in_ci=[NEWEST])
def test_scales_that_are_stored_as_exponents(tmp_path):
    model, plain = write("fp8-blocks", "llama", tmp_path)
    files = [Path(folder, "model.safetensors") for folder in (model, plain)]
    tensors, weights = map(load_file, files)
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        rounded, stem = tensors[name].to(torch.float8_e8m0fnu), name.removesuffix("_scale_inv")
        tensors[name], (rows, columns) = rounded.view(torch.uint8), tensors[stem].shape
        scales = rounded.float().repeat_interleave(16, 0).repeat_interleave(48, 1)
        weights[stem] = tensors[stem].float() * scales[:rows, :columns]
    for stored, file in zip((tensors, weights), files, strict=True):
        save_file({name: x.clone() for name, x in stored.items()}, file)
    with engines.running_tiny(model, **OPTIONS) as llm:
        found = logprob_checks.run(llm)
    logprob_checks.assert_follows(found, models.Reference(plain).logits)


@pytest.mark.nightly
def test_shuffled_groups_are_noticed_where_the_settings_deny_them(tmp_path):
    models.tiny("llama", tmp_path / "plain")
    model = quantized.gptq(tmp_path / "plain", tmp_path / "ours", desc_act=True, static_groups=True)
    with pytest.raises(RuntimeError, match="in activation order"), engines.running_tiny(model):
        pass


@pytest.mark.nightly
@pytest.mark.parametrize(("scheme", "layer"), [("w8a8-static", "0.mlp."), ("fp8", "0.self_attn.o")])
def test_without_weights_the_settings_say_which_layers_are_plain(tmp_path, scheme, layer):
    model, _ = write(scheme, "llama", tmp_path)
    Path(model, "model.safetensors").unlink()
    with engines.running_tiny(model, **OPTIONS, load_format="dummy") as llm:
        (kinds,) = llm.collective_rpc("probe_methods")
    assert len(kinds) == 8
    assert kinds == {
        n: "UnquantizedLinearMethod" if layer in n else "QuantizedLinear" for n in kinds
    }


@pytest.mark.nightly
def test_smollm_in_w8a8_keeps_its_perplexity(tmp_path):
    text = Path(__file__).parents[3].joinpath("LICENSE").read_text()
    with engines.running(quantized.smollm_w8a8(tmp_path), max_model_len=512) as llm:
        tokens = llm.get_tokenizer().encode(" ".join(text.split()))[:400]
        (request,) = engines.generate(
            llm, [tokens], SamplingParams(max_tokens=1, prompt_logprobs=0)
        )
    steps = zip(tokens[1:], request.prompt_logprobs[1:], strict=True)
    ours = (-torch.tensor([step[token].logprob for token, step in steps]).mean()).exp()
    logits = models.Reference(models.published(models.SMOLLM)).logits(tokens)
    theirs = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])).exp()
    print(f"perplexity: {ours:.3f}; unquantized, in transformers: {theirs:.3f}")
    assert ours / theirs == pytest.approx(1, abs=0.05)
