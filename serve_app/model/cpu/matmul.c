// x @ weight.T * scale + bias, summed and returned in float32.
//
// Each row's sums are taken in the same order whatever its neighbours, so results do not depend
// on the batch. While one chunk of weights is multiplied, the next is fetched at an even pace:
// a product takes the longer of its reading and its arithmetic, not their sum.
#include "matmul.h"

#define CHUNK_BYTES (CHUNK_WORDS * PANEL * 4)
#define MOST_ROWS 576 // whose running sums stay in the second-level cache

INLINE floats widen(int format, words packed, int part) {
    if (format == FLOAT32) return (floats)packed;
    if (format == BFLOAT16) return part ? (floats)(packed & 0xffff0000) : (floats)(packed << 16);
    return CONVERT((ints)(packed << (24 - 8 * part)) >> 24, floats);
}

// Assembly, because with the intrinsics GCC moves the sums between registers on every word.
INLINE floats dot(int format, floats sum, words weights, words input) {
#if HAS_BFLOAT16_DOT
    if (format == BFLOAT16) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(input));
#endif
#if HAS_INT8_DOT
    if (format == INT8) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(input));
#endif
    return sum;
}

// Bytes 0 and 2 of each word as 16-bit integers, or else bytes 1 and 3.
INLINE words pair_of(words packed, int part) {
    return (words)((shorts)(part ? packed : packed << 8) >> 8);
}

INLINE floats add_pairs(floats sum, words weights, words input) {
#if HAS_INT16_PAIRS
    words product;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(product) : "x"(weights), "x"(input));
#endif
    return sum;
}

INLINE void multiply_tile(const int rows, const int format, const int fetches, struct tile t) {
    const int integers = format == INT8 && (HAS_INT8_DOT || HAS_INT16_PAIRS);
    const int64_t stride = input_row_bytes(format), parts = values_per_word(format);
    floats sums[TILE_ROWS][TILE_VECTORS];
    EACH_ROW EACH_VECTOR sums[row][v] = (floats)((ints){0} + (integers ? t.roundings[row].offset : 0));
    for (int64_t word = 0; word < t.length; word++, t.weights += PANEL, t.upcoming += t.pace) {
        UNROLL for (int line = 0; line < fetches; line++) PREFETCH(t.upcoming + line * CACHE_LINE);
        if (LANES < 16 || rows <= FEW_ROWS) fetch_ahead(t.weights, PANEL * 4);
        if (rows >= TILE_ROWS - 1) PREFETCH(t.inputs + rows * stride + word * (rows * stride / CHUNK_WORDS));
        if (has_dot(format)) {
            words weights[TILE_VECTORS];
            EACH_VECTOR weights[v] = AT(words, t.weights + v * LANES);
            EACH_ROW {
                words input = (words){0} + ((const uint32_t *)(t.inputs + row * stride))[word];
                EACH_VECTOR sums[row][v] = dot(format, sums[row][v], weights[v], input);
            }
            continue;
        }
        if (has_pairs(format)) {
            UNROLL for (int part = 0; part < 2; part++) {
                words weights[TILE_VECTORS];
                EACH_VECTOR weights[v] = pair_of(AT(words, t.weights + v * LANES), part);
                EACH_ROW {
                    uint32_t pair = ((const uint32_t *)(t.inputs + row * stride))[2 * word + part];
                    EACH_VECTOR sums[row][v] = add_pairs(sums[row][v], weights[v], (words){0} + pair);
                }
            }
            continue;
        }
        UNROLL for (int part = 0; part < parts; part++) {
            floats weights[TILE_VECTORS];
            EACH_VECTOR weights[v] = widen(format, AT(words, t.weights + v * LANES), part);
            EACH_ROW {
                float input = ((const float *)(t.inputs + row * stride))[word * parts + part];
                EACH_VECTOR sums[row][v] = multiply_add(weights[v], input, sums[row][v]);
            }
        }
    }
    EACH_ROW EACH_VECTOR {
        floats *total = (floats *)(t.sums + row * PANEL) + v, sum = sums[row][v];
        floats before = t.fresh ? splat(0) : *total;
        if (integers)
            *total = multiply_add(CONVERT((ints)sum, floats), t.roundings[row].step, before);
        else
            *total = before + sum;
    }
}

#define TILE_FUNCTION(name, format)                                                            \
    static __attribute__((noinline)) void name(int rows, const struct tile *t) {               \
        if (t->pace > CACHE_LINE) {                                                            \
            WITH_CONSTANT_ROWS(rows, multiply_tile, format, 2, *t)                             \
        } else {                                                                               \
            WITH_CONSTANT_ROWS(rows, multiply_tile, format, 1, *t)                             \
        }                                                                                      \
    }
TILE_FUNCTION(float32_tile, FLOAT32)
TILE_FUNCTION(bfloat16_tile, BFLOAT16)
TILE_FUNCTION(int8_tile, INT8)

struct job {
    const struct matrix *m;
    int64_t rows; // counting every term
    char *inputs;
    struct rounding *roundings;
    float *result;
};

static void finish_rows(const struct job *job, int64_t panel, int64_t first, int64_t last,
                        const float *sums) {
    const struct matrix *m = job->m;
    int64_t terms = terms_of(m), column = panel * PANEL, present = m->outputs - column;
    for (int64_t row = first; row < last; row += terms, sums += terms * PANEL) {
        floats values[TILE_VECTORS];
        EACH_VECTOR {
            floats sum = AT(floats, sums + v * LANES);
            if (terms == 2) sum += AT(floats, sums + PANEL + v * LANES);
            if (m->scale) sum *= AT(floats, m->scale + column + v * LANES);
            values[v] = sum + AT(floats, m->bias + column + v * LANES);
        }
        float *to = job->result + row / terms * m->outputs + column;
        if (present >= PANEL)
            EACH_VECTOR AT(floats, to + v * LANES) = values[v];
        else
            memcpy(to, values, present * sizeof(float));
    }
}

// Rows `first` to `last` of one panel. `following` is the panel this thread is likely to take next.
static void multiply_panel(const struct job *job, int64_t panel, int64_t following, int64_t first,
                           int64_t last, char *scratch) {
    const struct matrix *m = job->m;
    int64_t length = padded_words(m), terms = terms_of(m), tiles = CEIL_DIV(last - first, TILE_ROWS);
    const uint32_t *packed = (const uint32_t *)m->weight;
    float *sums = (float *)(scratch + CHUNK_BYTES);
    for (int64_t word = 0, chunk = 0; word < length; word += chunk_words(m), chunk++) {
        struct tile t = {.length = MIN(chunk_words(m), length - word), .fresh = !word};
        int final = word + t.length == length;
        const char *upcoming = scratch;
        if (m->packed) {
            t.weights = packed + (panel * length + word) * PANEL;
            // A lone tile reads without pause, and looks only a little way ahead.
            t.pace = tiles > 1 ? CEIL_DIV(PANEL * 4, tiles) : 0;
            upcoming = (const char *)(final ? packed + following * length * PANEL
                                            : t.weights + t.length * PANEL);
        } else {
            t.weights = (uint32_t *)scratch;
            pack_chunk(m, panel, word, t.length, (uint32_t *)scratch);
        }
        for (int64_t index = 0, row = first; index < tiles; index++) {
            int rows = CEIL_DIV((last - row) / terms, tiles - index) * terms;
            t.inputs = job->inputs + (chunk * job->rows + row) * input_row_bytes(m->format);
            t.roundings = job->roundings + chunk * job->rows + row;
            t.sums = sums + (row - first) * PANEL;
            t.upcoming = upcoming + index * t.length * t.pace;
            if (final)
                for (int64_t at = row / terms; at < (row + rows) / terms; at++)
                    for (int column = 0; column < PANEL; column += CACHE_LINE / 4)
                        __builtin_prefetch(job->result + at * m->outputs + panel * PANEL + column, 1);
            if (m->format == INT4)
                int4_tile(rows, m->has_offsets, &t);
            else
                (m->format == FLOAT32 ? float32_tile : m->format == INT8 ? int8_tile : bfloat16_tile)(rows, &t);
            if (final) finish_rows(job, panel, row, row + rows, t.sums);
            row += rows;
        }
    }
}

#define THREAD_BYTES (CHUNK_BYTES + MOST_ROWS * PANEL * 4)
int omp_get_thread_num(void);

int64_t panel_width(void) { return PANEL; }
int64_t has_dot_instruction(int64_t format) { return has_dot(format == INT4 ? INT8 : format); }

// The scratch memory of `multiply` is this much for each row, and `thread_bytes` for each thread.
int64_t row_bytes(const struct matrix *m) {
    int64_t chunks = CEIL_DIV(padded_words(m), chunk_words(m));
    return chunks * terms_of(m) * (input_row_bytes(m->format) + sizeof(struct rounding));
}
int64_t thread_bytes(void) { return THREAD_BYTES; }

void multiply(const struct matrix *m, const float *x, int64_t count, float *result, char *scratch,
              int64_t threads) {
    int64_t terms = terms_of(m), rows = count * terms, stride = input_row_bytes(m->format);
    int64_t chunks = CEIL_DIV(padded_words(m), chunk_words(m)), panels = CEIL_DIV(m->outputs, PANEL);
    int64_t bands = CEIL_DIV(rows, MOST_ROWS), claimed = 0;
    char *inputs = scratch + threads * THREAD_BYTES;
    struct job job = {m, rows, inputs, (struct rounding *)(inputs + chunks * rows * stride), result};
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2)
        for (int64_t row = 0; row < count; row++)
            for (int64_t chunk = 0; chunk < chunks; chunk++) {
                int64_t at = chunk * rows + row * terms;
                prepare_input(m, x + row * m->inputs, chunk, inputs + at * stride, job.roundings + at);
            }
        // Tasks are claimed, not dealt out, because the server's other processes borrow cores.
        char *own = scratch + omp_get_thread_num() * THREAD_BYTES;
        for (int64_t task; (task = __atomic_fetch_add(&claimed, 1, __ATOMIC_RELAXED)) < bands * panels;) {
            int64_t band = task / panels, panel = task % panels;
            multiply_panel(&job, panel, (panel + threads) % panels, count * band / bands * terms,
                           count * (band + 1) / bands * terms, own);
        }
    }
}
