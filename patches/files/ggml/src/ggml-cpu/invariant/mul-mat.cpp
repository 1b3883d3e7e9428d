// Products of quantised weights with a small batch of columns, which read the weights once.

#define GGML_COMMON_DECL_CPP
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

#include "invariant.h"
#include "simd.h"

#include "ggml-backend-impl.h"
#include "ggml-cpu-impl.h"
#include "ggml-cpu.h"
#include "ggml-invariant.h"
#include "repack.h"

#ifdef GGML_INVARIANT_SIMD

#include "repacked.h"
#include "weights.h"

#include <algorithm>

namespace ggml::cpu::invariant {
namespace {

constexpr int    MAX_COLUMNS = 4;       // of one pass over a row; more would not fit in the registers
constexpr size_t LINE        = 64;
constexpr size_t AHEAD       = 1024;    // how far the prefetches lead each stream of weights
constexpr size_t CHUNK_BYTES = 1 << 20; // of weights, when threads take turns

// one matrix of weights, times `columns` columns
struct product {
    const char * weights;
    size_t       row_bytes;
    int64_t      length; // of a row
    int          columns;
    const char * src;
    size_t       src_stride;
    void *       inputs; // the thread's own copy of src, quantised: by pass, then position, then column
    float *      dst;
    size_t       dst_stride; // in floats
};

template <typename input> void quantize(const product & p) {
    input * out = (input *) p.inputs;
    for (int first = 0; first < p.columns; first += MAX_COLUMNS) {
        const int last = std::min(first + MAX_COLUMNS, p.columns);
        for (int64_t at = 0; at < p.length; at += input::SIZE) {
            for (int c = first; c < last; ++c) {
                (out++)->set((const float *) (p.src + c*p.src_stride) + at);
            }
        }
    }
}

// Rows as a file has them. A range of rows is cut into a part for each lane, so that every lane reads
// one unbroken stream. A block spans INPUTS inputs.
template <typename K, int INPUTS = 1> struct plain_rows {
    using input = typename K::input;

    static constexpr int GROUP = LANES;

    // computes row `step` of each part
    template <int N> static void pass(const product & p, int64_t begin, int64_t end, int64_t step, int column) {
        constexpr size_t BYTES = sizeof(typename K::block);

        const int64_t part = (end - begin + LANES - 1)/LANES;

        int64_t      index[LANES];
        const char * rows[LANES];
        V_UNROLL
        for (int i = 0; i < LANES; ++i) {
            index[i] = std::min(begin + i*part + step, end - 1); // spare lanes repeat the last row
            rows[i]  = p.weights + index[i]*p.row_bytes;
        }

        vf acc[MAX_COLUMNS] = {};

        const input * x = (const input *) p.inputs + column*(p.length/input::SIZE);
        for (const input * last = x + N*(p.length/input::SIZE); x < last; x += N*INPUTS) {
            K::template add<N>(rows, x, acc);
            V_UNROLL
            for (int i = 0; i < LANES; ++i) {
                V_UNROLL
                for (size_t at = 0; at < BYTES; at += LINE) {
                    prefetch(rows[i], AHEAD + at);
                }
                rows[i] += BYTES;
            }
        }

        float sums[LANES][MAX_COLUMNS];
        V(storeu_ps)((float *) sums, sum_within_lanes(acc));
        for (int c = 0; c < N; ++c) {
            for (int i = 0; i < LANES; ++i) {
                p.dst[(column + c)*p.dst_stride + index[i]] = sums[i][c];
            }
        }
    }
};

// Rows that repack.cpp has interleaved, 8 at a time.
template <typename K> struct repacked_rows {
    using input = typename K::input;

    static constexpr int GROUP = 8;

    template <int N> static void pass(const product & p, int64_t begin, int64_t /* end */, int64_t step, int column) {
        constexpr int ROWS = 2*LANES; // of a vector

        const int64_t row = begin + GROUP*step;
        const auto *  b   = (const typename K::block *) (p.weights + row*p.row_bytes);

        vf acc[GROUP/ROWS][N] = {};

        const input * x = (const input *) p.inputs + column*(p.length/input::SIZE);
        for (const input * last = x + N*(p.length/input::SIZE); x < last; x += N, ++b) {
            V_UNROLL
            for (size_t at = 0; at < sizeof(*b); at += LINE) {
                prefetch(b, 4*AHEAD + at);
            }
            V_UNROLL
            for (int i = 0; i < GROUP/ROWS; ++i) {
                K::template add<N>(*b, i*ROWS, x, acc[i]);
            }
        }

        for (int c = 0; c < N; ++c) {
            for (int i = 0; i < GROUP/ROWS; ++i) {
                float sums[ROWS][2];
                V(storeu_ps)((float *) sums, acc[i][c]);
                for (int r = 0; r < ROWS; ++r) {
                    p.dst[(column + c)*p.dst_stride + row + i*ROWS + r] = sums[r][0] + sums[r][1];
                }
            }
        }
    }
};

template <typename R> void multiply(const product & p, int64_t begin, int64_t end) {
    for (int64_t step = 0; step*R::GROUP < end - begin; ++step) {
        for (int column = 0; column < p.columns; column += MAX_COLUMNS) {
            switch (p.columns - column) {
                case 1:  R::template pass<1>(p, begin, end, step, column); break;
                case 2:  R::template pass<2>(p, begin, end, step, column); break;
                case 3:  R::template pass<3>(p, begin, end, step, column); break;
                default: R::template pass<4>(p, begin, end, step, column); break;
            }
        }
    }
}

struct kernel {
    size_t input_bytes; // for 32 values
    void (*quantize)(const product & p);
    void (*multiply)(const product & p, int64_t begin, int64_t end);
};

template <typename R> constexpr kernel kernel_of = {
    sizeof(typename R::input)*32/R::input::SIZE, quantize<typename R::input>, multiply<R>,
};

const kernel * find_kernel(const ggml_tensor * dst) {
    const ggml_tensor * src0 = dst->src[0];
    const ggml_tensor * src1 = dst->src[1];

    if (!ggml_invariant_width(src1->ne[1]) || ggml_is_empty(src0) ||
        src1->type != GGML_TYPE_F32 || src1->nb[0] != sizeof(float) || dst->type != GGML_TYPE_F32 ||
        src0->nb[1] != ggml_row_size(src0->type, src0->ne[0]) || ggml_get_op_params_i32(dst, 1) == GGML_HINT_SRC0_IS_HADAMARD) {
        return nullptr;
    }
    if (src0->extra) { // a buffer with a layout of its own
        if (!src0->buffer || src0->buffer->buft != ggml_backend_cpu_repack_buffer_type()) {
            return nullptr;
        }
        switch (src0->type) {
            case GGML_TYPE_Q4_0: return &kernel_of<repacked_rows<q4_0x8>>;
            case GGML_TYPE_Q2_K: return &kernel_of<repacked_rows<q2_Kx8>>;
            case GGML_TYPE_Q4_K: return &kernel_of<repacked_rows<q4_Kx8>>;
            default:             return nullptr;
        }
    }
    switch (src0->type) {
        case GGML_TYPE_Q4_0:   return &kernel_of<plain_rows<q4_0>>;
        case GGML_TYPE_Q5_0:   return &kernel_of<plain_rows<q5_0>>;
        case GGML_TYPE_Q8_0:   return &kernel_of<plain_rows<q8_0>>;
        case GGML_TYPE_Q2_K:   return &kernel_of<plain_rows<q2_K>>;
        case GGML_TYPE_Q3_K:   return &kernel_of<plain_rows<q3_K>>;
        case GGML_TYPE_Q4_K:   return &kernel_of<plain_rows<q4_K>>;
        case GGML_TYPE_Q5_K:   return &kernel_of<plain_rows<q5_K>>;
        case GGML_TYPE_Q6_K:   return &kernel_of<plain_rows<q6_K>>;
        case GGML_TYPE_IQ4_XS: return &kernel_of<plain_rows<iq4_xs, QK_K/32>>;
        default:               return nullptr;
    }
}

size_t bytes_of_inputs(const kernel & k, const ggml_tensor * dst) {
    return k.input_bytes*(dst->src[0]->ne[0]/32)*dst->ne[1];
}

// Every thread quantises all of the input for itself, which costs less than waiting for the others.
void mul_mat(const kernel & k, const ggml_compute_params * params, ggml_tensor * dst) {
    const ggml_tensor * src0 = dst->src[0];
    const ggml_tensor * src1 = dst->src[1];

    GGML_TENSOR_BINARY_OP_LOCALS

    const int ith = params->ith;
    const int nth = params->nth;

    const size_t input_bytes = bytes_of_inputs(k, dst);
    GGML_ASSERT(nb0 == sizeof(float) && params->wsize >= nth*input_bytes + LINE);

    // Threads take turns at a large matrix, since some may be slower. A small one is shared out evenly.
    const int64_t turns  = ne12*ne13 > 1 || ggml_is_numa() ? 1 : std::clamp<int64_t>(ne01*nb01/(nth*CHUNK_BYTES), 1, 16);
    const int64_t chunks = nth*turns;
    const int64_t groups = (ne01 + 7)/8;

    if (turns > 1) {
        if (ith == 0) {
            ggml_threadpool_chunk_set(params->threadpool, nth);
        }
        ggml_barrier(params->threadpool);
    }

    for (int64_t i3 = 0; i3 < ne13; ++i3) {
        for (int64_t i2 = 0; i2 < ne12; ++i2) {
            const product p = {
                /*.weights    =*/ (const char *) src0->data + i2/(ne12/ne02)*nb02 + i3/(ne13/ne03)*nb03,
                /*.row_bytes  =*/ nb01,
                /*.length     =*/ ne00,
                /*.columns    =*/ (int) ne11,
                /*.src        =*/ (const char *) src1->data + i2*nb12 + i3*nb13,
                /*.src_stride =*/ nb11,
                /*.inputs     =*/ (char *) GGML_PAD((uintptr_t) params->wdata, LINE) + ith*input_bytes,
                /*.dst        =*/ (float *) ((char *) dst->data + i2*nb2 + i3*nb3),
                /*.dst_stride =*/ nb1/sizeof(float),
            };
            k.quantize(p);

            for (int64_t chunk = ith; chunk < chunks; chunk = turns > 1 ? ggml_threadpool_chunk_add(params->threadpool, 1) : chunks) {
                k.multiply(p, 8*(groups*chunk/chunks), std::min(8*(groups*(chunk + 1)/chunks), ne01));
            }
        }
    }
}

}  // namespace
}  // namespace ggml::cpu::invariant

size_t ggml_invariant_mul_mat_work_size(int n_threads, const ggml_tensor * dst) {
    using namespace ggml::cpu::invariant;

    const kernel * k = find_kernel(dst);
    return k ? n_threads*bytes_of_inputs(*k, dst) + LINE : 0;
}

bool ggml_invariant_mul_mat(const ggml_compute_params * params, ggml_tensor * dst) {
    using namespace ggml::cpu::invariant;

    const kernel * k = params->use_ref ? nullptr : find_kernel(dst);
    if (k) {
        mul_mat(*k, params, dst);
    }
    return k != nullptr;
}

#else

size_t ggml_invariant_mul_mat_work_size(int, const ggml_tensor *) { return 0; }

bool ggml_invariant_mul_mat(const ggml_compute_params *, ggml_tensor *) { return false; }

#endif
