// Runs one decoder layer and samples from its result, for processors that Python cannot run on here.
//
// It reads arrays from standard input, each after its size, in the order of one_layer.py.
#include <stdio.h>
#include <stdlib.h>

#include "decoder_layers.h"

int64_t packed_bytes(const struct matrix *m, int64_t *starts, int64_t threads);
void pack(const struct matrix *m, const int64_t *starts, char *to, int64_t threads);
const char *instruction_name(int64_t format);
void sample_tokens(const float *logits, const void *shaping, const uint32_t *keys, int64_t rows,
                   int64_t width, int64_t *tokens, int64_t threads);

#define THREADS 2

static void *allocate(int64_t size) { return aligned_alloc(CACHE_LINE, CEIL_DIV(size, CACHE_LINE) * CACHE_LINE); }

static void *read_array(void) {
    int64_t size;
    if (fread(&size, sizeof size, 1, stdin) != 1) abort();
    if (!size) return 0;
    void *array = allocate(size);
    if (fread(array, size, 1, stdin) != 1) abort();
    return array;
}

static struct matrix *read_matrix(void) {
    struct matrix *m = read_array();
    m->weight = read_array();
    m->bias = read_array();
    m->scale = read_array();
    m->group_scales = read_array();
    m->group_offsets = read_array();
    int64_t starts[CEIL_DIV(m->outputs, PANEL)];
    char *panels = allocate(packed_bytes(m, starts, THREADS));
    pack(m, starts, panels, THREADS);
    m->weight = panels;
    m->packed = 1;
    return m;
}

int main(void) {
    struct block block;
    block.norm_weight = read_array();
    block.norm_bias = read_array();
    block.expand = read_matrix();
    block.contract = read_matrix();
    const float *rotary = read_array();
    const int64_t *sizes = read_array(), steps = sizes[0], cache_bytes = sizes[1];
    char *cache = memset(allocate(cache_bytes), 0xff, cache_bytes);
    for (int64_t n = 0; n < steps; n++) {
        struct step *s = read_array();
        s->rotary = rotary;
        const int64_t **arrays[] = {&s->positions, &s->slots, &s->starts, &s->lengths,
                                    &s->bidirectional, &s->windows, &s->block_tables};
        for (int i = 0; i < 7; i++) *arrays[i] = read_array();
        float *hidden = read_array();
        char *scratch = allocate(THREADS * thread_bytes() + layer_scratch_bytes(s, &block));
        run_layers(s, &block, 1, WHOLE_LAYER, hidden, 1e-5, cache, cache_bytes, scratch, THREADS);
        fwrite(hidden, sizeof(float), s->tokens * attention_width(s), stdout);
    }
    const float *logits = read_array();
    const void *shaping = read_array();
    int64_t tokens[sizes[2]];
    sample_tokens(logits, shaping, read_array(), sizes[2], sizes[3], tokens, THREADS);
    fwrite(tokens, sizeof tokens, 1, stdout);
    fputs(instruction_name(block.expand->format), stdout);
}
