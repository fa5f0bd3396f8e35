// The building blocks of the vector micro-kernels for float and int8 weights.
#pragma once
#include "matmul.h"

typedef floats tile_sums[TILE_ROWS][TILE_VECTORS];

static const words HIGH_HALVES = {EACH_LANE(LANE_SAME, 0xffff0000)};

// Converts value number `part` of each word to float32.
INLINE floats widen(int format, const uint32_t *from, int part, words high_halves) {
    if (format == FLOAT16) return load_as_floats(FLOAT16, from + part * LANES / 2);
    words packed = AT(words, from);
    if (format == FLOAT32) return (floats)packed;
    if (format == BFLOAT16) return part ? (floats)(packed & high_halves) : (floats)(packed << 16);
    return CONVERT((ints)(packed << (24 - 8 * part)) >> 24, floats);
}

// Returns weights * input + sum. With the intrinsic, compilers move the sums between registers, and AVX2
// has none to spare, so assembly is used. GCC does better with the intrinsic for all but the tallest tiles.
INLINE floats accumulate(const int rows, floats weights, float input, floats sum) {
#if LANES == 8 && defined(__FMA__)
    if (IS_CLANG || rows >= TILE_ROWS - 1) {
        __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(splat(input)));
        return sum;
    }
#endif
    return multiply_add(weights, input, sum);
}

INLINE floats dot(int format, floats sum, words weights, words input) {
    if (format == BFLOAT16) return dot_bfloat16(sum, weights, input);
    ADD_INT8_DOT(sum, weights, input);
    return sum;
}

// Returns two int8 weights of each word as 16-bit integers: the first two for part 0, and the last two for
// part 1.
INLINE words pair_of(const uint32_t *from, int part) {
#if HAS_INT16_PAIRS
    return (words)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)from + part));
#else
    return (words){0};
#endif
}

INLINE int sums_integers(int format) { return format == INT8 && (HAS_INT8_DOT || HAS_INT16_PAIRS); }

INLINE void begin_tile(const int rows, const int format, const struct tile *t, tile_sums sums) {
    EACH_ROW EACH_VECTOR sums[row][v] = (floats)((ints){0} + (sums_integers(format) ? t->roundings[row].offset : 0));
}

// Issues one word's share of the prefetches for the next chunk's weights and the next tile's inputs. A
// chunk has at least two tiles here, so the share is at most half a word's worth of weights.
INLINE void fetch_upcoming_word(const int rows, const int format, struct tile *t, int64_t word) {
    const int64_t tile_bytes = rows * input_row_bytes(format);
    UNROLL for (int line = 0; line < PANEL * 2; line += CACHE_LINE) PREFETCH(t->upcoming + line);
    t->upcoming += t->pace;
    if (rows >= TILE_ROWS - 1) PREFETCH(t->inputs + tile_bytes + word * (tile_bytes / CHUNK_WORDS));
}

// Whether a full tile reloads a word for its second value. In these builds, keeping the word in a register
// would spill a sum.
#define RELOADS_WORDS (LANES == 4 || (LANES == 8 && IS_CLANG))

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
                EACH_VECTOR sums[row][v] = dot_int16(sums[row][v], weights[v], (words){0} + pair);
            }
        }
    } else {
        UNROLL for (int part = 0; part < parts; part++) {
            const words mask = format == BFLOAT16 && part ? loop_constant(rows, &HIGH_HALVES) : HIGH_HALVES;
            if (RELOADS_WORDS && rows == TILE_ROWS) MEMORY_BARRIER();
            floats weights[TILE_VECTORS];
            EACH_VECTOR weights[v] = widen(format, from + v * LANES, part, mask);
            EACH_ROW {
                float input = ((const float *)(inputs + row * stride))[word * parts + part];
                EACH_VECTOR sums[row][v] = accumulate(rows, weights[v], input, sums[row][v]);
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
