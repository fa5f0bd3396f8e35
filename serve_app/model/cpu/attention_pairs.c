// Attention computed in bfloat16 or int16, on processors whose dot product instruction takes such pairs.
#include "attention_tiles.h"

#define MOST_ROWS queries_in_tile(PAIR_FORMAT)
#define BLOCK_WORDS (BLOCK / 2)
#define ROW_STRIDE sizeof(struct query)
#define WORD_STRIDE (BLOCK * 4)

// The operands of a product. `rows` points at a field of the first query, and `columns` has the keys or
// values for each vector of sums.
struct pairs {
    const char *rows, *columns[TILE_VECTORS];
    int64_t words;
};

// The KV blocks that the next product will read. They are prefetched in order, evenly over all the tiles.
struct upcoming {
    const char *const *blocks;
    int64_t fetched, pace; // bytes of each block: those fetched so far, and those to fetch for each word multiplied
};

// Where a product's results go: the first `vectors` sums of each row are stored in a field of its query.
struct destination {
    char *rows;
    const char *scales; // the query's field that holds the row's scale, for int16
    int vectors, accumulates;
};

INLINE void fetch_upcoming(struct upcoming *u) {
    UNROLL for (int block = 0; block < SPAN_BLOCKS; block++) __builtin_prefetch(u->blocks[block] + u->fetched);
    u->fetched += u->pace;
}

INLINE void store_sum(struct destination to, int row, int v, floats sum) {
    floats *total = (floats *)(to.rows + row * ROW_STRIDE) + v;
    if (v >= to.vectors) return;
    if (PAIR_FORMAT == INT16) {
        const float scale = *(const float *)(to.scales + row * ROW_STRIDE);
        sum = CONVERT((ints)sum, floats);
        if (to.accumulates) *total = multiply_add(sum, scale, *total);
        else *total = sum * scale;
    } else {
        if (to.accumulates) *total += sum;
        else *total = sum;
    }
}

#if HAS_AMX
#define ADD_TILE(v, spare)                                              \
    load_tile(spare, p->columns[v] + word * WORD_STRIDE, WORD_STRIDE); \
    multiply_bfloat16_tiles(v, 4, spare)

INLINE void multiply_pairs(int rows, const struct pairs *p, int count, struct upcoming *u, struct destination to) {
    floats sums[AMX_ROWS][TILE_VECTORS] ALIGNED;
    zero_tile(0);
    zero_tile(1);
    zero_tile(2);
    zero_tile(3);
    for (; count; count--, p++)
        for (int64_t word = 0; word < p->words; word += BLOCK_WORDS) {
            load_tile(4, p->rows + word * 4, ROW_STRIDE);
            ADD_TILE(0, 6);
            ADD_TILE(1, 7);
            ADD_TILE(2, 6);
            ADD_TILE(3, 7);
            for (int i = 0; i < BLOCK_WORDS; i++) fetch_upcoming(u);
        }
    store_tile(0, &sums[0][0], sizeof sums[0]);
    store_tile(1, &sums[0][1], sizeof sums[0]);
    store_tile(2, &sums[0][2], sizeof sums[0]);
    store_tile(3, &sums[0][3], sizeof sums[0]);
    for (int row = 0; row < rows; row++) EACH_VECTOR store_sum(to, row, v, sums[row][v]);
}
#else
INLINE void sum_pairs(const int rows, const struct pairs *p, int count, struct upcoming *u, struct destination to) {
    floats sums[TILE_ROWS][TILE_VECTORS];
    EACH_ROW EACH_VECTOR sums[row][v] = splat(0);
    for (; count; count--, p++)
        for (int64_t word = 0, at = 0; word < p->words; word++, at += WORD_STRIDE) {
            words columns[TILE_VECTORS];
            EACH_VECTOR columns[v] = AT(words, p->columns[v] + at);
            fetch_upcoming(u);
            EACH_ROW {
                words pair = broadcast_word(p->rows + row * ROW_STRIDE + word * 4);
                EACH_VECTOR sums[row][v] = (PAIR_FORMAT == INT16 ? dot_int16 : dot_bfloat16)(sums[row][v], columns[v], pair);
            }
        }
    EACH_ROW EACH_VECTOR store_sum(to, row, v, sums[row][v]);
}

INLINE void multiply_pairs(int rows, const struct pairs *p, int count, struct upcoming *u, struct destination to) {
    WITH_CONSTANT_ROWS(rows, sum_pairs, p, count, u, to)
}
#endif

// Spreads the prefetching of `blocks` over all the tiles of `queries` queries. In both of attention's
// products, a tile multiplies as many words as a block has cache lines.
INLINE struct upcoming paced(const char *const *blocks, int64_t queries) {
    return (struct upcoming){blocks, 0, CEIL_DIV(CACHE_LINE, CEIL_DIV(queries, MOST_ROWS))};
}

INLINE floats scales_of(const char *const *blocks, int v, int64_t head_size) {
    return AT(floats, slot_scales(INT16, blocks[v * LANES / BLOCK], head_size) + v * LANES % BLOCK);
}

INLINE void fetch_scales(const struct span *span) {
    UNROLL for (int block = 0; block < SPAN_BLOCKS; block++) {
        __builtin_prefetch(slot_scales(INT16, span->values[block], span->head_size));
        __builtin_prefetch(slot_scales(INT16, span->next_keys[block], span->head_size));
    }
}

INLINE void weigh_in_int16(struct query *query, const struct span *span) {
    floats weights[TILE_VECTORS], total = splat(1e-30f);
    EACH_VECTOR weights[v] = query->scores[v] * scales_of(span->keys, v, span->head_size);
    soften(0, query, span, weights);
    EACH_VECTOR {
        // A slot that has not been written yet may hold any scale, even NaN.
        weights[v] = choose(weights[v] != 0, weights[v] * scales_of(span->values, v, span->head_size), splat(0));
        total += weights[v];
    }
    // The weights are scaled by their sum, so that the sum of the weighted values cannot overflow.
    const float sum = lane_sum(total), inverse = INT16_RANGE / sum;
    query->weight_scale = sum * (1.f / INT16_RANGE);
    EACH_VECTOR query->weights[v] = to_int16(weights[v] * inverse);
}

INLINE void weigh_in_bfloat16(struct query *query, const struct span *span) {
    floats weights[TILE_VECTORS];
    EACH_VECTOR weights[v] = query->scores[v];
    soften(1, query, span, weights);
    EACH_VECTOR query->weights[v] = to_halves((words)weights[v] >> 16);
}

// Scores the span's keys, and stores each query's softmax weights in 16 bits.
static NOINLINE void weigh_keys(struct query *queries, int64_t count, const struct span *span) {
    struct pairs keys = {.words = span->head_size / 2};
    struct upcoming values = paced(span->values, count);
    if (has_scales(PAIR_FORMAT)) fetch_scales(span);
    EACH_VECTOR keys.columns[v] = span->keys[v * LANES / BLOCK] + v * LANES % BLOCK * 4;
    EACH_TILE(first, rows, MOST_ROWS, count) {
        struct slots seen = seen_by(queries + first, rows, span);
        if (seen.first >= seen.last) continue;
        keys.rows = (const char *)queries[first].rounded;
        struct destination scores = {(char *)queries[first].scores, (char *)&queries[first].scale, TILE_VECTORS};
        multiply_pairs(rows, &keys, 1, &values, scores);
        for (struct query *query = queries + first; query < queries + first + rows; query++)
            (PAIR_FORMAT == INT16 ? weigh_in_int16 : weigh_in_bfloat16)(query, span);
    }
}

// Adds the span's weighted values to each query's output. Whole blocks are read, so kv_write.c keeps their
// unwritten slots finite.
static NOINLINE void add_values(struct query *queries, int64_t count, const struct span *span) {
    const int64_t size = span->head_size;
    struct upcoming keys = paced(span->next_keys, count);
    // Work on PANEL elements of the head at a time, so that those values stay in the L1 cache for all the
    // queries.
    for (int64_t i = 0; i < size; i += PANEL) {
        struct pairs values[SPAN_BLOCKS];
        for (int block = 0; block < SPAN_BLOCKS; block++) {
            values[block].words = BLOCK_WORDS;
            EACH_VECTOR values[block].columns[v] = span->values[block] + value_pair_offset(MIN(i + v * LANES, size - LANES), 0);
        }
        EACH_TILE(first, rows, MOST_ROWS, count) {
            struct slots seen = seen_by(queries + first, rows, span);
            if (seen.first >= seen.last) continue;
            for (int block = 0; block < SPAN_BLOCKS; block++)
                values[block].rows = (const char *)queries[first].weights + block * BLOCK * 2;
            int64_t first_block = seen.first / BLOCK, blocks = CEIL_DIV(seen.last, BLOCK) - first_block;
            struct destination output = {(char *)(queries[first].output + i), (char *)&queries[first].weight_scale, (size - i) / LANES, 1};
            multiply_pairs(rows, values + first_block, blocks, &keys, output);
        }
    }
}

void attend_in_pairs(struct query *queries, int64_t count, const struct span *span) {
    if (PAIR_FORMAT < 0) return;
    weigh_keys(queries, count, span);
    add_values(queries, count, span);
}
