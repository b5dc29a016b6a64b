// What the tests in C assert with. The first failure ends the program.
#ifndef EXPECT_H
#define EXPECT_H

#include <math.h>
#include <nilgrad.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline void expect(bool holds, const char *what, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s\nThe last error: %s\n", file, line, what, nilgrad_last_error());
    _Exit(1);
}

#define EXPECT(condition) expect((condition), #condition, __FILE__, __LINE__)
#define OK(call) EXPECT((call) == NILGRAD_OK)
// The message must have `words` in it.
#define FAILS(call, status, words) EXPECT((call) == (status) && strstr(nilgrad_last_error(), (words)))
#define REFUSED(call, words) FAILS(call, NILGRAD_ERROR_ARGUMENT, words)
#define NEEDS(call, parameter) REFUSED(call, "`" parameter "` is NULL")

static inline bool same_bits(const float *a, const float *b, size_t count) {
    return memcmp(a, b, count * sizeof(float)) == 0;
}

static inline bool same_arrays(const NilgradArrays *a, const NilgradArrays *b) {
    bool same = a->count == b->count && a->count > 0;
    for (size_t at = 0; same && at < a->count; at++) {
        const NilgradArray *x = &a->items[at], *y = &b->items[at];
        same = strcmp(x->name, y->name) == 0 && x->count == y->count && same_bits(x->values, y->values, x->count);
    }
    return same;
}

static inline NilgradArrays *parameters_of(const NilgradTrainer *trainer) {
    NilgradModel *model;
    NilgradArrays *parameters;
    OK(nilgrad_trainer_model(trainer, &model));
    OK(nilgrad_model_parameters(model, &parameters));
    nilgrad_model_free(model);
    return parameters;
}

static inline bool same_parameters(const NilgradTrainer *a, const NilgradTrainer *b) {
    NilgradArrays *of_a = parameters_of(a), *of_b = parameters_of(b);
    bool same = same_arrays(of_a, of_b);
    nilgrad_arrays_free(of_a);
    nilgrad_arrays_free(of_b);
    return same;
}

// A batch of two rows for the model below.
static const float X[] = {1, 2, 3, -1};
static const float Y[] = {1, 2};
static const NilgradArray INPUT = {NULL, X, 4, (const size_t[]){2, 2}, 2};
static const NilgradArray TARGET = {NULL, Y, 2, (const size_t[]){2, 1}, 2};

// y = relu(x0) + 2 relu(x1) + 0.5, which gives 5.5 and 3.5 for that batch. Its mean squared error is 11.25, and the
// gradient of "fc2.weight" is 4.5 (1, 2) + 1.5 (3, 0) = (9, 9).
static inline NilgradModel *small_model(void) {
    const NilgradArray parameters[] = {
        {"fc1.weight", (const float[]){1, 0, 0, 1}, 4, (const size_t[]){2, 2}, 2},
        {"fc1.bias", (const float[]){0, 0}, 2, (const size_t[]){2}, 1},
        {"fc2.weight", (const float[]){1, 2}, 2, (const size_t[]){1, 2}, 2},
        {"fc2.bias", (const float[]){0.5f}, 1, (const size_t[]){1}, 1},
    };
    NilgradModel *model;
    OK(nilgrad_model_from_recipe("mlp:2,inputs=2,outputs=1", 0, &model));
    for (size_t at = 0; at < 4; at++) OK(nilgrad_model_set_parameter(model, &parameters[at]));
    return model;
}

#define FLOATS(...) ((const float[]){__VA_ARGS__})
#define SGD "{\"loss\": \"mse\", \"batch\": 2, \"optimizer\": \"sgd\", \"lr\": 0.0625}"

#endif
