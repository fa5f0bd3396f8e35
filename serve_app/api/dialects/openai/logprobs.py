"""Formats scores as OpenAI's `logprobs` table and as vLLM's `prompt_logprobs`.

An evaluation's reply describes every prompt token, though most come from the prefix cache. So the
loops here call no Python function for an ordinary token.
"""

from collections.abc import Iterable, Sequence

from typing_extensions import TypedDict

from serve_app.protocol.messages import TokenScore
from serve_app.protocol.spelling import Spelling
from serve_app.protocol.tokenizer import Tokenizer


class Logprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class RankedToken(TypedDict):
    logprob: float
    rank: int | None
    """1 for the likeliest token. None for a prompt token that is not among the alternatives."""
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]


class TextOffsets:
    """Counts the characters of a text whose tokens arrive in order."""

    def __init__(self, spelling: Spelling, length: int = 0) -> None:
        self._spelling = spelling
        self._length = length

    def read(self, tokens: Iterable[bytes]) -> list[int]:
        """Append tokens to the text, and return the offset of the character where each starts."""
        spelling = self._spelling
        length = self._length
        fresh = Spelling()
        is_fresh = spelling == fresh
        offsets = []
        for data in tokens:
            if is_fresh and data.isascii():
                offsets.append(length)
                length += len(data)
            else:
                offsets.append(length + spelling.abandoned_by(data))
                text, spelling = spelling.read(data)
                length += len(text)
                is_fresh = spelling == fresh
        self._spelling = spelling
        self._length = length
        return offsets


def add_scores(
    table: Logprobs, tokenizer: Tokenizer, scores: Sequence[TokenScore], top: int
) -> None:
    """Append the scores to every column of the table but `text_offset`.

    As at OpenAI, a token's alternatives are the `top` likeliest and then the token itself.
    """
    label = tokenizer.label
    names, logprobs, rows = table["tokens"], table["token_logprobs"], table["top_logprobs"]
    for token, logprob, likeliest in scores:
        chosen = label(token)
        row: dict[str, float] = {}
        for other, other_logprob in likeliest[:top]:
            name = label(other)
            # Pythia's vocabulary has two tokens for some runs of spaces.
            if other != token and (name == chosen or name in row):
                name = f"token_id:{other}"
            row[name] = other_logprob
        row[chosen] = logprob
        names.append(chosen)
        logprobs.append(logprob)
        rows.append(row)


def prompt_logprobs(tokenizer: Tokenizer, scores: Sequence[TokenScore], top: int) -> PromptLogprobs:
    """Return an entry for each prompt token. The first is None, since nothing predicts it.

    Each other entry maps token ids to scores: the prompt's own token, and then the `top` likeliest.
    """
    label = tokenizer.label
    table: PromptLogprobs = [None]
    for token, logprob, likeliest in scores:
        own: RankedToken = {"logprob": logprob, "rank": None, "decoded_token": label(token)}
        entry = {f"{token}": own}
        for rank, (other, other_logprob) in enumerate(likeliest, 1):
            if other == token:
                own["rank"] = rank
            elif rank <= top:
                entry[f"{other}"] = {
                    "logprob": other_logprob,
                    "rank": rank,
                    "decoded_token": label(other),
                }
        table.append(entry)
    return table
