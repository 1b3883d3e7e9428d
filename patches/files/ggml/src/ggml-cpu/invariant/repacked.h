#pragma once

// Kernels like those of weights.h, for the layouts that repack.cpp makes on x86 and that prompts need:
// 8 rows, interleaved 8 bytes at a time. A vector holds 8 bytes of each of 2*LANES rows, and two sums
// for each. With AVX2 that is half of the rows, so add<N>(block, first, x, acc) is told the first one.

#include "repack.h"
#include "weights.h"

namespace ggml::cpu::invariant {

// For each row of a vector, where its four 16-bit words come from: byte start + stride*row for all
// four. `rest` is or-ed into that, and makes the words' other bytes zero.
static V_INLINE vi bytes_by_row(int start, int stride, int first, uint64_t rest = 0x8000800080008000) {
    static const int64_t rows[8] = { 0, 1, 2, 3, 4, 5, 6, 7 };
    const vi row = V(shuffle_epi8)(load(rows + first), repeat_ints(0, 0, 0x08080808, 0x08080808));
    return V_BITS(or)(V(add_epi8)(stride == 2 ? V(add_epi8)(row, row) : row, V(set1_epi8)((char) start)), repeat8(&rest));
}

// 16-bit sums of the weights in w[0..COUNT) times the values from qs on
template <int COUNT> static V_INLINE vi products_by_8(const vi * w, const int8_t * qs) {
    vi sum = V(maddubs_epi16)(w[0], repeat8(qs));
    V_UNROLL
    for (int i = 1; i < COUNT; ++i) {
        sum = V(add_epi16)(sum, V(maddubs_epi16)(w[i], repeat8(qs + 8*i)));
    }
    return sum;
}

// adds COUNT*8 weights from `at` on, with their 16-bit scales
template <int COUNT, int N> static V_INLINE void add_by_8(block_sums<N> & s, int at, const vi * w, vi scales) {
    V_UNROLL
    for (int c = 0; c < N; ++c) {
        settle(s.sums[c] = add_products(s.sums[c], products_by_8<COUNT>(w, s.x[c].qs + at), scales));
    }
}

struct q4_0x8 {
    using block = block_q4_0x8;
    using input = input_32<8, 2>;

    template <int N> static V_INLINE void add(const block & b, int first, const input * x, vf * acc) {
        const vi signs = V(set1_epi8)((char) 0x88);
        const vi q0    = V_BITS(xor)(load(b.qs + 8*first),      signs);
        const vi q1    = V_BITS(xor)(load(b.qs + 8*first + 64), signs);
        const vi w[4]  = { bits(q0, 0, 15), bits(q1, 0, 15), bits(q0, 4, 15), bits(q1, 4, 15) };
        const vf d     = load_halves_twice(b.d + first);
        V_UNROLL
        for (int c = 0; c < N; ++c) {
            acc[c] = x[c].add_to(acc[c], V(madd_epi16)(products_by_8<4>(w, x[c].qs), V(set1_epi16)(1)), d);
        }
    }
};

struct q4_Kx8 {
    using block = block_q4_Kx8;
    using input = input_256;

    template <int N> static V_INLINE void add(const block & b, int first, const input * x, vf * acc) {
        uint8_t bytes[8][16]; // for each 32 weights, the scales of the rows and then their minima
        V_UNROLL
        for (int j = 0; j < 8; j += LANES) {
            const char * packed[LANES];
            V_UNROLL
            for (int i = 0; i < LANES; ++i) {
                packed[i] = (const char *) &b + offsetof(block, scales) + 12*(j + i) - 4;
            }
            V_BITS(storeu)((vi *) bytes[j], unpack_scales(gather16(packed, 0)));
        }

        block_sums<N> s{ x };
        for (int half = 0; half < 2; ++half) {
            vi mins = V_BITS(setzero)();
            V_UNROLL
            for (int j = 0; j < 4; ++j) {
                vi w[4];
                V_UNROLL
                for (int i = 0; i < 4; ++i) {
                    w[i] = bits(load(b.qs + 512*half + j/2*256 + 64*i + 8*first), j % 2*4, 15);
                }
                const vi both = repeat16(bytes[4*half + j]);
                add_by_8<4>(s, 128*half + 32*j, w, V(shuffle_epi8)(both, bytes_by_row(0, 1, first)));
                mins = V_BITS(or)(mins, V(shuffle_epi8)(both, bytes_by_row(8, 1, first, 0x8080808080808080 ^ (0x80ull << 16*j))));
            }
            V_UNROLL
            for (int c = 0; c < N; ++c) {
                s.minima[c] = add_products(s.minima[c], mins, repeat8(x[c].sums32 + 4*half));
            }
        }
        s.add_to(acc, load_halves_twice(b.d + first), load_halves_twice(b.dmin + first));
    }
};

struct q2_Kx8 {
    using block = block_q2_Kx8;
    using input = input_256;

    template <int N> static V_INLINE void add(const block & b, int first, const input * x, vf * acc) {
        block_sums<N> s{ x };
        for (int half = 0; half < 2; ++half) {
            V_UNROLL
            for (int quarter = 0; quarter < 2; ++quarter) {
                vi mins = V_BITS(setzero)();
                V_UNROLL
                for (int j = 0; j < 4; ++j) {
                    const uint8_t * qs    = b.qs + 256*half + j % 2*128 + 8*first;
                    const int       shift = 4*quarter + j/2*2;

                    const vi w[2] = { bits(load(qs), shift, 3), bits(load(qs + 64), shift, 3) };
                    const vi both = V(shuffle_epi8)(repeat16(b.scales + 64*half + 32*quarter + j/2*16), bytes_by_row(j % 2, 2, first));
                    add_by_8<2>(s, 128*half + 64*quarter + 16*j, w, bits(both, 0, 15));

                    const uint64_t own = 0xF0ull << 16*j;
                    mins = V_BITS(or)(mins, V_BITS(and)(both, repeat8(&own)));
                }
                V_UNROLL
                for (int c = 0; c < N; ++c) {
                    s.minima[c] = add_products(s.minima[c], V(srli_epi16)(mins, 4), repeat8(x[c].sums16 + 8*half + 4*quarter));
                }
            }
        }
        s.add_to(acc, load_halves_twice(b.d + first), load_halves_twice(b.dmin + first));
    }
};

}  // namespace ggml::cpu::invariant
