// Samples one token from each row of logits, with the noise of `gumbel_noise` in noise.py. The method is
// that of the GPU's kernel, which gpu/kernels/sampling.py describes.
#include "vector.h"

// Below this many logits, waking the other threads costs more than they save.
#define PARALLEL_LOGITS 100000

// One row's sampling parameters, which `SamplingKernel` describes.
struct shaping {
    float temperature, tail, log_share, lowest;
};

struct row {
    const float *logits;
    int64_t width;
    struct shaping shaping;
    float peak;
};

INLINE words scramble(words bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6b;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35;
    return bits ^ bits >> 16;
}

INLINE floats kept(const struct row *row, int64_t start) {
    floats logits = splat(-INFINITY);
    if (start + LANES <= row->width) logits = AT(floats, row->logits + start);
    else memcpy(&logits, row->logits + start, (row->width - start) * sizeof(float));
    return choose(logits >= row->shaping.lowest, logits, splat(-INFINITY));
}

INLINE floats scaled(const struct row *row, int64_t start) {
    return (kept(row, start) - row->peak) / row->shaping.temperature;
}

// Returns the best token under the noise, among those whose scaled logit is above `rejected`.
static int64_t best_above(const struct row *row, const uint32_t *keys, float rejected) {
    float best = -INFINITY;
    int64_t token = 0;
    for (int64_t start = 0; start < row->width; start += LANES) {
        words bits = scramble((words)(LANE_NUMBERS + (int32_t)start) * 0x9e3779b9 + keys[0]);
        floats uniform = (CONVERT((ints)scramble(bits ^ keys[1]) & 0x7fffffff, floats) + 0.5f) * 0x1p-31f;
        // An upper bound on the noise. The noise is below -log(uniform), which can be bounded from the
        // float's bits, so few tokens need a logarithm.
        floats most = 88.04f - CONVERT((ints)uniform, floats) * (0.693147181f * 0x1p-23f);
        floats levels = scaled(row, start);
        ints hopeful = (levels > rejected) & (levels >= row->shaping.log_share) & (levels + most >= best);
        if (!any(hopeful)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (!hopeful[lane]) continue;
            float noisy = levels[lane] - logf(-log1pf(-MIN(uniform[lane], 1 - 0x1p-24f)));
            if (noisy > best) best = noisy, token = start + lane;
        }
    }
    return token;
}

// Whether a token with this scaled logit lies outside the top_p nucleus.
static int in_tail(const struct row *row, float level) {
    double total = 0, below = 0;
    for (int64_t start = 0; start < row->width; start += LANES) {
        floats levels = scaled(row, start), weights = exponential(levels);
        total += lane_sum(weights);
        below += lane_sum(choose(levels <= level, weights, splat(0)));
    }
    return below <= row->shaping.tail * total;
}

static int64_t sample_row(struct row *row, const uint32_t *keys) {
    floats peaks = splat(-INFINITY);
    for (int64_t start = 0; start < row->width; start += LANES) peaks = larger(peaks, kept(row, start));
    row->peak = lane_max(peaks);
    int64_t token = 0;
    if (!(row->shaping.temperature > 0 && isfinite(row->peak))) {
        while (token < row->width - 1 && row->logits[token] != row->peak) token++;
        return token;
    }
    for (float rejected = -INFINITY;;) {
        token = best_above(row, keys, rejected);
        float level = (row->logits[token] - row->peak) / row->shaping.temperature;
        if (!(row->shaping.tail > 0 && level < 0 && level > rejected && in_tail(row, level))) return token;
        rejected = level;
    }
}

void sample_tokens(const float *logits, const struct shaping *shaping, const uint32_t *keys, int64_t rows,
          int64_t width, int64_t *tokens, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1 && rows * width >= PARALLEL_LOGITS)
    for (int64_t i = 0; i < rows; i++)
        tokens[i] = sample_row(&(struct row){logits + i * width, width, shaping[i]}, keys + 2 * i);
}
