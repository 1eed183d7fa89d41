"""Checks that a checkpoint fills the whole model, and that the model takes the whole checkpoint.

vLLM exempts every linear layer from its own check, and many loaders pass over a name that they do
not know. So we note what the model's ``load_weights`` really reads and writes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from patchkit import env_list
from vllm_fl import settings
from vllm_fl._errors import SetupError, some
from vllm_fl.ops.tensors import last_element

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# Buffers that the model derives, the draft heads, and the scales of a quantized KV cache.
_HARMLESS = (
    *("*rotary*", "*inv_freq", "*.attn.bias", "*.attention.bias", "*.masked_bias"),
    *("*position_ids", "*token_type_ids", "*causal_mask", "*.num_batches_tracked"),
    *("*mtp.*", "*mtp_*", "*.[qkv]_scale", "*.kv_scale", "*.prob_scale"),
    *("*.lora_[AB].vision.*", "*.lora_[AB].speech.*"),  # Phi-4's, which vLLM loads as adapters
)
_HEADS = ("*lm_head.*", "*embed_out.*", "*output.weight", "*output_layer.weight")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")

_records: WeakKeyDictionary[Module, _Recorder] = WeakKeyDictionary()
_needs: WeakKeyDictionary[Module, tuple[set[str], set[str]]] = WeakKeyDictionary()
"""For each model: the tensors that it took from its first checkpoint, and all tensors in that."""


def load_weights(
    model: Any, model_config: ModelConfig, weights: Iterable[tuple[str, Tensor]]
) -> Any:
    """Call the model's ``load_weights``, and raise if a parameter is left unfilled."""
    if model_config.runner_type == "draft":  # a draft shares layers, and changes no answer
        return model.load_weights(weights)
    recorder = _Recorder(model)
    with recorder:
        loaded = model.load_weights(recorder.watch(weights))
    if short := recorder.unfilled(model, loaded or ()):
        absent = _absent(short, recorder.names, getattr(model, "packed_modules_mapping", {}))
        lacks = f"lacks {some(absent, 5)}, and so " if absent else ""
        raise SetupError(f"the checkpoint {lacks}does not fill the model's {some(short, 5)}.")
    _records[model] = recorder
    return loaded


def check_all_used(model: Module, model_config: ModelConfig) -> None:
    """Raise if no worker has read some tensor of the checkpoint. Every worker must call this."""
    from vllm.distributed import get_world_group

    if (recorder := _records.pop(model, None)) is None:
        return
    world, everyones = get_world_group(), [recorder.used]
    if world.world_size > 1:
        everyones *= world.world_size
        torch.distributed.all_gather_object(everyones, recorder.used, group=world.cpu_group)
    used = set().union(*everyones)
    unread = [name for name in recorder.with_values if name not in used]
    if mapper := getattr(model, "hf_to_vllm_mapper", None):  # what the model drops on purpose
        unread = [name for name in unread if mapper.apply_list([name])]
    if unused := _needed(unread, used, model_config):
        raise SetupError(
            f"the checkpoint has {some(unused, 5)}, which vLLM's {type(model).__name__} would "
            "leave out, or cut short. If that cannot change an answer, name it in "
            f"{settings.CHECKPOINT_IGNORE}."
        )
    if not getattr(model, "secondary_weights", None):
        _needs[model] = {name for name in recorder.with_values if name in used}, set(recorder.names)


def lacks_for_reload(model: Module, path: str) -> str | None:
    """Name the tensors that the model took from its first checkpoint and that ``path`` lacks.

    Two checkpoints are compared only if the new one has no tensor name that the first lacked.
    """
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    needed, known = _needs.get(model, (set(), set()))
    names = set(get_safetensors_params_metadata(path)) if Path(path).is_dir() else set()
    return some(needed - names, 5) if names and names <= known else None


@contextmanager
def without_lora_layers(model: Module) -> Iterator[None]:
    """Put each LoRA layer's base layer back in its place, for the length of a block.

    LoRA renames the parameters beneath it. Many models' loaders then fail, or pass over them.
    """
    from vllm.lora.layers import BaseLayerWithLoRA

    wrapped = [
        (parent._modules, name, layer)
        for parent in model.modules()
        for name, layer in parent._modules.items()
        if isinstance(layer, BaseLayerWithLoRA)
    ]
    for children, name, layer in wrapped:
        children[name] = layer.base_layer
    try:
        yield
    finally:
        for children, name, layer in wrapped:
            children[name] = layer


@contextmanager
def replacing_load_weights(model: Module, replacement: Callable[..., Any]) -> Iterator[None]:
    """Make ``replacement`` this model's ``load_weights`` for the length of a block."""
    attributes = vars(model)
    own = attributes.get("load_weights")  # some releases put a tracker there
    attributes["load_weights"] = replacement
    try:
        yield
    finally:
        del attributes["load_weights"]
        if own is not None:
            attributes["load_weights"] = own


def _needed(unused: list[str], used: set[str], model_config: ModelConfig) -> list[str]:
    config = model_config.hf_text_config
    is_tied = any(getattr(c, "tie_word_embeddings", 0) for c in (config, model_config.hf_config))
    globs = [*_HARMLESS, *(_HEADS if is_tied else ()), *env_list(settings.CHECKPOINT_IGNORE)]
    layers = getattr(config, "num_hidden_layers", 2**31)
    for number in range(layers - (getattr(config, "num_kv_shared_layers", 0) or 0), layers):
        globs.append(f"*layers.{number}.self_attn.[kv]_*")  # it takes an earlier layer's keys
    # Pooling and multimodal models may use only part of a checkpoint, without an encoder or a head.
    is_part = model_config.runner_type == "pooling" or model_config.hf_config is not config
    is_part |= model_config.is_multimodal_model
    in_use = set(map(_layer_of, used))

    def is_harmless(name: str) -> bool:
        if any(fnmatchcase(name, glob) for glob in globs):
            return True
        number = _NUMBER.search(name)
        is_extra = number and int(number[0]) >= layers
        return bool(is_part or is_extra) and _layer_of(name) not in in_use

    return [name for name in unused if not is_harmless(name)]


def _layer_of(name: str) -> str:
    """The numbered layer that holds a tensor, or else its own module."""
    number = _NUMBER.search(name)
    return name[: number.end()] if number else name.rpartition(".")[0]


def _absent(parameters: list[str], names: Iterable[str], fused: dict[str, list[str]]) -> list[str]:
    """Guess the missing tensors' checkpoint names, from fused layers and the other experts."""
    present, expected = set(names), set()
    for parameter in parameters:
        *path, layer, leaf = ["", *parameter.split(".")]
        parts = {".".join([*path[1:], part, leaf]) for part in fused.get(layer, ())}
        expected |= parts if parts & present else set()
    experts: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
    for name in present:
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(.*)", name):
            experts[match[1]].add((match[2], match[3]))
    for stem, pairs in experts.items():
        numbers, leaves = map(set, zip(*pairs, strict=True))
        expected |= {f"{stem}.{number}.{leaf}" for number in numbers for leaf in leaves}
    return sorted(expected - present)


class _Recorder(TorchDispatchMode):
    """Records which checkpoint tensors a loader reads, and how much of each parameter it writes."""

    def __init__(self, model: Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: list[str] = []
        self.with_values: list[str] = []
        self.used: set[str] = set()
        self._written: defaultdict[StorageWeakRef, Fraction] = defaultdict(Fraction)
        """The share that has been written of each parameter's storage, by its first storage."""
        self._first = {_storage(x): _storage(x) for x in model.parameters()}
        self._by_size: defaultdict[int, list[tuple[Tensor, StorageWeakRef]]] = defaultdict(list)
        for parameter in model.parameters():
            self._by_size[parameter.numel()].append((parameter, _storage(parameter)))
        # Several tensors of one file may share a storage.
        self._sources: defaultdict[StorageWeakRef, dict[str, int]] = defaultdict(dict)

    def watch(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            self._sources[_storage(tensor)][name] = _end(tensor)
            # GPTQ's tools write a bias of zeros for a layer that has none.
            if tensor.numel() and (not name.endswith(".bias") or self._has_values(tensor)):
                self.with_values.append(name)
            self.names.append(name)
            yield name, tensor

    def _has_values(self, tensor: Tensor) -> bool:
        with torch._C._DisableTorchDispatch():
            return bool(tensor.any())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            result = func(*args, **(kwargs or {}))
            # `to`, `reshape` and `contiguous` are views only where they can be.
            if not isinstance(result, Tensor) or _storage(result) == _storage(args[0]):
                return result
            self.used.update(self._read(args[0]))
            return result
        read = [name for x in tree_leaves((args, kwargs)) for name in self._read(x)]
        self.used.update(read)
        if func._schema.is_mutable and isinstance(target := args[0], Tensor):
            self._note_write(target)
            if func is torch.ops.aten.copy_.default and _storage(target) in self._first:
                self._check_copy(target, args[1], read)
        return func(*args, **(kwargs or {}))

    def _note_write(self, target: Tensor) -> None:
        """Count a write to a parameter, even if its dtype, and so its storage, has changed."""
        storage, size = _storage(target), target.untyped_storage().nbytes()
        if storage not in self._first:
            alike = self._by_size[size // target.itemsize]
            self._first.update((storage, first) for x, first in alike if _storage(x) == storage)
        if storage in self._first:
            self._written[self._first[storage]] += _share(target)

    def _read(self, value: object) -> list[str]:
        """Return the checkpoint tensors whose last element this view reaches.

        Only that counts as a read, since loaders cut short a tensor that is too large.
        """
        if not (isinstance(value, Tensor) and value.numel()):
            return []
        sources, last = self._sources.get(_storage(value), {}), _end(value)
        return [name for name, end in sources.items() if end == last]

    def _check_copy(self, target: Tensor, source: Tensor, names: list[str]) -> None:
        """Refuse to copy quantized values into a float parameter. ``copy_`` would just cast."""
        is_code = not source.is_floating_point() or source.itemsize == 1
        if names and is_code and target.is_floating_point() and target.itemsize > 1:
            raise SetupError(
                f"the checkpoint's {names[0]} is {source.dtype}, and config.json does not say "
                "how it is quantized."
            )

    def unfilled(self, model: Module, loaded: Iterable[str]) -> list[str]:
        """Return the parameters that were not wholly written.

        One with no write at all passes if the model reports it as loaded: it may be computed.
        """
        claimed, short = set(loaded), []
        for name, parameter in model.named_parameters():
            firsts = (first for x, first in self._by_size[parameter.numel()] if x is parameter)
            storage = _storage(parameter)
            written = self._written[next(firsts, storage)]
            if storage not in self._first and not written:  # the loader has replaced the tensor
                self.used.update(self._read(parameter))
                continue
            is_optional = any(fnmatchcase(name, glob) for glob in _HARMLESS)
            if written < _share(parameter) and not is_optional and (written or name not in claimed):
                short.append(name)
        return short


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _share(tensor: Tensor) -> Fraction:
    """The part of its storage that a tensor covers."""
    return Fraction(tensor.nbytes, tensor.untyped_storage().nbytes() or 1)


def _end(tensor: Tensor) -> int:
    """The offset of its last byte in its storage."""
    return (last_element(tensor) + 1) * tensor.itemsize - 1
