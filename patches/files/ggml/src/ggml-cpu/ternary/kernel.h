#pragma once

// The weights are read as a file has them, and never put in order: a block's bytes are split into
// planes where they lie, and it is the input that is laid out to match.

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"

#include "vectors.h"

#ifdef GGML_TERNARY_VECTORS

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>

namespace ggml::cpu::ternary {

constexpr int ROWS = VECTOR_ROWS*VECTORS; // of one pass

struct ptq1_0 {
    using block = block_ptq1_0;

    static constexpr int PLANES = 5;

    static T_INLINE void unpack(const char * const * rows, size_t at, bytes * planes) { trit_planes(rows_28(rows, at), planes); }

    // a plane's share of a block's 128 values; the bytes that hold no weight meet zeros
    static T_INLINE void lay_out(const float * x, int n, float * plane) {
        std::copy_n(x + 16*n,     16, plane);
        std::copy_n(x + 80 + 8*n,  8, plane + 16);
        std::fill_n(plane + 24, 8, 0.0f);
        if (n < 4) {
            std::copy_n(x + 120 + 2*n, 2, plane + 24);
        }
    }
};

struct pq2_0 {
    using block = block_pq2_0;

    static constexpr int PLANES = 4;

    static T_INLINE void unpack(const char * const * rows, size_t at, bytes * planes) {
        pair_planes(rows_32(rows, at + offsetof(block, qs)), planes);
    }

    static T_INLINE void lay_out(const float * x, int n, float * plane) {
        for (int j = 0; j < 32; ++j) {
            plane[j] = x[4*j + n];
        }
    }
};

// A block's 128 values of one column. Each of the 8 sums has a scale of its own, which costs nothing.
template <typename F> struct alignas(32) input {
    int8_t qs[F::PLANES][32];
    float  d[8];
    float  bias[8]; // codes are the weights plus one

    void set(const float * x) {
        float planes[F::PLANES][32];
        float ranges[32] = {};
        for (int n = 0; n < F::PLANES; ++n) {
            F::lay_out(x, n, planes[n]);
            for (int j = 0; j < 32; ++j) {
                ranges[j] = std::max(ranges[j], std::fabs(planes[n][j]));
            }
        }
        float factors[32];
        for (int s = 0; s < 8; ++s) {
            const float * r     = ranges + 4*s;
            const float   range = std::max(std::max(std::max(r[0], r[1]), std::max(r[2], r[3])), 1e-30f);
            d[s] = range/127.0f;
            std::fill_n(factors + 4*s, 4, 127.0f/range);
        }
        // Adding 1.5 * 2^23 rounds a small number, and leaves it in the low bits.
        constexpr float ROUNDER = 12582912.0f;

        int32_t sums[32] = {};
        for (int n = 0; n < F::PLANES; ++n) {
            for (int j = 0; j < 32; ++j) {
                const float rounded = std::fma(planes[n][j], factors[j], ROUNDER);
                int32_t     bits;
                memcpy(&bits, &rounded, sizeof(bits));
                qs[n][j] = (int8_t) bits;
                sums[j] += (int8_t) bits;
            }
        }
        for (int s = 0; s < 8; ++s) {
            bias[s] = -d[s]*(float) (sums[4*s] + sums[4*s + 1] + sums[4*s + 2] + sums[4*s + 3]);
        }
    }
};

// some rows of a matrix, times some columns
struct panel {
    const char * weights;
    size_t       row_bytes;
    int64_t      rows;
    int64_t      blocks;     // of a row
    const void * inputs;     // by block, then column
    float *      dst;
    size_t       dst_stride; // in floats
};

template <int N> using sums_of_rows = floats[VECTORS][N];

// adds blocks [begin, end) of ROWS rows, and fetches as many bytes from `next` on
template <typename F, int N>
static T_INLINE void add_blocks(const panel & p, int64_t first, int64_t begin, int64_t end, uintptr_t & next, sums_of_rows<N> & kept) {
    using block = typename F::block;

    constexpr size_t LINE = 64;

    const char * rows[ROWS];
    T_UNROLL
    for (int r = 0; r < ROWS; ++r) {
        rows[r] = p.weights + std::min(first + r, p.rows - 1)*p.row_bytes; // spare ones repeat the last
    }
    sums_of_rows<N> acc;
    T_UNROLL
    for (int c = 0; c < N; ++c) {
        T_UNROLL
        for (int v = 0; v < VECTORS; ++v) {
            acc[v][c] = begin ? kept[v][c] : floats{};
        }
    }

    const input<F> * x = (const input<F> *) p.inputs + begin*N;
    for (size_t at = begin*sizeof(block); at < end*sizeof(block); at += sizeof(block), next += ROWS*sizeof(block)) {
        T_UNROLL
        for (size_t line = 0; line < ROWS*sizeof(block); line += LINE) {
            prefetch(next + line);
        }

        float scales[ROWS];
        T_UNROLL
        for (int r = 0; r < ROWS; ++r) {
            scales[r] = GGML_CPU_FP16_TO_FP32(((const block *) (rows[r] + at))->d);
        }
        bytes  planes[VECTORS][F::PLANES];
        floats scale[VECTORS];
        T_UNROLL
        for (int v = 0; v < VECTORS; ++v) {
            F::unpack(rows + v*VECTOR_ROWS, at, planes[v]);
            scale[v] = spread(scales + v*VECTOR_ROWS);
        }

        T_UNROLL
        for (int c = 0; c < N; ++c, ++x) {
            bytes qs[F::PLANES];
            T_UNROLL
            for (int n = 0; n < F::PLANES; ++n) {
                qs[n] = for_rows(x->qs[n]);
            }
            T_UNROLL
            for (int v = 0; v < VECTORS; ++v) {
                const floats sums = fmadd(dot<F::PLANES>(planes[v], qs), for_rows(x->d), for_rows(x->bias));
                acc[v][c] = fmadd(sums, scale[v], acc[v][c]);
            }
        }
    }

    T_UNROLL
    for (int c = 0; c < N; ++c) {
        T_UNROLL
        for (int v = 0; v < VECTORS; ++v) {
            kept[v][c] = acc[v][c];
        }
    }
}

// A band of rows passes one span of the inputs at a time, so that the span stays in the first cache.
template <typename F, int N> static void multiply(const panel & p) {
    constexpr int64_t BAND = 16, MOST = (16 << 10)/(N*sizeof(input<F>));

    const int64_t spans = (p.blocks + MOST - 1)/MOST;

    for (int64_t band = 0; band < p.rows; band += BAND) {
        const int64_t rows = std::min(BAND, p.rows - band);

        uintptr_t next = (uintptr_t) p.weights + (band + BAND)*p.row_bytes;

        sums_of_rows<N> kept[BAND/ROWS];
        for (int64_t s = 0; s < spans; ++s) {
            const int64_t begin = p.blocks*s/spans, end = p.blocks*(s + 1)/spans;
            for (int64_t r = 0; r < rows; r += ROWS) {
                add_blocks<F, N>(p, band + r, begin, end, next, kept[r/ROWS]);
            }
        }

        for (int c = 0; c < N; ++c) {
            float sums[BAND][8];
            for (int64_t r = 0; r < rows; r += VECTOR_ROWS) {
                store(sums[r], kept[r/ROWS][r%ROWS/VECTOR_ROWS][c]);
            }
            for (int64_t r = 0; r < rows; ++r) {
                const float * s = sums[r];
                p.dst[c*p.dst_stride + band + r] = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
            }
        }
    }
}

// for any number of columns up to N
template <typename F, int N = MAX_COLUMNS> static void multiply(const panel & p, int columns) {
    if constexpr (N > 1) {
        if (columns < N) {
            return multiply<F, N - 1>(p, columns);
        }
    }
    multiply<F, N>(p);
}

}  // namespace ggml::cpu::ternary

#endif
