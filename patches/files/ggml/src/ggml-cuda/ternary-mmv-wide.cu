// Ternary mat-vec in which a warp takes 16 or 32 rows and up to 32 columns, and unpacks each weight once. The warps
// that share those rows take a part of them each, as in ternary-mmv.cu.

#include "ternary-tile.cuh"

#include <array>

#define WIDE_WARPS  TERNARY_MAX_PARTS
#define WIDE_STAGES 2

#if __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
#define WIDE_MAX_RESIDENT 5
#else
#define WIDE_MAX_RESIDENT (col_tiles == 4 ? 2 : 4) // or it spills
#endif // __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER

// threadIdx.y picks the part, and threadIdx.z the rows. An SM holds `resident` thread blocks.
template <ggml_type type, int row_tiles, int col_tiles, int resident>
static __global__ void __launch_bounds__(WIDE_WARPS*WARP_SIZE, resident < WIDE_MAX_RESIDENT ? resident : WIDE_MAX_RESIDENT)
ternary_mmv_wide(const ternary_product p) {
#ifdef TURING_MMA_AVAILABLE
    constexpr int warp_rows = row_tiles*TERNARY_TILE_ROWS;
    using stager_t = ternary_stager<type, warp_rows, true>;
    constexpr int warp_bytes = WIDE_STAGES*stager_t::stage_bytes;
    constexpr bool is_rolled = col_tiles == 3 || (resident > 4 && type != GGML_TYPE_PTQ1_0); // unrolled, these are slower or spill
    static_assert(row_tiles*col_tiles*WARP_SIZE*sizeof(float4) <= warp_bytes, "no room for a warp's sums");

    extern __shared__ __align__(16) char shared[];
    char * row_shared = shared + threadIdx.z*blockDim.y*warp_bytes;
    char * stages     = row_shared + threadIdx.y*warp_bytes;

    int unit = blockIdx.x*blockDim.z + threadIdx.z;
    const ternary_matrix matrix = ternary_select<warp_rows>(p.matrices, unit);
    const int first_row = unit*warp_rows;
    const stager_t stager(matrix, first_row, p.n_blocks);

    const int n_chunks = p.n_blocks/TERNARY_CHUNK_BLOCKS;
    const auto fetch = [&](int stage, int chunk) {
        if (chunk < n_chunks) {
            stager_t now = stager;
            if (col_tiles > 2) {
                asm volatile("" : "+r"(now.row_bytes), "+r"(now.rows_left)); // or the rows' addresses are kept, and spilled
            }
            now.copy(stages + stage*stager_t::stage_bytes, chunk);
        }
        async_commit();
    };
#pragma unroll
    for (int stage = 0; stage < WIDE_STAGES; ++stage) {
        fetch(stage, threadIdx.y + stage*blockDim.y);
    }

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const int last_lane = (col_tiles - 1)*TERNARY_TILE_COLS + threadIdx.x/4 < p.n_cols ? threadIdx.x : threadIdx.x%4;
    ternary_cols<type> cols[col_tiles];
    const auto load_cols = [&](int c, int block) {
        cols[c].template load<(row_tiles > 1 || col_tiles < 4)>(p.tiles + (c*p.n_blocks + block)*ternary_tile_bytes(type), c + 1 < col_tiles ? threadIdx.x : last_lane);
    };
#pragma unroll
    for (int c = 0; c < col_tiles; ++c) {
        load_cols(c, threadIdx.y*TERNARY_CHUNK_BLOCKS);
    }

    float sum[col_tiles][row_tiles][4] = {};
    if (matrix.residual && threadIdx.y == 0) {
        ternary_for_tiles(sum, matrix, first_row, 0, p.n_cols, [&](float & value, int64_t at) { value = matrix.residual[at]; });
    }

    for (int chunk = threadIdx.y, stage = 0; chunk < n_chunks; chunk += blockDim.y, stage = (stage + 1)%WIDE_STAGES) {
        const char * row  = stages + stage*stager_t::stage_bytes + threadIdx.x/4*ternary_stage_stride(type);
        const int    next = min(chunk + (int) blockDim.y, n_chunks - 1);

        async_wait<WIDE_STAGES - 1>();
        __syncwarp();
#pragma unroll (is_rolled ? 1 : 4)
        for (int b = 0; b < TERNARY_CHUNK_BLOCKS; ++b) {
            ternary_row<type> rows[2*row_tiles];
#pragma unroll
            for (int r = 0; r < 2*row_tiles; ++r) {
                rows[r].unpack(row + b*ternary_block_bytes(type) + 8*r*ternary_stage_stride(type), threadIdx.x%4);
            }
#pragma unroll
            for (int c = 0; c < col_tiles; ++c) {
#pragma unroll
                for (int r = 0; r < row_tiles; ++r) {
                    ternary_accumulate(sum[c][r], rows[2*r], rows[2*r + 1], cols[c]);
                }
                // the next activations travel while the next weights are unpacked
                load_cols(c, b + 1 < TERNARY_CHUNK_BLOCKS ? chunk*TERNARY_CHUNK_BLOCKS + b + 1 : next*TERNARY_CHUNK_BLOCKS);
            }
            __syncwarp(); // after every block, or the compiler reads so far ahead that it spills
        }
        fetch(stage, chunk + WIDE_STAGES*blockDim.y);
    }

#pragma unroll
    for (int i = 0; i < col_tiles*row_tiles; ++i) {
        const float * s = sum[i/row_tiles][i%row_tiles];
        ((float4 *) stages)[i*WARP_SIZE + threadIdx.x] = make_float4(s[0], s[1], s[2], s[3]);
    }
    __syncthreads();

#pragma unroll 1
    for (int i = threadIdx.y; i < col_tiles*row_tiles; i += blockDim.y) {
        const auto part = [&](int warp) { return ((const float4 *) (row_shared + warp*warp_bytes))[i*WARP_SIZE + threadIdx.x]; };
        float4 total = part(0);
#pragma unroll 1
        for (int warp = 1; warp < blockDim.y; ++warp) {
            const float4 more = part(warp);
            total = make_float4(__fadd_rn(total.x, more.x), __fadd_rn(total.y, more.y), __fadd_rn(total.z, more.z), __fadd_rn(total.w, more.w));
        }
        const float values[4] = { total.x, total.y, total.z, total.w };
        ternary_for_sums(matrix, first_row + i%row_tiles*TERNARY_TILE_ROWS, i/row_tiles*TERNARY_TILE_COLS, p.n_cols,
            [&](int j, int64_t at) { matrix.dst[at] = values[j]; });
    }
#else
    GGML_UNUSED(p);
    NO_DEVICE_CODE;
#endif // TURING_MMA_AVAILABLE
}

static int count_warps(const ternary_product & p, int row_tiles) {
    return ternary_count_units(p.matrices, row_tiles*TERNARY_TILE_ROWS)*ternary_count_parts(p.n_blocks);
}

// whether warps of 32 rows fill the card more than once
static bool fills_card(const ternary_product & p, int n_sms) {
    return count_warps(p, 2) >= 20*n_sms;
}

template <ggml_type type, int row_tiles, int col_tiles, int resident>
static void launch_as(const ternary_product & p, cudaStream_t stream) {
    constexpr int warp_rows = row_tiles*TERNARY_TILE_ROWS;

    const int    n_parts = ternary_count_parts(p.n_blocks);
    const dim3   block(WARP_SIZE, n_parts, row_tiles == 1 ? 1 : WIDE_WARPS/n_parts);
    const int    blocks = (ternary_count_units(p.matrices, warp_rows) + block.z - 1)/block.z;
    const size_t shared = block.y*block.z*WIDE_STAGES*warp_rows*ternary_stage_stride(type);
    ggml_cuda_kernel_launch(ternary_mmv_wide<type, row_tiles, col_tiles, resident>, { dim3(blocks), block, shared, stream }, p);
}

template <ggml_type type>
static void launch(const ternary_product & p, int n_sms, cudaStream_t stream) {
    constexpr bool lean = ternary_scales(type) == 1; // a second scale takes registers

    static constexpr std::array launchers = {
        launch_as<type, 2, 1, 4>, launch_as<type, 2, 2, lean ? 3 : 2>, launch_as<type, 2, 3, 2>, launch_as<type, lean ? 2 : 1, 4, 2>,
    };
    static_assert(launchers.size()*TERNARY_TILE_COLS == TERNARY_MMV_MAX_COLS, "a kernel for each count of tiles");

    const int col_tiles = (p.n_cols + TERNARY_TILE_COLS - 1)/TERNARY_TILE_COLS;

    if (lean && col_tiles == 4 && fills_card(p, n_sms)) {
        launch_as<type, lean ? 2 : 1, 4, lean ? 3 : 2>(p, stream); // a third thread block hides the loads of activations
    } else if (col_tiles != 2 || fills_card(p, n_sms)) {
        launchers[col_tiles - 1](p, stream);
    } else if (count_warps(p, 1) <= 3*WIDE_WARPS*n_sms) {
        // On a large card the warps mostly wait, so twice as many do better, with all the registers that they can have at once.
        launch_as<type, 1, 2, 3>(p, stream);
    } else {
        launch_as<type, 1, 2, 5>(p, stream);
    }
}

bool ternary_should_go_wide(const ternary_product & product, int n_sms) {
    // a single tile saves only a few instructions here
    return ternary_has_whole_chunks(product) && (product.n_cols > TERNARY_TILE_COLS || fills_card(product, n_sms));
}

void ternary_mmv_wide_cuda(ggml_type type, const ternary_product & product, int n_sms, cudaStream_t stream) {
    switch (type) {
        case GGML_TYPE_PTQ1_0: launch<GGML_TYPE_PTQ1_0>(product, n_sms, stream); break;
        case GGML_TYPE_PQ2_0:  launch<GGML_TYPE_PQ2_0> (product, n_sms, stream); break;
        case GGML_TYPE_Q2_0:   launch<GGML_TYPE_Q2_0>  (product, n_sms, stream); break;
        default:               GGML_ABORT("not a ternary type");
    }
}
