"""Sampling on Ascend, in operators that stay on the AI core.

A scatter, an indexed assignment or a shift over the vocabulary goes to the slow AI CPU: always on
the 310P, and for int64 on every chip. vLLM's noise needs such shifts, and ``exponential_`` has hung
a 310P. So we sample with a little noise from the host.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_fl.devices.ascend import chips
from vllm_fl.ops.tensors import upload
from vllm_fl.triton_fallbacks.sampler import exponential_noise
from vllm_fl.triton_fallbacks.tensors import add_at, row_numbers, take


def top_k_top_p(
    logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True
) -> Tensor:
    """Apply top-k and top-p by a threshold.

    A token that ties with the last one kept is kept too.
    """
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
    """vLLM's ``get_token_bin_counts_and_mask``.

    The padding token, ``vocab_size``, is not counted.
    """
    counts = torch.zeros(num_seqs, vocab_size, dtype=torch.float32, device=tokens.device)
    add_at(counts, row_numbers(tokens), tokens, counts.new_ones(()))
    return counts, counts > 0


def count_in_floats(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """Hook for ``PenaltiesState.__init__``: keeps the token counts in float32, for the AI core."""
    original(self, *args, **kwargs)
    self.output_bin_counts = self.output_bin_counts.float()


_WIDTH = 64
_STEP = 4  # a generator's offset is a multiple of this

_batch: ContextVar[tuple[Tensor, Tensor, Tensor]] = ContextVar("batch")
"""CPU tensors for the current batch: whether each request is greedy, its seed, and its position."""


def draw(probabilities: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Sample one token for each row.

    The result depends only on the row, its seed and its position.
    """
    size, levels = probabilities.shape[1], 1
    while _WIDTH**levels < size:
        levels += 1
    noise = upload(exponential_noise(seeds, positions, levels * _WIDTH), probabilities.device)
    return _race(probabilities, noise.split(_WIDTH, dim=1)).clamp(max=size - 1)  # a NaN may win


def _race(weights: Tensor, noise: tuple[Tensor, ...]) -> Tensor:
    """Multi-level Gumbel-max sampling: pick a block of 64 tokens, then a token in it."""
    if padding := -weights.shape[1] % _WIDTH:
        weights = F.pad(weights, (0, padding))
    if len(noise) == 1:
        return (weights / noise[0]).argmax(dim=1)
    blocks = weights.reshape(-1, _WIDTH)
    block = _race(blocks.sum(dim=1).view(len(weights), -1), noise[1:])
    count = weights.shape[1] // _WIDTH
    rows = torch.arange(0, len(blocks), count, device=weights.device) + block.clamp(max=count - 1)
    return block * _WIDTH + _race(blocks.index_select(0, rows), noise[:1])


def random_sample(
    probs: Tensor, generators: dict[int, torch.Generator], use_fp64_gumbel: bool = False
) -> Tensor:
    """Model Runner V1's ``random_sample``. It reads only a generator's seed and offset."""
    shared = chips.npu().default_generators[probs.device.index]
    states = [_advance(generators.get(row, shared)) for row in range(len(probs))]
    return draw(probs, *torch.tensor(states, device="cpu").T)


def _advance(generator: torch.Generator) -> tuple[int, int]:
    offset = generator.get_offset()
    generator.set_offset(offset + _STEP)
    return (generator.initial_seed() + 2**63) % 2**64 - 2**63, offset // _STEP


def note_batch(original: Callable[..., Any], self: Any, logits: Tensor, input_batch: Any) -> Any:
    """Hook for Model Runner V2's ``Sampler.__call__``: keeps the batch's CPU sampling state."""
    states, requests = self.sampling_states, input_batch.idx_mapping_np
    positions = input_batch.seq_lens_cpu_upper_bound[: len(requests)] - 1
    with _noted(states, requests, positions):
        return original(self, logits, input_batch)


def note_draft_rows(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """``note_batch`` for the rejection sampler. It syncs: only the device knows the positions."""
    given = inspect.signature(original).bind(self, *args, **kwargs).arguments
    requests = given["expanded_idx_mapping"].cpu().numpy()
    with _noted(self.sampler.sampling_states, requests, given["pos"].cpu()):
        return original(self, *args, **kwargs)


@contextmanager
def _noted(states: Any, requests: Any, positions: Tensor) -> Iterator[None]:
    greedy = torch.from_numpy(states.temperature.np[requests] == 0)
    token = _batch.set((greedy, torch.from_numpy(states.seeds.np[requests]), positions))
    try:
        yield
    finally:
        _batch.reset(token)


def gumbel_sample(
    original: Callable[..., Tensor], logits: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Hook for ``gumbel_sample``. The logits are already divided by the temperature."""
    if (batch := _batch.get(None)) is None:
        return original(logits, *args, **kwargs)
    greedy, seeds, positions = batch
    if greedy.all():
        return logits.argmax(dim=1)
    drawn = draw(logits.float().softmax(dim=1), seeds, positions)
    if not greedy.any():
        return drawn
    return torch.where(upload(greedy, logits.device), logits.argmax(dim=1), drawn)
