#pragma once

// PTQ1_0 and PQ2_0 in their natural order, for row lookups and for hardware without int8 tensor cores.

#include "common.cuh"

// the codes of weights 4i to 4i + 3, one per byte; a code is the weight plus 1
static __device__ __forceinline__ uint32_t ternary_codes(const block_ptq1_0 & block, int i) {
    const auto power = [](int n) { return (uint32_t) (0x511B090301ull >> 8*n) & 0xFF; };
    const auto trits = [](uint32_t pairs) { return 3*(pairs & 0x00FF00FF) & 0x03000300; };

    uint32_t word, even, odd;
    if (i < 30) {
        const int n = i < 20 ? i/4 : (i - 20)/2;
        word = ((const uint32_t *) block.qs)[i < 20 ? i%4 : 4 + i%2];
        even = (word      & 0x00FF00FF)*power(n);
        odd  = (word >> 8 & 0x00FF00FF)*power(n);
    } else {
        word = 0x00030001*power(2*(i - 30)); // trits n and n + 1 of the same byte
        even = block.qh[0]*word;
        odd  = block.qh[1]*word;
    }
    return trits(even) >> 8 | trits(odd);
}

static __device__ __forceinline__ uint32_t ternary_codes(const block_pq2_0 & block, int i) {
    const uint32_t spread = block.qs[i] | block.qs[i] << 12;
    return (spread | spread << 6) & 0x03030303;
}

template <typename block_t>
static __device__ __forceinline__ void dequantize_ternary(const void * vx, const int64_t ib, const int iqs, float2 & v) {
    const block_t & block = ((const block_t *) vx)[ib];
    const uint32_t  codes = ternary_codes(block, iqs/4) >> 8*(iqs%4);
    const float     d     = block.d;

    v.x = ((int) (codes      & 3) - 1)*d;
    v.y = ((int) (codes >> 8 & 3) - 1)*d;
}

// iqs selects 32 of the block's weights
template <typename block_t>
static __device__ __forceinline__ float vec_dot_ternary_q8_1(
        const void * __restrict__ vbq, const block_q8_1 * __restrict__ bq8_1, const int & kbx, const int & iqs) {
    const block_t & block = ((const block_t *) vbq)[kbx];

    int sum = 0;
#pragma unroll
    for (int i = 0; i < QI8_1; ++i) {
        const int weights = (ternary_codes(block, iqs*QI8_1 + i) + 0x7F7F7F7F) ^ 0x80808080;
        sum = ggml_cuda_dp4a(weights, ((const int *) bq8_1[iqs].qs)[i], sum);
    }
    return __half2float(block.d)*__low2float(bq8_1[iqs].ds)*sum;
}
