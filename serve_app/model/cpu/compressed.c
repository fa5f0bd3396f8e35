// Compresses bfloat16 weights into the format of compressed.h, and multiplies by them.
#include "compressed.h"

#include "matmul_tile.h"

#define MOST_ABOVE_BASE 0x7ff

INLINE void encode(const words *plain, uint32_t base, words *to) {
    unit codes;
    UNROLL for (int v = 0; v < UNIT_VECTORS; v++) codes[v] = plain[v] - base;
    words wanted = (codes[3] & SIGN) | (codes[3] & ~SIGN) << 4, spare = wanted ^ mix(codes);
    to[0] = codes[0] | (spare << 7 & SPARE);
    to[1] = codes[1] | (spare << 3 & SPARE);
    to[2] = codes[2] | (spare >> 1 & SPARE);
}

INLINE shorts magnitudes(words pairs) { return (shorts)(pairs & ~SIGN); }

// Returns the chunk's base: the smallest magnitude from which 11 bits still reach its largest weight.
static uint32_t base_of(const words *plain, int64_t vectors) {
    shorts largest = (shorts){0} + MOST_ABOVE_BASE;
    for (int64_t i = 0; i < vectors; i++) {
        shorts size = magnitudes(plain[i]), is_larger = size > largest;
        largest = (is_larger & size) | (~is_larger & largest);
    }
    int16_t top = 0;
    for (int lane = 0; lane < 2 * LANES; lane++) top = MAX(top, largest[lane]);
    return BOTH(top - MOST_ABOVE_BASE);
}

int64_t compress_chunk(const uint32_t *plain, int64_t length, struct compressed_chunk *to) {
    const words *from = (const words *)plain;
    struct compressed_chunk chunk = {.base = base_of(from, length * TILE_VECTORS)};
    int64_t vectors = 0;
    for (int64_t number = 0; number < length / UNIT_WORDS; number++, from += UNIT_VECTORS) {
        shorts too_small = {0};
        UNROLL for (int v = 0; v < UNIT_VECTORS; v++) too_small |= magnitudes(from[v]) < (int16_t)chunk.base;
        int is_plain = any((ints)too_small != 0);
        chunk.is_plain[number / 64] |= (uint64_t)is_plain << number % 64;
        if (to && is_plain) memcpy((words *)to->units + vectors, from, sizeof(unit));
        else if (to) encode(from, chunk.base, (words *)to->units + vectors);
        vectors += UNIT_VECTORS - !is_plain;
    }
    chunk.bytes = sizeof chunk + vectors * sizeof(words);
    if (to) *to = chunk;
    return chunk.bytes;
}

INLINE void multiply_compressed(const int rows, const int keeps, const int is_lone, struct tile t, words *plain) {
    // `multiply_chunk` never passes more rows than this, so no code is generated for them.
    if (rows > TILE_ROWS - ROWS_LOST_TO_RESTORING) __builtin_unreachable();
    const struct compressed_chunk *chunk = (const struct compressed_chunk *)t.weights;
    const words *from = (const words *)chunk->units;
    const words base = broadcast_word(&chunk->base);
    tile_sums sums;
    begin_tile(rows, BFLOAT16, &t, sums);
    for (uint64_t number = 0; number < (uint64_t)t.length / UNIT_WORDS; number++) {
        unit weights;
        fetch_weights_ahead(from, (UNIT_VECTORS - 1) * sizeof(words), is_lone);
        if (is_plain_unit(chunk, number)) {
            fetch_weights_ahead(from + UNIT_VECTORS - 1, sizeof(words), is_lone);
            UNROLL for (int v = 0; v < UNIT_VECTORS; v++) weights[v] = *from++;
        } else {
            decode(rows, from, loop_constant(rows, &base), weights);
            from += UNIT_VECTORS - 1;
        }
        if (keeps) UNROLL for (int v = 0; v < UNIT_VECTORS; v++) *plain++ = weights[v];
        UNROLL for (int word = 0; word < UNIT_WORDS; word++) {
            if (!is_lone) fetch_upcoming_word(rows, BFLOAT16, &t, number * UNIT_WORDS + word);
            multiply_word(rows, BFLOAT16, (const uint32_t *)(weights + word * TILE_VECTORS), t.inputs,
                          number * UNIT_WORDS + word, sums);
        }
    }
    end_tile(rows, BFLOAT16, &t, sums);
}

void compressed_tile(int rows, const struct tile *t, uint32_t *plain) {
    if (HAS_AMX) {
        multiply_compressed(0, 1, 0, *t, (words *)plain);
    } else if (plain) {
        WITH_CONSTANT_ROWS(rows, multiply_compressed, 1, 0, *t, (words *)plain)
    } else if (IS_AMD_AVX512 && t->pace) {
        WITH_CONSTANT_ROWS(rows, multiply_compressed, 0, 0, *t, 0)
    } else {
        WITH_CONSTANT_ROWS(rows, multiply_compressed, 0, 1, *t, 0)
    }
}
