// Declarations for the part of a layer between its two matrix products: rotary, the KV write and attention.
// `Batch` in batch.py describes the step's tokens and their attention mask.
//
// For each head, a KV block holds its keys as [head_size][BLOCK], so that one vector scores many keys, and
// its values as [BLOCK][head_size]. In an integer cache, the keys and the values are each followed by a
// float32 scale for every slot.
//
// If the processor has a dot product instruction for the cache's 16-bit type, the cache is stored in pairs:
// each 32-bit word holds the two values that the instruction sums. Keys are then [head_size / 2][BLOCK][2],
// and values [head_size / 16][BLOCK / 2][16][2].
#pragma once
#include "dot.h"
#include "team.h"

#define BLOCK 16
#define MOST_HEAD_SIZE 256

// A batch and the model's dimensions. `StepFields` in native.py has the same layout.
struct step {
    const float *rotary; // [positions][cosines, sines][rotary_dim / 2]
    const int64_t *positions, *slots, *starts, *lengths, *bidirectional, *windows, *block_tables;
    int64_t tokens, sequences, table_width;
    int64_t heads, head_size, inner, rotary_dim, context, sinks, format, tanh_gelu;
};

// One layer's attention input, KV cache and output.
struct layer {
    const float *qkv; // [tokens][q | k | v], with rows `qkv_stride` floats apart
    int64_t qkv_stride;
    char *keys, *values;
    float *result; // [tokens][attention | mlp]
};

// The KV cache type that this processor stores and multiplies in pairs, or -1 if there is none. int16 is
// preferred: keys often share a large bias, and int16 keeps their differences far more precisely than
// bfloat16 does. AMX and Arm have no dot product for int16.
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

// Prefetches the same head of a later token's q, k or v. Rows are too far apart for the hardware
// prefetcher.
#define TOKENS_AHEAD 2
INLINE void fetch_later_head(const struct step *s, const struct layer *layer, const float *head) {
    head += TOKENS_AHEAD * layer->qkv_stride;
    for (int64_t i = 0; i < s->head_size; i += CACHE_LINE / sizeof(float)) __builtin_prefetch(head + i);
}

// Rounds one head's vector to PAIR_FORMAT. Returns the scale that restores the original magnitude.
float round_for_pairs(const float *head, int64_t size, uint16_t *to);

void rotate(const struct step *s, const float *head, int64_t position, float *to);
void normalise(const float *from, const float *weight, const float *bias, int64_t width, float epsilon,
               float *to);

// Every thread of a team calls these two functions: each is one phase (see team.h).
void write_cache(struct member *me, const struct step *s, const struct layer *layer);
void attend(struct member *me, const struct step *s, const struct layer *layer);
