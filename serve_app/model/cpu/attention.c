// Paged attention: divides a batch's queries into tasks for the threads, and walks each task's keys.
//
// A query visits its spans of keys in the same order whatever other queries are in its task, so its result
// does not depend on the batch.
#include "attention_tiles.h"

// The queries of one head for tokens `token` up to `token + count`. The tokens are part of one sequence, or
// belong to several sequences with a common prefix.
struct task {
    const struct step *s;
    const struct layer *layer;
    int64_t head, token, count, sequence, sequences;
    int64_t shared; // the length of the common prefix, if the task has several sequences
};

INLINE const int64_t *table_of(const struct step *s, int64_t sequence) {
    return s->block_tables + sequence * s->table_width;
}

// Finds the key blocks of the span at position `start`. Past the sequence's end, its last block is
// repeated.
static void find_keys(const struct task *task, int64_t sequence, int64_t head, int64_t start, const char **keys) {
    const struct step *s = task->s;
    for (int64_t i = 0; i < SPAN_BLOCKS; i++) {
        int64_t index = MIN(start / BLOCK + i, (s->lengths[sequence] - 1) / BLOCK);
        keys[i] = task->layer->keys + block_offset(s, table_of(s, sequence)[index], head);
    }
}

// Guesses which key blocks will be read after the span at `start`, so that they can be prefetched. Decoding
// is bound by memory, so a span must not begin with cache misses.
static void find_next_keys(const struct task *task, int64_t sequence, int64_t start, const char **keys) {
    const struct step *s = task->s;
    if (start + SPAN < s->lengths[sequence])
        find_keys(task, sequence, task->head, start + SPAN, keys);
    else if (sequence + 1 < s->sequences)
        find_keys(task, sequence + 1, task->head, sequence + 1 < task->sequence + task->sequences ? task->shared : 0, keys);
    else
        find_keys(task, 0, (task->head + 1) % s->heads, 0, keys);
}

// Runs attention for `queries` over the KV cache of `sequence`, each query within its own range of
// positions.
static void attend_ranges(const struct task *task, int64_t sequence, struct query *queries, int64_t count) {
    const struct step *s = task->s;
    const int64_t *table = table_of(s, sequence);
    int64_t first = queries[0].first, last = queries[count - 1].last;
    struct span span = {.head_size = s->head_size, .scale = 1 / sqrtf(s->head_size)};
    for (span.start = first / SPAN * SPAN; span.start < last && first < last; span.start += SPAN) {
        for (int64_t i = 0; i < SPAN_BLOCKS; i++) {
            int64_t index = MIN(MAX(span.start / BLOCK + i, first / BLOCK), (last - 1) / BLOCK);
            int64_t block = block_offset(s, table[index], task->head);
            span.keys[i] = task->layer->keys + block;
            span.values[i] = task->layer->values + block;
        }
        find_next_keys(task, sequence, span.start, span.next_keys);
        if (in_pairs(s->format)) attend_in_pairs(queries, count, &span);
        else attend_in_floats(s->format, queries, count, &span);
    }
}

// Applies the rotary embedding to the task's queries. The model was never trained on a key further away
// than its context, so `for_sinks` caps the queries' positions to keep the attention sinks within that
// distance.
static void load_queries(const struct task *task, struct query *queries, int for_sinks) {
    const struct step *s = task->s;
    for (int64_t token = task->token; token < task->token + task->count; token++, queries++) {
        int64_t position = for_sinks ? MIN(s->positions[token], s->context - 1) : s->positions[token];
        const float *query = task->layer->qkv + token * task->layer->qkv_stride + task->head * s->head_size;
        fetch_later_head(s, task->layer, query);
        rotate(s, query, position, queries->rotated);
        if (in_pairs(s->format)) queries->scale = round_for_pairs(queries->rotated, s->head_size, queries->rounded);
    }
}

// Runs attention for the task's queries in one sequence, over the positions from `from` up to `to` that
// their masks allow.
static void attend_sequence(const struct task *task, int64_t sequence, struct query *queries,
                            int64_t from, int64_t to, int64_t window) {
    const struct step *s = task->s;
    int64_t first = MAX(task->token, s->starts[sequence]);
    int64_t last = MIN(task->token + task->count, s->starts[sequence + 1]);
    int64_t both_ways = MIN(s->bidirectional[sequence], s->lengths[sequence]);
    queries += first - task->token;
    for (int64_t token = first; token < last; token++) {
        int64_t position = s->positions[token];
        queries[token - first].first = window ? MAX(from, position - window + 1) : from;
        queries[token - first].last = MIN(to, MAX(position + 1, both_ways));
    }
    attend_ranges(task, sequence, queries, last - first);
}

// Returns how many leading positions two sequences store in the same KV blocks and all their new tokens
// attend to, at most `limit` and rounded down to whole spans.
static int64_t common_prefix(const struct step *s, int64_t one, int64_t other, int64_t limit) {
    if (s->windows[one] || s->windows[other]) return 0;
    limit = MIN(limit, MIN(s->positions[s->starts[one]], s->positions[s->starts[other]]));
    int64_t blocks = 0;
    while (blocks < limit / BLOCK && table_of(s, one)[blocks] == table_of(s, other)[blocks]) blocks++;
    return blocks * BLOCK / SPAN * SPAN;
}

// Runs attention over the common prefix for all the task's queries at once. Beams, `n` choices and requests
// with a cached prefix thus read their shared blocks only once.
static void attend_common_prefix(const struct task *task, struct query *queries) {
    for (int64_t row = 0; row < task->count; row++) {
        queries[row].first = 0;
        queries[row].last = task->shared;
    }
    attend_ranges(task, task->sequence, queries, task->count);
}

static void run(struct task *task) {
    const struct step *s = task->s;
    task->shared = task->sequences > 1 ? INT32_MAX : 0;
    for (int64_t other = 1; other < task->sequences; other++)
        task->shared = common_prefix(s, task->sequence, task->sequence + other, task->shared);
    struct query queries[MOST_QUERIES];
    for (int64_t row = 0; row < task->count; row++) {
        memset(queries[row].output, 0, s->head_size * sizeof(float));
        queries[row].total = splat(0);
        queries[row].reference = -1e30f;
    }
    int64_t window = s->windows[task->sequence], sinks = window ? s->sinks : 0;
    if (sinks) {
        load_queries(task, queries, 1);
        attend_sequence(task, task->sequence, queries, 0, sinks, 0);
    }
    load_queries(task, queries, 0);
    attend_common_prefix(task, queries);
    for (int64_t sequence = task->sequence; sequence < task->sequence + task->sequences; sequence++)
        attend_sequence(task, sequence, queries, sinks + task->shared, INT32_MAX, window);
    for (int64_t row = 0; row < task->count; row++) {
        float *to = task->layer->result + (task->token + row) * result_width(s) + task->head * s->head_size;
        float scale = 1 / lane_sum(queries[row].total);
        for (int64_t i = 0; i < s->head_size; i += LANES)
            AT(floats, to + i) = AT(floats, queries[row].output + i) * scale;
    }
}

// Turns `task` into the next task of the same head. Returns 0 if no tokens are left.
static int advance(struct task *task) {
    const struct step *s = task->s;
    task->token += task->count;
    if (task->token == s->tokens) return 0;
    while (s->starts[task->sequence + 1] <= task->token) task->sequence++;
    int64_t last = task->sequence + 1;
    while (last < s->sequences && s->starts[last + 1] - task->token <= queries_in_tile(s->format) &&
           common_prefix(s, task->sequence, last, SPAN))
        last++;
    task->sequences = last - task->sequence;
    task->count = MIN(MOST_QUERIES, s->starts[last] - task->token);
    return 1;
}

int64_t pair_format(void) { return PAIR_FORMAT; }

// Tasks are ordered by head, so that a prefix which many sequences share stays in the processor's cache.
void attend(struct member *me, const struct step *s, const struct layer *layer) {
#if HAS_AMX
    static const struct tile_shapes shapes = TILE_SHAPES(BLOCK / 2);
    configure_tiles(shapes);
#endif
    int64_t per_head = 0, reached = 0;
    for (struct task counted = {s}; advance(&counted);) per_head++;
    struct task task = {.head = -1};
    EACH_TASK(me, number, s->heads * per_head) {
        if (number / per_head != task.head || number < reached) {
            task = (struct task){s, layer, number / per_head};
            reached = task.head * per_head;
        }
        for (; reached <= number; reached++) advance(&task);
        run(&task);
    }
}
