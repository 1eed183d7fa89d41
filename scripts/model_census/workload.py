"""What every architecture is asked, and the form of its answers."""

from __future__ import annotations

import random
from dataclasses import dataclass

from model_census.shrink import VOCABULARY

LENGTHS = (150, 1, 45, 18)
BATCH_TOKENS = 56
STEPS = 6
TOP = 5
ROUNDS = 2

_random = random.Random(0)
PROMPTS = [[_random.randrange(8, VOCABULARY) for _ in range(length)] for length in LENGTHS]


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    likeliest: list[dict[int, float]]
    """For each step, the log probabilities of the likeliest tokens."""
    cached: int
    """How many tokens of the prompt came from the prefix cache."""
