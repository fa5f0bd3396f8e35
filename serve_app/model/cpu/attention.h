// What lies between a layer's two products. `Batch` in batch.py describes a step and its mask.
//
// A block of one head holds its keys as [head_size][BLOCK], so that one vector scores many keys,
// and its values as [BLOCK][head_size]. In integers, each is followed by a float32 scale for every slot.
//
// Where 16-bit values have a dot product, each word holds the pair that it sums: keys are
// [head_size / 2][BLOCK][2], and values [head_size / 16][BLOCK / 2][16][2].
#pragma once
#include "dot.h"
#include "team.h"

#define BLOCK 16
#define MOST_HEAD_SIZE 256

struct step {
    const float *rotary; // [positions][cosines, sines][rotary_dim / 2]
    const int64_t *positions, *slots, *starts, *lengths, *bidirectional, *windows, *block_tables;
    int64_t tokens, sequences, table_width;
    int64_t heads, head_size, inner, rotary_dim, context, sinks, format, tanh_gelu;
};

struct layer {
    const float *qkv; // [tokens][q | k | v], a row every `qkv_stride`
    int64_t qkv_stride;
    char *keys, *values;
    float *result; // [tokens][attention | mlp]
};

// The cache that this processor multiplies in pairs, if any. Keys often share a large bias, and int16
// keeps far more of what tells them apart than bfloat16 does. AMX and Arm have no dot product for it.
#define PAIR_FORMAT (HAS_INT16_DOT ? INT16 : has_dot(BFLOAT16) ? BFLOAT16 : -1)

INLINE int in_pairs(int format) { return format == PAIR_FORMAT; }
INLINE int has_scales(int format) { return format == INT8 || format == INT16; }
INLINE int64_t attention_width(const struct step *s) { return s->heads * s->head_size; }
INLINE int64_t fused_width(const struct step *s) { return 3 * attention_width(s) + s->inner; }
INLINE int64_t result_width(const struct step *s) { return attention_width(s) + s->inner; }
INLINE int64_t block_offset(const struct step *s, int64_t block, int64_t head) {
    int64_t slot_bytes = s->head_size * format_bytes(s->format) + has_scales(s->format) * sizeof(float);
    return (block * s->heads + head) * BLOCK * slot_bytes;
}
INLINE int64_t value_pair_offset(int64_t element, int64_t slot) {
    return ((element / 16 * BLOCK / 2 + slot / 2) * 16 + element % 16) * 4;
}
INLINE float *slot_scales(int format, const char *block, int64_t head_size) {
    return (float *)(block + BLOCK * head_size * format_bytes(format));
}

// The same head of a later token's q, k or v. Tokens lie far apart, so the processor would not see it coming.
#define TOKENS_AHEAD 2
INLINE void fetch_later_head(const struct step *s, const struct layer *layer, const float *head) {
    head += TOKENS_AHEAD * layer->qkv_stride;
    for (int64_t i = 0; i < s->head_size; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(head + i);
}

// Rounds one head to PAIR_FORMAT. Returns the scale that undoes it.
float round_for_pairs(const float *head, int64_t size, uint16_t *to);

void rotate(const struct step *s, const float *head, int64_t position, float *to);
void normalise(const float *from, const float *weight, const float *bias, int64_t width, float epsilon,
               float *to);

// These two are phases of a team.
void write_cache(struct member *me, const struct step *s, const struct layer *layer);
void attend(struct member *me, const struct step *s, const struct layer *layer);
