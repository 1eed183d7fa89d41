"""Which schemes are refused, and the CPU's kernels beside torch's own decoding."""

import pytest
import torch
from vllm import EngineArgs

from support import engines, models, quantized
from support.releases import NEWEST
from vllm_fl.devices.cpu import quantization as cpu
from vllm_fl.ops import quantization as reference

pytestmark = pytest.mark.vllm

AWQ = dict(quant_method="awq", bits=4, group_size=32, zero_point=True, version="gemm")
GPTQ = dict(quant_method="gptq", bits=4, group_size=32, sym=True, desc_act=False)
INT4 = dict(num_bits=4, type="int", strategy="group", group_size=32)


def compressed(format="pack-quantized", weights=INT4, targets=("Linear",), inputs=None, **rest):
    groups = dict(one=dict(targets=targets, weights=weights, input_activations=inputs))
    return dict(quant_method="compressed-tensors", format=format, config_groups=groups, **rest)


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    engines.preload(models.tiny("llama", folder))
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (dict(quant_method="bitsandbytes"), r"quantization (\(|method: )bitsandbytes"),
        (dict(quant_method="mxfp4"), r"MXFP4 in another model than gpt-oss\. Take a checkpoint"),
        (AWQ | dict(version="gemv"), "AWQ in the layout gemv"),
        (GPTQ | dict(bits=3), "GPTQ with 3 bits"),
        (GPTQ | dict(dynamic={"+:.*mlp.*": dict(bits=2)}), "GPTQ with 2 bits"),
        (GPTQ | dict(desc_act=True), "GPTQ with groups in activation order"),
        (GPTQ | dict(checkpoint_format="marlin"), "GPTQ in the layout marlin"),
        (GPTQ | dict(group_size=0), "not valid: 0 is no size of a group"),
        (dict(quant_method="awq", bits=4), "not valid: it lacks 'group_size'"),
        (dict(quant_method="fp8", fmt="e5m2"), "FP8 in the format e5m2"),
        (compressed("nvfp4-pack-quantized", INT4 | dict(type="float")), "with fp4 weights"),
        (compressed(inputs=quantized.INT8_TOKENS), "int4 weights and int8 activations"),
        (compressed(weights=INT4 | dict(actorder="group")), "groups in activation order"),
        (compressed(targets=["Embedding"]), "for Embedding layers"),
        (compressed(sparsity_config=dict(format="sparse-24-bitmask")), "with sparse weights"),
        (compressed(transform_config=dict(config_groups={})), "with transforms"),
        (compressed(kv_cache_scheme=dict(num_bits=8, type="float")), "a quantized KV cache"),
    ],
)
def test_a_scheme_that_we_lack_is_refused_before_any_weight_loads(weightless, settings, reason):
    models.edit_config(weightless, quantization_config=settings)
    with pytest.raises(ValueError, match=reason):
        EngineArgs(str(weightless), skip_tokenizer_init=True).create_engine_config()


def test_a_plain_checkpoint_is_not_quantized_as_it_loads(tmp_path):
    engines.preload(model := models.tiny("llama", tmp_path))
    with pytest.raises(ValueError, match=r"as they load\. Leave out --quantization"):
        EngineArgs(model, skip_tokenizer_init=True, quantization="fp8").create_engine_config()


def encoded(kind, rows, columns):
    """A weight that holds every code, and its values by another way than the product's."""
    from vllm.model_executor.layers.quantization.utils.quant_utils import pack_cols

    codes = (torch.randperm(rows * columns) % 256).view(rows, columns).byte()
    if kind == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
        return codes, codes.view(torch.float8_e4m3fn).double()
    if kind == "fp4":
        from transformers.integrations.mxfp4 import FP4_VALUES

        values = torch.tensor(FP4_VALUES).double()[codes.long() % 16]
        return pack_cols(codes.int() % 16, 4, rows, columns).view(torch.int16), values
    if kind == "int8":
        return codes.view(torch.int8), codes.view(torch.int8).double()
    values = codes.view(torch.int8) % 16 - 8
    return pack_cols(values.int() & 15, 4, rows, columns), values.double()


@pytest.mark.nightly(also_in_ci=["0.13.0", NEWEST])
@pytest.mark.parametrize("kernels", [reference, cpu], ids=["reference", "cpu"])
@pytest.mark.parametrize(
    ("kind", "groups", "has_offsets"),
    [
        ("int8", 1, False),
        ("int8", 2, True),
        ("int4", 6, True),
        ("int4", 1, False),
        ("fp8", 3, False),
        ("fp4", 3, False),
    ],
)
def test_matmuls_are_exact_for_any_count_of_rows_and_tokens(
    monkeypatch, kernels, kind, groups, has_offsets
):
    monkeypatch.setattr(cpu, "_PIECE_VALUES", 1)
    torch.manual_seed(0)
    for rows in (1, 5, 101):
        weight, values = encoded(kind, rows, 96)
        scales, bias = torch.rand(rows, groups) + 0.1, torch.randn(rows)
        offsets = torch.randint(-8, 8, scales.shape).float() if has_offsets else None
        values += offsets.repeat_interleave(96 // groups, dim=1) if has_offsets else 0
        values *= scales.repeat_interleave(96 // groups, dim=1)
        found = kernels.dequantize(weight, scales, offsets, torch.float32)
        torch.testing.assert_close(found, values.float())
        for batch in [(0,), (1,), (7,), (2, 4), (70,)]:
            x = torch.randn(*batch, 192)[..., ::2]
            found = kernels.quantized_linear(x, weight, scales, offsets, bias, False)
            expected = (x.double() @ values.T + bias).float()
            torch.testing.assert_close(found, expected, rtol=0, atol=values.abs().max() * 1e-5)
