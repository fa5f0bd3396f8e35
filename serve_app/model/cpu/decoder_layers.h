// The entry points that run whole decoder layers.
#pragma once
#include "attention.h"
#include "matmul.h"

// One layer's weights. `expand` makes q, k, v and the MLP's input, and `contract` is out_proj with fc_out.
struct block {
    const float *norm_weight, *norm_bias;
    const struct matrix *expand, *contract;
};

// A layer can be run in two parts: the KV write for every token, and then the rest for fewer tokens.
enum layer_part { WHOLE_LAYER, ONLY_KV, ALL_BUT_KV };

// Returns the scratch memory that a layer needs beyond each thread's own: q, k and v, attention's result,
// and the operands of both products.
int64_t layer_scratch_bytes(const struct step *s, const struct block *b);
void run_layers(const struct step *s, const struct block *blocks, int64_t count, int64_t part, float *hidden,
                double epsilon, char *cache, int64_t layer_bytes, char *scratch, int64_t threads);
