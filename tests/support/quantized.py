"""Quantizes checkpoints. Each writer leaves the same weights, dequantized, in the plain folder.

compressed-tensors writes its own formats. AWQ and GPTQ are packed by vLLM's helpers.
"""

import torch
import torch.nn.functional as F

from support import models
from vllm_fl.probes.quantization import (
    INT8_TOKENS,
    PROJECTIONS,
    W8A8,
    compress,
    compressed,
    copy_config,
    matching_layers,
    save_weights,
)

__all__ = ["INT8_TOKENS", "compressed", "copy_config", "save_weights"]


def smollm_w8a8(folder):
    """Writes SmolLM2 as compressed-tensors' W8A8, with its tokenizer, and gives the folder."""
    weights = copy_config(models.published(models.SMOLLM), folder)
    compress(weights, folder, [dict(targets=["Linear"], **W8A8)], ["lm_head"], PROJECTIONS)
    return str(folder)


def awq(plain, folder, group=32, layers=PROJECTIONS, **settings):
    def pack(weight):
        from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack

        codes, scales, zeros, restored = _round(weight, 4, group, symmetric=False)
        packed = {"qweight": codes, "qzeros": zeros}
        packed = {name: awq_pack(each, 4, *each.shape) for name, each in packed.items()}
        return packed | {"scales": scales}, restored

    config = dict(quant_method="awq", bits=4, group_size=group, zero_point=True, version="gemm")
    return _rewrite(plain, folder, pack, config | settings, layers)


def gptq(plain, folder, bits=4, group=32, sym=True, layers=PROJECTIONS, **settings):
    def pack(weight):
        from vllm.model_executor.layers.quantization.utils.quant_utils import gptq_pack, pack_cols

        columns = weight.shape[1]
        size = columns if group == -1 else group
        order = torch.randperm(columns) if settings.get("desc_act") else torch.arange(columns)
        codes, scales, zeros, restored = _round(weight[:, order], bits, size, sym)
        back = order.argsort()
        zeros -= int(settings.get("checkpoint_format") != "gptq_v2")
        packed = {"qweight": gptq_pack(codes[back], bits, *codes.shape), "scales": scales}
        packed |= {"qzeros": pack_cols(zeros, bits, *zeros.shape), "g_idx": (back // size).int()}
        return packed, restored[:, back]

    config = dict(quant_method="gptq", bits=bits, group_size=group, sym=sym, desc_act=False)
    return _rewrite(plain, folder, pack, config | settings, layers)


def _round(weight, bits, group, symmetric):
    """Codes, scales and zero points, with the inputs first; and the weight that they stand for."""
    top, groups = 2**bits - 1, weight.unflatten(1, (-1, group))
    low, high = groups.amin(dim=2, keepdim=True), groups.amax(dim=2, keepdim=True)
    if symmetric:
        low, high = -high.maximum(-low), high.maximum(-low)
    scales = ((high - low) / top).clamp(min=1e-4).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(1, top)  # AutoGPTQ cannot store 0
    codes = ((groups / scales).round() + zeros).clamp(0, top)
    stored = (codes.int(), scales, zeros.int())
    restored = ((codes - zeros) * scales).flatten(1)
    return *(each.flatten(1).T.contiguous() for each in stored), restored


def fp8(plain, folder, block=None, layers=PROJECTIONS, **settings):
    """With blocks, as DeepSeek's. Without, a scale for each tensor and one for its input."""

    def pack(weight):
        (rows, columns), (height, width) = weight.shape, block or weight.shape
        padded = F.pad(weight, (0, -columns % width, 0, -rows % height))
        blocks = padded.view(-1, height, padded.shape[1] // width, width)
        scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        codes, restored = (
            each.view(padded.shape)[:rows, :columns] for each in (codes, codes.float() * scales)
        )
        if block:
            return {"weight": codes, "weight_scale_inv": scales[:, 0, :, 0]}, restored
        statics = {"weight_scale": scales.view(()), "input_scale": torch.tensor(0.02)}
        return {"weight": codes} | statics, restored

    config = dict(quant_method="fp8", activation_scheme="dynamic" if block else "static")
    config |= dict(fmt="e4m3", weight_block_size=block) if block else {}
    return _rewrite(plain, folder, pack, config | settings, layers)


def _rewrite(plain, folder, pack, config, layers):
    weights = copy_config(plain, folder)
    packed = dict(weights)
    torch.manual_seed(0)
    for name in matching_layers(weights, layers):
        tensors, weights[f"{name}.weight"] = pack(packed.pop(f"{name}.weight"))
        packed |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
    save_weights(weights, plain)
    save_weights(packed, folder)
    models.edit_config(folder, quantization_config=config)
    return str(folder)


def mxfp4(plain, folder):
    """gpt-oss with random experts in MXFP4. transformers says what they stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weights = copy_config(plain, folder)
    packed = dict(weights)
    torch.manual_seed(0)
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, columns, rows = packed.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_weights(weights, plain)
    save_weights(packed, folder)
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = dict(quant_method="mxfp4", modules_to_not_convert=spared)
    models.edit_config(folder, quantization_config=config)
    return str(folder)
