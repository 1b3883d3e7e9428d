#pragma once

// Global to shared memory in groups that can be awaited in turn; plain copies before Ampere.

#include "common.cuh"

template <int nbytes>
static __device__ __forceinline__ void async_copy(char * dst, const char * src) {
#ifdef CP_ASYNC_AVAILABLE
    const unsigned address = __cvta_generic_to_shared(dst);
    if constexpr (nbytes == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address), "l"(src) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" :: "r"(address), "l"(src), "n"(nbytes) : "memory");
    }
#else
    ggml_cuda_memcpy_1<nbytes, nbytes < 8 ? nbytes : 8>(dst, src);
#endif // CP_ASYNC_AVAILABLE
}

static __device__ __forceinline__ void async_commit() {
#ifdef CP_ASYNC_AVAILABLE
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif // CP_ASYNC_AVAILABLE
}

// waits for all of this thread's groups but the newest `pending`
template <int pending>
static __device__ __forceinline__ void async_wait() {
#ifdef CP_ASYNC_AVAILABLE
    asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");
#endif // CP_ASYNC_AVAILABLE
}
