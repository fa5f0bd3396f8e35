// One thread's piece of a matrix product.
#pragma once
#include "compressed.h"

#define MOST_ROWS 576 // whose running sums stay in the second-level cache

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

INLINE const char *panel_start(const struct matrix *m, int64_t panel) {
    if (is_compressed(m)) return m->weight + ((const int64_t *)m->weight)[panel];
    return m->weight + panel * padded_words(m) * PANEL * 4;
}

INLINE int64_t stored_bytes(const struct matrix *m, const struct tile *t) {
    return is_compressed(m) ? ((const struct compressed_chunk *)t->weights)->bytes : t->length * PANEL * 4;
}

// They have left the caches since the last step, and the epilogue would wait for them.
INLINE void fetch_bias_and_scale(const struct matrix *m, int64_t panel) {
    UNROLL for (int i = 0; i < PANEL; i += CACHE_LINE / 4) {
        PREFETCH(m->bias + panel * PANEL + i);
        if (m->scale) PREFETCH(m->scale + panel * PANEL + i);
    }
}

// The epilogue of rows `first` up to `last`. It overwrites their `sums`.
void finish_rows(const struct task *task, int64_t first, int64_t last, float *sums);
void fetch_destinations(const struct task *task, int64_t first, int64_t last);

// A phase of a team, if the product has few enough rows. Returns how many of the panels it has done.
int64_t multiply_skinny(struct member *me, struct task task, int64_t first_panel, int64_t panels);
