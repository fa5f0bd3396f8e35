"""KoboldAI's way to sample: stages in an order that the request chooses."""

import math
from dataclasses import dataclass
from typing import Literal

Stage = Literal[
    "top_k",
    "top_a",
    "top_p",
    "min_p",
    "tfs",
    "typical_p",
    "temperature",
    "repetition_penalty",
    "mirostat",
]


@dataclass(frozen=True, kw_only=True)
class Chain:
    stages: dict[Stage, float]
    """Those that have an effect, in order. Mirostat's value is its version, and it comes last."""
    penalty_range: int = 0
    penalty_slope: float = 0
    mirostat_tau: float = 5
    mirostat_eta: float = 0.1

    def most_surprise(self, tokens: int, logprob: float) -> float:
        """Mirostat's mu, in bits, after that many tokens were drawn with this total likelihood."""
        excess = -logprob / math.log(2) - tokens * self.mirostat_tau
        return 2 * self.mirostat_tau - self.mirostat_eta * excess
