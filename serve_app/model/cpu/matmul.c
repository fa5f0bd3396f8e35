// x @ weight.T * scale + bias, summed and returned in float32.
//
// Each row's sums are taken in the same order whatever its neighbours, so results do not depend
// on the batch. While one chunk of weights is multiplied, the next is fetched at an even pace:
// a product takes the longer of its reading and its arithmetic, not their sum.
#include "compressed.h"
#include "matmul_tile.h"

#define MOST_ROWS 576 // whose running sums stay in the second-level cache
#define FEWEST_ROWS 192 // of a band that is cut to give the threads more tasks
#define FEWEST_SKINNY_TASKS 4 // for each thread, or some would idle while the last ones end
#define WIDENS_FROM_ROWS (HAS_AMX ? 12 : 64) // fewer do not repay widening int4 to bytes

INLINE void multiply_tile(const int rows, const int format, const int is_lone, struct tile t) {
    tile_sums sums;
    begin_tile(rows, format, &t, sums);
    for (int64_t word = 0; word < t.length; word++, t.weights += PANEL) {
        if (is_lone) {
            fetch_ahead(t.weights, PANEL * 4, 1);
        } else {
            fetch_upcoming_word(rows, format, &t, word);
            fetch_ahead(t.weights, PANEL * 4, 0);
        }
        multiply_word(rows, format, t.weights, t.inputs, word, sums);
    }
    end_tile(rows, format, &t, sums);
}

#define TILE_FUNCTION(name, format)                                \
    static NOINLINE void name(int64_t rows, const struct tile *t) { \
        if (HAS_AMX && has_dot(format)) {                          \
            amx_tile(rows, format, t);                             \
        } else if (t->pace) {                                      \
            WITH_CONSTANT_ROWS(rows, multiply_tile, format, 0, *t) \
        } else {                                                   \
            WITH_CONSTANT_ROWS(rows, multiply_tile, format, 1, *t) \
        }                                                          \
    }
TILE_FUNCTION(float32_tile, FLOAT32)
TILE_FUNCTION(bfloat16_tile, BFLOAT16)
TILE_FUNCTION(float16_tile, FLOAT16)
TILE_FUNCTION(int8_tile, INT8)

// Each thread's own memory.
struct workspace {
    uint32_t plain[CHUNK_WORDS * PANEL]; // a chunk of weights that are stored compressed, or not packed
    struct widened_group widened[CHUNK_GROUPS];
    float sums[MOST_ROWS * PANEL];
};

// Some rows, counting every term, by one panel.
struct task {
    const struct operands *x;
    const struct epilogue *epilogue;
    struct workspace *own;
    int64_t panel, first, last;
    int64_t following; // the panel that this thread is likely to take next
};

// How many of the panel's outputs there are, and how many of those come before the activated ones.
INLINE int64_t present_outputs(const struct task *task) { return MIN(PANEL, task->x->m->outputs - task->panel * PANEL); }
INLINE int64_t plain_outputs(const struct task *task) {
    const struct activation *a = task->epilogue->activation;
    return a ? MAX(0, MIN(PANEL, a->first - task->panel * PANEL)) : present_outputs(task);
}

INLINE void copy_vectors(const float *from, int64_t count, float *to) {
    EACH_VECTOR if (v * LANES < count) AT(floats, to + v * LANES) = AT(floats, from + v * LANES);
}

INLINE void store_outputs(const struct epilogue *e, int64_t row, int64_t column, int64_t count, const float *values) {
    float *to = e->result + row * e->stride + column;
    if (e->accumulates)
        for (int64_t i = 0; i < count; i += LANES) AT(floats, to + i) += AT(floats, values + i);
    else if (count == PANEL)
        copy_vectors(values, PANEL, to);
    else
        memcpy(to, values, count * sizeof(float));
}

INLINE float *unrounded_at(const struct activation *a, int64_t row, int64_t column) {
    return a->unrounded + row * a->next->m->inputs + a->next_first + column - a->first;
}

// Rows `first` up to `last` have their results in `values`, a panel's worth each.
INLINE void activate_rows(const struct task *task, int64_t first, int64_t last, float *values) {
    const struct activation *a = task->epilogue->activation;
    const int64_t plain = plain_outputs(task), count = present_outputs(task) - plain;
    const int64_t column = task->panel * PANEL + plain;
    if (!count) return;
    gelu(values, (last - first) * PANEL, a->tanh_form, values);
    for (int64_t row = first; row < last; row++, values += PANEL)
        if (a->unrounded) copy_vectors(values + plain, count, unrounded_at(a, row, column));
        else prepare_inputs(a->next, row, a->next_first + column - a->first, count, values + plain);
}

static NOINLINE void finish_rows(const struct task *task, int64_t first, int64_t last, float *sums) {
    const struct matrix *m = task->x->m;
    const int64_t terms = terms_of(m), column = task->panel * PANEL, plain = plain_outputs(task);
    for (int64_t row = 0; row < last - first; row++) {
        floats *values = (floats *)sums + row * TILE_VECTORS;
        EACH_VECTOR {
            floats sum = AT(floats, sums + row * terms * PANEL + v * LANES);
            if (terms == 2) sum += AT(floats, sums + (row * terms + 1) * PANEL + v * LANES);
            floats bias = AT(floats, m->bias + column + v * LANES);
            if (m->scale) values[v] = multiply_add_lanes(sum, AT(floats, m->scale + column + v * LANES), bias);
            else values[v] = sum + bias;
        }
        if (plain) store_outputs(task->epilogue, first + row, column, plain, (float *)values);
    }
    activate_rows(task, first, last, sums);
}

// Rows lie far apart, so the processor would not see these writes coming.
static NOINLINE void fetch_destinations(const struct task *task, int64_t first, int64_t last) {
    const struct epilogue *e = task->epilogue;
    const int64_t column = task->panel * PANEL, plain = plain_outputs(task);
    if (!plain && !e->activation->unrounded) return;
    for (int64_t row = first; row < last; row++) {
        const float *to = plain ? e->result + row * e->stride + column : unrounded_at(e->activation, row, column);
        UNROLL for (int i = 0; i < PANEL; i += CACHE_LINE / 4) __builtin_prefetch(to + i, 1);
    }
}

// They have left the caches since the last step, and the epilogue would wait for them.
INLINE void fetch_bias_and_scale(const struct matrix *m, int64_t panel) {
    UNROLL for (int i = 0; i < PANEL; i += CACHE_LINE / 4) {
        PREFETCH(m->bias + panel * PANEL + i);
        if (m->scale) PREFETCH(m->scale + panel * PANEL + i);
    }
}

static void run_tile(const struct matrix *m, int64_t rows, const struct tile *t,
                     const struct widened_group *widened) {
    if (m->format == FLOAT32) float32_tile(rows, t);
    else if (m->format == BFLOAT16) bfloat16_tile(rows, t);
    else if (m->format == FLOAT16) float16_tile(rows, t);
    else if (m->format == INT8) int8_tile(rows, t);
    else if (!widened) int4_tile(rows, m->has_offsets, t);
    else if (HAS_AMX) amx_int4_tile(rows, m->has_offsets, t, widened);
    else widened_int4_tile(rows, m->has_offsets, t, widened);
}

INLINE const char *panel_start(const struct matrix *m, int64_t panel) {
    if (is_compressed(m)) return m->weight + ((const int64_t *)m->weight)[panel];
    return m->weight + panel * padded_words(m) * PANEL * 4;
}

INLINE int64_t stored_bytes(const struct matrix *m, const struct tile *t) {
    return is_compressed(m) ? ((const struct compressed_chunk *)t->weights)->bytes : t->length * PANEL * 4;
}

// All the task's rows by one chunk. `t` has that chunk's fields, and `upcoming` is the one to fetch meanwhile.
static void multiply_chunk(const struct task *task, int64_t chunk, int is_final, struct tile t, const char *upcoming) {
    const struct operands *x = task->x;
    const struct matrix *m = x->m;
    const int64_t terms = terms_of(m), count = task->last - task->first;
    const int widens = m->format == INT4 && count >= WIDENS_FROM_ROWS;
    const int on_amx = HAS_AMX && (widens || has_dot(m->format)); // which takes all the rows in one call
    const int64_t tiles = on_amx ? 1 : CEIL_DIV(count + is_compressed(m) * ROWS_LOST_TO_RESTORING, TILE_ROWS);
    const int64_t passes = tiles * (m->format == INT4 ? int4_passes(count) : 1);
    const int64_t word_bytes = is_compressed(m) ? PANEL * 3 + 1 : PANEL * 4;
    if (widens) widen_int4(m->has_offsets, &t, task->own->widened);
    if (on_amx && is_compressed(m)) {
        compressed_tile(0, &t, task->own->plain);
        t.weights = task->own->plain;
    }
    // A lone pass reads without pause, and looks only a little way ahead.
    if (passes > 1 || on_amx) t.pace = CEIL_DIV(word_bytes, tiles);
    for (int64_t index = 0, row = task->first; index < tiles; index++) {
        int64_t rows = (task->last - row) / terms / (tiles - index) * terms; // the first has the fewest
        int64_t at = chunk * x->count * terms + row;
        t.inputs = x->values + at * input_row_bytes(m->format);
        t.roundings = x->roundings + at;
        t.sums = task->own->sums + (row - task->first) * PANEL;
        t.upcoming = upcoming + index * t.length * t.pace;
        if (is_final) fetch_destinations(task, row / terms, (row + rows) / terms);
        if (!index && !on_amx && is_compressed(m)) {
            compressed_tile(rows, &t, tiles > 1 ? task->own->plain : 0);
            t.weights = task->own->plain;
        } else {
            run_tile(m, rows, &t, widens ? task->own->widened : 0);
        }
        if (is_final) finish_rows(task, row / terms, (row + rows) / terms, t.sums);
        row += rows;
    }
}

static void multiply_panel(const struct task *task) {
    const struct matrix *m = task->x->m;
    const int64_t length = padded_words(m);
    const char *next = m->packed ? panel_start(m, task->panel) : (const char *)task->own->plain;
    fetch_bias_and_scale(m, task->panel);
    for (int64_t word = 0, chunk = 0; word < length; word += chunk_words(m), chunk++) {
        struct tile t = {.length = MIN(chunk_words(m), length - word), .fresh = !word};
        int is_final = word + t.length == length;
        if (m->packed) {
            t.weights = (const uint32_t *)next;
            next += stored_bytes(m, &t);
            if (is_final) next = panel_start(m, task->following);
        } else {
            t.weights = task->own->plain;
            pack_chunk(m, task->panel, word, t.length, task->own->plain);
        }
        multiply_chunk(task, chunk, is_final, t, next);
    }
}

// The task's panel and those that follow it at intervals of `apart`. Each stream runs on into the next task's.
static void multiply_skinny(struct task task, int64_t apart) {
    const struct operands *x = task.x;
    const struct matrix *m = x->m;
    const int64_t length = padded_words(m), rows = x->count * terms_of(m);
    struct tile t[SKINNY_PANELS];
    for (int p = 0; p < SKINNY_PANELS; p++) {
        t[p] = (struct tile){.weights = (const uint32_t *)panel_start(m, task.panel + p * apart)};
        t[p].sums = task.own->sums + p * rows * PANEL;
        fetch_bias_and_scale(m, task.panel + p * apart);
    }
    for (int64_t word = 0, chunk = 0; word < length; word += chunk_words(m), chunk++) {
        for (int p = 0; p < SKINNY_PANELS; p++) {
            if (word) t[p].weights += stored_bytes(m, t + p) / 4;
            t[p].inputs = x->values + chunk * rows * input_row_bytes(m->format);
            t[p].roundings = x->roundings + chunk * rows;
            t[p].length = MIN(chunk_words(m), length - word);
            t[p].fresh = !word;
        }
        skinny_tiles(m, rows, t);
    }
    for (int p = 0; p < SKINNY_PANELS; p++, task.panel += apart) finish_rows(&task, 0, x->count, t[p].sums);
}

INLINE int64_t skinny_tasks(const struct operands *x, int64_t panels, int64_t threads) {
    const int64_t tasks = panels / SKINNY_PANELS;
    if (!x->m->packed || x->count * terms_of(x->m) > most_skinny_rows(x->m->format)) return 0;
    return tasks >= threads * FEWEST_SKINNY_TASKS ? tasks : 0;
}

void multiply_operands(struct member *me, const struct operands *x, int64_t first_output, int64_t end_output,
                       const struct epilogue *epilogue, char *scratch) {
    int64_t terms = terms_of(x->m), first_panel = first_output / PANEL;
    int64_t panels = CEIL_DIV(end_output, PANEL) - first_panel;
    struct task task = {x, epilogue, (struct workspace *)scratch + me->number};
    const int64_t skinny = skinny_tasks(x, panels, me->threads);
    if (skinny) {
        EACH_TASK(me, number, skinny) {
            task.panel = first_panel + number;
            multiply_skinny(task, skinny);
        }
        first_panel += skinny * SKINNY_PANELS;
        panels -= skinny * SKINNY_PANELS;
    }
    int64_t bands = MAX(CEIL_DIV(x->count, MOST_ROWS / terms), MIN(me->threads, x->count / FEWEST_ROWS));
    EACH_TASK(me, number, bands * panels) {
        int64_t band = number / panels;
        task.panel = first_panel + number % panels;
        task.following = first_panel + (number + 1) % panels;
        task.first = x->count * band / bands * terms;
        task.last = x->count * (band + 1) / bands * terms;
        multiply_panel(&task);
    }
}

struct product {
    struct operands x;
    struct epilogue epilogue;
    const float *rows;
    char *scratch;
};

static void run_product(struct member *me, const void *context) {
    const struct product *p = context;
    prepare_rows(me, &p->x, p->rows, p->x.m->inputs);
    multiply_operands(me, &p->x, 0, p->x.m->outputs, &p->epilogue, p->scratch);
}

void multiply(const struct matrix *m, const float *x, int64_t count, float *result, char *scratch,
              int64_t threads) {
    struct operands operands = operands_at(m, count, scratch + threads * thread_bytes());
    run_team(run_product, &(struct product){operands, {result, m->outputs}, x, scratch}, threads);
}

int64_t thread_bytes(void) { return sizeof(struct workspace); }
int64_t panel_width(void) { return PANEL; }
int64_t may_use_tiles(void) { return request_tiles(); }

const char *instruction_name(int64_t format) {
    if (!has_dot(format == INT4 ? INT8 : format)) return "vector";
    if (HAS_AMX) return "AMX";
    if (LANES == 4) return "NEON dot product";
    return format == BFLOAT16 ? "AVX512-BF16" : "VNNI";
}
