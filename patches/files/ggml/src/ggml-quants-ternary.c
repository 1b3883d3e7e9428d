// Reference packing of PTQ1_0 and PQ2_0. Both hold 128 weights as (code - 1) * d.

#define GGML_COMMON_IMPL_C
#include "ggml-common.h"

#include "ggml-impl.h"
#include "ggml-quants.h"

#include <assert.h>
#include <math.h>

// codes 0..2 for one block, and its scale
static ggml_half round_block(const float * GGML_RESTRICT x, uint8_t * GGML_RESTRICT codes) {
    float d = 0.0f;
    for (int j = 0; j < QK_TERNARY; ++j) {
        d = fmaxf(d, fabsf(x[j]));
    }
    for (int j = 0; j < QK_TERNARY; ++j) {
        codes[j] = x[j] == 0.0f || 2.0f*fabsf(x[j]) < d ? 1 : x[j] < 0.0f ? 0 : 2;
    }
    return GGML_FP32_TO_FP16(d);
}

// codes[n*width + m] becomes trit n of bytes[m]; a byte is its base-3 fraction, rounded up to 256ths
static void pack_trits(const uint8_t * GGML_RESTRICT codes, uint8_t * GGML_RESTRICT bytes, int width, int trits) {
    for (int m = 0; m < width; ++m) {
        int v = 0;
        for (int n = 0; n < 5; ++n) {
            v = 3*v + (n < trits ? codes[n*width + m] : 0);
        }
        bytes[m] = (uint8_t) ((v*256 + 242) / 243);
    }
}

void quantize_row_ptq1_0_ref(const float * GGML_RESTRICT x, block_ptq1_0 * GGML_RESTRICT y, int64_t k) {
    assert(k % QK_TERNARY == 0);

    for (int64_t i = 0; i < k / QK_TERNARY; ++i) {
        uint8_t codes[QK_TERNARY];
        y[i].d = round_block(x + i*QK_TERNARY, codes);
        pack_trits(codes,       y[i].qs,      16, 5);
        pack_trits(codes +  80, y[i].qs + 16,  8, 5);
        pack_trits(codes + 120, y[i].qh,       2, 4);
    }
}

void quantize_row_pq2_0_ref(const float * GGML_RESTRICT x, block_pq2_0 * GGML_RESTRICT y, int64_t k) {
    assert(k % QK_TERNARY == 0);

    for (int64_t i = 0; i < k / QK_TERNARY; ++i) {
        uint8_t codes[QK_TERNARY];
        y[i].d = round_block(x + i*QK_TERNARY, codes);
        for (int j = 0; j < QK_TERNARY/4; ++j) {
            y[i].qs[j] = (uint8_t) (codes[4*j] | codes[4*j + 1] << 2 | codes[4*j + 2] << 4 | codes[4*j + 3] << 6);
        }
    }
}

static void scale_block(const int8_t * GGML_RESTRICT w, ggml_half d, float * GGML_RESTRICT y) {
    const float scale = GGML_FP16_TO_FP32(d);
    for (int j = 0; j < QK_TERNARY; ++j) {
        y[j] = w[j] * scale;
    }
}

void dequantize_row_ptq1_0(const block_ptq1_0 * GGML_RESTRICT x, float * GGML_RESTRICT y, int64_t k) {
    assert(k % QK_TERNARY == 0);

    for (int64_t i = 0; i < k / QK_TERNARY; ++i) {
        int8_t w[QK_TERNARY];
        unpack_block_ptq1_0(x + i, w);
        scale_block(w, x[i].d, y + i*QK_TERNARY);
    }
}

void dequantize_row_pq2_0(const block_pq2_0 * GGML_RESTRICT x, float * GGML_RESTRICT y, int64_t k) {
    assert(k % QK_TERNARY == 0);

    for (int64_t i = 0; i < k / QK_TERNARY; ++i) {
        int8_t w[QK_TERNARY];
        unpack_block_pq2_0(x + i, w);
        scale_block(w, x[i].d, y + i*QK_TERNARY);
    }
}

size_t quantize_ptq1_0(const float * GGML_RESTRICT src, void * GGML_RESTRICT dst, int64_t nrows, int64_t n_per_row, const float * imatrix) {
    GGML_UNUSED(imatrix);
    quantize_row_ptq1_0_ref(src, dst, nrows*n_per_row);
    return nrows * ggml_row_size(GGML_TYPE_PTQ1_0, n_per_row);
}

size_t quantize_pq2_0(const float * GGML_RESTRICT src, void * GGML_RESTRICT dst, int64_t nrows, int64_t n_per_row, const float * imatrix) {
    GGML_UNUSED(imatrix);
    quantize_row_pq2_0_ref(src, dst, nrows*n_per_row);
    return nrows * ggml_row_size(GGML_TYPE_PQ2_0, n_per_row);
}
