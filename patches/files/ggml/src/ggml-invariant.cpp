#include "ggml-invariant.h"
#include "ggml-impl.h"

#include <algorithm>
#include <cstdlib>

bool ggml_batch_invariant(void) {
    static const bool enabled = [] {
        const char * value = getenv("GGML_CUDA_BATCH_INVARIANT");
        return value != nullptr && atoi(value) != 0;
    }();
    return enabled;
}

bool ggml_invariant_op(const ggml_tensor * op) {
    if (op->op == GGML_OP_MUL_MAT && ggml_get_op_params_i32(op, 1) == GGML_HINT_SRC0_IS_HADAMARD && op->src[1]->src[0]) {
        op = op->src[1]->src[0]; // before its rows were cut into blocks
    }
    return ggml_invariant_width(std::max(op->ne[1], op->ne[2]));
}
