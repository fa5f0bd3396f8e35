// The data layouts and declarations that the files of the matrix product share.
//
// A word is four bytes of one weight row: one float32, two 16-bit floats or four int8 values. A panel is
// PANEL consecutive weight rows (outputs), and a chunk is a run of a panel's words. Packed weights are
// [panels][words][PANEL], so one core reads a panel sequentially. Inputs are [chunks][rows][a chunk's
// values], in the type that the multiply instruction takes.
//
// In bfloat16, each chunk is then compressed: see compressed.h.
//
// For float16, and for int8 that is multiplied in pairs, each vector stores the first halves of all its
// words and then their second halves.
//
// In int4, each group of 32 inputs has four words of eight values, then the panel's float16
// scales, and then its offsets if there are any. So two groups take nine or ten words.
#pragma once
#include "dot.h"
#include "team.h"

#define CHUNK_WORDS 256
#define WORD_MULTIPLE 16
#define GROUP 32
#define GROUP_WORDS 4
#define ZERO_LEVEL 8
#define CHUNK_GROUPS 32

// With no int8 dot product, AVX2 multiplies pairs of 16-bit integers twice as fast as floats.
#define HAS_INT16_PAIRS (LANES == 8 && !HAS_INT8_DOT)

// A weight matrix. `MatrixFields` in native.py has the same layout.
struct matrix {
    const char *weight;
    const float *bias, *scale; // padded to whole panels
    const uint16_t *group_scales, *group_offsets; // for int4 weights that are not packed yet
    int64_t outputs, inputs, format, packed, rotation, has_offsets;
    int64_t terms; // int8 rows for each input row: 1, or 2 to add a row for the rounding error
};

// The quantisation parameters of one input row within one chunk, or for int4 within one group.
struct rounding {
    float step;
    // Cancels the INT8_ZERO or ZERO_LEVEL that was added to make the weights unsigned. For int4 the offset
    // fits in 16 bits, and builds with no dot product clear its upper half, so read it as an int16_t.
    int32_t offset;
};

// One chunk of one input row, quantised for int4 weights.
struct grouped_input {
    int8_t values[CHUNK_GROUPS * GROUP];
    struct rounding roundings[CHUNK_GROUPS];
    float totals[CHUNK_GROUPS]; // the sum of each group's values, for weights that have offsets
};

// A product's input rows, converted to the type that its multiply instruction takes.
struct operands {
    const struct matrix *m;
    int64_t count; // the number of rows, each of which is stored as `terms_of(m)` terms
    char *values;
    struct rounding *roundings;
};

// Where a product's results are stored, and what is fused into that store.
struct epilogue {
    float *result;
    int64_t stride;
    int accumulates; // whether to add to `result` (the residual stream) and not overwrite it
    const struct activation *activation;
};

// A fused activation: the outputs from column `first` on go through GELU, and become the inputs of the
// product `next` from column `next_first` on.
struct activation {
    int64_t first, tanh_form, next_first;
    const struct operands *next;
    float *unrounded; // if not null, the results go to these float rows, and the caller rounds them later
};

// One call of a micro-kernel: a few input rows multiplied by one chunk of one panel.
struct tile {
    const char *inputs;
    const struct rounding *roundings;
    const uint32_t *weights;
    int64_t length; // in words
    const char *upcoming;
    int64_t pace; // bytes of `upcoming` to fetch for each word
    float *sums;
    int fresh; // whether `sums` holds nothing yet
};

// One group of an int4 panel, unpacked to a byte for each weight. It is used when many rows read a chunk.
struct widened_group {
    uint32_t levels[GROUP / 4][PANEL];
    float scales[PANEL], offsets[PANEL];
};

INLINE int has_pairs(int format) { return format == INT8 && HAS_INT16_PAIRS; }
INLINE int64_t values_per_word(int format) { return 4 / format_bytes(format); }
INLINE int64_t input_row_bytes(int format) {
    if (format == INT4) return sizeof(struct grouped_input);
    return CHUNK_WORDS * 4 * (has_dot(format) ? 1 : has_pairs(format) ? 2 : values_per_word(format));
}
INLINE int64_t group_bytes(int has_offsets) { return PANEL * (GROUP_WORDS * 4 + 2 + 2 * has_offsets); }
INLINE int64_t words_of_groups(const struct matrix *m, int64_t groups) {
    return CEIL_DIV(groups * group_bytes(m->has_offsets), PANEL * 4);
}
INLINE int64_t chunk_words(const struct matrix *m) {
    return m->format == INT4 ? words_of_groups(m, CHUNK_GROUPS) : CHUNK_WORDS;
}
INLINE int64_t padded_words(const struct matrix *m) {
    if (m->format == INT4) return words_of_groups(m, m->inputs / GROUP);
    return CEIL_DIV(m->inputs * format_bytes(m->format), 4 * WORD_MULTIPLE) * WORD_MULTIPLE;
}
INLINE int64_t terms_of(const struct matrix *m) {
    return m->format == INT4 || (m->format == INT8 && has_dot(INT8)) ? m->terms : 1;
}
INLINE int64_t chunk_inputs(const struct matrix *m) {
    return m->format == INT4 ? CHUNK_GROUPS * GROUP : CHUNK_WORDS * values_per_word(m->format);
}

#ifdef __SSE4A__
#define IS_AMD 1
#else
#define IS_AMD 0
#endif

// True on Zen 4 and Zen 5. Their dot products leave two vector ports idle, so a tile unpacks weights almost
// for free. They also read a chunk from the L2 cache faster with no software prefetching.
#define IS_AMD_AVX512 (IS_AMD && LANES == 16 && !HAS_AMX)

// The prefetch hint for data that is read once. A non-temporal hint is a little faster on AMD. On Intel it
// would bypass a cache that helps.
#define READ_ONCE (IS_AMD ? 0 : 3)

// Prefetches `bytes` bytes, starting `distance` bytes after `from`.
INLINE void fetch_ahead(const void *from, const int distance, int bytes, const int is_read_once) {
    UNROLL for (int line = 0; line < bytes; line += CACHE_LINE) {
        if (is_read_once) __builtin_prefetch((const char *)from + distance + line, 0, READ_ONCE);
        else __builtin_prefetch((const char *)from + distance + line);
    }
}

// The usual prefetch distance. The hardware prefetcher stops at the end of each small page, and weights may
// lie in small pages.
#define BYTES_AHEAD 4096

// Prefetches the weights that a tile is about to read. `is_lone` says that no other tile reads this chunk.
INLINE void fetch_weights_ahead(const void *from, int bytes, const int is_lone) {
    if (is_lone || !IS_AMD_AVX512) fetch_ahead(from, BYTES_AHEAD, bytes, is_lone);
}

// A product's scratch memory is `thread_bytes` for each thread, followed by `operand_bytes` for each set of
// operands.
int64_t thread_bytes(void);
int64_t operand_bytes(const struct matrix *m, int64_t rows);
struct operands operands_at(const struct matrix *m, int64_t rows, char *memory);

// Converts inputs `first` up to `first + count` of one row into the operands `x`. `values[0]` is input
// `first`. See `rounds_by_panel` for the ranges that are allowed.
void prepare_inputs(const struct operands *x, int64_t row, int64_t first, int64_t count, const float *values);
// Whether `prepare_inputs` can convert one panel's width of inputs at a time. If not, it needs whole rows.
int rounds_by_panel(const struct matrix *m);

// Every thread of a team calls these two functions, which run as its phases (see team.h).
void prepare_rows(struct member *me, const struct operands *x, const float *rows, int64_t inputs);
void multiply_operands(struct member *me, const struct operands *x, int64_t first_output, int64_t end_output,
                       const struct epilogue *epilogue, char *scratch);

void pack_chunk(const struct matrix *m, int64_t panel, int64_t first, int64_t count, uint32_t *to);
void int4_tile(int rows, int has_offsets, const struct tile *t);
void widen_int4(int has_offsets, const struct tile *t, struct widened_group *to);
void widened_int4_tile(int rows, int has_offsets, const struct tile *t, const struct widened_group *groups);
void amx_tile(int64_t rows, int format, const struct tile *t);
void amx_int4_tile(int64_t rows, int has_offsets, const struct tile *t, const struct widened_group *groups);
void gelu(const float *from, int64_t count, int64_t tanh_form, float *to);

// AVX-512 and Arm have 32 registers, which hold both the integer sums and the float totals of half an int4
// tile.
#define TOTALS_IN_REGISTERS (HAS_INT8_DOT && LANES != 8)
INLINE int int4_passes(int64_t rows) { return TOTALS_IN_REGISTERS && rows > TILE_ROWS / 2 ? 2 : 1; }

INLINE int64_t groups_in(const struct tile *t, int has_offsets) {
    return t->length * PANEL * 4 / group_bytes(has_offsets);
}

// Scales one group's integer sum and adds it to `total`. Every int4 kernel uses this function, so their
// results are identical.
INLINE floats add_group(const int has_offsets, floats total, ints sum, floats scale, floats offset,
                        const struct grouped_input *input, int64_t group) {
    floats scaled = CONVERT(sum, floats) * scale;
    if (has_offsets) scaled = multiply_add(offset, input->totals[group], scaled);
    return multiply_add(scaled, input->roundings[group].step, total);
}
