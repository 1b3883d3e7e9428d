// Preloaded into a CUDA program, this holds it to 24 of the card's multiprocessors, so that
// arithmetic is as scarce as on a small card. The card's settings are left alone.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define SHARE 24

// The headers rename some functions by version, so a name is expanded before it is quoted.
#define QUOTED(name) #name
#define FROM(library, name) ((__typeof__(&name)) dlsym(library, QUOTED(name)))
#define DRIVER(name, ...) require(FROM(dlopen("libcuda.so.1", RTLD_NOW), name)(__VA_ARGS__), #name)

int cublasSetSmCountTarget(void * handle, int count);

// RTLD_NEXT would not find a library that Python has loaded for its bindings.
static void * toolkit(const char * name) {
    char file[64];
    snprintf(file, sizeof(file), "lib%s.so.%d", name, CUDART_VERSION / 1000);
    return dlopen(file, RTLD_NOW);
}

static void require(CUresult result, const char * what) {
    if (result != CUDA_SUCCESS) {
        fprintf(stderr, "small card: error %d from %s\n", result, what);
        exit(EXIT_FAILURE);
    }
}

// Work reaches the card through streams, and these all belong to one green context.
cudaError_t cudaStreamCreateWithFlags(cudaStream_t * stream, unsigned int flags) {
    static CUgreenCtx context;
    if (context == NULL) {
        CUdevResource card, share;
        CUdevResourceDesc descriptor;
        unsigned int shares = 1;
        DRIVER(cuInit, 0);
        DRIVER(cuDeviceGetDevResource, 0, &card, CU_DEV_RESOURCE_TYPE_SM);
        DRIVER(cuDevSmResourceSplitByCount, &share, &shares, &card, NULL, 0, SHARE);
        require(share.sm.smCount == SHARE ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED, "the split");
        DRIVER(cuDevResourceGenerateDesc, &descriptor, &share, 1);
        DRIVER(cuGreenCtxCreate, &context, descriptor, 0, CU_GREEN_CTX_DEFAULT_STREAM);
    }
    DRIVER(cuGreenCtxStreamCreate, stream, context, CU_STREAM_NON_BLOCKING, 0);
    return cudaSuccess;
}

// Kernels and cuBLAS size their grids by this count.
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp * found, int device) {
    const cudaError_t result = FROM(toolkit("cudart"), cudaGetDeviceProperties)(found, device);
    found->multiProcessorCount = SHARE;
    return result;
}

int cublasCreate_v2(void ** handle) {
    const int result = FROM(toolkit("cublas"), cublasCreate_v2)(handle);
    return result != 0 ? result : FROM(toolkit("cublas"), cublasSetSmCountTarget)(*handle, SHARE);
}
