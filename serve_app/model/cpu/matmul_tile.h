// The steps of a tile on the vector units, for float and int8 weights.
#pragma once
#include "matmul.h"

typedef floats tile_sums[TILE_ROWS][TILE_VECTORS];

INLINE floats widen(int format, const uint32_t *from, int part) {
    if (format == FLOAT16) return load_as_floats(FLOAT16, from + part * LANES / 2);
    words packed = AT(words, from);
    if (format == FLOAT32) return (floats)packed;
    if (format == BFLOAT16) return part ? (floats)(packed & 0xffff0000) : (floats)(packed << 16);
    return CONVERT((ints)(packed << (24 - 8 * part)) >> 24, floats);
}

INLINE floats dot(int format, floats sum, words weights, words input) {
    if (format == BFLOAT16) return dot_bfloat16(sum, weights, input);
    ADD_INT8_DOT(sum, weights, input);
    return sum;
}

// The first two bytes of each word as 16-bit integers, or else the last two.
INLINE words pair_of(const uint32_t *from, int part) {
#if HAS_INT16_PAIRS
    return (words)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from + part));
#else
    return (words){0};
#endif
}

INLINE floats add_pairs(floats sum, words weights, words input) {
#if HAS_INT16_PAIRS
    words product;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(product) : "x"(weights), "x"(input));
#endif
    return sum;
}

INLINE int sums_integers(int format) { return format == INT8 && (HAS_INT8_DOT || HAS_INT16_PAIRS); }

INLINE void begin_tile(const int rows, const int format, const struct tile *t, tile_sums sums) {
    EACH_ROW EACH_VECTOR sums[row][v] = (floats)((ints){0} + (sums_integers(format) ? t->roundings[row].offset : 0));
}

// One word's part of the next chunk's weights, which is at most half a word's, and of the next tile's inputs.
INLINE void fetch_upcoming_word(const int rows, const int format, struct tile *t, int64_t word) {
    const int64_t tile_bytes = rows * input_row_bytes(format);
    UNROLL for (int line = 0; line < PANEL * 2; line += CACHE_LINE) PREFETCH(t->upcoming + line);
    t->upcoming += t->pace;
    if (rows >= TILE_ROWS - 1) PREFETCH(t->inputs + tile_bytes + word * (tile_bytes / CHUNK_WORDS));
}

INLINE void multiply_word(const int rows, const int format, const uint32_t *from, const char *inputs, int64_t word,
                          tile_sums sums) {
    const int64_t stride = input_row_bytes(format), parts = values_per_word(format);
    if (has_dot(format)) {
        words weights[TILE_VECTORS];
        EACH_VECTOR weights[v] = AT(words, from + v * LANES);
        EACH_ROW {
            words input = broadcast_word(inputs + row * stride + word * 4);
            EACH_VECTOR sums[row][v] = dot(format, sums[row][v], weights[v], input);
        }
    } else if (has_pairs(format)) {
        UNROLL for (int part = 0; part < 2; part++) {
            words weights[TILE_VECTORS];
            EACH_VECTOR weights[v] = pair_of(from + v * LANES, part);
            EACH_ROW {
                uint32_t pair = ((const uint32_t *)(inputs + row * stride))[2 * word + part];
                EACH_VECTOR sums[row][v] = add_pairs(sums[row][v], weights[v], (words){0} + pair);
            }
        }
    } else {
        UNROLL for (int part = 0; part < parts; part++) {
            floats weights[TILE_VECTORS];
            EACH_VECTOR weights[v] = widen(format, from + v * LANES, part);
            EACH_ROW {
                float input = ((const float *)(inputs + row * stride))[word * parts + part];
                EACH_VECTOR sums[row][v] = multiply_add(weights[v], input, sums[row][v]);
            }
        }
    }
}

INLINE void end_tile(const int rows, const int format, const struct tile *t, tile_sums sums) {
    EACH_ROW EACH_VECTOR {
        floats *total = (floats *)(t->sums + row * PANEL) + v, sum = sums[row][v];
        floats before = t->fresh ? splat(0) : *total;
        if (sums_integers(format))
            *total = multiply_add(CONVERT((ints)sum, floats), t->roundings[row].step, before);
        else
            *total = before + sum;
    }
}
