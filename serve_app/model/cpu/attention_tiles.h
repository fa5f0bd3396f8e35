// Some queries against a span of keys: two matrix products around a running softmax.
#pragma once
#include "attention.h"

#define SPAN PANEL // keys scored at once
#define SPAN_BLOCKS (SPAN / BLOCK)
#define MOST_QUERIES 48 // of one head, which share each span while it is in the cache

struct query {
    float rotated[MOST_HEAD_SIZE], output[MOST_HEAD_SIZE];
    uint16_t rounded[MOST_HEAD_SIZE]; // `rotated` in bfloat16, for a cache in pairs
    floats total;                     // of the weights so far, lane by lane
    float best;                       // the highest score so far, which weights are relative to
    int32_t first, last;              // it sees keys from `first` up to `last`
} ALIGNED;

struct span {
    const char *keys[SPAN_BLOCKS], *values[SPAN_BLOCKS], *next_keys[SPAN_BLOCKS];
    int64_t start; // the position of its first slot
    int64_t head_size;
    float scale; // of the scores
};

INLINE int queries_in_tile(int format) { return HAS_AMX && in_pairs(format) ? AMX_ROWS : TILE_ROWS; }

// Later queries' ranges must never start or end before earlier ones'. A query's result does not
// depend on the others: a slot that only they see has a weight of zero.
void attend_span(int format, struct query *queries, int64_t count, const struct span *span);
