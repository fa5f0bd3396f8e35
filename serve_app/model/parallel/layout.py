"""Assigns each rank its pipeline stage and its tensor-parallel shard."""

from dataclasses import dataclass

from serve_app.model.config import ModelConfig
from serve_app.settings.engine import EngineSettings

LEADER = 0
"""The rank in the engine's process. It is in the last stage, and only it holds the LM head."""


@dataclass(frozen=True)
class RankLayout:
    """One rank's pipeline stage and tensor-parallel shard.

    A stage's ranks are consecutive, and the last stage comes first, so that it has rank 0.
    """

    rank: int
    shards: int
    stages: int

    @classmethod
    def of(cls, rank: int, settings: EngineSettings) -> "RankLayout":
        return cls(rank, settings.tensor_parallel, settings.pipeline_parallel)

    @property
    def ranks(self) -> int:
        return self.shards * self.stages

    @property
    def shard(self) -> int:
        return self.rank % self.shards

    @property
    def stage(self) -> int:
        return self.stages - 1 - self.rank // self.shards

    @property
    def upstream(self) -> int | None:
        """The rank in the previous stage that sends this rank its hidden states, if any."""
        return self.rank + self.shards if self.stage else None

    @property
    def downstream(self) -> int | None:
        return self.rank - self.shards if self.rank >= self.shards else None

    def layers(self, config: ModelConfig) -> range:
        # Spare layers go to early stages, since the last stage also holds the LM head and samples.
        first, end = (-(-config.layers * s // self.stages) for s in (self.stage, self.stage + 1))
        return range(first, end)

    def parts(self, config: ModelConfig) -> list[int]:
        """Return the indices of this rank's weights in the list [embedding, *layers, LM head]."""
        embedding = [0] if self.stage == 0 else []
        head = [config.layers + 1] if self.rank == LEADER else []
        return [*embedding, *(1 + layer for layer in self.layers(config)), *head]
