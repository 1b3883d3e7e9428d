#pragma once

// How each weight type unpacks into the operand of an int8 MMA.
//
// A format reads a unit, which is 256 weights of one row, or 8 groups of 32. Four lanes share the row.
// codes(s, h) gives lane t the weights 4t to 4t + 3 of half h of group s, as signed bytes. A weight is
// factor() * scale(s, h) * code - min_factor() * min. mins(i) is the min of the unit's half-group 4t + i.

#include "common.cuh"
#include "vecdotq.cuh"

namespace mmv_mma {

constexpr uint32_t each_byte = 0x01010101;

template <typename block_t, int block_values, int alignment_>
struct format_base {
    static constexpr int  unit_bytes  = QK_K/block_values*sizeof(block_t);
    static constexpr int  alignment   = alignment_;
    static constexpr bool ragged      = block_values < QK_K; // a row can end inside a unit
    static constexpr bool has_mins    = false;
    static constexpr bool half_scales = false;               // scale(s, h) depends on h

    const block_t * block;
    int             t;

    static __device__ __forceinline__ uint32_t word(const void * bytes, int i) {
        return alignment >= 4 ? get_int_b4(bytes, i) : get_int_b2(bytes, i);
    }

    // this lane's share of half h of 32 bytes
    __device__ __forceinline__ uint32_t share(const void * bytes, int h) const {
        return word((const char *) bytes + 16*h, t);
    }

    static __device__ __forceinline__ int byte(uint32_t x, int i) {
        return __byte_perm(x, 0, 0x4440 + i);
    }

    // moves bit `from` to bit `to`, and its neighbours with it
    static __device__ __forceinline__ uint32_t moved(uint32_t x, int from, int to) {
        return from > to ? x >> (from - to) : x << (to - from);
    }
};

template <ggml_type type>
struct format;

template <>
struct format<GGML_TYPE_Q8_0> : format_base<block_q8_0, QK8_0, 2> {
    __device__ __forceinline__ uint32_t codes(int s, int h) const { return share(block[s].qs, h); }
    __device__ __forceinline__ float    scale(int s, int)   const { return __half2float(block[s].d); }
    __device__ __forceinline__ float    factor()            const { return 1.0f; }
};

// A nibble at the top of a byte, with its high bit flipped, is 16*(nibble - 8).
template <>
struct format<GGML_TYPE_Q4_0> : format_base<block_q4_0, QK4_0, 2> {
    __device__ __forceinline__ uint32_t codes(int s, int h) const {
        return (moved(share(block[s].qs, 0), 4*h, 4) & 0xF0*each_byte) ^ 0x80*each_byte;
    }
    __device__ __forceinline__ float scale(int s, int) const { return __half2float(block[s].d); }
    __device__ __forceinline__ float factor()          const { return 1.0f/16; }
};

// Two bits times a scale of four still fit a byte, so the codes carry the scale.
template <>
struct format<GGML_TYPE_Q2_K> : format_base<block_q2_K, QK_K, 4> {
    static constexpr bool has_mins = true;

    __device__ __forceinline__ uint32_t codes(int s, int h) const {
        const uint32_t scales = word(block->scales, s/2) & 0x0F*each_byte;
        return (share(block->qs + s/4*32, h) >> s%4*2 & 3*each_byte)*byte(scales, s%2*2 + h);
    }
    __device__ __forceinline__ int   scale(int, int) const { return 1; }
    __device__ __forceinline__ float factor()        const { return __low2float(block->dm); }
    __device__ __forceinline__ int   mins(int i)     const { return word(block->scales, t) >> (8*i + 4) & 15; }
    __device__ __forceinline__ float min_factor()    const { return __high2float(block->dm); }
};

// Here too, but (q - 4)*(scale - 32) reaches 128, so the codes hold its negative. Adding 128 to each byte
// keeps one from borrowing from the next.
template <>
struct format<GGML_TYPE_Q3_K> : format_base<block_q3_K, QK_K, 2> {
    __device__ __forceinline__ uint32_t codes(int s, int h) const {
        const uint32_t scales = (word(block->scales, s/2%2) >> s/4*4 & 0x0F*each_byte) |
                                (moved(word(block->scales, 2), s/2*2, 4) & 0x30*each_byte);
        const uint32_t q = (share(block->qs + s/4*32, h) >> s%4*2 & 3*each_byte) | (moved(share(block->hmask, h), s, 2) & 4*each_byte);
        return ((q - 4*each_byte)*(32 - byte(scales, s%2*2 + h)) + 0x80*each_byte) ^ 0x80*each_byte;
    }
    __device__ __forceinline__ int   scale(int, int) const { return 1; }
    __device__ __forceinline__ float factor()        const { return -__half2float(block->d); }
};

template <typename block_t>
struct format_q45_K : format_base<block_t, QK_K, 16> {
    static constexpr bool has_mins = true;

    // dm, and 12 bytes that hold 8 scales and 8 mins of 6 bits
    __device__ __forceinline__ uint4 header() const { return *(const uint4 *) this->block; }

    static __device__ __forceinline__ uint32_t six_bits(bool last_four, uint32_t first, uint32_t nibbles) {
        return last_four ? (nibbles & 0x0F*each_byte) | (first >> 2 & 0x30*each_byte) : first & 0x3F*each_byte;
    }
    __device__ __forceinline__ uint32_t nibbles(int s, int h) const {
        return this->share(this->block->qs + s/2*32, h) >> s%2*4 & 0x0F*each_byte;
    }
    __device__ __forceinline__ int scale(int s, int) const {
        return this->byte(six_bits(s >= 4, header().y, header().w), s%4);
    }
    __device__ __forceinline__ int mins(int i) const {
        return this->byte(six_bits(this->t >= 2, header().z, header().w >> 4), this->t%2*2 + i/2);
    }
    __device__ __forceinline__ float factor()     const { return __half2float(__ushort_as_half(header().x & 0xFFFF)); }
    __device__ __forceinline__ float min_factor() const { return __half2float(__ushort_as_half(header().x >> 16)); }
};

template <>
struct format<GGML_TYPE_Q4_K> : format_q45_K<block_q4_K> {
    __device__ __forceinline__ uint32_t codes(int s, int h) const { return nibbles(s, h); }
};

template <>
struct format<GGML_TYPE_Q5_K> : format_q45_K<block_q5_K> {
    __device__ __forceinline__ uint32_t codes(int s, int h) const {
        return nibbles(s, h) | (moved(share(block->qh, h), s, 4) & 0x10*each_byte);
    }
};

// Six bits at the top of a byte, with the high one flipped, are 4*(q - 32).
template <>
struct format<GGML_TYPE_Q6_K> : format_base<block_q6_K, QK_K, 2> {
    static constexpr bool half_scales = true;

    __device__ __forceinline__ uint32_t codes(int s, int h) const {
        const uint32_t low  = share(block->ql + s/4*64 + s%2*32, h);
        const uint32_t high = share(block->qh + s/4*32, h) ^ 0xAA*each_byte;
        return (moved(low, s/2%2*4, 2) & 0x3C*each_byte) | (moved(high, s%4*2, 6) & 0xC0*each_byte);
    }
    __device__ __forceinline__ int   scale(int s, int h) const { return (int8_t) (((const uint16_t *) block->scales)[s] >> 8*h); }
    __device__ __forceinline__ float factor()            const { return __fmul_rn(__half2float(block->d), 0.25f); }
};

template <>
struct format<GGML_TYPE_IQ4_XS> : format_base<block_iq4_xs, QK_K, 8> {
    __device__ __forceinline__ uint32_t codes(int s, int h) const {
        const int2 both = get_int_from_table_16(share(block->qs + 16*s, 0), kvalues_iq4nl);
        return h ? both.y : both.x;
    }
    __device__ __forceinline__ int scale(int s, int) const {
        // those of the even or of the odd groups, a byte each
        const uint32_t low  = word(block->scales_l, 0) >> s%2*4 & 0x0F*each_byte;
        const uint32_t high = block->scales_h >> s%2*2;
        const uint32_t top  = __byte_perm(high << 4, high, 0x5140) & 0x30*each_byte;
        return byte(low | top, s/2) - 32;
    }
    __device__ __forceinline__ float factor() const { return __half2float(block->d); }
};

} // namespace mmv_mma
