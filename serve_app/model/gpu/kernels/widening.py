# mypy: allow-untyped-decorators
"""Converts int8 and int4 values to floats, by bit operations on 16-bit words.

A GPU's own conversion from integers is too slow to keep up with its memory. So the integer is
written into the mantissa of a float whose last bit is worth 1, and that float's own value is
subtracted. The result is exact. The compiler handles two words in each instruction, and loads words
straight into a tensor core's layout, which it does not do for bytes.
"""

import triton
import triton.language as tl

from serve_app.model.quantize import int4

FLOAT16_1024 = tl.constexpr(0x6400)
FLOAT16_64 = tl.constexpr(0x5400)
BFLOAT16_128 = tl.constexpr(0x4300)
INT4_ZERO = tl.constexpr(int4.ZERO)


@triton.jit
def widen_int8(words: tl.tensor, part: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert a signed byte of each uint16 word: the low byte for `part` 0, the high byte for 1."""
    words = words >> 8 * part
    if tl.bfloat16 == DTYPE:
        # bfloat16's mantissa has only seven bits, so the sign bit is subtracted separately.
        magnitude = (words & 0x7F | BFLOAT16_128).to(tl.bfloat16, bitcast=True)
        levels = magnitude - (words & 0x80 | BFLOAT16_128).to(tl.bfloat16, bitcast=True)
    else:
        # Flipping the sign bit adds 128.
        levels = (words & 0xFF ^ (FLOAT16_1024 + 0x80)).to(tl.float16, bitcast=True) - (1024 + 128)
    return levels.to(DTYPE)


@triton.jit
def widen_int4(words: tl.tensor, part: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert 4-bit field number `part` of each uint16 word, and subtract int4's zero point."""
    if tl.bfloat16 == DTYPE:
        biased = (words >> 4 * part & 0x0F | BFLOAT16_128).to(tl.bfloat16, bitcast=True)
        levels = biased - (128 + INT4_ZERO)
    elif part % 2 == 0:
        biased = (words >> 4 * part & 0x0F | FLOAT16_1024).to(tl.float16, bitcast=True)
        levels = biased - (1024 + INT4_ZERO)
    else:
        # In 64.0 the fifth bit is worth 1, so a byte's upper half needs no shift of its own.
        biased = (words >> 4 * (part - 1) & 0xF0 | FLOAT16_64).to(tl.float16, bitcast=True)
        levels = biased - (64 + INT4_ZERO)
    return levels.to(DTYPE)
