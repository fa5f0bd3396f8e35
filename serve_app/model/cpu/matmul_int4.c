// The matrix product's micro-kernels for int4 weights.
#include "matmul_int4.h"

void widen_int4(int has_offsets, const struct tile *t, struct widened_group *to) {
    const char *group = (const char *)t->weights;
    for (int64_t left = groups_in(t, has_offsets); left; left--, group += group_bytes(has_offsets), to++)
        EACH_VECTOR {
            UNROLL for (int word = 0; word < GROUP / 4; word++)
                AT(words, to->levels[word] + v * LANES) = levels_of(group, word % GROUP_WORDS, word / GROUP_WORDS, v);
            AT(floats, to->scales + v * LANES) = scale_of(group, v);
            if (has_offsets) AT(floats, to->offsets + v * LANES) = offset_of(group, v);
        }
}

// Prefetches one group's share of the next tile's inputs. With many rows, those inputs are no longer in the
// nearest caches.
INLINE void fetch_next_inputs(const int rows, const int vectors, int first, const struct grouped_input *inputs,
                              int64_t group) {
    const int64_t share = rows * sizeof *inputs / CHUNK_GROUPS / (TILE_VECTORS / vectors);
    const char *from = (const char *)(inputs + rows) + (first / vectors * CHUNK_GROUPS + group) * share;
    UNROLL for (int line = 0; line < share; line += CACHE_LINE) PREFETCH(from + line);
}

#define EACH_OF_THE_VECTORS UNROLL for (int v = 0; v < vectors; v++)

// Computes `vectors` vectors of the panel's outputs, starting at vector `first`. The weights come from
// `widened` if `is_widened` is set, and otherwise from the tile's packed chunk.
INLINE void multiply_vectors(const int rows, const int vectors, int first, const int has_offsets,
                             const int is_widened, struct tile *t, const struct widened_group *widened) {
    const struct grouped_input *inputs = (const struct grouped_input *)t->inputs;
    const int64_t stride = group_bytes(has_offsets), groups = groups_in(t, has_offsets);
    const int64_t pace = t->length * t->pace * vectors / TILE_VECTORS / groups;
    const int is_lone = !is_widened && int4_passes(rows) == 1 && !t->pace; // the only pass over these weights
    const char *weights = (const char *)t->weights;
    floats in_registers[TILE_ROWS][TILE_VECTORS], *stored = (floats *)t->sums + first;
    floats *totals = TOTALS_IN_REGISTERS ? in_registers[0] : stored;
    EACH_ROW EACH_OF_THE_VECTORS in_registers[row][v] = stored[row * TILE_VECTORS + v];
    for (int64_t group = 0; group < groups; group++, weights += stride, t->upcoming += pace) {
        for (int64_t line = 0; line < pace; line += CACHE_LINE) PREFETCH(t->upcoming + line);
        if (is_widened || int4_passes(rows) > 1) fetch_next_inputs(rows, vectors, first, inputs, group);
        // Without this, GCC would keep the totals in registers and spill the sums.
        if (!TOTALS_IN_REGISTERS) MEMORY_BARRIER();
        ints sums[TILE_ROWS][TILE_VECTORS];
        EACH_ROW EACH_OF_THE_VECTORS sums[row][v] = (ints){0} + inputs[row].roundings[group].offset;
        UNROLL for (int word = 0; word < GROUP_WORDS; word++) {
            if (is_lone) fetch_weights_ahead(weights + word * stride / GROUP_WORDS, stride / GROUP_WORDS, 1);
            UNROLL for (int high = 0; high < 2; high++) {
                const int at = high * GROUP_WORDS + word;
                words levels[TILE_VECTORS];
                EACH_OF_THE_VECTORS levels[v] = is_widened ? AT(words, widened[group].levels[at] + (first + v) * LANES)
                                                           : levels_of(weights, word, high, first + v);
                EACH_OF_THE_VECTORS KEEP_IN_REGISTER(levels[v]);
                EACH_ROW {
                    words input = broadcast_word(inputs[row].values + group * GROUP + at * 4);
                    EACH_OF_THE_VECTORS sums[row][v] = add_products(sums[row][v], levels[v], input);
                }
            }
        }
        EACH_OF_THE_VECTORS {
            const int column = (first + v) * LANES;
            floats scale = is_widened ? AT(floats, widened[group].scales + column) : scale_of(weights, first + v);
            floats offset = splat(0);
            if (has_offsets) offset = is_widened ? AT(floats, widened[group].offsets + column) : offset_of(weights, first + v);
            EACH_ROW {
                floats *total = totals + row * TILE_VECTORS + v;
                *total = add_group(has_offsets, *total, whole_sum(sums[row][v]), scale, offset, inputs + row, group);
            }
        }
    }
    if (TOTALS_IN_REGISTERS) EACH_ROW EACH_OF_THE_VECTORS stored[row * TILE_VECTORS + v] = in_registers[row][v];
}

INLINE void multiply_groups(const int rows, const int has_offsets, const int is_widened, struct tile t,
                            const struct widened_group *widened) {
    const int vectors = TILE_VECTORS / int4_passes(rows);
    if (t.fresh) memset(t.sums, 0, rows * PANEL * sizeof(float));
    _Pragma("GCC unroll 1") for (int first = 0; first < TILE_VECTORS; first += vectors)
        multiply_vectors(rows, vectors, first, has_offsets, is_widened, &t, widened);
}

void int4_tile(int rows, int has_offsets, const struct tile *t) {
    if (has_offsets) {
        WITH_CONSTANT_ROWS(rows, multiply_groups, 1, 0, *t, 0)
    } else {
        WITH_CONSTANT_ROWS(rows, multiply_groups, 0, 0, *t, 0)
    }
}

void widened_int4_tile(int rows, int has_offsets, const struct tile *t, const struct widened_group *groups) {
    if (has_offsets) {
        WITH_CONSTANT_ROWS(rows, multiply_groups, 1, 1, *t, groups)
    } else {
        WITH_CONSTANT_ROWS(rows, multiply_groups, 0, 1, *t, groups)
    }
}
