// What lies between a layer's two products. `Batch` in batch.py describes a step and its mask.
//
// A block of one head holds its keys as [head_size][BLOCK], so that one vector scores many keys,
// and its values as [BLOCK][head_size]. In int8, each is followed by a float32 scale for every slot.
#pragma once
#include "vector.h"

#define BLOCK 16
#define MOST_HEAD_SIZE 256

struct step {
    const float *rotary; // [positions][cosines, sines][rotary_dim / 2]
    const int64_t *positions, *slots, *starts, *lengths, *bidirectional, *windows, *block_tables;
    int64_t tokens, sequences, table_width;
    int64_t heads, head_size, inner, rotary_dim, context, sinks, format, tanh_gelu;
};

struct layer {
    const float *fused; // [tokens][q | k | v | mlp]
    char *keys, *values;
    float *result; // [tokens][attention | mlp]
};

INLINE int64_t attention_width(const struct step *s) { return s->heads * s->head_size; }
INLINE int64_t fused_width(const struct step *s) { return 3 * attention_width(s) + s->inner; }
INLINE int64_t result_width(const struct step *s) { return attention_width(s) + s->inner; }
INLINE int64_t block_offset(const struct step *s, int64_t block, int64_t head) {
    int64_t slot_bytes = s->head_size * format_bytes(s->format) + (s->format == INT8) * sizeof(float);
    return (block * s->heads + head) * BLOCK * slot_bytes;
}
INLINE float *slot_scales(const char *block, int64_t head_size) {
    return (float *)(block + BLOCK * head_size);
}

static inline void rotate(const struct step *s, const float *head, int64_t position, float *to) {
    const float *cosines = s->rotary + position * s->rotary_dim;
    const float *sines = cosines + s->rotary_dim / 2;
    memcpy(to, head, s->head_size * sizeof(float));
    for (int64_t pair = 0; pair < s->rotary_dim / 2; pair++) {
        float even = head[2 * pair], odd = head[2 * pair + 1];
        to[2 * pair] = even * cosines[pair] - odd * sines[pair];
        to[2 * pair + 1] = odd * cosines[pair] + even * sines[pair];
    }
}

// Every thread of a team calls this, with one counter of claimed tasks among them.
void attend(const struct step *s, const struct layer *layer, int64_t *claimed);
void layer_norm(const float *x, const float *weight, const float *bias, int64_t rows, int64_t width,
                double epsilon, float *result, int64_t threads);
void attend_and_activate(const struct step *s, const float *fused, char *keys, char *values, float *result,
         int64_t threads);
