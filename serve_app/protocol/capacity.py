"""The largest request that an engine can run, which an ingress can check without asking it."""

from dataclasses import dataclass

from serve_app.errors import RequestError
from serve_app.model.config import BLOCK_SIZE, blocks_for
from serve_app.protocol.messages import Request


@dataclass(frozen=True, order=True)
class Capacity:
    blocks: int
    sequences: int
    step_tokens: int
    sink_blocks: int

    def blocks_needed(self, prompt: int, length: int, branches: int, window: int) -> int:
        """The most that a request holds at once while its sequences grow to `length` tokens."""
        shared = (prompt - 1) // BLOCK_SIZE
        whole = shared + branches * (blocks_for(length) - shared)
        in_sight = self.sink_blocks + blocks_for(window + self.step_tokens) + 1
        return min(whole, branches * in_sight) if window else whole

    def refusal(self, request: Request) -> RequestError | None:
        """Why it could not run even with the engine to itself."""
        options, prompt = request.options, request.soft_tokens + len(request.prompt)
        if (branches := options.branches) > self.sequences:
            widest = "num_beams" if options.num_beams > 1 else "best_of" if options.ranked else "n"
            return RequestError(widest, f"is {branches}, but max_batch_size is {self.sequences}")
        # The last token generated is never read.
        length, window = prompt + max(options.max_tokens - 1, 0), options.attention_window or 0
        if (needed := self.blocks_needed(prompt, length, branches, window)) <= self.blocks:
            return None
        too_long = self.blocks_needed(prompt, prompt, 1, window) > self.blocks
        return RequestError(
            "prompt" if too_long else "max_tokens",
            f"{prompt} prompt tokens and {branches} x {options.max_tokens} new tokens need a KV "
            f"cache of {needed * BLOCK_SIZE} tokens, but it holds {self.blocks * BLOCK_SIZE}",
        )
