// Ternary mat-vec. A thread block takes 16 rows and 8 columns; its warps take the rows' chunks in turn,
// each through a shared-memory pipeline of its own.

#include "ternary-tile.cuh"

#define MMV_STAGES 2

template <ggml_type type, bool whole>
static __global__ void __launch_bounds__(TERNARY_MAX_PARTS*WARP_SIZE, type == GGML_TYPE_Q2_0 ? 4 : 5)
ternary_mmv(const ternary_product p, const uint3 n_tiles) {
#ifdef TURING_MMA_AVAILABLE
    using stager_t = ternary_stager<type, TERNARY_TILE_ROWS, whole>;
    constexpr int warp_bytes = MMV_STAGES*stager_t::stage_bytes;

    extern __shared__ __align__(16) char shared[];

    const uint2 position = fast_div_modulo(blockIdx.x, n_tiles);
    int unit = position.x;
    const ternary_matrix matrix = ternary_select<TERNARY_TILE_ROWS>(p.matrices, unit);
    const stager_t stager(matrix, unit*TERNARY_TILE_ROWS, p.n_blocks);

    char *    stages   = shared + threadIdx.y*warp_bytes;
    const int n_chunks = (p.n_blocks + TERNARY_CHUNK_BLOCKS - 1)/TERNARY_CHUNK_BLOCKS;
    const auto fetch = [&](int stage, int chunk) {
        if (chunk < n_chunks) {
            stager.copy(stages + stage*stager_t::stage_bytes, chunk);
        }
        async_commit();
    };
#pragma unroll
    for (int stage = 0; stage < MMV_STAGES; ++stage) {
        fetch(stage, threadIdx.y + stage*blockDim.y);
    }

    const int first_row = unit*TERNARY_TILE_ROWS;
    const int first_col = position.y*TERNARY_TILE_COLS;
    const int col_lane  = first_col + threadIdx.x/4 < p.n_cols ? threadIdx.x : threadIdx.x%4;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    float sum[4] = {};
    if (matrix.residual && threadIdx.y == 0) {
        ternary_for_sums(matrix, first_row, first_col, p.n_cols, [&](int i, int64_t at) { sum[i] = matrix.residual[at]; });
    }

    for (int chunk = threadIdx.y, stage = 0; chunk < n_chunks; chunk += blockDim.y, stage = (stage + 1)%MMV_STAGES) {
        const int    first_block = chunk*TERNARY_CHUNK_BLOCKS;
        const char * tiles = p.tiles + (position.y*p.n_blocks + first_block)*ternary_tile_bytes(type);
        const char * row   = stages + stage*stager_t::stage_bytes + threadIdx.x/4*ternary_stage_stride(type);

        // the activations travel while the weights are awaited
        ternary_cols<type> cols[TERNARY_CHUNK_BLOCKS];
#pragma unroll
        for (int b = 0; b < TERNARY_CHUNK_BLOCKS; ++b) {
            if (whole || first_block + b < p.n_blocks) {
                cols[b].load(tiles + b*ternary_tile_bytes(type), col_lane);
            }
        }
        async_wait<MMV_STAGES - 1>();
        __syncwarp();
#pragma unroll
        for (int b = 0; b < TERNARY_CHUNK_BLOCKS; ++b) {
            if (whole || first_block + b < p.n_blocks) {
                ternary_row<type> top, bottom;
                top.unpack(row + b*ternary_block_bytes(type), threadIdx.x%4);
                bottom.unpack(row + b*ternary_block_bytes(type) + 8*ternary_stage_stride(type), threadIdx.x%4);
                ternary_accumulate(sum, top, bottom, cols[b]);
            }
        }
        __syncwarp();
        fetch(stage, chunk + MMV_STAGES*blockDim.y);
    }

    ((float4 *) stages)[threadIdx.x] = make_float4(sum[0], sum[1], sum[2], sum[3]);
    __syncthreads();

    if (threadIdx.y == 0) {
#pragma unroll 1
        for (int warp = 1; warp < blockDim.y; ++warp) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                sum[i] = __fadd_rn(sum[i], ((const float *) (shared + warp*warp_bytes))[4*threadIdx.x + i]);
            }
        }
        ternary_for_sums(matrix, first_row, first_col, p.n_cols, [&](int i, int64_t at) { matrix.dst[at] = sum[i]; });
    }
#else
    GGML_UNUSED_VARS(p, n_tiles);
    NO_DEVICE_CODE;
#endif // TURING_MMA_AVAILABLE
}

template <ggml_type type>
static void launch(const ternary_product & p, cudaStream_t stream) {
    const int n_warps = ternary_count_parts(p.n_blocks);
    const int n_tiles = (p.n_cols + TERNARY_TILE_COLS - 1)/TERNARY_TILE_COLS;

    const auto   kernel = ternary_has_whole_chunks(p) ? ternary_mmv<type, true> : ternary_mmv<type, false>;
    const int    blocks = ternary_count_units(p.matrices, TERNARY_TILE_ROWS)*n_tiles;
    const size_t shared = n_warps*MMV_STAGES*TERNARY_TILE_ROWS*ternary_stage_stride(type);
    ggml_cuda_kernel_launch(kernel, { dim3(blocks), dim3(WARP_SIZE, n_warps), shared, stream }, p, init_fastdiv_values(n_tiles));
}

void ternary_mmv_cuda(ggml_type type, const ternary_product & product, cudaStream_t stream) {
    switch (type) {
        case GGML_TYPE_PTQ1_0: launch<GGML_TYPE_PTQ1_0>(product, stream); break;
        case GGML_TYPE_PQ2_0:  launch<GGML_TYPE_PQ2_0> (product, stream); break;
        case GGML_TYPE_Q2_0:   launch<GGML_TYPE_Q2_0>  (product, stream); break;
        default:               GGML_ABORT("not a ternary type");
    }
}
