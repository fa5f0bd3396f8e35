// What the parts of a matrix product share.
//
// A word is four bytes of one weight row: one float32, two bfloat16 or four int8. Packed weights
// are [panels][words][PANEL], so one core reads a panel from start to end. Inputs are
// [chunks][rows][a chunk's values], in the form that the multiplying instruction takes.
#pragma once
#include "vector.h"

#define CHUNK_WORDS 256
#define WORD_MULTIPLE 16

#ifdef __AVX512BF16__
#define HAS_BFLOAT16_DOT 1
#else
#define HAS_BFLOAT16_DOT 0
#endif
#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
#define HAS_INT8_DOT 1
#else
#define HAS_INT8_DOT 0
#endif
// Failing that, AVX2 multiplies pairs of 16-bit integers twice as fast as floats.
#define HAS_INT16_PAIRS (LANES == 8)

struct matrix {
    const char *weight;
    const float *bias, *scale; // padded to whole panels
    int64_t outputs, inputs, format, packed, rotation;
    int64_t terms; // rows of int8 for each input row: its value, then what rounding left over
};

// How to undo the rounding of one row of one chunk.
struct rounding {
    float step;
    int32_t offset; // cancels the 128 that makes int8 weights unsigned
};

INLINE int has_dot(int format) {
    return format == BFLOAT16 ? HAS_BFLOAT16_DOT : format == INT8 && HAS_INT8_DOT;
}
INLINE int has_pairs(int format) { return format == INT8 && HAS_INT16_PAIRS; }
INLINE int64_t values_per_word(int format) { return 4 / format_bytes(format); }
INLINE int64_t input_row_bytes(int format) {
    return CHUNK_WORDS * 4 * (has_dot(format) ? 1 : has_pairs(format) ? 2 : values_per_word(format));
}
INLINE int64_t padded_words(const struct matrix *m) {
    return CEIL_DIV(m->inputs * format_bytes(m->format), 4 * WORD_MULTIPLE) * WORD_MULTIPLE;
}
INLINE int64_t terms_of(const struct matrix *m) {
    return m->format == INT8 && HAS_INT8_DOT ? m->terms : 1;
}

void pack_chunk(const struct matrix *m, int64_t panel, int64_t first, int64_t count, uint32_t *to);
void prepare_input(const struct matrix *m, const float *from, int64_t chunk, char *to,
                   struct rounding *rounding);
