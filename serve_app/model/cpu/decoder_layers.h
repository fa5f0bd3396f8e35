// Whole decoder layers.
#pragma once
#include "attention.h"
#include "matmul.h"

struct block {
    const float *norm_weight, *norm_bias;
    const struct matrix *expand, *contract;
};

// A layer can be run in two parts, the second for fewer tokens.
enum layer_part { WHOLE_LAYER, ONLY_KV, ALL_BUT_KV };

// Scratch memory besides the threads' own: q, k and v, attention's result, and both sets of operands.
int64_t layer_scratch_bytes(const struct step *s, const struct block *b);
void run_layers(const struct step *s, const struct block *blocks, int64_t count, int64_t part, float *hidden,
                double epsilon, char *cache, int64_t layer_bytes, char *scratch, int64_t threads);
