"""The coroutines of `AsyncLLM` and `AsyncClient`."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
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
from serve_app.protocol.calls.types import Completion, ModelCall
from serve_app.protocol.internals import Lens
from serve_app.protocol.pooling import Classification
from serve_app.protocol.scoring import Score


class AsyncMethods:
    """The same methods as `BlockingMethods`, for asyncio. Concurrent calls are batched together.

    Cancelling a call, or dropping a stream, aborts its requests and frees their KV blocks.
    """

    _transport: Transport

    async def generate(
        self, prompts: Prompts, *, progress: bool = True, **options: Unpack[GenerationOptions]
    ) -> list[Completion]:
        """Generate from each prompt. Return the first prompt's `n` choices, then the second's."""
        return list(chain(*await self._results(model_call("generate", prompts, options), progress)))

    def stream(
        self, prompts: Prompts, **options: Unpack[GenerationOptions]
    ) -> AsyncGenerator[Completion, None]:
        """Yield pieces of the choices as they are generated. Dropping the iterator ends that."""
        return self._stream(model_call("generate", prompts, options, stream=True))

    async def chat(
        self, messages: Conversations, *, progress: bool = True, **options: Unpack[ChatOptions]
    ) -> list[Completion]:
        """Return the `n` replies to a list of OpenAI's messages, or to each of several lists."""
        return list(chain(*await self._results(model_call("chat", messages, options), progress)))

    def stream_chat(
        self, messages: Conversations, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Completion, None]:
        """Yield pieces of the replies as they are generated. Dropping the iterator ends that."""
        return self._stream(model_call("chat", messages, options, stream=True))

    async def score(
        self,
        text: Prompts,
        context: Prompts = "",
        *,
        progress: bool = True,
        **options: Unpack[ReadingOptions],
    ) -> list[Score]:
        """Return the log-likelihood of each text after `context`, or after its own of a list."""
        return await self._results(
            model_call("score", text, {**options, "context": context}), progress
        )

    async def embed(
        self, inputs: Prompts, *, progress: bool = True, **options: Unpack[EmbedOptions]
    ) -> NDArray[np.float32]:
        """Return an embedding for each input, as the rows of one array."""
        if vectors := await self._results(model_call("embed", inputs, options), progress):
            return np.array(vectors, np.float32)
        # An array with no rows still has the model's width.
        return (await self.embed("a", **options))[:0]

    async def classify(
        self, inputs: Prompts, *, progress: bool = True, **options: Unpack[ClassifyOptions]
    ) -> list[Classification]:
        """Return each input's label and probabilities, or its score from a reward model."""
        return await self._results(model_call("classify", inputs, options), progress)

    async def hidden_states(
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
        return await self._results(model_call("hidden_states", prompts, asked), progress)

    async def lens(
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
        return await self._results(model_call("lens", prompts, asked), progress)

    async def close(self) -> None:
        """Release the model or the connections. Leaving an `async with` block does this too."""
        await self._transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _results(self, call: ModelCall, progress: bool) -> list[Any]:
        with Results(call, progress) as results:
            async with aclosing(self._transport.run(call)) as batches:
                async for answers in batches:
                    results.add(answers)
        return results.values

    async def _stream(self, call: ModelCall) -> AsyncGenerator[Completion, None]:
        async with aclosing(self._transport.run(call)) as batches:
            async for answers in batches:
                for _, piece in answers:
                    yield piece
