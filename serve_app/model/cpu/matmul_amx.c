// The matrix product's micro-kernels for AMX, which reads the packed layout directly.
//
// An AMX tile always has 16 rows. Rows past the last real row are computed from whatever memory follows,
// and discarded.
#include "matmul.h"

#if HAS_AMX
#define BLOCK_SIDE (2 * AMX_ROWS) // two tiles by two

typedef float block_sums[BLOCK_SIDE][BLOCK_SIDE] ALIGNED;

#define MULTIPLY(sums, inputs, weights)                                      \
    do {                                                                     \
        if (format == BFLOAT16) multiply_bfloat16_tiles(sums, inputs, weights); \
        else multiply_int8_tiles(sums, inputs, weights);                     \
    } while (0)

INLINE void clear_block(void) {
    zero_tile(0);
    zero_tile(1);
    zero_tile(2);
    zero_tile(3);
}

INLINE void add_to_block(const int format, int64_t rows, const char *inputs, int64_t stride,
                         const uint32_t *weights) {
    load_tile(4, inputs, stride);
    load_tile(6, weights, PANEL * 4);
    MULTIPLY(0, 4, 6);
    load_tile(7, weights + LANES, PANEL * 4);
    MULTIPLY(1, 4, 7);
    if (rows <= AMX_ROWS) return;
    load_tile(5, inputs + AMX_ROWS * stride, stride);
    MULTIPLY(2, 5, 6);
    MULTIPLY(3, 5, 7);
}

INLINE void store_block(int64_t rows, block_sums to) {
    store_tile(0, &to[0][0], sizeof to[0]);
    store_tile(1, &to[0][LANES], sizeof to[0]);
    if (rows <= AMX_ROWS) return;
    store_tile(2, &to[AMX_ROWS][0], sizeof to[0]);
    store_tile(3, &to[AMX_ROWS][LANES], sizeof to[0]);
}

// Returns how many bytes of the next chunk to prefetch in each of a block's `steps` steps.
INLINE int64_t pace_of(int64_t rows, const struct tile *t, int64_t steps) {
    int64_t blocks = PANEL / BLOCK_SIDE * CEIL_DIV(rows, BLOCK_SIDE);
    return CEIL_DIV(t->length * t->pace, blocks * steps * CACHE_LINE) * CACHE_LINE;
}

INLINE void fetch_upcoming(struct tile *t, int64_t bytes) {
    for (const char *end = t->upcoming + bytes; t->upcoming < end; t->upcoming += CACHE_LINE) PREFETCH(t->upcoming);
}

// Multiplies `count` rows by a chunk, half a panel at a time, so that those weights stay in the L1 cache
// for all the rows.
INLINE void multiply_chunk(const int format, int64_t count, struct tile t) {
    const int64_t stride = input_row_bytes(format), pace = pace_of(count, &t, t.length / WORD_MULTIPLE);
    block_sums block;
    for (int64_t column = 0; column < PANEL; column += BLOCK_SIDE)
        for (int64_t first = 0; first < count; first += BLOCK_SIDE) {
            int64_t rows = MIN(BLOCK_SIDE, count - first);
            clear_block();
            for (int64_t word = 0; word < t.length; word += WORD_MULTIPLE) {
                add_to_block(format, rows, t.inputs + first * stride + word * 4, stride,
                             t.weights + word * PANEL + column);
                fetch_upcoming(&t, pace);
            }
            store_block(rows, block);
            for (int64_t row = 0; row < rows; row++)
                UNROLL for (int i = 0; i < BLOCK_SIDE; i += LANES) {
                    floats *total = (floats *)(t.sums + (first + row) * PANEL + column + i);
                    floats before = t.fresh ? splat(0) : *total, sum = AT(floats, block[row] + i);
                    if (format == BFLOAT16) {
                        *total = before + sum;
                        continue;
                    }
                    struct rounding rounding = t.roundings[first + row];
                    *total = multiply_add(CONVERT((ints)sum + rounding.offset, floats), rounding.step, before);
                }
        }
}

void amx_tile(int64_t rows, int format, const struct tile *t) {
    static const struct tile_shapes shapes = TILE_SHAPES(WORD_MULTIPLE);
    configure_tiles(shapes);
    if (format == BFLOAT16) multiply_chunk(BFLOAT16, rows, *t);
    else multiply_chunk(INT8, rows, *t);
}

INLINE void multiply_groups(const int has_offsets, int64_t count, struct tile t,
                            const struct widened_group *widened) {
    const int64_t groups = groups_in(&t, has_offsets), pace = pace_of(count, &t, groups);
    block_sums block;
    if (t.fresh) memset(t.sums, 0, count * PANEL * sizeof(float));
    for (int64_t column = 0; column < PANEL; column += BLOCK_SIDE)
        for (int64_t first = 0; first < count; first += BLOCK_SIDE)
            for (int64_t group = 0; group < groups; group++) {
                const struct grouped_input *inputs = (const struct grouped_input *)t.inputs + first;
                const struct widened_group *weights = widened + group;
                int64_t rows = MIN(BLOCK_SIDE, count - first);
                clear_block();
                add_to_block(INT8, rows, (const char *)inputs->values + group * GROUP, sizeof *inputs,
                             weights->levels[0] + column);
                fetch_upcoming(&t, pace);
                store_block(rows, block);
                UNROLL for (int i = 0; i < BLOCK_SIDE; i += LANES) {
                    floats scale = AT(floats, weights->scales + column + i);
                    floats offset = has_offsets ? AT(floats, weights->offsets + column + i) : splat(0);
                    for (int64_t row = 0; row < rows; row++) {
                        floats *total = (floats *)(t.sums + (first + row) * PANEL + column + i);
                        ints sum = AT(ints, block[row] + i) + (int16_t)inputs[row].roundings[group].offset;
                        *total = add_group(has_offsets, *total, sum, scale, offset, inputs + row, group);
                    }
                }
            }
}

void amx_int4_tile(int64_t rows, int has_offsets, const struct tile *t, const struct widened_group *groups) {
    static const struct tile_shapes shapes = TILE_SHAPES(GROUP / 4);
    configure_tiles(shapes);
    if (has_offsets) multiply_groups(1, rows, *t, groups);
    else multiply_groups(0, rows, *t, groups);
}
#endif
