// Attention computed in float32, for every type of KV cache that is not stored in pairs.
#include "attention_tiles.h"

// Computes the dot products of `rows` queries with the span's keys, and prefetches the span's values.
INLINE void score(const int rows, const int format, const struct query *queries,
                  const struct span *span, floats scores[TILE_ROWS][TILE_VECTORS]) {
    const int64_t size = format_bytes(format);
    floats sums[TILE_ROWS][TILE_VECTORS];
    EACH_ROW EACH_VECTOR sums[row][v] = splat(0);
    for (int64_t i = 0; i < span->head_size; i++) {
        floats keys[TILE_VECTORS];
        EACH_VECTOR {
            int64_t block = v * LANES / BLOCK, at = (i * BLOCK + v * LANES % BLOCK) * size;
            keys[v] = load_as_floats(format, span->keys[block] + at);
        }
        UNROLL for (int line = 0; line < SPAN * size; line += CACHE_LINE) {
            int64_t lines = CEIL_DIV(SPAN * size, CACHE_LINE), group = SPAN_BLOCKS / lines;
            PREFETCH(span->values[line / CACHE_LINE * group + i % group] + i / group * group * BLOCK * size);
        }
        EACH_ROW EACH_VECTOR sums[row][v] = multiply_add(keys[v], queries[row].rotated[i], sums[row][v]);
    }
    EACH_ROW EACH_VECTOR scores[row][v] = sums[row][v];
}

// Adds the span's weighted values to `vectors` vectors of each query's output, starting at element `i`.
INLINE void gather(const int rows, const int format, const int vectors, struct query *queries,
                   const struct span *span, int64_t i, const float *weights) {
    const int64_t size = format_bytes(format), stride = span->head_size * size;
    floats sums[TILE_ROWS][TILE_VECTORS];
    EACH_ROW EACH_VECTOR if (v < vectors) sums[row][v] = AT(floats, queries[row].output + i + v * LANES);
    const struct slots seen = seen_by(queries, rows, span);
    for (uint64_t slot = seen.first; slot < (uint64_t)seen.last; slot++) {
        const char *from = span->values[slot / BLOCK] + slot % BLOCK * stride + i * size;
        const char *next = span->next_keys[slot / BLOCK] + (i * BLOCK + slot % BLOCK * vectors * LANES) * size;
        UNROLL for (int line = 0; line < vectors * LANES * size; line += CACHE_LINE) PREFETCH(next + line);
        floats values[TILE_VECTORS];
        EACH_VECTOR if (v < vectors) values[v] = load_as_floats(format, from + v * LANES * size);
        EACH_ROW EACH_VECTOR if (v < vectors) sums[row][v] = multiply_add(values[v], weights[row * SPAN + slot], sums[row][v]);
    }
    EACH_ROW EACH_VECTOR if (v < vectors) AT(floats, queries[row].output + i + v * LANES) = sums[row][v];
}

INLINE void scale_slots(const int rows, const char *const *blocks, int64_t head_size,
                        floats scores[TILE_ROWS][TILE_VECTORS]) {
    EACH_VECTOR {
        floats scales = AT(floats, slot_scales(INT8, blocks[v * LANES / BLOCK], head_size) + v * LANES % BLOCK);
        EACH_ROW scores[row][v] *= scales;
    }
}

INLINE void attend_tile(const int rows, const int format, struct query *queries, const struct span *span) {
    floats weights[TILE_ROWS][TILE_VECTORS];
    score(rows, format, queries, span, weights);
    if (format == INT8) scale_slots(rows, span->keys, span->head_size, weights);
    for (int row = 0; row < rows; row++) soften(0, queries + row, span, weights[row]);
    if (format == INT8) scale_slots(rows, span->values, span->head_size, weights);
    int64_t i = 0;
    for (; i + PANEL <= span->head_size; i += PANEL)
        gather(rows, format, TILE_VECTORS, queries, span, i, (float *)weights);
    for (; i < span->head_size; i += LANES)
        gather(rows, format, 1, queries, span, i, (float *)weights);
}

#define TILE_FUNCTION(name, format)                                                       \
    static NOINLINE void name(int rows, struct query *queries, const struct span *span) { \
        if (!in_pairs(format)) WITH_CONSTANT_ROWS(rows, attend_tile, format, queries, span) \
    }
TILE_FUNCTION(float32_attention, FLOAT32)
TILE_FUNCTION(bfloat16_attention, BFLOAT16)
TILE_FUNCTION(float16_attention, FLOAT16)
TILE_FUNCTION(int8_attention, INT8)
static void (*const IN_FLOATS[])(int, struct query *, const struct span *) = {
    [FLOAT32] = float32_attention, [BFLOAT16] = bfloat16_attention, [FLOAT16] = float16_attention, [INT8] = int8_attention};

void attend_in_floats(int format, struct query *queries, int64_t count, const struct span *span) {
    EACH_TILE(first, rows, TILE_ROWS, count) {
        struct slots seen = seen_by(queries + first, rows, span);
        if (seen.first < seen.last) IN_FLOATS[format](rows, queries + first, span);
    }
}
