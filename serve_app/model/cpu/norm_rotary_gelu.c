// LayerNorm, the rotary embedding and GELU. They are never inlined, so that every caller gets identical
// results.
#include "attention.h"
#include "matmul.h"

// Below this many rows, waking the other threads costs more than they save.
#define PARALLEL_ROWS 8

NOINLINE void normalise(const float *from, const float *weight, const float *bias, int64_t width,
                        float epsilon, float *to) {
    floats total = {0}, squares = {0};
    for (int64_t i = 0; i < width; i += LANES) total += AT(floats, from + i);
    float mean = lane_sum(total) / width;
    for (int64_t i = 0; i < width; i += LANES) {
        floats centred = AT(floats, from + i) - mean;
        squares += centred * centred;
    }
    float scale = 1 / sqrtf(lane_sum(squares) / width + epsilon);
    for (int64_t i = 0; i < width; i += LANES)
        AT(floats, to + i) = (AT(floats, from + i) - mean) * scale * AT(floats, weight + i) + AT(floats, bias + i);
}

void layer_norm(const float *x, const float *weight, const float *bias, int64_t rows, int64_t width,
                double epsilon, float *result, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows >= PARALLEL_ROWS)
    for (int64_t row = 0; row < rows; row++)
        normalise(x + row * width, weight, bias, width, epsilon, result + row * width);
}

NOINLINE void rotate(const struct step *s, const float *head, int64_t position, float *to) {
    const float *cosines = s->rotary + position * s->rotary_dim;
    const float *sines = cosines + s->rotary_dim / 2;
    memcpy(to, head, s->head_size * sizeof(float));
    for (int64_t pair = 0; pair < s->rotary_dim / 2; pair++) {
        float even = head[2 * pair], odd = head[2 * pair + 1];
        to[2 * pair] = even * cosines[pair] - odd * sines[pair];
        to[2 * pair + 1] = odd * cosines[pair] + even * sines[pair];
    }
}

// GELU in its tanh or erf form. Both are x times a cumulative distribution function, which is computed from
// its tail at -|x|.
INLINE floats gelu_lanes(floats x, int tanh_form) {
    floats size = magnitude(x), tail;
    if (tanh_form) {
        floats odds = exponential(size * (-1.59576912f - 0.0713548163f * size * size));
        tail = odds / (1.f + odds);
    } else {
        // Abramowitz and Stegun's formula 7.1.26 for the error function, good to 1.5e-7.
        floats t = 1.f / (1.f + 0.3275911f * 0.707106781f * size);
        floats series = ((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
        tail = 0.5f * (series * t + 0.254829592f) * t * exponential(-0.5f * size * size);
    }
    return x * choose(x < 0.f, tail, 1.f - tail);
}

NOINLINE void gelu(const float *from, int64_t count, int64_t tanh_form, float *to) {
    for (int64_t i = 0; i < count; i += LANES) AT(floats, to + i) = gelu_lanes(AT(floats, from + i), tanh_form);
}
