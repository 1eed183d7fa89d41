"""A checkpoint is served as its publisher means it, or the start stops and names the cause."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import EngineArgs

from support import engines, logprob_checks, models
from support.releases import NEWEST
from vllm_fl._errors import UnsupportedFeatureError

pytestmark = pytest.mark.engine

LAYER = "model.layers.1."
DYNAMIC = dict(max_position_embeddings=64, rope_scaling=dict(rope_type="dynamic", factor=4.0))


def configure(model, **options):
    return EngineArgs(model, skip_tokenizer_init=True, **options).create_engine_config()


def damage(shape, name, tensor, reason, *in_ci, **options):
    marks = pytest.mark.nightly(also_in_ci=in_ci)
    return pytest.param(shape, LAYER + name, tensor, reason, options, id=name, marks=marks)


@pytest.mark.parametrize(
    ("shape", "name", "tensor", "reason", "options"),
    [
        damage("qwen2", "self_attn.k_proj.weight", None, "lacks {}, and so", NEWEST, "0.13.0"),
        damage("qwen2", "mlp.down_proj.weight", None, "does not fill the model's {}"),
        damage("qwen3-moe", "mlp.experts.2.up_proj.weight", None, "lacks {}, and so"),
        damage("qwen2", "input_layernorm.bias", torch.ones(64), "has {}, which", NEWEST),
        damage("qwen2", "mlp.down_proj.bias", torch.ones(64), "has {}", pipeline_parallel_size=2),
        damage("qwen2", "mlp.up_proj.weight", torch.ones(999, 64), "has {}, .* cut short"),
        damage("qwen2", "self_attn.o_proj.weight", torch.int8, "{} is torch.int8"),
    ],
)
def test_a_damaged_checkpoint_stops_the_start(tmp_path, shape, name, tensor, reason, options):
    model, file = models.tiny(shape, tmp_path), tmp_path / "model.safetensors"
    tensors = load_file(file)
    tensors[name] = tensors[name].to(tensor) if isinstance(tensor, torch.dtype) else tensor
    save_file({key: x.clone() for key, x in tensors.items() if x is not None}, file)
    with pytest.raises(RuntimeError, match=reason.format(name)):
        engines.running_tiny(model, **options).__enter__()


@pytest.mark.nightly(also_in_ci=[NEWEST])
@pytest.mark.releases(">=0.35")
def test_what_published_checkpoints_hold_to_no_effect_is_passed_over(tmp_path):
    model, file = models.tiny("gemma4", tmp_path), tmp_path / "model.safetensors"
    reference, tensors = models.Reference(model), load_file(file)
    last = f"model.layers.{reference.model.config.num_hidden_layers - 1}.self_attn."
    assert f"{last}k_proj.weight" not in tensors  # it shares an earlier layer's keys
    tensors[f"{last}k_proj.weight"] = tensors["model.layers.0.self_attn.k_proj.weight"]
    tensors[f"{last}o_proj.bias"] = torch.zeros(64)
    tensors[f"{last}rotary_emb.inv_freq"] = torch.ones(8)
    save_file({name: x.clone() for name, x in tensors.items()}, file)
    with engines.running_tiny(model, **logprob_checks.OPTIONS) as llm:
        found = engines.generate(llm, models.random_prompts(30), logprob_checks.params(12))
    logprob_checks.assert_follows(logprob_checks.answers(found), reference.logits)


def test_a_format_that_quantization_config_does_not_name(tmp_path):
    model = models.tiny("qwen2", tmp_path)
    models.edit_config(tmp_path, expert_dtype="fp4")
    with pytest.raises(UnsupportedFeatureError, match="experts in fp4"):
        configure(model)


@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16"])
def test_the_default_dtype_is_float32(tmp_path, stored):
    model = models.tiny("qwen2", tmp_path)
    models.edit_config(tmp_path, dtype=stored)
    assert configure(model).model_config.dtype is torch.float32


def test_dynamic_rope_is_refused_past_the_trained_length(tmp_path):
    with pytest.raises(UnsupportedFeatureError, match=r"dynamic RoPE .* pass at most 64"):
        configure(models.tiny("llama", tmp_path, **DYNAMIC), max_model_len=65)


@pytest.mark.releases("<0.30")
def test_ministrals_scaling_is_refused_where_vllm_gets_it_wrong(tmp_path):
    scaling = dict(rope_type="yarn", factor=16.0, original_max_position_embeddings=64)
    model = models.tiny("llama", tmp_path)
    models.edit_config(tmp_path, rope_scaling=scaling | dict(llama_4_scaling_beta=0.1))
    with pytest.raises(UnsupportedFeatureError, match="Ministral 3"):
        configure(model)


@pytest.mark.nightly(also_in_ci=["0.13.0", NEWEST])
def test_dynamic_rope_follows_transformers_up_to_the_trained_length(tmp_path):
    model = models.tiny("llama", tmp_path, **DYNAMIC)
    with engines.running_tiny(model) as llm:
        assert llm.llm_engine.model_config.max_model_len == 64
        found = engines.generate(llm, models.random_prompts(10, 55), logprob_checks.params(8))
    logprob_checks.assert_follows(logprob_checks.answers(found), models.Reference(model).logits)
