#pragma once

// One block of several rows times N columns, for weights as a file has them. Each lane of a vector
// works on a row of its own, so a block is unpacked once for all columns, and no column sees another.
//
// A kernel names its `block` and its `input`, and add<N>(rows, x, acc) adds to acc[c] the products of
// the blocks at rows[0..LANES) with x[c]. If a block spans several inputs, those are x[c], x[N + c] and so on.

#include "inputs.h"

#include <cstddef>
#include <type_traits>

namespace ggml::cpu::invariant {

// 32 weights below 2*OFFSET
template <int N, int OFFSET> static V_INLINE void add_32(vi first, vi second, vf scale, const input_32<OFFSET> * x, vf * acc) {
    V_UNROLL
    for (int c = 0; c < N; ++c) {
        const vi x0 = repeat16(x[c].qs);
        const vi x1 = repeat16(x[c].qs + 16);
#ifdef V_VNNI
        const vi sums = V_VNNI(dpbusd)(V_VNNI(dpbusd)(V_BITS(setzero)(), first, x0), second, x1);
#else
        const vi ones = V(set1_epi16)(1);
        const vi p0   = V(maddubs_epi16)(first,  x0);
        const vi p1   = V(maddubs_epi16)(second, x1);
        const vi sums = OFFSET <= 32 ? V(madd_epi16)(V(add_epi16)(p0, p1), ones) : add_products(V(madd_epi16)(p0, ones), p1, ones);
#endif
        acc[c] = x[c].add_to(acc[c], sums, scale);
    }
}

struct q8_0 {
    using block = block_q8_0;
    using input = input_32<128>;

    template <int N> static V_INLINE void add(const char * const * rows, const input * x, vf * acc) {
        const vi sign = V(set1_epi8)(-128);
        vi first, second;
        gather32(rows, offsetof(block, qs), first, second);
        add_32<N>(V_BITS(xor)(first, sign), V_BITS(xor)(second, sign), gather_half(rows, offsetof(block, d)), x, acc);
    }
};

struct q4_0 {
    using block = block_q4_0;
    using input = input_32<8>;

    template <int N> static V_INLINE void add(const char * const * rows, const input * x, vf * acc) {
        const vi q = gather16(rows, offsetof(block, qs));
        add_32<N>(bits(q, 0, 15), bits(q, 4, 15), gather_half(rows, offsetof(block, d)), x, acc);
    }
};

struct q5_0 {
    using block = block_q5_0;
    using input = input_32<16>;

    template <int N> static V_INLINE void add(const char * const * rows, const input * x, vf * acc) {
        const vi q    = gather16(rows, offsetof(block, qs));
        const vi high = gather16(rows, offsetof(block, qh));

        // 16 in each byte whose bit is set in the two bytes from `at` on
        const auto fifth = [high](int at) {
            const vi spread = V(shuffle_epi8)(high, V(add_epi8)(repeat_ints(0, 0, 0x01010101, 0x01010101), V(set1_epi8)(at)));
            return V(slli_epi16)(V(min_epu8)(V_BITS(and)(spread, repeat_ints(0x08040201, (int) 0x80402010, 0x08040201, (int) 0x80402010)), V(set1_epi8)(1)), 4);
        };
        add_32<N>(V_BITS(or)(bits(q, 0, 15), fifth(0)), V_BITS(or)(bits(q, 4, 15), fifth(2)), gather_half(rows, offsetof(block, d)), x, acc);
    }
};

// 32 weights that are indices into the table of IQ4_NL
template <int N> static V_INLINE void add_32_indices(vi q, vf scale, const input_32<128> * x, vf * acc) {
    const vi table = V_BITS(xor)(repeat16(kvalues_iq4nl), V(set1_epi8)(-128));
    add_32<N>(V(shuffle_epi8)(table, bits(q, 0, 15)), V(shuffle_epi8)(table, bits(q, 4, 15)), scale, x, acc);
}

struct iq4_xs {
    using block = block_iq4_xs;
    using input = input_32<128>;

    template <int N> static V_INLINE void add(const char * const * rows, const input * x, vf * acc) {
        const vf d    = gather_half(rows, offsetof(block, d));
        const vi head = gather16(rows, 0);

        vi low  = V(srlv_epi32)(V(shuffle_epi32)(head, V_ORDER(0x55)), repeat_ints(0, 4, 8, 12));
        vi high = V(srlv_epi32)(V(shuffle_epi32)(head, V_ORDER(0x00)), repeat_ints(12, 14, 16, 18));
        for (int half = 0; half < 2; ++half) {
            const vi codes  = V_BITS(or)(V_BITS(and)(low, V(set1_epi32)(0x0F)), V_BITS(and)(high, V(set1_epi32)(0x30)));
            const vf scales = V(mul_ps)(d, V(cvtepi32_ps)(V(sub_epi32)(codes, V(set1_epi32)(32))));
            V_UNROLL
            for (int j = 0; j < 4; ++j, x += N) {
                add_32_indices<N>(gather16(rows, offsetof(block, qs) + 64*half + 16*j), V(permutevar_ps)(scales, V(set1_epi32)(j)), x, acc);
            }
            low  = V(srli_epi32)(low, 16);
            high = V(srli_epi32)(high, 8);
        }
    }
};

// the integer sums of a block of 256 weights with each of N columns
template <int N> struct block_sums {
    const input_256 * x;

    vi sums[N]   = {};
    vi minima[N] = {};

    V_INLINE vi products(int c, vi w, int at) const { return V(maddubs_epi16)(w, repeat16(x[c].qs + at)); }

    // the 16 weights from `at` on, with their 16-bit scale
    V_INLINE void add(int at, vi w, vi scale) {
        V_UNROLL
        for (int c = 0; c < N; ++c) {
            settle(sums[c] = add_products(sums[c], products(c, w, at), scale));
        }
    }

    // 32 weights below 64
    V_INLINE void add(int at, vi first, vi second, vi scale) {
        V_UNROLL
        for (int c = 0; c < N; ++c) {
            settle(sums[c] = add_products(sums[c], V(add_epi16)(products(c, first, at), products(c, second, at + 16)), scale));
        }
    }

    // the eight 16-bit minima, each for 16 weights, of one half of the block
    V_INLINE void add_minima(int half, vi mins) {
        V_UNROLL
        for (int c = 0; c < N; ++c) {
            minima[c] = add_products(minima[c], mins, repeat16(x[c].sums16 + 8*half));
        }
    }

    V_INLINE void add_to(vf * acc, vf d, vf dmin) const {
        V_UNROLL
        for (int c = 0; c < N; ++c) {
            acc[c] = x[c].add_to(acc[c], sums[c], d, minima[c], dmin);
        }
    }
};

// 16-bit word i of each lane, all over that lane
static V_INLINE vi word(vi x, int i) { return V(shuffle_epi8)(x, V(set1_epi16)((short) (0x0100 + 0x0202*i))); }

// one half of each lane's signed bytes, as 16-bit words
static V_INLINE vi words_of(vi x, int half) { return V(srai_epi16)(half ? V(unpackhi_epi8)(x, x) : V(unpacklo_epi8)(x, x), 8); }

// the 12 packed bytes of Q4_K at the end of each lane, as 8 scales and then 8 minima
static V_INLINE vi unpack_scales(vi packed) {
    const vi low  = V(srlv_epi32)(V(shuffle_epi32)(packed, V_ORDER(0xED)), repeat_ints(0, 0, 0, 4));
    const vi high = V(srli_epi32)(V(shuffle_epi32)(packed, V_ORDER(0xA5)), 2);
    return V_BITS(or)(V_BITS(and)(low,  repeat_ints(0x3F3F3F3F, 0x0F0F0F0F, 0x3F3F3F3F, 0x0F0F0F0F)),
                      V_BITS(and)(high, repeat_ints(0, 0x30303030, 0, 0x30303030)));
}

struct q2_K {
    using block = block_q2_K;
    using input = input_256;

    template <int N> static V_INLINE void add(const char * const * rows, const input * x, vf * acc) {
        const vi packed = gather16(rows, offsetof(block, scales));

        block_sums<N> s{ x };
        for (int half = 0; half < 2; ++half) {
            const vi scales = words_of(bits(packed, 0, 15), half);
            vi q[2];
            gather32(rows, offsetof(block, qs) + 32*half, q[0], q[1]);
            V_UNROLL
            for (int j = 0; j < 8; ++j) {
                s.add(128*half + 16*j, bits(q[j % 2], j/2*2, 3), word(scales, j));
            }
            s.add_minima(half, words_of(bits(packed, 4, 15), half));
        }
        s.add_to(acc, gather_half(rows, sizeof(block) - 4), gather_half(rows, sizeof(block) - 2));
    }
};

struct q3_K {
    using block = block_q3_K;
    using input = input_256;

    template <int N> static V_INLINE void add(const char * const * rows, const input * x, vf * acc) {
        const vi packed = gather16(rows, offsetof(block, scales) - 4);
        const vi low    = V(srlv_epi32)(V(shuffle_epi32)(packed, V_ORDER(0x99)), repeat_ints(0, 0, 4, 4));
        const vi top    = V(srlv_epi32)(V(shuffle_epi32)(packed, V_ORDER(0xFF)), repeat_ints(0, 2, 4, 6));
        const vi bytes  = V(sub_epi8)(V_BITS(or)(bits(low, 0, 0x0F), bits(top, -4, 0x30)), V(set1_epi8)(32));

        vi high[2];
        gather32(rows, offsetof(block, hmask), high[0], high[1]);

        block_sums<N> s{ x };
        for (int half = 0; half < 2; ++half) {
            const vi scales = words_of(bytes, half);
            vi q[2];
            gather32(rows, offsetof(block, qs) + 32*half, q[0], q[1]);
            V_UNROLL
            for (int j = 0; j < 8; ++j) {
                s.add(128*half + 16*j, V_BITS(or)(bits(q[j % 2], j/2*2, 3), bits(high[j % 2], j/2 - 2, 4)), word(scales, j));
            }
            s.add_minima(half, V(slli_epi16)(scales, 2));
            high[0] = V(srli_epi16)(high[0], 4);
            high[1] = V(srli_epi16)(high[1], 4);
        }
        const vf d = gather_half(rows, offsetof(block, d));
        s.add_to(acc, d, d);
    }
};

// Q4_K, and Q5_K, which only adds a fifth bit
template <typename B> struct q4_or_q5_K {
    using block = B;
    using input = input_256;

    static constexpr bool FIFTH = std::is_same_v<B, block_q5_K>;

    template <int N> static V_INLINE void add(const char * const * rows, const input * x, vf * acc) {
        const vi bytes  = unpack_scales(gather16(rows, 0));
        const vi scales = V(unpacklo_epi8)(bytes, V_BITS(setzero)());
        const vi mins   = V(unpackhi_epi8)(bytes, V_BITS(setzero)());

        vi high[2] = {};
        if constexpr (FIFTH) {
            gather32(rows, offsetof(block, qh), high[0], high[1]);
        }

        block_sums<N> s{ x };
        V_UNROLL
        for (int pair = 0; pair < 4; ++pair) {
            vi q[2];
            gather32(rows, offsetof(block, qs) + 32*pair, q[0], q[1]);
            V_UNROLL
            for (int j = 2*pair; j < 2*pair + 2; ++j) {
                vi w[2] = { bits(q[0], j % 2*4, 15), bits(q[1], j % 2*4, 15) };
                if constexpr (FIFTH) {
                    w[0] = V_BITS(or)(w[0], bits(high[0], j - 4, 16));
                    w[1] = V_BITS(or)(w[1], bits(high[1], j - 4, 16));
                }
                s.add(32*j, w[0], w[1], word(scales, j));
            }
        }
        V_UNROLL
        for (int c = 0; c < N; ++c) {
            s.minima[c] = V(madd_epi16)(mins, repeat16(x[c].sums32));
        }
        s.add_to(acc, gather_half(rows, 0), gather_half(rows, 2));
    }
};

using q4_K = q4_or_q5_K<block_q4_K>;
using q5_K = q4_or_q5_K<block_q5_K>;

struct q6_K {
    using block = block_q6_K;
    using input = input_256;

    template <int N> static V_INLINE void add(const char * const * rows, const input * x, vf * acc) {
        const vi bytes = gather16(rows, offsetof(block, scales));

        block_sums<N> s{ x };
        for (int half = 0; half < 2; ++half) {
            const vi scales = words_of(bytes, half);
            vi q[4], high[2];
            gather32(rows, offsetof(block, ql) + 64*half,      q[0],    q[1]);
            gather32(rows, offsetof(block, ql) + 64*half + 32, q[2],    q[3]);
            gather32(rows, offsetof(block, qh) + 32*half,      high[0], high[1]);
            V_UNROLL
            for (int j = 0; j < 8; ++j) {
                s.add(128*half + 16*j, V_BITS(or)(bits(q[j % 4], j/4*4, 15), bits(high[j % 2], j/2*2 - 4, 0x30)), word(scales, j));
            }
            s.add_minima(half, V(slli_epi16)(scales, 5));
        }
        const vf d = gather_half(rows, offsetof(block, d));
        s.add_to(acc, d, d);
    }
};

}  // namespace ggml::cpu::invariant
