// Packed bfloat16 weights in 12 bits each, with nothing lost. Decoding is bound by reading them.
//
// Nearly all of a chunk's weights lie within 16 octaves of its largest. Such a weight is its sign, and
// 11 bits that count up from the chunk's `base`. A unit of four vectors is then stored as three, whose
// spare bits hold the fourth. A unit with any other weight in it, about one in a hundred, is stored plain.
//
// Chunks therefore differ in size, and the packed matrix begins with the offset of each panel.
#pragma once
#include "matmul.h"

#define UNIT_VECTORS 4
#define UNIT_WORDS (UNIT_VECTORS / TILE_VECTORS)
// With AVX2's 16 registers, a full tile that also restores weights would spill its sums.
#define ROWS_LOST_TO_RESTORING (LANES == 8)

struct compressed_chunk {
    uint64_t is_plain[CHUNK_WORDS / 64]; // a bit for each unit
    uint32_t bytes;                      // of the whole chunk
    uint32_t base;                       // twice over, once for each weight of a word
    char units[] ALIGNED;
};

// Each mask is given for both weights of a word.
#define BOTH(bits) ((bits) * 0x10001u)
#define SIGN BOTH(0x8000)
#define SPARE BOTH(0x7800)

typedef words unit[UNIT_VECTORS];

// The spare bits of three vectors, lined up as the top 12 bits of each weight. Their other bits are
// mixed in too, since masking them would take longer: `encode` has cancelled them.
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

// Compresses `length` words of a panel, unless `to` is null. Returns their compressed size either way.
int64_t compress_chunk(const uint32_t *plain, int64_t length, struct compressed_chunk *to);

// A tile whose `weights` are a compressed chunk. It leaves them in `plain`, unless that is null, for
// the tiles after it. With AMX, which reads weights only from memory, it does nothing else.
void compressed_tile(int rows, const struct tile *t, uint32_t *plain);
