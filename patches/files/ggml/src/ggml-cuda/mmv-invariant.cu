// This file is compiled without contraction of multiplies and adds, which could differ between its instances.

#include "convert.cuh"
#include "ggml-invariant.h"
#include "mmv-invariant.cuh"
#include "quantize.cuh"
#include "ternary-codes.cuh"
#include "vecdotq.cuh"

#define MMVI_THREADS 128
#define MMVI_ROWS    2
#define MMVI_COLS    8 // at most, for a thread block

// A format cuts a row into units of `values` weights, each shared by `threads` threads.
// add() gives sum plus one thread's part of a unit's dot product.

template <typename T>
struct float_format {
    static constexpr int values  = 4;
    static constexpr int threads = 1;

    static __device__ __forceinline__ float add(float sum, const char * row, const char * col, int unit, int /*part*/) {
        struct alignas(values*sizeof(T)) quad { T at[values]; };
        const quad   x = ((const quad   *) row)[unit];
        const float4 y = ((const float4 *) col)[unit];
        sum = fmaf(ggml_cuda_cast<float>(x.at[0]), y.x, sum);
        sum = fmaf(ggml_cuda_cast<float>(x.at[1]), y.y, sum);
        sum = fmaf(ggml_cuda_cast<float>(x.at[2]), y.z, sum);
        return fmaf(ggml_cuda_cast<float>(x.at[3]), y.w, sum);
    }
};

template <int qk, int qi, int vdr, float (*vec_dot)(const void *, const block_q8_1 *, const int &, const int &)>
struct quant_format {
    static constexpr int values  = qk;
    static constexpr int threads = qi/vdr;

    static __device__ __forceinline__ float add(float sum, const char * row, const char * col, int unit, int part) {
        return sum + vec_dot(row, (const block_q8_1 *) col + unit*(qk/QK8_1), unit, part*vdr);
    }
};

template <typename block_t>
using ternary_format = quant_format<QK_TERNARY, QK_TERNARY/QK8_1, 1, vec_dot_ternary_q8_1<block_t>>;

// Strides are in bytes. With ids, dimension 2 is the token's slot for an expert and dimension 3 the token.
struct mmvi_args {
    const char * x;
    const char * y;
    const char * ids;
    char *       dst;
    int64_t      x_stride[4], y_stride[4], dst_stride[4], ids_stride;
    int          n_values, n_rows, n_cols, col_groups, y_channels, channel_ratio, sample_ratio;
};

template <typename format, int cols>
static __global__ void __launch_bounds__(MMVI_THREADS) mul_mat_vec_invariant(const mmvi_args a) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();

    const int i2 = blockIdx.y;
    const int i3 = blockIdx.z;

    const char * x = a.ids ? a.x + ((const int32_t *) (a.ids + i3*a.ids_stride))[i2]*a.x_stride[2] :
                             a.x + i2/a.channel_ratio*a.x_stride[2] + i3/a.sample_ratio*a.x_stride[3];

    // blocks that read the same rows are neighbours
    const int col_groups = cols == MMVI_COLS ? a.col_groups : 1;
    const int first_row  = blockIdx.x/col_groups*MMVI_ROWS;
    const int first_col  = blockIdx.x%col_groups*cols;
    const int n_cols     = min(a.n_cols - first_col, cols);

    const char * y = a.y + first_col*a.y_stride[1] + i2%a.y_channels*a.y_stride[2] + i3*a.y_stride[3];

    // rows and columns past the end repeat the last one and are not stored
    float sum[cols][MMVI_ROWS] = {};
    for (int unit = threadIdx.x/format::threads; unit < a.n_values/format::values; unit += MMVI_THREADS/format::threads) {
#pragma unroll
        for (int c = 0; c < cols; ++c) {
#pragma unroll
            for (int r = 0; r < MMVI_ROWS; ++r) {
                sum[c][r] = format::add(sum[c][r], x + min(first_row + r, a.n_rows - 1)*a.x_stride[1],
                                        y + min(c, n_cols - 1)*a.y_stride[1], unit, threadIdx.x%format::threads);
            }
        }
    }

    __shared__ float partial[MMVI_THREADS/warp_size][cols*MMVI_ROWS];
#pragma unroll
    for (int i = 0; i < cols*MMVI_ROWS; ++i) {
        const float warp_sum = warp_reduce_sum<warp_size>(sum[i/MMVI_ROWS][i%MMVI_ROWS]);
        if (threadIdx.x%warp_size == 0) {
            partial[threadIdx.x/warp_size][i] = warp_sum;
        }
    }
    __syncthreads();

    const int col = threadIdx.x/MMVI_ROWS;
    const int row = first_row + threadIdx.x%MMVI_ROWS;
    if (col < n_cols && row < a.n_rows) {
        float total = 0.0f;
#pragma unroll
        for (int warp = 0; warp < MMVI_THREADS/warp_size; ++warp) {
            total += partial[warp][threadIdx.x];
        }
        ((float *) (a.dst + (first_col + col)*a.dst_stride[1] + i2*a.dst_stride[2] + i3*a.dst_stride[3]))[row] = total;
    }
}

using mmvi_kernel = void (*)(const mmvi_args);

template <typename format>
static mmvi_kernel select_kernel(int64_t n_cols) {
    return n_cols <= 1 ? mul_mat_vec_invariant<format, 1> :
           n_cols <= 2 ? mul_mat_vec_invariant<format, 2> :
           n_cols <= 4 ? mul_mat_vec_invariant<format, 4> : mul_mat_vec_invariant<format, MMVI_COLS>;
}

static mmvi_kernel select_kernel(ggml_type type, int64_t n_cols) {
#define QUANT_CASE(TYPE, name)                                                                                      \
    case GGML_TYPE_##TYPE: {                                                                                        \
        using traits = ggml_cuda_type_traits<GGML_TYPE_##TYPE>;                                                     \
        return select_kernel<quant_format<traits::qk, traits::qi, VDR_##TYPE##_Q8_1_MMVQ, vec_dot_##name##_q8_1>>(n_cols); \
    }

    switch (type) {
        case GGML_TYPE_F32:    return select_kernel<float_format<float>>(n_cols);
        case GGML_TYPE_F16:    return select_kernel<float_format<half>>(n_cols);
        case GGML_TYPE_BF16:   return select_kernel<float_format<nv_bfloat16>>(n_cols);
        case GGML_TYPE_PTQ1_0: return select_kernel<ternary_format<block_ptq1_0>>(n_cols);
        case GGML_TYPE_PQ2_0:  return select_kernel<ternary_format<block_pq2_0>>(n_cols);
        QUANT_CASE(Q1_0,    q1_0)
        QUANT_CASE(Q2_0,    q2_0)
        QUANT_CASE(Q4_0,    q4_0)
        QUANT_CASE(Q4_1,    q4_1)
        QUANT_CASE(Q5_0,    q5_0)
        QUANT_CASE(Q5_1,    q5_1)
        QUANT_CASE(Q8_0,    q8_0)
        QUANT_CASE(MXFP4,   mxfp4)
        QUANT_CASE(NVFP4,   nvfp4)
        QUANT_CASE(Q2_K,    q2_K)
        QUANT_CASE(Q3_K,    q3_K)
        QUANT_CASE(Q4_K,    q4_K)
        QUANT_CASE(Q5_K,    q5_K)
        QUANT_CASE(Q6_K,    q6_K)
        QUANT_CASE(IQ1_S,   iq1_s)
        QUANT_CASE(IQ1_M,   iq1_m)
        QUANT_CASE(IQ2_XXS, iq2_xxs)
        QUANT_CASE(IQ2_XS,  iq2_xs)
        QUANT_CASE(IQ2_S,   iq2_s)
        QUANT_CASE(IQ3_XXS, iq3_xxs)
        QUANT_CASE(IQ3_S,   iq3_s)
        QUANT_CASE(IQ4_NL,  iq4_nl)
        QUANT_CASE(IQ4_XS,  iq4_xs)
        default: return nullptr;
    }
#undef QUANT_CASE
}

bool ggml_cuda_should_use_mmv_invariant(const ggml_tensor * src0, const ggml_tensor * src1, const ggml_tensor * ids, const ggml_tensor * dst) {
    const int64_t n_tokens = dst->ne[ids ? 2 : 1];
    const bool    wanted   = ggml_batch_invariant() || src0->type == GGML_TYPE_PTQ1_0 || src0->type == GGML_TYPE_PQ2_0;
    if (!wanted || n_tokens > GGML_INVARIANT_MAX_BATCH || src1->type != GGML_TYPE_F32 || dst->type != GGML_TYPE_F32 ||
            dst->ne[2] > UINT16_MAX || dst->ne[3] > UINT16_MAX || !select_kernel(src0->type, n_tokens)) {
        return false;
    }
    return ggml_is_quantized(src0->type) ||
        (src0->ne[0] % 4 == 0 && ggml_cuda_is_aligned(src0, 4*ggml_type_size(src0->type)) && ggml_cuda_is_aligned(src1, 16));
}

void ggml_cuda_mul_mat_vec_invariant(
        ggml_backend_cuda_context & ctx, const ggml_tensor * src0, const ggml_tensor * src1, const ggml_tensor * ids, ggml_tensor * dst) {
    GGML_TENSOR_BINARY_OP_LOCALS

    const char * y = (const char *) src1->data;
    size_t y_stride[4] = { nb10, nb11, nb12, nb13 };

    ggml_cuda_pool_alloc<char> y_q8_1(ctx.pool());
    if (ggml_is_quantized(src0->type)) {
        const int64_t padded = GGML_PAD(ne10, MATRIX_ROW_PADDING);
        y_stride[1] = ggml_row_size(GGML_TYPE_Q8_1, padded);
        y_stride[2] = y_stride[1]*ne11;
        y_stride[3] = y_stride[2]*ne12;
        y = y_q8_1.alloc(y_stride[3]*ne13);
        quantize_row_q8_1_cuda((const float *) src1->data, y_q8_1.get(), ne10, nb11/nb10, nb12/nb10, nb13/nb10,
                               padded, ne11, ne12, ne13, ctx.stream());
    }

    // each token has experts of its own, so there the product has one column and the dimensions move up
    const int shift = ids ? 1 : 0;

    mmvi_args a = {};
    a.x             = (const char *) src0->data;
    a.y             = y;
    a.ids           = ids ? (const char *) ids->data : nullptr;
    a.dst           = (char *) dst->data;
    a.ids_stride    = ids ? ids->nb[1] : 0;
    a.n_values      = ne00;
    a.n_rows        = ne01;
    a.n_cols        = ids ? 1 : ne1;
    a.col_groups    = (a.n_cols + MMVI_COLS - 1)/MMVI_COLS;
    a.y_channels    = src1->ne[2 - shift];
    a.channel_ratio = ne2/ne02;
    a.sample_ratio  = ne3/ne03;
    for (int i = 1; i < 4; ++i) {
        a.x_stride[i]   = src0->nb[i];
        a.y_stride[i]   = y_stride[i - shift];
        a.dst_stride[i] = dst->nb[i - shift];
    }

    const dim3 grid((ne01 + MMVI_ROWS - 1)/MMVI_ROWS*a.col_groups, dst->ne[2 - shift], dst->ne[3 - shift]);
    select_kernel(src0->type, a.n_cols)<<<grid, MMVI_THREADS, 0, ctx.stream()>>>(a);
    CUDA_CHECK(cudaGetLastError());
}
