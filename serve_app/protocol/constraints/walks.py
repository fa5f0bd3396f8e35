"""Explores a grammar byte by byte, with no model, to find its faults and list its texts."""

import random
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from serve_app.protocol.constraints.limits import LEXER_FUEL, explained

_BYTES = LLTokenizer("byte")
_LIMITS = LLParserLimits(verbose_errors=False, step_lexer_fuel=LEXER_FUEL // 10)
"""A tenth of the engine's fuel, since a mask over bytes is about ten times cheaper to compute."""
_WALKS = 8
_STEPS = 256
_WALKING_SECONDS = 0.5
_PUNCTUATION = b'",}]'
_SHOWN_BYTES = 60


def first_fault(grammar: str) -> str:
    """Return why the grammar cannot generate even its first byte, or an empty string."""
    matcher = _matcher(grammar)
    # Beams and drafts roll tokens back, which some Lark extensions do not support.
    if (allowed := _next_bytes(matcher)) and matcher.consume_token(allowed[0]):
        matcher.rollback(1)
    return explained(matcher.get_error())


def later_fault(grammar: str) -> str:
    """Generate a few random texts from the grammar, and return any error that they run into.

    Returns an empty string if there is none. Such an error, a dead end for example, would otherwise
    break a reply after it has begun.
    """
    start = _matcher(grammar)
    chance = random.Random(0)
    deadline = time.process_time() + _WALKING_SECONDS
    for walk in range(_WALKS):
        matcher = start.deep_copy()
        text = bytearray()
        while len(text) < _STEPS and time.process_time() < deadline:
            if not (allowed := _next_bytes(matcher)):
                break
            likely = [byte for byte in allowed if byte < 0x80]
            if walk % 2 and chance.random() < 0.5:  # Or else most of a walk is inside one string.
                likely = [byte for byte in allowed if byte in _PUNCTUATION]
            text.append(chance.choice(likely or allowed))
            matcher.consume_token(text[-1])
        fault = matcher.get_error()
        if "NoExtension" in fault:
            shown = text[-_SHOWN_BYTES:].decode(errors="replace")
            return f"lets a text reach {shown!r}, which nothing may follow; remove that part"
        # An ambiguous grammar's cost grows with its text, so a short reply may well succeed.
        if fault.startswith("lexer") or "ff_tokens" in fault:
            return explained(fault)
    return ""


def all_texts(grammar: str, most: int) -> list[str] | None:
    """Return every text that a grammar allows.

    Returns None if there are more than `most`, or if any is longer than `_STEPS` bytes.
    """
    texts = []
    branches = [(_matcher(grammar), b"")]
    while branches:
        matcher, text = branches.pop()
        if matcher.is_accepting():
            texts.append(text.decode())
        allowed = [] if matcher.is_stopped() else _next_bytes(matcher)
        too_many = len(texts) + len(branches) + len(allowed) > most
        if too_many or len(text) > _STEPS or matcher.is_error():
            return None
        for byte in reversed(allowed):
            branch = matcher.deep_copy()
            branch.consume_token(byte)
            branches.append((branch, text + bytes([byte])))
    return texts


def _matcher(grammar: str) -> LLMatcher:
    return LLMatcher(_BYTES, grammar, log_level=0, limits=_LIMITS)


def _next_bytes(matcher: LLMatcher) -> list[int]:
    bias = matcher.compute_logit_bias()
    return [byte for byte in range(255) if bias[byte]]
