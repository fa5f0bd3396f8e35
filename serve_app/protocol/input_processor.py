"""Turns a prompt and its options into a checked request, before any model work."""

import secrets
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from numbers import Integral
from typing import Any

from serve_app.errors import RequestError, StrictnessError, TooLongError
from serve_app.model.config import MAX_POSITIONS
from serve_app.protocol.adapters import AdapterTable
from serve_app.protocol.chain import Chain
from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.constraints.forms import constraint_of
from serve_app.protocol.constraints.grammars import Grammars
from serve_app.protocol.constraints.labels import spaced, wants_space, without_final_space
from serve_app.protocol.heads import PoolingMode
from serve_app.protocol.interventions import InterventionChecker, placed
from serve_app.protocol.messages import Grammar, Request
from serve_app.protocol.model_info import AdapterInfo, ModelInfo
from serve_app.protocol.options import DEFAULT_MAX_TOKENS, Options, check_unicode
from serve_app.protocol.residual import Change, Reading
from serve_app.protocol.rules import BadWords, Biases, token_mask
from serve_app.protocol.tokenizer import Tokenizer

Prompt = str | Sequence[int]

_CHARACTERS_PER_TOKEN = 6
"""A first guess at how much text to tokenise. The amount is doubled until it is enough."""
_TOKENS_AT_A_CUT = 256
"""A safety margin: cutting a text changes fewer than this many tokens next to the cut."""


class InputProcessor:
    """Tokenises prompts, and checks them and their options against one model.

    Any thread may call it. Bad input raises RequestError, and a broken adapter GenerationError.
    """

    def __init__(self, info: ModelInfo, *, defer_grammars: bool = False) -> None:
        """Load the tokenizer.

        With `defer_grammars`, making a request never blocks to compile a constraint. A request
        whose constraint is new gets a `pending_constraint`, which the caller must compile.
        """
        self.info = info
        self.adapters = AdapterTable(info.adapters)
        self.grammars = Grammars()
        self._grammar_of = self.grammars.cached if defer_grammars else self.grammars.compile
        self.tokenizer = Tokenizer(info.tokenizer_json, info.config.vocab_size)
        # Cached, because every row of a batch job has the same bad_words.
        self._bad_words = lru_cache(8)(partial(BadWords, tokenizer=self.tokenizer))

    def request(self, prompt: Prompt, options: Options, **how: Any) -> Request:
        """Make the request for one prompt. `how` takes the keyword arguments of `maker`."""
        return self.maker(options, **how)(prompt)

    def maker(
        self,
        options: Options,
        *,
        stream: bool = False,
        score_from: int | None = None,
        return_logits: bool = False,
        pooling: PoolingMode | None = None,
        reading: Reading | None = None,
        chain: Chain | None = None,
        cut: bool = False,
        default_tokens: int | None = DEFAULT_MAX_TOKENS,
    ) -> Callable[[Prompt], Request]:
        """Check `options` once, and return a function that makes a request from each prompt.

        With `cut`, a `max_tokens` that does not fit in the context with a prompt is lowered instead
        of refused. If `options` has no `max_tokens`, `default_tokens` is used, and is always
        lowered to fit. If `default_tokens` is None, or there is a constraint, the default is the
        rest of the context. The other arguments become the `Request` fields of the same names.
        """
        if not (pooling or (reading and not reading.lens and not reading.new_tokens)):
            self.require_lm_head()
        if reading and reading.new_tokens:
            _check_new_token_states(options, stream)
        changes: tuple[Change, ...] = ()
        if options.interventions is not None:
            changes = InterventionChecker(self.info).changes(options.interventions)
            options = options.but(interventions=None)  # A request carries its vectors only once.
        constraint = constraint_of(options)
        open_ended = not options.limits_length
        options = self.resolve(options)
        cut = cut or open_ended
        if open_ended and (constraint or default_tokens is None):
            default_tokens = self.info.config.context
        if open_ended:
            options = options.but(max_tokens=max(default_tokens or 0, options.min_tokens))
        if (adapter := self.adapter(options.adapter)) and not options.ignore_eos:
            options = options.but(stop_token_ids=options.stop_token_ids + adapter.end_tokens)
        grammar = self._grammar_of(constraint) if constraint else None
        if constraint:
            # Only the grammar may end the text. Any other stop could leave invalid output.
            options = options.but(stop=(), stop_token_ids=(), min_tokens=0, ignore_eos=False)
        allowed = options.allowed_token_ids
        size = self.info.config.vocab_size
        if stream and options.ranked:
            cause = "num_beams" if options.num_beams > 1 else "best_of above n"
            raise RequestError("stream", f"cannot be combined with {cause}")
        keep = options.truncate_prompt_tokens
        room = self._room(options)
        finish = partial(
            Request,
            soft_tokens=self.info.soft_length(options),
            adapter=adapter,
            biases=Biases(options.logit_bias) if options.logit_bias else None,
            bad_words=self._bad_words(options.bad_words) if options.bad_words else None,
            allowed=token_mask(allowed, size) if allowed else None,
            pending_constraint=None if grammar else constraint,
            chain=chain,
            stream=stream,
            score_from=score_from,
            return_logits=return_logits,
            pooling=pooling,
            reading=reading,
            may_shorten=cut,
            open_ended=open_ended,
        )
        labels = grammar if isinstance(grammar, tuple) else ()
        # Labels get a leading space only if none has one. A mixed list is taken as written.
        have_space = {label[0].isspace() for label in labels if label}
        spaced_labels = tuple(map(spaced, labels)) if have_space == {False} else None

        def make(prompt: Prompt) -> Request:
            if len(have_space) == 1:
                prompt = without_final_space(prompt)
            tokens = self.last_tokens(prompt, keep) if keep else self.tokens(prompt, limit=room)
            drops_space = bool(spaced_labels) and wants_space(tokens, self.tokenizer)
            # An empty prompt becomes the end token, which is how a document starts.
            tokens = tokens or [self.info.config.eos_token_id]
            own = options.but(seed=secrets.randbits(63)) if options.seed is None else options
            if cut and 0 < (left := room - len(tokens)) < own.max_tokens:
                own = own.but(max_tokens=max(left, own.min_tokens))
            self._check_length(len(tokens), own, room, cut)
            return finish(
                id=secrets.token_hex(16),
                prompt=tuple(tokens),
                options=own,
                grammar=spaced_labels if drops_space else grammar,
                drops_space=drops_space,
                changes=changes and placed(changes, len(tokens), own.max_tokens),
            )

        return make

    def require_lm_head(self) -> None:
        if not self.info.config.has_lm_head:
            problem = "has no LM head, so it cannot generate or score text"
            raise RequestError("model", f"{problem}. It can {self.info.abilities()}")

    def adapter(self, name: str | None) -> AdapterInfo | None:
        return None if name is None else self.adapters.get(name)

    def defaults(self, adapter: str | None) -> dict[str, float]:
        """Return the sampling defaults for requests that use `adapter`.

        They come from the adapter's generation_config.json if it has one, and otherwise the
        model's.
        """
        found = self.adapter(adapter)
        return self.info.defaults if found is None or found.defaults is None else found.defaults

    def chat_format(self, options: Options) -> ChatFormat:
        """Return the adapter's chat format if it has one, and otherwise the model's."""
        adapter = self.adapter(options.adapter)
        return (adapter and adapter.chat) or self.info.chat

    def grammar(self, options: Options) -> Grammar | None:
        """Compile the constraint in `options`, if there is one. This can block for seconds."""
        constraint = constraint_of(options)
        return self.grammars.compile(constraint) if constraint else None

    def tokens(self, prompt: Prompt, field: str = "prompt", limit: int | None = None) -> list[int]:
        """Return the prompt's token ids, checked against the vocabulary. Errors name `field`.

        A text far longer than `limit` tokens is refused without tokenising all of it. The caller
        must still check the exact length.
        """
        if isinstance(prompt, str):
            check_unicode(field, prompt)
            read = _CHARACTERS_PER_TOKEN * (limit or len(prompt))
            while limit and 2 * read < len(prompt):
                if len(self.tokenizer.encode(prompt[:read])) > limit + _TOKENS_AT_A_CUT:
                    problem = f"has {len(prompt)} characters, far past the limit of {limit} tokens"
                    raise TooLongError(field, problem)
                read *= 2
            prompt = self.tokenizer.encode(prompt)
        self._check_ids(field, prompt)
        return list(map(int, prompt))

    def first_tokens(self, prompt: Prompt, count: int, field: str = "prompt") -> list[int]:
        """Return the prompt's first `count` token ids, tokenising only a long text's start."""
        read = _CHARACTERS_PER_TOKEN * (count + _TOKENS_AT_A_CUT)
        while isinstance(prompt, str) and 2 * read < len(prompt):
            if len(start := self.tokens(prompt[:read], field)) > count + _TOKENS_AT_A_CUT:
                return start[:count]
            read *= 2
        return self.tokens(prompt, field)[:count]

    def last_tokens(self, prompt: Prompt, count: int, field: str = "prompt") -> list[int]:
        """Return the prompt's last `count` token ids, tokenising only a long text's end."""
        if isinstance(prompt, str):
            check_unicode(field, prompt)
            read = _CHARACTERS_PER_TOKEN * (count + _TOKENS_AT_A_CUT)
            while 2 * read < len(prompt):
                end = self.tokens(prompt[-read:], field)
                # In one very long word every token depends on the cut, so compare two cuts.
                other_cut = self.tokens(prompt[-read - 1 :], field)
                if len(end) > count + _TOKENS_AT_A_CUT and end[-count:] == other_cut[-count:]:
                    return end[-count:]
                read *= 2
        return self.tokens(prompt, field)[-count:]

    def room(self, options: Options) -> int:
        """Return the limit on prompt plus output tokens for a request with these options.

        A soft prompt lowers the limit, and a sliding attention window raises it.
        """
        return self._room(self.resolve(options))

    def _room(self, options: Options) -> int:
        positions = MAX_POSITIONS if options.attention_window else self.info.config.context
        return positions - self.info.soft_length(options)

    def resolve(self, options: Options) -> Options:
        """Check `options` against this model, and return them with the defaults filled in.

        The defaults come from the server's settings and the checkpoint.
        """
        settings = self.info.settings
        context = self.info.config.context
        window = options.attention_window or settings.attention_window
        prefix_lm = options.prefix_lm
        if prefix_lm is None:  # An attention window needs causal attention.
            prefix_lm = bool(settings.prefix_lm) and not window
        if window and window > context:
            raise RequestError("attention_window", f"must be at most {context}, not {window}")
        if window and prefix_lm:
            raise RequestError("prefix_lm", "cannot be combined with attention_window")
        for field in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            if ids := getattr(options, field):
                self._check_ids(field, list(ids))
        if options.skip_special_tokens and options.stop:
            # Special tokens are left out of the text, so such a stop string must match by id.
            unseen = (n for n, name in self.tokenizer.special.items() if name in options.stop)
            options = options.but(stop_token_ids=(*options.stop_token_ids, *unseen))
        given = options.model_fields_set
        defaults = self.defaults(options.adapter)
        return options.but(
            **{name: value for name, value in defaults.items() if name not in given},
            soft_prompt=self._soft_prompt_name(options.soft_prompt),
            attention_window=window,
            prefix_lm=prefix_lm,
        )

    def _soft_prompt_name(self, choice: str | int | None) -> str | None:
        names = list(self.info.soft_prompts)
        if isinstance(choice, int):
            if 0 <= choice < len(names):
                return names[choice]
        elif choice is None or choice in names:
            return choice
        loaded = ", ".join(f"{task} ({name})" for task, name in enumerate(names[:20])) or "none"
        raise RequestError("soft_prompt", f"{choice!r:.60} is unknown; loaded: {loaded}")

    def _check_ids(self, field: str, tokens: Sequence[int]) -> None:
        size = self.info.config.vocab_size
        if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < size:
            return
        for token in tokens:
            whole = type(token) is int or (isinstance(token, Integral) and type(token) is not bool)
            if not whole or not 0 <= token < size:
                raise RequestError(field, f"token ids run from 0 to {size - 1}, not {token!r:.40}")

    def _check_length(self, prompt: int, options: Options, room: int, cut: bool) -> None:
        new = options.max_tokens
        if prompt + new <= room:
            return
        limit = f"the limit is {room}"
        if options.soft_prompt is not None:
            limit += " after the soft prompt"
        if prompt >= room and cut:
            raise TooLongError(
                "prompt", f"{prompt} prompt tokens leave no room for output: {limit}"
            )
        problem = f"{prompt} prompt tokens + {new} new tokens = {prompt + new}, but {limit}"
        if prompt >= room:
            raise TooLongError("prompt", problem)
        if prompt + options.min_tokens > room:
            raise TooLongError("min_tokens", problem)
        raise StrictnessError("max_tokens", problem)


def _check_new_token_states(options: Options, stream: bool) -> None:
    """Raise RequestError unless a generation can return its new tokens' hidden states."""
    if stream:
        raise RequestError("hidden_states", "cannot be streamed; ask for the whole reply")
    if options.num_beams > 1:
        raise RequestError("hidden_states", "cannot be combined with num_beams")
    if options.max_tokens == 0:
        raise RequestError("hidden_states", "are those of new tokens, but max_tokens is 0")
