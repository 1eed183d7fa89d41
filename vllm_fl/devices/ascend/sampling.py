"""Draws tokens with noise from the host, and little of it.

vLLM's ways need a random number for each token of the vocabulary. Its hash shifts integers, which
only the slow AI CPU can, and ``exponential_`` has hung a 310P.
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

from vllm_fl.device.copies import upload
from vllm_fl.devices.ascend import chips
from vllm_fl.triton_fallbacks.gumbel import exponential_noise

_WIDTH = 64
_STEP = 4  # a generator's offset is a multiple of this

_batch: ContextVar[tuple[Tensor, Tensor, Tensor]] = ContextVar("batch")
"""On the host: whether each request is greedy, its seed, and its position."""


def draw(probabilities: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """One token a row. It depends on nothing but the row, its seed and its position."""
    size, levels = probabilities.shape[1], 1
    while _WIDTH**levels < size:
        levels += 1
    noise = upload(exponential_noise(seeds, positions, levels * _WIDTH), probabilities.device)
    return _race(probabilities, noise.split(_WIDTH, dim=1)).clamp(max=size - 1)  # a NaN may win


def _race(weights: Tensor, noise: tuple[Tensor, ...]) -> Tensor:
    """The least of exponential times wins in proportion to its rate: first a block, then within."""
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
    """The first runner's. A generator is read only for its seed and its offset."""
    shared = chips.npu().default_generators[probs.device.index]
    states = [_advance(generators.get(row, shared)) for row in range(len(probs))]
    return draw(probs, *torch.tensor(states, device="cpu").T)


def _advance(generator: torch.Generator) -> tuple[int, int]:
    offset = generator.get_offset()
    generator.set_offset(offset + _STEP)
    return (generator.initial_seed() + 2**63) % 2**64 - 2**63, offset // _STEP


def note_batch(original: Callable[..., Any], self: Any, logits: Tensor, input_batch: Any) -> Any:
    """The second runner hands ``gumbel_sample`` only what is on the device."""
    states, requests = self.sampling_states, input_batch.idx_mapping_np
    positions = input_batch.seq_lens_cpu_upper_bound[: len(requests)] - 1
    with _noted(states, requests, positions):
        return original(self, logits, input_batch)


def note_draft_rows(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Only the device knows how many drafts were rejected, and so each row's position."""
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
    """The sampler calls this with logits that it has divided by their temperature."""
    if (batch := _batch.get(None)) is None:
        return original(logits, *args, **kwargs)
    greedy, seeds, positions = batch
    if greedy.all():
        return logits.argmax(dim=1)
    drawn = draw(logits.float().softmax(dim=1), seeds, positions)
    if not greedy.any():
        return drawn
    return torch.where(upload(greedy, logits.device), logits.argmax(dim=1), drawn)
