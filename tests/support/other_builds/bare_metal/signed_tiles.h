// Bochs 3.0 takes every byte of a tile as unsigned. So `tdpbsud` is run twice, on bytes that mean the
// same either way: for the negative inputs' magnitudes, and for the positive inputs.
#include "amx.h"

#if HAS_AMX
static int8_t all_inputs[AMX_ROWS * 64], some_inputs[AMX_ROWS * 64];
static int32_t tile_totals[AMX_ROWS * 16];

static __attribute__((noinline, unused)) void negate_totals_and_select(int sign) {
    for (int i = 0; i < AMX_ROWS * 16; i++) tile_totals[i] = -tile_totals[i];
    for (int i = 0; i < AMX_ROWS * 64; i++) some_inputs[i] = sign * all_inputs[i] > 0 ? sign * all_inputs[i] : 0;
}

#undef multiply_int8_tiles
#define multiply_int8_tiles(sums, inputs, weights)  \
    do {                                            \
        store_tile(inputs, all_inputs, 64);         \
        for (int sign = -1; sign <= 1; sign += 2) { \
            store_tile(sums, tile_totals, 64);      \
            negate_totals_and_select(sign);         \
            load_tile(sums, tile_totals, 64);       \
            load_tile(inputs, some_inputs, 64);     \
            _tile_dpbsud(sums, inputs, weights);    \
        }                                           \
        load_tile(inputs, all_inputs, 64);          \
    } while (0)
#endif
