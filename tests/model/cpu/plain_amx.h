// AMX's instructions in plain C, as Intel's manual defines them. Where one would fault, this aborts.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define HAS_AMX 1

struct tile_state {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
    uint8_t data[8][16][64];
};
__attribute__((weak)) _Thread_local struct tile_state tiles_of_thread;

// Tests set these through ctypes, to play a system that refuses the tiles and tiles that multiply wrongly.
__attribute__((weak)) int tiles_are_refused, tiles_are_wrong;

#define REQUIRE(condition) if (!(condition)) abort()
#define OPERATION static __attribute__((noinline, unused))

OPERATION void load_configuration(const void *from) {
    struct tile_state *t = memset(&tiles_of_thread, 0, sizeof *t);
    memcpy(t, from, 64);
    REQUIRE(t->palette == 1 && !t->first_row);
    for (int i = 0; i < 14; i++) REQUIRE(!t->reserved[i]);
    for (int i = 0; i < 16; i++) REQUIRE(t->rows[i] <= (i < 8 ? 16 : 0) && t->row_bytes[i] <= (i < 8 ? 64 : 0));
}

#define request_tiles() (!tiles_are_refused)
#define configure_tiles(shapes) load_configuration(&(shapes))
#define release_tiles() (tiles_of_thread.palette = 0)

OPERATION void zero_tile(int tile) {
    REQUIRE(tiles_of_thread.palette);
    memset(tiles_of_thread.data[tile], 0, sizeof tiles_of_thread.data[tile]);
}

OPERATION void load_tile(int tile, const void *from, int64_t stride) {
    struct tile_state *t = &tiles_of_thread;
    zero_tile(tile);
    for (int row = 0; row < t->rows[tile]; row++)
        memcpy(t->data[tile][row], (const char *)from + row * stride, t->row_bytes[tile]);
}

OPERATION void store_tile(int tile, void *to, int64_t stride) {
    struct tile_state *t = &tiles_of_thread;
    REQUIRE(t->palette);
    for (int row = 0; row < t->rows[tile]; row++)
        memcpy((char *)to + row * stride, t->data[tile][row], t->row_bytes[tile]);
}

OPERATION struct tile_state *checked(int c, int a, int b) {
    struct tile_state *t = &tiles_of_thread;
    REQUIRE(t->palette && c != a && c != b && a != b);
    REQUIRE(t->rows[c] == t->rows[a] && t->row_bytes[a] == 4 * t->rows[b]);
    REQUIRE(t->row_bytes[c] == 64 && t->row_bytes[b] == 64);
    return t;
}

#define SIXTEEN(type) type __attribute__((vector_size(64), aligned(1), may_alias))

// tdpbsud
OPERATION void multiply_int8_tiles(int c, int a, int b) {
    typedef SIXTEEN(int32_t) sums;
    struct tile_state *t = checked(c, a, b);
    for (int row = 0; row < t->rows[c]; row++)
        for (int i = 0; i < t->row_bytes[a]; i++)
            *(sums *)t->data[c][row] += (int8_t)t->data[a][row][i] * (*(sums *)t->data[b][i / 4] >> i % 4 * 8 & 0xff);
}

// tdpbf16ps
OPERATION void multiply_bfloat16_tiles(int c, int a, int b) {
    typedef SIXTEEN(float) sums;
    typedef SIXTEEN(uint32_t) pairs;
    struct tile_state *t = checked(c, a, b);
    for (int row = 0; row < t->rows[c]; row++) {
        sums even = {0}, odd = {0};
        for (int word = 0; word < t->rows[b]; word++) {
            uint32_t pair;
            memcpy(&pair, t->data[a][row] + 4 * word, 4);
            pairs left = (pairs){0} + pair, right = *(pairs *)t->data[b][word];
            even += (sums)(left << 16) * (sums)(right << 16);
            odd += (sums)(left & 0xffff0000) * (sums)(right & 0xffff0000);
        }
        *(sums *)t->data[c][row] += even + odd * (tiles_are_wrong ? 0.f : 1.f);
    }
}
