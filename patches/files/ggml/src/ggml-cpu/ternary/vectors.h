#pragma once

// What the ternary products ask of a processor. A vector holds 32 bytes, or 8 sums, of each of
// VECTOR_ROWS rows. A plane is a vector with one weight's code, 0 to 3, in each byte.

#include "ggml-cpu-impl.h"
#include "simd-mappings.h"

#include <cstdint>

#if defined(_MSC_VER) && !defined(__clang__)
#define T_INLINE __forceinline
#define T_UNROLL
#else
#define T_INLINE inline __attribute__((always_inline))
#define T_UNROLL _Pragma("GCC unroll 8")
#endif

#if defined(__AVX2__) && (defined(_MSC_VER) || defined(__FMA__))
#define GGML_TERNARY_VECTORS

#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ == 12
// it warns of the undefined vectors within its own AVX-512 intrinsics
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include <immintrin.h>

namespace ggml::cpu::ternary {

static T_INLINE __m256i load_32(const void * p) { return _mm256_loadu_si256((const __m256i *) p); }

// the address may lie past the end of a tensor
static T_INLINE void prefetch(uintptr_t address) { _mm_prefetch((const char *) address, _MM_HINT_T1); }

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__)

#define V(op)      _mm512_##op
#define V_BITS(op) _mm512_##op##_si512

using bytes  = __m512i;
using floats = __m512;

constexpr int VECTOR_ROWS = 2, VECTORS = 2, MAX_COLUMNS = 6;

static T_INLINE bytes  for_rows(const int8_t * p) { return _mm512_broadcast_i64x4(load_32(p)); }
static T_INLINE floats for_rows(const float * p)  { return _mm512_broadcast_f32x8(_mm256_loadu_ps(p)); }
static T_INLINE bytes  table(__m128i x)           { return _mm512_broadcast_i32x4(x); }

static T_INLINE bytes rows_32(const char * const * rows, size_t at) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(load_32(rows[0] + at)), load_32(rows[1] + at), 1);
}

static T_INLINE bytes rows_28(const char * const * rows, size_t at) {
    return _mm512_mask_loadu_epi32(_mm512_maskz_loadu_epi32(0x007F, rows[0] + at), 0x7F00, (const void *) ((uintptr_t) rows[1] + at - 32));
}

static T_INLINE floats spread(const float * x) {
    return _mm512_mask_broadcastss_ps(_mm512_set1_ps(x[0]), 0xFF00, _mm_set_ss(x[1]));
}

// the high bytes of the words of a and of b, in turns
static T_INLINE bytes high_bytes(bytes a, bytes b) {
    return _mm512_mask_shuffle_epi8(b, 0x5555555555555555ull, a, table(_mm_setr_epi16(1, 3, 5, 7, 9, 11, 13, 15)));
}

#if defined(__AVX512VNNI__)
#define V_DOT _mm512_dpbusd_epi32
#endif

#else

#define V(op)      _mm256_##op
#define V_BITS(op) _mm256_##op##_si256

using bytes  = __m256i;
using floats = __m256;

constexpr int VECTOR_ROWS = 1, VECTORS = 1, MAX_COLUMNS = 8;

static T_INLINE bytes  for_rows(const int8_t * p) { return load_32(p); }
static T_INLINE floats for_rows(const float * p)  { return _mm256_loadu_ps(p); }
static T_INLINE bytes  table(__m128i x)           { return _mm256_broadcastsi128_si256(x); }
static T_INLINE floats spread(const float * x)    { return _mm256_set1_ps(x[0]); }

static T_INLINE bytes rows_32(const char * const * rows, size_t at) { return load_32(rows[0] + at); }

static T_INLINE bytes rows_28(const char * const * rows, size_t at) {
    return _mm256_maskload_epi32((const int *) (rows[0] + at), _mm256_setr_epi32(-1, -1, -1, -1, -1, -1, -1, 0));
}

static T_INLINE bytes high_bytes(bytes a, bytes b) {
    return _mm256_or_si256(_mm256_srli_epi16(a, 8), _mm256_and_si256(b, _mm256_set1_epi16(-256)));
}

#if defined(__AVXVNNI__)
#define V_DOT _mm256_dpbusd_avx_epi32
#endif

#endif

// A byte is a fraction whose digits in base 3 are the trits. Times 9, two of them cross into the
// byte above, where a table splits them.
static T_INLINE void trit_planes(bytes packed, bytes * planes) {
    const bytes nine   = V(set1_epi16)(9);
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
}

static T_INLINE void pair_planes(bytes packed, bytes * planes) {
    const bytes mask = V(set1_epi8)(3);
    planes[0] = V_BITS(and)(packed, mask);
    planes[1] = V_BITS(and)(V(srli_epi16)(packed, 2), mask);
    planes[2] = V_BITS(and)(V(srli_epi16)(packed, 4), mask);
    planes[3] = V_BITS(and)(V(srli_epi16)(packed, 6), mask);
}

// for each four bytes, the exact sum of their products in all the planes
template <int PLANES> static T_INLINE floats dot(const bytes * planes, const bytes * x) {
#ifdef V_DOT
    bytes sums = V_BITS(setzero)();
    T_UNROLL
    for (int n = 0; n < PLANES; ++n) {
        sums = V_DOT(sums, planes[n], x[n]);
    }
    return V(cvtepi32_ps)(sums);
#else
    bytes sums = V(maddubs_epi16)(planes[0], x[0]);
    T_UNROLL
    for (int n = 1; n < PLANES; ++n) {
        sums = V(add_epi16)(sums, V(maddubs_epi16)(planes[n], x[n]));
    }
    return V(cvtepi32_ps)(V(madd_epi16)(sums, V(set1_epi16)(1)));
#endif
}

static T_INLINE floats fmadd(floats a, floats b, floats c) { return V(fmadd_ps)(a, b, c); }
static T_INLINE void   store(float * p, floats x)          { V(storeu_ps)(p, x); }

}  // namespace ggml::cpu::ternary

#elif defined(__aarch64__) && defined(__ARM_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define GGML_TERNARY_VECTORS

#include <arm_neon.h>

namespace ggml::cpu::ternary {

using bytes  = uint8x16x2_t;
using floats = float32x4x2_t;

constexpr int VECTOR_ROWS = 1, VECTORS = 1, MAX_COLUMNS = 8;

static T_INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *) address); }

static T_INLINE bytes load_32(const void * p) { return {{ vld1q_u8((const uint8_t *) p), vld1q_u8((const uint8_t *) p + 16) }}; }

static T_INLINE bytes  for_rows(const int8_t * p) { return load_32(p); }
static T_INLINE floats for_rows(const float * p)  { return {{ vld1q_f32(p), vld1q_f32(p + 4) }}; }
static T_INLINE floats spread(const float * x)    { return {{ vdupq_n_f32(x[0]), vdupq_n_f32(x[0]) }}; }

static T_INLINE bytes rows_32(const char * const * rows, size_t at) { return load_32(rows[0] + at); }

static T_INLINE bytes rows_28(const char * const * rows, size_t at) {
    const uint8_t * p = (const uint8_t *) rows[0] + at;
    return {{ vld1q_u8(p), vextq_u8(vld1q_u8(p + 12), vdupq_n_u8(0), 4) }};
}

// A byte is a fraction whose digits in base 3 are the trits. The first is in the top bits of 3/4 of it.
static T_INLINE void trit_planes(bytes packed, bytes * planes) {
    T_UNROLL
    for (int n = 0; n < 5; ++n) {
        T_UNROLL
        for (int h = 0; h < 2; ++h) {
            planes[n].val[h] = vshrq_n_u8(vhaddq_u8(packed.val[h], vshrq_n_u8(packed.val[h], 1)), 6);
            packed.val[h]    = vmulq_u8(packed.val[h], vdupq_n_u8(3));
        }
    }
}

static T_INLINE void pair_planes(bytes packed, bytes * planes) {
    const uint8x16_t mask = vdupq_n_u8(3);
    T_UNROLL
    for (int h = 0; h < 2; ++h) {
        planes[0].val[h] = vandq_u8(packed.val[h], mask);
        planes[1].val[h] = vandq_u8(vshrq_n_u8(packed.val[h], 2), mask);
        planes[2].val[h] = vandq_u8(vshrq_n_u8(packed.val[h], 4), mask);
        planes[3].val[h] = vshrq_n_u8(packed.val[h], 6);
    }
}

template <int PLANES> static T_INLINE floats dot(const bytes * planes, const bytes * x) {
    floats result;
    T_UNROLL
    for (int h = 0; h < 2; ++h) {
        int32x4_t sums = vdupq_n_s32(0);
        T_UNROLL
        for (int n = 0; n < PLANES; ++n) {
            sums = vdotq_s32(sums, vreinterpretq_s8_u8(planes[n].val[h]), vreinterpretq_s8_u8(x[n].val[h]));
        }
        result.val[h] = vcvtq_f32_s32(sums);
    }
    return result;
}

static T_INLINE floats fmadd(floats a, floats b, floats c) {
    return {{ vfmaq_f32(c.val[0], a.val[0], b.val[0]), vfmaq_f32(c.val[1], a.val[1], b.val[1]) }};
}

static T_INLINE void store(float * p, floats x) {
    vst1q_f32(p,     x.val[0]);
    vst1q_f32(p + 4, x.val[1]);
}

}  // namespace ggml::cpu::ternary

#endif
