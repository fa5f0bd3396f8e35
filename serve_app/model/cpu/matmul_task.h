// A task of a matrix product, which is the unit of work that a thread claims.
#pragma once
#include "compressed.h"

#define MOST_ROWS 576 // the most rows in a task, so that their sums stay in the L2 cache

// The scratch memory of one thread.
struct workspace {
    uint32_t plain[CHUNK_WORDS * PANEL]; // one chunk of weights, after decompressing or packing it
    struct widened_group widened[CHUNK_GROUPS];
    float sums[MOST_ROWS * PANEL];
};

// Input rows `first` up to `last` multiplied by one panel. Each term of a row counts as a row.
struct task {
    const struct operands *x;
    const struct epilogue *epilogue;
    struct workspace *own;
    int64_t panel, first, last;
    int64_t following; // the panel that this thread is likely to take next
};

INLINE const char *panel_start(const struct matrix *m, int64_t panel) {
    if (is_compressed(m)) return m->weight + ((const int64_t *)m->weight)[panel];
    return m->weight + panel * padded_words(m) * PANEL * 4;
}

INLINE int64_t stored_bytes(const struct matrix *m, const struct tile *t) {
    return is_compressed(m) ? ((const struct compressed_chunk *)t->weights)->bytes : t->length * PANEL * 4;
}

// Prefetches a panel's bias and scale, which have left the caches since the last step and would stall the
// epilogue.
INLINE void fetch_bias_and_scale(const struct matrix *m, int64_t panel) {
    UNROLL for (int i = 0; i < PANEL; i += CACHE_LINE / 4) {
        PREFETCH(m->bias + panel * PANEL + i);
        if (m->scale) PREFETCH(m->scale + panel * PANEL + i);
    }
}

// Runs the epilogue for rows `first` up to `last`, and overwrites their `sums`.
void finish_rows(const struct task *task, int64_t first, int64_t last, float *sums);
void fetch_destinations(const struct task *task, int64_t first, int64_t last);

// Runs the kernels of matmul_skinny.c as a phase of the team, if the product has few enough rows. Returns
// the number of leading panels that it has computed, which may be 0.
int64_t multiply_skinny(struct member *me, struct task task, int64_t first_panel, int64_t panels);
