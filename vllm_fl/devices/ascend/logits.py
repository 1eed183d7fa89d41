"""vLLM's work on the logits, in operators that stay on the AI core.

A scatter or an indexed assignment over the vocabulary goes to the slow AI CPU: always on the 310P,
and for int64 on every chip.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vllm_fl.triton_fallbacks.tensors import add_at, row_numbers, take


def top_k_top_p(
    logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True
) -> Tensor:
    """Cuts at the least logit that stays, so a token that ties with that one stays too."""
    if k is None and p is None:
        return logits
    size = logits.shape[1]
    ascending = logits.sort(dim=1).values
    least = ascending[:, :1] if k is None else take(ascending, size - k[:, None])
    if p is not None:
        below = ascending.masked_fill(ascending < least, -torch.inf).softmax(dim=1).cumsum(dim=1)
        dropped = (below <= 1 - p[:, None]).sum(dim=1, keepdim=True, dtype=torch.float32)
        least = take(ascending, dropped.int())
    return logits.masked_fill_(logits < least, -torch.inf)


def count_tokens(tokens: Tensor, vocab_size: int, num_seqs: int) -> tuple[Tensor, Tensor]:
    """Padding is the token ``vocab_size``, which is passed over."""
    counts = torch.zeros(num_seqs, vocab_size, dtype=torch.float32, device=tokens.device)
    add_at(counts, row_numbers(tokens), tokens, counts.new_ones(()))
    return counts, counts > 0


def count_in_floats(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.output_bin_counts = self.output_bin_counts.float()
