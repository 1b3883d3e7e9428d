// A thread block takes 16 rows and 8 or 32 columns. It copies the rows to shared memory a stage at a time, and
// each warp multiplies one unit of every stage.
//
// All float arithmetic rounds explicitly. So the input has the same bits whichever kernel quantizes it, and
// that choice, like the number of columns, may depend on the width and on addresses.

#include "mmv-mma.cuh"

#include "ggml-invariant.h"

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#include "async-copy.cuh"
#include "mmv-mma-formats.cuh"
#include "unary.cuh"

namespace mmv_mma {

constexpr int tile_rows  = 16;
constexpr int tile_cols  = 8;
constexpr int wide_tiles = 4;
constexpr int max_warps  = 8;
constexpr int max_stages = 2;

// 256 activations of 8 columns, in the order in which lanes read them
struct alignas(128) tile {
    uint4  codes[4][tile_cols][4];   // [pair of groups][column][t]
    float4 scales[4][tile_cols/2];   // [pair of groups][pair of columns]
    float4 sums[tile_cols][4];       // of each 16 values as quantized, rounded to TF32
    float  squares[tile_cols];       // summed before the norm's weight is applied
};

// strides are in floats
struct input_args {
    const float * data;
    const float * norm_weight;
    int64_t       stride[3];
    int           ne1, ne2;
    int           n_values;
    int           n_cols;
};

struct matrix_args {
    const char *  weights;
    const char *  gate; // if set, a tile has 8 rows of the weights and the same 8 of this
    const float * residual;
    float *       dst;
    int           n_rows;
    int           first_block;
};

struct product_args {
    input_args   input;
    matrix_args  matrices[MMV_MMA_MAX_MATRICES];
    const tile * tiles;
    float        eps;
    int          row_bytes;
    bool         constant; // no earlier kernel writes the weights
};

static __host__ __device__ int count_units(int n_values) {
    return (n_values + QK_K - 1)/QK_K;
}

static __host__ __device__ int count_tiles(int n_cols) {
    return (n_cols + tile_cols - 1)/tile_cols;
}

#ifdef AMPERE_MMA_AVAILABLE

// Lane 4s + t of a warp holds the values 4t to 4t + 3 of both halves of group s.
struct lane_values {
    float4 half[2];

    __device__ __forceinline__ void load(const float * column, int unit, int lane, int n_values) {
        const int i = unit*QK_K + lane/4*32 + lane%4*4;
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            half[h] = column && i < n_values ? *(const float4 *) (column + i + 16*h) : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
        }
    }

    __device__ __forceinline__ float operator[](int i) const {
        const float4 & v = half[i/4];
        return i%4 == 0 ? v.x : i%4 == 1 ? v.y : i%4 == 2 ? v.z : v.w;
    }
};

// The norm's factor is common to a column, so it is left for the product to apply to its result.
template <bool with_sums>
static __device__ __forceinline__ void quantize(tile & out, int col, int lane, const lane_values & x, bool norm, const lane_values & weight) {
    float v[8];
    float squares = 0.0f;
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        squares = __fmaf_rn(x[i], x[i], squares);
        v[i]    = norm ? __fmul_rn(x[i], weight[i]) : x[i];
        largest = fmaxf(largest, fabsf(v[i]));
    }
    squares = warp_reduce_sum(squares);
    largest = warp_reduce_max<4>(largest);

    const float scale   = __fmul_rn(largest, 1.0f/127);
    const float inverse = largest > 1e-30f ? __fdividef(127.0f, largest) : 0.0f;

    // adding 1.5 * 2^23 leaves the nearest integer in the low byte
    const auto code = [&](int i) { return __float_as_uint(__fmaf_rn(v[i], inverse, 12582912.0f)); };
    const auto four = [&](int i) {
        return __byte_perm(__byte_perm(code(i), code(i + 1), 0x40), __byte_perm(code(i + 2), code(i + 3), 0x40), 0x5410);
    };
    const uint2 codes = make_uint2(four(0), four(4));

    const int s = lane/4;
    const int t = lane%4;
    ((uint2 *) &out.codes[s/2][col][t])[s%2] = codes;
    if (t == 0) {
        ((float *) &out.scales[s/2][col/2])[s%2*2 + col%2] = scale;
    }
    if (lane == 0) {
        out.squares[col] = squares;
    }
    if constexpr (with_sums) {
        // even lanes end with the sum of the first half, and odd ones with that of the second
        const int first  = ggml_cuda_dp4a(codes.x, each_byte, 0);
        const int second = ggml_cuda_dp4a(codes.y, each_byte, 0);
        int sum = (t%2 ? second : first) + __shfl_xor_sync(0xFFFFFFFF, t%2 ? first : second, 1);
        sum += __shfl_xor_sync(0xFFFFFFFF, sum, 2);

        uint32_t rounded;
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__fmul_rn(scale, sum)));
        if (t < 2) {
            ((uint32_t *) out.sums[col])[2*s + t] = rounded;
        }
    }
}

// Behind a branch, the compiler works out the addresses anew for each copy.
static __device__ __forceinline__ void async_copy_if(bool wanted, int shared_address, const char * src) {
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
        :: "r"(shared_address), "l"(src), "r"((int) wanted) : "memory");
}

// In every MMA below, element i of the result is row lane/4 + 8*(i/2) and column 2*(lane%4) + i%2.

static __device__ __forceinline__ void mma_32(int * c, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
        : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1), "r"(0));
}

static __device__ __forceinline__ void mma_16(int * c, uint32_t a0, uint32_t a1, uint32_t b) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
        : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3]) : "r"(a0), "r"(a1), "r"(b), "r"(0));
}

static __device__ __forceinline__ void mma_add_tf32(float * c, float a0, float a1, float a2, float a3, float b0, float b1) {
    const auto bits = [](float x) { return __float_as_uint(x); };
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(bits(a0)), "r"(bits(a1)), "r"(bits(a2)), "r"(bits(a3)), "r"(bits(b0)), "r"(bits(b1)));
}

// a lane's part of a tile
struct operand {
    uint4  codes[4];
    float4 scales[4];
    float4 sums;
    float2 squares;

    template <bool with_sums>
    __device__ __forceinline__ void load(const tile & from, int col, int t) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            codes[j]  = from.codes[j][col][t];
            scales[j] = from.scales[j][t];
        }
        if constexpr (with_sums) {
            sums = from.sums[col][t];
        }
        squares = ((const float2 *) from.squares)[t];
    }
};

// Adds a unit. What lies in shared memory past its first n_groups groups may be anything.
template <typename F>
static __device__ __forceinline__ void accumulate(float * sum, const F * rows, const operand & y, int n_groups) {
    float part[4] = {};
#pragma unroll
    for (int s = 0; s < 8; ++s) {
        const uint4 &  codes    = y.codes[s/2];
        const float4 & scales   = y.scales[s/2];
        const uint32_t b[2]     = { s%2 ? codes.z  : codes.x,  s%2 ? codes.w  : codes.y  };
        const float    scale[2] = { s%2 ? scales.z : scales.x, s%2 ? scales.w : scales.y };

        int dot[2][4];
        if constexpr (F::half_scales) {
            mma_16(dot[0], rows[0].codes(s, 0), rows[1].codes(s, 0), b[0]);
            mma_16(dot[1], rows[0].codes(s, 1), rows[1].codes(s, 1), b[1]);
        } else {
            mma_32(dot[0], rows[0].codes(s, 0), rows[1].codes(s, 0), rows[0].codes(s, 1), rows[1].codes(s, 1), b[0], b[1]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const F & row = rows[i/2];
            float scaled;
            if constexpr (F::ragged) {
                scaled = __fmul_rn(dot[0][i], row.scale(s, 0));
            } else if constexpr (F::half_scales) {
                scaled = dot[0][i]*row.scale(s, 0) + dot[1][i]*row.scale(s, 1);
            } else {
                scaled = dot[0][i]*row.scale(s, 0);
            }
            const float next = __fmaf_rn(scaled, scale[i%2], part[i]);
            part[i] = !F::ragged || s < n_groups ? next : part[i];
        }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        sum[i] = __fmaf_rn(rows[i/2].factor(), part[i], sum[i]);
    }

    if constexpr (F::has_mins) {
        float mins[4] = {};
        mma_add_tf32(mins, rows[0].mins(0), rows[1].mins(0), rows[0].mins(2), rows[1].mins(2), y.sums.x, y.sums.z);
        mma_add_tf32(mins, rows[0].mins(1), rows[1].mins(1), rows[0].mins(3), rows[1].mins(3), y.sums.y, y.sums.w);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            sum[i] = __fmaf_rn(-rows[i/2].min_factor(), mins[i], sum[i]);
        }
    }
}

#endif // AMPERE_MMA_AVAILABLE

constexpr int quantize_warps = 4;

// a warp makes one unit of one column
static __global__ void __launch_bounds__(quantize_warps*WARP_SIZE) quantize_input(const input_args in, tile * tiles) {
#ifdef AMPERE_MMA_AVAILABLE
    ggml_cuda_pdl_lc();

    const int n_units = count_units(in.n_values);
    const int unit    = min(blockIdx.x*quantize_warps + threadIdx.y, n_units - 1);
    const int col     = blockIdx.y;
    const float * column = in.data + col%in.ne1*in.stride[0] + col/in.ne1%in.ne2*in.stride[1] + col/in.ne1/in.ne2*in.stride[2];
    if (in.norm_weight) {
        ggml_cuda_prefetch_l2(in.norm_weight + min(unit*QK_K + 8*threadIdx.x, in.n_values - 1));
    }
    ggml_cuda_pdl_sync();

    if (blockIdx.x*quantize_warps + threadIdx.y < n_units) {
        lane_values x, weight;
        x.load(column, unit, threadIdx.x, in.n_values);
        weight.load(in.norm_weight, unit, threadIdx.x, in.n_values);
        quantize<true>(tiles[col/tile_cols*n_units + unit], col%tile_cols, threadIdx.x, x, in.norm_weight, weight);
    }
#else
    GGML_UNUSED_VARS(in, tiles);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

// bytes from one row of a stage to the next; an odd number of pieces puts 8 rows in different banks
template <ggml_type type>
static constexpr __host__ __device__ int stage_stride(int n_warps) {
    return 16*((n_warps*format<type>::unit_bytes + 16 - format<type>::alignment + 15)/16 | 1);
}

// what a warp has summed for a tile of columns
struct partial {
    float4 sums[WARP_SIZE];
    float2 squares[WARP_SIZE];
};

// `direct` is for rows of a single stage: each warp quantizes its own unit, which saves a launch.
// The weights are unpacked once for up to `col_tiles` tiles of columns, and warp i finishes tile i.
template <ggml_type type, int n_warps, bool direct, int col_tiles>
static __global__ void __launch_bounds__(n_warps*WARP_SIZE, (col_tiles > 1 ? 12 : 16)/n_warps) multiply(const product_args a) {
#ifdef AMPERE_MMA_AVAILABLE
    static_assert(col_tiles <= (direct ? 1 : n_warps), "too many tiles");
    using F = format<type>;
    extern __shared__ __align__(128) char shared[];

    const int warp = __shfl_sync(0xFFFFFFFF, threadIdx.x/WARP_SIZE, 0); // tells the compiler that it is uniform
    const int lane = threadIdx.x%WARP_SIZE;
    const int g    = lane/4;
    const int t    = lane%4;

    int index = 0;
#pragma unroll
    for (int i = 1; i < MMV_MMA_MAX_MATRICES; ++i) {
        index += (int) blockIdx.x >= a.matrices[i].first_block;
    }
    const matrix_args & m = a.matrices[index];

    // rows and columns past the end repeat the last one and are not stored
    const int first_row  = (blockIdx.x - m.first_block)*(m.gate ? tile_rows/2 : tile_rows);
    const int first_tile = blockIdx.y*col_tiles;
    const int n_tiles    = col_tiles > 1 ? min(count_tiles(a.input.n_cols) - first_tile, col_tiles) : 1;
    const int own_tile   = col_tiles > 1 ? min(warp, n_tiles - 1) : 0;
    const int first_col  = (first_tile + own_tile)*tile_cols;
    const int n_cols     = min(a.input.n_cols - first_col, tile_cols);
    const auto row_data = [&](int r) {
        const bool gate = m.gate && r >= tile_rows/2;
        return (gate ? m.gate : m.weights) + (int64_t) min(first_row + r - (gate ? tile_rows/2 : 0), m.n_rows - 1)*a.row_bytes;
    };

    // Copies are of aligned pieces of 16 bytes, so a row of a stage begins up to 14 bytes into its place.
    constexpr int stride      = stage_stride<type>(n_warps);
    constexpr int stage_bytes = tile_rows*stride;
    constexpr int copiers     = n_warps*WARP_SIZE/tile_rows;

    const int    n_units = count_units(a.input.n_values);
    char *       stages  = shared + (direct ? n_warps*sizeof(tile) : 0);
    const char * source  = row_data(threadIdx.x/copiers);
    const auto fetch = [&](int stage, int first_unit) {
        if (first_unit < n_units) {
            // a pair of threads takes a whole sector of 32 bytes
            const char * start = source + first_unit*F::unit_bytes;
            const int    skew  = F::alignment == 16 ? 0 : (uintptr_t) start%16;
            const int    at    = threadIdx.x%copiers*16 - ((uintptr_t) start & 16);
            const int    left  = skew + min(n_warps*F::unit_bytes, a.row_bytes - first_unit*F::unit_bytes) - at;
            const char * from  = start + (at - skew);
            const int    to    = __cvta_generic_to_shared(stages) + stage*stage_bytes + threadIdx.x/copiers*stride + at;
#pragma unroll
            for (int i = 0; i < stride + 16; i += 16*copiers) {
                async_copy_if(i < left && (i > 0 || at >= 0), to + i, from + i);
            }
        }
        async_commit();
    };

    if (!a.constant) {
        ggml_cuda_pdl_sync();
    }
    constexpr int n_stages = direct ? 1 : max_stages;
#pragma unroll 1
    for (int stage = 0; stage < n_stages; ++stage) {
        fetch(stage, stage*n_warps);
    }
    if (direct && a.input.norm_weight) {
        ggml_cuda_prefetch_l2(a.input.norm_weight + min(8*threadIdx.x, a.input.n_values - 1));
    }
    const int skews[2] = { (int) ((uintptr_t) row_data(g)%16), (int) ((uintptr_t) row_data(g + 8)%16) };
    uint32_t place[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        place[i] = (first_col + min(2*t + i%2, n_cols - 1))*m.n_rows + min(first_row + g + i/2*8, m.n_rows - 1);
    }
    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc(); // any sooner, and kernels far ahead crowd the SMs

    float residual[4] = {};
    if (m.residual && warp < n_tiles) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            residual[i] = m.residual[place[i]];
        }
    }

    if (direct && warp < n_units) {
        lane_values weight;
        weight.load(a.input.norm_weight, warp, lane, a.input.n_values);
#pragma unroll 1
        for (int first = 0; first < n_cols; first += 4) {
            lane_values x[4];
#pragma unroll
            for (int c = 0; c < 4; ++c) {
                x[c].load(a.input.data + (first_col + min(first + c, n_cols - 1))*a.input.stride[0], warp, lane, a.input.n_values);
            }
#pragma unroll
            for (int c = 0; c < 4; ++c) {
                quantize<F::has_mins>(((tile *) shared)[warp], first + c, lane, x[c], a.input.norm_weight, weight);
            }
        }
        __syncwarp();
    }

    float  sums[col_tiles][4]      = {};
    float2 tile_squares[col_tiles] = {};
    for (int first_unit = 0, stage = 0; first_unit < n_units; first_unit += n_warps, stage = (stage + 1)%n_stages) {
        const int unit = first_unit + warp;

        // the activations travel while the weights are awaited
        operand y;
        const tile * from = direct ? (const tile *) shared + warp : a.tiles + (first_tile*n_units + min(unit, n_units - 1));
        const auto load = [&](int c) { y.load<F::has_mins>(from[c*n_units], min(g, a.input.n_cols - 1 - (first_tile + c)*tile_cols), t); };
        load(0);
        async_wait<n_stages - 1>();
        __syncthreads();

        if (unit < n_units) {
            F rows[2];
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                const int skew = F::alignment == 16 ? 0 : (skews[r] + first_unit*F::unit_bytes)%16u;
                rows[r].block = (decltype(F::block)) (stages + stage*stage_bytes + (g + 8*r)*stride + skew + warp*F::unit_bytes);
                rows[r].t     = t;
            }
#pragma unroll
            for (int c = 0; c < col_tiles && c < n_tiles; ++c) {
                if (c > 0) {
                    load(c);
                }
                accumulate(sums[c], rows, y, (a.input.n_values - unit*QK_K)/32);
                tile_squares[c] = make_float2(__fadd_rn(tile_squares[c].x, y.squares.x), __fadd_rn(tile_squares[c].y, y.squares.y));
            }
        }
        if constexpr (direct) {
            break;
        }
        __syncthreads();
        fetch(stage, first_unit + n_stages*n_warps);
    }

    // by now no other warp reads the place where a warp leaves its sums
    const auto partials_of = [&](int w) { return (partial *) (shared + w*(direct ? sizeof(tile) : col_tiles*sizeof(partial))); };
#pragma unroll
    for (int c = 0; c < col_tiles; ++c) {
        partials_of(warp)[c].sums[lane]    = make_float4(sums[c][0], sums[c][1], sums[c][2], sums[c][3]);
        partials_of(warp)[c].squares[lane] = tile_squares[c];
    }
    __syncthreads();
    if (warp >= n_tiles) {
        return;
    }

    float  sum[4];
    float2 squares;
#pragma unroll
    for (int w = 0; w < n_warps; ++w) {
        const float4 more         = partials_of(w)[own_tile].sums[lane];
        const float2 more_squares = partials_of(w)[own_tile].squares[lane];
        const auto add = [w](float & total, float x) { total = w > 0 ? __fadd_rn(total, x) : x; };
        add(sum[0], more.x);
        add(sum[1], more.y);
        add(sum[2], more.z);
        add(sum[3], more.w);
        add(squares.x, more_squares.x);
        add(squares.y, more_squares.y);
    }
    if (a.input.norm_weight) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            sum[i] = __fmul_rn(sum[i], rsqrtf(__fmaf_rn(i%2 ? squares.y : squares.x, __fdividef(1.0f, a.input.n_values), a.eps)));
        }
    }
    if (m.gate) {
        sum[0] = __fmul_rn(sum[0], ggml_cuda_op_silu_single(sum[2]));
        sum[1] = __fmul_rn(sum[1], ggml_cuda_op_silu_single(sum[3]));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        if (first_row + g + i/2*8 < m.n_rows && 2*t + i%2 < n_cols && !(m.gate && i >= 2)) {
            m.dst[place[i]] = m.residual ? __fadd_rn(sum[i], residual[i]) : sum[i];
        }
    }
#else
    GGML_UNUSED(a);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

template <ggml_type type, int n_warps>
static void launch(const product_args & a, int n_blocks, cudaStream_t stream) {
    constexpr int stage_bytes  = tile_rows*stage_stride<type>(n_warps);
    constexpr int direct_bytes = stage_bytes + n_warps*sizeof(tile);
    static_assert(direct_bytes <= 99*1024, "must fit the shared memory of sm_86");

    const dim3 grid(n_blocks, count_tiles(a.input.n_cols));
    const dim3 block(n_warps*WARP_SIZE);
    if (!a.tiles) {
        CUDA_SET_SHARED_MEMORY_LIMIT((multiply<type, n_warps, true, 1>), direct_bytes);
        ggml_cuda_kernel_launch(multiply<type, n_warps, true, 1>, { grid, block, direct_bytes, stream }, a);
        return;
    }

    const size_t staged_bytes = (count_units(a.input.n_values) > n_warps ? max_stages : 1)*stage_bytes;
    if constexpr (n_warps == wide_tiles) {
        // a small matrix needs a thread block for each tile to fill the card
        if (grid.y > 1 && n_blocks >= ggml_cuda_info().devices[ggml_cuda_get_device()].nsm) {
            const dim3   wide_grid(n_blocks, (grid.y + wide_tiles - 1)/wide_tiles);
            const size_t wide_bytes = std::max(staged_bytes, n_warps*wide_tiles*sizeof(partial));
            ggml_cuda_kernel_launch(multiply<type, n_warps, false, wide_tiles>, { wide_grid, block, wide_bytes, stream }, a);
            return;
        }
    }
    ggml_cuda_kernel_launch(multiply<type, n_warps, false, 1>, { grid, block, staged_bytes, stream }, a);
}

// The number of warps sets the order of the float sum, so it may depend on the row length alone.
// Four are faster, unless eight make the row a single stage.
template <ggml_type type>
static void launch(const product_args & a, int n_blocks, cudaStream_t stream) {
    const int n_units = count_units(a.input.n_values);
    if (n_units > 4 && n_units <= max_warps) {
        launch<type, max_warps>(a, n_blocks, stream);
    } else {
        launch<type, 4>(a, n_blocks, stream);
    }
}

struct type_entry {
    void (*launch)(const product_args &, int, cudaStream_t);
    int alignment;
};

static type_entry entry_of(ggml_type type) {
#define TYPE_CASE(type) case type: return { launch<type>, format<type>::alignment };
    switch (type) {
        TYPE_CASE(GGML_TYPE_Q4_0)
        TYPE_CASE(GGML_TYPE_Q8_0)
        TYPE_CASE(GGML_TYPE_Q2_K)
        TYPE_CASE(GGML_TYPE_Q3_K)
        TYPE_CASE(GGML_TYPE_Q4_K)
        TYPE_CASE(GGML_TYPE_Q5_K)
        TYPE_CASE(GGML_TYPE_Q6_K)
        TYPE_CASE(GGML_TYPE_IQ4_XS)
        default: return {};
    }
#undef TYPE_CASE
}

static int count_blocks(const mmv_mma_product & p) {
    const int rows = p.gate ? tile_rows/2 : tile_rows;
    return (p.weights->ne[1] + rows - 1)/rows;
}

static bool overlap(const ggml_tensor * a, const ggml_tensor * b) {
    return b && (const char *) a->data < (const char *) b->data + ggml_nbytes(b) && (const char *) b->data < (const char *) a->data + ggml_nbytes(a);
}

static bool is_constant(const ggml_tensor * t) {
    return !t || (t->buffer && ggml_backend_buffer_get_usage(t->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS && !(t->flags & GGML_TENSOR_FLAG_PARAM));
}

// Each thread block then quantizes all of the input, so they must be few, and none may overwrite it.
static bool should_go_direct(const mmv_mma_job & job, int n_sms) {
    int n_blocks = 0;
    for (int i = 0; i < job.n_products; ++i) {
        if (overlap(job.products[i].dst, job.input) || overlap(job.products[i].dst, job.norm_weight)) {
            return false;
        }
        n_blocks += count_blocks(job.products[i]);
    }
    n_blocks *= count_tiles(job.input->ne[1]);
    return count_units(job.input->ne[0]) <= max_warps && ggml_is_matrix(job.input) && n_blocks <= 4*n_sms;
}

} // namespace mmv_mma

bool ggml_cuda_mmv_mma_supports(ggml_type type, int cc) {
    return ggml_batch_invariant() && ampere_mma_available(cc) && mmv_mma::entry_of(type).launch;
}

bool ggml_cuda_should_use_mmv_mma(const ggml_tensor * src0, const ggml_tensor * src1, const ggml_tensor * dst, int cc) {
    // any of src1's dimensions may be the one that counts tokens
    return ggml_cuda_mmv_mma_supports(src0->type, cc) && ggml_invariant_width(std::max({ src1->ne[1], src1->ne[2], src1->ne[3] })) &&
        ggml_is_matrix(src0) && ggml_is_contiguous(src0) && ggml_cuda_is_aligned(src0, mmv_mma::entry_of(src0->type).alignment) &&
        src1->type == GGML_TYPE_F32 && src1->nb[0] == sizeof(float) && ggml_cuda_is_aligned(src1, 16) &&
        dst->type  == GGML_TYPE_F32 && ggml_is_contiguous(dst) && ggml_nelements(dst) <= INT_MAX;
}

void ggml_cuda_mmv_mma(ggml_backend_cuda_context & ctx, const mmv_mma_job & job) {
    using namespace mmv_mma;
    const auto data = [](const ggml_tensor * t) { return t ? t->data : nullptr; };

    product_args a = {};
    a.eps               = job.eps;
    a.input.data        = (const float *) job.input->data;
    a.input.norm_weight = (const float *) data(job.norm_weight);
    a.input.ne1         = job.input->ne[1];
    a.input.ne2         = job.input->ne[2];
    a.input.n_values    = job.input->ne[0];
    a.input.n_cols      = ggml_nrows(job.input);
    for (int i = 0; i < 3; ++i) {
        a.input.stride[i] = job.input->nb[i + 1]/sizeof(float);
    }

    ggml_cuda_pool_alloc<tile> tiles(ctx.pool());
    if (!should_go_direct(job, ggml_cuda_info().devices[ctx.device].nsm)) {
        const int n_units = count_units(a.input.n_values);
        a.tiles = tiles.alloc(n_units*count_tiles(a.input.n_cols));

        const dim3 grid((n_units + quantize_warps - 1)/quantize_warps, a.input.n_cols);
        ggml_cuda_kernel_launch(quantize_input, { grid, dim3(WARP_SIZE, quantize_warps), 0, ctx.stream() }, a.input, tiles.get());
    }

    // one launch for each type
    bool done[MMV_MMA_MAX_MATRICES] = {};
    for (int first = 0; first < job.n_products; ++first) {
        if (done[first]) {
            continue;
        }
        const ggml_type type = job.products[first].weights->type;
        a.row_bytes = ggml_row_size(type, a.input.n_values);
        a.constant  = true;

        int n_matrices = 0;
        int n_blocks   = 0;
        for (int i = first; i < job.n_products; ++i) {
            const mmv_mma_product & p = job.products[i];
            if (p.weights->type == type) {
                a.matrices[n_matrices++] = { (const char *) p.weights->data, (const char *) data(p.gate), (const float *) data(p.residual),
                                             (float *) p.dst->data, (int) p.weights->ne[1], n_blocks };
                a.constant &= is_constant(p.weights) && is_constant(p.gate);
                n_blocks   += count_blocks(p);
                done[i]     = true;
            }
        }
        for (int i = n_matrices; i < MMV_MMA_MAX_MATRICES; ++i) {
            a.matrices[i].first_block = n_blocks;
        }
        entry_of(type).launch(a, n_blocks, ctx.stream());
    }
}

#else

bool ggml_cuda_mmv_mma_supports(ggml_type, int) {
    return false;
}

bool ggml_cuda_should_use_mmv_mma(const ggml_tensor *, const ggml_tensor *, const ggml_tensor *, int) {
    return false;
}

void ggml_cuda_mmv_mma(ggml_backend_cuda_context &, const mmv_mma_job &) {
    GGML_ABORT("no tensor-core mat-vec on HIP or MUSA");
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
