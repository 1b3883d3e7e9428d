// Ternary matrix product for prompts. A thread block takes 128 rows and 64 columns; each warp unpacks
// its 32 rows into registers and runs them past activation tiles that all warps share.
//
// The parts of a row, which the mat-vec gives to its warps, are summed one after another, so a column
// has the same bits here as there.

#include "ternary-tile.cuh"

#define MMQ_WARPS     4
#define MMQ_WARP_ROWS 32
#define MMQ_COL_TILES 8

// two stages each of weights and of activations
static constexpr __host__ __device__ int shared_bytes(ggml_type type) {
    return 2*(MMQ_WARPS*MMQ_WARP_ROWS*ternary_stage_stride(type) + MMQ_COL_TILES*ternary_tile_bytes(type));
}

template <ggml_type type, bool whole>
static __global__ void __launch_bounds__(MMQ_WARPS*WARP_SIZE, 2) ternary_mmq(const ternary_product p, const uint3 col_groups, const int n_parts) {
#ifdef TURING_MMA_AVAILABLE
    constexpr int row_tiles  = MMQ_WARP_ROWS/TERNARY_TILE_ROWS;
    constexpr int tile_bytes = ternary_tile_bytes(type);
    constexpr int cols_bytes = MMQ_COL_TILES*tile_bytes;
    using stager_t = ternary_stager<type, MMQ_WARP_ROWS, whole>;

    extern __shared__ __align__(16) char shared[];
    char * weights = shared + 2*cols_bytes + threadIdx.y*2*stager_t::stage_bytes;

    const uint2 position = fast_div_modulo(blockIdx.x, col_groups);
    int unit = position.x;
    const ternary_matrix matrix = ternary_select<MMQ_WARPS*MMQ_WARP_ROWS>(p.matrices, unit);
    const int first_row = (unit*MMQ_WARPS + threadIdx.y)*MMQ_WARP_ROWS;
    const int first_col = position.y*MMQ_COL_TILES*TERNARY_TILE_COLS;
    const stager_t stager(matrix, first_row, p.n_blocks);

    // the threads of a tile are neighbours; tiles past the end repeat the last one
    constexpr int copiers = MMQ_WARPS*WARP_SIZE/MMQ_COL_TILES;
    const int thread = threadIdx.y*WARP_SIZE + threadIdx.x;
    const int tile   = min(position.y*MMQ_COL_TILES + thread/copiers, (p.n_cols - 1)/TERNARY_TILE_COLS);
    const char * cols_src = p.tiles + (int64_t) tile*p.n_blocks*tile_bytes + 16*(thread%copiers);
    char *       cols_dst = shared + thread/copiers*tile_bytes + 16*(thread%copiers);
    const auto fetch_cols = [&](int stage, int block) {
#pragma unroll
        for (int i = 0; i < tile_bytes; i += 16*copiers) {
            if (i + 16*copiers <= tile_bytes || i + 16*(thread%copiers) < tile_bytes) {
                async_copy<16>(cols_dst + stage*cols_bytes + i, cols_src + block*tile_bytes + i);
            }
        }
    };

    stager.copy(weights, 0);
    fetch_cols(0, 0);
    async_commit();

    float sum[MMQ_COL_TILES][row_tiles][4] = {};
    const auto for_sums = [&](auto f) { ternary_for_tiles(sum, matrix, first_row, first_col, p.n_cols, f); };
    if (matrix.residual) {
        for_sums([&](float & value, int64_t at) { value = matrix.residual[at]; });
    }

    const int n_chunks = (p.n_blocks + TERNARY_CHUNK_BLOCKS - 1)/TERNARY_CHUNK_BLOCKS;
    int weights_stage = 0;
    int cols_stage    = 0;
#pragma unroll 1
    for (int part = 0; part < n_parts; ++part) {
#pragma unroll 1
        for (int chunk = part; chunk < n_chunks; chunk += n_parts, weights_stage ^= 1) {
            // after the last chunk of all, any will do
            const int next     = chunk + n_parts < n_chunks ? chunk + n_parts : min(part + 1, n_chunks - 1);
            const int n_blocks = whole ? TERNARY_CHUNK_BLOCKS : min(TERNARY_CHUNK_BLOCKS, p.n_blocks - chunk*TERNARY_CHUNK_BLOCKS);

            __syncwarp();
            stager.copy(weights + (weights_stage ^ 1)*stager_t::stage_bytes, next);
#pragma unroll 1
            for (int b = 0; b < n_blocks; ++b, cols_stage ^= 1) {
                async_wait<0>();
                __syncthreads();
                fetch_cols(cols_stage ^ 1, b + 1 < n_blocks ? chunk*TERNARY_CHUNK_BLOCKS + b + 1 : next*TERNARY_CHUNK_BLOCKS);
                async_commit();

                const char * row = weights + weights_stage*stager_t::stage_bytes + threadIdx.x/4*ternary_stage_stride(type) + b*ternary_block_bytes(type);
                ternary_row<type> rows[2*row_tiles];
#pragma unroll
                for (int r = 0; r < 2*row_tiles; ++r) {
                    rows[r].unpack(row + 8*r*ternary_stage_stride(type), threadIdx.x%4);
                }
#pragma unroll
                for (int c = 0; c < MMQ_COL_TILES; ++c) {
                    ternary_cols<type> cols;
                    cols.template load<true>(shared + cols_stage*cols_bytes + c*tile_bytes, threadIdx.x);
#pragma unroll
                    for (int r = 0; r < row_tiles; ++r) {
                        ternary_accumulate(sum[c][r], rows[2*r], rows[2*r + 1], cols);
                    }
                }
            }
        }

        // The total waits in dst, for lack of registers. No other thread touches these values, and an atomic
        // addition, which rounds like any other, is not waited for.
        if (part == 0) {
            for_sums([&](float value, int64_t at) { matrix.dst[at] = value; });
        } else {
            for_sums([&](float value, int64_t at) { atomicAdd(matrix.dst + at, value); });
        }
#pragma unroll
        for (int i = 0; i < MMQ_COL_TILES*row_tiles*4; ++i) {
            sum[i/4/row_tiles][i/4%row_tiles][i%4] = 0.0f;
        }
    }
    async_wait<0>();
#else
    GGML_UNUSED_VARS(p, col_groups, n_parts);
    NO_DEVICE_CODE;
#endif // TURING_MMA_AVAILABLE
}

template <ggml_type type, bool whole>
static void launch(const ternary_product & p, cudaStream_t stream) {
    constexpr int cols   = MMQ_COL_TILES*TERNARY_TILE_COLS;
    const int col_groups = (p.n_cols + cols - 1)/cols;
    const int blocks     = ternary_count_units(p.matrices, MMQ_WARPS*MMQ_WARP_ROWS)*col_groups;

    CUDA_SET_SHARED_MEMORY_LIMIT((ternary_mmq<type, whole>), shared_bytes(type));
    ternary_mmq<type, whole><<<blocks, dim3(WARP_SIZE, MMQ_WARPS), shared_bytes(type), stream>>>(
        p, init_fastdiv_values(col_groups), ternary_count_parts(p.n_blocks));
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
