"""Finds a sequence's prefix in the prefix cache, or among the prompts that a step is computing.

Most requests share whole blocks. Those with `shares_by_token` share up to any token of the prompt.
"""

from itertools import chain

from serve_app.engine.scheduling.block_pool import BlockPool
from serve_app.engine.scheduling.sequences import Sequence
from serve_app.model.config import BLOCK_SIZE, blocks_for

Promises = dict[bytes, int]
"""Maps the key of each prefix that a step computes to the alternatives in its last token's score.

That number is NO_SCORE if the token is not scored.
"""
NO_SCORE = -1
WORTH_A_WAIT = 4
"""The fewest tokens that a request must save by waiting one step for another request's prompt."""


def longest_match(pool: BlockPool, sequence: Sequence, first: int) -> tuple[list[int], int]:
    """Return the cached blocks that go on from block number `first`, and where the match ends."""
    state = sequence.state
    limit = len(sequence.tokens) if state.shares_by_token else state.reusable
    blocks = []
    index = first
    while index < limit // BLOCK_SIZE and (block := pool.find(sequence.block_hash(index))):
        blocks.append(block)
        index += 1
    if state.shares_by_token:
        keys = sequence.token_hashes(index)
        for tokens in range(len(keys), 0, -1):
            if block := pool.find(keys[tokens - 1]):
                return [*blocks, block], index * BLOCK_SIZE + tokens
    return blocks, index * BLOCK_SIZE


def publish_tokens(pool: BlockPool, sequence: Sequence, end: int) -> None:
    """Add each new prefix of a prompt, up to position `end`, to the cache with its scores."""
    scores = sequence.state.prompt_scores.by_position
    blocks = sequence.blocks
    for index in range(sequence.published, blocks_for(end)):
        start = index * BLOCK_SIZE
        keys = enumerate(sequence.token_hashes(index)[: end - start], 1)
        # Earlier requests' blocks may already have some of the keys, but without their scores.
        holders = {pool.publish(blocks[index], key, tokens): tokens for tokens, key in keys}
        for block, tokens in holders.items():
            if any(own := scores[start : start + tokens]):
                pool.keep_scores(block, own)


def promises_of(sequence: Sequence, start: int, end: int) -> Promises:
    """Return what the cache will gain when a sequence's positions `start` to `end` are computed."""
    state = sequence.state
    if state.cache_salt is None:
        return {}
    full = range(start // BLOCK_SIZE, end // BLOCK_SIZE)
    promises = {sequence.block_hash(index): NO_SCORE for index in full}
    if state.shares_by_token:
        scores = state.prompt_scores
        blocks = map(sequence.token_hashes, range(start // BLOCK_SIZE, blocks_for(end)))
        keys = list(chain(*blocks))[start % BLOCK_SIZE :][: end - start]
        promises |= dict.fromkeys(keys, NO_SCORE)
        promises |= dict.fromkeys(keys[max(scores.first - start, 0) :], scores.alternatives)
    return promises


def is_promised(sequence: Sequence, *steps: Promises) -> bool:
    """Whether one of the `steps` computes the tokens that a sequence would compute next.

    The sequence should then wait for that step, and take them from the cache.
    """
    state = sequence.state
    index = sequence.computed // BLOCK_SIZE
    if state.cache_salt is None or sequence.published < index:
        return False
    wanted = {}
    if index < state.reusable // BLOCK_SIZE:
        wanted[sequence.block_hash(index)] = NO_SCORE
    end = sequence.computed + WORTH_A_WAIT
    if state.shares_by_token and end <= min(state.reusable_if_scored, state.fork_point):
        if end <= state.reusable:
            wanted[_key_through(sequence, end - 1)] = NO_SCORE
        elif state.prompt_scores.may_be_cached:
            # The last position that would be skipped gives the score of the token after it.
            wanted[_key_through(sequence, end)] = state.prompt_scores.alternatives
    return any(
        key in step and step[key] >= score for key, score in wanted.items() for step in steps
    )


def _key_through(sequence: Sequence, position: int) -> bytes:
    index, slot = divmod(position, BLOCK_SIZE)
    return sequence.token_hashes(index)[slot]
