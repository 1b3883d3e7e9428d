#include "convert.cuh"
#include "gated-delta-net-mma.cuh"
#include "gdn-step.cuh"
#include "unary.cuh"

#define GDN_SIZE  GGML_DELTA_HEAD
#define GDN_QUADS (GDN_SIZE/4)
#define GDN_PAST  (GGML_DELTA_TAPS - 1)

#define PREPARE_WARPS  8
#define PREPARE_TOKENS 32  // to a thread block

#define PRODUCT_ROWS   4   // to a warp
#define PRODUCT_SLICE  256 // values of a row that make one part of its sum
#define PRODUCT_PARTS  32  // at most

#define RECUR_THREADS  128
#define RECUR_LANES    8   // threads that share a column of the state
#define RECUR_COLS     2   // to a thread, which share its loads of a query and a key
#define RECUR_TOKENS   8   // in shared memory at a time

// alpha or beta, each a sum of adjacent parts
struct gdn_gate {
    float * parts;
    int64_t col_stride;
};

// strides are in floats; a column is a token, counted through all sequences
struct gdn_args {
    ggml_delta_layout l;

    float *      conv;
    float *      state;
    float *      record;
    const int2 * plan;

    const float * qkv;
    int64_t       qkv_stride;
    const float * taps;
    const float * bias;
    const float * rate;

    gdn_gate alpha, beta;
    int      n_parts;

    ggml_cuda_delta_products products;

    // from the first launch to the second
    float * mixed;    // [column][channel]
    float * replayed; // [sequence][entry][keys, decays], which several thread blocks read while one records new ones

    float * dst;

    // the row, and the count of tokens to replay
    __device__ int2 plan_of(int seq) const {
        return make_int2(plan[seq].x, min(plan[seq].y, l.capacity));
    }

    __device__ float * entry(int row, int index) const {
        return record + ((int64_t) row*l.capacity + index)*l.entry_size;
    }

    __host__ __device__ int replayed_size() const {
        return l.k_heads*GDN_SIZE + l.entry_size - l.entry_decays;
    }

    __device__ float * replayed_entry(int seq, int index) const {
        return replayed + ((int64_t) seq*l.capacity + index)*replayed_size();
    }
};

static __device__ __forceinline__ float add_dot(float sum, float4 x, float4 y) {
    return __fmaf_rn(x.w, y.w, __fmaf_rn(x.z, y.z, __fmaf_rn(x.y, y.y, __fmaf_rn(x.x, y.x, sum))));
}

// One step of two sums over a warp, after which the threads with this bit hold the second.
static __device__ __forceinline__ float keep_one(float first, float second, int bit) {
    return __fadd_rn(threadIdx.x & bit ? second : first, ggml_cuda_shfl_xor(threadIdx.x & bit ? first : second, bit, WARP_SIZE));
}

static __global__ void gdn_copy_rows(const gdn_args a) {
    const int2 rows = a.plan[a.l.n_seqs + blockIdx.y];
    const auto copy = [&](float * cache, int64_t size) {
        for (int64_t i = blockIdx.x*blockDim.x + threadIdx.x; i < size/4; i += gridDim.x*blockDim.x) {
            ((float4 *) (cache + rows.y*size))[i] = ((const float4 *) (cache + rows.x*size))[i];
        }
    };
    copy(a.conv,   a.l.channels*GDN_PAST);
    copy(a.state,  a.l.v_heads*GDN_SIZE*GDN_SIZE);
    copy(a.record, (int64_t) a.l.capacity*a.l.entry_size);
}

//
// first launch
//

template <typename T>
static __device__ __forceinline__ float4 load_weights(const char * weights, int64_t i) {
    alignas(4*sizeof(T)) T w[4];
    ggml_cuda_memcpy_1<sizeof(w)>(w, (const T *) weights + i);
    return make_float4(ggml_cuda_cast<float>(w[0]), ggml_cuda_cast<float>(w[1]), ggml_cuda_cast<float>(w[2]), ggml_cuda_cast<float>(w[3]));
}

// A warp keeps a slice of 4 rows in registers for all of its tokens. Rows count through alpha, then beta.
template <typename T>
static __device__ __forceinline__ void multiply(const gdn_args & a, int block) {
    constexpr int loads = PRODUCT_SLICE/(4*WARP_SIZE);

    const ggml_cuda_delta_products & p = a.products;

    const int part      = block%a.n_parts;
    const int first_row = (block/a.n_parts*PREPARE_WARPS + threadIdx.y)*PRODUCT_ROWS;
    const int first     = part*PRODUCT_SLICE + 4*threadIdx.x;
    const int n_rows    = 2*a.l.v_heads;

    float4 w[PRODUCT_ROWS][loads] = {};
#pragma unroll
    for (int r = 0; r < PRODUCT_ROWS; ++r) {
        const int  row     = min(first_row + r, n_rows - 1);
        const bool is_beta = row >= a.l.v_heads;
#pragma unroll
        for (int i = 0; i < loads; ++i) {
            if (first + i*4*WARP_SIZE < p.n_values) {
                w[r][i] = load_weights<T>(is_beta ? p.beta : p.alpha, (int64_t) (row - is_beta*a.l.v_heads)*p.n_values + first + i*4*WARP_SIZE);
            }
        }
    }

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const int end = min(a.l.n_tokens, (int) (blockIdx.y + 1)*PREPARE_TOKENS);
#pragma unroll 4
    for (int token = blockIdx.y*PREPARE_TOKENS; token < end; ++token) {
        const int64_t col = (int64_t) blockIdx.z*a.l.n_tokens + token;

        float sums[PRODUCT_ROWS] = {};
#pragma unroll
        for (int i = 0; i < loads; ++i) {
            // past the row's end the weights are zeros
            const float4 x = *(const float4 *) (p.input + col*p.n_values + min(first + i*4*WARP_SIZE, p.n_values - 4));
#pragma unroll
            for (int r = 0; r < PRODUCT_ROWS; ++r) {
                sums[r] = add_dot(sums[r], w[r][i], x);
            }
        }

        // each quarter of the warp is left with one row
        const float sum = warp_reduce_sum<8>(keep_one(keep_one(sums[0], sums[2], 16), keep_one(sums[1], sums[3], 16), 8));

        const int row = first_row + threadIdx.x/8;
        if (threadIdx.x%8 == 0 && row < n_rows) {
            a.alpha.parts[col*a.alpha.col_stride + row*a.n_parts + part] = sum; // beta's follow alpha's
        }
    }
}

// A warp takes a token, and a thread 4 channels. The thread block with the first tokens also keeps the caches.
static __device__ __forceinline__ void convolve(const gdn_args & a, int head) {
    __shared__ __align__(16) float past[GDN_PAST][GDN_SIZE];

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const ggml_delta_layout & l = a.l;

    const int     seq       = blockIdx.z;
    const int     first     = head*GDN_SIZE;
    const int     thread    = threadIdx.y*WARP_SIZE + threadIdx.x;
    const int64_t first_col = (int64_t) seq*l.n_tokens;

    const auto input = [&](int token) -> const float * {
        return token < 0 ? past[token + GDN_PAST] : a.qkv + (first_col + token)*a.qkv_stride + first;
    };

    float4 taps[4] = {};
#pragma unroll
    for (int c = 0; c < 4; ++c) {
        if (l.n_tokens > 0) {
            taps[c] = ((const float4 *) a.taps)[first + 4*threadIdx.x + c];
        }
    }

    const int2 plan = a.plan_of(seq);
    float *    conv = a.conv + ((int64_t) plan.x*l.channels + first)*GDN_PAST;

    if (blockIdx.y == 0) {
        if (thread < GDN_SIZE) {
#pragma unroll
            for (int j = 0; j < GDN_PAST; ++j) {
                const int age = plan.y + j;
                past[j][thread] = plan.y == GGML_DELTA_FRESH ? 0.0f :
                    *(age < GDN_PAST ? conv + thread*GDN_PAST + age : a.entry(plan.x, age - GDN_PAST) + first + thread);
            }
        }
        __syncthreads();
    }

    const int end = min(l.n_tokens, (int) (blockIdx.y + 1)*PREPARE_TOKENS);
#pragma unroll 1
    for (int token = blockIdx.y*PREPARE_TOKENS + threadIdx.y; token < end; token += PREPARE_WARPS) {
        float4 x[GGML_DELTA_TAPS];
#pragma unroll
        for (int j = 0; j < GGML_DELTA_TAPS; ++j) {
            x[j] = ((const float4 *) input(token + j - GDN_PAST))[threadIdx.x];
        }
        const float4 y = make_float4(
            ggml_cuda_op_silu_single(add_dot(0.0f, taps[0], make_float4(x[0].x, x[1].x, x[2].x, x[3].x))),
            ggml_cuda_op_silu_single(add_dot(0.0f, taps[1], make_float4(x[0].y, x[1].y, x[2].y, x[3].y))),
            ggml_cuda_op_silu_single(add_dot(0.0f, taps[2], make_float4(x[0].z, x[1].z, x[2].z, x[3].z))),
            ggml_cuda_op_silu_single(add_dot(0.0f, taps[3], make_float4(x[0].w, x[1].w, x[2].w, x[3].w))));

        const float by = head < 2*l.k_heads ? rsqrtf(warp_reduce_sum(add_dot(0.0f, y, y)) + l.eps) : 1.0f;
        ((float4 *) (a.mixed + (first_col + token)*l.channels + first))[threadIdx.x] = make_float4(y.x*by, y.y*by, y.z*by, y.w*by);
    }

    if (blockIdx.y > 0) {
        return;
    }

    // from the last warp down, since a short batch leaves those idle
    const int warp = PREPARE_WARPS - 1 - threadIdx.y;
    if (warp < GDN_SIZE/WARP_SIZE) {
        const int c = warp*WARP_SIZE + threadIdx.x;
        float x[GDN_PAST];
#pragma unroll
        for (int j = 0; j < GDN_PAST; ++j) {
            x[j] = input(l.n_settled + j - GDN_PAST)[c];
        }
#pragma unroll
        for (int j = 0; j < GDN_PAST; ++j) {
            conv[c*GDN_PAST + j] = x[j];
        }
    }
    for (int i = threadIdx.y; i < l.n_tokens - l.n_settled; i += PREPARE_WARPS) {
        ((float4 *) (a.entry(plan.x, i) + first))[threadIdx.x] = ((const float4 *) input(l.n_settled + i))[threadIdx.x];
    }
    for (int i = warp; i < plan.y; i += PREPARE_WARPS) {
        const float * from = a.entry(plan.x, i);
        float *       to   = a.replayed_entry(seq, i);
        if (head < l.k_heads) {
            ((float4 *) (to + first))[threadIdx.x] = ((const float4 *) (from + l.entry_keys + first))[threadIdx.x];
        } else if (const int v_head = head - 2*l.k_heads; v_head >= 0 && threadIdx.x == 0) {
            to[l.k_heads*GDN_SIZE + v_head] = from[l.entry_decays + v_head];
        }
    }
}

template <typename T>
static __global__ void __launch_bounds__(PREPARE_WARPS*WARP_SIZE) gdn_prepare(const gdn_args a, const int n_product_blocks) {
    if ((int) blockIdx.x < n_product_blocks) {
        multiply<T>(a, blockIdx.x);
    } else {
        convolve(a, blockIdx.x - n_product_blocks);
    }
}

//
// second launch
//

// RECUR_LANES threads load one alpha or beta, and later finish it
struct gdn_gate_parts {
    float parts[PRODUCT_PARTS/RECUR_LANES];

    __device__ __forceinline__ void load(const gdn_args & a, bool is_beta, int64_t col, int head) {
        const float * from = (is_beta ? a.beta.parts + col*a.beta.col_stride : a.alpha.parts + col*a.alpha.col_stride) + head*a.n_parts;
#pragma unroll
        for (int i = 0; i < PRODUCT_PARTS/RECUR_LANES; ++i) {
            const int part = i*RECUR_LANES + threadIdx.x%RECUR_LANES;
            parts[i] = part < a.n_parts ? from[part] : 0.0f;
        }
    }

    // beta, or the logarithm of the decay
    __device__ __forceinline__ float finish(bool is_beta, float bias, float rate) const {
        float sum = parts[0];
#pragma unroll
        for (int i = 1; i < PRODUCT_PARTS/RECUR_LANES; ++i) {
            sum += parts[i];
        }
        sum = warp_reduce_sum<RECUR_LANES>(sum);

        const float alpha = sum + bias;
        return is_beta ? 1.0f/(1.0f + expf(-sum)) : (alpha > 20.0f ? alpha : log1pf(expf(alpha)))*rate;
    }
};

// Replay repeats exactly this, which is why it gives the same bits.
static __device__ __forceinline__ float4 updated(float4 s, float decay, float delta, float4 k) {
    const auto one = [=](float x, float key) { return __fmaf_rn(delta, key, __fmul_rn(decay, x)); };
    return make_float4(one(s.x, k.x), one(s.y, k.y), one(s.z, k.z), one(s.w, k.w));
}

// A thread keeps its part of two columns in registers, and alone reads and writes it in the cache.
static __global__ void __launch_bounds__(RECUR_THREADS, 4) gdn_recur(const gdn_args a) {
    constexpr int cols       = RECUR_COLS;
    constexpr int quads      = GDN_QUADS/RECUR_LANES;
    constexpr int block_cols = cols*RECUR_THREADS/RECUR_LANES;
    constexpr int n_warps    = RECUR_THREADS/WARP_SIZE;
    static_assert(cols == 2 && RECUR_THREADS == 2*RECUR_TOKENS*RECUR_LANES, "the threads load all gates at once, and two values each");

    __shared__ float4 queries[RECUR_TOKENS][GDN_QUADS];
    __shared__ float4 keys   [RECUR_TOKENS][GDN_QUADS];

    __shared__ __align__(16) float values [RECUR_TOKENS][block_cols];    // in a replay, the recorded deltas
    __shared__ __align__(16) float gates  [RECUR_TOKENS][2];             // decay, beta
    __shared__ __align__(16) float outputs[RECUR_TOKENS][RECUR_THREADS]; // four parts for each column
    __shared__ __align__(16) float deltas [RECUR_TOKENS][RECUR_THREADS]; // four copies, which spares a branch

    const ggml_delta_layout & l = a.l;

    const int head  = blockIdx.y;
    const int seq   = blockIdx.z;
    const int lane  = threadIdx.x%RECUR_LANES;
    const int own   = threadIdx.x/RECUR_LANES*cols;            // first column, in the thread block
    const int first = head*GDN_SIZE + blockIdx.x*block_cols;   // the thread block's, among the values
    const int query = head%l.k_heads*GDN_SIZE;

    // what this thread brings to shared memory: a quad for some tokens, and values and a gate for one
    const int  quad        = threadIdx.x%WARP_SIZE;
    const int  quad_token  = threadIdx.x/WARP_SIZE;
    const int  value       = threadIdx.x%(2*RECUR_LANES)*cols;
    const int  value_token = threadIdx.x/(2*RECUR_LANES);
    const bool is_beta     = threadIdx.x/RECUR_LANES%2;

    // the first launch writes none of this, and has waited for all before it
    const int2 plan  = a.plan_of(seq);
    float4 *   state = (float4 *) (a.state + ((int64_t) plan.x*l.v_heads*GDN_SIZE + first + own)*GDN_SIZE) + lane;

    if (plan.y == 0 && l.n_tokens == 0) {
        ggml_cuda_pdl_sync();
        return;
    }

    float4 s[cols][quads] = {};
    const auto for_state = [&](auto f) {
#pragma unroll
        for (int c = 0; c < cols; ++c) {
#pragma unroll
            for (int i = 0; i < quads; ++i) {
                f(s[c][i], c, i);
            }
        }
    };
    const auto store = [&]() {
        for_state([&](float4 & x, int c, int i) { state[c*GDN_QUADS + i*RECUR_LANES] = x; });
    };
    if (plan.y != GGML_DELTA_FRESH) {
        for_state([&](float4 & x, int c, int i) { x = state[c*GDN_QUADS + i*RECUR_LANES]; });
    }
    const float bias = l.n_tokens > 0 ? a.bias[head] : 0.0f;
    const float rate = l.n_tokens > 0 ? a.rate[head] : 0.0f;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    // the next tokens travel while these are worked on
    float4         next_q[RECUR_TOKENS/n_warps] = {};
    float4         next_k[RECUR_TOKENS/n_warps] = {};
    float2         next_v                       = {};
    gdn_gate_parts next_gate                    = {};

    const int64_t first_col = (int64_t) seq*l.n_tokens;
    const auto fetch = [&](int start) {
#pragma unroll
        for (int i = 0; i < RECUR_TOKENS/n_warps; ++i) {
            if (const int token = start + i*n_warps + quad_token; token < l.n_tokens) {
                const float4 * q = (const float4 *) (a.mixed + (first_col + token)*l.channels + query) + quad;
                next_q[i] = q[0];
                next_k[i] = q[l.k_heads*GDN_QUADS];
            }
        }
        if (const int token = start + value_token; token < l.n_tokens) {
            next_v = *(const float2 *) (a.mixed + (first_col + token)*l.channels + 2*l.k_heads*GDN_SIZE + first + value);
            next_gate.load(a, is_beta, first_col + token, head);
        }
    };
    fetch(0);

#pragma unroll 1
    for (int start = 0; start < plan.y; start += RECUR_TOKENS) {
#pragma unroll
        for (int i = 0; i < RECUR_TOKENS/n_warps; ++i) {
            if (const int t = i*n_warps + quad_token; start + t < plan.y) {
                keys[t][quad] = ((const float4 *) (a.replayed_entry(seq, start + t) + query))[quad];
            }
        }
        if (const int index = start + value_token; index < plan.y) {
            *(float2 *) &values[value_token][value] = *(const float2 *) (a.entry(plan.x, index) + l.entry_deltas + first + value);
            if (value == 0) {
                gates[value_token][0] = a.replayed_entry(seq, index)[l.k_heads*GDN_SIZE + head];
            }
        }
        __syncthreads();

#pragma unroll 1
        for (int t = 0; t < min(RECUR_TOKENS, plan.y - start); ++t) {
            for_state([&](float4 & x, int c, int i) { x = updated(x, gates[t][0], values[t][own + c], keys[t][i*RECUR_LANES + lane]); });
        }
        __syncthreads();
    }

#pragma unroll 1
    for (int start = 0; start < l.n_tokens; start += RECUR_TOKENS) {
        const auto is_recorded = [&](int t) { return start + t >= l.n_settled && start + t < l.n_tokens; };
        const auto entry       = [&](int t) { return a.entry(plan.x, start + t - l.n_settled); };

#pragma unroll
        for (int i = 0; i < RECUR_TOKENS/n_warps; ++i) {
            const int t = i*n_warps + quad_token;
            queries[t][quad] = next_q[i];
            keys   [t][quad] = next_k[i];
            if (blockIdx.x == 0 && head < l.k_heads && is_recorded(t)) {
                ((float4 *) (entry(t) + l.entry_keys + query))[quad] = next_k[i];
            }
        }
        *(float2 *) &values[value_token][value] = next_v;
        const float gate = next_gate.finish(is_beta, bias, rate);
        if (lane == 0) {
            const float decay = expf(gate);
            gates[value_token][is_beta] = is_beta ? gate : decay;
            if (blockIdx.x == 0 && !is_beta && is_recorded(value_token)) {
                entry(value_token)[l.entry_decays + head] = decay;
            }
        }
        __syncthreads();
        fetch(start + RECUR_TOKENS);

        const auto advance = [&](int t) {
            const float decay = gates[t][0];

            float4 k[quads];
#pragma unroll
            for (int i = 0; i < quads; ++i) {
                k[i] = keys[t][i*RECUR_LANES + lane];
            }

            float delta[cols] = {};
            for_state([&](float4 & x, int c, int i) { delta[c] = add_dot(delta[c], x, k[i]); });
#pragma unroll
            for (int c = 0; c < cols; ++c) {
                delta[c] = __fmul_rn(__fmaf_rn(-decay, warp_reduce_sum<RECUR_LANES>(delta[c]), values[t][own + c]), gates[t][1]);
            }

            float out[cols] = {};
            for_state([&](float4 & x, int c, int i) {
                x      = updated(x, decay, delta[c], k[i]);
                out[c] = add_dot(out[c], x, queries[t][i*RECUR_LANES + lane]);
            });

            outputs[t][threadIdx.x] = keep_one(out[0], out[1], RECUR_LANES/2);
            deltas [t][threadIdx.x] = lane < RECUR_LANES/2 ? delta[0] : delta[1];
        };

        const bool settles_first = start == 0 && l.n_settled == 1;
        if (settles_first) {
            advance(0);
            store();
        }
#pragma unroll 2
        for (int t = settles_first; t < min(RECUR_TOKENS, l.n_tokens - start); ++t) {
            advance(t);
        }
        __syncthreads();

        if (start + value_token < l.n_tokens) {
            const auto output = [&](int c) {
                const float4 parts = ((const float4 *) outputs[value_token])[value + c];
                return ((parts.x + parts.y) + (parts.z + parts.w))*rsqrtf(GDN_SIZE);
            };
            *(float2 *) (a.dst + (first_col + start + value_token)*l.v_heads*GDN_SIZE + first + value) = make_float2(output(0), output(1));
            if (is_recorded(value_token)) {
                *(float2 *) (entry(value_token) + l.entry_deltas + first + value) =
                    make_float2(deltas[value_token][4*value], deltas[value_token][4*value + 4]);
            }
        }
    }
    if (l.n_settled != 1) {
        store();
    }
}

// [alpha, beta][column][value head], as GGML_OP_GATED_DELTA_NET takes them
static __global__ void gdn_gates(const gdn_args a, float * gates, const int64_t n) {
    const int64_t i       = ((int64_t) blockIdx.x*blockDim.x + threadIdx.x)/RECUR_LANES;
    const int     head    = i%a.l.v_heads;
    const bool    is_beta = blockIdx.y;

    gdn_gate_parts parts = {};
    if (i < n) {
        parts.load(a, is_beta, i/a.l.v_heads, head);
    }
    const float gate = parts.finish(is_beta, a.bias[head], a.rate[head]);
    if (i < n && threadIdx.x%RECUR_LANES == 0) {
        gates[is_beta*n + i] = gate;
    }
}

static void prepare(const gdn_args & a, cudaStream_t stream) {
    constexpr int block_rows = PREPARE_WARPS*PRODUCT_ROWS;

    const int  n_product_blocks = a.products.input ? (2*a.l.v_heads + block_rows - 1)/block_rows*a.n_parts : 0;
    const dim3 grid(n_product_blocks + a.l.channels/GDN_SIZE, std::max(1, (a.l.n_tokens + PREPARE_TOKENS - 1)/PREPARE_TOKENS), a.l.n_seqs);

    const auto kernel = a.products.type == GGML_TYPE_BF16 ? gdn_prepare<nv_bfloat16> :
                        a.products.type == GGML_TYPE_F16  ? gdn_prepare<half>        : gdn_prepare<float>;
    ggml_cuda_kernel_launch(kernel, { grid, dim3(WARP_SIZE, PREPARE_WARPS), 0, stream }, a, n_product_blocks);
}

static void recur(const gdn_args & a, cudaStream_t stream) {
    const dim3 grid(GDN_SIZE*RECUR_LANES/(RECUR_COLS*RECUR_THREADS), a.l.v_heads, a.l.n_seqs);
    ggml_cuda_kernel_launch(gdn_recur, { grid, dim3(RECUR_THREADS), 0, stream }, a);
}

// the second launch on tensor cores, where those serve this card and batch
static bool recur_in_chunks(ggml_backend_cuda_context & ctx, const gdn_args & a) {
    const ggml_delta_layout & l = a.l;

    ggml_cuda_gdn_mma_args m = {};
    m.q          = a.mixed;
    m.k          = m.q + l.k_heads*GDN_SIZE;
    m.v          = m.k + l.k_heads*GDN_SIZE;
    m.state      = a.state;
    m.state_out  = a.state;
    m.state_rows = a.plan;
    m.dst        = a.dst;
    m.H          = l.v_heads;
    m.H_k        = l.k_heads;
    m.n_tokens   = l.n_tokens;
    m.n_seqs     = l.n_seqs;
    m.rq3        = 1;
    m.sq1        = m.sv1 = GDN_SIZE;
    m.sq2        = m.sv2 = l.channels;
    m.sq3        = m.sv3 = (int64_t) l.channels*l.n_tokens;
    m.sb1        = 1;
    m.sb2        = l.v_heads;
    m.sb3        = (int64_t) l.v_heads*l.n_tokens;
    m.scale      = 1.0f/sqrtf(GDN_SIZE);
    m.eligible   = l.n_settled == l.n_tokens;
    if (!ggml_cuda_gdn_mma_serves(ctx.device, m)) {
        return false;
    }

    gdn_args settle = a;
    settle.l.n_tokens = settle.l.n_settled = 0;
    recur(settle, ctx.stream());

    const int64_t n = m.sb3*l.n_seqs;
    ggml_cuda_pool_alloc<float> gates(ctx.pool(), 2*n);
    gdn_gates<<<dim3((n*RECUR_LANES + RECUR_THREADS - 1)/RECUR_THREADS, 2), RECUR_THREADS, 0, ctx.stream()>>>(a, gates.get(), n);
    m.g    = gates.get();
    m.beta = gates.get() + n;
    return ggml_cuda_gdn_mma_launch(ctx.device, m, ctx.stream());
}

bool ggml_cuda_delta_step_supported(int device, const ggml_tensor * node) {
    if (!ggml_is_delta_step(node) || ggml_cuda_info().devices[device].warp_size != WARP_SIZE) {
        return false;
    }
    const ggml_tensor * qkv = node->src[GGML_DELTA_SRC_QKV];
    return !qkv || (qkv->nb[1] % 16 == 0 && qkv->view_offs % 16 == 0);
}

bool ggml_cuda_delta_step_multiplies(const ggml_tensor * weights) {
    return (weights->type == GGML_TYPE_F32 || weights->type == GGML_TYPE_F16 || weights->type == GGML_TYPE_BF16) &&
        weights->ne[0] % 4 == 0 && weights->ne[0] <= PRODUCT_PARTS*PRODUCT_SLICE && ggml_cuda_is_aligned(weights, 16);
}

void ggml_cuda_delta_step(ggml_backend_cuda_context & ctx, const ggml_tensor * node, const ggml_cuda_delta_products * products) {
    const auto data   = [&](ggml_delta_src src)          { return node->src[src] ? (float *) node->src[src]->data : nullptr; };
    const auto stride = [&](ggml_delta_src src, int dim) { return node->src[src] ? (int64_t) (node->src[src]->nb[dim]/sizeof(float)) : 0; };

    gdn_args a = {};
    a.l          = ggml_delta_step_layout(node);
    a.conv       = data(GGML_DELTA_SRC_CONV);
    a.state      = data(GGML_DELTA_SRC_STATE);
    a.record     = data(GGML_DELTA_SRC_RECORD);
    a.plan       = (const int2 *) node->src[GGML_DELTA_SRC_PLAN]->data;
    a.qkv        = data(GGML_DELTA_SRC_QKV);
    a.qkv_stride = stride(GGML_DELTA_SRC_QKV, 1);
    a.taps       = data(GGML_DELTA_SRC_TAPS);
    a.bias       = data(GGML_DELTA_SRC_BIAS);
    a.rate       = data(GGML_DELTA_SRC_RATE);
    a.alpha      = { data(GGML_DELTA_SRC_ALPHA), stride(GGML_DELTA_SRC_ALPHA, 1) };
    a.beta       = { data(GGML_DELTA_SRC_BETA),  stride(GGML_DELTA_SRC_BETA,  2) };
    a.n_parts    = 1;
    a.dst        = (float *) node->data;
    a.mixed      = a.dst + a.l.scratch;

    ggml_cuda_pool_alloc<float> parts(ctx.pool());
    if (products) {
        a.products = *products;
        a.n_parts  = (products->n_values + PRODUCT_SLICE - 1)/PRODUCT_SLICE;

        const int64_t n = a.l.v_heads*a.n_parts;
        a.alpha = { parts.alloc(2*n*a.l.n_tokens*a.l.n_seqs), 2*n };
        a.beta  = { a.alpha.parts + n, 2*n };
    }
    ggml_cuda_pool_alloc<float> replayed(ctx.pool());
    if (a.l.capacity > 0) {
        a.replayed = replayed.alloc((size_t) a.l.n_seqs*a.l.capacity*a.replayed_size());
    }

    if (a.l.n_copies > 0) {
        gdn_copy_rows<<<dim3(256, a.l.n_copies), 256, 0, ctx.stream()>>>(a);
    }
    prepare(a, ctx.stream());
    if (!recur_in_chunks(ctx, a)) {
        recur(a, ctx.stream());
    }
    CUDA_CHECK(cudaGetLastError());
}
