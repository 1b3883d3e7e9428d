#pragma once

// The quantised forms of a column of activations. Weights are unpacked to unsigned bytes, so each form
// carries the sums that take their offset out again.

#include "simd.h"

namespace ggml::cpu::invariant {

constexpr float SMALLEST_RANGE = 1e-30f; // keeps 127/range finite

static V_INLINE __m256 magnitude(__m256 x) { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), x); }

// 32 values times their factors, as bytes in order
static V_INLINE __m256i round_to_bytes(const float * x, __m256 even, __m256 odd) {
    const auto rounded = [x](int i, __m256 factor) { return _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(x + 8*i), factor)); };
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(rounded(0, even), rounded(1, odd)),
                                             _mm256_packs_epi32(rounded(2, even), rounded(3, odd)));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

static V_INLINE __m256i sums_of_4(__m256i bytes) {
    return _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes), _mm256_set1_epi16(1));
}

// 32 values for weights that are stored plus OFFSET. A kernel keeps SUMS sums for a row, and value i
// goes to sum i/4 % SUMS. Each sum is scaled apart anyway, so each gets a scale of its own.
//
// Without VNNI, two neighbouring products must fit in 16 bits. For weights of a whole byte, the scale
// therefore also bounds the sum of the two values: 255*128 fits. That spares a transfer of signs for
// every vector and column, and the finer scales pay for the range that it costs.
template <int OFFSET, int SUMS = 4> struct alignas(64) input_32 {
    static constexpr int SIZE = 32;

#ifdef V_VNNI
    static constexpr bool BOUND_PAIRS = false;
#else
    static constexpr bool BOUND_PAIRS = OFFSET > 64;
#endif

    int8_t qs[SIZE];
    float  d[4];
    float  bias[4]; // -OFFSET * d * the sum of qs

    V_INLINE void set(const float * x) {
        const auto range_of = [x](int i) {
            const __m256 a = _mm256_loadu_ps(x + 8*i);
            const __m256 b = _mm256_loadu_ps(x + 8*i + 16);
            const __m256 singles = _mm256_max_ps(magnitude(a), magnitude(b));
            if (!BOUND_PAIRS) {
                return singles;
            }
            // a sum just below 128 is at most 128 once its terms are rounded
            const __m256 pairs = magnitude(_mm256_add_ps(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD)));
            return _mm256_max_ps(singles, _mm256_mul_ps(pairs, _mm256_set1_ps(127.0f/127.99f)));
        };
        const __m256 even = range_of(0);
        const __m256 odd  = range_of(1);

        // for sums 0 2 0 2 1 3 1 3
        __m256 range = _mm256_max_ps(_mm256_unpacklo_ps(even, odd), _mm256_unpackhi_ps(even, odd));
        range = _mm256_max_ps(range, _mm256_permute_ps(range, 0x4E));
        if (SUMS == 2) {
            range = _mm256_max_ps(range, _mm256_permute_ps(range, 0xB1));
        }
        range = _mm256_max_ps(_mm256_set1_ps(SMALLEST_RANGE), range);

        const __m256  factor = _mm256_div_ps(_mm256_set1_ps(127.0f), range);
        const __m256i bytes  = round_to_bytes(x, _mm256_permute_ps(factor, 0x00), _mm256_permute_ps(factor, 0x55));
        const __m256i fours  = sums_of_4(bytes);

        __m128i sums = _mm_add_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1));
        if (SUMS == 2) {
            sums = _mm_add_epi32(sums, _mm_shuffle_epi32(sums, 0x4E));
        }
        const __m128 ranges = _mm_unpacklo_ps(_mm256_castps256_ps128(range), _mm256_extractf128_ps(range, 1));
        const __m128 scales = _mm_mul_ps(ranges, _mm_set1_ps(1.0f/127.0f));

        _mm256_store_si256((__m256i *) qs, bytes);
        _mm_store_ps(d, scales);
        _mm_store_ps(bias, _mm_mul_ps(_mm_mul_ps(scales, _mm_set1_ps(-OFFSET)), _mm_cvtepi32_ps(sums)));
    }

    // acc plus `scale` times the true products, given the integer sums of the stored weights times qs
    V_INLINE vf add_to(vf acc, vi sums, vf scale) const {
        return V(fmadd_ps)(V(fmadd_ps)(V(cvtepi32_ps)(sums), as_floats(repeat16(d)), as_floats(repeat16(bias))), scale, acc);
    }
};

// 256 values with one scale, as in Q8_K, for weights whose finer scales are integers
struct alignas(64) input_256 {
    static constexpr int SIZE = QK_K;

    int8_t  qs[SIZE];
    int16_t sums16[SIZE/16];
    int16_t sums32[SIZE/32];
    float   d;

    V_INLINE void set(const float * x) {
        __m256 ranges = _mm256_set1_ps(SMALLEST_RANGE);
        for (int i = 0; i < SIZE; i += 16) {
            ranges = _mm256_max_ps(ranges, _mm256_max_ps(magnitude(_mm256_loadu_ps(x + i)), magnitude(_mm256_loadu_ps(x + i + 8))));
        }
        const float  range  = largest(ranges);
        const __m256 factor = _mm256_set1_ps(127.0f/range);
        d = range/127.0f;

        for (int i = 0; i < SIZE; i += 128) {
            __m256i fours[4];
            V_UNROLL
            for (int j = 0; j < 4; ++j) {
                const __m256i bytes = round_to_bytes(x + i + 32*j, factor, factor);
                _mm256_store_si256((__m256i *) (qs + i + 32*j), bytes);
                fours[j] = sums_of_4(bytes);
            }
            const __m256i sums = _mm256_hadd_epi32(_mm256_hadd_epi32(fours[0], fours[1]), _mm256_hadd_epi32(fours[2], fours[3]));
            const __m128i even = _mm256_castsi256_si128(sums);
            const __m128i odd  = _mm256_extracti128_si256(sums, 1);
            const __m128i both = _mm_add_epi32(even, odd);
            _mm_store_si128((__m128i *) (sums16 + i/16), _mm_packs_epi32(_mm_unpacklo_epi32(even, odd), _mm_unpackhi_epi32(even, odd)));
            _mm_storel_epi64((__m128i *) (sums32 + i/32), _mm_packs_epi32(both, both));
        }
    }

    // acc plus the true products, given the integer sums for the weights' scales and for their minima
    V_INLINE vf add_to(vf acc, vi sums, vf scale, vi minima, vf min_scale) const {
        const vf taken = V(mul_ps)(V(cvtepi32_ps)(minima), min_scale);
        return V(fmadd_ps)(V(fmsub_ps)(V(cvtepi32_ps)(sums), scale, taken), V(set1_ps)(d), acc);
    }
};

}  // namespace ggml::cpu::invariant
