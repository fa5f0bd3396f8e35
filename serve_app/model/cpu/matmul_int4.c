// One tile of a product with 4-bit weights.
//
// Inputs are rounded to 8 bits with a step for each group, so a huge one flattens only its own 32.
// A group's products are summed as integers, and then scaled.
#include "matmul.h"

#define NIBBLES 0x0f0f0f0f

// Without VNNI, each half of a lane has a 16-bit sum. Sixteen products of 15 and 127 just fit.
INLINE ints add_products(ints sum, words levels, words input) {
#if HAS_INT8_DOT
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(input));
    return sum;
#elif LANES == 8 || (LANES == 16 && defined(__AVX512BW__))
    words product;
    __asm__("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
            : "+v"(sum), "=&v"(product) : "v"(levels), "v"(input));
    return sum;
#else
    shorts even = ((shorts)levels & 0xff) * ((shorts)(input << 8) >> 8);
    return (ints)((shorts)sum + even + ((shorts)levels >> 8) * ((shorts)input >> 8));
#endif
}

INLINE ints whole_sum(ints sum, int32_t offset) {
#if HAS_INT8_DOT
    return sum; // which started from the offset
#elif LANES == 8
    return (ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)) + offset;
#else
    return ((ints)((words)sum << 16) >> 16) + (sum >> 16) + offset;
#endif
}

INLINE floats load_float16(const char *from) {
#if LANES == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
#elif LANES == 8 && defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
#else
    return load_as_floats(FLOAT16, from);
#endif
}

INLINE void multiply_groups(const int rows, const int has_offsets, struct tile t) {
    const struct grouped_input *inputs = (const struct grouped_input *)t.inputs;
    const int64_t stride = group_bytes(has_offsets), groups = t.length * PANEL * 4 / stride;
    const int64_t pace = t.length * t.pace / groups;
    const char *weights = (const char *)t.weights;
    if (t.fresh) memset(t.sums, 0, rows * PANEL * sizeof(float));
    for (int64_t group = 0; group < groups; group++, weights += stride, t.upcoming += pace) {
        for (int64_t line = 0; line < pace; line += CACHE_LINE) PREFETCH(t.upcoming + line);
        ints sums[TILE_ROWS][TILE_VECTORS];
        EACH_ROW EACH_VECTOR sums[row][v] = (ints){0} + HAS_INT8_DOT * inputs[row].roundings[group].offset;
        UNROLL for (int word = 0; word < GROUP_WORDS; word++) {
            if (!t.pace) fetch_ahead(weights + word * stride / GROUP_WORDS, stride / GROUP_WORDS);
            UNROLL for (int high = 0; high < 2; high++) {
                words levels[TILE_VECTORS];
                EACH_VECTOR levels[v] = AT(words, weights + (word * PANEL + v * LANES) * 4) >> 4 * high & NIBBLES;
                EACH_ROW {
                    uint32_t four;
                    memcpy(&four, inputs[row].values + group * GROUP + high * GROUP / 2 + word * 4, 4);
                    EACH_VECTOR sums[row][v] = add_products(sums[row][v], levels[v], (words){0} + four);
                }
            }
        }
        const char *scales = weights + GROUP_WORDS * PANEL * 4;
        EACH_VECTOR {
            floats scale = load_float16(scales + v * LANES * 2);
            floats offset = has_offsets ? load_float16(scales + (PANEL + v * LANES) * 2) : splat(0);
            EACH_ROW {
                struct rounding rounding = inputs[row].roundings[group];
                floats sum = CONVERT(whole_sum(sums[row][v], rounding.offset), floats) * scale;
                if (has_offsets) sum = multiply_add(offset, rounding.offset / -(float)ZERO_LEVEL, sum);
                floats *total = (floats *)(t.sums + row * PANEL) + v;
                *total = multiply_add(sum, rounding.step, *total);
            }
        }
    }
}

void int4_tile(int rows, int has_offsets, const struct tile *t) {
    if (has_offsets) {
        WITH_CONSTANT_ROWS(rows, multiply_groups, 1, *t)
    } else {
        WITH_CONSTANT_ROWS(rows, multiply_groups, 0, *t)
    }
}
