#include "fill.cuh"
#include "gated_delta_net.cuh"
#include "gdn-step.cuh"
#include "node-run.cuh"
#include "unary.cuh"

#define GDN_SIZE       128 // of a head
#define GDN_TAPS       4   // of the convolution
#define GDN_MAX_TOKENS 8
#define GDN_MAX_NODES  24
#define GDN_COL_LANES  8   // threads that share a column of the state
#define GDN_BLOCK_COLS 16

// a cache of states: which row to read, and where snapshot i goes, the state i tokens before the last
struct gdn_cache {
    const float *   rows;
    const int32_t * row_index;
    int64_t         row_stride;
    float *         snapshots;
    int64_t         snapshot_stride;
};

// strides are in floats
struct gdn_args {
    gdn_cache conv, state;

    const float * qkv;
    const float * alpha;
    const float * beta;
    int64_t       qkv_stride, alpha_stride, beta_stride;

    const float * taps;
    const float * alpha_bias;
    const float * decay_rate;
    float         norm_eps, norm_scale;

    int k_heads, v_heads, n_tokens, n_snapshots;

    // from the first launch to the second, whose result may overwrite the inputs
    float4 *  mixed; // [token][q, k and v heads][GDN_SIZE / 4]
    float2 *  gates; // [token][v head]: decay, beta
    int32_t * state_row;

    float * dst;
};

// a thread block takes a head, a warp one token of it, a thread 4 channels
static __global__ void __launch_bounds__(GDN_MAX_TOKENS*WARP_SIZE) gdn_convolve(const gdn_args a) {
    const int head    = blockIdx.x;
    const int token   = threadIdx.y;
    const int channel = head*GDN_SIZE + 4*threadIdx.x;
    const int v_head  = head - 2*a.k_heads;

    if (v_head >= 0 && threadIdx.x == 0) {
        const float alpha    = a.alpha[token*a.alpha_stride + v_head] + a.alpha_bias[v_head];
        const float softplus = alpha > 20.0f ? alpha : log1pf(expf(alpha));
        a.gates[token*a.v_heads + v_head] =
            make_float2(expf(softplus*a.decay_rate[v_head]), 1.0f/(1.0f + expf(-a.beta[token*a.beta_stride + v_head])));
    }
    if (head == 0 && token == 0 && threadIdx.x == 0) {
        *a.state_row = *a.state.row_index;
    }

    const float * past = a.conv.rows + *a.conv.row_index*a.conv.row_stride;

    float window[4][GDN_TAPS];
    float mixed[4];
    float squares = 0.0f;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
        float sum = 0.0f;
#pragma unroll
        for (int j = 0; j < GDN_TAPS; ++j) {
            const int time = token + j - (GDN_TAPS - 1);
            window[c][j] = *(time < 0 ? past + (channel + c)*(GDN_TAPS - 1) + token + j : a.qkv + time*a.qkv_stride + channel + c);
            sum += window[c][j]*a.taps[(channel + c)*GDN_TAPS + j];
        }
        mixed[c] = ggml_cuda_op_silu_single(sum);
        squares += mixed[c]*mixed[c];
    }
    const float by = v_head >= 0 ? 1.0f : rsqrtf(warp_reduce_sum(squares)/GDN_SIZE + a.norm_eps)*a.norm_scale;
    a.mixed[(token*gridDim.x + head)*WARP_SIZE + threadIdx.x] = make_float4(mixed[0]*by, mixed[1]*by, mixed[2]*by, mixed[3]*by);

    __syncthreads(); // a snapshot can overwrite the past

    const int snapshot = a.n_tokens - 1 - token;
    if (snapshot < a.n_snapshots) {
        float * dst = a.conv.snapshots + snapshot*a.conv.snapshot_stride + channel*(GDN_TAPS - 1);
#pragma unroll
        for (int i = 0; i < 4*(GDN_TAPS - 1); ++i) {
            dst[i] = window[i/(GDN_TAPS - 1)][1 + i%(GDN_TAPS - 1)];
        }
    }
}

static __device__ __forceinline__ float dot(float4 x, float4 y) {
    return x.x*y.x + x.y*y.y + x.z*y.z + x.w*y.w;
}

// a thread keeps its part of a column in registers, and alone reads and writes it in the cache
static __global__ void __launch_bounds__(GDN_BLOCK_COLS*GDN_COL_LANES) gdn_recur(const gdn_args a) {
    constexpr int quads = GDN_SIZE/4/GDN_COL_LANES;

    __shared__ float4 qk[GDN_MAX_TOKENS][2][GDN_SIZE/4];
    __shared__ float  values[GDN_MAX_TOKENS][GDN_BLOCK_COLS];
    __shared__ float2 gates[GDN_MAX_TOKENS];

    const int head   = blockIdx.y;
    const int lane   = threadIdx.x%GDN_COL_LANES;
    const int col    = blockIdx.x*GDN_BLOCK_COLS + threadIdx.x/GDN_COL_LANES;
    const int offset = (head*GDN_SIZE + col)*GDN_SIZE + 4*lane;
    const int heads  = 2*a.k_heads + a.v_heads;

    float4 s[quads];
#pragma unroll
    for (int i = 0; i < quads; ++i) {
        s[i] = ((const float4 *) (a.state.rows + *a.state_row*a.state.row_stride + offset))[i*GDN_COL_LANES];
    }

#pragma unroll
    for (int i0 = 0; i0 < GDN_MAX_TOKENS*2*WARP_SIZE; i0 += GDN_BLOCK_COLS*GDN_COL_LANES) {
        const int token = (i0 + threadIdx.x)/(2*WARP_SIZE);
        const int is_k  = threadIdx.x/WARP_SIZE%2;
        if (token < a.n_tokens) {
            qk[token][is_k][threadIdx.x%WARP_SIZE] = a.mixed[(token*heads + is_k*a.k_heads + head%a.k_heads)*WARP_SIZE + threadIdx.x%WARP_SIZE];
        }
    }
    static_assert(GDN_COL_LANES >= GDN_MAX_TOKENS, "a column's threads fetch one token each");
    if (lane < a.n_tokens) {
        values[lane][threadIdx.x/GDN_COL_LANES] = ((const float *) a.mixed)[(lane*heads + 2*a.k_heads + head)*GDN_SIZE + col];
    }
    if (threadIdx.x < a.n_tokens) {
        gates[threadIdx.x] = a.gates[threadIdx.x*a.v_heads + head];
    }
    __syncthreads();

#pragma unroll 1
    for (int token = 0; token < a.n_tokens; ++token) {
        const float decay = gates[token].x;

        float4 k[quads];
        float  recalled = 0.0f;
#pragma unroll
        for (int i = 0; i < quads; ++i) {
            k[i]      = qk[token][1][i*GDN_COL_LANES + lane];
            recalled += dot(s[i], k[i]);
        }
        const float delta = (values[token][threadIdx.x/GDN_COL_LANES] - decay*warp_reduce_sum<GDN_COL_LANES>(recalled))*gates[token].y;

        const int snapshot = a.n_tokens - 1 - token;
        float out = 0.0f;
#pragma unroll
        for (int i = 0; i < quads; ++i) {
            s[i] = make_float4(decay*s[i].x + delta*k[i].x, decay*s[i].y + delta*k[i].y, decay*s[i].z + delta*k[i].z, decay*s[i].w + delta*k[i].w);
            out += dot(s[i], qk[token][0][i*GDN_COL_LANES + lane]);
            if (snapshot < a.n_snapshots) {
                ((float4 *) (a.state.snapshots + snapshot*a.state.snapshot_stride + offset))[i*GDN_COL_LANES] = s[i];
            }
        }
        out = warp_reduce_sum<GDN_COL_LANES>(out);
        if (lane == 0) {
            a.dst[(token*a.v_heads + head)*GDN_SIZE + col] = out*rsqrtf(GDN_SIZE);
        }
    }
}

namespace {

// Walks back from the GATED_DELTA_NET node. After the first mismatch `ok` stays false and the rest means nothing.
struct matcher {
    ggml_cuda_node_run run;
    gdn_args           args = {};
    bool               ok   = true;

    std::vector<const ggml_tensor *> matched;

    matcher(const ggml_cgraph * graph, int first) : run(graph, first) {}

    void require(bool condition) {
        ok = ok && condition;
    }

    // t, which must be a node of the run with this op; returns its source
    const ggml_tensor * through(const ggml_tensor * t, ggml_op op, int source = 0) {
        require(t->op == op && (!run.computes(t) || run.makes(t)));
        matched.push_back(t);
        return ok ? t->src[source] : t;
    }

    const ggml_tensor * through(const ggml_tensor * t, ggml_unary_op op) {
        require(t->op == GGML_OP_UNARY && ggml_get_unary_op(t) == op);
        return through(t, GGML_OP_UNARY);
    }

    const float * input(const ggml_tensor * t) {
        require(t->type == GGML_TYPE_F32 && !run.makes(t));
        return (const float *) t->data;
    }

    const float * parameter(const ggml_tensor * t, int64_t ne0, int64_t ne1 = 1) {
        require(ggml_is_contiguous(t) && ggml_is_matrix(t) && t->ne[0] == ne0 && t->ne[1] == ne1);
        return input(t);
    }

    // t has `heads` heads of the convolution's result from `first_head` on; returns that result
    const ggml_tensor * heads_of(const ggml_tensor * t, int first_head) {
        const ggml_tensor * all = through(t, GGML_OP_VIEW);
        require(t->view_offs == first_head*GDN_SIZE*sizeof(float) && t->nb[1] == GDN_SIZE*sizeof(float) && t->nb[2] == all->nb[1]);
        return all;
    }

    const ggml_tensor * normed(const ggml_tensor * t) {
        const ggml_tensor * norm = through(t, GGML_OP_SCALE);
        require(ggml_get_op_params_f32(t, 1) == 0.0f);
        args.norm_scale = ggml_get_op_params_f32(t, 0);
        args.norm_eps   = ggml_get_op_params_f32(norm, 0);
        return through(norm, GGML_OP_RMS_NORM);
    }

    // t is one whole row, gathered from a cache
    void gathered(const ggml_tensor * t, gdn_cache & cache) {
        const ggml_tensor * gather = run.storage(t);
        const ggml_tensor * rows   = through(gather, GGML_OP_GET_ROWS);
        require(ggml_is_contiguous(t) && ggml_nelements(t) == gather->ne[0] && ggml_is_vector(gather));
        if (ok) {
            require(ggml_cuda_is_aligned(rows, 16) && !run.makes(gather->src[1]));
            cache.rows       = input(rows);
            cache.row_index  = (const int32_t *) gather->src[1]->data;
            cache.row_stride = rows->nb[1]/sizeof(float);
        }
    }

    // the node that stores the last windows of the convolution's input, see llm_graph_context::build_conv_state_store
    void conv_store(const ggml_tensor * store, const ggml_tensor * concat) {
        const ggml_tensor * windows = store->src[0];
        const int           count   = std::min(args.n_tokens, args.n_snapshots);

        matched.push_back(store);
        args.conv.snapshots = (float *) store->data;
        require(store->type == GGML_TYPE_F32 && windows->ne[0] == GDN_TAPS - 1 && windows->view_offs == (args.n_tokens - (count - 1))*sizeof(float) &&
                ggml_nelements(windows) == (GDN_TAPS - 1)*concat->ne[1]*count);
        if (store->op == GGML_OP_CPY) {
            require(args.n_snapshots == 1 && ggml_is_contiguous(store) && windows->nb[1] == concat->nb[1]);
            return;
        }
        require(store->op == GGML_OP_SET_ROWS && windows->ne[1] == count && windows->nb[1] == sizeof(float) &&
                windows->nb[2] == concat->nb[1] && store->nb[2] == (GDN_TAPS - 1)*sizeof(float));
        if (ok) {
            // the slots count down to 0
            const ggml_tensor * slots  = store->src[1];
            const ggml_tensor * scale  = through(through(slots, GGML_OP_VIEW), GGML_OP_CPY);
            const ggml_tensor * arange = through(scale, GGML_OP_SCALE);
            through(arange, GGML_OP_ARANGE);
            require(slots->view_offs == (args.n_snapshots - count)*sizeof(int32_t) &&
                    ggml_get_op_params_f32(scale,  0) == -1.0f && ggml_get_op_params_f32(scale,  1) == args.n_snapshots - 1 &&
                    ggml_get_op_params_f32(arange, 0) ==  0.0f && ggml_get_op_params_f32(arange, 2) == 1.0f);
            args.conv.snapshot_stride = store->nb[1]/sizeof(float);
        }
    }

    bool match(const ggml_tensor * gdn) {
        const ggml_tensor * q = gdn->src[0];
        const ggml_tensor * v = gdn->src[2];

        args.k_heads     = q->ne[1];
        args.v_heads     = v->ne[1];
        args.n_tokens    = v->ne[2];
        args.n_snapshots = ggml_get_op_params_i32(gdn, 0);
        args.dst         = (float *) gdn->data;
        const int channels = (2*args.k_heads + args.v_heads)*GDN_SIZE;

        const ggml_tensor * silu = heads_of(v, 2*args.k_heads);
        require(heads_of(normed(q), 0) == silu);
        const float q_scale = args.norm_scale;
        const float q_eps   = args.norm_eps;
        require(heads_of(normed(gdn->src[1]), args.k_heads) == silu && args.norm_scale == q_scale && args.norm_eps == q_eps);

        const ggml_tensor * conv   = through(silu, GGML_UNARY_OP_SILU);
        const ggml_tensor * concat = through(conv, GGML_OP_SSM_CONV);
        const ggml_tensor * qkv    = through(concat, GGML_OP_CONCAT, 1);

        const ggml_tensor * gate  = run.without_reshapes(gdn->src[3]);
        const ggml_tensor * add   = through(through(gate, GGML_OP_MUL), GGML_UNARY_OP_SOFTPLUS);
        const ggml_tensor * alpha = through(add, GGML_OP_ADD);
        const ggml_tensor * beta  = through(gdn->src[4], GGML_UNARY_OP_SIGMOID);
        if (!ok) {
            return false;
        }

        require(ggml_get_op_params_i32(concat, 0) == 0 && qkv->ne[0] == args.n_tokens && qkv->nb[1] == sizeof(float) &&
                alpha->ne[1] == args.n_tokens && alpha->nb[0] == sizeof(float) && beta->nb[1] == sizeof(float));
        args.qkv          = input(qkv);
        args.qkv_stride   = qkv->nb[0]/sizeof(float);
        args.alpha        = input(alpha);
        args.alpha_stride = alpha->nb[1]/sizeof(float);
        args.beta         = input(beta);
        args.beta_stride  = beta->nb[2]/sizeof(float);
        args.taps         = parameter(conv->src[1], GDN_TAPS, channels);
        args.alpha_bias   = parameter(add->src[1],  args.v_heads);
        args.decay_rate   = parameter(gate->src[1], args.v_heads);
        gathered(concat->src[0], args.conv);
        gathered(gdn->src[5],    args.state);

        for (int i = run.first; i < run.end; ++i) {
            const ggml_tensor * node = run.graph->nodes[i];
            if (run.computes(node) && node->src[0] && node->src[0]->view_src == concat) {
                require(!args.conv.snapshots);
                conv_store(node, concat);
            }
        }

        // clearing a new sequence's state is the only other work allowed in between, and only before that state is read
        matched.push_back(gdn);
        bool state_read = false;
        for (int i = run.first; i < run.end; ++i) {
            const ggml_tensor * node = run.graph->nodes[i];
            state_read |= node == run.storage(gdn->src[5]);
            require(!run.computes(node) || std::find(matched.begin(), matched.end(), node) != matched.end() ||
                    (node->op == GGML_OP_FILL && !state_read && run.storage(node)->data == args.state.rows));
        }
        return ok && args.conv.snapshots && run.needs_only({ gdn });
    }
};

} // namespace

int ggml_cuda_find_gdn_step(const ggml_cgraph * cgraph, int node_idx) {
    ggml_cuda_node_run run(cgraph, node_idx);
    if (!run.take(GGML_OP_GET_ROWS) || !run.take(GGML_OP_CONCAT)) {
        return -1;
    }
    for (int i = 0; i < GDN_MAX_NODES; ++i) {
        if (const ggml_tensor * gdn = run.take(GGML_OP_GATED_DELTA_NET)) {
            const ggml_tensor * v = gdn->src[2];
            return v->ne[0] == GDN_SIZE && v->ne[2] <= GDN_MAX_TOKENS && v->ne[3] == 1 && gdn->src[3]->ne[0] == 1 ? run.end - 1 : -1;
        }
        run.take_if([](const ggml_tensor *) { return true; });
    }
    return -1;
}

bool ggml_cuda_try_gdn_step(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int node_idx, int gdn_idx,
                            const ggml_cuda_gated_delta_net_fused_cache & cache) {
    matcher m(cgraph, node_idx);
    m.run.end = gdn_idx + 1;
    if (ggml_cuda_info().devices[ctx.device].warp_size != WARP_SIZE || (uintptr_t) cache.data % 16 != 0 || cache.slot_stride % 4 != 0 ||
            !m.match(cgraph->nodes[gdn_idx])) {
        return false;
    }

    for (int i = node_idx; i < gdn_idx; ++i) {
        if (cgraph->nodes[i]->op == GGML_OP_FILL && m.run.computes(cgraph->nodes[i])) {
            ggml_cuda_op_fill(ctx, cgraph->nodes[i]);
        }
    }

    gdn_args & a = m.args;
    const int heads = 2*a.k_heads + a.v_heads;

    ggml_cuda_pool_alloc<float4>  mixed(ctx.pool(), a.n_tokens*heads*GDN_SIZE/4);
    ggml_cuda_pool_alloc<float2>  gates(ctx.pool(), a.n_tokens*a.v_heads);
    ggml_cuda_pool_alloc<int32_t> state_row(ctx.pool(), 1);
    a.mixed                 = mixed.get();
    a.gates                 = gates.get();
    a.state_row             = state_row.get();
    a.state.snapshots       = cache.data;
    a.state.snapshot_stride = cache.slot_stride;

    gdn_convolve<<<heads, dim3(WARP_SIZE, a.n_tokens), 0, ctx.stream()>>>(a);
    gdn_recur<<<dim3(GDN_SIZE/GDN_BLOCK_COLS, a.v_heads), GDN_BLOCK_COLS*GDN_COL_LANES, 0, ctx.stream()>>>(a);
    CUDA_CHECK(cudaGetLastError());
    return true;
}
