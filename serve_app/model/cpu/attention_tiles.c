// Attention's arithmetic: in bfloat16 where the processor multiplies that, and otherwise in float32.
#include "attention_tiles.h"

// The slots of a span that some query of a tile sees.
struct slots {
    int64_t first, last;
};

INLINE struct slots seen_by(const struct query *queries, int rows, const struct span *span) {
    return (struct slots){MAX(queries[0].first - span->start, 0), MIN(queries[rows - 1].last - span->start, SPAN)};
}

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

// Turns scores into weights, and returns the factor by which earlier weights shrink.
INLINE float soften(const int in_bfloat16, struct query *query, const struct span *span, floats scores[TILE_VECTORS]) {
    floats best = splat(query->best);
    EACH_VECTOR {
        ints position = LANE_NUMBERS + (int32_t)(span->start + v * LANES);
        ints seen = (position >= query->first) & (position < query->last);
        scores[v] = choose(seen, scores[v] * span->scale, splat(-INFINITY));
        best = larger(best, scores[v]);
    }
    float highest = lane_max(best), shrink = exp_negative(splat(query->best - highest))[0];
    query->best = highest;
    floats total = splat(0);
    EACH_VECTOR {
        scores[v] = exp_negative(scores[v] - highest);
        if (in_bfloat16) scores[v] = (floats)(bfloat16_bits(scores[v]) << 16);
        total += scores[v];
    }
    query->total = multiply_add(query->total, shrink, total);
    return shrink;
}

// Adds the weighted values to `vectors` vectors of each output, from element `i` on.
INLINE void gather(const int rows, const int format, const int vectors, struct query *queries,
                   const struct span *span, int64_t i, const float *weights, const float *shrink) {
    const int64_t size = format_bytes(format), stride = span->head_size * size;
    floats sums[TILE_ROWS][TILE_VECTORS];
    EACH_ROW EACH_VECTOR if (v < vectors)
        sums[row][v] = AT(floats, queries[row].output + i + v * LANES) * shrink[row];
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
        floats scales = AT(floats, slot_scales(blocks[v * LANES / BLOCK], head_size) + v * LANES % BLOCK);
        EACH_ROW scores[row][v] *= scales;
    }
}

INLINE void attend_in_floats(const int rows, const int format, struct query *queries,
                        const struct span *span) {
    floats weights[TILE_ROWS][TILE_VECTORS];
    float shrink[TILE_ROWS];
    score(rows, format, queries, span, weights);
    if (format == INT8) scale_slots(rows, span->keys, span->head_size, weights);
    for (int row = 0; row < rows; row++) shrink[row] = soften(0, queries + row, span, weights[row]);
    if (format == INT8) scale_slots(rows, span->values, span->head_size, weights);
    int64_t i = 0;
    for (; i + PANEL <= span->head_size; i += PANEL)
        gather(rows, format, TILE_VECTORS, queries, span, i, (float *)weights, shrink);
    for (; i < span->head_size; i += LANES)
        gather(rows, format, 1, queries, span, i, (float *)weights, shrink);
}

#define MOST_ROWS (HAS_AMX ? AMX_ROWS : TILE_ROWS)
#define BLOCK_WORDS (BLOCK / 2)

// Rows of bfloat16 pairs, and for each vector of sums the columns that they are multiplied by.
struct pairs {
    const char *rows, *columns[TILE_VECTORS];
    const char *upcoming[TILE_VECTORS]; // laid out as `columns`, to be fetched meanwhile
    int64_t row_stride, word_stride, words;
};

typedef floats tile_sums[MOST_ROWS][TILE_VECTORS] ALIGNED;

#if HAS_AMX
#define ADD_TILE(v, spare)                                          \
    load_tile(spare, p->columns[v] + word * p->word_stride, p->word_stride); \
    multiply_bfloat16_tiles(v, 4, spare)

static void multiply_pairs(int rows, int fetches, const struct pairs *p, int count, tile_sums sums) {
    zero_tile(0);
    zero_tile(1);
    zero_tile(2);
    zero_tile(3);
    for (; count; count--, p++)
        for (int64_t word = 0; word < p->words; word += BLOCK_WORDS) {
            load_tile(4, p->rows + word * 4, p->row_stride);
            ADD_TILE(0, 6);
            ADD_TILE(1, 7);
            ADD_TILE(2, 6);
            ADD_TILE(3, 7);
            for (int i = 0; fetches && i < BLOCK_WORDS; i++)
                EACH_VECTOR PREFETCH(p->upcoming[v] + (word + i) * p->word_stride);
        }
    store_tile(0, &sums[0][0], sizeof sums[0]);
    store_tile(1, &sums[0][1], sizeof sums[0]);
    store_tile(2, &sums[0][2], sizeof sums[0]);
    store_tile(3, &sums[0][3], sizeof sums[0]);
}
#else
INLINE void sum_pairs(const int rows, const int fetches, const struct pairs *p, int count, tile_sums result) {
    floats sums[TILE_ROWS][TILE_VECTORS];
    EACH_ROW EACH_VECTOR sums[row][v] = splat(0);
    for (; count; count--, p++)
        for (int64_t word = 0, at = 0; word < p->words; word++, at += p->word_stride) {
            words columns[TILE_VECTORS];
            EACH_VECTOR columns[v] = AT(words, p->columns[v] + at);
            EACH_VECTOR if (fetches && v * LANES % BLOCK == 0) PREFETCH(p->upcoming[v] + at);
            EACH_ROW {
                words pair = broadcast_word(p->rows + row * p->row_stride + word * 4);
                EACH_VECTOR sums[row][v] = dot_bfloat16(sums[row][v], columns[v], pair);
            }
        }
    EACH_ROW EACH_VECTOR result[row][v] = sums[row][v];
}

static NOINLINE void multiply_pairs(int rows, int fetches, const struct pairs *p, int count, tile_sums sums) {
    if (fetches) {
        WITH_CONSTANT_ROWS(rows, sum_pairs, 1, p, count, sums)
    } else {
        WITH_CONSTANT_ROWS(rows, sum_pairs, 0, p, count, sums)
    }
}
#endif

// Each query's softmax weights for a span, and the factor by which its earlier ones shrink.
struct weights {
    halves rounded[MOST_QUERIES][TILE_VECTORS];
    float shrink[MOST_QUERIES];
} ALIGNED;

#define EACH_TILE(first, rows, size, count) \
    for (int64_t first = 0, rows; (rows = MIN(size, count - first)) > 0; first += size)

static void weigh_keys(struct query *queries, int64_t count, const struct span *span, struct weights *weights) {
    struct pairs keys = {.row_stride = sizeof *queries, .word_stride = BLOCK * 4, .words = span->head_size / 2};
    EACH_VECTOR {
        keys.columns[v] = span->keys[v * LANES / BLOCK] + v * LANES % BLOCK * 4;
        keys.upcoming[v] = span->values[v * LANES / BLOCK];
    }
    EACH_TILE(first, rows, MOST_ROWS, count) {
        struct slots seen = seen_by(queries + first, rows, span);
        if (seen.first >= seen.last) continue;
        tile_sums scores;
        keys.rows = (const char *)queries[first].rounded;
        multiply_pairs(rows, !first, &keys, 1, scores);
        for (int64_t row = 0; row < rows; row++) {
            weights->shrink[first + row] = soften(1, queries + first + row, span, scores[row]);
            EACH_VECTOR weights->rounded[first + row][v] = to_halves((words)scores[row][v] >> 16);
        }
    }
}

// A panel of each output, from element `i` on. It reads whole blocks, which kv_write.c keeps finite.
static void add_values(struct query *queries, int64_t count, const struct span *span,
                       const struct weights *weights, int64_t i) {
    const int64_t size = span->head_size;
    struct pairs values[SPAN_BLOCKS];
    for (int block = 0; block < SPAN_BLOCKS; block++) {
        values[block].row_stride = sizeof weights->rounded[0];
        values[block].word_stride = size * 4;
        values[block].words = BLOCK_WORDS;
        EACH_VECTOR {
            int64_t at = MIN(i + v * LANES, size - LANES) * 4;
            values[block].columns[v] = span->values[block] + at;
            values[block].upcoming[v] = span->next_keys[block] + at;
        }
    }
    EACH_TILE(first, rows, MOST_ROWS, count) {
        struct slots seen = seen_by(queries + first, rows, span);
        if (seen.first >= seen.last) continue;
        tile_sums sums;
        for (int block = 0; block < SPAN_BLOCKS; block++)
            values[block].rows = (const char *)weights->rounded[first] + block * BLOCK * 2;
        int64_t first_block = seen.first / BLOCK;
        multiply_pairs(rows, !first, values + first_block, CEIL_DIV(seen.last, BLOCK) - first_block, sums);
        for (int64_t row = 0; row < rows; row++)
            EACH_VECTOR if (i + v * LANES < size) {
                floats *output = (floats *)(queries[first + row].output + i) + v;
                *output = multiply_add(*output, weights->shrink[first + row], sums[row][v]);
            }
    }
}

#define TILE_FUNCTION(name, format)                                                       \
    static NOINLINE void name(int rows, struct query *queries, const struct span *span) { \
        if (!in_pairs(format)) WITH_CONSTANT_ROWS(rows, attend_in_floats, format, queries, span) \
    }
TILE_FUNCTION(float32_attention, FLOAT32)
TILE_FUNCTION(bfloat16_attention, BFLOAT16)
TILE_FUNCTION(float16_attention, FLOAT16)
TILE_FUNCTION(int8_attention, INT8)
static void (*const IN_FLOATS[])(int, struct query *, const struct span *) = {
    [FLOAT32] = float32_attention, [BFLOAT16] = bfloat16_attention, [FLOAT16] = float16_attention, [INT8] = int8_attention};

void attend_span(int format, struct query *queries, int64_t count, const struct span *span) {
    if (in_pairs(format)) {
        // One after the other, so that the keys, and then each panel of values, stay in the first-level cache.
        struct weights weights;
        weigh_keys(queries, count, span, &weights);
        for (int64_t i = 0; i < span->head_size; i += PANEL) add_values(queries, count, span, &weights, i);
        return;
    }
    EACH_TILE(first, rows, TILE_ROWS, count) {
        struct slots seen = seen_by(queries + first, rows, span);
        if (seen.first < seen.last) IN_FLOATS[format](rows, queries + first, span);
    }
}
