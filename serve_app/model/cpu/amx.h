// Wrappers for Intel's AMX, which has eight tile registers of up to 16 rows of 64 bytes.
//
// The kernels use AMX only through the macros below. The tests define those macros in plain C before this
// file is included, and so run the same source on any processor.
#pragma once
#include <stdint.h>

#define MEMORY_BARRIER() __asm__ volatile("" ::: "memory")

// Older versions of Clang spell these feature macros differently from GCC.
#if (defined(__AMX_INT8__) && defined(__AMX_BF16__)) || (defined(__AMXINT8__) && defined(__AMXBF16__))
#define TARGET_HAS_AMX
#endif

#ifndef HAS_AMX
#if defined(TARGET_HAS_AMX) && defined(__linux__) && !defined(WITHOUT_AMX)
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>
#define HAS_AMX 1

// GCC does not know that its tile intrinsics read and write memory, hence the memory barriers.
#define request_tiles() (!syscall(SYS_arch_prctl, 0x1023 /* may use */, 18 /* tile data */))
#define configure_tiles(shapes) __asm__ volatile("ldtilecfg %0" ::"m"(shapes) : "memory")
#define release_tiles() _tile_release()
#define zero_tile(tile) _tile_zero(tile)
#define load_tile(tile, from, stride) do { MEMORY_BARRIER(); _tile_loadd(tile, from, stride); } while (0)
#define store_tile(tile, to, stride) do { _tile_stored(tile, to, stride); MEMORY_BARRIER(); } while (0)
#define multiply_int8_tiles(sums, signed_rows, unsigned_columns) _tile_dpbsud(sums, signed_rows, unsigned_columns)
#define multiply_bfloat16_tiles(sums, rows, columns) _tile_dpbf16ps(sums, rows, columns)
#else
#define HAS_AMX 0
#define request_tiles() 1
#define release_tiles()
#endif
#endif

#define AMX_ROWS 16

struct tile_shapes {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} __attribute__((aligned(64)));

// The configuration of the tile registers: 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. One tile
// multiplication consumes `words` words of each input row.
#define TILE_SHAPES(words)                                                \
    {.palette = 1,                                                        \
     .row_bytes = {64, 64, 64, 64, 4 * (words), 4 * (words), 64, 64},     \
     .rows = {16, 16, 16, 16, 16, 16, (words), (words)}}
