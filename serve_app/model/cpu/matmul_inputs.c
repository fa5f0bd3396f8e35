// Converts a product's input rows to the type that its multiply instruction takes.
#include "matmul.h"

#define MOST_ROTATED 128 // the largest group of the Hadamard rotation
#define ROTATED_VECTORS (MOST_ROTATED / LANES)
#define EACH_ROTATED UNROLL for (int i = 0; i < ROTATED_VECTORS; i++)
#define BUTTERFLY(distance)                                                                 \
    if (distance < LANES && distance < group) {                                             \
        floats signs = choose((LANE_NUMBERS & distance) != 0, splat(-1), splat(1));         \
        EACH_ROTATED x[i] = x[i] * signs + SHUFFLE(x[i], x[i], LANE_XOR, distance);         \
    }

// Applies a Hadamard transform to each run of `group` values among MOST_ROTATED, all in registers.
INLINE void hadamard(const float *from, int64_t group, float normaliser, floats *to) {
    floats x[ROTATED_VECTORS];
    EACH_ROTATED x[i] = AT(floats, from + i * LANES);
    BUTTERFLY(1)
    BUTTERFLY(2)
    BUTTERFLY(4)
    BUTTERFLY(8)
    UNROLL for (int distance = 1; distance < ROTATED_VECTORS; distance *= 2)
        if (distance * LANES < group) EACH_ROTATED if (!(i & distance)) {
            floats a = x[i], b = x[i + distance];
            x[i] = a + b;
            x[i + distance] = a - b;
        }
    EACH_ROTATED to[i] = x[i] * normaliser;
}

// Quantises `values` to int8. With `leaves_rest`, the rounding errors replace `values`. A NaN or an
// infinity makes the step NaN.
INLINE struct rounding round_to_int8(floats *values, int64_t vectors, bytes *to, int zero, const int leaves_rest) {
    floats total = {0};
    float step = largest_magnitude(values, vectors) / 127, inverse = 1 / step;
    UNROLL for (int64_t i = 0; i < vectors; i++) {
        floats rounded = nearest(values[i] * inverse);
        to[i] = to_bytes(rounded);
        total += rounded;
        if (leaves_rest) values[i] -= rounded * step;
    }
    float sum = lane_sum(total);
    return isfinite(sum) ? (struct rounding){step, -zero * (int32_t)sum} : (struct rounding){NAN, 0};
}

// Quantises `values` to int16, using only 14 bits of magnitude so that a chunk's sum cannot overflow.
static struct rounding round_to_int16(const floats *values, int64_t vectors, int16_t *to) {
    floats total = {0};
    float step = largest_magnitude(values, vectors) / 16383, inverse = 1 / step;
    for (int64_t i = 0; i < vectors; i++) {
        floats rounded = nearest(values[i] * inverse);
        total += rounded;
        AT(halves, to + i * LANES) = to_halves((words)CONVERT(rounded, ints));
    }
    return (struct rounding){isfinite(lane_sum(total)) ? step : NAN, 0};
}

INLINE void round_in_groups(const int terms, const float *from, int64_t first, int64_t count, struct grouped_input *to) {
    for (int64_t group = first / GROUP; group < (first + count) / GROUP; group++, from += GROUP) {
        floats values[GROUP / LANES];
        UNROLL for (int i = 0; i < GROUP / LANES; i++) values[i] = AT(floats, from + i * LANES);
        UNROLL for (int term = 0; term < terms; term++) {
            bytes *rounded = (bytes *)(to[term].values + group * GROUP);
            struct rounding rounding = round_to_int8(values, GROUP / LANES, rounded, ZERO_LEVEL, term + 1 < terms);
            to[term].totals[group] = rounding.offset / -(float)ZERO_LEVEL;
            if (!HAS_INT8_DOT) rounding.offset &= 0xffff; // see `add_products`
            to[term].roundings[group] = rounding;
        }
    }
}

// Rotates and quantises one chunk of a row for int8 weights, with one step for the whole chunk.
static void round_chunk(const struct matrix *m, const float *from, int64_t count, char *to,
                        struct rounding *rounding) {
    enum { SIZE = CHUNK_WORDS * 4, VECTORS = SIZE / LANES };
    floats values[VECTORS] ALIGNED;
    if (count < SIZE) {
        memcpy(values, from, count * sizeof(float));
        memset((float *)values + count, 0, (SIZE - count) * sizeof(float));
        from = (const float *)values;
    }
    const float normaliser = 1 / sqrtf(MAX(m->rotation, 1));
    for (int64_t i = 0; i < SIZE; i += MOST_ROTATED) {
        fetch_ahead(from + i, BYTES_AHEAD, MOST_ROTATED * sizeof(float), 0);
        hadamard(from + i, m->rotation, normaliser, values + i / LANES);
    }
    if (has_pairs(INT8))
        *rounding = round_to_int16(values, VECTORS, (int16_t *)to);
    else if (!has_dot(INT8))
        memcpy(to, values, sizeof values);
    else
        for (int64_t term = 0; term < m->terms; term++)
            rounding[term] = round_to_int8(values, VECTORS, (bytes *)(to + term * SIZE), INT8_ZERO, term + 1 < m->terms);
}

INLINE void store_input(int narrows, floats values, char *to, int64_t at) {
    if (narrows) AT(halves, to + at * 2) = narrow(BFLOAT16, values);
    else AT(floats, to + at * 4) = values;
}

// Copies `count` inputs for float weights, as bfloat16 or float32, and pads them with zeros to `padded`
// values.
static void copy_floats(const struct matrix *m, const float *from, int64_t first, int64_t count,
                        int64_t padded, char *to) {
    const int narrows = has_dot(m->format);
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) store_input(narrows, AT(floats, from + i), to, first + i);
    for (; i < padded; i += LANES) {
        float last[LANES] = {0};
        memcpy(last, from + i, MAX(count - i, 0) * sizeof(float));
        store_input(narrows, AT(floats, last), to, first + i);
    }
}

void prepare_inputs(const struct operands *x, int64_t row, int64_t first, int64_t count, const float *values) {
    const struct matrix *m = x->m;
    for (int64_t size = chunk_inputs(m), end = first + count, taken; first < end; first += taken, values += taken) {
        int64_t within = first % size, at = (first / size * x->count + row) * terms_of(m);
        char *to = x->values + at * input_row_bytes(m->format);
        taken = MIN(size - within, end - first);
        if (m->format == INT4) {
            if (m->terms == 1) round_in_groups(1, values, within, taken, (struct grouped_input *)to);
            else round_in_groups(2, values, within, taken, (struct grouped_input *)to);
        } else if (m->format == INT8) {
            round_chunk(m, values, taken, to, x->roundings + at);
        } else {
            int is_last = first + taken == m->inputs;
            int64_t padded = is_last ? padded_words(m) * values_per_word(m->format) - first : taken;
            copy_floats(m, values, within, taken, padded, to);
        }
    }
}

int rounds_by_panel(const struct matrix *m) { return m->format == INT4 ? PANEL % GROUP == 0 : m->format != INT8; }

// Converts the first `inputs` values of each of the `rows` into the operands `x`.
void prepare_rows(struct member *me, const struct operands *x, const float *rows, int64_t inputs) {
    // With fewer rows than threads, each row is split into pieces. Otherwise a task is a whole row, since
    // claiming a task has a cost.
    int64_t piece = x->count < me->threads ? 4 * chunk_inputs(x->m) : inputs, pieces = CEIL_DIV(inputs, piece);
    EACH_TASK(me, task, x->count * pieces) {
        int64_t row = task / pieces, first = task % pieces * piece;
        prepare_inputs(x, row, first, MIN(piece, inputs - first), rows + row * x->m->inputs + first);
    }
}

// AMX reads whole tiles of 16 rows, so spare rows are reserved after the last chunk.
static int64_t value_bytes(const struct matrix *m, int64_t pieces) {
    return (pieces + HAS_AMX * AMX_ROWS) * input_row_bytes(m->format);
}
static int64_t pieces_of(const struct matrix *m, int64_t rows) {
    return CEIL_DIV(m->inputs, chunk_inputs(m)) * rows * terms_of(m);
}

int64_t operand_bytes(const struct matrix *m, int64_t rows) {
    int64_t pieces = pieces_of(m, rows);
    return value_bytes(m, pieces) + CEIL_DIV(pieces * sizeof(struct rounding), CACHE_LINE) * CACHE_LINE;
}

struct operands operands_at(const struct matrix *m, int64_t rows, char *memory) {
    return (struct operands){m, rows, memory, (struct rounding *)(memory + value_bytes(m, pieces_of(m, rows)))};
}
