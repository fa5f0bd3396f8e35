// The matrix product's epilogue: it applies the scale and bias, and then stores the results, adds them to
// the residual stream, or passes them through GELU.
#include "matmul_task.h"

// The number of real outputs in the task's panel, and the number of those that skip the activation.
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

// Applies GELU to rows `first` up to `last`, and passes them to the next product. `values` has PANEL
// results for each row.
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

void finish_rows(const struct task *task, int64_t first, int64_t last, float *sums) {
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

// Prefetches the memory that the epilogue will write. Rows are too far apart for the hardware prefetcher.
void fetch_destinations(const struct task *task, int64_t first, int64_t last) {
    const struct epilogue *e = task->epilogue;
    const int64_t column = task->panel * PANEL, plain = plain_outputs(task);
    if (!plain && !e->activation->unrounded) return;
    for (int64_t row = first; row < last; row++) {
        const float *to = plain ? e->result + row * e->stride + column : unrounded_at(e->activation, row, column);
        UNROLL for (int i = 0; i < PANEL; i += CACHE_LINE / 4) __builtin_prefetch(to + i, 1);
    }
}
