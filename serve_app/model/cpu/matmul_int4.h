// The building blocks of the int4 micro-kernels.
//
// Inputs are quantised to int8 with a step for each group, so an outlier costs precision only within its
// own 32 values. A group's products are summed as integers, and then scaled.
#pragma once
#include "matmul.h"

#define NIBBLES 0x0f0f0f0f

// Adds the products of 4-bit weights and int8 inputs to `sum`. With no dot product instruction, each half
// of a lane is a 16-bit sum. The high half adds 16 products of at most 15 * 127. The low half starts from
// the offset, which in effect makes it 32 products of at most 8 * 127. Both just fit.
INLINE ints add_products(ints sum, words levels, words input) {
#if HAS_INT8_DOT
    ADD_INT8_DOT(sum, levels, input);
    return sum;
#elif LANES == 8 || defined(__AVX512BW__)
    words product;
    __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
            : "+v"(sum), "=&v"(product) : "v"(levels), "v"(input));
    return sum;
#else
    shorts even = ((shorts)levels & 0xff) * ((shorts)(input << 8) >> 8);
    return (ints)((shorts)sum + even + ((shorts)levels >> 8) * ((shorts)input >> 8));
#endif
}

// Turns a sum from `add_products` into one int32 for each lane.
INLINE ints whole_sum(ints sum) {
#if HAS_INT8_DOT
    return sum;
#elif LANES == 8
    return (ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
#else
    return ((ints)((words)sum << 16) >> 16) + (sum >> 16);
#endif
}

// Unpacks 4-bit weights to bytes. A packed word has four of a group's first 16 weights in its low nibbles,
// and four of the last 16 in its high nibbles.
INLINE words levels_of(const char *group, int word, int high, int v) {
    return AT(words, group + (word * PANEL + v * LANES) * 4) >> 4 * high & NIBBLES;
}
INLINE floats scale_of(const char *group, int v) { return load_as_floats(FLOAT16, group + GROUP_WORDS * PANEL * 4 + v * LANES * 2); }
INLINE floats offset_of(const char *group, int v) { return scale_of(group + PANEL * 2, v); }
