// Shares a ternary product among the threads.

#include "ternary.h"
#include "kernel.h"

#include "ggml-cpu-impl.h"
#include "ggml-cpu.h"

#ifdef GGML_TERNARY_VECTORS

namespace ggml::cpu::ternary {
namespace {

constexpr size_t LINE        = 64;
constexpr size_t PANEL_BYTES = 192 << 10; // of weights, which stay in the second cache while the columns pass

bool covers(const ggml_tensor * dst) {
    const ggml_tensor * src0 = dst->src[0];
    const ggml_tensor * src1 = dst->src[1];

    return (src0->type == GGML_TYPE_PTQ1_0 || src0->type == GGML_TYPE_PQ2_0) && !ggml_is_empty(src0) &&
           src0->nb[0] == ggml_type_size(src0->type) && src1->type == GGML_TYPE_F32 && src1->nb[0] == sizeof(float) &&
           dst->type == GGML_TYPE_F32 && ggml_is_contiguous(dst);
}

template <typename F> size_t work_size(const ggml_tensor * dst) {
    return sizeof(input<F>)*(ggml_nelements(dst->src[1])/QK_TERNARY) + LINE;
}

template <typename F> void mul_mat(const ggml_compute_params * params, ggml_tensor * dst) {
    const ggml_tensor * src0 = dst->src[0];
    const ggml_tensor * src1 = dst->src[1];

    GGML_TENSOR_BINARY_OP_LOCALS
    GGML_ASSERT(params->wsize >= work_size<F>(dst));

    const int ith = params->ith;
    const int nth = params->nth;

    // The columns of a slice meet the same matrix. They are cut into passes of nearly equal width.
    const int64_t blocks  = ne00/QK_TERNARY;
    const int64_t slices  = ne02*ne03 == 1 ? 1 : ne12*ne13;
    const int64_t columns = ne11*ne12*ne13/slices;
    const int64_t passes  = (columns + MAX_COLUMNS - 1)/MAX_COLUMNS;

    const auto first_column = [&](int64_t pass) { return pass/passes*columns + pass%passes*columns/passes; };

    input<F> * inputs = (input<F> *) GGML_PAD((uintptr_t) params->wdata, LINE);

    const int64_t tasks = slices*passes*blocks;
    for (int64_t task = tasks*ith/nth; task < tasks*(ith + 1)/nth; ++task) {
        const int64_t block = task%blocks;
        const int64_t first = first_column(task/blocks);
        const int64_t width = first_column(task/blocks + 1) - first;
        for (int64_t c = first; c < first + width; ++c) {
            const char * column = (const char *) src1->data + c%ne11*nb11 + c/ne11%ne12*nb12 + c/(ne11*ne12)*nb13;
            inputs[first*blocks + block*width + c - first].set((const float *) column + block*QK_TERNARY);
        }
    }
    if (ith == 0) {
        ggml_threadpool_chunk_set(params->threadpool, nth);
    }
    ggml_barrier(params->threadpool);

    // Threads take turns, since some may be slower. One pass needs no cache, and streams better in long panels.
    const int64_t groups = (ne01 + ROWS - 1)/ROWS;
    const int64_t turns  = std::clamp<int64_t>(ne01*nb01/(nth*PANEL_BYTES) + 1, 1, passes == 1 ? 8 : groups);
    const int64_t panels = std::min(groups, nth*turns);

    // Those panels shrink with each turn, so that no thread waits long for the last.
    const auto before = [&](int64_t panel) {
        const int64_t turn = panel/nth;
        return passes > 1 ? panel : panel*(turns - turn) + nth*turn*(turn + 1)/2;
    };

    for (int64_t task = ith; task < slices*panels; task = ggml_threadpool_chunk_add(params->threadpool, 1)) {
        const int64_t slice = task/panels;
        const int64_t begin = ROWS*(groups*before(task%panels)/before(panels));
        const int64_t end   = std::min(ROWS*(groups*before(task%panels + 1)/before(panels)), ne01);

        const char * matrix = (const char *) src0->data + slice%ne12/(ne12/ne02)*nb02 + slice/ne12/(ne13/ne03)*nb03;
        for (int64_t pass = slice*passes; pass < (slice + 1)*passes; ++pass) {
            const int64_t first = first_column(pass);
            const panel   p     = {
                /*.weights    =*/ matrix + begin*nb01,
                /*.row_bytes  =*/ nb01,
                /*.rows       =*/ end - begin,
                /*.blocks     =*/ blocks,
                /*.inputs     =*/ inputs + first*blocks,
                /*.dst        =*/ (float *) dst->data + first*ne0 + begin,
                /*.dst_stride =*/ (size_t) ne0,
            };
            multiply<F>(p, (int) (first_column(pass + 1) - first));
        }
    }
}

}  // namespace
}  // namespace ggml::cpu::ternary

size_t ggml_ternary_mul_mat_work_size(const ggml_tensor * dst) {
    using namespace ggml::cpu::ternary;

    return !covers(dst) ? 0 : dst->src[0]->type == GGML_TYPE_PTQ1_0 ? work_size<ptq1_0>(dst) : work_size<pq2_0>(dst);
}

bool ggml_ternary_mul_mat(const ggml_compute_params * params, ggml_tensor * dst) {
    using namespace ggml::cpu::ternary;

    if (params->use_ref || !covers(dst)) {
        return false;
    }
    (dst->src[0]->type == GGML_TYPE_PTQ1_0 ? mul_mat<ptq1_0> : mul_mat<pq2_0>)(params, dst);
    return true;
}

#else

size_t ggml_ternary_mul_mat_work_size(const ggml_tensor *) { return 0; }

bool ggml_ternary_mul_mat(const ggml_compute_params *, ggml_tensor *) { return false; }

#endif
