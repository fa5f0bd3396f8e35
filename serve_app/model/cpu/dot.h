// Wrappers for the dot product instructions, which add the products of two 16-bit values or four int8
// values to each lane's sum.
#pragma once
#include "vector.h"

#if defined(__AVX512BF16__) || (LANES == 4 && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC))
#define HAS_BFLOAT16_DOT 1
#else
#define HAS_BFLOAT16_DOT 0
#endif

// Intel's instructions take unsigned weights, so packing adds INT8_ZERO to each.
#if (defined(__AVX512VNNI__) && defined(__AVX512BW__)) || (LANES == 8 && defined(__AVXVNNI__))
#define HAS_INT8_DOT 1
#define INT8_ZERO 128
#elif LANES == 4 && defined(__ARM_FEATURE_DOTPROD)
#define HAS_INT8_DOT 1
#define INT8_ZERO 0
#else
#define HAS_INT8_DOT 0
#define INT8_ZERO (HAS_AMX ? 128 : 0)
#endif

#if !HAS_AMX && (LANES == 8 || defined(__AVX512BW__))
#define HAS_INT16_DOT 1
#else
#define HAS_INT16_DOT 0
#endif

// Whether this processor multiplies in `format` itself, with these instructions or AMX. Inputs are then
// rounded to that format.
INLINE int has_dot(int format) {
    if (format == BFLOAT16) return HAS_BFLOAT16_DOT || HAS_AMX;
    return format == INT8 && (HAS_INT8_DOT || HAS_AMX);
}

// These wrappers use assembly, because with the intrinsics GCC moves the sums between registers on every
// word. `input` must be the same in every lane. Arm's instructions can read only its first lane, which
// saves a broadcast.
INLINE floats dot_bfloat16(floats sum, words weights, words input) {
#if HAS_BFLOAT16_DOT && defined(__aarch64__)
    __asm__("bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(sum) : "w"(weights), "w"(input[0]));
#elif HAS_BFLOAT16_DOT
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(input));
#endif
    return sum;
}

// `sum` holds the bits of int32 values, although its type is `floats`.
INLINE floats dot_int16(floats sum, words weights, words input) {
#if HAS_INT16_DOT && HAS_INT8_DOT && LANES == 8
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(input));
#elif HAS_INT16_DOT && HAS_INT8_DOT
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(input));
#elif LANES == 8
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)weights, (__m256i)input)));
#elif HAS_INT16_DOT
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(_mm512_madd_epi16((__m512i)weights, (__m512i)input)));
#endif
    return sum;
}

// This is a macro so that `sum` can be `ints` or `floats` with no cast, which would cost a move in GCC.
#if HAS_INT8_DOT && defined(__aarch64__)
#define ADD_INT8_DOT(sum, weights, input) \
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(weights), "w"(input[0]))
#elif HAS_INT8_DOT && LANES == 8 // Without the prefix, the assembler would write AVX-512's form.
#define ADD_INT8_DOT(sum, weights, input) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(input))
#elif HAS_INT8_DOT
#define ADD_INT8_DOT(sum, weights, input) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(input))
#else
#define ADD_INT8_DOT(sum, weights, input)
#endif

INLINE words broadcast_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (words){0} + word;
}
