// Packs row-major weights into the panels that matmul.h describes.
#include "compressed.h"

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

// Packs words `first` up to `first + count` of one panel, padded with zeros. After every four words, `gap`
// bytes are left free for int4's scales.
INLINE void pack_words(const struct matrix *m, int64_t panel, int64_t first, int64_t count,
                       const int64_t gap, char *to) {
    int64_t stride = m->format == INT4 ? m->inputs / 2 : m->inputs * format_bytes(m->format);
    uint32_t flip = m->format == INT8 ? INT8_ZERO * 0x01010101u : 0;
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
            UNROLL for (int64_t i = 0; i < LANES; i++) if (!gap || word + i < count) {
                char *vector = to + ((word + i) * PANEL + column) * 4 + (word + i) / GROUP_WORDS * gap;
                if (m->format == FLOAT16 || has_pairs(m->format)) {
                    AT(halves, vector) = to_halves(square[i]);
                    AT(halves, vector + sizeof(halves)) = to_halves(square[i] >> 16);
                } else {
                    AT(words, vector) = square[i] ^ flip;
                }
            }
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

// Packs one panel into `to`, and returns its size in bytes. If `to` is null, only the size is computed.
static int64_t pack_panel(const struct matrix *m, int64_t panel, char *to) {
    int64_t length = padded_words(m), size = 0;
    for (int64_t word = 0; word < length; word += chunk_words(m)) {
        int64_t count = MIN(chunk_words(m), length - word);
        if (m->format == BFLOAT16) {
            uint32_t plain[CHUNK_WORDS * PANEL] ALIGNED;
            pack_chunk(m, panel, word, count, plain);
            size += compress_chunk(plain, count, to ? (struct compressed_chunk *)(to + size) : 0);
        } else {
            if (to) pack_chunk(m, panel, word, count, (uint32_t *)(to + size));
            size += count * PANEL * 4;
        }
    }
    return size;
}

// Returns the size of the packed matrix, and fills `starts` with each panel's byte offset, for `pack`.
int64_t packed_bytes(const struct matrix *m, int64_t *starts, int64_t threads) {
    int64_t panels = CEIL_DIV(m->outputs, PANEL);
    int64_t total = m->format == BFLOAT16 ? CEIL_DIV(panels * sizeof *starts, CACHE_LINE) * CACHE_LINE : 0;
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < panels; panel++) starts[panel] = pack_panel(m, panel, 0);
    for (int64_t panel = 0; panel < panels; panel++) {
        int64_t size = starts[panel];
        starts[panel] = total;
        total += size;
    }
    return total;
}

void pack(const struct matrix *m, const int64_t *starts, char *to, int64_t threads) {
    int64_t panels = CEIL_DIV(m->outputs, PANEL);
    if (m->format == BFLOAT16) memcpy(to, starts, panels * sizeof *starts);
#pragma omp parallel for num_threads(threads)
    for (int64_t panel = 0; panel < panels; panel++) pack_panel(m, panel, to + starts[panel]);
}
