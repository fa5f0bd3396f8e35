# mypy: allow-untyped-decorators
"""Integer levels to floats, by bit operations on 16-bit words.

A card converts integers to floats on a narrow pipe, which cannot keep up with its memory. So a
level is written into the mantissa of a float whose last bit is worth 1, and that float's own value
is subtracted. The result is exact. The compiler handles two words in each instruction, and loads
words straight into a tensor core's layout, which it does not do for bytes.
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
    """The signed byte of each uint16 word: the low one for `part` 0, and the high one for 1."""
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
    """Bits 4 * `part` to 4 * `part` + 3 of each uint16 word, less int4's zero."""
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
