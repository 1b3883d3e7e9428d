#include "fattn-direct.cuh"
#include "fattn-prompt.cuh"
#include "ggml-invariant.h"

#include <numeric>

bool ggml_cuda_should_use_fattn_direct(int device, const ggml_tensor * dst) {
    const ggml_tensor * Q    = dst->src[0];
    const ggml_tensor * K    = dst->src[1];
    const ggml_tensor * V    = dst->src[2];
    const ggml_tensor * mask = dst->src[3];

    // setting this runs what cards before Ampere run
    static const bool disabled = getenv("GGML_CUDA_NO_FATTN_DIRECT") != nullptr;

    const bool plain = !dst->src[4] && !dst->src[5] && // sinks, row lists
        ggml_get_op_params_f32(dst, 1) == 0.0f && ggml_get_op_params_f32(dst, 2) == 0.0f; // ALiBi, softcap
    if (disabled || !plain || !mask || !ampere_mma_available(ggml_cuda_info().devices[device].cc)) {
        return false;
    }

    const int64_t D = K->ne[0];
    if ((D != 64 && D != 128 && D != 256) || V->ne[0] != D || V->type != K->type ||
            K->ne[1] % FATTN_DIRECT_CELLS != 0 || Q->ne[2]/K->ne[2] > FATTN_DIRECT_MAX_ROWS ||
            K->ne[3] != Q->ne[3] || V->ne[3] != Q->ne[3] || V->ne[2] != K->ne[2] ||
            mask->ne[2] != 1 || (mask->ne[3] != 1 && mask->ne[3] != Q->ne[3])) {
        return false;
    }

    // the answer also sizes dst's buffer, before any tensor has an address
    const auto aligned = [](const ggml_tensor * t, size_t nbytes) {
        return (t->view_offs | t->nb[1] | t->nb[2] | t->nb[3]) % nbytes == 0;
    };
    const size_t piece = std::gcd<size_t>(ggml_row_size(K->type, D), 16);
    if (!aligned(K, piece) || !aligned(V, piece) || !aligned(mask, 16)) {
        return false;
    }

    switch (K->type) {
        case GGML_TYPE_F16:
            return ggml_invariant_width(Q->ne[1]);
        case GGML_TYPE_Q8_0:
        case GGML_TYPE_Q4_0:
            // beyond that, only where a thread block has enough rows to make unpacking worthwhile
            return ggml_invariant_width(Q->ne[1]) || (D == FATTN_PROMPT_HEAD_SIZE && Q->ne[2]/K->ne[2] >= 4);
        default:
            return false;
    }
}

static fattn_direct_tensor strides_of(const ggml_tensor * t) {
    return { (const char *) t->data, (int64_t) t->nb[1], (int64_t) t->nb[2], t->ne[3] == 1 ? 0 : (int64_t) t->nb[3] };
}

void ggml_cuda_flash_attn_ext_direct(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_tensor * Q = dst->src[0];
    const ggml_tensor * K = dst->src[1];

    fattn_direct_args a = {};
    a.q            = strides_of(Q);
    a.k            = strides_of(K);
    a.v            = strides_of(dst->src[2]);
    a.mask         = strides_of(dst->src[3]);
    a.dst          = (float *) dst->data;
    a.scale        = ggml_get_op_params_f32(dst, 0);
    a.n_tokens     = Q->ne[1];
    a.n_kv_heads   = K->ne[2];
    a.n_seqs       = Q->ne[3];
    a.gqa          = Q->ne[2]/K->ne[2];
    a.n_tiles      = K->ne[1]/FATTN_DIRECT_CELLS;
    a.block_tokens = std::min(FATTN_DIRECT_MAX_TOKENS, FATTN_DIRECT_MAX_ROWS/a.gqa);

    if (a.n_tokens > GGML_INVARIANT_MAX_BATCH) {
        fattn_prompt_cuda(ctx, K->type, a);
        return;
    }

    // two thread blocks for each SM, counted as if there were one token
    a.n_splits = std::max(1, 2*ggml_cuda_info().devices[ctx.device].nsm/(a.n_kv_heads*a.n_seqs));

    ggml_cuda_pool_alloc<float>  partial(ctx.pool());
    ggml_cuda_pool_alloc<float2> partial_meta(ctx.pool());
    if (a.n_splits > 1) {
        // a pool may keep a buffer of every size that it was asked for, so the wider batches all ask for one
        const int     n_tokens = a.n_tokens <= FATTN_DIRECT_MAX_TOKENS ? a.n_tokens : GGML_INVARIANT_MAX_BATCH;
        const int64_t n_rows   = (int64_t) a.n_splits*n_tokens*Q->ne[2]*a.n_seqs;
        a.partial      = partial.alloc(n_rows*K->ne[0]);
        a.partial_meta = partial_meta.alloc(n_rows);
    }

    switch (K->type) {
        case GGML_TYPE_F16:  fattn_direct_cuda<GGML_TYPE_F16> (a, K->ne[0], ctx.stream()); break;
        case GGML_TYPE_Q8_0: fattn_direct_cuda<GGML_TYPE_Q8_0>(a, K->ne[0], ctx.stream()); break;
        case GGML_TYPE_Q4_0: fattn_direct_cuda<GGML_TYPE_Q4_0>(a, K->ne[0], ctx.stream()); break;
        default:             GGML_ABORT("unsupported cache type");
    }
}
