"""What an engine tells about itself."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineStats:
    waiting: int
    running: int
    outstanding_tokens: int
    """Prompt tokens still to read, and the most that may still be generated."""
    batch_size: int
    """Sequences in the last step."""
    kv_blocks: int
    kv_blocks_used: int

    # Totals since the start.
    preemptions: int
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
