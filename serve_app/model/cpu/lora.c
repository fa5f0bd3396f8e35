// Adds each row's LoRA update to the result of a matrix product: out += (x @ down.T + shift) @ up.
//
// Rows with the same adapter are computed together, so its weights are read once. No row's result depends
// on the other rows.
#include "vector.h"

// An adapter's factors for one target module. The ranges of inputs and outputs are multiples of the vector
// width. The rank is 0 if the adapter does not change this target.
struct factors {
    const float *down, *shift, *up;
    int64_t rank, first_input, inputs, first_output, outputs;
};

#define FLOATS_AHEAD 128

INLINE void reduce(const int rows, const struct factors *f, const float **x, float *reduced) {
    for (int64_t first = 0; first < f->rank; first += TILE_VECTORS) {
        floats sums[TILE_ROWS][TILE_VECTORS];
        const float *down[TILE_VECTORS];
        EACH_VECTOR down[v] = f->down + MIN(first + v, f->rank - 1) * f->inputs;
        EACH_ROW EACH_VECTOR sums[row][v] = splat(0);
        for (int64_t i = 0; i < f->inputs; i += LANES) {
            EACH_VECTOR __builtin_prefetch(down[v] + i + 2 * FLOATS_AHEAD);
            EACH_ROW {
                floats input = AT(floats, x[row] + f->first_input + i);
                EACH_VECTOR sums[row][v] = multiply_add_lanes(AT(floats, down[v] + i), input, sums[row][v]);
            }
        }
        EACH_ROW EACH_VECTOR {
            int64_t r = MIN(first + v, f->rank - 1);
            reduced[r * TILE_ROWS + row] = lane_sum(sums[row][v]) + f->shift[r];
        }
    }
}

INLINE void expand(const int rows, const int vectors, const struct factors *f, int64_t column,
                   const float *reduced, float **out) {
    floats sums[TILE_ROWS][TILE_VECTORS];
    EACH_ROW EACH_VECTOR sums[row][v] = splat(0);
    for (int64_t r = 0; r < f->rank; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            const float *up = f->up + r * f->outputs + column + v * LANES;
            PREFETCH(up + FLOATS_AHEAD);
            EACH_ROW sums[row][v] = multiply_add(AT(floats, up), reduced[r * TILE_ROWS + row], sums[row][v]);
        }
    EACH_ROW UNROLL for (int v = 0; v < vectors; v++)
        AT(floats, out[row] + f->first_output + column + v * LANES) += sums[row][v];
}

INLINE void adapt_tile(const int rows, const struct factors *f, const float **x, float **out) {
    float reduced[f->rank * TILE_ROWS];
    reduce(rows, f, x, reduced);
    int64_t column = 0;
    for (; column + PANEL <= f->outputs; column += PANEL) expand(rows, TILE_VECTORS, f, column, reduced, out);
    for (; column < f->outputs; column += LANES) expand(rows, 1, f, column, reduced, out);
}

// Row `order[i]` gets the `targets` factors that start at `tables[i] + first`. Rows with the same table
// must be adjacent in `order`.
void adapt(const int64_t *order, const struct factors *const *tables, int64_t count, int64_t first,
           int64_t targets, const float *x, int64_t inputs, float *out, int64_t outputs,
           int64_t threads) {
    int64_t starts[count + 1], tiles = 0;
    for (int64_t i = 0; i < count; i++)
        if (!i || tables[i] != tables[i - 1] || i - starts[tiles - 1] == TILE_ROWS) starts[tiles++] = i;
    starts[tiles] = count;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t tile = 0; tile < tiles; tile++) {
        int rows = starts[tile + 1] - starts[tile];
        const float *from[TILE_ROWS];
        float *to[TILE_ROWS];
        for (int row = 0; row < rows; row++) {
            from[row] = x + order[starts[tile] + row] * inputs;
            to[row] = out + order[starts[tile] + row] * outputs;
        }
        // A single thread handles all of a row's targets, since two targets add to the same outputs.
        const struct factors *f = tables[starts[tile]] + first;
        for (const struct factors *end = f + targets; f < end; f++)
            if (f->rank) WITH_CONSTANT_ROWS(rows, adapt_tile, f, from, to)
    }
}
