// Writes a step's keys and values into the paged KV cache, in the layout that attention.h describes.
#include "attention.h"

// Quantises one head's key or value into a slot. A NaN or an infinity makes the slot's scale NaN.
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
    slot_scales(INT8, block, size)[slot] = isfinite(lane_sum(total)) ? scale : NAN;
}

// For int16, the vector's Euclidean norm sets the scale, so that no dot product of two such vectors can
// overflow. A NaN or an infinity makes the scale NaN.
float round_for_pairs(const float *head, int64_t size, uint16_t *to) {
    if (PAIR_FORMAT == BFLOAT16) {
        for (int64_t i = 0; i < size; i += LANES) AT(halves, to + i) = narrow(BFLOAT16, AT(floats, head + i));
        return 1;
    }
    floats squares = splat(1e-36f); // never zero, since the scale is a divisor
    for (int64_t i = 0; i < size; i += LANES) squares += AT(floats, head + i) * AT(floats, head + i);
    const float scale = sqrtf(lane_sum(squares)) / INT16_RANGE, inverse = 1 / scale;
    for (int64_t i = 0; i < size; i += LANES) AT(halves, to + i) = to_int16(AT(floats, head + i) * inverse);
    return isfinite(scale) ? scale : NAN;
}

static void store_pairs(const float *key, const float *value, int64_t size, char *keys, char *values,
                        int64_t slot) {
    uint16_t rounded[MOST_HEAD_SIZE];
    const float key_scale = round_for_pairs(key, size, rounded);
    for (int64_t pair = 0; pair < size / 2; pair++) memcpy(keys + (pair * BLOCK + slot) * 4, rounded + 2 * pair, 4);

    // Attention multiplies a block's unwritten slots by zero, so they must be finite.
    if (!slot) memset(values, 0, BLOCK * size * 2);
    const float value_scale = round_for_pairs(value, size, rounded);
    const int shift = slot % 2 * 16;
    for (int64_t i = 0; i < size; i += LANES) {
        words *pairs = (words *)(values + value_pair_offset(i, slot));
        *pairs = (*pairs & 0xffff0000 >> shift) | load_halves(rounded + i) << shift;
    }
    if (!has_scales(PAIR_FORMAT)) return;
    slot_scales(INT16, keys, size)[slot] = key_scale;
    slot_scales(INT16, values, size)[slot] = value_scale;
}

static void write_token(const struct step *s, const struct layer *layer, int64_t token, int64_t head) {
    int64_t size = s->head_size, slot = s->slots[token] % BLOCK;
    int64_t block = block_offset(s, s->slots[token] / BLOCK, head);
    char *keys = layer->keys + block, *values = layer->values + block;
    const float *query = layer->qkv + token * layer->qkv_stride + head * size;
    const float *value = query + 2 * attention_width(s);
    fetch_later_head(s, layer, query + attention_width(s));
    fetch_later_head(s, layer, value);
    float key[MOST_HEAD_SIZE];
    rotate(s, query + attention_width(s), s->positions[token], key);
    if (in_pairs(s->format)) {
        store_pairs(key, value, size, keys, values, slot);
    } else if (s->format == INT8) {
        store_int8(key, size, keys, slot, 1);
        store_int8(value, size, values, slot, 0);
    } else if (s->format == FLOAT32) {
        for (int64_t i = 0; i < size; i++) ((float *)keys)[i * BLOCK + slot] = key[i];
        memcpy((float *)values + slot * size, value, size * sizeof(float));
    } else {
        for (int64_t i = 0; i < size; i += LANES) {
            halves narrowed = narrow(s->format, AT(floats, key + i));
            UNROLL for (int lane = 0; lane < LANES; lane++) ((uint16_t *)keys)[(i + lane) * BLOCK + slot] = narrowed[lane];
            AT(halves, values + (slot * size + i) * 2) = narrow(s->format, AT(floats, value + i));
        }
    }
}

// Returns the first token at or after `token` that goes into a different KV block from the token before it.
static int64_t next_block_start(const struct step *s, int64_t token) {
    while (token && token < s->tokens && s->slots[token] / BLOCK == s->slots[token - 1] / BLOCK) token++;
    return MIN(token, s->tokens);
}

// A single thread writes all of a block's new slots, since neighbouring slots share 32-bit words.
void write_cache(struct member *me, const struct step *s, const struct layer *layer) {
    EACH_TASK(me, task, CEIL_DIV(s->tokens, BLOCK) * s->heads) {
        int64_t about = task / s->heads * BLOCK, end = next_block_start(s, about + BLOCK);
        for (int64_t token = next_block_start(s, about); token < end; token++)
            write_token(s, layer, token, task % s->heads);
    }
}
