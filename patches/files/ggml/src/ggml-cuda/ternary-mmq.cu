// Ternary matrix product for prompts. A thread block takes 128 rows and 64 columns; each warp unpacks
// its 32 rows into registers and runs them past activation tiles that all warps share.

#include "ternary-tile.cuh"

#define MMQ_WARPS     4
#define MMQ_WARP_ROWS 32
#define MMQ_COL_TILES 8

// two stages each of weights and of activations
static constexpr __host__ __device__ int shared_bytes(ggml_type type) {
    return 2*(MMQ_WARPS*MMQ_WARP_ROWS*ternary_stage_stride(type) + MMQ_COL_TILES*ternary_tile_bytes(type));
}

template <ggml_type type, bool whole>
static __global__ void __launch_bounds__(MMQ_WARPS*WARP_SIZE, 2) ternary_mmq(const ternary_product p, const uint3 col_groups) {
#ifdef TURING_MMA_AVAILABLE
    using stager_t = ternary_stager<type, MMQ_WARP_ROWS, whole>;
    constexpr int row_tiles  = MMQ_WARP_ROWS/TERNARY_TILE_ROWS;
    constexpr int cols_bytes = MMQ_COL_TILES*ternary_tile_bytes(type);

    extern __shared__ __align__(16) char shared[];
    char * weights = shared + 2*cols_bytes + threadIdx.y*2*stager_t::stage_bytes;

    const uint2 position = fast_div_modulo(blockIdx.x, col_groups);
    int unit = position.x;
    const ternary_matrix matrix = ternary_select<MMQ_WARPS*MMQ_WARP_ROWS>(p.matrices, unit);
    const int first_row = (unit*MMQ_WARPS + threadIdx.y)*MMQ_WARP_ROWS;
    const stager_t stager(matrix, first_row, p.n_blocks);

    const int first_tile = position.y*MMQ_COL_TILES;
    const auto first_col = [&](int c) { return (first_tile + c)*TERNARY_TILE_COLS; };

    const auto fetch_cols = [&](int block) {
#pragma unroll
        for (int c0 = 0; c0 < MMQ_COL_TILES; c0 += MMQ_WARPS) {
            const int c = c0 + threadIdx.y;
            const char * src = p.tiles + ((int64_t) (first_tile + c)*p.n_blocks + block)*ternary_tile_bytes(type) + 16*threadIdx.x;
            char *       dst = shared + block%2*cols_bytes + c*ternary_tile_bytes(type) + 16*threadIdx.x;
#pragma unroll
            for (int i = 0; i < ternary_tile_bytes(type); i += 16*WARP_SIZE) {
                if (first_col(c) < p.n_cols && i + 16*threadIdx.x < ternary_tile_bytes(type)) {
                    async_copy<16>(dst + i, src + i);
                }
            }
        }
    };

    stager.copy(weights, 0);
    fetch_cols(0);
    async_commit();

    float sum[MMQ_COL_TILES][row_tiles][4] = {};
    const auto for_sums = [&](auto f) {
#pragma unroll
        for (int c = 0; c < MMQ_COL_TILES; ++c) {
#pragma unroll
            for (int r = 0; r < row_tiles; ++r) {
                ternary_for_sums(matrix, first_row + r*TERNARY_TILE_ROWS, first_col(c), p.n_cols, [&](int i, int64_t at) { f(sum[c][r][i], at); });
            }
        }
    };
    if (matrix.residual) {
        for_sums([&](float & value, int64_t at) { value = matrix.residual[at]; });
    }

    for (int block = 0; block < p.n_blocks; ++block) {
        const int chunk = block/TERNARY_CHUNK_BLOCKS;
        const int b     = block%TERNARY_CHUNK_BLOCKS;

        async_wait<0>();
        __syncthreads();
        if (block + 1 < p.n_blocks) {
            fetch_cols(block + 1);
        }
        if (b == 0 && block + TERNARY_CHUNK_BLOCKS < p.n_blocks) {
            stager.copy(weights + (chunk + 1)%2*stager_t::stage_bytes, chunk + 1);
        }
        async_commit();

        const char * row = weights + chunk%2*stager_t::stage_bytes + threadIdx.x/4*ternary_stage_stride(type) + b*ternary_block_bytes(type);
        ternary_row<type> rows[2*row_tiles];
#pragma unroll
        for (int r = 0; r < 2*row_tiles; ++r) {
            rows[r].unpack(row + 8*r*ternary_stage_stride(type), threadIdx.x%4);
        }
#pragma unroll
        for (int c = 0; c < MMQ_COL_TILES; ++c) {
            ternary_cols<type> cols;
            cols.load(shared + block%2*cols_bytes + c*ternary_tile_bytes(type), threadIdx.x);
#pragma unroll
            for (int r = 0; r < row_tiles; ++r) {
                ternary_accumulate(sum[c][r], rows[2*r], rows[2*r + 1], cols);
            }
        }
    }

    for_sums([&](float value, int64_t at) { matrix.dst[at] = value; });
#else
    GGML_UNUSED_VARS(p, col_groups);
    NO_DEVICE_CODE;
#endif // TURING_MMA_AVAILABLE
}

template <ggml_type type, bool whole>
static void launch(const ternary_product & p, cudaStream_t stream) {
    constexpr int cols   = MMQ_COL_TILES*TERNARY_TILE_COLS;
    const int col_groups = (p.n_cols + cols - 1)/cols;
    const int blocks     = ternary_count_units(p.matrices, MMQ_WARPS*MMQ_WARP_ROWS)*col_groups;

    CUDA_SET_SHARED_MEMORY_LIMIT((ternary_mmq<type, whole>), shared_bytes(type));
    ternary_mmq<type, whole><<<blocks, dim3(WARP_SIZE, MMQ_WARPS), shared_bytes(type), stream>>>(p, init_fastdiv_values(col_groups));
    CUDA_CHECK(cudaGetLastError());
}

template <ggml_type type>
static void launch(const ternary_product & p, cudaStream_t stream) {
    ternary_has_whole_chunks(p) ? launch<type, true>(p, stream) : launch<type, false>(p, stream);
}

void ternary_mmq_cuda(ggml_type type, const ternary_product & product, cudaStream_t stream) {
    switch (type) {
        case GGML_TYPE_PTQ1_0: launch<GGML_TYPE_PTQ1_0>(product, stream); break;
        case GGML_TYPE_PQ2_0:  launch<GGML_TYPE_PQ2_0> (product, stream); break;
        default:               GGML_ABORT("no ternary matrix kernel for this type");
    }
}
