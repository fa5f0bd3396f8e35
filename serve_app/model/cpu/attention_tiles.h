// Attention for a tile of queries over one span of keys: two matrix products around an online softmax.
#pragma once
#include "attention.h"

#define SPAN PANEL // the number of keys that are scored at once
#define SPAN_BLOCKS (SPAN / BLOCK)
#define MOST_QUERIES 48 // in one task; they all use a span while it is in the processor's cache

// One query of one head, with the state of its online softmax.
struct query {
    float rotated[MOST_HEAD_SIZE], output[MOST_HEAD_SIZE];
    uint16_t rounded[MOST_HEAD_SIZE]; // `rotated` in 16 bits, for a cache in pairs
    floats scores[TILE_VECTORS];      // the current span's scores, for a cache in pairs
    halves weights[TILE_VECTORS];     // the current span's softmax weights, for a cache in pairs
    float scale, weight_scale;        // the scales of `rounded` and `weights`, for an int16 cache
    floats total;                     // the sum of the softmax weights so far, for each lane
    float reference;                  // the score that has a weight of 1
    int32_t first, last;              // the query attends to positions `first` up to `last`
    char padding[CACHE_LINE];         // keeps neighbouring queries from competing for the same cache sets
} ALIGNED;

// SPAN consecutive positions of one head in the KV cache.
struct span {
    const char *keys[SPAN_BLOCKS], *values[SPAN_BLOCKS], *next_keys[SPAN_BLOCKS];
    int64_t start; // the position of the span's first slot
    int64_t head_size;
    float scale; // the softmax scale, 1 / sqrt(head_size)
};

INLINE int queries_in_tile(int format) { return HAS_AMX && in_pairs(format) ? AMX_ROWS : TILE_ROWS; }

#define EACH_TILE(first, rows, size, count) \
    for (int64_t first = 0, rows; (rows = MIN(size, count - first)) > 0; first += size)

// The range of a span's slots that at least one query of a tile attends to.
struct slots {
    int64_t first, last;
};

INLINE struct slots seen_by(const struct query *queries, int rows, const struct span *span) {
    return (struct slots){MAX(queries[0].first - span->start, 0), MIN(queries[rows - 1].last - span->start, SPAN)};
}

// How far a score may exceed a query's reference before the output is rescaled. As in FlashAttention-4,
// this makes rescaling rare.
#define HEADROOM 5.f

INLINE void raise_reference(struct query *query, const struct span *span, float highest) {
    floats shrink = exponential(splat((query->reference - highest) * span->scale));
    for (int64_t i = 0; i < span->head_size; i += LANES) AT(floats, query->output + i) *= shrink;
    query->total *= shrink;
    query->reference = highest;
    MEMORY_BARRIER(); // Without this, GCC might fuse these products with later sums for some row counts only.
}

// One step of the online softmax: masks a span's scores and turns them into weights, in place.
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

// These add one span's contribution to each query's output. The queries' `first` and `last` must both be
// non-decreasing. A query's result does not depend on the other queries, since a slot outside its own range
// gets a weight of zero.
void attend_in_floats(int format, struct query *queries, int64_t count, const struct span *span);
void attend_in_pairs(struct query *queries, int64_t count, const struct span *span);
