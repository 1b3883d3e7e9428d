// Both results are written after the whole row has been read, so they may share its memory.

#include "ggml-node-run.h"
#include "pick.cuh"

#include <cfloat>

#define PICK_THREADS 1024
#define PICK_UNROLL  4

// of some of the row's values: the largest, where it is, and the sum of exp(value - max)
struct pick_partial {
    float max;
    int   index;
    float sum;
};

// of equal values the last wins, as on the CPU
static __device__ __forceinline__ pick_partial pick_merge(const pick_partial a, const pick_partial b) {
    const bool  take_b = b.max > a.max || (b.max == a.max && b.index > a.index);
    const float max    = take_b ? b.max : a.max;
    return { max, take_b ? b.index : a.index, a.sum*expf(a.max - max) + b.sum*expf(b.max - max) };
}

static __device__ __forceinline__ pick_partial pick_warp(pick_partial p) {
#pragma unroll
    for (int offset = WARP_SIZE/2; offset > 0; offset >>= 1) {
        p = pick_merge(p, {
            ggml_cuda_shfl_xor(p.max, offset, WARP_SIZE), ggml_cuda_shfl_xor(p.index, offset, WARP_SIZE), ggml_cuda_shfl_xor(p.sum, offset, WARP_SIZE) });
    }
    return p;
}

static __global__ void __launch_bounds__(PICK_THREADS) pick(const float4 * row, const int n_quads, int32_t * index, float * probability) {
    __shared__ pick_partial warps[PICK_THREADS/WARP_SIZE];

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    // a row of NaN still gives an index that can be looked up
    pick_partial p = { -FLT_MAX, 0, 0.0f };

    for (int first = threadIdx.x; first < n_quads; first += PICK_UNROLL*PICK_THREADS) {
        float values[4*PICK_UNROLL];
#pragma unroll
        for (int u = 0; u < PICK_UNROLL; ++u) {
            const int    i = first + u*PICK_THREADS;
            const float4 v = i < n_quads ? row[i] : make_float4(-INFINITY, -INFINITY, -INFINITY, -INFINITY);
            values[4*u + 0] = v.x;
            values[4*u + 1] = v.y;
            values[4*u + 2] = v.z;
            values[4*u + 3] = v.w;
        }

        const float before = p.max;
#pragma unroll
        for (int j = 0; j < 4*PICK_UNROLL; ++j) {
            if (values[j] >= p.max) {
                p.max   = values[j];
                p.index = 4*(first + j/4*PICK_THREADS) + j%4;
            }
        }
        p.sum *= expf(before - p.max);
#pragma unroll
        for (int j = 0; j < 4*PICK_UNROLL; ++j) {
            p.sum += expf(values[j] - p.max);
        }
    }

    p = pick_warp(p);
    if (threadIdx.x % WARP_SIZE == 0) {
        warps[threadIdx.x/WARP_SIZE] = p;
    }
    __syncthreads();

    if (threadIdx.x < WARP_SIZE) {
        p = pick_warp(warps[threadIdx.x]);
        if (threadIdx.x == 0) {
            *index       = p.index;
            *probability = 1.0f/p.sum;
        }
    }
}

int ggml_cuda_try_fuse_pick(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int node_idx) {
    static_assert(PICK_THREADS == WARP_SIZE*WARP_SIZE, "one warp merges the results of all");

    ggml_node_run run(cgraph, node_idx);

    const ggml_tensor * index = run.take(GGML_OP_ARGMAX);
    if (!index) {
        return 0;
    }
    const ggml_tensor * row = index->src[0];
    if (!ggml_is_vector(row) || !ggml_is_contiguous(row) || row->ne[0] % 4 != 0 || !ggml_cuda_is_aligned(row, 16)) {
        return 0;
    }

    const ggml_tensor * softmax = run.take_if([&](const ggml_tensor * t) {
        return t->op == GGML_OP_SOFT_MAX && t->src[0] == row && !t->src[1] && !t->src[2] && !t->view_src && ggml_get_op_params_f32(t, 0) == 1.0f;
    });
    const ggml_tensor * probability = !softmax ? nullptr : run.take_if([&](const ggml_tensor * t) {
        return t->op == GGML_OP_GET_ROWS && run.without_reshapes(t->src[0]) == softmax && t->src[1] == index && ggml_nelements(t) == 1;
    });
    if (!probability || !run.needs_only({ index, probability })) {
        return 0;
    }

    ggml_cuda_kernel_launch(pick, { dim3(1), dim3(PICK_THREADS), 0, ctx.stream() },
            (const float4 *) row->data, (int) (row->ne[0]/4), (int32_t *) index->data, (float *) probability->data);
    return run.end - 1 - node_idx;
}
