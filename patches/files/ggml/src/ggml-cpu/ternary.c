// Dot products of PTQ1_0 and PQ2_0 rows with Q8_0 activations.

#define GGML_COMMON_IMPL_C
#include "ggml-common.h"

#include "ggml-cpu-impl.h"
#include "ggml-quants.h"
#include "quants.h"
#include "simd-mappings.h"

#include <assert.h>

#define Q8_PER_BLOCK (QK_TERNARY / QK8_0)

void quantize_row_ptq1_0(const float * GGML_RESTRICT x, void * GGML_RESTRICT y, int64_t k) {
    quantize_row_ptq1_0_ref(x, y, k);
}

void quantize_row_pq2_0(const float * GGML_RESTRICT x, void * GGML_RESTRICT y, int64_t k) {
    quantize_row_pq2_0_ref(x, y, k);
}

#if defined(__AVX2__) && defined(__FMA__)

static inline float sum_lanes(__m256 v) {
    __m128 s = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    s = _mm_add_ps(s, _mm_movehl_ps(s, s));
    return _mm_cvtss_f32(_mm_add_ss(s, _mm_movehdup_ps(s)));
}

// sums of four neighbouring products of unsigned u and signed s
static inline __m256i dot_u8_s8(__m256i u, __m256i s) {
#if defined(__AVX512VNNI__) && defined(__AVX512VL__)
    return _mm256_dpbusd_epi32(_mm256_setzero_si256(), u, s);
#elif defined(__AVXVNNI__)
    return _mm256_dpbusd_avx_epi32(_mm256_setzero_si256(), u, s);
#else
    return _mm256_madd_epi16(_mm256_maddubs_epi16(u, s), _mm256_set1_epi16(1));
#endif
}

static inline __m256 scale_of(ggml_half d) {
    return _mm256_set1_ps(GGML_CPU_FP16_TO_FP32(d));
}

static inline __m256i quants_of(const block_q8_0 * y) {
    return _mm256_loadu_si256((const __m256i *) y->qs);
}

// Trit n of byte b is the third of 0..255 in which b*3^n mod 256 lies. The bytes are offset by 128 so
// that signed comparisons find it; multiplying by an odd number keeps that offset.
#define TRIT_EDGE 42

#if defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__) && defined(__AVX512VNNI__)

// adds 64 weights times y[0..1] to acc; `powers` holds 3^n for each pair of bytes
static inline __m512 ptq1_0_add_64(__m512 acc, __m512i bytes, __m512i powers, const block_q8_0 * y) {
    const __m512i even = _mm512_mullo_epi16(bytes, powers);
    const __m512i odd  = _mm512_mullo_epi16(_mm512_and_si512(bytes, _mm512_set1_epi16(-256)), powers);
    const __m512i r    = _mm512_mask_blend_epi8(0xAAAAAAAAAAAAAAAAull, even, odd);
    const __m512i q    = _mm512_inserti64x4(_mm512_castsi256_si512(quants_of(y)), quants_of(y + 1), 1);

    __m512i p = _mm512_maskz_mov_epi8(_mm512_cmpgt_epi8_mask(r, _mm512_set1_epi8(TRIT_EDGE)), q);
    p = _mm512_mask_sub_epi8(p, _mm512_cmplt_epi8_mask(r, _mm512_set1_epi8(-TRIT_EDGE)), p, q);

    const __m512 d = _mm512_insertf32x8(_mm512_castps256_ps512(scale_of(y[0].d)), scale_of(y[1].d), 1);
    return _mm512_fmadd_ps(d, _mm512_cvtepi32_ps(_mm512_dpbusd_epi32(_mm512_setzero_si512(), _mm512_set1_epi8(1), p)), acc);
}

static float dot_ptq1_0(int nb, const block_ptq1_0 * GGML_RESTRICT x, const block_q8_0 * GGML_RESTRICT y) {
    static const int16_t powers[64] = {
         1,  1,  1,  1,  1,  1,  1,  1,  3, 3, 3, 3, 3, 3, 3, 3,  9, 9, 9, 9,  9,  9,  9,  9,  27, 27, 27, 27, 27, 27, 27, 27,
        81, 81, 81, 81, 81, 81, 81, 81,  1, 1, 1, 1, 3, 3, 3, 3,  9, 9, 9, 9, 27, 27, 27, 27,  81, 81, 81, 81,  1,  3,  9, 27,
    };
    static const int16_t pairs[64] = {
         0,  1,  2,  3,  4,  5,  6,  7,  0, 1,  2,  3, 4, 5,  6,  7,  0, 1,  2,  3, 4, 5,  6,  7,  0, 1,  2,  3,  4,  5,  6,  7,
         0,  1,  2,  3,  4,  5,  6,  7,  8, 9, 10, 11, 8, 9, 10, 11,  8, 9, 10, 11, 8, 9, 10, 11,  8, 9, 10, 11, 12, 12, 12, 12,
    };

    __m512 acc = _mm512_setzero_ps();
    for (int i = 0; i < nb; ++i, y += Q8_PER_BLOCK) {
        const __m256i packed = _mm256_maskz_loadu_epi32(0x7F, x + i);
        const __m512i bytes  = _mm512_castsi256_si512(_mm256_xor_si256(packed, _mm256_set1_epi8(-128)));

        __m512 sum = _mm512_setzero_ps();
        for (int h = 0; h < 2; ++h) {
            const __m512i spread = _mm512_permutexvar_epi16(_mm512_loadu_si512(pairs + 32*h), bytes);
            sum = ptq1_0_add_64(sum, spread, _mm512_loadu_si512(powers + 32*h), y + 2*h);
        }
        acc = _mm512_fmadd_ps(_mm512_set1_ps(GGML_CPU_FP16_TO_FP32(x[i].d)), sum, acc);
    }
    return _mm512_reduce_add_ps(acc);
}

#else

// each pair of bytes times its entry of `powers`, mod 256
static inline __m256i mul_bytes(__m256i bytes, __m256i powers) {
    const __m256i high = _mm256_set1_epi16(-256);
    return _mm256_or_si256(_mm256_andnot_si256(high, _mm256_mullo_epi16(bytes, powers)),
                           _mm256_mullo_epi16(_mm256_and_si256(bytes, high), powers));
}

static inline __m256 ptq1_0_add_32(__m256 acc, __m256i r, const block_q8_0 * y) {
    const __m256i w = _mm256_sub_epi8(_mm256_cmpgt_epi8(_mm256_set1_epi8(-TRIT_EDGE), r),
                                      _mm256_cmpgt_epi8(r, _mm256_set1_epi8(TRIT_EDGE)));
    const __m256i p = dot_u8_s8(_mm256_set1_epi8(1), _mm256_sign_epi8(quants_of(y), w));
    return _mm256_fmadd_ps(scale_of(y->d), _mm256_cvtepi32_ps(p), acc);
}

static float dot_ptq1_0(int nb, const block_ptq1_0 * GGML_RESTRICT x, const block_q8_0 * GGML_RESTRICT y) {
    const __m256i powers_0 = _mm256_setr_epi16( 1,  1,  1,  1,  1,  1,  1,  1,  3,  3,  3,  3,  3,  3,  3,  3);
    const __m256i powers_1 = _mm256_setr_epi16( 9,  9,  9,  9,  9,  9,  9,  9, 27, 27, 27, 27, 27, 27, 27, 27);
    const __m256i powers_2 = _mm256_setr_epi16(81, 81, 81, 81, 81, 81, 81, 81,  1,  1,  1,  1,  3,  3,  3,  3);
    const __m256i powers_3 = _mm256_setr_epi16( 9,  9,  9,  9, 27, 27, 27, 27, 81, 81, 81, 81,  1,  3,  9, 27);
    // positions within the block's last 16 bytes: qs[16..23] three times, then qh four times
    const __m256i tail_order = _mm256_setr_epi8(
        4, 5, 6, 7, 8, 9, 10, 11,  4,  5,  6,  7,  8,  9, 10, 11,
        4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 12, 13, 12, 13, 12, 13);
    const __m256i offset = _mm256_set1_epi8(-128);

    __m256 acc = _mm256_setzero_ps();
    for (int i = 0; i < nb; ++i, y += Q8_PER_BLOCK) {
        const __m256i head = _mm256_xor_si256(offset, _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *) x[i].qs)));
        const __m256i last = _mm256_xor_si256(offset, _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *) (x[i].qs + 12))));
        const __m256i tail = _mm256_shuffle_epi8(last, tail_order);
        const __m256i both = _mm256_permute2x128_si256(head, tail, 0x20);

        __m256 sum = _mm256_setzero_ps();
        sum = ptq1_0_add_32(sum, mul_bytes(head, powers_0), y + 0);
        sum = ptq1_0_add_32(sum, mul_bytes(head, powers_1), y + 1);
        sum = ptq1_0_add_32(sum, mul_bytes(both, powers_2), y + 2);
        sum = ptq1_0_add_32(sum, mul_bytes(tail, powers_3), y + 3);
        acc = _mm256_fmadd_ps(scale_of(x[i].d), sum, acc);
    }
    return sum_lanes(acc);
}

#endif // AVX-512

static float dot_pq2_0(int nb, const block_pq2_0 * GGML_RESTRICT x, const block_q8_0 * GGML_RESTRICT y) {
    __m256 acc = _mm256_setzero_ps();
    for (int i = 0; i < nb; ++i) {
        __m256 sum = _mm256_setzero_ps();
        for (int k = 0; k < Q8_PER_BLOCK; ++k, ++y) {
            // one packed byte to each 32-bit lane, then its four codes to the lane's four bytes
            __m256i codes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *) (x[i].qs + 8*k)));
            codes = _mm256_or_si256(codes, _mm256_slli_epi32(codes, 12));
            codes = _mm256_or_si256(codes, _mm256_slli_epi32(codes,  6));
            codes = _mm256_and_si256(codes, _mm256_set1_epi8(3));

            const __m256i q = quants_of(y);
            const __m256i p = _mm256_sub_epi32(dot_u8_s8(codes, q), dot_u8_s8(_mm256_set1_epi8(1), q));
            sum = _mm256_fmadd_ps(scale_of(y->d), _mm256_cvtepi32_ps(p), sum);
        }
        acc = _mm256_fmadd_ps(scale_of(x[i].d), sum, acc);
    }
    return sum_lanes(acc);
}

#else // portable

static inline float dot_block(const int8_t * GGML_RESTRICT w, const block_q8_0 * GGML_RESTRICT y) {
    float sum = 0.0f;
    for (int k = 0; k < Q8_PER_BLOCK; ++k) {
        int dot = 0;
        for (int j = 0; j < QK8_0; ++j) {
            dot += w[k*QK8_0 + j] * y[k].qs[j];
        }
        sum += GGML_CPU_FP16_TO_FP32(y[k].d) * dot;
    }
    return sum;
}

static float dot_ptq1_0(int nb, const block_ptq1_0 * GGML_RESTRICT x, const block_q8_0 * GGML_RESTRICT y) {
    float sum = 0.0f;
    for (int i = 0; i < nb; ++i) {
        int8_t w[QK_TERNARY];
        unpack_block_ptq1_0(x + i, w);
        sum += GGML_CPU_FP16_TO_FP32(x[i].d) * dot_block(w, y + i*Q8_PER_BLOCK);
    }
    return sum;
}

static float dot_pq2_0(int nb, const block_pq2_0 * GGML_RESTRICT x, const block_q8_0 * GGML_RESTRICT y) {
    float sum = 0.0f;
    for (int i = 0; i < nb; ++i) {
        int8_t w[QK_TERNARY];
        unpack_block_pq2_0(x + i, w);
        sum += GGML_CPU_FP16_TO_FP32(x[i].d) * dot_block(w, y + i*Q8_PER_BLOCK);
    }
    return sum;
}

#endif

void ggml_vec_dot_ptq1_0_q8_0(int n, float * GGML_RESTRICT s, size_t bs, const void * GGML_RESTRICT vx, size_t bx, const void * GGML_RESTRICT vy, size_t by, int nrc) {
    assert(n % QK_TERNARY == 0 && nrc == 1);
    GGML_UNUSED(bs);
    GGML_UNUSED(bx);
    GGML_UNUSED(by);
    GGML_UNUSED(nrc);
    *s = dot_ptq1_0(n / QK_TERNARY, vx, vy);
}

void ggml_vec_dot_pq2_0_q8_0(int n, float * GGML_RESTRICT s, size_t bs, const void * GGML_RESTRICT vx, size_t bx, const void * GGML_RESTRICT vy, size_t by, int nrc) {
    assert(n % QK_TERNARY == 0 && nrc == 1);
    GGML_UNUSED(bs);
    GGML_UNUSED(bx);
    GGML_UNUSED(by);
    GGML_UNUSED(nrc);
    *s = dot_pq2_0(n / QK_TERNARY, vx, vy);
}
