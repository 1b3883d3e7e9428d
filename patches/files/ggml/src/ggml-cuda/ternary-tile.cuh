#pragma once

// Unpacking ternary blocks into MMA fragments, and the activation layout that matches.
//
// Four lanes share a row's block of 128 weights. Each unpacks 8 registers of 4 codes, and a code is the weight plus 1.
// An activation tile holds int8 values as [register / 4][column][lane][register % 4][byte],
// then a ternary_tile_scales for each scale. The tiles of the same columns are adjacent.

#include "async-copy.cuh"
#include "ternary.cuh"

#define TERNARY_TILE_ROWS    16
#define TERNARY_CHUNK_BLOCKS 4 // blocks of a row that are staged together: the fewest that keep the copies aligned
#define TERNARY_MAX_PARTS    4

// A small integer, added to the bits of this float, reads as their sum. So a block's sum needs no conversion.
#define TERNARY_BIAS      12582912.0f
#define TERNARY_BIAS_BITS 0x4B400000

struct alignas(16) ternary_col_pair {
    int   offset[2]; // the bias, less the sum of the values, which turns codes into weights
    float scale[2];  // ends in two zero bits, so that its product with the bias is exact
};

struct ternary_tile_scales {
    ternary_col_pair pairs[TERNARY_TILE_COLS/2];
    int4             offsets[TERNARY_TILE_COLS/2]; // a pair's again, twice over, as an MMA takes them
};

static constexpr __host__ __device__ int ternary_block_bytes(ggml_type type) {
    return type == GGML_TYPE_PTQ1_0 ? sizeof(block_ptq1_0) : type == GGML_TYPE_PQ2_0 ? sizeof(block_pq2_0) : 2*sizeof(block_q2_0);
}

// a staged row; both 28 and 36 words spread 8 rows over all banks
static constexpr __host__ __device__ int ternary_stage_stride(ggml_type type) {
    return GGML_PAD(TERNARY_CHUNK_BLOCKS*ternary_block_bytes(type), 16);
}

// which of a block's weights a lane holds in a byte of a register
template <ggml_type type>
static __device__ __forceinline__ int ternary_weight_index(int lane, int reg, int byte) {
    if constexpr (type == GGML_TYPE_PTQ1_0) {
        const int trit = 2*(reg - 5) + byte/2;
        return reg  < 5 ? 16*reg + 4*lane + byte :
               trit < 5 ? 80 + 8*trit + 2*lane + byte%2 : 120 + 2*lane + byte%2;
    } else {
        return 64*(reg/4) + 4*(2*lane + byte%2 + 8*(byte/2)) + reg%4;
    }
}

#ifdef TURING_MMA_AVAILABLE

template <ggml_type type>
struct ternary_row {
    uint32_t codes[8];
    float    scale[ternary_scales(type)];

    __device__ __forceinline__ void unpack(const char * block, int lane) {
        const uint16_t * pairs = (const uint16_t *) block;

        if constexpr (type == GGML_TYPE_PTQ1_0) {
            constexpr uint32_t low = 0x00FF00FF;

            // With q(n) = (b * 3^n) >> 8, trit n of byte b is q(n + 1) - 3 q(n). The products fit in 16 bits.
            const uint32_t word = ((const uint32_t *) block)[lane];
            const uint32_t even = word & low;
            const uint32_t odd  = __byte_perm(word, 0, 0x4341);
            uint32_t previous = 0;
#pragma unroll
            for (int n = 0, power = 3; n < 5; ++n, power *= 3) {
                const uint32_t q = __byte_perm(even*power, odd*power, 0x7351);
                codes[n] = q - 3*previous;
                previous = q;
            }

            // Two more bytes give five trits each, and qh one per lane: tripling moves a trit into the high byte.
            const uint32_t last = ((const uint32_t *) block)[6];
            uint32_t shifted[6];
            shifted[0] = 3*__byte_perm(pairs[8 + lane], 0, 0x4140);
#pragma unroll
            for (int n = 1; n < 5; ++n) {
                shifted[n] = 3*(shifted[n - 1] & low);
            }
            const uint32_t power_of_lane = (0x1B090301 >> 8*lane) & 0xFF;
            shifted[5] = 3*(__byte_perm(last, 0, 0x4140)*power_of_lane & low);
#pragma unroll
            for (int n = 0; n < 3; ++n) {
                codes[5 + n] = __byte_perm(shifted[2*n], shifted[2*n + 1], 0x7531);
            }
            scale[0] = __high2float(*(const half2 *) &last);
        } else {
#pragma unroll
            for (int h = 0; h < 2; ++h) {
                const uint16_t * qs = pairs + 1 + h*(type == GGML_TYPE_Q2_0 ? 9 : 8);
                const uint32_t word = __byte_perm(qs[lane], qs[lane + 4], 0x5410);
#pragma unroll
                for (int n = 0; n < 4; ++n) {
                    codes[4*h + n] = (word >> 2*n) & 0x03030303;
                }
            }
#pragma unroll
            for (int s = 0; s < ternary_scales(type); ++s) {
                scale[s] = __half2float(((const half *) block)[9*s]);
            }
        }
    }
};

// a lane's part of an activation tile
template <ggml_type type>
struct ternary_cols {
    uint4  values[2];
    int4   offsets[ternary_scales(type)];
    float2 scales[ternary_scales(type)];

    // `lane` is threadIdx.x, or any lane that has a column if this one has none.
    // `reused` spends a load to save four moves for each tile of rows.
    template <bool reused = false>
    __device__ __forceinline__ void load(const char * tile, int lane) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            values[h] = ((const uint4 *) tile)[h*WARP_SIZE + lane];
        }
#pragma unroll
        for (int s = 0; s < ternary_scales(type); ++s) {
            const ternary_tile_scales & from = ((const ternary_tile_scales *) (tile + TERNARY_TILE_COLS*QK_TERNARY))[s];
            const ternary_col_pair      pair = from.pairs[threadIdx.x%4];
            offsets[s] = reused ? from.offsets[threadIdx.x%4] : make_int4(pair.offset[0], pair.offset[1], pair.offset[0], pair.offset[1]);
            scales[s]  = make_float2(pair.scale[0], pair.scale[1]);
        }
    }
};

static __device__ __forceinline__ void ternary_mma(int * c, const uint32_t * top, const uint32_t * bottom, uint32_t b0, uint32_t b1) {
#ifdef AMPERE_MMA_AVAILABLE
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(top[0]), "r"(bottom[0]), "r"(top[1]), "r"(bottom[1]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(c[i & 2]), "+r"(c[(i & 2) + 1]) : "r"((i & 2 ? bottom : top)[i & 1]), "r"(i & 1 ? b1 : b0));
    }
#endif // AMPERE_MMA_AVAILABLE
}

// Adds one block of 16 rows times 8 columns. sum[i] is row threadIdx.x/4 + 8*(i/2), column 2*(threadIdx.x%4) + i%2.
template <ggml_type type>
static __device__ __forceinline__ void ternary_accumulate(
        float * sum, const ternary_row<type> & top, const ternary_row<type> & bottom, const ternary_cols<type> & cols) {
    constexpr int halves = 2/ternary_scales(type);
#pragma unroll
    for (int s = 0; s < ternary_scales(type); ++s) {
        const float scale[2] = { cols.scales[s].x, cols.scales[s].y };
        int dot[4] = { cols.offsets[s].x, cols.offsets[s].y, cols.offsets[s].z, cols.offsets[s].w };
#pragma unroll
        for (int h = s*halves; h < (s + 1)*halves; ++h) {
            ternary_mma(dot, top.codes + 4*h,     bottom.codes + 4*h,     cols.values[h].x, cols.values[h].y);
            ternary_mma(dot, top.codes + 4*h + 2, bottom.codes + 4*h + 2, cols.values[h].z, cols.values[h].w);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float scaled = __fmaf_rn(__int_as_float(dot[i]), scale[i%2], __fmul_rn(-TERNARY_BIAS, scale[i%2]));
            sum[i] = __fmaf_rn((i < 2 ? top : bottom).scale[s], scaled, sum[i]);
        }
    }
}

// Copies chunks of `rows` matrix rows into a warp's shared memory. Rows past the end are left as they are.
// `whole` promises aligned rows of whole chunks; otherwise the copy goes word by word.
template <ggml_type type, int rows, bool whole>
struct ternary_stager {
    static constexpr int chunk_bytes = TERNARY_CHUNK_BLOCKS*ternary_block_bytes(type);
    static constexpr int piece       = !whole ? 4 : chunk_bytes % 16 == 0 ? 16 : 8;
    static constexpr int stage_bytes = rows*ternary_stage_stride(type);

    // 8 lanes share a row
    const char * first;
    int          row_bytes;
    int          rows_left;

    __device__ __forceinline__ ternary_stager(const ternary_matrix & matrix, int row, int n_blocks) {
        row      += threadIdx.x/8;
        row_bytes = n_blocks*ternary_block_bytes(type);
        first     = matrix.weights + (int64_t) row*row_bytes + threadIdx.x%8*piece;
        rows_left = matrix.n_rows - row;
    }

    __device__ __forceinline__ void copy(char * stage, int chunk) const {
        const int    bytes = whole ? chunk_bytes : min(chunk_bytes, row_bytes - chunk*chunk_bytes);
        const char * src   = first + chunk*chunk_bytes;
        stage += threadIdx.x/8*ternary_stage_stride(type) + threadIdx.x%8*piece;
#pragma unroll (whole ? rows : 1)
        for (int r = 0; r < rows; r += WARP_SIZE/8, src += WARP_SIZE/8*row_bytes) {
#pragma unroll
            for (int b = 0; b < chunk_bytes; b += 8*piece) {
                if (r < rows_left && b + threadIdx.x%8*piece < bytes) {
                    async_copy<piece>(stage + r*ternary_stage_stride(type) + b, src + b);
                }
            }
        }
    }
};

// finds the matrix that a unit of `rows` rows belongs to, and makes `unit` relative to it
template <int rows, int count>
static __device__ __forceinline__ ternary_matrix ternary_select(const ternary_matrix (&matrices)[count], int & unit) {
    ternary_matrix matrix = matrices[0];
#pragma unroll
    for (int i = 1; i < count; ++i) {
        const int units = (matrix.n_rows + rows - 1)/rows;
        if (unit >= units) {
            unit  -= units;
            matrix = matrices[i];
        }
    }
    return matrix;
}

// calls f(i, offset in dst) for the sums of ternary_accumulate that lie inside the result
template <typename F>
static __device__ __forceinline__ void ternary_for_sums(const ternary_matrix & matrix, int first_row, int first_col, int n_cols, F f) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int row = first_row + threadIdx.x/4 + i/2*8;
        const int col = first_col + threadIdx.x%4*2 + i%2;
        if (row < matrix.n_rows && col < n_cols) {
            f(i, (int64_t) col*matrix.n_rows + row);
        }
    }
}

// calls f(sum, offset in dst) for those of a warp's sums that lie inside the result
template <int col_tiles, int row_tiles, typename F>
static __device__ __forceinline__ void ternary_for_tiles(
        float (&sum)[col_tiles][row_tiles][4], const ternary_matrix & matrix, int first_row, int first_col, int n_cols, F f) {
    int row = first_row + threadIdx.x/4;
    int col = first_col + threadIdx.x%4*2;
    asm volatile("" : "+r"(row), "+r"(col)); // or all the offsets are worked out early, and spilled

    int64_t at = (int64_t) col*matrix.n_rows + row;
#pragma unroll
    for (int c = 0; c < 2*col_tiles; at += (c%2 ? TERNARY_TILE_COLS - 1 : 1)*matrix.n_rows, ++c) {
#pragma unroll
        for (int r = 0; r < 2*row_tiles; ++r) {
            if (row + 8*r < matrix.n_rows && col + c/2*TERNARY_TILE_COLS + c%2 < n_cols) {
                f(sum[c/2][r/2][r%2*2 + c%2], at + 8*r);
            }
        }
    }
}

#endif // TURING_MMA_AVAILABLE

// Chunk i of a row belongs to part i % count. Every kernel sums each part in order, the first on top of
// the residual, and then adds the parts in order. So the count may depend on the row's length alone.
static inline int ternary_count_parts(int n_blocks) {
    const int n_chunks = (n_blocks + TERNARY_CHUNK_BLOCKS - 1)/TERNARY_CHUNK_BLOCKS;
    return std::min(n_chunks, n_chunks <= 10 ? 2 : TERNARY_MAX_PARTS);
}

template <int count>
static int ternary_count_units(const ternary_matrix (&matrices)[count], int rows) {
    int units = 0;
    for (const ternary_matrix & matrix : matrices) {
        units += (matrix.n_rows + rows - 1)/rows;
    }
    return units;
}

static inline bool ternary_has_whole_chunks(const ternary_product & product) {
    bool whole = product.n_blocks % TERNARY_CHUNK_BLOCKS == 0;
    for (const ternary_matrix & matrix : product.matrices) {
        whole = whole && (uintptr_t) matrix.weights % 16 == 0;
    }
    return whole;
}
