#include "fusion-count.cuh"
#include "gdn-step.cuh"
#include "ggml-ternary-run.h"
#include "ternary-fuse.cuh"
#include "ternary.cuh"

namespace {

struct matcher : ggml_ternary_run {
    const int cc;

    const ggml_tensor *      delta_step = nullptr;
    ggml_cuda_delta_products gates      = {};

    matcher(const ggml_cgraph * graph, int first, int cc) : ggml_ternary_run(graph, first), cc(cc) {}

    bool multiplies(const ggml_tensor * mm) const override {
        return ggml_cuda_should_use_ternary(mm->src[0], mm->src[1], mm, cc);
    }

    // the products of the norm's result that give a delta net its gates, apart or as one matrix, and its step
    void serve_readers_of_norm() override {
        ggml_node_run longer = run;

        std::vector<const ggml_tensor *> gate_products;
        while (const ggml_tensor * mm = longer.take_if([&](const ggml_tensor * t) {
                return is_plain_product(t) && t->src[1] == normed && is_resident(t->src[0]) && ggml_cuda_delta_step_multiplies(t->src[0]) &&
                    (gate_products.empty() || t->src[0]->type == gate_products[0]->src[0]->type); })) {
            gate_products.push_back(mm);
        }
        const ggml_tensor * step = longer.take_if(ggml_is_delta_step);
        if (!step || !step->src[GGML_DELTA_SRC_QKV]) {
            return;
        }

        const auto is_product = [&](const ggml_tensor * t) { return std::count(gate_products.begin(), gate_products.end(), run.storage(t)) > 0; };
        const auto rows_of    = [&](const ggml_tensor * gate, int col_dim) -> const char * {
            const ggml_tensor * mm = run.storage(gate);
            const bool whole = is_product(gate) && gate->nb[col_dim] == mm->nb[1] && ggml_nelements(gate) == gate->ne[col_dim - 1]*n_cols;
            return whole ? (const char *) mm->src[0]->data + gate->view_offs/sizeof(float)*mm->src[0]->nb[1] : nullptr;
        };
        const char * alpha = rows_of(step->src[GGML_DELTA_SRC_ALPHA], 1);
        const char * beta  = rows_of(step->src[GGML_DELTA_SRC_BETA],  2);

        std::vector<const ggml_tensor *> kept = results;
        kept.push_back(step);
        if (alpha && beta && std::count_if(step->src, step->src + GGML_MAX_SRC, [&](const ggml_tensor * t) {
                    return t && longer.makes(t) && !std::count(results.begin(), results.end(), run.storage(t)); }) == 2 &&
                longer.needs_only(kept)) {
            run        = longer;
            results    = kept;
            delta_step = step;
            gates      = { alpha, beta, gate_products[0]->src[0]->type, nullptr, n_values };
        }
    }

    static float * floats(const ggml_tensor * t) {
        return t ? (float *) t->data : nullptr;
    }

    ternary_input input() const {
        const auto of = [](const operand & o) { return ternary_operand{ floats(o.tensor), o.run, o.run_stride, o.col_stride }; };

        return { prologue, of(a), of(b), floats(norm_weight), eps, nullptr, head_groups, floats(signs), hadamard, n_values, n_cols };
    }

    ternary_product product() const {
        ternary_product all = {};
        for (size_t i = 0; i < products.size(); ++i) {
            all.matrices[i] = { (const char *) products[i]->src[0]->data, floats(residual), floats(results[i]), (int) products[i]->ne[0] };
        }
        return all;
    }

    // asserted, since such a race is seldom lost and so does not show in results
    bool overwrites_weights() const {
        const auto start = [](const ggml_tensor * t) { return (uintptr_t) t->data; };
        for (int i = run.first; i < run.end; ++i) {
            const ggml_tensor * node = run.graph->nodes[i];
            if (node->op != GGML_OP_MUL_MAT || is_hadamard(node)) {
                continue;
            }
            for (const ggml_tensor * result : results) {
                if (start(result) < start(node->src[0]) + ggml_nbytes(node->src[0]) && start(node->src[0]) < start(result) + ggml_nbytes(result)) {
                    return true;
                }
            }
        }
        return false;
    }

    void count() const {
        static const char * prologues[] = { "ternary input", "ternary norm", "ternary swiglu", "ternary sigmoid", "ternary gated norm" };
        ggml_cuda_count_fusion(prologues[prologue]);

        for (const auto & [name, is_fused] : {
                std::pair{ "ternary rotation",     hadamard != 0 },
                std::pair{ "ternary shared input", products.size() > 1 },
                std::pair{ "ternary residual",     residual != nullptr },
                std::pair{ "delta net gates",      delta_step != nullptr } }) {
            if (is_fused) {
                ggml_cuda_count_fusion(name);
            }
        }
    }
};

} // namespace

int ggml_cuda_try_fuse_ternary(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int node_idx) {
    matcher m(cgraph, node_idx, ggml_cuda_info().devices[ctx.device].cc);
    if (!m.match(TERNARY_MAX_MATRICES, WARP_SIZE*QK_TERNARY)) {
        return 0;
    }

    GGML_ASSERT(!m.overwrites_weights());

    ternary_input input = m.input();

    ggml_cuda_pool_alloc<float> normed(ctx.pool());
    if (m.delta_step) {
        m.gates.input = input.copy = normed.alloc((size_t) m.n_values*m.n_cols);
    }
    ggml_cuda_ternary_run(ctx, m.products[0]->src[0]->type, input, m.product());
    if (m.delta_step) {
        ggml_cuda_delta_step(ctx, m.delta_step, &m.gates);
    }
    m.count();
    return m.run.end - 1 - node_idx;
}
