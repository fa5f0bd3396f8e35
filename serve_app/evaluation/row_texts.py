"""Tokenises the rows of `gptj eval` into the texts that each model scores."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import RequestError, SettingsError
from serve_app.evaluation.models import Candidate
from serve_app.evaluation.scores import Text
from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.chat.prompt import chat_prompt
from serve_app.protocol.input_processor import InputProcessor, Prompt
from serve_app.protocol.model_info import ModelInfo
from serve_app.protocol.scoring import MAX_SCORED_TOKENS
from serve_app.tables.rows import InputError, Row


class RowTexts:
    """The rows as one tokenizer reads them.

    A row is cut into texts of at most MAX_SCORED_TOKENS tokens. Each has the tokens before it as
    unscored context, as far as the model's context allows.
    """

    def __init__(self, rows: Sequence[Row], processor: InputProcessor, chat: ChatFormat) -> None:
        self._rows = rows
        self._processor = processor
        self._chat = chat
        self.texts: list[Text] = []
        self.sizes: list[int] = []
        """The length of each row's scored text, in bytes of UTF-8."""
        self._texts_per_row: list[int] = []
        for row in rows:
            try:
                self._add(row)
            except RequestError as error:
                raise InputError(f"line {row.line}: {error}") from None

    def _add(self, row: Row) -> None:
        processor = self._processor
        config = processor.info.config
        prompt: Prompt = row.prompt
        if row.messages:
            prompt = chat_prompt(processor, self._chat, row.messages, invite=False)
        tokens = processor.tokens(prompt, "text")
        context = processor.tokens(row.context, "context")
        while row.padded and len(tokens) > 1 and tokens[-1] == config.eos_token_id:
            tokens.pop()
        starts = range(0, len(tokens), MAX_SCORED_TOKENS)
        for start in starts:
            before = (context + tokens[:start])[-config.context :]
            self.texts.append(Text(tokens[start : start + MAX_SCORED_TOKENS], before))
        self._texts_per_row.append(len(starts))
        # A tokenizer may normalise a text, so the text as it was written is the common measure.
        written = prompt.encode() if isinstance(prompt, str) else processor.tokenizer.spell(tokens)
        self.sizes.append(len(written))

    def totals(self, logprobs: Sequence[NDArray[np.float64]]) -> list[tuple[float, int]]:
        """Return each row's log-probability and number of tokens, from an array for each text."""
        remaining = iter(logprobs)
        rows = (list(islice(remaining, count)) for count in self._texts_per_row)
        return [(float(sum(map(np.sum, own))), sum(map(len, own))) for own in rows]

    def reads_alike(self, other: InputProcessor) -> bool:
        """Return True if another tokenizer makes the same tokens of the rows, with the same bytes.

        The rest of the vocabularies is not compared, since a fine-tune may add tokens.
        """
        own = self._processor.tokenizer
        used = {token for text in self.texts for token in text.tokens + text.context}
        return (
            all(own.token_bytes(n) == other.tokenizer.token_bytes(n) for n in used)
            and RowTexts(self._rows, other, self._chat).texts == self.texts
        )


def texts_for_each(
    models: Sequence[tuple[Candidate, ModelInfo]], rows: Sequence[Row]
) -> list[RowTexts | None]:
    """Return the texts that each model will score, or None for a model with no LM head.

    Models with the first language model's tokenizer share its object. No weights are read.
    """
    first: RowTexts | None = None
    found: list[RowTexts | None] = []
    for model, info in models:
        if not info.config.has_lm_head:
            found.append(None)
            continue
        processor = InputProcessor(info)
        if first and first.reads_alike(processor):
            found.append(first)
            continue
        if first and (row := next(filter(_depends_on_the_tokenizer, rows), None)):
            raise SettingsError(
                f"{model.name} has another tokenizer than the first model, so they can be compared "
                f"only on plain text, and line {row.line} has token ids or messages"
            )
        found.append(RowTexts(rows, processor, processor.chat_format(model.options)))
        first = first or found[-1]
    return found


def _depends_on_the_tokenizer(row: Row) -> bool:
    return bool(row.messages) or not all(isinstance(one, str) for one in (row.prompt, row.context))
