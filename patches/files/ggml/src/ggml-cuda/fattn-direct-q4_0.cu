#include "fattn-direct-kernel.cuh"

template void fattn_direct_cuda<GGML_TYPE_Q4_0>(const fattn_direct_args & args, int head_size, cudaStream_t stream);
