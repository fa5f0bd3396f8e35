"""lm-evaluation-harness's `LM` class, over an `LLM` or a `Client`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from serve_app.client import Client
from serve_app.errors import RequestError, SettingsError
from serve_app.evaluation.harness.generation import generation_options
from serve_app.evaluation.harness.tokens import LocalTokens, ServerTokens
from serve_app.interface.blocking import BlockingMethods
from serve_app.interface.options import ReadingOptions
from serve_app.protocol.options import Options

if TYPE_CHECKING:
    from serve_app.llm import LLM

Item = TypeVar("Item")
_Pair = tuple[tuple[int, ...], tuple[int, ...]]
"""The token ids of a context and of its continuation."""

_INPUTS_AT_ONCE = 2048
_RECENT_TEXTS = 64
"""How many texts' tokens are kept. The harness tokenises a context again for each continuation."""


class HarnessLM(TemplateLM):  # type: ignore[misc]
    """A model for `lm_eval.simple_evaluate`, whose results are those of `--model hf`.

    `max_length` is the most tokens that the model reads at once, by default its context. `options`,
    such as `adapter`, go with every call. The caller closes `model`.
    """

    def __init__(
        self,
        model: "LLM | Client",
        *,
        max_length: int | None = None,
        **options: Unpack[ReadingOptions],
    ) -> None:
        super().__init__()
        if not isinstance(model, BlockingMethods):
            raise SettingsError(f"model: must be an LLM or a Client, not {type(model).__name__}")
        Options.refuse_unknown(options, list(ReadingOptions.__annotations__))
        self._model = model
        self._options = options
        self._tokens = (
            ServerTokens(model)
            if isinstance(model, Client)
            else LocalTokens(model, Options.of(options))
        )
        self._encode = lru_cache(_RECENT_TEXTS)(self._tokens.encode)
        self.max_length = self._tokens.context if max_length is None else max_length
        if not 1 <= self.max_length <= self._tokens.context:
            problem = f"must be from 1 to {self._tokens.context}, not {max_length}"
            raise SettingsError(f"max_length: {problem}")

    @property
    def eot_token_id(self) -> int:
        return self._tokens.end_token

    @property
    def tokenizer_name(self) -> str:
        """The name under which the harness caches prompts that a chat template has rendered."""
        return self._tokens.template_digest()

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """Return the text's token ids. GPT-J's tokenizer has no special tokens to add."""
        return list(self._encode(string))

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._tokens.render_chat(chat_history, add_generation_prompt)

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[tuple[str, str] | None, list[int], list[int]]],
        disable_tqdm: bool = False,
    ) -> list[tuple[float, bool]]:
        """Score each request's continuation. A request has its two texts, and the tokens of each.

        Each distinct pair is scored once. The pairs are sorted, so that those with a common prefix
        run together and share it.
        """
        places: dict[_Pair, list[int]] = defaultdict(list)
        for place, request in enumerate(requests):
            places[self._fitted(*request)].append(place)
        results: list[Any] = [None] * len(requests)
        for pairs in _in_parts(sorted(places), "Scoring", disable_tqdm):
            contexts, continuations = zip(*pairs, strict=True)
            scores = self._model.score(
                continuations, contexts, progress=not disable_tqdm, **self._options
            )
            for pair, score in zip(pairs, scores, strict=True):
                for place in places[pair]:
                    results[place] = (score.logprob, score.is_greedy)
                    if texts := requests[place][0]:
                        self.cache_hook.add_partial("loglikelihood", texts, results[place])
        return results

    def _fitted(
        self, texts: tuple[str, str] | None, context: list[int], continuation: list[int]
    ) -> _Pair:
        """Drop the context's first tokens until the pair fits. Its last token needs no position."""
        if not 1 <= len(continuation) <= self.max_length:
            assert texts, "a rolling window always fits"
            raise RequestError(
                "continuation",
                f"{texts[1]!r:.60} after {texts[0][-40:]!r} has {len(continuation)} tokens of its "
                f"own, and must have 1 to {self.max_length}",
            )
        room = self.max_length + 1 - len(continuation)
        return tuple(context[-room:] or [self.eot_token_id]), tuple(continuation)

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """Score whole documents in the harness's windows, which overlap less than `score`'s."""
        owners = []
        windows: list[Any] = []
        for place, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.eot_token_id, self.max_length, 1):
                owners.append(place)
                windows.append((None, *make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        scores = self._loglikelihood_tokens(windows, disable_tqdm)
        for place, (logprob, _) in zip(owners, scores, strict=True):
            totals[place] += logprob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Continue each prompt. All the requests' arguments are translated before any runs."""
        groups: dict[str, list[int]] = defaultdict(list)
        for place, request in enumerate(requests):
            groups[json.dumps(generation_options(request.args[1], self.max_length))].append(place)
        texts = [""] * len(requests)
        for written, places in groups.items():
            options = json.loads(written) | self._options
            places.sort(key=lambda place: requests[place].args[0])
            for part in _in_parts(places, "Generating", disable_tqdm):
                prompts = [requests[place].args[0] for place in part]
                completions = self._model.generate(prompts, progress=not disable_tqdm, **options)
                for place, completion in zip(part, completions, strict=True):
                    texts[place] = completion.text
                    self.cache_hook.add_partial(
                        "generate_until", requests[place].args, texts[place]
                    )
        return texts


def _in_parts(items: Sequence[Item], title: str, is_quiet: bool) -> Iterator[Sequence[Item]]:
    """Yield the items in parts that bound a call's memory, with a progress bar for several."""
    is_hidden = is_quiet or len(items) <= _INPUTS_AT_ONCE
    # With `disable=None`, tqdm draws only if standard error is a terminal.
    with tqdm(total=len(items), desc=title, leave=False, disable=is_hidden or None) as bar:
        for start in range(0, len(items), _INPUTS_AT_ONCE):
            yield (part := items[start : start + _INPUTS_AT_ONCE])
            bar.update(len(part))
