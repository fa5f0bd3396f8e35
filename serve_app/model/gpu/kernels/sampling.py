# mypy: allow-untyped-decorators
"""The sampling kernel: temperature, top_p, Gumbel noise and the choice of a token, with no sort.

A sample from the top_p nucleus is the member with the highest logit plus Gumbel noise. So the token
that is best by that measure in the whole vocabulary is tried first. If that token is outside the
nucleus, so is every token that is no likelier, and the best of the remaining tokens is tried. This
takes about 1 / top_p rounds.
"""

import triton
import triton.language as tl

from serve_app.model import noise

SPREAD, FIRST, SECOND = map(tl.constexpr, (noise.SPREAD, noise.FIRST, noise.SECOND))
NOTHING = tl.constexpr(-float("inf"))


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * FIRST
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * SECOND
    return bits ^ ((bits >> 16) & 0xFFFF)


@triton.jit
def _gumbel(tokens: tl.tensor, keys: tl.tensor) -> tl.tensor:
    bits = _scramble(_scramble(tokens * SPREAD + tl.load(keys)) ^ tl.load(keys + 1))
    uniform = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # This is -log1p(-uniform). The quotient cancels the rounding error of `rest`.
    rest = 1 - uniform
    wait = -tl.log(rest) * (uniform / tl.maximum(1 - rest, 2.0**-31))
    return -tl.log(tl.where(rest == 1, uniform, wait))


@triton.jit
def _read(row: tl.tensor, tokens: tl.tensor, lowest: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    logits = tl.load(row + tokens, mask=tokens < WIDTH, other=NOTHING)
    return tl.where(logits >= lowest, logits, NOTHING)


@triton.jit
def sample_tokens(
    logits: tl.tensor,
    shaping: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Sample one token for each row.

    The grid is (rows). `SamplingKernel` describes the arguments.
    """
    index, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    row, own = logits + index * WIDTH, shaping + index * 4
    temperature, tail = tl.load(own), tl.load(own + 1)
    log_share, lowest = tl.load(own + 2), tl.load(own + 3)

    best, places = tl.full([LANES], NOTHING, tl.float32), lanes
    for start in range(0, WIDTH, LANES):
        values = _read(row, start + lanes, lowest, WIDTH)
        places, best = tl.where(values > best, start + lanes, places), tl.maximum(best, values)
    peak = tl.max(best, 0)
    token = tl.min(tl.where(best == peak, places, WIDTH - 1), 0)

    rejected, searching = tl.full([], NOTHING, tl.float32), (temperature > 0) & (peak > NOTHING)
    while searching:
        best, places = tl.full([LANES], NOTHING, tl.float32), lanes
        for start in range(0, WIDTH, LANES):
            scaled = tl.div_rn(_read(row, start + lanes, lowest, WIDTH) - peak, temperature)
            noisy = scaled + _gumbel(start + lanes, keys + index * 2)
            noisy = tl.where((scaled > rejected) & (scaled >= log_share), noisy, NOTHING)
            places, best = tl.where(noisy > best, start + lanes, places), tl.maximum(best, noisy)
        token = tl.min(tl.where(best == tl.max(best, 0), places, WIDTH - 1), 0)
        level = tl.div_rn(tl.load(row + token) - peak, temperature)
        searching = (tail > 0) & (level < 0) & (level > rejected)
        if searching:
            total, below = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
            for start in range(0, WIDTH, LANES):
                scaled = tl.div_rn(_read(row, start + lanes, lowest, WIDTH) - peak, temperature)
                total += tl.exp(scaled)
                below += tl.where(scaled <= level, tl.exp(scaled), 0.0)
            searching = tl.sum(below, 0) <= tail * tl.sum(total, 0)
        rejected = level
    tl.store(out + index, tl.minimum(token, WIDTH - 1).to(tl.int64))
