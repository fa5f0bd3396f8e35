"""The options of one request, with their defaults and limits."""

from typing import Annotated, Any, Literal

from pydantic import AllowInfNan, BeforeValidator, ValidationInfo, field_validator

from serve_app.errors import RequestError
from serve_app.settings.declared import Declared, Texts, as_tuple, described
from serve_app.settings.engine import MIN_WINDOW

DEFAULT_MAX_TOKENS = 16
MAX_CHOICES = 16
MAX_PROMPTS = 256
MAX_POOLED_INPUTS = 2048
"""The most inputs to embed or classify in one call, as at OpenAI. LangChain sends 1,000."""
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_BAD_WORDS = 256
MAX_PHRASE_LENGTH = 256
MAX_BIASES = 1024
MAX_BIAS = 100
GREEDY_BELOW = 1e-5
FILTER_OPTIONS = ("top_k", "top_p", "min_p", "typical_p")
"""The options that exclude tokens after the temperature, in order. Each is off at its default."""
SAMPLING_OPTIONS = ("temperature", *FILTER_OPTIONS, "repetition_penalty", "no_repeat_ngram_size")
"""The options whose defaults a checkpoint may set."""
CONSTRAINT_OPTIONS = ("response_format", "structured_outputs")
READING_OPTIONS = ("adapter", "soft_prompt", "attention_window", "prefix_lm", "interventions")
"""The options that change how a prompt is computed, and so matter even if nothing is generated."""


def _token_id(key: Any, about: ValidationInfo) -> Any:
    """Convert a token id that was given as text, as JSON's keys and command-line flags are."""
    if isinstance(key, str) and not (key.isascii() and key.isdigit() and len(key) < 10):
        raise RequestError(str(about.field_name), f"takes token ids, not {key!a:.40}")
    return int(key) if isinstance(key, str) else key


TokenId = Annotated[int, BeforeValidator(_token_id)]
TokenIds = Annotated[
    tuple[TokenId, ...],
    BeforeValidator(as_tuple, json_schema_input_type=list[int]),
]


class Options(Declared):
    max_tokens: int = described(
        DEFAULT_MAX_TOKENS, "Most new tokens. If not given, a constraint runs to its end.", ge=0
    )
    min_tokens: int = described(0, "No end token or stop before this many tokens.", ge=0)
    temperature: float = described(1.0, "0 is greedy.", ge=0, le=1000)
    top_k: int = described(0, "Sample among this many tokens; 0 or -1 for all.", ge=-1)
    top_p: float = described(1.0, "Sample within this probability mass.", ge=0, le=1)
    min_p: float = described(
        0.0, "Drop tokens less likely than this share of the best.", ge=0, le=1
    )
    typical_p: float = described(1.0, "Locally typical sampling mass.", gt=0, le=1)
    repetition_penalty: float = described(
        1.0, "Above 1, discourages tokens of the prompt and output.", ge=0.01, le=100
    )
    presence_penalty: float = described(
        0.0, "Subtracted once from tokens already generated.", ge=-2, le=2
    )
    frequency_penalty: float = described(
        0.0, "Subtracted each time a token was generated.", ge=-2, le=2
    )
    no_repeat_ngram_size: int = described(
        0, "Never repeat a run of this many tokens of the prompt or output.", ge=0, le=2048
    )
    logit_bias: dict[TokenId, Annotated[float, AllowInfNan()]] | None = described(
        None, "Added to these tokens' logits."
    )
    bad_words: Texts = described((), "Words or phrases never to generate.")
    allowed_token_ids: TokenIds = described((), "Generate only these tokens.")
    response_format: dict[str, Any] | None = described(
        None, "OpenAI's way to ask for JSON: json_object or json_schema."
    )
    structured_outputs: dict[str, Any] | None = described(
        None, "What the text must be: json, regex, choice or grammar."
    )
    seed: int | None = described(
        None, "Makes sampling repeatable; -1 is random.", ge=-(2**63), le=2**64 - 1
    )
    stop: Texts = described((), "End before the first of these strings.")
    stop_token_ids: TokenIds = described((), "End at any of these tokens.")
    include_stop_str_in_output: bool = described(
        False, "Keep the stop string or token in the text."
    )
    skip_special_tokens: bool = described(False, "Leave special tokens out of the text.")
    ignore_eos: bool = described(False, "Carry on past the end token.")
    n: int = described(1, "Choices to return.", ge=1, le=MAX_CHOICES)
    best_of: int | None = described(
        None, "Sample this many and return the likeliest n.", ge=1, le=MAX_CHOICES
    )
    num_beams: int = described(1, "Above 1, beam search.", ge=1, le=MAX_CHOICES)
    length_penalty: float = described(
        1.0, "A beam's score is divided by its length to this power.", ge=-5, le=5
    )
    early_stopping: bool | Literal["never"] = described(
        False, "When beam search ends, as in transformers."
    )
    logprobs: int | None = described(
        None, "Score each token, with this many alternatives.", ge=0, le=MAX_LOGPROBS
    )
    truncate_prompt_tokens: int | None = described(
        None, "Keep only this many tokens from the prompt's end.", ge=1
    )
    adapter: str | None = described(None, "The name of a served LoRA adapter.")
    soft_prompt: str | int | None = described(None, "A loaded soft prompt's name or task number.")
    attention_window: int | None = described(
        None, "Attend to only this many recent tokens.", ge=MIN_WINDOW
    )
    prefix_lm: bool | None = described(None, "Read the prompt bidirectionally.")
    interventions: list[Any] | None = described(
        None,
        "Changes to the residual stream: each has a layer, one of add, set and remove, "
        "and optionally scale and positions.",
    )
    priority: int = described(
        0, "Among one API key's calls, lower goes first.", ge=-(2**63), le=2**63 - 1
    )
    stream_interval: int = described(1, "Tokens to gather before each streamed piece.", ge=1)

    noun = "an option"
    of_a_request = True

    @field_validator("seed")
    @classmethod
    def _random_at_minus_one(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed

    def model_post_init(self, _: Any) -> None:
        _check_phrases("stop", self.stop, MAX_STOPS)
        _check_phrases("bad_words", self.bad_words, MAX_BAD_WORDS)
        if (count := len(self.stop_token_ids)) > MAX_STOPS:
            raise RequestError("stop_token_ids", f"has {count} tokens; the limit is {MAX_STOPS}")
        biases = self.logit_bias or {}
        if len(biases) > MAX_BIASES:
            raise RequestError("logit_bias", f"has {len(biases)} tokens; the limit is {MAX_BIASES}")
        if not all(abs(bias) <= MAX_BIAS for bias in biases.values()):
            raise RequestError("logit_bias", f"values must be between -{MAX_BIAS} and {MAX_BIAS}")
        if self.limits_length and self.min_tokens > self.max_tokens:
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
    def limits_length(self) -> bool:
        """Whether the caller gave `max_tokens`."""
        return "max_tokens" in self.model_fields_set

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1 or self.top_p == 0

    @property
    def branches(self) -> int:
        """The number of sequences that the request runs: its beams, or `best_of`, or `n`."""
        return self.num_beams if self.num_beams > 1 else self.best_of or self.n

    @property
    def ranked(self) -> bool:
        """Whether the returned choices are the best of several finished sequences.

        That is so for beam search and for `best_of` above `n`. Such a request cannot be streamed.
        """
        return self.num_beams > 1 or self.branches > self.n

    def for_reading(self) -> "Options":
        """Return a copy with only the options that affect how the prompt is computed.

        Those are READING_OPTIONS. The copy is for scoring or embedding, which generate nothing.
        """
        return Options.of({name: getattr(self, name) for name in READING_OPTIONS})


def check_unicode(field: str, text: str) -> None:
    """Raise RequestError if `text` has a lone surrogate, which JSON allows and UTF-8 does not."""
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


def default_of(option: str) -> Any:
    return Options.model_fields[option].default


def whole_if_integral(value: Any) -> Any:
    """Return 40 for 40.0, since JSON has one kind of number, and any other value unchanged."""
    return int(value) if type(value) is float and value.is_integer() else value
