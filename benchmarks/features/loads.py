"""The features that are timed, and the small and the large load of each."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from benchmarks.features.files import ADAPTERS, SOFT_PROMPT

LABELS = ["good", "bad", "odd"]
"""Labels of one token each, which lets transformers read them all from one row."""
QUESTION = "\nThis passage is"

_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0},
        "mood": {"enum": ["glad", "sad"]},
        "quote": {"type": "string", "maxLength": 80},
    },
    "required": ["name", "age", "mood", "quote"],
    "additionalProperties": False,
}
# The schema is too long to finish, so no row of transformers' batch idles after an early end.
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 20}
_EVERY_FILTER = {
    "temperature": 0.8,
    "top_k": 200,
    "top_p": 0.95,
    "min_p": 0.001,
    "typical_p": 0.95,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.2,
    "frequency_penalty": 0.2,
    "no_repeat_ngram_size": 3,
    "logit_bias": {13: -1.0},
    "bad_words": ["the end"],
}


@dataclass(frozen=True)
class Load:
    """The inputs of one timed call."""

    texts: list[str]
    """The prompts. For chats, these are the user's messages, one turn of every chat at a time."""
    options: dict
    adapters: list[str | None]
    """Each text's adapter."""
    chats: int
    instructions: str
    """The text that comes before each row that is labelled."""


@dataclass(frozen=True)
class Size:
    """The shape of a load."""

    rows: int
    shortest: int
    longest: int
    new_tokens: int = 0
    turns: int = 1
    shared_tokens: int = 0
    batch_sizes: tuple[int, ...] = (1,)
    """The batch sizes that the peer tries. Its best time counts."""

    def scaled(self, factor: float) -> "Size":
        """Return this size with its counts and lengths multiplied by `factor`."""
        names = ("rows", "shortest", "longest", "new_tokens", "turns", "shared_tokens")
        counts = {name: count for name in names if (count := getattr(self, name))}
        scaled = {name: max(round(n * factor), min(n, 2)) for name, n in counts.items()}
        batch_sizes = {min(size, scaled["rows"]) for size in self.batch_sizes}
        return replace(self, **scaled, batch_sizes=tuple(sorted(batch_sizes)))


@dataclass(frozen=True)
class Feature:
    task: str
    """The name of the method that runs the feature, in our interfaces and in the peer."""
    small: Size
    large: Size
    options: dict = field(default_factory=dict)
    adapters: int = 0

    def load(self, size: Size, take: Callable[[int], str]) -> Load:
        """Return a load of fresh text. `take` gives a text of so many tokens."""
        draw = random.Random(0).randint
        texts = [take(draw(size.shortest, size.longest)) for _ in range(size.rows * size.turns)]
        adapters = [
            ADAPTERS[n % self.adapters] if self.adapters else None for n in range(size.rows)
        ]
        generating = {"max_tokens": size.new_tokens, "temperature": 0, "ignore_eos": True}
        options = generating | self.options if size.new_tokens else {}
        return Load(texts, options, adapters, size.rows, take(size.shared_tokens))


_ONE = Size(1, 32, 32, new_tokens=16)
_MANY = Size(32, 16, 96, new_tokens=24, batch_sizes=(16, 32))
_FEW = Size(8, 16, 96, new_tokens=24, batch_sizes=(4, 8))
"""The large load of the features that make four sequences of each prompt."""
_TWO_TEXTS = Size(2, 32, 128, batch_sizes=(1, 2))
_PASSAGES = Size(48, 16, 160, batch_sizes=(4, 8, 16))

FEATURES = {
    "greedy": Feature("generate", _ONE, _MANY),
    "filters": Feature("generate", _ONE, _MANY, _EVERY_FILTER),
    "logprobs": Feature("generate", _ONE, _MANY, {"logprobs": 5}),
    "n": Feature("generate", _ONE, _FEW, {"n": 4, "temperature": 1}),
    "beams": Feature("generate", _ONE, _FEW, {"num_beams": 4}),
    "json": Feature("generate", _ONE, _MANY, {"structured_outputs": {"json": _PEOPLE}}),
    "adapter": Feature("generate", _ONE, _MANY, adapters=1),
    "adapters": Feature("generate", replace(_ONE, rows=2, batch_sizes=(2,)), _MANY, adapters=8),
    "soft-prompt": Feature("generate", _ONE, _MANY, {"soft_prompt": SOFT_PROMPT}),
    "window": Feature(
        "generate",
        Size(1, 320, 320, new_tokens=16),
        Size(2, 1600, 1600, new_tokens=32, batch_sizes=(2,)),
        {"attention_window": 256},
    ),
    "chat": Feature(
        "chat",
        Size(1, 16, 48, new_tokens=8, turns=3),
        Size(2, 48, 112, new_tokens=8, turns=14, batch_sizes=(2,)),
    ),
    "perplexity": Feature("score", Size(1, 256, 256), Size(1, 3000, 3000)),
    "embed": Feature("embed", _TWO_TEXTS, _PASSAGES),
    "label": Feature(
        "label", replace(_TWO_TEXTS, shared_tokens=48), replace(_PASSAGES, shared_tokens=48)
    ),
    "classify": Feature("classify", _TWO_TEXTS, _PASSAGES),
}
