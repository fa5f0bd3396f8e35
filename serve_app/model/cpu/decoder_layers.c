// Every layer of a step in one call.
//
// Each product pushes the interpreter out of the caches, and while it finds its way back the other
// threads fall asleep. For a few tokens, that costs about 5% of the step.
#include "attention.h"
#include "matmul.h"

struct block {
    const float *norm_weight, *norm_bias;
    const struct matrix *expand, *contract;
};

// `spare` holds two rows of the residual stream's width and two of the products', for each token.
void run_layers(const struct step *s, const struct block *blocks, int64_t count, float *hidden,
                double epsilon, char *cache, int64_t layer_bytes, float *spare, char *scratch,
                int64_t threads) {
    int64_t rows = s->tokens, width = attention_width(s);
    float *normed = spare, *update = normed + rows * width, *fused = update + rows * width;
    float *attended = fused + rows * fused_width(s);
    for (const struct block *b = blocks; b < blocks + count; b++, cache += layer_bytes) {
        layer_norm(hidden, b->norm_weight, b->norm_bias, rows, width, epsilon, normed, threads);
        multiply(b->expand, normed, rows, fused, scratch, threads);
        attend_and_activate(s, fused, cache, cache + layer_bytes / 2, attended, threads);
        multiply(b->contract, attended, rows, update, scratch, threads);
        for (int64_t i = 0; i < rows * width; i += LANES) AT(floats, hidden + i) += AT(floats, update + i);
    }
}
