"""Embedding and classification: makes requests for a pooled hidden state, and reads the results."""

import base64
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import GenerationError, RequestError, StrictnessError
from serve_app.protocol.heads import PoolingMode
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.messages import Output, Request
from serve_app.protocol.options import Options
from serve_app.settings.declared import Declared, described

_BRACKETS = {"query": "[]", "document": "{}"}


class EmbeddingOptions(Declared):
    input_type: Literal["query", "document"] | None = described(
        None, "Which side of a search the input is, for a model that reads them differently."
    )
    dimensions: int | None = described(None, "Keep only this many leading dimensions.", ge=1)
    normalize: bool | None = described(
        None, "Scale each vector to length 1. Default: as the checkpoint says."
    )

    noun = "an option"
    of_a_request = True


class Truncation(Declared):
    """How to shorten an input to embed or classify. The last two fields are vLLM's."""

    truncate: bool = described(False, "Cut an input that is too long for the model.")
    truncate_prompt_tokens: int | None = described(
        None, "Cut each input to this many tokens, or with -1 to the model's limit.", ge=-1
    )
    truncation_side: Literal["left", "right"] | None = described(
        None, "The end that is cut off. Default: as the tokenizer says, which is usually right."
    )

    noun = "an option"
    of_a_request = True

    def model_post_init(self, _: Any) -> None:
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens", "must be -1 or at least 1, not 0")


_NO_TRUNCATION = Truncation.model_construct()


@dataclass(frozen=True)
class Classification:
    label: str | None
    """The most likely label. None for a regression, such as a reward model."""
    probs: list[float]
    """The probability of each label, in the checkpoint's order. For a regression, the raw scores.
    """
    logits: list[float]


class _Task:
    """The base of `Embedding` and `Classifying`: tokenises inputs and makes pooling requests."""

    def __init__(
        self,
        processor: InputProcessor,
        mode: PoolingMode,
        options: Options,
        truncation: Truncation,
        keeps_end: bool,
    ) -> None:
        self._processor = processor
        self._truncation = truncation
        side = truncation.truncation_side
        self._keeps_end = side == "left" if side else keeps_end
        self._last_tokens = options.truncate_prompt_tokens
        reading = options.for_reading().but(max_tokens=0, priority=options.priority, seed=0)
        self._make = processor.maker(reading, pooling=mode)
        self._limit = processor.room(reading)

    def _tokens(self, prompt: Prompt, around: tuple[list[int], list[int]]) -> list[int]:
        """Tokenise an input, and add the (before, after) special tokens in `around`.

        An input that is too long is truncated if the request allows that, and is otherwise refused.
        """
        processor = self._processor
        before, after = around
        asked = self._truncation.truncate_prompt_tokens or 0
        limit = asked if 0 < asked <= self._limit else self._limit
        may_cut = self._truncation.truncate or asked in (-1, limit)
        room = max(limit - len(before) - len(after), 1)
        if self._last_tokens:  # A batch job's input_tokens_limit.
            tokens = processor.last_tokens(prompt, self._last_tokens, "input")
        elif may_cut and self._keeps_end:
            tokens = processor.last_tokens(prompt, room, "input")
        else:
            tokens = processor.first_tokens(prompt, room + 1, "input")
        if not tokens:
            raise RequestError("input", "is empty")
        if len(tokens) > room and not may_cut:
            problem = f"has more than this model's {room} tokens; split it, or set truncate"
            raise StrictnessError("input", problem)
        return before + tokens[:room] + after

    def _special_tokens(self, prompt: Prompt) -> tuple[list[int], list[int]]:
        """Return the special tokens that the tokenizer adds before and after a text.

        Both lists are empty for a prompt that is given as token ids.
        """
        return self._processor.tokenizer.added_around if isinstance(prompt, str) else ([], [])


class Embedding(_Task):
    """Turns inputs into vectors, as the checkpoint's sentence-transformers files say."""

    def __init__(
        self,
        processor: InputProcessor,
        asked: EmbeddingOptions,
        options: Options,
        truncation: Truncation = _NO_TRUNCATION,
    ) -> None:
        adapter = processor.adapter(options.adapter)
        self._embedder = embedder = (adapter and adapter.embedder) or processor.info.embedder
        if embedder.fault:
            raise RequestError("model", f"cannot embed, because {embedder.fault}")
        if asked.input_type and embedder.may_be_sgpt and not processor.info.config.has_lm_head:
            raise RequestError(
                "input_type",
                "cannot be honoured, because this model's files do not say whether it was trained "
                "with SGPT's brackets. Load it with the setting sgpt_brackets: true for a specb "
                "model, and otherwise false",
            )
        if (asked.dimensions or 0) > (width := processor.info.config.width):
            raise RequestError("dimensions", f"must be at most {width}, not {asked.dimensions}")
        super().__init__(processor, embedder.mode, options, truncation, embedder.keeps_end)
        self._asked = asked
        self.dimensions = min(asked.dimensions or embedder.dimensions or width, width)
        self._limit = min(self._limit, embedder.max_tokens or self._limit)

    def request(self, prompt: Prompt) -> Request:
        embedder = self._embedder
        input_type = self._asked.input_type
        before, after = self._special_tokens(prompt)
        if embedder.brackets:
            encode = self._processor.tokenizer.encode
            before, after = map(encode, _BRACKETS[input_type or "document"])
        prefix = embedder.prefixes.get(input_type, "")
        if isinstance(prompt, str) and prompt:
            prompt = prefix + prompt
            prompt = prompt.lower() if embedder.lower_case else prompt
        elif prefix:
            before = before + self._processor.tokenizer.encode(prefix)
        return self._make(self._tokens(prompt, (before, after)))

    def result(self, output: Output) -> NDArray[np.float32]:
        vector = _pooled(output)[: self._asked.dimensions]
        normalize = self._asked.normalize
        if self._embedder.normalizes if normalize is None else normalize:
            vector = vector / max(np.linalg.norm(vector), np.float32(1e-12))
        return vector[: self.dimensions]


class Classifying(_Task):
    """Turns inputs into class scores, as transformers' text classification pipeline does."""

    def __init__(
        self, processor: InputProcessor, options: Options, truncation: Truncation = _NO_TRUNCATION
    ) -> None:
        if (classifier := processor.info.classifier) is None:
            abilities = processor.info.abilities()
            raise RequestError("model", f"has no head to classify with. It can {abilities}")
        keeps_end = processor.info.embedder.keeps_end
        super().__init__(processor, "lasttoken", options, truncation, keeps_end)
        self.classifier = classifier

    def request(self, prompt: Prompt) -> Request:
        before, after = self._special_tokens(prompt)
        if position := self.classifier.reward_position:
            end = self._processor.info.config.eos_token_id
            at_end = [end] if position == "at_end_token" else []
            tokens = [*self._tokens(prompt, (before, at_end)), end]
            if (length := tokens.index(end)) == 0:
                raise RequestError("input", "has no text before its first end token")
            return self._make(tokens[:length] + at_end)
        tokens = self._tokens(prompt, (before, after))
        while len(tokens) > 1 and tokens[-1] == self.classifier.pad_token:
            tokens.pop()
        return self._make(tokens)

    def result(self, output: Output) -> Classification:
        classifier = self.classifier
        logits = (classifier.weight @ _pooled(output)).astype(np.float64)
        if classifier.problem_type == "regression":
            return Classification(None, logits.tolist(), logits.tolist())
        if classifier.problem_type == "multi_label_classification" or len(logits) == 1:
            probs = np.exp(-np.logaddexp(0, -logits))
        else:
            probs = np.exp(logits - np.logaddexp.reduce(logits))
        return Classification(classifier.labels[logits.argmax()], probs.tolist(), logits.tolist())


def packed_vector(vector: NDArray[np.float32]) -> str:
    """Encode a vector in OpenAI's base64 format.

    Batch jobs store this format in their journals, so it must not change.
    """
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def unpacked_vector(text: str) -> NDArray[np.float32]:
    return np.frombuffer(base64.b64decode(text), "<f4")


def _pooled(output: Output) -> NDArray[np.float32]:
    if output.pooled is None:
        raise GenerationError(output.error or "the model failed")
    return output.pooled
