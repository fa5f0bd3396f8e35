// Matrix products of very few rows, which are bound by reading the weights.
//
// The hardware prefetcher runs only a limited distance ahead of each stream of addresses. So these kernels
// multiply several panels at once, a cache line of each in turn. Each row is summed in the same order as in
// the other kernels.
#include "matmul_int4.h"
#include "matmul_task.h"
#include "matmul_tile.h"

#define SKINNY_PANELS 4
#define EACH_PANEL UNROLL for (int p = 0; p < SKINNY_PANELS; p++)
#define FEWEST_TASKS 4 // for each thread; with fewer, threads would idle while the last tasks finish

// The most rows that these kernels take, since with more the sums spill from the registers. Only AVX2
// builds use them: a Zen 5 with AVX-512 gains nothing, and Arm has not been timed.
INLINE int64_t most_skinny_rows(int format) { return LANES != 8 ? 0 : format == INT8 ? 3 : 2; }

// The prefetch distance. If it were much longer, software prefetches would replace the hardware
// prefetcher's, of which more can be in flight.
#define NEAR_BYTES 384
INLINE void fetch_near(const void *from, int bytes) { fetch_ahead(from, NEAR_BYTES, bytes, 0); }

INLINE void multiply_words(const int rows, const int format, const struct tile *t) {
    tile_sums sums[SKINNY_PANELS];
    EACH_PANEL begin_tile(rows, format, t, sums[p]);
    for (int64_t word = 0; word < t->length; word++)
        EACH_PANEL {
            const uint32_t *weights = t[p].weights + word * PANEL;
            fetch_near(weights, PANEL * 4);
            multiply_word(rows, format, weights, t->inputs, word, sums[p]);
        }
    EACH_PANEL end_tile(rows, format, t + p, sums[p]);
}

INLINE void multiply_units(const int rows, const struct tile *t) {
    const struct compressed_chunk *chunks[SKINNY_PANELS];
    const words *from[SKINNY_PANELS];
    tile_sums sums[SKINNY_PANELS];
    EACH_PANEL {
        chunks[p] = (const struct compressed_chunk *)t[p].weights;
        from[p] = (const words *)chunks[p]->units;
        begin_tile(rows, BFLOAT16, t, sums[p]);
    }
    for (uint64_t number = 0; number < (uint64_t)t->length / UNIT_WORDS; number++)
        EACH_PANEL {
            unit weights;
            fetch_near(from[p], (UNIT_VECTORS - 1) * sizeof(words));
            if (is_plain_unit(chunks[p], number)) {
                UNROLL for (int v = 0; v < UNIT_VECTORS; v++) weights[v] = *from[p]++;
            } else {
                decode(rows, from[p], broadcast_word(&chunks[p]->base), weights);
                from[p] += UNIT_VECTORS - 1;
            }
            UNROLL for (int word = 0; word < UNIT_WORDS; word++)
                multiply_word(rows, BFLOAT16, (const uint32_t *)(weights + word * TILE_VECTORS), t->inputs,
                              number * UNIT_WORDS + word, sums[p]);
        }
    EACH_PANEL end_tile(rows, BFLOAT16, t + p, sums[p]);
}

INLINE void multiply_groups(const int rows, const int has_offsets, const struct tile *t) {
    const struct grouped_input *inputs = (const struct grouped_input *)t->inputs;
    const int64_t stride = group_bytes(has_offsets), groups = groups_in(t, has_offsets);
    if (t->fresh) EACH_PANEL memset(t[p].sums, 0, rows * PANEL * sizeof(float));
    for (int64_t group = 0; group < groups; group++) {
        const char *weights[SKINNY_PANELS];
        ints sums[SKINNY_PANELS][TILE_ROWS][TILE_VECTORS];
        EACH_PANEL {
            weights[p] = (const char *)t[p].weights + group * stride;
            EACH_ROW EACH_VECTOR sums[p][row][v] = (ints){0} + inputs[row].roundings[group].offset;
        }
        UNROLL for (int word = 0; word < GROUP_WORDS; word++) EACH_PANEL {
            fetch_near(weights[p] + word * PANEL * 4, PANEL * 4);
            UNROLL for (int high = 0; high < 2; high++) EACH_ROW {
                words input = broadcast_word(inputs[row].values + group * GROUP + (high * GROUP_WORDS + word) * 4);
                EACH_VECTOR sums[p][row][v] = add_products(sums[p][row][v], levels_of(weights[p], word, high, v), input);
            }
        }
        EACH_PANEL fetch_near(weights[p] + GROUP_WORDS * PANEL * 4, stride - GROUP_WORDS * PANEL * 4);
        EACH_PANEL EACH_VECTOR {
            floats scale = scale_of(weights[p], v), offset = has_offsets ? offset_of(weights[p], v) : splat(0);
            EACH_ROW {
                floats *total = (floats *)(t[p].sums + row * PANEL) + v;
                *total = add_group(has_offsets, *total, whole_sum(sums[p][row][v]), scale, offset, inputs + row, group);
            }
        }
    }
}

// The test of `rows` is constant, so no kernel is compiled for more rows than its format allows.
INLINE int is_case(const int rows, const struct matrix *m, const int format) {
    return rows <= most_skinny_rows(format) && m->format == format;
}

INLINE void multiply_rows(const int rows, const struct matrix *m, const struct tile *t) {
    if (is_case(rows, m, FLOAT32)) multiply_words(rows, FLOAT32, t);
    else if (is_case(rows, m, FLOAT16)) multiply_words(rows, FLOAT16, t);
    else if (is_case(rows, m, INT8)) multiply_words(rows, INT8, t);
    else if (is_case(rows, m, BFLOAT16)) multiply_units(rows, t);
    else if (is_case(rows, m, INT4) && m->has_offsets) multiply_groups(rows, 1, t);
    else if (is_case(rows, m, INT4)) multiply_groups(rows, 0, t);
}

static NOINLINE void skinny_tiles(const struct matrix *m, int rows, const struct tile t[SKINNY_PANELS]) {
    WITH_CONSTANT_ROWS(rows, multiply_rows, m, t)
}

// Multiplies SKINNY_PANELS panels: the task's own, and those after it at intervals of `apart`. Each panel
// is followed in memory by the next task's, so the streams of reads continue from task to task.
static void multiply_panels(struct task task, int64_t apart) {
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

int64_t multiply_skinny(struct member *me, struct task task, int64_t first_panel, int64_t panels) {
    const struct matrix *m = task.x->m;
    const int64_t rows = task.x->count * terms_of(m), tasks = panels / SKINNY_PANELS;
    if (!m->packed || !rows || rows > most_skinny_rows(m->format) || tasks < me->threads * FEWEST_TASKS) return 0;
    EACH_TASK(me, number, tasks) {
        task.panel = first_panel + number;
        multiply_panels(task, tasks);
    }
    return tasks * SKINNY_PANELS;
}
