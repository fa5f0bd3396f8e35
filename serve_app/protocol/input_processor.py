"""Turns a prompt and its options into a checked request, before any model work."""

import secrets
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from numbers import Integral
from typing import Any

from serve_app.errors import RequestError, StrictnessError
from serve_app.model.config import MAX_POSITIONS
from serve_app.protocol.adapters import AdapterTable
from serve_app.protocol.chain import Chain
from serve_app.protocol.chat.formats import ChatFormat
from serve_app.protocol.constraints.forms import constraint_of
from serve_app.protocol.constraints.grammars import Grammars
from serve_app.protocol.constraints.labels import spaced, wants_space, without_final_space
from serve_app.protocol.heads import PoolingMode
from serve_app.protocol.messages import Grammar, Request
from serve_app.protocol.model_info import AdapterInfo, ModelInfo
from serve_app.protocol.options import DEFAULT_MAX_TOKENS, Options, check_unicode
from serve_app.protocol.rules import BadWords, Biases, token_mask
from serve_app.protocol.tokenizer import Tokenizer

Prompt = str | Sequence[int]

_CHARACTERS_A_TOKEN = 6
_TOKENS_AT_A_CUT = 256
"""Cutting a text short may change the tokens beside the cut, but not this many of them."""


class InputProcessor:
    """Tokenises prompts, and checks them and their options against one model.

    It is safe to call from any thread. Every refusal is a RequestError, but for a broken adapter.
    """

    def __init__(self, info: ModelInfo, *, defer_grammars: bool = False) -> None:
        """With `defer_grammars`, no call blocks to compile a constraint.

        Such a request has a `pending_constraint` instead, which the caller must then compile.
        """
        self.info = info
        self.adapters = AdapterTable(info.adapters)
        self.grammars = Grammars()
        self._grammar_of = self.grammars.cached if defer_grammars else self.grammars.compile
        self.tokenizer = Tokenizer(info.tokenizer_json, info.config.vocab_size)
        # The rows of a batch job each bring the same words.
        self._bad_words = lru_cache(8)(partial(BadWords, tokenizer=self.tokenizer))

    def request(self, prompt: Prompt, options: Options, **how: Any) -> Request:
        return self.maker(options, **how)(prompt)

    def maker(
        self,
        options: Options,
        *,
        stream: bool = False,
        score_from: int | None = None,
        return_logits: bool = False,
        pooling: PoolingMode | None = None,
        chain: Chain | None = None,
        cut: bool = False,
        default_tokens: int | None = DEFAULT_MAX_TOKENS,
    ) -> Callable[[Prompt], Request]:
        """For the prompts of one call: whatever grows with the options is done here, once.

        With `cut`, a `max_tokens` that does not fit beside a prompt is lowered until it does.
        So is `default_tokens`, which stands in if none was given. If that is None, or there is a
        constraint, the text may fill the context.
        """
        if not pooling:
            self.require_lm_head()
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
            # Only the grammar may end the text, or what finishes with "stop" could be invalid.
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
            may_shorten=cut,
            open_ended=open_ended,
        )
        labels = grammar if isinstance(grammar, tuple) else ()
        # If only some labels begin with a space, the others are meant to have none.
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
            )

        return make

    def require_lm_head(self) -> None:
        if not self.info.config.has_lm_head:
            problem = "has no LM head, so it cannot generate or score text"
            raise RequestError("model", f"{problem}. It can {self.info.abilities()}")

    def adapter(self, name: str | None) -> AdapterInfo | None:
        return None if name is None else self.adapters.get(name)

    def defaults(self, adapter: str | None) -> dict[str, float]:
        """The sampling options of the adapter's generation_config.json, or else the model's."""
        found = self.adapter(adapter)
        return self.info.defaults if found is None or found.defaults is None else found.defaults

    def chat_format(self, options: Options) -> ChatFormat:
        adapter = self.adapter(options.adapter)
        return (adapter and adapter.chat) or self.info.chat

    def grammar(self, options: Options) -> Grammar | None:
        constraint = constraint_of(options)
        return self.grammars.compile(constraint) if constraint else None

    def tokens(self, prompt: Prompt, field: str = "prompt", limit: int | None = None) -> list[int]:
        """Checked ids. A text far past `limit` tokens is refused once its start shows that."""
        if isinstance(prompt, str):
            check_unicode(field, prompt)
            read = _CHARACTERS_A_TOKEN * (limit or len(prompt))
            while limit and 2 * read < len(prompt):
                if len(self.tokenizer.encode(prompt[:read])) > limit + _TOKENS_AT_A_CUT:
                    problem = f"has {len(prompt)} characters, far past the limit of {limit} tokens"
                    raise RequestError(field, problem)
                read *= 2
            prompt = self.tokenizer.encode(prompt)
        self._check_ids(field, prompt)
        return list(map(int, prompt))

    def first_tokens(self, prompt: Prompt, count: int, field: str = "prompt") -> list[int]:
        """The first `count` checked ids. Of a long text, only the start is tokenised."""
        read = _CHARACTERS_A_TOKEN * (count + _TOKENS_AT_A_CUT)
        while isinstance(prompt, str) and 2 * read < len(prompt):
            if len(start := self.tokens(prompt[:read], field)) > count + _TOKENS_AT_A_CUT:
                return start[:count]
            read *= 2
        return self.tokens(prompt, field)[:count]

    def last_tokens(self, prompt: Prompt, count: int, field: str = "prompt") -> list[int]:
        """The last `count` checked ids. Of a long text, only the end is tokenised."""
        if isinstance(prompt, str):
            check_unicode(field, prompt)
            read = _CHARACTERS_A_TOKEN * (count + _TOKENS_AT_A_CUT)
            while 2 * read < len(prompt):
                end = self.tokens(prompt[-read:], field)
                # Within one endless word, every token depends on where the text was cut.
                other_cut = self.tokens(prompt[-read - 1 :], field)
                if len(end) > count + _TOKENS_AT_A_CUT and end[-count:] == other_cut[-count:]:
                    return end[-count:]
                read *= 2
        return self.tokens(prompt, field)[-count:]

    def room(self, options: Options) -> int:
        """How many prompt and new tokens, together, a request with these options may have."""
        return self._room(self.resolve(options))

    def _room(self, options: Options) -> int:
        positions = MAX_POSITIONS if options.attention_window else self.info.config.context
        return positions - self.info.soft_length(options)

    def resolve(self, options: Options) -> Options:
        """Check the options against this model and fill in what the settings decide."""
        settings = self.info.settings
        context = self.info.config.context
        window = options.attention_window or settings.attention_window
        prefix_lm = options.prefix_lm
        if prefix_lm is None:  # A window reads left to right.
            prefix_lm = bool(settings.prefix_lm) and not window
        if window and window > context:
            raise RequestError("attention_window", f"must be at most {context}, not {window}")
        if window and prefix_lm:
            raise RequestError("prefix_lm", "cannot be combined with attention_window")
        for field in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            if ids := getattr(options, field):
                self._check_ids(field, list(ids))
        if options.skip_special_tokens and options.stop:
            # A stop string that is a special token would never show in the text.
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
            limit += " beside the soft prompt"
        if prompt >= room and cut:
            raise RequestError("prompt", f"{prompt} prompt tokens leave no room for more: {limit}")
        problem = f"{prompt} prompt tokens + {new} new tokens = {prompt + new}, but {limit}"
        if prompt >= room:
            raise RequestError("prompt", problem)
        if prompt + options.min_tokens > room:
            raise RequestError("min_tokens", problem)
        raise StrictnessError("max_tokens", problem)
