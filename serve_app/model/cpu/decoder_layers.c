// Runs decoder layers as a series of phases on one team of threads.
//
// `run_layers` runs whole layers without returning to Python, and keeps the intermediate results in narrow
// types and in the caches. `attend_and_activate` runs only the part between a layer's two products, for
// when LoRA or tensor parallelism needs each product's result. The two paths give identical results.
#include "decoder_layers.h"

struct layers {
    const struct step *s;
    const struct block *blocks;
    int64_t count, part;
    float *hidden, epsilon;
    char *cache;
    int64_t layer_bytes;
    char *scratch;
};

INLINE int64_t qkv_width(const struct step *s) { return 3 * attention_width(s); }

int64_t layer_scratch_bytes(const struct step *s, const struct block *b) {
    int64_t floats = s->tokens * (qkv_width(s) + result_width(s));
    return floats * sizeof(float) + operand_bytes(b->expand, s->tokens) + operand_bytes(b->contract, s->tokens);
}

static void run_layer(struct member *me, const struct layers *l, const struct block *b, char *cache) {
    const struct step *s = l->s;
    const int64_t rows = s->tokens, width = attention_width(s);
    float *qkv = (float *)(l->scratch + me->threads * thread_bytes()), *attended = qkv + rows * qkv_width(s);
    char *operands = (char *)(attended + rows * result_width(s));
    struct operands normed = operands_at(b->expand, rows, operands);
    struct operands mixed = operands_at(b->contract, rows, operands + operand_bytes(b->expand, rows));
    const int rounds_at_once = rounds_by_panel(b->contract);
    struct activation mlp = {qkv_width(s), s->tanh_gelu, width, &mixed, rounds_at_once ? 0 : attended};
    struct layer layer = {qkv, qkv_width(s), cache, cache + l->layer_bytes / 2, attended};

    EACH_TASK(me, row, rows) {
        float values[width];
        normalise(l->hidden + row * width, b->norm_weight, b->norm_bias, width, l->epsilon, values);
        prepare_inputs(&normed, row, 0, width, values);
    }
    const struct epilogue expanded = {qkv, qkv_width(s), .activation = &mlp};
    if (l->part == ONLY_KV) multiply_operands(me, &normed, width, qkv_width(s), &expanded, l->scratch);
    else multiply_operands(me, &normed, 0, fused_width(s), &expanded, l->scratch);
    if (l->part != ALL_BUT_KV) write_cache(me, s, &layer);
    if (l->part == ONLY_KV) return;
    attend(me, s, &layer);
    prepare_rows(me, &mixed, attended, rounds_at_once ? width : result_width(s));
    multiply_operands(me, &mixed, 0, width, &(struct epilogue){l->hidden, width, .accumulates = 1}, l->scratch);
}

static void run_each_layer(struct member *me, const void *context) {
    const struct layers *l = context;
    for (int64_t i = 0; i < l->count; i++) run_layer(me, l, l->blocks + i, l->cache + i * l->layer_bytes);
}

void run_layers(const struct step *s, const struct block *blocks, int64_t count, int64_t part, float *hidden,
                double epsilon, char *cache, int64_t layer_bytes, char *scratch, int64_t threads) {
    struct layers layers = {s, blocks, count, part, hidden, epsilon, cache, layer_bytes, scratch};
    run_team(run_each_layer, &layers, threads);
}

struct middle {
    const struct step *s;
    struct layer layer;
};

static void run_middle(struct member *me, const void *context) {
    const struct step *s = ((const struct middle *)context)->s;
    const struct layer *layer = &((const struct middle *)context)->layer;
    write_cache(me, s, layer);
    attend(me, s, layer);
    EACH_TASK(me, token, s->tokens)
        gelu(layer->qkv + token * fused_width(s) + qkv_width(s), s->inner, s->tanh_gelu,
             layer->result + token * result_width(s) + attention_width(s));
}

void attend_and_activate(const struct step *s, const float *fused, char *keys, char *values, float *result,
                         int64_t threads) {
    run_team(run_middle, &(struct middle){s, {fused, fused_width(s), keys, values, result}}, threads);
}
