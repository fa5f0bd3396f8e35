# mypy: allow-untyped-decorators, disable-error-code="assignment"
"""Matmuls with int8 and int4 weights, which are dequantised in registers.

`gpu/products.py` lays the weights out. Each output has `words` 16-bit words, and each word has
PARTS weights: 2 in int8, and 4 in int4. A "part" is one of those bit fields. Part p of word w
multiplies input p * words + w. One part of consecutive words therefore multiplies consecutive
inputs, and nothing need be shuffled.
"""

import triton
import triton.language as tl

from serve_app.model.config import INT4_GROUP
from serve_app.model.gpu.kernels.widening import widen_int4, widen_int8

GROUP = tl.constexpr(INT4_GROUP)


@triton.jit
def _read_words(
    weight: tl.tensor, own: tl.tensor, start: tl.tensor, words: tl.tensor, WORDS: tl.constexpr
) -> tl.tensor:
    """Load [outputs, WORDS] 16-bit words of packed weights, from word `start` of the rows `own`."""
    at = start + tl.arange(0, WORDS)[None, :]
    places = weight.to(tl.pointer_type(tl.uint16)) + own.to(tl.int64)[:, None] * words + at
    return tl.load(places, mask=at < words, other=0)


@triton.jit
def _read_groups(
    table: tl.tensor,
    own: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
    words: tl.tensor,
    WORDS: tl.constexpr,
) -> tl.tensor:
    """Load the int4 group scales or offsets that apply to WORDS words, from word `start`.

    Each int64 of `table` holds four float16 values, one for each 4-bit field of a word.
    """
    groups = start // GROUP + tl.arange(0, WORDS // GROUP)[None, :]
    places = table.to(tl.pointer_type(tl.int64)) + groups * outputs + own[:, None]
    return tl.load(places, mask=groups < words // GROUP, other=0)


@triton.jit
def _for_part(groups: tl.tensor, part: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return (groups >> 16 * part).to(tl.int16).to(tl.float16, bitcast=True).to(DTYPE)[:, :, None]


@triton.jit
def _read_weights(
    weight: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    own: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
    words: tl.tensor,
    DTYPE: tl.constexpr,
    PARTS: tl.constexpr,
    WORDS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Load packed weights as an [outputs, WORDS] float tensor for each bit field of a word.

    int4 weights are fully dequantised. int8 weights are only converted to floats, and the caller
    must apply each output's scale.
    """
    packed = _read_words(weight, own, start, words, WORDS)
    if PARTS == 2:
        parts = widen_int8(packed, 0, DTYPE), widen_int8(packed, 1, DTYPE)
    else:
        scales = _read_groups(scale, own, start, outputs, words, WORDS)
        if offset is not None:
            offsets = _read_groups(offset, own, start, outputs, words, WORDS)
        parts = ()
        for part in tl.static_range(PARTS):
            levels = widen_int4(packed, part, DTYPE).reshape(own.shape[0], WORDS // GROUP, GROUP)
            values = levels * _for_part(scales, part, DTYPE)
            if offset is not None:
                values += _for_part(offsets, part, DTYPE)
            parts += (values.reshape(own.shape[0], WORDS),)
    return parts


@triton.jit
def _sum_of_splits(
    sums: tl.tensor, partials: tl.tensor, arrivals: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Do the split-K reduction: return a tile's sums, and whether they are complete.

    Every split stores its own sums in `partials`, and counts itself in `arrivals`.

    The split that finishes last adds up all the splits in a fixed order, so the result does not
    depend on timing. That split also resets the tile's counter for the next launch.
    """
    split, splits = tl.program_id(2), tl.num_programs(2)
    tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    cells = tl.arange(0, sums.shape[0])[:, None] * sums.shape[1] + tl.arange(0, sums.shape[1])
    places = partials + tile * splits * sums.numel + cells
    tl.store(places + split * sums.numel, sums)
    tl.debug_barrier()  # One thread increments the counter, after every thread has stored.
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1
    if is_last:
        tl.store(arrivals + tile, 0)
        sums = tl.zeros_like(sums)
        for other in range(splits):
            # Another SM wrote these sums, so bypass this SM's L1 cache.
            sums += tl.load(places + other * sums.numel, cache_modifier=".cg")
    return sums, is_last


@triton.jit(do_not_specialize=["count"])
def product(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    words: tl.tensor,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Multiply `count` rows of `x` by quantised weights, and add the bias.

    The grid is (tiles of ROWS rows, tiles of SPAN outputs, split-K splits). Rows come first, so
    that programs which read the same weights run together and hit the cache. The weights are the
    left operand, which a tensor core can take from the registers where they were dequantised.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    spanned = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    own, present = tl.minimum(spanned, outputs - 1), (rows < count)[None, :]
    share = tl.cdiv(words, WORDS * tl.num_programs(2)) * WORDS
    first = tl.program_id(2) * share
    # A single row does not use tensor cores, and keeps a sum for each word until the end.
    sums = tl.zeros([SPAN, WORDS if ROWS == 1 else ROWS], tl.float32)
    for start in range(first, tl.minimum(first + share, words), WORDS):
        weights = _read_weights(
            weight, scale, offset, own, start, outputs, words, x.dtype.element_ty, PARTS, WORDS
        )
        at = start + tl.arange(0, WORDS)
        for part in tl.static_range(PARTS):
            live = at < tl.minimum(words, inputs - part * words)
            places = x + (part * words + at)
            if ROWS == 1:
                piece = tl.load(places + tl.program_id(0) * inputs, mask=live, other=0.0)
                sums += weights[part].to(tl.float32) * piece.to(tl.float32)[None, :]
            else:
                places = places[:, None] + rows[None, :] * inputs
                piece = tl.load(places, mask=live[:, None] & present, other=0.0)
                sums = tl.dot(weights[part], piece, sums, input_precision="ieee")
    y = tl.sum(sums, 1)[:, None] if ROWS == 1 else sums
    finished = tl.num_programs(2) == 1
    if not finished:
        y, finished = _sum_of_splits(y, partials, arrivals)
    if finished:
        if PARTS == 2:
            y *= tl.load(scale + own)[:, None]
        y += tl.load(bias + own)[:, None]
        places = out + rows[None, :] * outputs + spanned[:, None]
        tl.store(places, y.to(out.dtype.element_ty), mask=present & (spanned < outputs)[:, None])


@triton.jit(do_not_specialize=["first", "end"])
def restore(
    weight: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    words: tl.tensor,
    PARTS: tl.constexpr,
    SPAN: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Dequantise rows `first` up to `end` of a packed weight matrix into `out`.

    The grid is (tiles of WORDS 16-bit words, tiles of SPAN rows).
    """
    start, spanned = tl.program_id(0) * WORDS, tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    own = tl.minimum(first + spanned, end - 1)
    DTYPE: tl.constexpr = out.dtype.element_ty
    weights = _read_weights(weight, scale, offset, own, start, outputs, words, DTYPE, PARTS, WORDS)
    at = start + tl.arange(0, WORDS)[None, :]
    for part in tl.static_range(PARTS):
        values = weights[part]
        if PARTS == 2:
            values = (values.to(tl.float32) * tl.load(scale + own)[:, None]).to(DTYPE)
        live = (first + spanned < end)[:, None] & (at < tl.minimum(words, inputs - part * words))
        tl.store(out + spanned[:, None] * inputs + part * words + at, values, mask=live)
