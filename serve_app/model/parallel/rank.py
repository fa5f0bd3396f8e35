"""One rank of a tensor- or pipeline-parallel model: its share of the weights and of each step."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from serve_app.model.adapters.weights import AdapterWeights
from serve_app.model.batch import Carried, DeviceBatch, HostBatch
from serve_app.model.build import build_runner
from serve_app.model.config import ModelConfig
from serve_app.model.gptj import GPTJ
from serve_app.model.parallel.layout import RankLayout
from serve_app.model.parallel.links import Links
from serve_app.model.parallel.sharding import shard_adapter, shard_part
from serve_app.model.plain.backend import Backend
from serve_app.model.residual import Taps
from serve_app.model.runner import ModelRunner
from serve_app.model.taps import read_table
from serve_app.model.transfer import upload
from serve_app.model.weights import Part
from serve_app.settings.engine import EngineSettings


class RankFailure(RuntimeError):
    """A step failed midway, so the ranks are no longer synchronised and cannot run again."""


class Stage(GPTJ):
    """One pipeline stage's layers. Later stages receive hidden states and do not embed tokens."""

    def __init__(self, backend: Backend, parts: Iterable[Part], links: Links) -> None:
        super().__init__(backend, parts, links.reduce)
        self._links = links

    def embed(self, batch: DeviceBatch) -> Tensor:
        if self._links.layout.upstream is None:
            return super().embed(batch)
        shape = (len(batch.tokens), self.backend.config.width)
        return self._links.receive(torch.empty(shape, device=self.backend.device))


class Rank:
    """One rank's model runner and connections.

    A rank loads before it connects, so that a slow or failed load holds up no collective. `parts`
    are the weights that `layout.parts` selects for this pipeline stage, which the constructor cuts
    into this rank's shard.
    """

    def __init__(
        self,
        layout: RankLayout,
        config: ModelConfig,
        parts: Iterable[Part],
        dtype: torch.dtype,
        settings: EngineSettings,
        replicas_here: int = 1,
    ) -> None:
        self.links = Links(layout)
        self._config = config
        shares = (shard_part(part, config, layout.shard, layout.shards) for part in parts)
        assemble = partial(Stage, links=self.links)
        self.runner = build_runner(
            config, shares, dtype, settings, replicas_here=replicas_here, assemble=assemble
        )

    def stage_adapter(self, weights: AdapterWeights) -> Callable[[int], None]:
        return self.runner.stage_adapter(shard_adapter(weights, self._config, self.links.layout))

    @torch.inference_mode()
    def follow(self) -> NoReturn:
        """Run every batch and load every LoRA adapter that rank 0 sends. Never returns."""
        while True:
            batch = self.links.next_order()
            if isinstance(batch, tuple):
                slot, weights = batch
                self.stage_adapter(weights)(slot)
            elif self.links.layout.downstream is None:
                self.run(batch)
            else:
                tokens = len(batch.tokens)
                result = self.run(replace(batch, output_rows=np.arange(tokens)))
                self.links.pass_on(result[:tokens])
                if len(result) > tokens:
                    self.links.pass_on(result[tokens:])

    @torch.inference_mode()
    def run(self, batch: HostBatch) -> Tensor:
        """Run this rank's share of a step, and return what `ModelRunner.run` does.

        The states that earlier stages have read are included. Those of later stages are zero.
        """
        layout = self.links.layout
        if batch.taps is None or layout.stages == 1:
            return self.runner.run(batch)
        blocks = layout.layers(self._config)
        # A stage taps what its own blocks leave, and the first stage also taps the embedding.
        tapped = range(blocks.start + (layout.stage > 0), blocks.stop + 1)
        own = self.runner.run(replace(batch, taps=_share_of(batch.taps, tapped, blocks)))
        outputs = len(batch.output_rows)
        layers, _ = read_table(batch.taps.reads)
        states = own.new_zeros(len(layers), own.shape[1])
        if layout.upstream is not None and len(states):
            self.links.receive(states)
        places = upload(np.flatnonzero(np.isin(layers, tapped)), own.device)
        return torch.cat([own[:outputs], states.index_copy_(0, places, own[outputs:])])


def _share_of(taps: Taps, tapped: range, blocks: range) -> Taps:
    """Return the taps at the layers `tapped`, numbered from the first of a stage's `blocks`."""
    first = blocks.start
    edits = [edit for edit in taps.edits if edit.layer in tapped and edit.layer <= taps.depth]
    return Taps(
        [edit._replace(layer=edit.layer - first) for edit in edits],
        [read._replace(layer=read.layer - first) for read in taps.reads if read.layer in tapped],
        min(max(taps.depth - first, 0), len(blocks)),
    )


class LeadingRunner(ModelRunner):
    """The engine's runner for a parallel model: runs rank 0, and sends each batch to the others.

    The other ranks get their tokens from this host, so a step cannot be launched before the
    previous step's tokens have been read from the device.
    """

    def __init__(self, leader: Rank, follower_blocks: Iterable[int]) -> None:
        self._leader = leader
        self._links = leader.links
        self._local = leader.runner
        self.blocks = min(self._local.blocks, *follower_blocks)
        self.default_batch_size = self._local.default_batch_size
        self.sample_tokens = self._local.sample_tokens

    def run(self, batch: HostBatch, carried: Carried | None = None) -> Tensor:
        try:
            self._links.announce(batch)
            return self._leader.run(batch)
        except Exception as error:
            # Even running out of memory is fatal here, since the other ranks are waiting mid-step.
            raise RankFailure(f"a step failed across the ranks: {error}") from error

    def stage_adapter(self, weights: AdapterWeights) -> Callable[[int], None]:
        load_here = self._leader.stage_adapter(weights)

        def load(slot: int) -> None:
            self._links.announce((slot, weights))
            load_here(slot)

        return load

    def fence(self) -> Callable[[], None]:
        return self._local.fence()

    def logits(self, hidden: Tensor) -> Tensor:
        return self._local.logits(hidden)

    def final_states(self, hidden: Tensor) -> Tensor:
        return self._local.final_states(hidden)

    def progress(self) -> int:
        return self._local.progress()

    def describe(self) -> str:
        layout = self._links.layout
        return f"{layout.stages} stage(s) of {layout.shards} shard(s), {self._local.describe()}"
