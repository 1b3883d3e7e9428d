// No decision here depends on an address or on the width, since a fused norm rounds differently.

#include "mmv-mma-fuse.cuh"
#include "mmv-mma.cuh"
#include "ggml-node-run.h"

// how many nodes ahead to look for another product of the same input
#define GROUPING_REACH 32

// Weights that are copied from the host for one operation give up their memory to later results.
static bool is_resident_product(const ggml_tensor * t) {
    return t->op == GGML_OP_MUL_MAT && ggml_get_op_params_i32(t, 1) == GGML_HINT_NONE && t->src[0]->op == GGML_OP_NONE &&
        t->src[0]->buffer && ggml_backend_buffer_get_usage(t->src[0]->buffer) != GGML_BACKEND_BUFFER_USAGE_COMPUTE;
}

// The order must be the same at every width, because the allocator reuses its plan for a graph of as many nodes.
void ggml_cuda_group_mmv_mma(ggml_cgraph * cgraph, int cc) {
    const auto movable = [cc](const ggml_tensor * t) { return is_resident_product(t) && ggml_cuda_mmv_mma_supports(t->src[0]->type, cc); };

    ggml_tensor ** nodes = cgraph->nodes;
    for (int i = 0; i < cgraph->n_nodes; ++i) {
        if (!movable(nodes[i])) {
            continue;
        }
        const ggml_tensor * input = nodes[i]->src[1];
        for (int j = i + 1; j < std::min(i + GROUPING_REACH, cgraph->n_nodes); ++j) {
            const ggml_tensor * written = nodes[j]->view_src;
            if (written && ggml_node_run::computes(nodes[j]) &&
                    (written == ggml_node_run::storage(input) || written->op == GGML_OP_NONE)) {
                break; // a later product may be meant to see this
            }
            if (movable(nodes[j]) && nodes[j]->src[1] == input) {
                std::rotate(nodes + i + 1, nodes + j, nodes + j + 1);
                break; // the search goes on from the node that has moved
            }
        }
    }
}

namespace {

struct matcher {
    ggml_node_run run;
    mmv_mma_job        job = {};

    matcher(const ggml_cgraph * graph, int first) : run(graph, first) {}

    // unlike being contiguous, this holds for one row of a view only if it holds for several
    static bool has_float_rows(const ggml_tensor * t) {
        return t->type == GGML_TYPE_F32 && t->nb[0] == sizeof(float) && ggml_cuda_is_aligned(t, 16);
    }

    static bool is_plain(const ggml_tensor * t) {
        return t->type == GGML_TYPE_F32 && ggml_is_contiguous(t);
    }

    // returns the norm's weighted result, or null
    const ggml_tensor * take_norm() {
        const ggml_tensor * norm = run.take_if([](const ggml_tensor * t) { return t->op == GGML_OP_RMS_NORM && has_float_rows(t->src[0]); });
        const ggml_tensor * mul  = !norm ? nullptr : run.take_if([&](const ggml_tensor * t) {
            return t->op == GGML_OP_MUL && t->src[0] == norm && has_float_rows(t->src[1]) && ggml_is_vector(t->src[1]) &&
                t->src[1]->ne[0] == t->ne[0] && !run.makes(t->src[1]);
        });
        if (mul) {
            job.input       = norm->src[0];
            job.norm_weight = mul->src[1];
            job.eps         = ggml_get_op_params_f32(norm, 0);
        }
        return mul;
    }

    void take_products(const ggml_tensor * input, int cc) {
        for (mmv_mma_product & product : job.products) {
            const ggml_tensor * mm = run.take_if([&](const ggml_tensor * t) {
                return is_resident_product(t) && t->src[1] == input && ggml_cuda_should_use_mmv_mma(t->src[0], input, t, cc);
            });
            if (mm) {
                product = { mm->src[0], nullptr, nullptr, mm };
                job.n_products++;
            }
        }
    }

    void take_swiglu() {
        const ggml_tensor * a = job.products[0].dst;
        const ggml_tensor * b = job.products[1].dst;
        const ggml_tensor * glu = take_last([&](const ggml_tensor * t) {
            return t->op == GGML_OP_GLU && ggml_get_glu_op(t) == GGML_GLU_OP_SWIGLU && !ggml_get_op_params_i32(t, 1) &&
                a->src[0]->type == b->src[0]->type && ((t->src[0] == a && t->src[1] == b) || (t->src[0] == b && t->src[1] == a));
        });
        if (glu) {
            job.products[0] = { glu->src[1]->src[0], glu->src[0]->src[0], nullptr, glu };
            job.n_products  = 1;
        }
    }

    void take_residual() {
        mmv_mma_product &   product  = job.products[0];
        const ggml_tensor * residual = nullptr;
        const ggml_tensor * add = take_last([&](const ggml_tensor * t) {
            if (t->op != GGML_OP_ADD) {
                return false;
            }
            const int side = run.without_reshapes(t->src[0]) == product.dst ? 0 : 1;
            residual = t->src[1 - side];
            return run.without_reshapes(t->src[side]) == product.dst && ggml_are_same_shape(t->src[0], t->src[1]) &&
                is_plain(residual) && !run.makes(residual);
        });
        if (add) {
            product.residual = residual;
            product.dst      = add;
        }
    }

    // claims a node if it can be the run's only result
    template <typename F>
    const ggml_tensor * take_last(F accept) {
        ggml_node_run longer = run;
        const ggml_tensor * node = longer.take_if([&](const ggml_tensor * t) { return !t->view_src && is_plain(t) && accept(t); });
        if (!node || !longer.needs_only({ node })) {
            return nullptr;
        }
        run = longer;
        return node;
    }

    bool match(int cc) {
        const ggml_tensor * node  = run.graph->nodes[run.first];
        const ggml_tensor * input = node->op == GGML_OP_MUL_MAT ? job.input = node->src[1] : take_norm();
        if (!input) {
            return false;
        }
        take_products(input, cc);

        // A model's last norm has a single product, and what else reads it changes with a draft head.
        std::vector<const ggml_tensor *> results;
        for (int i = 0; i < job.n_products; ++i) {
            results.push_back(job.products[i].dst);
        }
        if (job.n_products < (job.norm_weight ? 2 : 1) || !run.needs_only(results)) {
            return false;
        }

        // these two round as they do on their own
        if (job.n_products == 2) {
            take_swiglu();
        } else if (job.n_products == 1) {
            take_residual();
        }
        return run.end - run.first > 1;
    }
};

} // namespace

int ggml_cuda_try_fuse_mmv_mma(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int node_idx) {
    matcher m(cgraph, node_idx);
    if (!m.match(ggml_cuda_info().devices[ctx.device].cc)) {
        return 0;
    }
    ggml_cuda_mmv_mma(ctx, m.job);
    return m.run.end - 1 - node_idx;
}
