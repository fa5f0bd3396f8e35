// Edits and reads rows of the residual stream, between two layers.
#include "vector.h"

enum tap_kind { ADD, SET, REMOVE, READ };

// An `Edit` or a `Read` of residual.py. A read overwrites its vectors with the rows' states.
struct tap {
    const int64_t *rows;
    float *vectors;
    int64_t kind, count;
    int64_t stride; // from one row's vector to the next row's, which is 0 if they share one
    double scale;
};

// Edits a state in place and returns 1, or leaves it alone and returns 0 if a value would exceed `largest`.
static int edit(int kind, float scale, const float *vector, int64_t width, float largest, float *state) {
    if (kind == REMOVE) {
        floats products = {0};
        for (int64_t i = 0; i < width; i += LANES) products += AT(floats, state + i) * AT(floats, vector + i);
        scale *= -lane_sum(products);
    }
    const float kept = kind != SET; // Multiplying by zero keeps a NaN.
    float edited[width];
    ints excess = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        floats values = multiply_add(AT(floats, vector + i), scale, AT(floats, state + i) * kept);
        excess |= ~(magnitude(values) <= largest);
        AT(floats, edited + i) = values;
    }
    if (any(excess)) return 0;
    memcpy(state, edited, sizeof edited);
    return 1;
}

// Runs `count` taps in order. Returns the number of edits that overflowed, and marks their rows in
// `overflows`. Returns -1 if a row is not among the step's `tokens`.
int64_t run_taps(const struct tap *taps, int64_t count, float *hidden, int64_t tokens, int64_t width,
                 double largest, float *overflows) {
    int64_t overflowed = 0;
    for (const struct tap *t = taps; t < taps + count; t++)
        for (int64_t i = 0; i < t->count; i++) {
            const int64_t row = t->rows[i];
            if (row < 0 || row >= tokens) return -1;
            float *state = hidden + row * width, *vector = t->vectors + i * t->stride;
            if (t->kind == READ) memcpy(vector, state, width * sizeof(float));
            else if (!edit(t->kind, t->scale, vector, width, largest, state)) overflows[row] = 1, overflowed++;
        }
    return overflowed;
}
