// Some queries against a span of keys: two matrix products around a running softmax.
#pragma once
#include "attention.h"

#define SPAN PANEL // keys scored at once
#define SPAN_BLOCKS (SPAN / BLOCK)
#define MOST_QUERIES 48 // of one head, which share each span while it is in the cache

struct query {
    float rotated[MOST_HEAD_SIZE], output[MOST_HEAD_SIZE];
    uint16_t rounded[MOST_HEAD_SIZE]; // `rotated` in 16 bits, for a cache in pairs
    floats scores[TILE_VECTORS];      // for such a cache too: this span's scores,
    halves weights[TILE_VECTORS];     // and its weights
    float scale, weight_scale;        // in int16, of `rounded` and of `weights`
    floats total;                     // of the weights so far, lane by lane
    float reference;                  // the score that has a weight of 1
    int32_t first, last;              // it sees keys from `first` up to `last`
    char padding[CACHE_LINE];         // or neighbours' fields would compete for the same cache sets
} ALIGNED;

struct span {
    const char *keys[SPAN_BLOCKS], *values[SPAN_BLOCKS], *next_keys[SPAN_BLOCKS];
    int64_t start; // the position of its first slot
    int64_t head_size;
    float scale; // of the scores
};

INLINE int queries_in_tile(int format) { return HAS_AMX && in_pairs(format) ? AMX_ROWS : TILE_ROWS; }

#define EACH_TILE(first, rows, size, count) \
    for (int64_t first = 0, rows; (rows = MIN(size, count - first)) > 0; first += size)

// The slots of a span that some query of a tile sees.
struct slots {
    int64_t first, last;
};

INLINE struct slots seen_by(const struct query *queries, int rows, const struct span *span) {
    return (struct slots){MAX(queries[0].first - span->start, 0), MIN(queries[rows - 1].last - span->start, SPAN)};
}

// A score may pass the reference by this much, as in FlashAttention-4, so outputs are seldom rescaled.
#define HEADROOM 5.f

INLINE void raise_reference(struct query *query, const struct span *span, float highest) {
    floats shrink = exponential(splat((query->reference - highest) * span->scale));
    for (int64_t i = 0; i < span->head_size; i += LANES) AT(floats, query->output + i) *= shrink;
    query->total *= shrink;
    query->reference = highest;
    MEMORY_BARRIER(); // or GCC might fuse these products with later sums, for some numbers of rows
}

// The running softmax: turns a span's scores into weights.
INLINE void soften(const int in_bfloat16, struct query *query, const struct span *span, floats scores[TILE_VECTORS]) {
    if (query->first > span->start || query->last < span->start + SPAN)
        EACH_VECTOR {
            ints position = LANE_NUMBERS + (int32_t)(span->start + v * LANES);
            scores[v] = choose((position >= query->first) & (position < query->last), scores[v], splat(-INFINITY));
        }
    floats highest = splat(query->reference), total = splat(0);
    EACH_VECTOR highest = larger(scores[v], highest);
    if (any((highest - query->reference) * span->scale > HEADROOM)) raise_reference(query, span, lane_max(highest));
    EACH_VECTOR {
        scores[v] = exponential((scores[v] - query->reference) * span->scale);
        if (in_bfloat16) scores[v] = (floats)(((words)scores[v] + 0x8000) & 0xffff0000);
        total += scores[v];
    }
    query->total += total;
}

// Later queries' ranges must never start or end before earlier ones'. A query's result does not
// depend on the others: a slot that only they see has a weight of zero.
void attend_in_floats(int format, struct query *queries, int64_t count, const struct span *span);
void attend_in_pairs(struct query *queries, int64_t count, const struct span *span);
