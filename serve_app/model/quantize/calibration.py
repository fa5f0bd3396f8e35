"""Quantises a model to int4 a layer at a time, calibrating each layer on sample text."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from serve_app.model.batch import to_device
from serve_app.model.config import ModelConfig, blocks_for
from serve_app.model.cpu.backend import cpu_backend
from serve_app.model.dummy_batches import Span, dummy_batch
from serve_app.model.kv import allocate_kv
from serve_app.model.quantize import restored, widened
from serve_app.model.quantize.fitting import Fit
from serve_app.model.weights import Embedding, Head, Layer, Matrix, Norm, Part, stacked

PROBE_TEXT = """\
The ferry left at 6:40, and by noon Marta had read the letter four times. "You can't be serious," \
her brother said. "Who sells a house without seeing it?" She didn't answer; outside, gulls turned \
above the grey water.

Q: Why does ice float?
A: Water expands by about 9% when it freezes, so the solid is less dense than the liquid.

def median(values):
    ordered = sorted(values)
    return ordered[len(ordered) // 2]  # the upper one, if there are two

The city council voted 7-2 on Tuesday to extend the tram line, a project expected to cost $310 \
million and open in 2031. Critics argued that buses would serve more people for less.

We measured the expression of both genes in 48 patients (mean age 61 years) and found no \
significant difference between the groups (p = 0.32).

I tried this recipe last night and honestly it was great! Just add more garlic, and don't skip the \
lemon. Le train est en retard, aber das macht nichts. Let x be a real number such that 2x + 3 > 0.
"""
"""A short text in many styles, for quick calibration when there is no time for a data set."""


def calibrated(
    config: ModelConfig, parts: Iterable[Part], texts: Sequence[Sequence[int]], fit: Fit
) -> Iterator[Part]:
    """Yield the model's weights in order, quantised by `fit`. The embedding is unchanged.

    Each matrix is calibrated on the activations that the already quantised matrices give it.
    """
    run = _Calibration(config, texts, fit)
    for part in parts:
        if isinstance(part, Embedding):
            run.embed(part)
            yield part
        else:
            norm = Norm(part.norm.weight.float(), part.norm.bias.float())
            yield run.layer(norm, part) if isinstance(part, Layer) else run.head(norm, part)
        del part


def read_unrounded(
    config: ModelConfig, parts: Iterable[Part], texts: Sequence[Sequence[int]]
) -> tuple[list[Tensor], Matrix | None]:
    """Run the texts through the model in float32, holding one layer in memory at a time.

    Returns each text's final hidden states, and the LM head.
    """

    def in_float32(matrix: Matrix, _: Tensor) -> Matrix:
        return restored(matrix).map(Tensor.float)

    run = _Calibration(config, texts, in_float32)
    for part in parts:
        if isinstance(part, Embedding):
            run.embed(part)
            continue
        norm = Norm(part.norm.weight.float(), part.norm.bias.float())
        if isinstance(part, Head):
            return run.normed(norm), part.output
        run.layer(norm, Layer(norm, restored(part.expand), restored(part.contract)))
    raise AssertionError("a model ends with its head")


class _Calibration:
    """The calibration texts' hidden states, which advance through the model a layer at a time."""

    def __init__(self, config: ModelConfig, texts: Sequence[Sequence[int]], fit: Fit) -> None:
        self.config = config
        self.texts = texts
        self.fit = fit
        self.backend = cpu_backend(config, torch.float32, sinks=0)
        self.cache = allocate_kv(self.backend, 1, 1 + blocks_for(max(map(len, texts))))[0]
        self.hidden: list[Tensor] = []

    def embed(self, table: Embedding) -> None:
        tensors = [tensor for tensor in vars(table).values() if tensor is not None]
        self.hidden = [widened(Embedding(*(t[list(ids)] for t in tensors))) for ids in self.texts]

    def layer(self, norm: Norm, layer: Layer) -> Layer:
        expand = self._fitted(layer.expand, self.normed(norm))
        product = self.backend.linear(expand)
        attended = [
            self._attend_and_activate(product(self.backend.norm(rows, norm)))
            for rows in self.hidden
        ]
        contract = self._fitted_in_two(layer.contract, attended)
        product = self.backend.linear(contract)
        for rows, inputs in zip(self.hidden, attended, strict=True):
            rows += product(inputs)
        return Layer(norm, expand, contract)

    def head(self, norm: Norm, head: Head) -> Head:
        return Head(norm, head.output and self._fitted(head.output, self.normed(norm)))

    def normed(self, norm: Norm) -> list[Tensor]:
        return [self.backend.norm(rows, norm).clone() for rows in self.hidden]

    def _attend_and_activate(self, fused: Tensor) -> Tensor:
        host = dummy_batch([Span(0, len(fused))], sinks=0)
        batch = to_device(host, self.backend.device)
        attended = self.backend.attend_and_activate(
            fused, self.cache, batch, self.backend.plan(host, batch)
        )
        return self.backend.unrounded(attended).clone()

    def _fitted(self, matrix: Matrix, inputs: list[Tensor]) -> Matrix:
        if matrix.weight.dtype == torch.uint8:
            return matrix
        return self.fit(matrix, torch.cat(inputs))

    def _fitted_in_two(self, matrix: Matrix, inputs: list[Tensor]) -> Matrix:
        """Quantise a layer's fused out_proj and fc_out matrix as two separate matrices.

        Their inputs, from attention and from the MLP, differ in magnitude, so each needs its own
        damping.
        """
        if matrix.weight.dtype == torch.uint8:
            return matrix
        whole = restored(matrix)
        width = self.config.width
        halves = [(slice(width), whole.bias), (slice(width, None), torch.zeros(width))]
        fitted = [
            self._fitted(Matrix(whole.weight[:, own], bias), [rows[:, own] for rows in inputs])
            for own, bias in halves
        ]
        return stacked(fitted, dim=1)
