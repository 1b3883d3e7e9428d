// Everything between two ternary products in one launch: norm or gate, signs, Hadamard transform, quantization.

#include "ternary-tile.cuh"
#include "unary.cuh"

#include <numeric>

template <typename F>
static __device__ __forceinline__ float4 combine(float4 a, float4 b, F f) {
    return make_float4(f(a.x, b.x), f(a.y, b.y), f(a.z, b.z), f(a.w, b.w));
}

static __device__ __forceinline__ float4 times(float4 a, float4 b) {
    return combine(a, b, [](float x, float y) { return x*y; });
}

static __device__ __forceinline__ float4 times(float4 a, float b) {
    return times(a, make_float4(b, b, b, b));
}

static __device__ __forceinline__ float squares(float4 v) {
    return v.x*v.x + v.y*v.y + v.z*v.z + v.w*v.w;
}

static __device__ __forceinline__ float4 load(const ternary_operand & operand, int col, int i) {
    return *(const float4 *) (operand.data + col*operand.col_stride + i/operand.run*operand.run_stride + i%operand.run);
}

static __device__ __forceinline__ float4 apply_prologue(const ternary_input & in, int col, int i, float * exchange) {
    const auto silu_gate = [](float x, float g) { return x*ggml_cuda_op_silu_single(g); };

    const float4 a = load(in.a, col, i);
    switch (in.prologue) {
        case TERNARY_PROLOGUE_NORM: {
            // every block sums the whole column, which costs less than waiting for the others
            const float4 weight = *(const float4 *) (in.norm_weight + i);
            const float4 * column = (const float4 *) (in.a.data + col*in.a.col_stride);
            float sum = 0.0f;
#pragma unroll 5
            for (int j = threadIdx.y*WARP_SIZE + threadIdx.x; j < in.n_values/4; j += blockDim.y*WARP_SIZE) {
                sum += squares(column[j]);
            }
            sum = warp_reduce_sum(sum);
            if (threadIdx.x == 0) {
                exchange[threadIdx.y] = sum;
            }
            __syncthreads();
            sum = warp_reduce_sum(threadIdx.x < blockDim.y ? exchange[threadIdx.x] : 0.0f);
            return times(times(a, rsqrtf(sum/in.n_values + in.eps)), weight);
        }
        case TERNARY_PROLOGUE_SWIGLU:
            return combine(a, load(in.b, col, i), silu_gate);
        case TERNARY_PROLOGUE_SIGMOID:
            return combine(a, load(in.b, col, i), [](float x, float g) { return x/(1.0f + expf(-g)); });
        case TERNARY_PROLOGUE_GATED_NORM: {
            const float4 gate   = load(in.b, col, i);
            const float4 weight = ((const float4 *) in.norm_weight)[threadIdx.x];
            const float  factor = rsqrtf(warp_reduce_sum(squares(a))/QK_TERNARY + in.eps);
            return combine(times(times(a, factor), weight), gate, silu_gate);
        }
        default:
            return a;
    }
}

// over the thread block's values, 4 consecutive ones per thread
static __device__ __forceinline__ float4 hadamard(float4 v, float4 * exchange) {
    v = times(v, rsqrtf(blockDim.y*QK_TERNARY));
    v = make_float4(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
    v = make_float4(v.x + v.z, v.y + v.w, v.x - v.z, v.y - v.w);
#pragma unroll
    for (int bit = 1; bit < WARP_SIZE; bit *= 2) {
        const float sign = threadIdx.x & bit ? -1.0f : 1.0f;
        v = combine(v, v, [=](float x, float) { return sign*x + ggml_cuda_shfl_xor(x, bit, WARP_SIZE); });
    }

    exchange[threadIdx.y*WARP_SIZE + threadIdx.x] = v;
    __syncthreads();
    v = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
#pragma unroll 8
    for (int warp = 0; warp < blockDim.y; ++warp) {
        const float sign = __popc(warp & threadIdx.y) & 1 ? -1.0f : 1.0f;
        v = combine(v, exchange[warp*WARP_SIZE + threadIdx.x], [=](float sum, float x) { return sum + sign*x; });
    }
    return v;
}

// A warp makes one block of one column, and a thread block spans one Hadamard block.
template <ggml_type type>
static __global__ void __launch_bounds__(1024) ternary_quantize(const ternary_input in, char * tiles) {
#ifdef TURING_MMA_AVAILABLE
    extern __shared__ float4 exchange[];
    __shared__ float warp_sums[WARP_SIZE];
    __shared__ char4 bytes[WARP_SIZE][WARP_SIZE];

    const int col   = blockIdx.x;
    const int block = blockIdx.y*blockDim.y + threadIdx.y;
    const int i     = block*QK_TERNARY + 4*threadIdx.x;

    int source = i;
    if (in.head_groups) {
        const int repeats = in.n_values/QK_TERNARY/in.head_groups;
        source = (block/repeats + block%repeats*in.head_groups)*QK_TERNARY + 4*threadIdx.x;
    }

    if (in.signs) {
        ggml_cuda_prefetch_l2(in.signs + i);
    }
    if (in.norm_weight) {
        ggml_cuda_prefetch_l2(in.norm_weight + (in.prologue == TERNARY_PROLOGUE_NORM ? source : 4*threadIdx.x));
    }
    ggml_cuda_pdl_sync();
    // The product fetches weights as soon as it is let in. Any sooner, they may be unwritten, and it crowds the last one.
    ggml_cuda_pdl_lc();

    const float4 signs = in.signs ? *(const float4 *) (in.signs + i) : make_float4(1.0f, 1.0f, 1.0f, 1.0f);
    float4 v = apply_prologue(in, col, source, warp_sums);
    if (in.copy) {
        *(float4 *) (in.copy + (int64_t) col*in.n_values + source) = v;
    }
    v = times(v, signs);
    if (in.hadamard) {
        v = hadamard(v, exchange);
    }

    constexpr int lanes = WARP_SIZE/ternary_scales(type);
    const float largest = warp_reduce_max<lanes>(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
    v = times(v, largest > 1e-30f ? 127.0f/largest : 0.0f);
    const char4 q = make_char4(__float2int_rn(v.x), __float2int_rn(v.y), __float2int_rn(v.z), __float2int_rn(v.w));
    const int sum = warp_reduce_sum<lanes>((float) (q.x + q.y + q.z + q.w)); // the int overload always sums a whole warp

    bytes[threadIdx.y][threadIdx.x] = q;
    __syncwarp();

    const int c = col%TERNARY_TILE_COLS;
    char * tile = tiles + ((int64_t) (col/TERNARY_TILE_COLS)*(in.n_values/QK_TERNARY) + block)*ternary_tile_bytes(type);

    const int lane = threadIdx.x/8;
    const int reg  = threadIdx.x%8;
    const auto at = [&](int byte) { return ((const signed char *) bytes[threadIdx.y])[ternary_weight_index<type>(lane, reg, byte)]; };
    ((char4 *) tile)[((reg/4*TERNARY_TILE_COLS + c)*4 + lane)*4 + reg%4] = make_char4(at(0), at(1), at(2), at(3));

    if (threadIdx.x%lanes == 0) {
        ternary_tile_scales & to = ((ternary_tile_scales *) (tile + TERNARY_TILE_COLS*QK_TERNARY))[threadIdx.x/lanes];
        int * offsets = (int *) &to.offsets[c/2];
        to.pairs[c/2].offset[c%2] = offsets[c%2] = offsets[2 + c%2] = TERNARY_BIAS_BITS - sum;
        to.pairs[c/2].scale[c%2]  = __int_as_float(__float_as_int(largest/127.0f) & ~3);
    }
#else
    GGML_UNUSED_VARS(in, tiles);
    NO_DEVICE_CODE;
#endif // TURING_MMA_AVAILABLE
}

void ternary_quantize_cuda(ggml_type type, const ternary_input & input, char * tiles, cudaStream_t stream) {
    const int n_blocks = input.n_values/QK_TERNARY;
    const int n_warps  = input.hadamard ? input.hadamard/QK_TERNARY : std::gcd(n_blocks, 8);

    const auto kernel = type == GGML_TYPE_PTQ1_0 ? ternary_quantize<GGML_TYPE_PTQ1_0> :
                        type == GGML_TYPE_PQ2_0  ? ternary_quantize<GGML_TYPE_PQ2_0>  : ternary_quantize<GGML_TYPE_Q2_0>;
    const dim3 grid(input.n_cols, n_blocks/n_warps);
    ggml_cuda_kernel_launch(kernel, { grid, dim3(WARP_SIZE, n_warps), input.hadamard*sizeof(float), stream }, input, tiles);
}
