// Each warp keeps 16 query rows in registers. A thread block unpacks each tile of the cache into shared
// memory once, for its 128 rows: half of its warps the keys, and half the values.
//
// Keys of 4 bits are unpacked to bytes with one scale for a cell, and queries are rounded likewise, so that
// K*Q runs on int8 tensor cores. That adds about a tenth of the error that the keys have already.

#include "async-copy.cuh"
#include "fattn-direct-unpack.cuh"
#include "fattn-prompt.cuh"

namespace fattn_prompt {

using namespace fattn_direct;

constexpr int D         = FATTN_PROMPT_HEAD_SIZE;
constexpr int cells     = 32;  // in a tile
constexpr int unit_rows = 128; // tokens times query heads, for a thread block
constexpr int n_warps   = unit_rows/16;
constexpr int n_threads = n_warps*WARP_SIZE;
constexpr int n_chunks  = D/8; // of 8 halves, in a cell

template <ggml_type type>
struct layout {
    static constexpr bool integer = type == GGML_TYPE_Q4_0; // K*Q

    static constexpr int block_bytes = type == GGML_TYPE_Q4_0 ? sizeof(block_q4_0) : sizeof(block_q8_0);
    static constexpr int cell_bytes  = D/32*block_bytes;

    // of an unpacked cell; the padding puts 8 of them in different banks
    static constexpr int k_stride = D*(integer ? 1 : sizeof(half)) + 16;
    static constexpr int v_stride = D*sizeof(half) + 16;

    // offsets in one of the two stages
    static constexpr int k        = 0;
    static constexpr int v        = k + cells*k_stride;
    static constexpr int k_scales = v + cells*v_stride;
    static constexpr int stage    = k_scales + cells*sizeof(float);

    // offsets in shared memory
    static constexpr int packed = 2*stage;
    static constexpr int mask   = packed + 2*cells*cell_bytes;
    static constexpr int total  = mask + 2*n_threads*sizeof(uint4);
};

// The order of an unpacked cell is the one that is cheapest to write. Lane t of four has the blocks 2t and 2t + 1,
// and makes piece j, of 16 bytes, from their words in turn.
static __device__ __forceinline__ int place_of_piece(int t, int j) {
    return 2*t + j%2 + j/2*8;
}

// A piece of halves has the dimensions 0, 2, 16, 18, 1, 3, 17 and 19, counted from this one.
static __device__ __forceinline__ int first_dimension(int place) {
    return 64*(place%8/2) + 32*(place/16) + 4*(place%16/8*2 + place%2);
}

// where the lane's first pair of values lies in a piece of halves; the second value is 2 further
static __device__ __forceinline__ int lane_dimension() {
    return threadIdx.x%4/2 + threadIdx.x%2*16;
}

// Row r of a unit is head r % gqa of token r / gqa. Rows past the end repeat the last one and are not stored.
struct row_position {
    int  seq, kv_head, head, token;
    bool exists;

    // `h` picks the first or the second of the lane's rows
    __device__ __forceinline__ row_position(const fattn_direct_args & a, int unit, int h) {
        const int n_rows   = a.n_tokens*a.gqa;
        const int n_groups = (n_rows + unit_rows - 1)/unit_rows;
        const int row      = unit%n_groups*unit_rows + 16*threadIdx.y + 8*h + threadIdx.x/4;

        exists  = row < n_rows;
        kv_head = unit/n_groups%a.n_kv_heads;
        seq     = unit/n_groups/a.n_kv_heads;
        token   = min(row, n_rows - 1)/a.gqa;
        head    = kv_head*a.gqa + row%a.gqa;
    }

    __device__ __forceinline__ float * result(const fattn_direct_args & a) const {
        return a.dst + (((int64_t) seq*a.n_tokens + token)*a.n_kv_heads*a.gqa + head)*D + lane_dimension();
    }
};

// The running maximum starts finite, so that a masked cell's weight is exactly 0 and never NaN.
constexpr float lowest = -1e30f;
constexpr float log2_e = 1.44269504f;

#ifdef AMPERE_MMA_AVAILABLE

// Two adjacent blocks of a cell, which unlike one are whole words.
template <ggml_type type>
struct block_pair {
    static constexpr int code_words = type == GGML_TYPE_Q4_0 ? 4 : 8; // of a block
    uint32_t words[2*code_words + 1];

    __device__ __forceinline__ block_pair(const char * cell, int index) {
#pragma unroll
        for (int i = 0; i < 2*code_words + 1; ++i) {
            words[i] = ((const uint32_t *) cell)[index*(2*code_words + 1) + i];
        }
    }

    __device__ __forceinline__ half2 scale(int block) const {
        return block ? __high2half2(halves(words[code_words])) : __low2half2(halves(words[0]));
    }

    // the unscaled values 0 and 2, 16 and 18, 1 and 3, and 17 and 19 of a block, counted from 4i
    __device__ __forceinline__ void codes(half2 * out, int block, int i) const {
        const auto word = [&](int j) { return block ? words[code_words + 1 + j] : __byte_perm(words[j], words[j + 1], 0x5432); };
#pragma unroll
        for (int byte = 0; byte < 2; ++byte) {
            if constexpr (type == GGML_TYPE_Q4_0) {
                out[2*byte]     = low_nibbles(word(i) >> 8*byte);
                out[2*byte + 1] = high_nibbles(word(i) >> 8*byte);
            } else {
                out[2*byte]     = signed_bytes(word(i) >> 8*byte);
                out[2*byte + 1] = signed_bytes(word(i + 4) >> 8*byte);
            }
        }
    }

    // the same, scaled
    __device__ __forceinline__ void values(uint32_t * out, int block, int i) const {
        half2 x[4];
        codes(x, block, i);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            out[j] = bits(__hmul2(x[j], scale(block)));
        }
    }
};

static __device__ __forceinline__ uint4 load_matrices(int address) {
    uint4 x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(address));
    return x;
}

static __device__ __forceinline__ uint4 load_transposed(int address) {
    uint4 x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(address));
    return x;
}

static __device__ __forceinline__ void mma(float * c, const uint32_t * a, uint32_t b0, uint32_t b1) {
    fattn_direct::mma(c, a[0], a[1], a[2], a[3], b0, b1);
}

static __device__ __forceinline__ void mma(int * c, const uint32_t * a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// unpacks a lane's two blocks into its cell
template <ggml_type type>
static __device__ __forceinline__ void unpack_halves(char * cell, const block_pair<type> & pair) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        uint32_t x[4];
        pair.values(x, j/4, j%4);
        ((uint4 *) cell)[place_of_piece(threadIdx.x%4, j)] = make_uint4(x[0], x[1], x[2], x[3]);
    }
}

// The same as bytes that share one scale, which is returned. A piece has the dimensions 0 to 3, 16 to 19, 4 to 7 and 20 to 23.
static __device__ __forceinline__ float unpack_bytes(char * cell, const block_pair<GGML_TYPE_Q4_0> & pair) {
    const float d[2]    = { __low2float(pair.scale(0)), __low2float(pair.scale(1)) };
    const float scale   = warp_reduce_max<4>(fmaxf(fabsf(d[0]), fabsf(d[1])))*(8.0f/127);
    const float inverse = scale > 0.0f ? 1.0f/scale : 0.0f;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        const half2 factor = __float2half2_rn(d[j/2]*inverse);
        uint32_t words[4];
#pragma unroll
        for (int w = 0; w < 2; ++w) {
            half2 x[4];
            pair.codes(x, j/2, j%2*2 + w);

            // adding 1536 leaves the nearest integer in the low byte
            const auto rounded = [&](int i) { return bits(__hfma2(x[i], factor, __float2half2_rn(1536.0f))); };
            words[2*w]     = __byte_perm(rounded(0), rounded(2), 0x6240);
            words[2*w + 1] = __byte_perm(rounded(1), rounded(3), 0x6240);
        }
        ((uint4 *) cell)[place_of_piece(threadIdx.x%4, j)] = make_uint4(words[0], words[1], words[2], words[3]);
    }
    return scale;
}

// a lane's share of a query row, as operands 0 and 2 of each MMA for h = 0, and as 1 and 3 for h = 1; returns its scale
static __device__ __forceinline__ float load_query(uint32_t (&q)[D/16][4], int h, const float * row, float scale) {
#pragma unroll
    for (int place = 0; place < n_chunks; ++place) {
        const float * x = row + first_dimension(place) + lane_dimension();
        q[place/2][place%2*2 + h] = bits(__floats2half2_rn(x[0]*scale, x[2]*scale));
    }
    return 1.0f;
}

static __device__ __forceinline__ float load_query(uint32_t (&q)[D/32][4], int h, const float * row, float scale) {
    float x[D/16][4];
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < D/4; ++i) {
        const int place = i/4;
        x[place][i%4] = row[64*(place%8/2) + 32*(place/8) + 8*(place%2) + threadIdx.x%4/2*4 + threadIdx.x%2*16 + i%4];
        largest = fmaxf(largest, fabsf(x[place][i%4]));
    }
    largest = warp_reduce_max<4>(largest);

    const float inverse = largest > 1e-30f ? 127.0f/largest : 0.0f;
#pragma unroll
    for (int place = 0; place < D/16; ++place) {
        const auto code = [&](int i) { return __float2int_rn(x[place][i]*inverse); };
        q[place/2][place%2*2 + h] = __byte_perm(__byte_perm(code(0), code(1), 0x40), __byte_perm(code(2), code(3), 0x40), 0x5410);
    }
    return scale*largest/127;
}

#endif // AMPERE_MMA_AVAILABLE

// A unit is 128 rows of one KV head. If there are several splits, tile i goes to split i % gridDim.y.
template <ggml_type type>
static __global__ void __launch_bounds__(n_threads, 1) attend(const fattn_direct_args a, const int first_unit) {
#ifdef AMPERE_MMA_AVAILABLE
    using L = layout<type>;
    constexpr int k_steps = L::integer ? D/32 : D/16;

    extern __shared__ __align__(16) char shared[];

    const int  lane   = threadIdx.x;
    const int  warp   = __shfl_sync(0xFFFFFFFF, threadIdx.y, 0); // tells the compiler that it is uniform
    const int  thread = warp*WARP_SIZE + lane;
    const bool keys   = warp < n_warps/2;

    uint32_t     q[k_steps][4];
    float        q_scale[2];
    const char * mask[2];
    const char * source;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const row_position r(a, first_unit + blockIdx.x, h);
        q_scale[h] = load_query(q, h, (const float *) (a.q.data + r.seq*a.q.seq + r.token*a.q.position + r.head*a.q.head), a.scale);
        mask[h]    = a.mask.data + r.seq*a.mask.seq + r.token*a.mask.position + lane%4*sizeof(uint4);
        source     = keys ? a.k.data + r.seq*a.k.seq + r.kv_head*a.k.head : a.v.data + r.seq*a.v.seq + r.kv_head*a.v.head;
    }

    // Slot 8n + 2t + j of a tile holds cell 8t + 2n + j, so that a lane's 8 columns of the mask are adjacent.
    // A warp fetches 8 slots and unpacks them, with four lanes for each.
    const int     slot     = warp%4*8 + lane/4;
    const int64_t position = keys ? a.k.position : a.v.position;
    source += (lane/8*8 + warp%4*2 + lane/4%2)*position + 16*(lane%4);
    char *  packed    = shared + L::packed + (8*warp + lane/4)*L::cell_bytes;
    uint4 * lane_mask = (uint4 *) (shared + L::mask) + thread;

    // The two kinds of copies alternate, and each is awaited while the other is under way.
    const auto fetch_cells = [&](int tile) {
        const char * from = source + min(tile, a.n_tiles - 1)*cells*position;
#pragma unroll
        for (int i = 0; i < L::cell_bytes; i += 64) {
            if (i + 64 <= L::cell_bytes || i + 16*(lane%4) < L::cell_bytes) {
                async_copy<16>(packed + 16*(lane%4) + i, from + i);
            }
        }
        async_commit();
    };
    const auto fetch_mask = [&](int tile) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            async_copy<16>((char *) (lane_mask + h*n_threads), mask[h] + min(tile, a.n_tiles - 1)*cells*sizeof(half));
        }
        async_commit();
    };
    const auto unpack = [&](char * stage, int next_tile) {
        async_wait<1>();
        __syncwarp();
        const block_pair<type> pair(packed, lane%4);
        if constexpr (L::integer) {
            if (keys) {
                ((float *) (stage + L::k_scales))[slot] = unpack_bytes(stage + L::k + slot*L::k_stride, pair);
            }
        }
        if (!L::integer || !keys) {
            unpack_halves(stage + (keys ? L::k : L::v) + slot*L::v_stride, pair);
        }
        __syncwarp();
        fetch_cells(next_tile);
    };

    const int step = gridDim.y;
    fetch_cells(blockIdx.y);
    async_commit();
    unpack(shared, blockIdx.y + step);
    fetch_mask(blockIdx.y);

    // element i of an MMA's result belongs to the lane's row i/2
    float out[n_chunks][4] = {};
    float largest[2]       = { lowest, lowest };
    float total[2]         = {};

    const int base   = __cvta_generic_to_shared(shared);
    const int k_lane = base + L::k + lane%8*L::k_stride + lane/8*16;
    const int v_lane = base + L::v + lane%16*L::v_stride + lane/16*16;

    for (int tile = blockIdx.y, stage = 0; tile < a.n_tiles; tile += step, stage = L::stage - stage) {
        __syncthreads();
        unpack(shared + L::stage - stage, tile + 2*step);

        std::conditional_t<L::integer, int, float> dots[4][4] = {};
#pragma unroll
        for (int s = 0; s < k_steps; s += 2) {
#pragma unroll
            for (int n = 0; n < 4; ++n) {
                const uint4 k = load_matrices(k_lane + stage + 8*n*L::k_stride + 32*s);
                mma(dots[n], q[s],     k.x, k.y);
                mma(dots[n], q[s + 1], k.z, k.w);
            }
        }

        async_wait<1>();
        float logits[4][4];
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const uint4    row      = lane_mask[h*n_threads];
            const uint32_t pairs[4] = { row.x, row.y, row.z, row.w };
#pragma unroll
            for (int n = 0; n < 4; ++n) {
                float2 dot = make_float2(dots[n][2*h], dots[n][2*h + 1]);
                if constexpr (L::integer) {
                    const float2 k_scale = ((const float2 *) (shared + stage + L::k_scales))[4*n + lane%4];
                    dot = make_float2(dot.x*k_scale.x, dot.y*k_scale.y);
                }
                logits[n][2*h]     = dot.x*q_scale[h] + __low2float(halves(pairs[n]));
                logits[n][2*h + 1] = dot.y*q_scale[h] + __high2float(halves(pairs[n]));
            }
        }

        float top[2];
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            top[h] = largest[h];
#pragma unroll
            for (int n = 0; n < 4; ++n) {
                top[h] = fmaxf(top[h], fmaxf(logits[n][2*h], logits[n][2*h + 1]));
            }
        }
        if (__any_sync(0xFFFFFFFF, top[0] != largest[0] || top[1] != largest[1])) {
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                top[h] = warp_reduce_max<4>(top[h]);
                const float fade = exp2f((largest[h] - top[h])*log2_e);
                largest[h] = top[h];
                total[h]  *= fade;
#pragma unroll
                for (int i = 0; i < 2*n_chunks; ++i) {
                    out[i/2][2*h + i%2] *= fade;
                }
            }
        }
        fetch_mask(tile + step);

        const float shift[2] = { -largest[0]*log2_e, -largest[1]*log2_e };
        uint32_t weights[2][4];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int   h = i%2;
            const float x = exp2f(logits[i/2][2*h]    *log2_e + shift[h]);
            const float y = exp2f(logits[i/2][2*h + 1]*log2_e + shift[h]);
            total[h]         += x + y;
            weights[i/4][i%4] = bits(__floats2half2_rn(x, y));
        }

#pragma unroll
        for (int s = 0; s < 2; ++s) {
#pragma unroll
            for (int place = 0; place < n_chunks; place += 2) {
                const uint4 v = load_transposed(v_lane + stage + 16*s*L::v_stride + 16*place);
                mma(out[place],     weights[s], v.x, v.y);
                mma(out[place + 1], weights[s], v.z, v.w);
            }
        }
    }
    async_wait<0>();

    total[0] = warp_reduce_sum<4>(total[0]);
    total[1] = warp_reduce_sum<4>(total[1]);

    if (step > 1) {
        float4 * partial = (float4 *) a.partial + (blockIdx.x*step + blockIdx.y)*(n_chunks + 1)*n_threads + thread;
#pragma unroll
        for (int place = 0; place < n_chunks; ++place) {
            partial[place*n_threads] = make_float4(out[place][0], out[place][1], out[place][2], out[place][3]);
        }
        partial[n_chunks*n_threads] = make_float4(largest[0], largest[1], total[0], total[1]);
        return;
    }

#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const row_position r(a, first_unit + blockIdx.x, h);
        const float by  = total[h] > 0.0f ? 1.0f/total[h] : 0.0f;
        float *     dst = r.result(a);
#pragma unroll
        for (int i = 0; i < 2*n_chunks && r.exists; ++i) {
            dst[first_dimension(i/2) + i%2*2] = out[i/2][2*h + i%2]*by;
        }
    }
#else
    GGML_UNUSED_VARS(a, first_unit);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

// Each thread adds up what the same thread of every split has left, for two pieces that share sectors of dst.
static __global__ void __launch_bounds__(n_threads) combine(const fattn_direct_args a, const int first_unit, const int n_splits) {
    constexpr int split_stride = (n_chunks + 1)*n_threads;
    const float4 * partial = (const float4 *) a.partial + blockIdx.x*n_splits*split_stride + threadIdx.y*WARP_SIZE + threadIdx.x;

    float largest[2] = { lowest, lowest };
    for (int split = 0; split < n_splits; ++split) {
        const float4 stats = partial[split*split_stride + n_chunks*n_threads];
        largest[0] = fmaxf(largest[0], stats.x);
        largest[1] = fmaxf(largest[1], stats.y);
    }

    float out[2][4] = {};
    float total[2]  = {};
    for (int split = 0; split < n_splits; ++split) {
        const float4 stats = partial[split*split_stride + n_chunks*n_threads];
        const float  w[2]  = { exp2f((stats.x - largest[0])*log2_e), exp2f((stats.y - largest[1])*log2_e) };
        total[0] += w[0]*stats.z;
        total[1] += w[1]*stats.w;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const float4 x = partial[split*split_stride + (2*blockIdx.y + i)*n_threads];
            out[i][0] += w[0]*x.x;
            out[i][1] += w[0]*x.y;
            out[i][2] += w[1]*x.z;
            out[i][3] += w[1]*x.w;
        }
    }

#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const row_position r(a, first_unit + blockIdx.x, h);
        const float by = total[h] > 0.0f ? 1.0f/total[h] : 0.0f;
#pragma unroll
        for (int i = 0; i < 4 && r.exists; ++i) {
            r.result(a)[first_dimension(2*blockIdx.y + i/2) + i%2*2] = out[i/2][2*h + i%2]*by;
        }
    }
}

// how many splits let the units finish soonest, if they may take up to `slots` thread blocks
static int count_splits(int n_units, int n_tiles, int n_sms, int slots) {
    constexpr int overhead = 8; // of a thread block, in tiles
    const auto cost = [&](int splits) { return (n_units*splits + n_sms - 1)/n_sms*((n_tiles + splits - 1)/splits + overhead); };

    int best = 1;
    for (int splits = 2; splits <= n_tiles && n_units*splits <= slots; ++splits) {
        best = cost(splits) < cost(best) ? splits : best;
    }
    return best;
}

// A thread block fills an SM. Only the units that do not make a whole wave are split.
template <ggml_type type>
static void launch(fattn_direct_args a, ggml_cuda_pool & pool, int n_sms, cudaStream_t stream) {
    constexpr int shared = layout<type>::total;
    static_assert(shared <= 99*1024, "must fit the shared memory of sm_86");
    CUDA_SET_SHARED_MEMORY_LIMIT((attend<type>), shared);

    const dim3 block(WARP_SIZE, n_warps);
    const int  slots    = 3*n_sms;
    const int  n_units  = (a.n_tokens*a.gqa + unit_rows - 1)/unit_rows*a.n_kv_heads*a.n_seqs;
    const int  n_splits = n_units%n_sms ? count_splits(n_units%n_sms, a.n_tiles, n_sms, slots) : 1;
    const int  n_whole  = n_splits > 1 ? n_units - n_units%n_sms : n_units;

    if (n_whole > 0) {
        attend<type><<<n_whole, block, shared, stream>>>(a, 0);
    }
    if (n_splits > 1) {
        ggml_cuda_pool_alloc<float4> partial(pool, slots*(n_chunks + 1)*n_threads); // one size, for the pool's sake
        a.partial = (float *) partial.get();
        attend<type><<<dim3(n_units - n_whole, n_splits), block, shared, stream>>>(a, n_whole);
        combine<<<dim3(n_units - n_whole, n_chunks/2), block, 0, stream>>>(a, n_whole, n_splits);
    }
    CUDA_CHECK(cudaGetLastError());
}

} // namespace fattn_prompt

void fattn_prompt_cuda(ggml_backend_cuda_context & ctx, ggml_type type, fattn_direct_args args) {
    const int n_sms = ggml_cuda_info().devices[ctx.device].nsm;

    args.n_tiles *= FATTN_DIRECT_CELLS/fattn_prompt::cells;
    switch (type) {
        case GGML_TYPE_Q8_0: fattn_prompt::launch<GGML_TYPE_Q8_0>(args, ctx.pool(), n_sms, ctx.stream()); break;
        case GGML_TYPE_Q4_0: fattn_prompt::launch<GGML_TYPE_Q4_0>(args, ctx.pool(), n_sms, ctx.stream()); break;
        default:             GGML_ABORT("unsupported cache type");
    }
}
