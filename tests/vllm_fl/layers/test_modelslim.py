"""ModelSlim's checkpoints, beside the weights that ModelSlim's own layers multiply by."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs

from support import engines, logprob_checks, models, modelslim
from support.modelslim import DESCRIPTION, EVERY_TYPE
from support.releases import NEWEST

pytestmark = pytest.mark.engine

LAYER = "model.layers.1."
Q, NORM = f"{LAYER}self_attn.q_proj", f"{LAYER}input_layernorm"
STATIC = {"_proj": "W8A8"}
# ModelSlim's recipe for Qwen3-32B leaves one gate_proj unquantized, and not its up_proj.
BESIDE_PLAIN = {"gate_proj|k_proj": "FLOAT", "q_proj": "W8A8", "v_proj": "W8A8_DYNAMIC"}
BESIDE_PLAIN |= {"_proj": "W8A8_MIX"}


def as_older_files(tensors, description):
    """A bias is only in ``quant_bias``, and a smoothed norm's tensors in its ``module``."""
    for name in [name for name in tensors if name.endswith(".bias")]:
        bias, _ = tensors.pop(name), description.pop(name)
        if "norm" in name:
            norm = name.removesuffix(".bias")
            moved = {
                f"{norm}.module.bias": bias,
                f"{norm}.module.weight": tensors[f"{norm}.weight"],
            }
            tensors |= moved | {f"{norm}.weight": torch.ones_like(bias)}
            description |= dict.fromkeys(moved, "W8A8")


def with_extras(tensors, description):
    """The scales of an int8 KV cache, an MTP head's rotation, and keys that name no tensor."""
    for leaf in ("k_proj.kv_cache_scale", "v_proj.kv_cache_offset", "fa_q.scale", "fa_v.offset"):
        tensors[f"{LAYER}self_attn.{leaf}"] = torch.ones(32)
        description[f"{LAYER}self_attn.{leaf}"] = "C8"
    description |= dict(kv_cache_type="C8", fa_quant_type=None, optional=dict(quarot={}))
    tensors["rot.weight"], description["is_rot_used"] = torch.eye(64), True
    for name in [name for name, kind in description.items() if kind == "W8A8_MIX"]:
        if name.endswith("input_scale"):  # rounded, as older writers do
            tensors[name] = tensors[name] * 1.004


def scatter(model):
    """Puts each layer's tensors in several files, so that they come in another order."""
    (file,) = Path(model).glob("*.safetensors")
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    for path in [file, *Path(model).glob("*.index.json")]:
        path.unlink()
    for part in range(3):
        share = {name: x for name, x in tensors.items() if len(name) % 3 == part}
        save_file(share, Path(model, f"quant_model_weights-{part}.safetensors"))


def case(name, shape, types, *in_ci, dtype="float16", change=with_extras, **options):
    marks = pytest.mark.nightly(also_in_ci=in_ci)
    return pytest.param(shape, types, dtype, change, options, id=name, marks=marks)


@pytest.mark.parametrize(
    ("shape", "types", "dtype", "change", "options"),
    [
        case("every-type", "qwen3-moe", EVERY_TYPE, NEWEST),
        case("every-type-tp", "qwen3-moe", EVERY_TYPE, tensor_parallel_size=2),
        case("ep", "qwen3-moe", EVERY_TYPE, tensor_parallel_size=2, enable_expert_parallel=True),
        case("older", "llama", STATIC, NEWEST, change=as_older_files, quantization="ascend"),
        case("bfloat16", "qwen2", {"(?<!down)_proj|lm_head": "W8A8"}, dtype="bfloat16"),
        case("beside-plain", "llama", BESIDE_PLAIN, tensor_parallel_size=2),
        case("w4a8", "llama", {"[qkv]_proj": "W8A16", "_proj": "W4A8_DYNAMIC"}),
        case("mla", "deepseek", {"kv_b": "FLOAT", "attn.*_proj": "W8A8", "_proj": "W8A8_DYNAMIC"}),
    ],
)
def test_it_follows_transformers(tmp_path, shape, types, dtype, change, options):
    plain = models.tiny(shape, tmp_path / "plain")
    modelslim.smooth(plain, r"input_layernorm|self_attn\.([qkvo]_proj|q_a_proj|\w+mqa)")
    model = modelslim.write(plain, tmp_path / "quantized", types, dtype)
    modelslim.edit(model, change)
    scatter(model)
    probe = dict(worker_extension_cls="support.quantized_probe.QuantizedProbe")
    with engines.running_tiny(model, **logprob_checks.OPTIONS, **probe, **options) as llm:
        found, methods = logprob_checks.run(llm), llm.collective_rpc("probe_methods")[0]
    assert methods[f"{LAYER}self_attn.o_proj"] == "QuantizedLinear"
    # A bias that is only in quant_bias has been rounded.
    tolerance = 5e-3 if change is as_older_files else 1e-3
    logprob_checks.assert_follows(found, modelslim.reference(plain).logits, tolerance)
    assert (
        logprob_checks.errors(found, models.Reference(plain).logits).max() > 0.5
    )  # without biases


@pytest.mark.nightly
@pytest.mark.releases(">=0.20")
def test_a_reload_takes_another_checkpoint(tmp_path):
    folders = []
    for seed in (0, 1):
        modelslim.smooth(plain := models.tiny("qwen3-moe", tmp_path / f"plain{seed}", seed))
        folders.append(modelslim.write(plain, tmp_path / str(seed), EVERY_TYPE))
    with engines.running_tiny(folders[0], **logprob_checks.OPTIONS) as llm:
        llm.collective_rpc("reload_weights", kwargs=dict(weights_path=folders[1]))
        found = logprob_checks.run(llm)
    logprob_checks.assert_follows(found, modelslim.reference(plain).logits)


def shift(name, by):
    return lambda tensors, _: tensors[name].add_(by)


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("shape", "change", "reason"),
    [
        ("llama", lambda tensors, _: tensors.pop(f"{Q}.input_scale"), f"lacks {Q}.input_scale"),
        ("llama", shift(f"{LAYER}mlp.up_proj.weight_offset", 1), "weight_offset .* is not zero"),
        (
            "qwen3-moe",
            shift("model.layers.0.mlp.experts.1.down_proj.quant_bias", 9),
            "down_proj.bias|w2_bias",
        ),
    ],
)
def test_what_would_change_the_answers_stops_the_start(tmp_path, shape, change, reason):
    model = modelslim.write(models.tiny(shape, tmp_path / "plain"), tmp_path / "ours", EVERY_TYPE)
    modelslim.edit(model, change)
    with pytest.raises((RuntimeError, KeyError), match=reason), engines.running_tiny(model):
        pass


@pytest.mark.nightly
def test_a_norm_with_another_weight_for_plain_layers_stops_the_start(tmp_path):
    modelslim.smooth(plain := models.tiny("llama", tmp_path / "plain"))
    model = modelslim.write(plain, tmp_path / "ours", {"[qkv]_proj": "W8A8"})
    modelslim.edit(model, as_older_files)
    with pytest.raises(RuntimeError, match="one weight for quantized"), engines.running_tiny(model):
        pass


@pytest.fixture
def weightless(tmp_path):
    engines.preload(models.tiny("llama", tmp_path))
    (tmp_path / "model.safetensors").unlink()
    return tmp_path


def configure(folder, **options):
    return EngineArgs(str(folder), skip_tokenizer_init=True, **options).create_engine_config()


OTHER_TYPES = ["W8A8_MXFP8", "W4A4_DYNAMIC", "W4A4_FLATQUANT_DYNAMIC", "W8A8S", "W8A8SC", "W4A16"]
EXPERT = f"{LAYER}mlp.experts.{{}}.up_proj.weight"


@pytest.mark.nightly(also_in_ci=["0.13.0", NEWEST])
@pytest.mark.parametrize(
    ("description", "reason"),
    [
        *(({f"{Q}.weight": kind}, f"ModelSlim's type {kind} .in {Q}") for kind in OTHER_TYPES),
        (dict(metadata=dict(quarot=dict(heads_rotation={}))), "online rotations"),
        ({f"{Q}.kronecker_rotation_m": "FLOAT"}, "with kronecker_rotation"),
        ({f"{LAYER}self_attn.indexer.q_rot": "FLOAT"}, "with q_rot"),
        ({f"{Q}.div.mul_scale": "FLOAT"}, "with div.mul_scale"),
        ({f"{Q}.weight_scale_second": "W4A8_DYNAMIC"}, "with weight_scale_second"),
        (
            {EXPERT.format(0): "W8A8", EXPERT.format(1): "FLOAT"},
            "experts of one layer in different",
        ),
        (dict(version="1.0.0"), "gives no weight a type"),
        ([1], "is not valid"),
    ],
)
def test_what_we_lack_is_refused_before_any_weight_loads(weightless, description, reason):
    (weightless / DESCRIPTION).write_text(json.dumps(description))
    with pytest.raises(ValueError, match=reason):
        configure(weightless)


@pytest.mark.nightly(also_in_ci=["0.13.0", NEWEST])
def test_where_the_description_may_be(weightless):
    with pytest.raises(ValueError, match=f"has no {DESCRIPTION}"):
        configure(weightless, quantization="ascend")
    models.edit_config(weightless, quantize="w8a8")
    with pytest.raises(ValueError, match=f"has no {DESCRIPTION}"):
        configure(weightless)
    description = {f"{Q}.weight": "W8A8", f"{NORM}.bias": "FLOAT"}
    models.edit_config(weightless, quantization_config=description)
    assert configure(weightless).quant_config.biased == [NORM, Q]
    models.edit_config(weightless, quantization_config={})
    # As an editor on Windows saves it.
    text = json.dumps(description, indent=2).replace("\n", "\r\n")
    (weightless / DESCRIPTION).write_text(text, encoding="utf-8-sig")
    assert configure(weightless).quant_config.biased == [NORM, Q]
    (weightless / DESCRIPTION).rename(weightless / "quant_model_description_w8a8.json")
    assert configure(weightless).quant_config.biased == [NORM, Q]


@pytest.mark.nightly(also_in_ci=[NEWEST])
@pytest.mark.parametrize(
    ("options", "feature"), [(dict(enable_lora=True), "LoRA"), (dict(runner="pooling"), "pooling")]
)
def test_what_needs_unrotated_hidden_states_is_refused(weightless, options, feature):
    description = {f"{Q}.weight": "W8A8"}
    (weightless / DESCRIPTION).write_text(json.dumps(description))
    assert configure(weightless, **options)
    rotation = dict(rotation_map=dict(global_rotation="optional/quarot.safetensors"))
    (weightless / DESCRIPTION).write_text(
        json.dumps(description | dict(optional=dict(quarot=rotation)))
    )
    assert configure(weightless)
    with pytest.raises(ValueError, match=f"{feature} on a checkpoint that QuaRot has rotated"):
        configure(weightless, **options)


@pytest.mark.nightly
@pytest.mark.releases(">=0.20")
def test_an_update_takes_dynamic_types_and_refuses_static_ones(tmp_path):
    from support import trainers
    from vllm_fl.weight_transfer import WeightTransferError

    def written(name, seed, kind):
        plain = models.tiny("llama", tmp_path / f"plain-{name}", seed)
        folder = modelslim.write(plain, tmp_path / name, {"_proj": kind})
        return plain, folder, load_file(next(Path(folder).glob("*.safetensors")))

    (_, old, static), (plain, _, new) = written("old", 0, "W8A8"), written("new", 1, "W8A8_DYNAMIC")
    new |= {
        name.removesuffix("_scale").removesuffix("weight") + "bias": torch.zeros(len(x))
        for name, x in new.items()
        if name.endswith("_scale")
    }
    options = logprob_checks.OPTIONS | dict(weight_transfer_config={"backend": "ipc"})
    with engines.running_tiny(old, **options) as llm:
        live = trainers.Live(old, "ipc", 1, llm)

        def train(engine):
            sender = live.sender(engine)
            with pytest.raises(WeightTransferError, match="deq_scale"):
                sender.send(static)
            sender.send(new)

        outcome = trainers.run(train, llm)
        assert outcome.error is None, outcome.error
        found = logprob_checks.run(llm)
    logprob_checks.assert_follows(found, models.Reference(plain).logits)


@pytest.mark.nightly
def test_a_model_that_bypasses_a_smoothed_norm_stops_the_start(tmp_path, monkeypatch):
    """As those do that hand a norm's weight to a fused kernel."""
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeDecoderLayer

    def forward(self, positions, hidden_states, residual):
        return hidden_states, hidden_states

    monkeypatch.setattr(Qwen3MoeDecoderLayer, "forward", forward)
    modelslim.smooth(plain := models.tiny("qwen3-moe", tmp_path / "plain"))
    model = modelslim.write(plain, tmp_path / "ours", STATIC)
    with pytest.raises(RuntimeError, match=r"input_layernorm\.bias"), engines.running_tiny(model):
        pass


@pytest.mark.nightly
def test_a_bias_that_mla_would_leave_out_stops_the_start(tmp_path):
    plain = models.tiny("deepseek", tmp_path / "plain")
    model = modelslim.write(plain, tmp_path / "ours", {"kv_b_proj": "W8A8"})
    modelslim.edit(model, shift(f"{LAYER}self_attn.kv_b_proj.quant_bias", 9))
    with pytest.raises(RuntimeError, match=r"kv_b_proj\.bias"), engines.running_tiny(model):
        pass
