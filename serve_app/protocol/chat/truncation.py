"""Truncates a conversation that is too long: the oldest turns go, and system messages stay."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from itertools import takewhile

from serve_app.errors import TooLongError
from serve_app.protocol.chat.messages import Message
from serve_app.protocol.input_processor import InputProcessor, Prompt


def shortened(
    processor: InputProcessor,
    render: Callable[[list[Message]], Prompt],
    messages: list[Message],
    most_tokens: int,
) -> Prompt:
    """Return the prompt for a conversation, dropping its oldest turns to fit `most_tokens`.

    System messages are always kept. A turn begins at a user's message, so a tool's result is
    dropped together with its call. If the last turn alone is too long, its start is cut off. Raises
    TooLongError if the system messages and tools alone do not fit.
    """

    def start_of(prompt: Prompt) -> list[int]:
        return processor.first_tokens(prompt, most_tokens + 1, "messages")

    def from_turn(first: int) -> list[Message]:
        return [one for at, one in enumerate(messages) if at >= first or one["role"] == "system"]

    @cache
    def prompt_from(first: int) -> Prompt:
        return render(from_turn(first))

    def fits(first: int) -> bool:
        return len(start_of(prompt_from(first))) <= most_tokens

    if fits(0):
        return prompt_from(0)
    turns = [at for at, one in enumerate(messages) if one["role"] == "user"] or [0]
    if (found := bisect_left(turns, True, key=fits)) < len(turns):
        return prompt_from(turns[found])

    # The last turn is too long by itself, so its text loses its start.
    last = from_turn(turns[-1])
    emptied = [one | {"content": ""} if one["role"] == "user" else one for one in last]
    prompt = prompt_from(turns[-1])
    pairs = zip(start_of(prompt), start_of(render(emptied)), strict=False)
    head = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
    if len(head) >= most_tokens:
        problem = (
            f"its instructions and tools alone take more than the {most_tokens} tokens that fit"
        )
        raise TooLongError("messages", problem)
    return head + processor.last_tokens(prompt, most_tokens - len(head), "messages")
