// SIMD types and helpers at the processor's vector width, using the extensions that GCC and Clang share.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "amx.h"

// A tile of TILE_ROWS x TILE_VECTORS sums, with its operands, fills the registers.
#define TILE_ROWS 6
#if defined(__AVX512F__) || HAS_AMX
#define LANES 16
#define TILE_VECTORS 4
#elif defined(__AVX2__)
#define LANES 8
#define TILE_VECTORS 2
#else
#define LANES 4
#define TILE_VECTORS 4
#endif
#define PANEL (LANES * TILE_VECTORS)
#define CACHE_LINE 64

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define ALIGNED __attribute__((aligned(CACHE_LINE)))
#ifdef __clang__
#define IS_CLANG 1
// Given an unroll factor, Clang would apply it before inlining has made the loop's count a constant.
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define IS_CLANG 0
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)

#define EACH_ROW UNROLL for (int row = 0; row < rows; row++)
#define EACH_VECTOR UNROLL for (int v = 0; v < TILE_VECTORS; v++)

// Calls `function` with `rows` as a compile-time constant. Sums stay in registers only if the compiler
// knows the number of rows.
#define WITH_CONSTANT_ROWS(rows, function, ...) \
    switch (rows) {                             \
    case 1: function(1, __VA_ARGS__); break;    \
    case 2: function(2, __VA_ARGS__); break;    \
    case 3: function(3, __VA_ARGS__); break;    \
    case 4: function(4, __VA_ARGS__); break;    \
    case 5: function(5, __VA_ARGS__); break;    \
    default: function(6, __VA_ARGS__);          \
    }

enum format { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, INT16 };

INLINE int64_t format_bytes(int format) { return format == FLOAT32 ? 4 : format == INT8 ? 1 : 2; }

#define VECTOR_OF(type) type __attribute__((vector_size(LANES * sizeof(type)), aligned(1), may_alias))
typedef VECTOR_OF(float) floats;
typedef VECTOR_OF(int32_t) ints;
typedef VECTOR_OF(uint32_t) words;
typedef VECTOR_OF(uint16_t) halves;
typedef VECTOR_OF(int8_t) bytes;
typedef int16_t shorts __attribute__((vector_size(sizeof(words))));
#define AT(type, address) (*(type *)(address))
#define CONVERT __builtin_convertvector

#if LANES == 16
#define EACH_LANE(f, x) EIGHT_LANES(f, x, 0), EIGHT_LANES(f, x, 8)
#elif LANES == 8
#define EACH_LANE(f, x) EIGHT_LANES(f, x, 0)
#else
#define EACH_LANE(f, x) FOUR_LANES(f, x, 0)
#endif
#define EIGHT_LANES(f, x, i) FOUR_LANES(f, x, i), FOUR_LANES(f, x, i + 4)
#define FOUR_LANES(f, x, i) f((i), x), f((i + 1), x), f((i + 2), x), f((i + 3), x)
#define LANE_XOR(i, x) ((i ^ x) % LANES)
#define LANE_SAME(i, x) (x)
#define LANE_ZIP(i, x) (i / 2 + x + i % 2 * LANES)
#define LANE_NUMBERS ((ints){EACH_LANE(LANE_XOR, 0)})
#ifdef __clang__
#define SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#else
#define SHUFFLE(a, b, f, x) __builtin_shuffle(a, b, (ints){EACH_LANE(f, x)})
#endif

// Forces a value into a register. Otherwise GCC may reload it for each use, until loads are the bottleneck.
#ifdef __AVX512F__
#define KEEP_IN_REGISTER(x) __asm__("" : "+v"(x))
#else
#define KEEP_IN_REGISTER(x)
#endif

// AVX2 has 16 registers. When a loop's sums nearly fill them, GCC spills sums and keeps constants, which
// costs up to a quarter of the speed. So such a loop reloads its constants for each use. Two rows count as
// crowded because matmul_skinny.c keeps sums for four panels.
INLINE int is_crowded(int rows) { return LANES == 8 && (rows >= 4 || rows == 2); }
INLINE words loop_constant(const int rows, const words *constant) {
    return is_crowded(rows) ? *(const volatile words *)constant : *constant;
}

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}
INLINE floats larger(floats a, floats b) {
#ifdef __AVX512F__
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}
INLINE floats magnitude(floats x) { return (floats)((words)x & 0x7fffffff); }
INLINE floats plus(floats a, floats b) { return a + b; }

// An explicit fused multiply-add. Left to itself, GCC would fuse the operations for some row counts only.
INLINE floats multiply_add_lanes(floats a, floats b, floats sum) {
#ifdef __AVX512F__
    return _mm512_fmadd_ps(a, b, sum);
#elif LANES == 8 && defined(__FMA__)
    return _mm256_fmadd_ps(a, b, sum);
#elif LANES == 4 && defined(__aarch64__)
    return (floats)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + sum;
#endif
}
INLINE floats multiply_add(floats a, float b, floats sum) { return multiply_add_lanes(a, splat(b), sum); }

#define FOLD(x, combine, distance) \
    if (distance < LANES) x = combine(x, SHUFFLE(x, x, LANE_XOR, distance))
#define REDUCE(x, combine) \
    FOLD(x, combine, 8); FOLD(x, combine, 4); FOLD(x, combine, 2); FOLD(x, combine, 1)
INLINE float lane_sum(floats x) { REDUCE(x, plus); return x[0]; }
INLINE float lane_max(floats x) { REDUCE(x, larger); return x[0]; }

INLINE int any(ints mask) {
#ifdef __AVX512F__
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif LANES == 8
    return _mm256_movemask_ps((__m256)mask) != 0;
#else
    return lane_max(choose(mask, splat(1), splat(0))) > 0;
#endif
}

// Adding this constant rounds a float to an integer, which is left in the low bits of the mantissa.
#define ROUNDER 0x1.8p23f
INLINE floats nearest(floats x) { return x + ROUNDER - ROUNDER; }

// e^x for x up to 88. It is 0 below -60, which keeps slow subnormal numbers out of later products.
INLINE floats exponential(floats x) {
    floats shifted = x * 1.44269504f + ROUNDER, power = shifted - ROUNDER;
    floats r = x - power * 0.693359375f + power * 2.12194440e-4f;
    floats series = r * (1.f / 5040) + 1.f / 720;
    series = ((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
    series = ((series * r + 0.5f) * r + 1.f) * r + 1.f;
    return choose(x < -60.f, splat(0), series * (floats)(((words)shifted + 127) << 23));
}

// Loads 16-bit values into 32-bit lanes. GCC would split the generic conversion in two, at twice the cost.
INLINE words load_halves(const void *from) {
#ifdef __AVX512F__
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
#elif LANES == 8
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
#else
    return CONVERT(AT(halves, from), words);
#endif
}

INLINE ints load_bytes(const void *from) {
#ifdef __AVX512F__
    return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
#elif LANES == 8
    return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
#else
    return CONVERT(AT(bytes, from), ints);
#endif
}

// Returns the low 16 bits of each word.
INLINE halves to_halves(words x) {
#ifdef __AVX512F__
    return (halves)_mm512_cvtepi32_epi16((__m512i)x);
#elif LANES == 8
    const __m256i low = (__m256i)(x & 0xffff);
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
#else
    return CONVERT(x, halves);
#endif
}

// `to_int16` rounds to the nearest integers. Callers scale values to at most INT16_RANGE, which leaves room
// for rounding.
#define INT16_RANGE 32700
INLINE halves to_int16(floats x) { return to_halves((words)(x + ROUNDER)); }

// Converts floats to int8. They must be whole numbers from -127 to 127.
INLINE bytes to_bytes(floats x) {
#ifdef __AVX512F__
    return (bytes)_mm512_cvtepi32_epi8((__m512i)CONVERT(x, ints));
#elif LANES == 8
    const __m128i narrowed = (__m128i)to_halves((words)CONVERT(x, ints));
    return (bytes)_mm_packs_epi16(narrowed, narrowed)[0];
#else
    return CONVERT(CONVERT(x, ints), bytes);
#endif
}

// Returns the largest absolute value. The result is never zero, so it is safe as a divisor.
INLINE float largest_magnitude(const floats *values, int64_t vectors) {
    floats largest = splat(1e-30f);
    UNROLL for (int64_t i = 0; i < vectors; i++) largest = larger(largest, magnitude(values[i]));
    return lane_max(largest);
}

INLINE floats load_as_floats(int format, const void *from) {
    if (format == FLOAT32) return AT(floats, from);
    if (format == INT8) return CONVERT(load_bytes(from), floats);
    if (format == BFLOAT16) return (floats)(load_halves(from) << 16);
#ifdef __AVX512F__
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif LANES == 8 && defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#elif LANES == 4 && defined(__aarch64__)
    return (floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
#else
    words bits = load_halves(from);
    words size = bits & 0x7fff;
    floats value = choose(size < 0x7c00, (floats)((size << 13) + (112 << 23)), splat(NAN));
    value = choose(size < 0x400, CONVERT((ints)size, floats) * 0x1p-24f, value);
    return (floats)((words)value | (bits & 0x8000) << 16);
#endif
}

// Rounds to the nearest bfloat16, ties to even, and returns it in the low half of each word.
INLINE words bfloat16_bits(floats x) {
    words bits = (words)x;
    return ((bits + 0x7fff + (bits >> 16 & 1)) >> 16 | (words)(x != x)) & 0xffff;
}

// Rounds to the nearest 16-bit float, ties to even. A value that overflows float16 becomes NaN, since an
// infinite key could go unnoticed.
INLINE halves narrow(int format, floats x) {
#ifdef __AVX512BF16__
    if (format == BFLOAT16) return (halves)_mm512_cvtneps_pbh(x);
#endif
    if (format == BFLOAT16) return to_halves(bfloat16_bits(x));
    words bits = (words)x;
    floats size = magnitude(x);
    words normal = ((words)size - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    words subnormal = (words)(size + 0.5f) & 0x7ff;
    words rounded = (words)choose(size < 0x1p-14f, (floats)subnormal, (floats)normal);
    rounded = (words)choose(size < 65520.f, (floats)rounded, (floats)((words){0} + 0x7e00));
    return to_halves(rounded | (bits >> 16 & 0x8000));
}
