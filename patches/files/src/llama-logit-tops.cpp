#include "llama-logit-tops.h"

#include "llama-model.h"

#include <cstdlib>

ggml_tensor * llama_logit_tops_build(ggml_context * ctx, const llama_model & model, ggml_tensor * logits) {
    const int64_t n_vocab = model.vocab.n_tokens();

    ggml_backend_dev_t dev = model.dev_output();

    if (!dev || !logits || logits->type != GGML_TYPE_F32 || logits->ne[0] != n_vocab || n_vocab % LLAMA_LOGIT_RUN != 0 ||
            !ggml_is_contiguous(logits) || model.split_mode() == LLAMA_SPLIT_MODE_TENSOR) {
        return nullptr;
    }

    static const char * asked = getenv("LLAMA_LOGIT_TOPS");

    if (asked ? atoi(asked) == 0 : n_vocab < 65536 || ggml_backend_dev_type(dev) != GGML_BACKEND_DEVICE_TYPE_GPU) {
        return nullptr;
    }

    // also without outputs, so that all batches have the same nodes
    ggml_tensor * rows = ggml_reshape_3d(ctx, logits, n_vocab, 1, ggml_nrows(logits));
    ggml_tensor * tops = ggml_pool_2d(ctx, rows, GGML_OP_POOL_MAX, LLAMA_LOGIT_RUN, 1, LLAMA_LOGIT_RUN, 1, 0, 0);

    ggml_set_name(tops, "result_tops");
    ggml_set_output(tops);

    return ggml_backend_dev_supports_op(dev, tops) ? tops : nullptr;
}
