#pragma once

// The weights are read as a file has them, and never put in order: a block's words are split into
// planes where they lie, and it is the input that is laid out to match. The planes of one group stay
// in registers while the columns pass.

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"

#include "vectors.h"

#ifdef GGML_TERNARY_VECTORS

#include <algorithm>
#include <array>
#include <cmath>

namespace ggml::cpu::ternary {

constexpr int MAX_COLUMNS = 32; // of one pass
constexpr int GROUPS      = 4;  // of a block

struct ptq1_0 {
    using block = block_ptq1_0;

    static constexpr int WORD_PLANES = 5;

    // returns the scales
    static T_INLINE floats load(const char * const * rows, size_t at, bytes * words) {
        load_words(rows, at + 12, words + 3);
        load_words(rows, at, words);
        const floats scales = second_f16(words[6]);
        words[6] = with_ninefold(words[6]); // its 8 weights then fill two planes
        return scales;
    }

    static T_INLINE void unpack(bytes word, bytes * planes) { trit_planes(word, planes); }

    // which of a block's weights lies in this byte of a plane
    static constexpr int weight(int plane, int byte) {
        const int word = plane/5, trit = plane%5, at = 4*word + byte;
        return word < 4 ? 16*trit + at : word < 6 ? 80 + 8*trit + at - 16 : 120 + 2*(trit + 2*(byte%2)) + byte/2;
    }
};

struct pq2_0 {
    using block = block_pq2_0;

    static constexpr int WORD_PLANES = 4;

    static T_INLINE floats load(const char * const * rows, size_t at, bytes * words) {
        load_words(rows, at, words);
        const floats scales = first_f16(words[0]);
        load_words(rows, at + offsetof(block, qs),      words);
        load_words(rows, at + offsetof(block, qs) + 16, words + 4);
        return scales;
    }

    static T_INLINE void unpack(bytes word, bytes * planes) { pair_planes(word, planes); }

    static constexpr int weight(int plane, int byte) { return 16*(plane/4) + 4*byte + plane%4; }
};

// A block's 128 values of one column, in the order of the planes, with a scale for each group.
template <typename F> struct input {
    int8_t qs[QK_TERNARY];
    float  d[GROUPS];
    float  bias[GROUPS]; // codes are the weights plus one

    void set(const float * x) {
        static constexpr auto ORDER = [] {
            std::array<uint8_t, QK_TERNARY> order = {};
            for (int i = 0; i < QK_TERNARY; ++i) {
                order[i] = (uint8_t) F::weight(i/4, i%4);
            }
            return order;
        }();

        float values[QK_TERNARY];
        for (int i = 0; i < QK_TERNARY; ++i) {
            values[i] = x[ORDER[i]];
        }
        T_UNROLL
        for (int g = 0; g < GROUPS; ++g) {
            const int begin = 4*PLANES*g, end = begin + 4*PLANES;

            // Magnitudes are in the order of their bits, and a maximum of integers is vectorised.
            int32_t largest = 0;
            for (int i = begin; i < end; ++i) {
                largest = std::max(largest, same_bits<int32_t>(values[i]) & INT32_MAX);
            }
            const float range  = std::max(same_bits<float>(largest), 1e-30f);
            const float factor = 127.0f/range;

            // Adding 1.5 * 2^23 rounds a small number, and leaves it in the low bits.
            constexpr float ROUNDER = 12582912.0f;

            int32_t sum = 0;
            for (int i = begin; i < end; ++i) {
                qs[i] = (int8_t) same_bits<int32_t>(std::fma(values[i], factor, ROUNDER));
                sum  += qs[i];
            }
            d[g]    = range/127.0f;
            bias[g] = -d[g]*(float) sum;
        }
    }

  private:
    template <typename To, typename From> static To same_bits(From from) {
        To to;
        memcpy(&to, &from, sizeof(to));
        return to;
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

template <typename F> static T_INLINE void add_block(const char * const * rows, size_t at, const input<F> * x, int columns, floats * sums) {
    constexpr int WORDS = 8, EACH = F::WORD_PLANES;

    bytes words[WORDS], planes[WORDS*EACH];

    const floats scales = F::load(rows, at, words);
    T_UNROLL
    for (int g = 0; g < GROUPS; ++g) {
        T_UNROLL
        for (int w = 0; w < WORDS; ++w) {
            if (w*EACH/PLANES == g) { // its first plane is in this group
                F::unpack(words[w], planes + w*EACH);
            }
        }
        for (int c = 0; c < columns; ++c) {
            const floats exact = dot(planes + PLANES*g, x[c].qs + 4*PLANES*g);
            sums[c] = fmadd(fmadd(exact, spread(x[c].d[g]), spread(x[c].bias[g])), scales, sums[c]);
        }
    }
}

// ROWS rows from `first` on, while the next ones are fetched
template <typename F> static T_INLINE void multiply_rows(const panel & p, int64_t first, int columns) {
    constexpr size_t LINE = 64, BLOCK = sizeof(typename F::block);

    const char * rows[ROWS];
    for (int r = 0; r < ROWS; ++r) {
        rows[r] = p.weights + std::min(first + r, p.rows - 1)*p.row_bytes; // spare ones repeat the last
    }
    const uintptr_t next = (uintptr_t) p.weights + (first + ROWS)*p.row_bytes;

    floats sums[MAX_COLUMNS];
    for (int c = 0; c < columns; ++c) {
        sums[c] = spread(0.0f);
    }
    const input<F> * x = (const input<F> *) p.inputs;
    for (size_t at = 0; at < p.blocks*BLOCK; at += BLOCK, x += columns) {
        T_UNROLL
        for (size_t line = 0; line < ROWS*BLOCK; line += LINE) {
            prefetch(next + ROWS*at + line);
        }
        add_block<F>(rows, at, x, columns, sums);
    }
    for (int c = 0; c < columns; ++c) {
        const floats sum = sums[c];
        memcpy(p.dst + c*p.dst_stride + first, &sum, std::min<int64_t>(ROWS, p.rows - first)*sizeof(float));
    }
}

// For up to MAX_COLUMNS columns. Each narrow width is compiled apart, without the loops.
template <typename F, int WIDTH = NARROW> static void multiply(const panel & p, int columns) {
    if constexpr (WIDTH > 0) {
        if (columns != WIDTH) {
            return multiply<F, WIDTH - 1>(p, columns);
        }
    }
    for (int64_t first = 0; first < p.rows; first += ROWS) {
        multiply_rows<F>(p, first, WIDTH > 0 ? WIDTH : columns);
    }
}

}  // namespace ggml::cpu::ternary

#endif
