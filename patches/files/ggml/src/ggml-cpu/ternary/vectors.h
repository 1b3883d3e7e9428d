#pragma once

// What the ternary products ask of a processor. A vector has a lane for each of ROWS rows, which holds
// four bytes or one sum. A plane is a vector with one weight's code, 0 to 3, in each byte.
// The sums of up to NARROW columns stay in registers. A prefetch may lie past the end of a tensor.

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(_MSC_VER) && !defined(__clang__)
#define T_INLINE __forceinline
#define T_UNROLL
#else
#define T_INLINE inline __attribute__((always_inline))
#define T_UNROLL _Pragma("GCC unroll 16")
#endif

namespace ggml::cpu::ternary {
constexpr int PLANES = 8; // of a group, whose 32 values of the input share a scale
}

#if defined(__AVX2__) && (defined(_MSC_VER) || (defined(__FMA__) && defined(__F16C__)))
#define GGML_TERNARY_VECTORS

#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ == 12
// it warns of the undefined vectors within its own AVX-512 intrinsics
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include <immintrin.h>

namespace ggml::cpu::ternary {

static T_INLINE __m128i load_16(const char * p) { return _mm_loadu_si128((const __m128i *) p); }

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__)

#define V(op)      _mm512_##op
#define V_BITS(op) _mm512_##op##_si512

using bytes  = __m512i;
using floats = __m512;

constexpr int ROWS   = 16;
constexpr int NARROW = 4;

static T_INLINE void prefetch(uintptr_t address) { _mm_prefetch((const char *) address, _MM_HINT_T0); }

static T_INLINE bytes table(__m128i x) { return _mm512_broadcast_i32x4(x); }

static T_INLINE bytes every_fourth_row(const char * const * rows, size_t at) {
    bytes x = _mm512_castsi128_si512(load_16(rows[0] + at));
    x = _mm512_inserti32x4(x, load_16(rows[4] + at), 1);
    x = _mm512_inserti32x4(x, load_16(rows[8] + at), 2);
    return _mm512_inserti32x4(x, load_16(rows[12] + at), 3);
}

static T_INLINE floats first_f16(bytes word) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(word)); }

// the high bytes of the 16-bit numbers of a and of b, in turns
static T_INLINE bytes high_bytes(bytes a, bytes b) {
    return _mm512_mask_shuffle_epi8(b, 0x5555555555555555ull, a, table(_mm_setr_epi16(1, 3, 5, 7, 9, 11, 13, 15)));
}

#if defined(__AVX512VNNI__) && defined(__GNUC__) && !defined(__clang__)
// Given the intrinsic, GCC spends an instruction on each broadcast. Free to reorder these, it spills.
#define V_DOT_EVERY_ROW(sums, plane, x) \
    __asm__ volatile("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(plane), "m"(*(const int8_t (*)[4]) (x)))
#elif defined(__AVX512VNNI__)
#define V_DOT _mm512_dpbusd_epi32
#endif

#if defined(__AVX512VBMI__)
#define V_LOOK_UP _mm512_permutexvar_epi8
#endif

#else

#define V(op)      _mm256_##op
#define V_BITS(op) _mm256_##op##_si256

using bytes  = __m256i;
using floats = __m256;

constexpr int ROWS   = 8;
constexpr int NARROW = 1;

static T_INLINE void prefetch(uintptr_t address) { _mm_prefetch((const char *) address, _MM_HINT_T1); }

static T_INLINE bytes table(__m128i x) { return _mm256_broadcastsi128_si256(x); }

static T_INLINE bytes every_fourth_row(const char * const * rows, size_t at) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load_16(rows[0] + at)), load_16(rows[4] + at), 1);
}

static T_INLINE floats first_f16(bytes word) {
    const bytes halves = _mm256_shuffle_epi8(word, _mm256_set1_epi64x(0x0D0C090805040100));
    return _mm256_cvtph_ps(_mm_unpacklo_epi64(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

static T_INLINE bytes high_bytes(bytes a, bytes b) {
    return _mm256_blendv_epi8(_mm256_srli_epi16(a, 8), b, _mm256_set1_epi16(-256));
}

#if defined(__AVXVNNI__)
#define V_DOT _mm256_dpbusd_avx_epi32
#endif

#endif

// 16 bytes of each row, as four vectors
static T_INLINE void load_words(const char * const * rows, size_t at, bytes * words) {
    const bytes a = every_fourth_row(rows,     at), b = every_fourth_row(rows + 1, at);
    const bytes c = every_fourth_row(rows + 2, at), d = every_fourth_row(rows + 3, at);

    const bytes ab_low = V(unpacklo_epi32)(a, b), ab_high = V(unpackhi_epi32)(a, b);
    const bytes cd_low = V(unpacklo_epi32)(c, d), cd_high = V(unpackhi_epi32)(c, d);

    words[0] = V(unpacklo_epi64)(ab_low,  cd_low);
    words[1] = V(unpackhi_epi64)(ab_low,  cd_low);
    words[2] = V(unpacklo_epi64)(ab_high, cd_high);
    words[3] = V(unpackhi_epi64)(ab_high, cd_high);
}

static T_INLINE floats second_f16(bytes word) { return first_f16(V(srli_epi32)(word, 16)); }

// a word's first two bytes, each followed by nine times itself
static T_INLINE bytes with_ninefold(bytes word) {
    const bytes apart = V(shuffle_epi8)(word, table(_mm_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1)));
    return V(mullo_epi16)(apart, V(set1_epi16)(1 + (9 << 8)));
}

// A byte is a fraction whose digits in base 3 are the trits. Times 9, two of them cross into the
// byte above, where a table splits them. With longer tables three can cross at once.
static T_INLINE void trit_planes(bytes packed, bytes * planes) {
    const bytes nine = V(set1_epi16)(9);
#ifdef V_LOOK_UP
    alignas(bytes) static constexpr uint8_t DIGITS[3][sizeof(bytes)] = {
        { 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2 },
        { 0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0, 1, 1, 1, 2, 2, 2 },
        { 0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2 },
    };
    const bytes even    = V(maddubs_epi16)(packed, V(set1_epi16)(27));
    const bytes odd     = V(maddubs_epi16)(packed, V(set1_epi16)(27 << 8));
    const bytes triples = high_bytes(even, odd);
    const bytes pairs   = high_bytes(V(maddubs_epi16)(even, nine), V(maddubs_epi16)(odd, nine));
    T_UNROLL
    for (int n = 0; n < 5; ++n) {
        planes[n] = V_LOOK_UP(n < 3 ? triples : pairs, V_BITS(load)(DIGITS[n < 3 ? n : n - 2]));
    }
#else
    const bytes three  = V(set1_epi16)(3);
    const bytes first  = table(_mm_setr_epi8(0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0));
    const bytes second = table(_mm_setr_epi8(0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 0, 0, 0, 0, 0, 0));

    bytes even = V(maddubs_epi16)(packed, nine);
    bytes odd  = V(maddubs_epi16)(packed, V(set1_epi16)(9 << 8));
    T_UNROLL
    for (int n = 0; n < 4; n += 2) {
        const bytes pairs = high_bytes(even, odd);
        planes[n]     = V(shuffle_epi8)(first,  pairs);
        planes[n + 1] = V(shuffle_epi8)(second, pairs);
        even = V(maddubs_epi16)(even, n ? three : nine);
        odd  = V(maddubs_epi16)(odd,  n ? three : nine);
    }
    planes[4] = high_bytes(even, odd);
#endif
}

static T_INLINE void pair_planes(bytes packed, bytes * planes) {
    const bytes mask = V(set1_epi8)(3);
    planes[0] = V_BITS(and)(packed, mask);
    planes[1] = V_BITS(and)(V(srli_epi16)(packed, 2), mask);
    planes[2] = V_BITS(and)(V(srli_epi16)(packed, 4), mask);
    planes[3] = V_BITS(and)(V(srli_epi16)(packed, 6), mask);
}

static T_INLINE bytes for_every_row(const int8_t * x) {
    int32_t word;
    memcpy(&word, x, sizeof(word));
    return V(set1_epi32)(word);
}

// for each row, the exact sum of its codes in a group times x
static T_INLINE floats dot(const bytes * planes, const int8_t * x) {
#if defined(V_DOT_EVERY_ROW)
    bytes sums = V_BITS(setzero)();
    T_UNROLL
    for (int n = 0; n < PLANES; ++n) {
        V_DOT_EVERY_ROW(sums, planes[n], x + 4*n);
    }
    return V(cvtepi32_ps)(sums);
#elif defined(V_DOT)
    bytes sums[2] = { V_BITS(setzero)(), V_BITS(setzero)() };
    T_UNROLL
    for (int n = 0; n < PLANES; ++n) {
        sums[n%2] = V_DOT(sums[n%2], planes[n], for_every_row(x + 4*n));
    }
    return V(cvtepi32_ps)(V(add_epi32)(sums[0], sums[1]));
#else
    bytes sums = V(maddubs_epi16)(planes[0], for_every_row(x));
    T_UNROLL
    for (int n = 1; n < PLANES; ++n) {
        sums = V(add_epi16)(sums, V(maddubs_epi16)(planes[n], for_every_row(x + 4*n)));
    }
    return V(cvtepi32_ps)(V(madd_epi16)(sums, V(set1_epi16)(1)));
#endif
}

static T_INLINE floats spread(float x)                     { return V(set1_ps)(x); }
static T_INLINE floats fmadd(floats a, floats b, floats c) { return V(fmadd_ps)(a, b, c); }

}  // namespace ggml::cpu::ternary

#elif defined(__aarch64__) && defined(__ARM_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define GGML_TERNARY_VECTORS

#include <arm_neon.h>

namespace ggml::cpu::ternary {

using bytes  = uint8x16_t;
using floats = float32x4_t;

constexpr int ROWS   = 4;
constexpr int NARROW = 1;

static T_INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *) address); }

static T_INLINE void load_words(const char * const * rows, size_t at, bytes * words) {
    const auto row = [&](int r) { return vreinterpretq_u32_u8(vld1q_u8((const uint8_t *) rows[r] + at)); };

    const uint32x4x2_t even = vzipq_u32(row(0), row(2)), odd = vzipq_u32(row(1), row(3));
    T_UNROLL
    for (int h = 0; h < 2; ++h) {
        words[2*h]     = vreinterpretq_u8_u32(vzip1q_u32(even.val[h], odd.val[h]));
        words[2*h + 1] = vreinterpretq_u8_u32(vzip2q_u32(even.val[h], odd.val[h]));
    }
}

static T_INLINE floats first_f16(bytes word)  { return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(vreinterpretq_u32_u8(word)))); }
static T_INLINE floats second_f16(bytes word) { return vcvt_f32_f16(vreinterpret_f16_u16(vshrn_n_u32(vreinterpretq_u32_u8(word), 16))); }

static T_INLINE bytes with_ninefold(bytes word) {
    const uint16x8_t apart = vmovl_u8(vreinterpret_u8_u16(vmovn_u32(vreinterpretq_u32_u8(word))));
    return vreinterpretq_u8_u16(vmulq_n_u16(apart, 1 + (9 << 8)));
}

// A byte is a fraction whose digits in base 3 are the trits. The first is in the top bits of 3/4 of it.
static T_INLINE void trit_planes(bytes packed, bytes * planes) {
    T_UNROLL
    for (int n = 0; n < 5; ++n) {
        planes[n] = vshrq_n_u8(vhaddq_u8(packed, vshrq_n_u8(packed, 1)), 6);
        packed    = vmulq_u8(packed, vdupq_n_u8(3));
    }
}

static T_INLINE void pair_planes(bytes packed, bytes * planes) {
    const bytes mask = vdupq_n_u8(3);
    planes[0] = vandq_u8(packed, mask);
    planes[1] = vandq_u8(vshrq_n_u8(packed, 2), mask);
    planes[2] = vandq_u8(vshrq_n_u8(packed, 4), mask);
    planes[3] = vshrq_n_u8(packed, 6);
}

static T_INLINE floats dot(const bytes * planes, const int8_t * x) {
    int32x4_t even = vdupq_n_s32(0), odd = even;
    T_UNROLL
    for (int n = 0; n < PLANES; n += 2) {
        const int8x8_t words = vld1_s8(x + 4*n);
        even = vdotq_lane_s32(even, vreinterpretq_s8_u8(planes[n]),     words, 0);
        odd  = vdotq_lane_s32(odd,  vreinterpretq_s8_u8(planes[n + 1]), words, 1);
    }
    return vcvtq_f32_s32(vaddq_s32(even, odd));
}

static T_INLINE floats spread(float x)                     { return vdupq_n_f32(x); }
static T_INLINE floats fmadd(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }

}  // namespace ggml::cpu::ternary

#endif
