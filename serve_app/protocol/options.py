"""The options of one request, with their defaults and limits."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AllowInfNan, BeforeValidator, Field

from serve_app.errors import RequestError
from serve_app.settings.declared import Declared, Texts
from serve_app.settings.engine import MIN_WINDOW

MAX_CHOICES = 16
MAX_PROMPTS = 256
MAX_LOGPROBS = 20
MAX_STOPS = 16
MAX_BAD_WORDS = 256
MAX_PHRASE_LENGTH = 256
MAX_BIASES = 1024
MAX_BIAS = 100
GREEDY_BELOW = 1e-5


def _token_id(key: Any) -> Any:
    """JSON's keys are text."""
    if isinstance(key, str) and not (key.isascii() and key.isdigit() and len(key) < 10):
        raise RequestError("logit_bias", f"keys must be token ids, not {key!a:.40}")
    return int(key) if isinstance(key, str) else key


TokenId = Annotated[int, BeforeValidator(_token_id)]


class Options(Declared):
    max_tokens: int = Field(16, ge=0, description="Most new tokens.")
    min_tokens: int = Field(0, ge=0, description="No end token or stop before this many tokens.")
    temperature: float = Field(1.0, ge=0, le=1000, description="0 is greedy.")
    top_k: int = Field(0, ge=-1, description="Sample among this many tokens; 0 or -1 for all.")
    top_p: float = Field(1.0, ge=0, le=1, description="Sample within this probability mass.")
    min_p: float = Field(
        0.0, ge=0, le=1, description="Drop tokens less likely than this share of the best."
    )
    typical_p: float = Field(1.0, gt=0, le=1, description="Locally typical sampling mass.")
    repetition_penalty: float = Field(
        1.0, ge=0.01, le=100, description="Above 1, discourages tokens of the prompt and output."
    )
    presence_penalty: float = Field(
        0.0, ge=-2, le=2, description="Subtracted once from tokens already generated."
    )
    frequency_penalty: float = Field(
        0.0, ge=-2, le=2, description="Subtracted each time a token was generated."
    )
    logit_bias: dict[TokenId, Annotated[float, AllowInfNan()]] | None = Field(
        None, description="Added to these tokens' logits."
    )
    bad_words: Texts = Field((), description="Words or phrases never to generate.")
    seed: int | None = Field(
        None, ge=-(2**63), le=2**64 - 1, description="Makes sampling repeatable."
    )
    stop: Texts = Field((), description="End before the first of these strings.")
    ignore_eos: bool = Field(False, description="Carry on past the end token.")
    n: int = Field(1, ge=1, le=MAX_CHOICES, description="Choices to return.")
    best_of: int | None = Field(
        None, ge=1, le=MAX_CHOICES, description="Sample this many and return the likeliest n."
    )
    num_beams: int = Field(1, ge=1, le=MAX_CHOICES, description="Above 1, beam search.")
    length_penalty: float = Field(
        1.0, ge=-5, le=5, description="A beam's score is divided by its length to this power."
    )
    early_stopping: bool | Literal["never"] = Field(
        False, description="When beam search ends, as in transformers."
    )
    logprobs: int | None = Field(
        None, ge=0, le=MAX_LOGPROBS, description="Score each token, with this many alternatives."
    )
    truncate_prompt_tokens: int | None = Field(
        None, ge=1, description="Keep only this many tokens from the prompt's end."
    )
    soft_prompt: str | int | None = Field(
        None, description="A loaded soft prompt's name or task number."
    )
    attention_window: int | None = Field(
        None, ge=MIN_WINDOW, description="Attend to only this many recent tokens."
    )
    prefix_lm: bool | None = Field(None, description="Read the prompt bidirectionally.")
    stream_interval: int = Field(
        1, ge=1, description="Tokens to gather before each streamed piece."
    )

    noun = "an option"

    @classmethod
    def refusal(cls, field: str, problem: str) -> RequestError:
        return RequestError(field, problem)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Options as users write them: None is the default."""
        cls.refuse_unknown(given, cls.model_fields)
        return cls(**{name: value for name, value in given.items() if value is not None})

    def model_post_init(self, _: Any) -> None:
        _check_phrases("stop", self.stop, MAX_STOPS)
        _check_phrases("bad_words", self.bad_words, MAX_BAD_WORDS)
        biases = self.logit_bias or {}
        if len(biases) > MAX_BIASES:
            raise RequestError("logit_bias", f"has {len(biases)} tokens; the limit is {MAX_BIASES}")
        if not all(abs(bias) <= MAX_BIAS for bias in biases.values()):
            raise RequestError("logit_bias", f"values must be between -{MAX_BIAS} and {MAX_BIAS}")
        if self.min_tokens > self.max_tokens:
            raise RequestError(
                "min_tokens", f"is {self.min_tokens}, but only {self.max_tokens} may be generated"
            )
        if self.best_of is not None and self.best_of < self.n:
            raise RequestError("best_of", f"must be at least n ({self.n}), not {self.best_of}")
        if self.num_beams > 1:
            self._check_beams()

    def _check_beams(self) -> None:
        if self.n > self.num_beams:
            raise RequestError("n", f"must be at most num_beams ({self.num_beams}), not {self.n}")
        if self.best_of not in (None, self.n):
            raise RequestError("best_of", "cannot be combined with num_beams")
        if self.max_tokens == 0:
            raise RequestError("max_tokens", "must leave beam search at least 1 new token")

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1 or self.top_p == 0

    @property
    def branches(self) -> int:
        """How many sequences run side by side."""
        return self.num_beams if self.num_beams > 1 else self.best_of or self.n

    @property
    def ranked(self) -> bool:
        """Whether the choices are known only once every branch has ended."""
        return self.num_beams > 1 or self.branches > self.n


def check_unicode(field: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(field, f"has a lone surrogate at character {error.start}") from None


def _check_phrases(field: str, phrases: tuple[str, ...], limit: int) -> None:
    if len(phrases) > limit:
        raise RequestError(field, f"has {len(phrases)} strings; the limit is {limit}")
    for phrase in phrases:
        if not 0 < len(phrase) <= MAX_PHRASE_LENGTH:
            raise RequestError(field, f"strings must have 1 to {MAX_PHRASE_LENGTH} characters")
        check_unicode(field, phrase)
