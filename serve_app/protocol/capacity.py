"""An engine's size limits, with which an ingress checks a request without asking the engine."""

from bisect import bisect_right
from dataclasses import dataclass, replace

from serve_app.errors import RequestError, TooLongError
from serve_app.model.config import BLOCK_SIZE, blocks_for
from serve_app.protocol.messages import Request


@dataclass(frozen=True, order=True)
class Capacity:
    """The limits of an engine's batch and KV cache."""

    blocks: int
    sequences: int
    step_tokens: int
    sink_blocks: int
    """The number of blocks at a sequence's start that stay when its attention window moves on."""

    def blocks_needed(self, prompt: int, length: int, branches: int, window: int) -> int:
        """Return the most KV blocks that a request holds at once.

        The request has `branches` sequences (choices or beams), which share `prompt` tokens and
        each grow to `length` tokens. `window` is its attention window, or 0 if it has none.
        """
        shared = (prompt - 1) // BLOCK_SIZE
        whole = shared + branches * (blocks_for(length) - shared)
        in_window = self.sink_blocks + blocks_for(window + self.step_tokens) + 1
        return min(whole, branches * in_window) if window else whole

    def fitted(self, request: Request) -> Request:
        """Return the request with `max_tokens` lowered to what the KV cache can hold.

        A request that already fits, or that does not have `may_shorten`, is returned unchanged.
        """
        options = request.options
        if not request.may_shorten or self._needed(request, options.max_tokens) <= self.blocks:
            return request
        lengths = range(1, options.max_tokens + 1)
        most = bisect_right(lengths, self.blocks, key=lambda new: self._needed(request, new))
        unfinished = (one for one in request.progress.values() if not one.finished)
        least = max(1, options.min_tokens, *(len(one.token_ids) + 1 for one in unfinished))
        return replace(request, options=options.but(max_tokens=max(most, least)))

    def refusal(self, request: Request) -> RequestError | None:
        """Return the error for a request that is too large for even an empty engine, or else None.

        A request whose `max_tokens` may be lowered is judged after `fitted` has lowered it.
        """
        options = self.fitted(request).options
        prompt = request.soft_tokens + len(request.prompt)
        if (branches := options.branches) > self.sequences:
            widest = "num_beams" if options.num_beams > 1 else "best_of" if options.ranked else "n"
            return RequestError(widest, f"is {branches}, but max_batch_size is {self.sequences}")
        if (needed := self._needed(request, options.max_tokens)) <= self.blocks:
            return None
        if self._needed(request, 1) > self.blocks:
            field = "prompt"
        elif request.may_shorten and options.min_tokens:
            field = "min_tokens"
        else:
            field = "max_tokens"
        return TooLongError(
            field,
            f"{prompt} prompt tokens and {branches} x {options.max_tokens} new tokens need a KV "
            f"cache of {needed * BLOCK_SIZE} tokens, but it holds {self.blocks * BLOCK_SIZE}",
        )

    def _needed(self, request: Request, new_tokens: int) -> int:
        options = request.options
        prompt = request.soft_tokens + len(request.prompt)
        length = prompt + max(new_tokens - 1, 0)  # The last new token needs no KV entry.
        return self.blocks_needed(prompt, length, options.branches, options.attention_window or 0)
