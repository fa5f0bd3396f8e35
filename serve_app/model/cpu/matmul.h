// What the parts of a matrix product share.
//
// A word is four bytes of one weight row: one float32, two bfloat16 or four int8. Packed weights
// are [panels][words][PANEL], so one core reads a panel from start to end. Inputs are
// [chunks][rows][a chunk's values], in the form that the multiplying instruction takes.
//
// In int4, each group of 32 inputs has four words of eight values, then the panel's float16
// scales, and then its offsets if there are any. So two groups take nine or ten words.
#pragma once
#include "vector.h"

#define CHUNK_WORDS 256
#define WORD_MULTIPLE 16
#define GROUP 32
#define GROUP_WORDS 4
#define ZERO_LEVEL 8
#define CHUNK_GROUPS 32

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
    const uint16_t *group_scales, *group_offsets; // of int4 weights that are not packed
    int64_t outputs, inputs, format, packed, rotation, has_offsets;
    int64_t terms; // rows of int8 for each input row: its value, then what rounding left over
};

// How to undo the rounding of one row of one chunk, or for int4 of one group.
struct rounding {
    float step;
    int32_t offset; // cancels the 128 or 8 that makes weights unsigned
};

struct grouped_input {
    int8_t values[CHUNK_GROUPS * GROUP];
    struct rounding roundings[CHUNK_GROUPS];
};

struct tile {
    const char *inputs;
    const struct rounding *roundings;
    const uint32_t *weights;
    int64_t length; // in words
    const char *upcoming;
    int64_t pace; // bytes of `upcoming` to fetch for each word
    float *sums;
    int fresh; // whether `sums` holds nothing yet
};

INLINE int has_dot(int format) {
    return format == BFLOAT16 ? HAS_BFLOAT16_DOT : format == INT8 && HAS_INT8_DOT;
}
INLINE int has_pairs(int format) { return format == INT8 && HAS_INT16_PAIRS; }
INLINE int64_t values_per_word(int format) { return 4 / format_bytes(format); }
INLINE int64_t input_row_bytes(int format) {
    if (format == INT4) return sizeof(struct grouped_input);
    return CHUNK_WORDS * 4 * (has_dot(format) ? 1 : has_pairs(format) ? 2 : values_per_word(format));
}
INLINE int64_t group_bytes(int has_offsets) { return PANEL * (GROUP_WORDS * 4 + 2 + 2 * has_offsets); }
INLINE int64_t words_of_groups(const struct matrix *m, int64_t groups) {
    return CEIL_DIV(groups * group_bytes(m->has_offsets), PANEL * 4);
}
INLINE int64_t chunk_words(const struct matrix *m) {
    return m->format == INT4 ? words_of_groups(m, CHUNK_GROUPS) : CHUNK_WORDS;
}
INLINE int64_t padded_words(const struct matrix *m) {
    if (m->format == INT4) return words_of_groups(m, m->inputs / GROUP);
    return CEIL_DIV(m->inputs * format_bytes(m->format), 4 * WORD_MULTIPLE) * WORD_MULTIPLE;
}
INLINE int64_t terms_of(const struct matrix *m) {
    return m->format == INT4 || (m->format == INT8 && HAS_INT8_DOT) ? m->terms : 1;
}

// The processor's own prefetching stops at the end of each small page, and shared memory has no others.
#define FEW_ROWS 6
#define BYTES_AHEAD 4096
INLINE void fetch_ahead(const void *weights, int bytes) {
    UNROLL for (int line = 0; line < bytes; line += CACHE_LINE)
        __builtin_prefetch((const char *)weights + BYTES_AHEAD + line);
}

void multiply(const struct matrix *m, const float *x, int64_t count, float *result, char *scratch,
              int64_t threads);
void int4_tile(int rows, int has_offsets, const struct tile *t);
void pack_chunk(const struct matrix *m, int64_t panel, int64_t first, int64_t count, uint32_t *to);
void prepare_input(const struct matrix *m, const float *from, int64_t chunk, char *to,
                   struct rounding *rounding);
