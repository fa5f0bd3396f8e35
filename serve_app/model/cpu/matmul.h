// What the parts of a matrix product share.
//
// A word is four bytes of one weight row: one float32, two 16-bit floats or four int8. Packed weights
// are [panels][words][PANEL], so one core reads a panel from start to end. Inputs are
// [chunks][rows][a chunk's values], in the form that the multiplying instruction takes.
//
// In bfloat16, each chunk is then compressed: see compressed.h.
//
// In float16, and in int8 that is multiplied in pairs, a vector of words has all their first halves
// and then all their second ones.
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

struct matrix {
    const char *weight;
    const float *bias, *scale; // padded to whole panels
    const uint16_t *group_scales, *group_offsets; // of int4 weights that are not packed
    int64_t outputs, inputs, format, packed, rotation, has_offsets;
    int64_t terms; // rows of int8 for each input row: its value, then what rounding left over
};

// How to undo the rounding of one row of one chunk, or for int4 of one group.
struct rounding {
    float step;
    // Cancels the INT8_ZERO or ZERO_LEVEL that makes weights unsigned. In int4 it fits 16 bits, and
    // with no dot product the upper half is cleared, so read its value as an int16_t.
    int32_t offset;
};

struct grouped_input {
    int8_t values[CHUNK_GROUPS * GROUP];
    struct rounding roundings[CHUNK_GROUPS];
    float totals[CHUNK_GROUPS]; // of each group's values, for weights that have offsets
};

// A product's input rows, in the form that its instruction takes.
struct operands {
    const struct matrix *m;
    int64_t count; // of rows, each of which has `terms_of(m)` terms
    char *values;
    struct rounding *roundings;
};

// What becomes of a product's results as they leave the registers.
struct epilogue {
    float *result;
    int64_t stride;
    int accumulates; // whether they are added to `result`, as to the residual stream
    const struct activation *activation;
};

// The outputs from `first` on go through GELU, and become the inputs of `next` from `next_first` on.
struct activation {
    int64_t first, tanh_form, next_first;
    const struct operands *next;
    float *unrounded; // if it is not null, they go to these rows of inputs, to be rounded later
};

// Some rows by one chunk of one panel.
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

// One group of one int4 panel with a byte for each weight, for a chunk that many rows will read.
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

// Zen 4 and Zen 5. Their dot products leave two vector ports idle, so a tile unpacks weights almost for
// free. They also bring a chunk from the second-level cache faster when left to themselves.
#define IS_AMD_AVX512 (IS_AMD && LANES == 16 && !HAS_AMX)

// AMD's processors stream a little faster what they need not keep. Intel's would bypass a cache that helps.
#define READ_ONCE (IS_AMD ? 0 : 3)

// The processor's own prefetching stops at the end of each small page, and weights may lie in those.
#define BYTES_AHEAD 4096
INLINE void fetch_ahead(const void *from, int bytes, const int is_read_once) {
    UNROLL for (int line = 0; line < bytes; line += CACHE_LINE) {
        if (is_read_once) __builtin_prefetch((const char *)from + BYTES_AHEAD + line, 0, READ_ONCE);
        else __builtin_prefetch((const char *)from + BYTES_AHEAD + line);
    }
}

// Scratch memory is `thread_bytes` for each thread, and then `operand_bytes` for each set of operands.
int64_t thread_bytes(void);
int64_t operand_bytes(const struct matrix *m, int64_t rows);
struct operands operands_at(const struct matrix *m, int64_t rows, char *memory);

// Inputs `first` to `first + count` of one row, from `values[0]` on. See `rounds_by_panel`.
void prepare_inputs(const struct operands *x, int64_t row, int64_t first, int64_t count, const float *values);
// Whether `prepare_inputs` takes any whole panel by itself. If not, it needs whole rows.
int rounds_by_panel(const struct matrix *m);

// These two are phases of a team.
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

// AVX-512 and Arm have 32 registers: enough for the sums and the totals of half an int4 tile.
#define TOTALS_IN_REGISTERS (HAS_INT8_DOT && LANES != 8)
INLINE int int4_passes(int64_t rows) { return TOTALS_IN_REGISTERS && rows > TILE_ROWS / 2 ? 2 : 1; }

INLINE int64_t groups_in(const struct tile *t, int has_offsets) {
    return t->length * PANEL * 4 / group_bytes(has_offsets);
}

// Every int4 kernel ends a group in this way, which is why they agree to the bit.
INLINE floats add_group(const int has_offsets, floats total, ints sum, floats scale, floats offset,
                        const struct grouped_input *input, int64_t group) {
    floats scaled = CONVERT(sum, floats) * scale;
    if (has_offsets) scaled = multiply_add(offset, input->totals[group], scaled);
    return multiply_add(scaled, input->roundings[group].step, total);
}
