"""KoboldAI's sampler chain, in which the request chooses the order of the samplers."""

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
    """The samplers of one Kobold request, which replace the engine's fixed order of samplers."""

    stages: dict[Stage, float]
    """Maps each active sampler to its value, in order.

    Mirostat, if used, is last, and its value is its version (1 or 2).
    """
    penalty_range: int = 0
    """The number of recent tokens that the repetition penalty covers, or 0 for all."""
    penalty_slope: float = 0
    """How much more the penalty weighs on newer tokens in that range. 0 weighs all alike."""
    mirostat_tau: float = 5
    mirostat_eta: float = 0.1

    def most_surprise(self, tokens: int, logprob: float) -> float:
        """Return Mirostat's mu: the most surprise, in bits, that the next token may have.

        `tokens` is the number generated so far, and `logprob` is their total log-probability.
        Computing mu from those totals means that the sampler keeps no state.
        """
        excess = -logprob / math.log(2) - tokens * self.mirostat_tau
        return 2 * self.mirostat_tau - self.mirostat_eta * excess
