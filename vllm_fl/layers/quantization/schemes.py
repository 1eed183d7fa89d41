"""Reads a checkpoint's ``quantization_config``: how its layers are quantized, and which are not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm_fl._errors import SetupError


class UnsupportedSchemeError(Exception):
    """The checkpoint uses a scheme that we do not run. The message names it."""


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantized."""

    layout: str
    """Which tensors a layer has in the checkpoint: a key of ``layouts.LAYOUTS``."""

    kind: str
    """The type of its values: a key of ``ops.quantization.STORAGE``."""

    rows: int = 1
    columns: int = 0
    """The block of the weight that shares a scale. 0 stands for all rows, or all columns."""

    has_offsets: bool = False
    round_inputs: bool = False
    """Whether the checkpoint was made for int8 activations."""


@dataclass
class Plan:
    """A checkpoint's quantization: the scheme of each layer, and the layers that have none."""

    targets: dict[str, Scheme]
    """The schemes by layer name, by a pattern after ``re:``, or by ``Linear`` for the rest."""

    ignored: list[str]
    ignores_parts: bool = True
    """Whether an ignored name may be any dotted part of a layer's, such as ``visual``."""


def read(config: dict[str, Any]) -> Plan:
    """Parse a ``quantization_config``."""
    method = str(config.get("quant_method")).lower()
    if method not in READERS:
        raise UnsupportedSchemeError(f"quantization ({method})")
    _require(not config.get("kv_cache_scheme"), "a checkpoint with a quantized KV cache")
    try:
        return READERS[method](config)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SetupError(f"the checkpoint's quantization_config is not valid: {cause}.") from error


def _require(condition: object, scheme: str) -> None:
    if not condition:
        raise UnsupportedSchemeError(scheme)


def _size(value: Any) -> int:
    if not isinstance(value, int) or value < -1 or value == 0:
        raise ValueError(f"{value!r} is no size of a group or block")
    return max(value, 0)


def _awq(config: dict[str, Any]) -> Plan:
    bits, version = config["bits"], str(config.get("version", config.get("format", "gemm"))).lower()
    _require(bits == 4, f"AWQ with {bits} bits")
    _require(version.endswith("gemm"), f"AWQ in the layout {version}")
    _require(config.get("zero_point", True), "AWQ without zero points")
    scheme = Scheme("awq", "int4", columns=_size(config["group_size"]), has_offsets=True)
    return _with_head(config, {"Linear": scheme}, config.get("modules_to_not_convert") or [])


def _gptq(config: dict[str, Any]) -> Plan:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    layout = "marlin" if config.get("is_marlin_format") else layout
    _require(layout in ("gptq", "gptq_v2"), f"GPTQ in the layout {layout}")
    _require(config.get("pack_dtype", "int32") == "int32", "GPTQ that is not packed in int32")

    def scheme(settings: dict[str, Any]) -> Scheme:
        bits, group = settings["bits"], _size(settings["group_size"])
        _require(bits in (4, 8), f"GPTQ with {bits} bits")
        is_shuffled = settings.get("desc_act") and group and not settings.get("static_groups")
        _require(not is_shuffled, "GPTQ with groups in activation order (desc_act)")
        return Scheme(layout, f"int{bits}", 1, group, not settings.get("sym", True))

    targets, ignored = {}, []
    for pattern, changes in (config.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            ignored.append(f"re:{pattern[2:]}")
        else:
            targets[f"re:{pattern.removeprefix('+:')}"] = scheme(config | changes)
    return _with_head(config, targets | {"Linear": scheme(config)}, ignored)


def _with_head(config: dict[str, Any], targets: dict[str, Scheme], ignored: list[str]) -> Plan:
    if config.get("lm_head"):
        return Plan(targets | {"re:.*lm_head$": targets["Linear"]}, list(ignored))
    return Plan(targets, [*ignored, "lm_head"])


def _fp8(config: dict[str, Any]) -> Plan:
    form = config.get("fmt") or "e4m3"
    _require(form in ("e4m3", "float8_e4m3fn"), f"FP8 in the format {form}")
    experts = config.get("store_dtype") or config.get("expert_dtype") or "fp8"
    _require(experts == "fp8", f"FP8 with experts in {experts}")
    scheme = Scheme("plain", "fp8", rows=0)
    if block := config.get("weight_block_size"):
        rows, columns = map(_size, block)
        scheme = Scheme("blocks", "fp8", rows, columns)
    ignored = config.get("ignored_layers") or config.get("modules_to_not_convert") or []
    return Plan({"Linear": scheme}, list(ignored))


def _mxfp4(config: dict[str, Any]) -> Plan:
    return Plan({r"re:.*\.experts\.": Scheme("mxfp4", "fp4", columns=32)}, [])


_MODELSLIM = {
    **dict.fromkeys(
        ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX"), Scheme("modelslim", "int8", round_inputs=True)
    ),
    "W8A16": Scheme("modelslim", "int8", has_offsets=True),
    "W4A8_DYNAMIC": Scheme("modelslim", "int4"),
}


def _modelslim(config: dict[str, Any]) -> Plan:
    """Read what ``modelslim.describe`` has made of a checkpoint's description."""
    targets, ignored = {}, []
    for layer, kind in config["layers"].items():
        if kind == "FLOAT" or layer in config["expanded"]:
            ignored.append(layer)
            continue
        _require(kind in _MODELSLIM, f"ModelSlim's type {kind} (in {layer})")
        targets[layer] = _MODELSLIM[kind]
        if group := config["group_sizes"].get(layer):
            targets[layer] = Scheme("modelslim", targets[layer].kind, 1, _size(group), True)
    # The commonest scheme stands for the layers that vLLM names otherwise than the checkpoint.
    for usual, _ in Counter(targets.values()).most_common(1):
        targets["Linear"] = usual
    return Plan(targets, ignored, ignores_parts=False)


def _compressed_tensors(config: dict[str, Any]) -> Plan:
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    _require(sparsity == "dense", f"compressed-tensors with sparse weights ({sparsity})")
    _require(not config.get("transform_config"), "compressed-tensors with transforms")
    targets = {}
    for group in config["config_groups"].values():
        for target in group["targets"]:
            is_class = target.isidentifier() and target[0].isupper()
            _require(target == "Linear" or not is_class, f"compressed-tensors for {target} layers")
            targets[target] = _group(group, group.get("format") or config["format"])
    # Of several that match a layer, the library takes an exact name, and then the least pattern.
    targets = dict(sorted(targets.items(), key=lambda item: ("re:" in item[0], item[0])))
    return Plan(targets, list(config.get("ignore") or []), ignores_parts=False)


_FORMATS = {
    ("int8", "int-quantized"): "plain",
    ("int8", "naive-quantized"): "plain",
    ("fp8", "float-quantized"): "plain",
    ("fp8", "naive-quantized"): "plain",
    ("int4", "pack-quantized"): "packed",
    ("int8", "pack-quantized"): "packed",
}


def _group(group: dict[str, Any], format: str) -> Scheme:
    def kind_of(side: dict[str, Any]) -> str:
        return f"{'int' if side.get('type', 'int') == 'int' else 'fp'}{side['num_bits']}"

    weights, inputs = group["weights"], group.get("input_activations")
    kind, strategy = kind_of(weights), weights["strategy"]
    name = f"compressed-tensors with {kind} weights"
    _require((kind, format) in _FORMATS, f"{name} in the format {format}")
    if inputs:
        _require(kind_of(inputs) == kind != "int4", f"{name} and {kind_of(inputs)} activations")
    _require(not group.get("output_activations"), f"{name} and quantized outputs")
    is_shuffled = weights.get("actorder") in (True, "group", "dynamic")
    _require(not is_shuffled, f"{name} and groups in activation order (actorder)")
    if strategy == "block":
        rows, columns = map(_size, weights["block_structure"])
    elif strategy == "group":
        rows, columns = 1, _size(weights["group_size"])
    else:
        _require(strategy in ("tensor", "channel"), f"{name} and the strategy {strategy}")
        rows, columns = int(strategy == "channel"), 0
    has_offsets = not weights.get("symmetric", True)
    _require(kind != "fp8" or not has_offsets, f"{name} and zero points")
    round_inputs = bool(inputs) and kind == "int8" and not columns and not has_offsets
    return Scheme(_FORMATS[kind, format], kind, rows, columns, has_offsets, round_inputs)


READERS: dict[str, Callable[[dict[str, Any]], Plan]] = {
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "gpt_oss_mxfp4": _mxfp4,
    "ascend": _modelslim,
}
