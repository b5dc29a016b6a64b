// Calls every function of the headers from C++, with NULL or 0 for each argument. scripts/check-c lists them in
// functions.h.
#include <nilgrad_vulkan.h>

#include <cstdio>
#include <cstring>

template <typename... Arguments> static bool survives(NilgradStatus (*function)(Arguments...)) {
    return function(Arguments{}...) == NILGRAD_ERROR_ARGUMENT && std::strstr(nilgrad_last_error(), "` is NULL");
}

// Freeing NULL does nothing.
template <typename Object> static bool survives(void (*function)(Object *)) {
    function(nullptr);
    return true;
}

static bool survives(const char *(*function)()) {
    return function() != nullptr;
}

int main() {
    int count = 0;
#define FUNCTION(name)                                               \
    if (!survives(name)) {                                           \
        std::fprintf(stderr, #name ": %s\n", nilgrad_last_error()); \
        return 1;                                                    \
    }                                                                \
    count++;
#include "functions.h"
    std::printf("%d functions take null pointers.\n", count);
    return count == 0;
}
