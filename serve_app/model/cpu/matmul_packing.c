// Putting weights and inputs in the form that matmul.c reads.
#include "matmul.h"

INLINE void transpose(words square[LANES]) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        words zipped[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], LANE_ZIP, 0);
            zipped[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], LANE_ZIP, LANES / 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}

// Words `first` to `first + count` of one panel, from row-major weights, padded with zeros.
// After every four of them, `gap` bytes are left free.
INLINE void pack_words(const struct matrix *m, int64_t panel, int64_t first, int64_t count,
                       const int64_t gap, char *to) {
    int64_t stride = m->format == INT4 ? m->inputs / 2 : m->inputs * format_bytes(m->format);
    uint32_t flip = m->format == INT8 && HAS_INT8_DOT ? 0x80808080 : 0;
    for (int64_t column = 0; column < PANEL; column += LANES)
        for (int64_t word = 0; word < count; word += LANES) {
            int64_t row = panel * PANEL + column, byte = (first + word) * 4;
            const char *from = m->weight + row * stride + byte;
            words square[LANES];
            if (row + LANES <= m->outputs && byte + LANES * 4 <= stride) {
                UNROLL for (int i = 0; i < LANES; i++) {
                    square[i] = AT(words, from + i * stride);
                    PREFETCH(from + (i + LANES) * stride);
                }
            } else {
                words edge[LANES] = {0};
                for (int i = 0; i < LANES && row + i < m->outputs && byte < stride; i++)
                    memcpy(edge + i, from + i * stride, MIN(LANES * 4, stride - byte));
                UNROLL for (int i = 0; i < LANES; i++) square[i] = edge[i];
            }
            transpose(square);
            UNROLL for (int64_t i = 0; i < LANES; i++) if (!gap || word + i < count)
                AT(words, to + ((word + i) * PANEL + column) * 4 + (word + i) / GROUP_WORDS * gap) = square[i] ^ flip;
        }
}

void pack_chunk(const struct matrix *m, int64_t panel, int64_t first, int64_t count, uint32_t *to) {
    if (m->format != INT4) return pack_words(m, panel, first, count, 0, (char *)to);
    int64_t stride = group_bytes(m->has_offsets), levels = GROUP_WORDS * PANEL * 4;
    int64_t start = first * PANEL * 4 / stride, groups = count * PANEL * 4 / stride;
    pack_words(m, panel, start * GROUP_WORDS, groups * GROUP_WORDS, stride - levels, (char *)to);
    for (int64_t column = 0, row = panel * PANEL; column < PANEL; column++, row++)
        for (int64_t group = 0; group < groups; group++) {
            uint16_t *scales = (uint16_t *)((char *)to + group * stride + levels);
            int64_t at = MIN(row, m->outputs - 1) * (m->inputs / GROUP) + start + group;
            scales[column] = m->group_scales[at];
            if (m->has_offsets) scales[PANEL + column] = m->group_offsets[at];
        }
}

int64_t packed_bytes(const struct matrix *m) {
    return CEIL_DIV(m->outputs, PANEL) * PANEL * padded_words(m) * 4;
}

void pack(const struct matrix *m, uint32_t *to, int64_t threads) {
    int64_t length = padded_words(m);
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < CEIL_DIV(m->outputs, PANEL); panel++)
        for (int64_t word = 0; word < length; word += chunk_words(m))
            pack_chunk(m, panel, word, MIN(chunk_words(m), length - word),
                       to + (panel * length + word) * PANEL);
}

#define BUTTERFLY(x, distance)                                  \
    if (distance < LANES && distance < group)                   \
    x = SHUFFLE(x, x, LANE_XOR, distance) + choose((LANE_NUMBERS & distance) != 0, -x, x)

static void hadamard(floats *values, int64_t vectors, int64_t group) {
    float normaliser = 1 / sqrtf(group);
    for (int64_t i = 0; i < vectors; i++) {
        floats x = values[i] * normaliser;
        BUTTERFLY(x, 1);
        BUTTERFLY(x, 2);
        BUTTERFLY(x, 4);
        BUTTERFLY(x, 8);
        values[i] = x;
    }
    for (int64_t distance = 1; distance * LANES < group; distance *= 2)
        for (int64_t start = 0; start < vectors; start += 2 * distance)
            for (int64_t i = start; i < start + distance; i++) {
                floats a = values[i], b = values[i + distance];
                values[i] = a + b;
                values[i + distance] = a - b;
            }
}

// Leaves the remainders in `values`. A NaN or an infinity makes the step NaN.
INLINE struct rounding round_to_int8(floats *values, int64_t vectors, bytes *to, int zero) {
    floats total = {0};
    float step = largest_magnitude(values, vectors) / 127, inverse = 1 / step;
    for (int64_t i = 0; i < vectors; i++) {
        floats rounded = nearest(values[i] * inverse);
        to[i] = to_bytes(rounded);
        total += rounded;
        values[i] -= rounded * step;
    }
    float sum = lane_sum(total);
    return isfinite(sum) ? (struct rounding){step, -zero * (int32_t)sum} : (struct rounding){NAN, 0};
}

#define EVENS_FIRST(i, x) (i / 4 * 4 + i % 2 * 2 + i % 4 / 2)

// In the order of `pair_of`. With 14 bits, a chunk's sum cannot overflow.
static struct rounding round_to_int16(const floats *values, int64_t vectors, int16_t *to) {
    floats total = {0};
    float step = largest_magnitude(values, vectors) / 16383, inverse = 1 / step;
    for (int64_t i = 0; i < vectors; i++) {
        floats rounded = nearest(values[i] * inverse);
        total += rounded;
        rounded = SHUFFLE(rounded, rounded, EVENS_FIRST, 0);
        AT(halves, to + i * LANES) = CONVERT(CONVERT(rounded, ints), halves);
    }
    return (struct rounding){isfinite(lane_sum(total)) ? step : NAN, 0};
}

static void round_in_groups(const struct matrix *m, const float *from, int64_t chunk,
                            struct grouped_input *to) {
    int64_t first = chunk * CHUNK_GROUPS, groups = MIN(CHUNK_GROUPS, m->inputs / GROUP - first);
    for (int64_t group = 0; group < groups; group++) {
        floats values[GROUP / LANES];
        memcpy(values, from + (first + group) * GROUP, sizeof values);
        for (int64_t term = 0; term < m->terms; term++) {
            bytes *rounded = (bytes *)(to[term].values + group * GROUP);
            to[term].roundings[group] = round_to_int8(values, GROUP / LANES, rounded, ZERO_LEVEL);
        }
    }
}

// One chunk of one input row.
void prepare_input(const struct matrix *m, const float *from, int64_t chunk, char *to,
                   struct rounding *rounding) {
    if (m->format == INT4) return round_in_groups(m, from, chunk, (struct grouped_input *)to);
    floats values[CHUNK_WORDS * 4 / LANES] __attribute__((aligned(CACHE_LINE)));
    int64_t size = CHUNK_WORDS * values_per_word(m->format), vectors = size / LANES;
    int64_t present = MIN(size, m->inputs - chunk * size);
    memcpy(values, from + chunk * size, present * sizeof(float));
    memset((float *)values + present, 0, (size - present) * sizeof(float));
    if (m->rotation) hadamard(values, vectors, m->rotation);
    if (has_pairs(m->format))
        *rounding = round_to_int16(values, vectors, (int16_t *)to);
    else if (!has_dot(m->format))
        memcpy(to, values, size * sizeof(float));
    else if (m->format == BFLOAT16)
        for (int64_t i = 0; i < vectors; i++) ((halves *)to)[i] = narrow(BFLOAT16, values[i]);
    else
        for (int64_t term = 0; term < m->terms; term++)
            rounding[term] = round_to_int8(values, vectors, (bytes *)(to + term * size), 128);
}
