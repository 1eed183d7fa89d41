"""Multi-head latent attention (MLA): all heads' keys and values come from one short vector."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.ops.attention import pages
from vllm_fl.ops.attention.metadata import AttentionMetadata, Call
from vllm_fl.ops.attention.pages import SlotCache
from vllm_fl.ops.tensors import put_rows, take_rows


@dataclass(frozen=True)
class Expansion:
    """The two halves of ``kv_b_proj``, which turn a latent into each head's key and value.

    Both are ``[heads, size, rank]``.
    """

    keys: Tensor
    values: Tensor

    def absorb(self, query: Tensor) -> Tensor:
        """Fold the key projection into the queries, so that they score cached latents directly."""
        plain, rotated = query.tensor_split([self.keys.shape[1]], dim=-1)
        return torch.cat(((plain.transpose(0, 1) @ self.keys).transpose(0, 1), rotated), dim=-1)

    def release(self, mixed: Tensor) -> Tensor:
        """Apply the value projection to the attention-weighted latents."""
        latents = mixed[..., : self.values.shape[2]]
        return (latents.transpose(0, 1) @ self.values.mT).transpose(0, 1)

    def pays_for(self, queries: int) -> bool:
        """Whether, for this many queries, expanding keys takes less arithmetic than ``absorb``."""
        (_, key_size, rank), value_size = self.keys.shape, self.values.shape[1]
        saved = 2 * (rank - max(key_size, value_size))
        return queries * saved > rank * (key_size + value_size)


class MLAPages:
    """The reference MLA kernel, on vLLM's ``[blocks, block_size, rank + rope_size]`` cache."""

    def __init__(self, cache: Tensor) -> None:
        self.cache = SlotCache(cache[:, None])

    def write(self, step: AttentionMetadata, latent: Tensor, rotated_key: Tensor) -> None:
        self.cache.write(step, latent[:, None], rotated_key)

    def attend(
        self,
        step: AttentionMetadata,
        query: Tensor,
        expansion: Expansion,
        heads: pages.Heads,
        output: Tensor,
    ) -> None:
        for call in step.calls(heads.window):
            self._attend(call, query, expansion, heads, output)

    def _attend(
        self, call: Call, query: Tensor, expansion: Expansion, heads: pages.Heads, output: Tensor
    ) -> None:
        rows, query = self.cache.rows(call.slots), query[call.tokens]
        if heads.chosen is not None and call.slots.shape[1] > heads.chosen.shape[1]:
            call = _only(take_rows(heads.chosen, call.tokens), call)
        if expansion.pays_for(call.queries):
            result = _attend_expanded(query, rows, expansion, heads, call)
        else:
            result = expansion.release(
                pages.attend_dense(expansion.absorb(query), rows, rows, heads, call)
            )
        put_rows(output, call.tokens, result)


def _only(chosen: Tensor, call: Call) -> Call:
    visible = torch.zeros_like(call.distance, dtype=torch.bool)
    visible.scatter_(3, chosen.long().view(*visible.shape[:3], -1), True)
    return replace(call, visible=visible if call.visible is None else visible & call.visible)


def _attend_expanded(
    query: Tensor, rows: Tensor, expansion: Expansion, heads: pages.Heads, call: Call
) -> Tensor:
    latents, rotated = rows.tensor_split([expansion.keys.shape[2]], dim=-1)
    key = torch.cat((latents @ expansion.keys.mT, rotated.expand(-1, heads.number, -1, -1)), dim=-1)
    value = latents @ expansion.values.mT
    size = max(key.shape[-1], value.shape[-1])  # the fused kernels take one size for both
    query, key, padded = (F.pad(x, (0, size - x.shape[-1])) for x in (query, key, value))
    return pages.attend_dense(query, key, padded, heads, call)[..., : value.shape[-1]]
