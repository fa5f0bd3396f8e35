// Lossless compression of packed bfloat16 weights to 12 bits each. Decode steps are bound by reading
// weights.
//
// Nearly all of a chunk's weights are within a factor of 2^16 of its largest. Such a weight is stored as
// its sign and an 11-bit offset from the chunk's `base`. A unit of four vectors then fits in three, whose
// spare bits hold the fourth. A unit with any smaller weight, about one in a hundred, is stored plain,
// which means uncompressed.
//
// Chunks therefore differ in size, so the packed matrix begins with a table of each panel's byte offset.
#pragma once
#include "matmul.h"

#define UNIT_VECTORS 4
#define UNIT_WORDS (UNIT_VECTORS / TILE_VECTORS)
// How many fewer rows a tile has when it decompresses weights. With AVX2's 16 registers, a full tile would
// spill its sums.
#define ROWS_LOST_TO_RESTORING (LANES == 8)

struct compressed_chunk {
    uint64_t is_plain[CHUNK_WORDS / 64]; // one bit for each unit, set if the unit is not compressed
    uint32_t bytes;                      // the size of the whole chunk
    uint32_t base;                       // stored twice, once for each weight of a word
    char units[] ALIGNED;
};

// Repeats a 16-bit mask for both weights of a word.
#define BOTH(bits) ((bits) * 0x10001u)
#define SIGN BOTH(0x8000)
#define SPARE BOTH(0x7800)

typedef words unit[UNIT_VECTORS];

// Gathers the spare bits of three vectors into the top 12 bits of each 16-bit lane. The vectors' other bits
// are XORed in too, since masking them out would be slower. `encode` has already compensated for them.
INLINE words mix(const words *three) { return three[0] >> 7 ^ three[1] >> 3 ^ three[2] << 1; }

static const words NOT_SPARE = {EACH_LANE(LANE_SAME, ~SPARE)};

INLINE void decode(const int rows, const words *from, words base, unit plain) {
    unit codes = {from[0], from[1], from[2], (words)((shorts)mix(from) >> 4)};
    const words mask = loop_constant(rows, &NOT_SPARE);
    UNROLL for (int v = 0; v < UNIT_VECTORS; v++) plain[v] = (codes[v] & mask) + base;
}

INLINE int is_plain_unit(const struct compressed_chunk *chunk, uint64_t number) {
    return __builtin_expect(chunk->is_plain[number / 64] >> number % 64 & 1, 0);
}

INLINE int is_compressed(const struct matrix *m) { return m->format == BFLOAT16 && m->packed; }

// Compresses `length` words of a panel into `to`, and returns the compressed size in bytes. If `to` is
// null, only the size is computed.
int64_t compress_chunk(const uint32_t *plain, int64_t length, struct compressed_chunk *to);

// Multiplies a tile whose `weights` are a compressed chunk. If `plain` is not null, the decompressed
// weights are also stored there for later tiles. AMX reads weights only from memory, so with AMX this
// function only decompresses.
void compressed_tile(int rows, const struct tile *t, uint32_t *plain);
