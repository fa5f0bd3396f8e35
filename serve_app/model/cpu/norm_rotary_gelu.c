// LayerNorm, the KV write and GELU.
#include "attention.h"

// Below this many rows, waking the other threads costs more than they save.
#define PARALLEL_ROWS 8

void layer_norm(const float *x, const float *weight, const float *bias, int64_t rows, int64_t width,
                double epsilon, float *result, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
    for (int64_t row = 0; row < rows; row++) {
        const float *from = x + row * width;
        floats total = {0}, squares = {0};
        for (int64_t i = 0; i < width; i += LANES) total += AT(floats, from + i);
        float mean = lane_sum(total) / width;
        for (int64_t i = 0; i < width; i += LANES) {
            floats centred = AT(floats, from + i) - mean;
            squares += centred * centred;
        }
        float scale = 1 / sqrtf(lane_sum(squares) / width + (float)epsilon);
        for (int64_t i = 0; i < width; i += LANES)
            AT(floats, result + row * width + i) =
                (AT(floats, from + i) - mean) * scale * AT(floats, weight + i) + AT(floats, bias + i);
    }
}

// Both forms are x times a distribution function, whose tail is worked out for -|x|.
INLINE floats gelu(floats x, int tanh_form) {
    floats size = magnitude(x), tail;
    if (tanh_form) {
        floats odds = exp_negative(size * (-1.59576912f - 0.0713548163f * size * size));
        tail = odds / (1.f + odds);
    } else {
        // Abramowitz and Stegun's formula 7.1.26 for the error function, good to 1.5e-7.
        floats t = 1.f / (1.f + 0.3275911f * 0.707106781f * size);
        floats series = ((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
        tail = 0.5f * (series * t + 0.254829592f) * t * exp_negative(-0.5f * size * size);
    }
    return x * choose(x < 0.f, tail, 1.f - tail);
}

// A NaN or an infinity makes the scale NaN.
static void store_int8(const float *from, int64_t size, char *block, int64_t slot, int transposed) {
    float scale = largest_magnitude((const floats *)from, size / LANES) / 127, inverse = 1 / scale;
    floats total = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        floats rounded = nearest(AT(floats, from + i) * inverse);
        bytes narrowed = to_bytes(rounded);
        total += rounded;
        if (transposed)
            UNROLL for (int lane = 0; lane < LANES; lane++) block[(i + lane) * BLOCK + slot] = narrowed[lane];
        else
            AT(bytes, block + slot * size + i) = narrowed;
    }
    slot_scales(block, size)[slot] = isfinite(lane_sum(total)) ? scale : NAN;
}

static void remember(const struct step *s, const struct layer *layer, int64_t token, int64_t head) {
    int64_t size = s->head_size, offset = s->slots[token] % BLOCK;
    int64_t block = block_offset(s, s->slots[token] / BLOCK, head);
    const float *query = layer->fused + token * fused_width(s) + head * size;
    const float *value = query + 2 * attention_width(s);
    float key[MOST_HEAD_SIZE];
    rotate(s, query + attention_width(s), s->positions[token], key);
    if (s->format == INT8) {
        store_int8(key, size, layer->keys + block, offset, 1);
        store_int8(value, size, layer->values + block, offset, 0);
        return;
    }
    if (s->format == FLOAT32) {
        float *keys = (float *)(layer->keys + block) + offset;
        for (int64_t i = 0; i < size; i++) keys[i * BLOCK] = key[i];
        memcpy((float *)(layer->values + block) + offset * size, value, size * sizeof(float));
        return;
    }
    uint16_t *keys = (uint16_t *)(layer->keys + block) + offset;
    uint16_t *values = (uint16_t *)(layer->values + block) + offset * size;
    for (int64_t i = 0; i < size; i += LANES) {
        halves narrowed = narrow(s->format, AT(floats, key + i));
        UNROLL for (int lane = 0; lane < LANES; lane++) keys[(i + lane) * BLOCK] = narrowed[lane];
        AT(halves, values + i) = narrow(s->format, AT(floats, value + i));
    }
}

void attend_and_activate(const struct step *s, const float *fused, char *keys, char *values, float *result,
         int64_t threads) {
    struct layer layer = {fused, keys, values, result};
    int64_t claimed = 0;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for collapse(2)
        for (int64_t token = 0; token < s->tokens; token++)
            for (int64_t head = 0; head < s->heads; head++) remember(s, &layer, token, head);
        attend(s, &layer, &claimed);
#pragma omp for schedule(dynamic) nowait
        for (int64_t token = 0; token < s->tokens; token++) {
            const float *from = fused + token * fused_width(s) + 3 * attention_width(s);
            float *to = result + token * result_width(s) + attention_width(s);
            for (int64_t i = 0; i < s->inner; i += LANES)
                AT(floats, to + i) = gelu(AT(floats, from + i), s->tanh_gelu);
        }
    }
}
