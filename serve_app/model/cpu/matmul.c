// The matrix product x @ weight.T * scale + bias, accumulated and returned in float32.
//
// Each row is summed in the same order whatever other rows are present, so results do not depend on the
// batch. While one chunk of weights is multiplied, the next is prefetched at an even pace. A product
// therefore takes as long as the slower of its memory reads and its arithmetic, and not their sum.
#include "matmul_task.h"
#include "matmul_tile.h"

#define FEWEST_ROWS 192 // the smallest band into which rows are split to give the threads more tasks

// From these sizes on, a chunk is unpacked once into memory for all its tiles. With less work, it is
// cheaper for each tile to unpack the weights in registers.
#define WIDENS_FROM_ROWS (HAS_AMX ? 12 : IS_AMD_AVX512 ? INT32_MAX : 64) // int4, to bytes
#define RESTORES_FROM_TILES (IS_AMD_AVX512 ? 7 : 2)                      // bfloat16, to 16 bits

INLINE void multiply_tile(const int rows, const int format, const int is_lone, struct tile t) {
    tile_sums sums;
    begin_tile(rows, format, &t, sums);
    for (int64_t word = 0; word < t.length; word++, t.weights += PANEL) {
        if (!is_lone) fetch_upcoming_word(rows, format, &t, word);
        fetch_weights_ahead(t.weights, PANEL * 4, is_lone);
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

// Multiplies all the task's rows by the chunk of weights that `t` describes, and prefetches the chunk at
// `upcoming`. After the panel's final chunk, it also runs the epilogue.
static void multiply_chunk(const struct task *task, int64_t chunk, int is_final, struct tile t, const char *upcoming) {
    const struct operands *x = task->x;
    const struct matrix *m = x->m;
    const int64_t terms = terms_of(m), count = task->last - task->first;
    const int widens = m->format == INT4 && count >= WIDENS_FROM_ROWS;
    const int on_amx = HAS_AMX && (widens || has_dot(m->format)); // AMX takes all the rows in one call.
    const int64_t tiles = on_amx ? 1 : CEIL_DIV(count + is_compressed(m) * ROWS_LOST_TO_RESTORING, TILE_ROWS);
    const int64_t passes = tiles * (m->format == INT4 ? int4_passes(count) : 1);
    const int64_t word_bytes = is_compressed(m) ? PANEL * 3 + 1 : PANEL * 4;
    int reads_compressed = is_compressed(m);
    if (widens) widen_int4(m->has_offsets, &t, task->own->widened);
    if (on_amx && reads_compressed) {
        compressed_tile(0, &t, task->own->plain);
        t.weights = task->own->plain;
        reads_compressed = 0;
    }
    // A single pass over the weights reads without pause, so it prefetches only a short way ahead (pace 0).
    if (passes > 1 || on_amx) t.pace = CEIL_DIV(word_bytes, tiles);
    for (int64_t index = 0, row = task->first; index < tiles; index++) {
        int64_t rows = (task->last - row) / terms / (tiles - index) * terms; // The first tile is the smallest.
        int64_t at = chunk * x->count * terms + row;
        t.inputs = x->values + at * input_row_bytes(m->format);
        t.roundings = x->roundings + at;
        t.sums = task->own->sums + (row - task->first) * PANEL;
        t.upcoming = upcoming + index * t.length * t.pace;
        if (is_final) fetch_destinations(task, row / terms, (row + rows) / terms);
        if (!reads_compressed) {
            run_tile(m, rows, &t, widens ? task->own->widened : 0);
        } else if (tiles < RESTORES_FROM_TILES) {
            compressed_tile(rows, &t, 0);
        } else {
            compressed_tile(rows, &t, task->own->plain);
            t.weights = task->own->plain;
            reads_compressed = 0;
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

void multiply_operands(struct member *me, const struct operands *x, int64_t first_output, int64_t end_output,
                       const struct epilogue *epilogue, char *scratch) {
    int64_t terms = terms_of(x->m), first_panel = first_output / PANEL;
    int64_t panels = CEIL_DIV(end_output, PANEL) - first_panel;
    struct task task = {x, epilogue, (struct workspace *)scratch + me->number};
    const int64_t done = multiply_skinny(me, task, first_panel, panels);
    first_panel += done;
    panels -= done;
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
