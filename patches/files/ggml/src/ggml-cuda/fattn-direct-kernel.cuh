#pragma once

// The cache is the MMA's 16-row operand and is unpacked into registers; 8 query rows are the other operand.
// For K*Q each of the four warps takes 16 cells of a tile, for V*P it takes blocks of 32 dimensions.
// All float arithmetic rounds explicitly, so that the instances for different row counts agree to the bit.

#include "async-copy.cuh"
#include "fattn-direct.cuh"
#include "fattn-direct-unpack.cuh"

namespace fattn_direct {

constexpr int n_warps   = FATTN_DIRECT_CELLS/16;
constexpr int n_threads = n_warps*WARP_SIZE;

template <ggml_type type, int D, int row_tiles>
struct layout {
    static constexpr int blocks      = D/32;
    static constexpr int block_bytes = type == GGML_TYPE_Q4_0 ? sizeof(block_q4_0) : type == GGML_TYPE_Q8_0 ? sizeof(block_q8_0) : 32*sizeof(half);
    static constexpr int cell_bytes  = blocks*block_bytes;
    static constexpr int piece       = cell_bytes % 16 == 0 ? 16 : cell_bytes % 8 == 0 ? 8 : 4;
    static constexpr int cell_stride = type == GGML_TYPE_F16 ? cell_bytes + 16 : cell_bytes;

    // offsets in shared memory
    static constexpr int k     = 0;
    static constexpr int v     = k + FATTN_DIRECT_CELLS*cell_stride;
    static constexpr int q     = v + FATTN_DIRECT_CELLS*cell_stride;
    static constexpr int p     = q + row_tiles*blocks*WARP_SIZE*sizeof(uint4);
    static constexpr int stats = p + row_tiles*n_warps*WARP_SIZE*sizeof(uint2);
    static constexpr int total = stats + row_tiles*8*n_warps*sizeof(float);

    // the mask, as [warp][token][cell], borrows P's place: that lets two q4_0 blocks share an SM of sm_86
    static constexpr int mask = p;
    static_assert(FATTN_DIRECT_MAX_TOKENS*FATTN_DIRECT_CELLS*sizeof(half) <= stats - p, "no room for the mask");
};

#ifdef AMPERE_MMA_AVAILABLE

// A block of 32 values has 8 pieces; piece p holds the dimensions 2p, 2p + 1, 2p + 16 and 2p + 17.
static __device__ __forceinline__ int dimension(int piece, int i) {
    return 2*piece + i%2 + i/2*16;
}

// out[i] pairs value i of piece_a of block a with value i of piece_b of block b
template <ggml_type type>
static __device__ __forceinline__ void unpack(uint32_t * out, const char * a, int piece_a, const char * b, int piece_b) {
    if constexpr (type == GGML_TYPE_F16) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const uint32_t x = ((const uint32_t *) a)[piece_a + 8*h];
            const uint32_t y = ((const uint32_t *) b)[piece_b + 8*h];
            out[2*h]     = __byte_perm(x, y, 0x5410);
            out[2*h + 1] = __byte_perm(x, y, 0x7632);
        }
    } else {
        const auto join = [&](int i, int j) { return __byte_perm(((const uint16_t *) a)[i], ((const uint16_t *) b)[j], 0x5410); };
        const half2 d = halves(join(0, 0));

        if constexpr (type == GGML_TYPE_Q4_0) {
            const uint32_t word = join(1 + piece_a, 1 + piece_b);
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                out[i]     = bits(__hmul2(low_nibbles(word >> 8*i),  d));
                out[2 + i] = bits(__hmul2(high_nibbles(word >> 8*i), d));
            }
        } else {
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                const uint32_t word = join(1 + piece_a + 8*h, 1 + piece_b + 8*h);
#pragma unroll
                for (int i = 0; i < 2; ++i) {
                    out[2*h + i] = bits(__hmul2(signed_bytes(word >> 8*i), d));
                }
            }
        }
    }
}

static __device__ __forceinline__ uint32_t transposed(float a, float b) {
    uint32_t result;
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(bits(__floats2half2_rn(a, b))));
    return result;
}

// A warp copies 16 cells: with 8 lanes for each as far as that goes, and the rest with two.
template <typename L>
static __device__ __forceinline__ void fetch(char * dst, const char * head, int64_t cell_stride, int tile) {
    constexpr int wide_bytes = L::cell_bytes/(8*L::piece)*(8*L::piece);

    head += (tile*FATTN_DIRECT_CELLS + threadIdx.y*16)*cell_stride;
    dst  += threadIdx.y*16*L::cell_stride;
    const auto copy = [&](int lanes, int begin, int end) {
        const int    first = threadIdx.x%lanes*L::piece;
        const char * from  = head + threadIdx.x/lanes*cell_stride + first;
        char *       to    = dst + threadIdx.x/lanes*L::cell_stride + first;
#pragma unroll
        for (int cell = 0; cell < 16; cell += WARP_SIZE/lanes, from += WARP_SIZE/lanes*cell_stride) {
#pragma unroll
            for (int i = begin; i < end; i += lanes*L::piece) {
                if (i + lanes*L::piece <= end || first == 0) {
                    async_copy<L::piece>(to + cell*L::cell_stride + i, from + i);
                }
            }
        }
    };
    copy(8, 0, wide_bytes);
    copy(2, wide_bytes, L::cell_bytes);
}

#endif // AMPERE_MMA_AVAILABLE

// The running maximum starts finite, so that a masked cell's weight is exactly 0 and never NaN.
constexpr float lowest = -1e30f;

static __device__ __forceinline__ float weight(float logit, float largest) {
    return exp2f(__fmul_rn(__fsub_rn(logit, largest), 1.44269504f));
}

template <ggml_type type, int D, int row_tiles>
static __global__ void __launch_bounds__(n_threads, row_tiles <= 2 ? 3 : 2) attend(const fattn_direct_args a) {
#ifdef AMPERE_MMA_AVAILABLE
    using L = layout<type, D, row_tiles>;
    constexpr int warp_blocks = (L::blocks + n_warps - 1)/n_warps;

    extern __shared__ __align__(16) char shared[];
    uint4 * q_frags = (uint4 *) (shared + L::q);
    uint2 * p_frags = (uint2 *) (shared + L::p);
    float * stats   = (float *) (shared + L::stats);

    const int g    = threadIdx.x/4;
    const int t    = threadIdx.x%4;
    const int warp = threadIdx.y;

    const int kv_head     = blockIdx.x%a.n_kv_heads;
    const int first_token = blockIdx.x/a.n_kv_heads*a.block_tokens;
    const int n_tokens    = min(a.block_tokens, a.n_tokens - first_token);
    const int split       = blockIdx.y;
    const int seq         = blockIdx.z;

    const char * k    = a.k.data + seq*a.k.seq + kv_head*a.k.head;
    const char * v    = a.v.data + seq*a.v.seq + kv_head*a.v.head;
    const char * mask = a.mask.data + seq*a.mask.seq + (first_token + threadIdx.x/2)*a.mask.position + (16*warp + threadIdx.x%2*8)*sizeof(half);
    char * warp_mask  = shared + L::mask + warp*FATTN_DIRECT_MAX_TOKENS*16*sizeof(half);

    const auto fetch_k = [&](int tile) {
        if (tile < a.n_tiles) {
            fetch<L>(shared + L::k, k, a.k.position, tile);
        }
        async_commit();
    };

#if __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
    // Until the last kernel ends, the cache can only be brought nearer.
    ggml_cuda_pdl_lc();
    const int64_t near_cell = split*FATTN_DIRECT_CELLS + warp*16 + threadIdx.x/2;
#pragma unroll
    for (int i = 0; i < L::cell_bytes; i += 128) {
        ggml_cuda_prefetch_l2((threadIdx.x%2 ? v + near_cell*a.v.position : k + near_cell*a.k.position) + i);
    }
    ggml_cuda_pdl_sync();
#endif // __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
    fetch_k(split);

    // Row r is head r % gqa of token r / gqa. Rows past the end repeat the last token and are not stored.
    const auto token_of = [&](int row) { return min(row/a.gqa, n_tokens - 1); };

    uint32_t tokens[2] = {}; // of the rows 8n + 2t + j, 4 bits for each n
#pragma unroll
    for (int n = 0; n < row_tiles; ++n) {
        const int row = 8*n + g;
        const float * q = (const float *) (a.q.data + seq*a.q.seq + (first_token + token_of(row))*a.q.position + (kv_head*a.gqa + row%a.gqa)*a.q.head);
#pragma unroll
        for (int i = 0; i < warp_blocks; ++i) {
            const int block = warp + i*n_warps;
            if (block < L::blocks) {
                const auto pair = [&](int j) {
                    return bits(__floats2half2_rn(__fmul_rn(q[32*block + dimension(t, j)], a.scale), __fmul_rn(q[32*block + dimension(t + 4, j)], a.scale)));
                };
                q_frags[(n*L::blocks + block)*WARP_SIZE + threadIdx.x] = make_uint4(pair(0), pair(1), pair(2), pair(3));
            }
        }
#pragma unroll
        for (int j = 0; j < 2; ++j) {
            tokens[j] |= token_of(8*n + 2*t + j) << 4*n;
        }
    }

    // a thread's values all belong to the rows 8n + 2t + j
    float largest[row_tiles][2];
    float total[row_tiles][2] = {};
    float out[row_tiles][warp_blocks][2][4] = {};
#pragma unroll
    for (int n = 0; n < row_tiles; ++n) {
        largest[n][0] = largest[n][1] = lowest;
    }

    for (int tile = split; tile < a.n_tiles; tile += a.n_splits) {
        async_wait<0>();
        __syncthreads();
        if (threadIdx.x/2 < n_tokens) {
            async_copy<16>(warp_mask + 16*threadIdx.x, mask + tile*FATTN_DIRECT_CELLS*sizeof(half));
        }
        async_commit();
        fetch<L>(shared + L::v, v, a.v.position, tile);
        async_commit();

        float logits[row_tiles][4] = {};
#pragma unroll
        for (int block = 0; block < L::blocks; ++block) {
            uint32_t cells[2][4];
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                const char * cell = shared + L::k + (16*warp + 8*h + g)*L::cell_stride + block*L::block_bytes;
                unpack<type>(cells[h], cell, t, cell, t + 4);
            }
#pragma unroll
            for (int n = 0; n < row_tiles; ++n) {
                const uint4 q = q_frags[(n*L::blocks + block)*WARP_SIZE + threadIdx.x];
                mma(logits[n], cells[0][0], cells[1][0], cells[0][1], cells[1][1], q.x, q.y);
                mma(logits[n], cells[0][2], cells[1][2], cells[0][3], cells[1][3], q.z, q.w);
            }
        }

        async_wait<1>();
        __syncwarp();
#pragma unroll
        for (int n = 0; n < row_tiles; ++n) {
#pragma unroll
            for (int j = 0; j < 2; ++j) {
                const half * row_mask = (const half *) warp_mask + 16*(tokens[j] >> 4*n & 15) + g;
                logits[n][j]     = __fadd_rn(logits[n][j],     __half2float(row_mask[0]));
                logits[n][j + 2] = __fadd_rn(logits[n][j + 2], __half2float(row_mask[8]));

                float top = fmaxf(logits[n][j], logits[n][j + 2]);
#pragma unroll
                for (int bit = 4; bit < WARP_SIZE; bit *= 2) {
                    top = fmaxf(top, __shfl_xor_sync(0xFFFFFFFF, top, bit));
                }
                if (g == 0) {
                    stats[(8*n + 2*t + j)*n_warps + warp] = top;
                }
            }
        }
        __syncthreads();
        fetch_k(tile + a.n_splits);

        float fade[row_tiles][2];
        bool  faded = false;
#pragma unroll
        for (int n = 0; n < row_tiles; ++n) {
#pragma unroll
            for (int j = 0; j < 2; ++j) {
                const float4 tops = ((const float4 *) stats)[8*n + 2*t + j];
                const float  top  = fmaxf(largest[n][j], fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w)));
                faded         |= top != largest[n][j];
                fade[n][j]     = weight(largest[n][j], top);
                largest[n][j]  = top;

                logits[n][j]     = weight(logits[n][j],     top);
                logits[n][j + 2] = weight(logits[n][j + 2], top);
                total[n][j]      = __fmaf_rn(total[n][j], fade[n][j], __fadd_rn(logits[n][j], logits[n][j + 2]));
            }
            p_frags[(n*n_warps + warp)*WARP_SIZE + threadIdx.x] =
                make_uint2(transposed(logits[n][0], logits[n][1]), transposed(logits[n][2], logits[n][3]));
        }
        if (__any_sync(0xFFFFFFFF, faded)) { // otherwise every factor is exactly 1
#pragma unroll
            for (int n = 0; n < row_tiles; ++n) {
#pragma unroll
                for (int i = 0; i < warp_blocks*8; ++i) {
                    out[n][i/8][i/4%2][i%4] = __fmul_rn(out[n][i/8][i/4%2][i%4], fade[n][i%2]);
                }
            }
        }
        async_wait<1>();
        __syncthreads();

#pragma unroll
        for (int step = 0; step < n_warps; ++step) {
#pragma unroll
            for (int i = 0; i < warp_blocks; ++i) {
                const int block = warp + i*n_warps;
                if (L::blocks % n_warps == 0 || block < L::blocks) {
                    uint32_t cells[2][4];
#pragma unroll
                    for (int h = 0; h < 2; ++h) {
                        const char * cell = shared + L::v + (16*step + 8*h + 2*t)*L::cell_stride + block*L::block_bytes;
                        unpack<type>(cells[h], cell, g, cell + L::cell_stride, g);
                    }
#pragma unroll
                    for (int n = 0; n < row_tiles; ++n) {
                        const uint2 p = p_frags[(n*n_warps + step)*WARP_SIZE + threadIdx.x];
                        mma(out[n][i][0], cells[0][0], cells[0][1], cells[1][0], cells[1][1], p.x, p.y);
                        mma(out[n][i][1], cells[0][2], cells[0][3], cells[1][2], cells[1][3], p.x, p.y);
                    }
                }
            }
        }
    }

#pragma unroll
    for (int n = 0; n < row_tiles; ++n) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
#pragma unroll
            for (int bit = 4; bit < WARP_SIZE; bit *= 2) {
                total[n][j] = __fadd_rn(total[n][j], __shfl_xor_sync(0xFFFFFFFF, total[n][j], bit));
            }
            if (g == 0) {
                stats[(8*n + 2*t + j)*n_warps + warp] = total[n][j];
            }
        }
    }
    __syncthreads();

#pragma unroll
    for (int n = 0; n < row_tiles; ++n) {
#pragma unroll
        for (int j = 0; j < 2; ++j) {
            const int row = 8*n + 2*t + j;
            if (row >= n_tokens*a.gqa) {
                continue;
            }
            const float4  sums  = ((const float4 *) stats)[row];
            const float   sum   = __fadd_rn(__fadd_rn(sums.x, sums.y), __fadd_rn(sums.z, sums.w));
            const int64_t index = (((int64_t) seq*a.n_tokens + first_token + row/a.gqa)*a.n_kv_heads + kv_head)*a.gqa + row%a.gqa;

            float * dst    = a.partial ? a.partial + (index*gridDim.y + split)*D : a.dst + index*D;
            const float by = a.partial ? 1.0f : sum > 0.0f ? 1.0f/sum : 0.0f;
            if (a.partial && warp == 0 && g == 0) {
                a.partial_meta[index*gridDim.y + split] = make_float2(largest[n][j], sum);
            }
#pragma unroll
            for (int i = 0; i < warp_blocks; ++i) {
                const int block = warp + i*n_warps;
#pragma unroll
                for (int h = 0; h < 2 && block < L::blocks; ++h) {
                    *(float2 *) (dst + 32*block + dimension(g, 2*h)) = make_float2(__fmul_rn(out[n][i][h][j], by), __fmul_rn(out[n][i][h][j + 2], by));
                }
            }
        }
    }
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

// A lane takes `n` dimensions of a row. Split i goes to warp i % combine_warps, whatever their number.
constexpr int combine_warps = 8;

template <int n>
static __global__ void __launch_bounds__(combine_warps*WARP_SIZE) combine(
        const float * partial, const float2 * meta, float * dst, const int n_splits) {
    __shared__ float sums[combine_warps][n + 1][WARP_SIZE];

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    const int D   = gridDim.y*WARP_SIZE*n;
    const int dim = (blockIdx.y*WARP_SIZE + threadIdx.x)*n;
    meta    += (int64_t) blockIdx.x*n_splits;
    partial += (int64_t) blockIdx.x*n_splits*D + dim;

    float largest = lowest;
    for (int split = threadIdx.x; split < n_splits; split += WARP_SIZE) {
        largest = fmaxf(largest, meta[split].x);
    }
    largest = warp_reduce_max(largest);

    float sum[n + 1] = {}; // the last is of the weights
#pragma unroll 4
    for (int split = threadIdx.y; split < n_splits; split += combine_warps) {
        alignas(n*sizeof(float)) float values[n];
        ggml_cuda_memcpy_1<sizeof(values)>(values, partial + split*D);

        const float w = weight(meta[split].x, largest);
#pragma unroll
        for (int i = 0; i <= n; ++i) {
            sum[i] = __fmaf_rn(w, i < n ? values[i%n] : meta[split].y, sum[i]);
        }
    }
#pragma unroll
    for (int i = 0; i <= n; ++i) {
        sums[threadIdx.y][i][threadIdx.x] = sum[i];
    }
    __syncthreads();

    if (threadIdx.y < n) {
        float2 total = make_float2(sums[0][threadIdx.y][threadIdx.x], sums[0][n][threadIdx.x]);
#pragma unroll
        for (int warp = 1; warp < combine_warps; ++warp) {
            total = make_float2(__fadd_rn(total.x, sums[warp][threadIdx.y][threadIdx.x]), __fadd_rn(total.y, sums[warp][n][threadIdx.x]));
        }
        dst[(int64_t) blockIdx.x*D + dim + threadIdx.y] = total.y > 0.0f ? total.x/total.y : 0.0f;
    }
}

template <ggml_type type, int D, int row_tiles>
static void launch(const fattn_direct_args & a, cudaStream_t stream) {
    constexpr int shared = layout<type, D, row_tiles>::total;
    static_assert(shared <= 99*1024, "must fit the shared memory of sm_86");
    CUDA_SET_SHARED_MEMORY_LIMIT((attend<type, D, row_tiles>), shared);

    const int  n_splits = std::min(a.n_splits, a.n_tiles);
    const dim3 grid(a.n_kv_heads*((a.n_tokens + a.block_tokens - 1)/a.block_tokens), n_splits, a.n_seqs);
    ggml_cuda_kernel_launch(attend<type, D, row_tiles>, { grid, dim3(WARP_SIZE, n_warps), shared, stream }, a);
    if (a.partial) {
        constexpr int n = std::min(4, D/WARP_SIZE);

        const dim3 rows(a.n_seqs*a.n_tokens*a.n_kv_heads*a.gqa, D/WARP_SIZE/n);
        ggml_cuda_kernel_launch(combine<n>, { rows, dim3(WARP_SIZE, combine_warps), 0, stream }, a.partial, a.partial_meta, a.dst, n_splits);
    }
}

template <ggml_type type, int D>
static void launch(const fattn_direct_args & a, cudaStream_t stream) {
    const int rows = std::min(a.block_tokens, a.n_tokens)*a.gqa;
    if (rows <= 8) {
        launch<type, D, 1>(a, stream);
    } else if (rows <= 16) {
        launch<type, D, 2>(a, stream);
    } else if (rows <= 24) {
        launch<type, D, 3>(a, stream);
    } else {
        launch<type, D, FATTN_DIRECT_MAX_ROWS/8>(a, stream);
    }
}

} // namespace fattn_direct

template <ggml_type type>
void fattn_direct_cuda(const fattn_direct_args & args, int head_size, cudaStream_t stream) {
    switch (head_size) {
        case  64: fattn_direct::launch<type,  64>(args, stream); break;
        case 128: fattn_direct::launch<type, 128>(args, stream); break;
        case 256: fattn_direct::launch<type, 256>(args, stream); break;
        default:  GGML_ABORT("unsupported head size");
    }
}
