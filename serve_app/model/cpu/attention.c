// Attention in float32 straight from the paged cache, a span of keys at a time with a running softmax.
#include "attention.h"

#define SPAN PANEL    // keys scored at once
#define MOST_QUERIES 48 // of one head, which share each span while it is in the cache
#define SPAN_BLOCKS (SPAN / BLOCK)

struct query {
    float rotated[MOST_HEAD_SIZE], output[MOST_HEAD_SIZE];
    floats total;        // of the weights so far, lane by lane
    float best;          // the highest score so far, which weights are relative to
    int32_t first, last; // it sees keys from `first` up to `last`
} __attribute__((aligned(CACHE_LINE)));

struct span {
    const char *keys[SPAN_BLOCKS], *values[SPAN_BLOCKS], *next_keys[SPAN_BLOCKS];
    int64_t start;       // the position of its first slot
    int64_t first, last; // the slots that hold real values
    int64_t head_size;
};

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
INLINE float soften(struct query *query, const struct span *span, floats scores[TILE_VECTORS]) {
    floats best = splat(query->best);
    EACH_VECTOR {
        ints position = LANE_NUMBERS + (int32_t)(span->start + v * LANES);
        ints seen = (position >= query->first) & (position < query->last);
        scores[v] = choose(seen, scores[v] / sqrtf(span->head_size), splat(-INFINITY));
        best = larger(best, scores[v]);
    }
    float highest = lane_max(best), shrink = exp_negative(splat(query->best - highest))[0];
    query->best = highest;
    query->total *= shrink;
    EACH_VECTOR query->total += scores[v] = exp_negative(scores[v] - highest);
    return shrink;
}

// Adds the weighted values to `vectors` vectors of each output, from element `i` on.
INLINE void gather(const int rows, const int format, const int vectors, struct query *queries,
                   const struct span *span, int64_t i, const float *weights, const float *shrink) {
    const int64_t size = format_bytes(format), stride = span->head_size * size;
    floats sums[TILE_ROWS][TILE_VECTORS];
    EACH_ROW EACH_VECTOR if (v < vectors)
        sums[row][v] = AT(floats, queries[row].output + i + v * LANES) * shrink[row];
    for (uint64_t slot = span->first; slot < (uint64_t)span->last; slot++) {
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

INLINE void attend_tile(const int rows, const int format, struct query *queries,
                        const struct span *span) {
    floats weights[TILE_ROWS][TILE_VECTORS];
    float shrink[TILE_ROWS];
    score(rows, format, queries, span, weights);
    if (format == INT8) scale_slots(rows, span->keys, span->head_size, weights);
    for (int row = 0; row < rows; row++) shrink[row] = soften(queries + row, span, weights[row]);
    if (format == INT8) scale_slots(rows, span->values, span->head_size, weights);
    int64_t i = 0;
    for (; i + PANEL <= span->head_size; i += PANEL)
        gather(rows, format, TILE_VECTORS, queries, span, i, (float *)weights, shrink);
    for (; i < span->head_size; i += LANES)
        gather(rows, format, 1, queries, span, i, (float *)weights, shrink);
}

#define TILE_FUNCTION(name, format)                                                                \
    static __attribute__((noinline)) void name(int rows, struct query *q, const struct span *span) { \
        WITH_CONSTANT_ROWS(rows, attend_tile, format, q, span)                                     \
    }
TILE_FUNCTION(float32_tile, FLOAT32)
TILE_FUNCTION(bfloat16_tile, BFLOAT16)
TILE_FUNCTION(float16_tile, FLOAT16)
TILE_FUNCTION(int8_tile, INT8)
static void (*const TILES[])(int, struct query *, const struct span *) = {
    [FLOAT32] = float32_tile, [BFLOAT16] = bfloat16_tile, [FLOAT16] = float16_tile, [INT8] = int8_tile};

struct task {
    const struct step *s;
    const struct layer *layer;
    int64_t sequence, head, token, count;
};

// Later queries' ranges never start or end before earlier ones'.
static void attend_ranges(const struct task *task, struct query *queries) {
    const struct step *s = task->s;
    const int64_t *table = s->block_tables + task->sequence * s->table_width;
    int64_t first = queries[0].first, last = queries[task->count - 1].last;
    struct span span = {.head_size = s->head_size};
    for (span.start = first / SPAN * SPAN; span.start < last && first < last; span.start += SPAN) {
        for (int64_t i = 0; i < SPAN_BLOCKS; i++) {
            int64_t index = span.start / BLOCK + i, final = (last - 1) / BLOCK;
            int64_t block = block_offset(s, table[MIN(MAX(index, first / BLOCK), final)], task->head);
            int64_t next = block_offset(s, table[MIN(index + SPAN_BLOCKS, final)], task->head);
            span.keys[i] = task->layer->keys + block;
            span.values[i] = task->layer->values + block;
            span.next_keys[i] = task->layer->keys + next;
        }
        for (int64_t row = 0; row < task->count; row += TILE_ROWS) {
            int rows = MIN(TILE_ROWS, task->count - row);
            span.first = MAX(queries[row].first - span.start, 0);
            span.last = MIN(queries[row + rows - 1].last - span.start, SPAN);
            if (span.first < span.last) TILES[s->format](rows, queries + row, &span);
        }
    }
}

// Aims the queries at the sinks, or else at the keys after them.
static void aim(const struct task *task, struct query *queries, int at_sinks) {
    const struct step *s = task->s;
    int64_t window = s->windows[task->sequence], sinks = window ? s->sinks : 0;
    int64_t both_ways = MIN(s->bidirectional[task->sequence], s->lengths[task->sequence]);
    for (int64_t row = 0; row < task->count; row++) {
        int64_t token = task->token + row, position = s->positions[token];
        int64_t last = MAX(position + 1, both_ways);
        queries[row].first = at_sinks || !window ? 0 : MAX(sinks, position - window + 1);
        queries[row].last = at_sinks ? MIN(sinks, last) : last;
        rotate(s, task->layer->fused + token * fused_width(s) + task->head * s->head_size,
               at_sinks ? MIN(position, s->context - 1) : position, queries[row].rotated);
    }
}

static void run(const struct task *task) {
    const struct step *s = task->s;
    struct query queries[MOST_QUERIES];
    for (int64_t row = 0; row < task->count; row++) {
        memset(queries[row].output, 0, s->head_size * sizeof(float));
        queries[row].total = splat(0);
        queries[row].best = -1e30f;
    }
    for (int at_sinks = s->windows[task->sequence] && s->sinks; at_sinks >= 0; at_sinks--) {
        aim(task, queries, at_sinks);
        attend_ranges(task, queries);
    }
    for (int64_t row = 0; row < task->count; row++) {
        float *to = task->layer->result + (task->token + row) * result_width(s) + task->head * s->head_size;
        float scale = 1 / lane_sum(queries[row].total);
        for (int64_t i = 0; i < s->head_size; i += LANES)
            AT(floats, to + i) = AT(floats, queries[row].output + i) * scale;
    }
}

// Head by head, so that a prefix which many sequences share is read from memory once.
void attend(const struct step *s, const struct layer *layer, int64_t *claimed) {
    int64_t number = 0, mine = __atomic_fetch_add(claimed, 1, __ATOMIC_RELAXED);
    for (int64_t head = 0; head < s->heads; head++)
        for (int64_t sequence = 0; sequence < s->sequences; sequence++) {
            int64_t end = s->starts[sequence + 1];
            for (int64_t token = s->starts[sequence]; token < end; token += MOST_QUERIES) {
                if (number++ != mine) continue;
                run(&(struct task){s, layer, sequence, head, token, MIN(MOST_QUERIES, end - token)});
                mine = __atomic_fetch_add(claimed, 1, __ATOMIC_RELAXED);
            }
        }
}
