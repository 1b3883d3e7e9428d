#pragma once

// Turning the blocks of a quantized cache into operands of an f16 MMA.

#include "common.cuh"

namespace fattn_direct {

#ifdef AMPERE_MMA_AVAILABLE

static __device__ __forceinline__ uint32_t bits(half2 x) {
    return *(const uint32_t *) &x;
}

static __device__ __forceinline__ half2 halves(uint32_t x) {
    return *(const half2 *) &x;
}

// An integer n below 1024, set into the mantissa of the half 1024, reads as 1024 + n.
static __device__ __forceinline__ half2 biased(uint32_t x, uint32_t mask) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, 0x64006400, 0xEA;" : "=r"(result) : "r"(x), "r"(mask));
    return halves(result);
}

// of bytes 0 and 2
static __device__ __forceinline__ half2 low_nibbles(uint32_t x) {
    return __hsub2(biased(x, 0x000F000F), __float2half2_rn(1032.0f));
}

static __device__ __forceinline__ half2 high_nibbles(uint32_t x) {
    return __hfma2(biased(x, 0x00F000F0), __float2half2_rn(0.0625f), __float2half2_rn(-72.0f));
}

static __device__ __forceinline__ half2 signed_bytes(uint32_t x) {
    return __hsub2(biased(x ^ 0x80808080, 0x00FF00FF), __float2half2_rn(1152.0f));
}

static __device__ __forceinline__ void mma(float * c, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

#endif // AMPERE_MMA_AVAILABLE

} // namespace fattn_direct
