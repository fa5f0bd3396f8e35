"""The blocking methods of `LLM` and `Client`."""

from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import chain
from typing import Any, Literal, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from serve_app.interface.arguments import Conversations, Prompts, model_call
from serve_app.interface.options import (
    ChatOptions,
    ClassifyOptions,
    EmbedOptions,
    GenerationOptions,
    ReadingOptions,
)
from serve_app.interface.results import Results
from serve_app.interface.transport import Transport
from serve_app.protocol.calls.types import Answer, Completion, ModelCall
from serve_app.protocol.internals import Lens
from serve_app.protocol.pooling import Classification
from serve_app.protocol.scoring import Score


class BlockingMethods:
    """The methods that wait for their results. Calls from several threads are batched together.

    A prompt is a string or a list of token ids, and each method takes one prompt or a list of them.
    A long list shows a progress bar on a terminal, unless `progress` is false.
    """

    _transport: Transport

    def generate(
        self, prompts: Prompts, *, progress: bool = True, **options: Unpack[GenerationOptions]
    ) -> list[Completion]:
        """Generate from each prompt. Return the first prompt's `n` choices, then the second's."""
        return list(chain(*self._results(model_call("generate", prompts, options), progress)))

    def stream(
        self, prompts: Prompts, **options: Unpack[GenerationOptions]
    ) -> Generator[Completion, None, None]:
        """Yield pieces of the choices as they are generated. Dropping the iterator ends that."""
        return self._stream(model_call("generate", prompts, options, stream=True))

    def chat(
        self, messages: Conversations, *, progress: bool = True, **options: Unpack[ChatOptions]
    ) -> list[Completion]:
        """Return the `n` replies to a list of OpenAI's messages, or to each of several lists."""
        return list(chain(*self._results(model_call("chat", messages, options), progress)))

    def stream_chat(
        self, messages: Conversations, **options: Unpack[ChatOptions]
    ) -> Generator[Completion, None, None]:
        """Yield pieces of the replies as they are generated. Dropping the iterator ends that."""
        return self._stream(model_call("chat", messages, options, stream=True))

    def score(
        self,
        text: Prompts,
        context: Prompts = "",
        *,
        progress: bool = True,
        **options: Unpack[ReadingOptions],
    ) -> list[Score]:
        """Return the log-likelihood of each text after `context`, or after its own of a list."""
        return self._results(model_call("score", text, {**options, "context": context}), progress)

    def embed(
        self, inputs: Prompts, *, progress: bool = True, **options: Unpack[EmbedOptions]
    ) -> NDArray[np.float32]:
        """Return an embedding for each input, as the rows of one array."""
        if vectors := self._results(model_call("embed", inputs, options), progress):
            return np.array(vectors, np.float32)
        # An array with no rows still has the model's width.
        return self.embed("a", **options)[:0]

    def classify(
        self, inputs: Prompts, *, progress: bool = True, **options: Unpack[ClassifyOptions]
    ) -> list[Classification]:
        """Return each input's label and probabilities, or its score from a reward model."""
        return self._results(model_call("classify", inputs, options), progress)

    def hidden_states(
        self,
        prompts: Prompts,
        layers: Sequence[int] | None = None,
        positions: Literal["last", "all", "mean"] | Sequence[int] = "last",
        *,
        progress: bool = True,
        **options: Unpack[ReadingOptions],
    ) -> list[NDArray[np.float32]]:
        """Return each prompt's residual stream as [layers, positions, width].

        Layer 0 is the embedding, and layer n follows n blocks. No layer has the final LayerNorm.
        """
        asked = {**options, "layers": layers, "positions": positions}
        return self._results(model_call("hidden_states", prompts, asked), progress)

    def lens(
        self,
        prompts: Prompts,
        top: int = 5,
        layers: Sequence[int] | None = None,
        positions: Literal["last", "all"] | Sequence[int] = "all",
        *,
        progress: bool = True,
        **options: Unpack[ReadingOptions],
    ) -> list[Lens]:
        """Return each prompt's logit lens: the `top` next tokens at each layer and position."""
        asked = {**options, "top": top, "layers": layers, "positions": positions}
        return self._results(model_call("lens", prompts, asked), progress)

    def close(self) -> None:
        """Release the model or the connections. Leaving a `with` block does this too."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _results(self, call: ModelCall, progress: bool) -> list[Any]:
        batches = self._transport.run_blocking(call)
        with closing(batches), Results(call, progress) as results:
            for answers in batches:
                results.add(answers)
        return results.values

    def _stream(self, call: ModelCall) -> Generator[Completion, None, None]:
        batches = self._transport.run_blocking(call)
        next(batches, None)  # A refusal is raised by the call itself, and not by the first piece.
        return _pieces(batches)


def _pieces(batches: Generator[list[Answer], None, None]) -> Generator[Completion, None, None]:
    with closing(batches):
        for answers in batches:
            for _, piece in answers:
                yield piece
