#pragma once

// The widest vectors of this build, seen as LANES lanes of 16 bytes, so that one kernel serves both
// AVX2 and AVX-512.
//
// A compiler may fuse a product with the sum that follows it in one instance of a template and not in
// another. So no kernel adds a plain product to anything: it says fmadd.

#if defined(__AVX2__) && (defined(_MSC_VER) || (defined(__FMA__) && defined(__F16C__)))
#define GGML_INVARIANT_SIMD

#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ == 12
// it warns of the undefined vectors within its own AVX-512 intrinsics
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include <immintrin.h>

#include <cstdint>
#include <cstring>

#if defined(_MSC_VER) && !defined(__clang__)
#define V_INLINE __forceinline
#define V_UNROLL
#else
#define V_INLINE inline __attribute__((always_inline))
#define V_UNROLL _Pragma("GCC unroll 8")
#endif

namespace ggml::cpu::invariant {

static V_INLINE __m128i load16(const void * p) { return _mm_loadu_si128((const __m128i *) p); }
static V_INLINE __m256i load32(const void * p) { return _mm256_loadu_si256((const __m256i *) p); }

template <typename T> static V_INLINE T load_as(const void * p) {
    T value;
    memcpy(&value, p, sizeof(T));
    return value;
}

// the address may lie past the end of a tensor
static V_INLINE void prefetch(const void * p, size_t ahead) {
    _mm_prefetch((const char *) ((uintptr_t) p + ahead), _MM_HINT_T0);
}

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__)

#define V(op)      _mm512_##op
#define V_BITS(op) _mm512_##op##_si512
#define V_ORDER(n) ((_MM_PERM_ENUM) (n))

using vi = __m512i;
using vf = __m512;

constexpr int LANES = 4;

static V_INLINE vi load(const void * p)       { return _mm512_loadu_si512(p); }
static V_INLINE vi repeat(__m128i x)          { return _mm512_broadcast_i32x4(x); }
static V_INLINE vi repeat8(const void * p)    { return _mm512_set1_epi64(load_as<int64_t>(p)); }
static V_INLINE vf as_floats(vi x)            { return _mm512_castsi512_ps(x); }
static V_INLINE vf widen(__m128 x)            { return _mm512_castps128_ps512(x); }
static V_INLINE vf pick(vf x, vi index)       { return _mm512_permutexvar_ps(index, x); }
static V_INLINE vf load_halves(const void * p) { return _mm512_cvtph_ps(load32(p)); }

// the halves of the rows of one vector of 8 bytes a row, each twice
static V_INLINE vf load_halves_twice(const void * p) {
    return pick(_mm512_castps256_ps512(_mm256_cvtph_ps(load16(p))), _mm512_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7));
}

static V_INLINE vi lane_numbers() { return _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3); }

// lane i holds the 16 bytes at p[i] + at
static V_INLINE vi gather16(const char * const * p, size_t at) {
    vi x = _mm512_castsi128_si512(load16(p[0] + at));
    x = _mm512_inserti32x4(x, load16(p[1] + at), 1);
    x = _mm512_inserti32x4(x, load16(p[2] + at), 2);
    return _mm512_inserti32x4(x, load16(p[3] + at), 3);
}

// gather16 of at and of at + 16
static V_INLINE void gather32(const char * const * p, size_t at, vi & first, vi & second) {
    const vi a = _mm512_inserti64x4(_mm512_castsi256_si512(load32(p[0] + at)), load32(p[1] + at), 1);
    const vi b = _mm512_inserti64x4(_mm512_castsi256_si512(load32(p[2] + at)), load32(p[3] + at), 1);
    first  = _mm512_shuffle_i32x4(a, b, 0x88);
    second = _mm512_shuffle_i32x4(a, b, 0xDD);
}

// lane i holds the sum of the lanes of x[i]
static V_INLINE vf sum_lanes(const vf * x) {
    const vf a = _mm512_add_ps(_mm512_shuffle_f32x4(x[0], x[1], 0x88), _mm512_shuffle_f32x4(x[0], x[1], 0xDD));
    const vf b = _mm512_add_ps(_mm512_shuffle_f32x4(x[2], x[3], 0x88), _mm512_shuffle_f32x4(x[2], x[3], 0xDD));
    return _mm512_add_ps(_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xDD));
}

static V_INLINE __m256 fold_max(vf x) { return _mm256_max_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1)); }

#if defined(__AVX512VNNI__)
#define V_VNNI(op) _mm512_##op##_epi32
#endif

#else

#define V(op)      _mm256_##op
#define V_BITS(op) _mm256_##op##_si256
#define V_ORDER(n) (n)

using vi = __m256i;
using vf = __m256;

constexpr int LANES = 2;

static V_INLINE vi load(const void * p)       { return load32(p); }
static V_INLINE vi repeat(__m128i x)          { return _mm256_broadcastsi128_si256(x); }
static V_INLINE vi repeat8(const void * p)    { return _mm256_set1_epi64x(load_as<int64_t>(p)); }
static V_INLINE vf as_floats(vi x)            { return _mm256_castsi256_ps(x); }
static V_INLINE vf widen(__m128 x)            { return _mm256_castps128_ps256(x); }
static V_INLINE vf pick(vf x, vi index)       { return _mm256_permutevar8x32_ps(x, index); }
static V_INLINE vf load_halves(const void * p) { return _mm256_cvtph_ps(load16(p)); }

static V_INLINE vf load_halves_twice(const void * p) {
    const __m128i x = _mm_loadl_epi64((const __m128i *) p);
    return _mm256_cvtph_ps(_mm_unpacklo_epi16(x, x));
}

static V_INLINE vi lane_numbers() { return _mm256_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1); }

static V_INLINE vi gather16(const char * const * p, size_t at) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load16(p[0] + at)), load16(p[1] + at), 1);
}

static V_INLINE void gather32(const char * const * p, size_t at, vi & first, vi & second) {
    first  = gather16(p, at);
    second = gather16(p, at + 16);
}

static V_INLINE vf sum_lanes(const vf * x) {
    return _mm256_add_ps(_mm256_permute2f128_ps(x[0], x[1], 0x20), _mm256_permute2f128_ps(x[0], x[1], 0x31));
}

static V_INLINE __m256 fold_max(vf x) { return x; }

#if defined(__AVXVNNI__)
#define V_VNNI(op) _mm256_##op##_avx_epi32
#endif

#endif

constexpr int FLOATS = 4*LANES;

static V_INLINE vi repeat16(const void * p) { return repeat(load16(p)); }

static V_INLINE vi repeat_ints(int a, int b, int c, int d) { return repeat(_mm_setr_epi32(a, b, c, d)); }

// Makes the compiler finish x here. GCC otherwise puts off a long chain of integer sums to its end, and
// spills all the terms.
static V_INLINE void settle(vi & x) {
#if defined(__GNUC__)
    __asm__("" : "+v"(x));
#else
    (void) x;
#endif
}

// the bits of each byte that `mask` keeps, after a shift to the right (or to the left, if negative)
static V_INLINE vi bits(vi x, int shift, int mask) {
    const vi moved = shift > 0 ? V(srli_epi16)(x, shift) : shift < 0 ? V(slli_epi16)(x, -shift) : x;
    return V_BITS(and)(moved, V(set1_epi8)((char) mask));
}

// lane i holds the half at p[i] + at, four times
static V_INLINE vf gather_half(const char * const * p, size_t at) {
    uint64_t halves = 0;
    V_UNROLL
    for (int i = 0; i < LANES; ++i) {
        halves |= (uint64_t) load_as<uint16_t>(p[i] + at) << 16*i;
    }
    return pick(widen(_mm_cvtph_ps(_mm_set_epi64x(0, (int64_t) halves))), lane_numbers());
}

// sum plus the sums of neighbouring products of 16-bit x and y
static V_INLINE vi add_products(vi sum, vi x, vi y) {
#ifdef V_VNNI
    return V_VNNI(dpwssd)(sum, x, y);
#else
    return V(add_epi32)(sum, V(madd_epi16)(x, y));
#endif
}

// within each lane, float i is the sum of the four floats of x[i]
static V_INLINE vf sum_within_lanes(const vf * x) {
    const vf a = V(add_ps)(V(shuffle_ps)(x[0], x[1], 0x88), V(shuffle_ps)(x[0], x[1], 0xDD));
    const vf b = V(add_ps)(V(shuffle_ps)(x[2], x[3], 0x88), V(shuffle_ps)(x[2], x[3], 0xDD));
    return V(add_ps)(V(shuffle_ps)(a, b, 0x88), V(shuffle_ps)(a, b, 0xDD));
}

static V_INLINE float largest(__m256 x) {
    __m128 m = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    m = _mm_max_ps(m, _mm_movehl_ps(m, m));
    return _mm_cvtss_f32(_mm_max_ss(m, _mm_movehdup_ps(m)));
}

}  // namespace ggml::cpu::invariant

#endif
