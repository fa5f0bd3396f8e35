"""Which layers, and which share of each, every rank holds."""

from dataclasses import dataclass

from serve_app.model.config import ModelConfig
from serve_app.settings.engine import EngineSettings

LEADER = 0
"""The rank that lives with the engine. It is in the last stage, and alone holds the head."""


@dataclass(frozen=True)
class RankLayout:
    """One rank's place. Ranks count through the shards of a stage, from the last stage back."""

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
        """The rank whose hidden states this one continues."""
        return self.rank + self.shards if self.stage else None

    @property
    def downstream(self) -> int | None:
        return self.rank - self.shards if self.rank >= self.shards else None

    def layers(self, config: ModelConfig) -> range:
        # Spare layers go to early stages: the last one also has the head and the sampling to fit.
        first, end = (-(-config.layers * s // self.stages) for s in (self.stage, self.stage + 1))
        return range(first, end)

    def parts(self, config: ModelConfig) -> list[int]:
        """Its places in the model's list of parts: the embedding, the layers, the head."""
        embedding = [0] if self.stage == 0 else []
        head = [config.layers + 1] if self.rank == LEADER else []
        return [*embedding, *(1 + layer for layer in self.layers(config)), *head]
