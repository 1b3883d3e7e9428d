#include "ggml-invariant.h"

#include <cstdlib>

bool ggml_batch_invariant(void) {
    static const bool enabled = [] {
        const char * value = getenv("GGML_CUDA_BATCH_INVARIANT");
        return value != nullptr && atoi(value) != 0;
    }();
    return enabled;
}
