// The first launch reads all inputs and the second writes all results, so they may share memory. The second also reads
// the weights, so a copy of host weights, whose memory later results may take, must be the last thing claimed.
// No decision here depends on an address: that would make rounding depend on the batch width.

#include "fusion-count.cuh"
#include "fwht.cuh"
#include "gdn-step.cuh"
#include "node-run.cuh"
#include "ternary-fuse.cuh"
#include "ternary.cuh"

namespace {

struct matcher {
    ggml_cuda_node_run run;

    ternary_input   input   = {};
    ternary_product product = {};

    // the value that the next stage must read; before the first stage, null
    const ggml_tensor * value = nullptr;

    const ggml_tensor * a           = nullptr;
    const ggml_tensor * b           = nullptr;
    const ggml_tensor * norm_weight = nullptr;
    const ggml_tensor * signs       = nullptr;
    const ggml_tensor * normed      = nullptr;
    const ggml_tensor * first_mm    = nullptr;

    std::vector<const ggml_tensor *> results;

    bool may_continue = true;

    const ggml_tensor *      delta_step = nullptr;
    ggml_cuda_delta_products gates      = {};

    matcher(const ggml_cgraph * graph, int first) : run(graph, first) {}

    bool is_value(const ggml_tensor * t) const {
        return !value || run.without_reshapes(t) == value;
    }

    // `node` has been claimed and reads `source`
    void advance(const ggml_tensor * node, const ggml_tensor * source) {
        a     = value ? a : source;
        value = node;
    }

    const ggml_tensor * take_unary(ggml_unary_op op) {
        return run.take_if([=](const ggml_tensor * t) { return t->op == GGML_OP_UNARY && ggml_get_unary_op(t) == op; });
    }

    // value times one vector for all rows
    const ggml_tensor * take_scaling() {
        return run.take_if([&](const ggml_tensor * t) {
            return t->op == GGML_OP_MUL && is_value(t->src[0]) && t->src[1]->type == GGML_TYPE_F32 && ggml_is_vector(t->src[1]) &&
                t->src[1]->ne[0] == t->ne[0] && ggml_is_contiguous(t->src[1]) && ggml_cuda_is_aligned(t->src[1], 16) && !run.makes(t->src[1]);
        });
    }

    bool take_gating(const ggml_tensor * gate) {
        const ggml_tensor * mul = run.take_if([&](const ggml_tensor * t) {
            return t->op == GGML_OP_MUL && t->src[1] == gate && is_value(t->src[0]) && ggml_are_same_shape(t, gate);
        });
        if (mul) {
            advance(mul, mul->src[0]);
        }
        return mul;
    }

    bool take_prologue() {
        if (const ggml_tensor * norm = run.take(GGML_OP_RMS_NORM)) {
            advance(norm, norm->src[0]);
            if (!(normed = take_scaling())) {
                return false;
            }
            value          = normed;
            norm_weight    = normed->src[1];
            input.eps      = ggml_get_op_params_f32(norm, 0);
            input.prologue = TERNARY_PROLOGUE_NORM;

            const ggml_tensor * silu = take_unary(GGML_UNARY_OP_SILU);
            if (silu) {
                b              = silu->src[0];
                input.prologue = TERNARY_PROLOGUE_GATED_NORM;
            }
            return !silu || (norm->ne[0] == QK_TERNARY && take_gating(silu));
        }
        if (const ggml_tensor * glu = run.take(GGML_OP_GLU)) {
            advance(glu, glu->src[1]);
            b              = glu->src[0];
            input.prologue = TERNARY_PROLOGUE_SWIGLU;
            return a && ggml_get_glu_op(glu) == GGML_GLU_OP_SWIGLU;
        }
        const ggml_tensor * cont = run.take(GGML_OP_CONT);
        if (const ggml_tensor * sigmoid = take_unary(GGML_UNARY_OP_SIGMOID)) {
            b              = (cont ? cont : sigmoid)->src[0];
            input.prologue = TERNARY_PROLOGUE_SIGMOID;
            return (!cont || sigmoid->src[0] == cont) && take_gating(sigmoid);
        }
        return !cont;
    }

    // returns the number of values that the permutation spans, or 0
    int64_t take_permutation() {
        const ggml_tensor * cont = run.take_if([&](const ggml_tensor * t) {
            static const int32_t swap_heads[4] = { 0, 2, 1, 3 };
            return t->op == GGML_OP_CONT && t->src[0]->op == GGML_OP_PERMUTE && t->src[0]->ne[0] == QK_TERNARY &&
                memcmp(t->src[0]->op_params, swap_heads, sizeof(swap_heads)) == 0 && value && is_value(t->src[0]->src[0]);
        });
        if (!cont) {
            return 0;
        }
        value             = cont;
        input.head_groups = cont->src[0]->ne[2];
        return QK_TERNARY*cont->src[0]->ne[1]*cont->src[0]->ne[2];
    }

    void take_rotation() {
        if (const ggml_tensor * mul = take_scaling()) {
            advance(mul, mul->src[0]);
            signs = mul->src[1];
        }
        const ggml_tensor * fwht = run.take_if([&](const ggml_tensor * t) {
            const int64_t n = t->ne[0];
            return t->op == GGML_OP_MUL_MAT && ggml_cuda_op_mul_mat_use_fwht(t) && is_value(t->src[1]) &&
                n >= QK_TERNARY && n <= WARP_SIZE*QK_TERNARY && (n & (n - 1)) == 0;
        });
        if (fwht) {
            advance(fwht, fwht->src[1]);
            input.hadamard = fwht->ne[0];
        }
    }

    ternary_matrix result_of(const ggml_tensor * mm) {
        results.push_back(mm);
        return { (const char *) mm->src[0]->data, nullptr, (float *) mm->data, (int) mm->ne[0] };
    }

    static bool is_resident(const ggml_tensor * weights) {
        const ggml_tensor * t = ggml_cuda_node_run::storage(weights);
        return t->op == GGML_OP_NONE && ggml_backend_buffer_get_usage(t->buffer) != GGML_BACKEND_BUFFER_USAGE_COMPUTE;
    }

    bool is_plain_product(const ggml_tensor * t) const {
        return t->op == GGML_OP_MUL_MAT && ggml_is_matrix(t->src[0]) && ggml_is_contiguous(t->src[0]) && !run.makes(t->src[0]) &&
            ggml_is_contiguous(t->src[1]) && t->type == GGML_TYPE_F32 && ggml_is_contiguous(t);
    }

    bool take_products(int cc) {
        for (ternary_matrix & matrix : product.matrices) {
            const ggml_tensor * mm = run.take_if([&](const ggml_tensor * t) {
                return may_continue && is_plain_product(t) && ggml_cuda_should_use_ternary(t->src[0], t->src[1], t, cc) &&
                    (first_mm ? t->src[1] == first_mm->src[1] && t->src[0]->type == first_mm->src[0]->type : is_value(t->src[1]));
            });
            if (mm) {
                first_mm     = first_mm ? first_mm : mm;
                matrix       = result_of(mm);
                may_continue = is_resident(mm->src[0]);
            }
        }
        if (!first_mm) {
            return false;
        }
        a              = value ? a : first_mm->src[1];
        input.n_values = first_mm->src[1]->ne[0];
        input.n_cols   = ggml_nrows(first_mm->src[1]);
        return true;
    }

    // the products of the norm's result that give a delta net its gates, apart or as one matrix, and its step
    void take_delta_step() {
        ggml_cuda_node_run longer = run;

        std::vector<const ggml_tensor *> products;
        while (const ggml_tensor * mm = longer.take_if([&](const ggml_tensor * t) {
                return is_plain_product(t) && t->src[1] == normed && is_resident(t->src[0]) && ggml_cuda_delta_step_multiplies(t->src[0]) &&
                    (products.empty() || t->src[0]->type == products[0]->src[0]->type); })) {
            products.push_back(mm);
        }
        const ggml_tensor * step = longer.take_if(ggml_is_delta_step);
        if (!step || !step->src[GGML_DELTA_SRC_QKV]) {
            return;
        }

        const auto is_product = [&](const ggml_tensor * t) { return std::count(products.begin(), products.end(), run.storage(t)) > 0; };
        const auto rows_of    = [&](const ggml_tensor * gate, int col_dim) -> const char * {
            const ggml_tensor * mm = run.storage(gate);
            const bool whole = is_product(gate) && gate->nb[col_dim] == mm->nb[1] && ggml_nelements(gate) == gate->ne[col_dim - 1]*input.n_cols;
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
            gates      = { alpha, beta, products[0]->src[0]->type, nullptr, input.n_values };
        }
    }

    void take_residual() {
        const ggml_tensor * residual = nullptr;
        const ggml_tensor * add = run.take_if([&](const ggml_tensor * t) {
            if (t->op != GGML_OP_ADD || t->view_src || t->type != GGML_TYPE_F32) {
                return false;
            }
            const int side = run.without_reshapes(t->src[0]) == first_mm ? 0 : 1;
            residual = t->src[1 - side];
            return run.without_reshapes(t->src[side]) == first_mm && ggml_are_same_shape(t->src[0], t->src[1]) &&
                residual->type == GGML_TYPE_F32 && ggml_is_contiguous(residual) && !run.makes(residual);
        });
        if (add) {
            results                      = { add };
            product.matrices[0].dst      = (float *) add->data;
            product.matrices[0].residual = (const float *) residual->data;
        }
    }

    bool describe(const ggml_tensor * t, ternary_operand & operand) const {
        const int64_t n = input.n_values;
        if (t->type != GGML_TYPE_F32 || t->nb[0] != sizeof(float) || t->ne[0] % 4 != 0 || !ggml_cuda_is_aligned(t, 16) || run.makes(t)) {
            return false;
        }
        const float * data = (const float *) t->data;
        const int64_t s1   = t->nb[1]/sizeof(float);
        const int64_t s2   = t->nb[2]/sizeof(float);
        if (ggml_is_contiguous(t)) {
            operand = { data, (int) n, 0, n };
        } else if (t->ne[0] == n && t->ne[1] == input.n_cols) {
            operand = { data, (int) n, 0, s1 };
        } else if (t->ne[0]*t->ne[1] == n && t->ne[2] == input.n_cols) {
            operand = { data, (int) t->ne[0], s1, s2 };
        } else {
            return false;
        }
        return true;
    }

    bool match(int cc) {
        if (!take_prologue()) {
            return false;
        }
        const int64_t permuted = take_permutation();
        take_rotation();
        if (!take_products(cc)) {
            return false;
        }

        const int64_t n       = input.n_values;
        const bool    is_norm = input.prologue == TERNARY_PROLOGUE_NORM;
        if ((permuted && permuted != n) || (signs && signs->ne[0] != n) || (input.hadamard && n % input.hadamard != 0) ||
                (is_norm && (normed->ne[0] != n || permuted))) {
            return false;
        }

        if (may_continue && is_norm) {
            take_delta_step();
        }
        if (may_continue && results.size() == 1) {
            take_residual();
        }

        input.norm_weight = norm_weight ? (const float *) norm_weight->data : nullptr;
        input.signs       = signs       ? (const float *) signs->data       : nullptr;
        return run.end - run.first > 1 && describe(a, input.a) && (!b || describe(b, input.b)) && run.needs_only(results);
    }

    // asserted, since such a race is seldom lost and so does not show in results
    bool overwrites_weights() const {
        const auto start = [](const ggml_tensor * t) { return (uintptr_t) t->data; };
        for (int i = run.first; i < run.end; ++i) {
            const ggml_tensor * node = run.graph->nodes[i];
            if (node->op != GGML_OP_MUL_MAT || ggml_cuda_op_mul_mat_use_fwht(node)) {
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
        ggml_cuda_count_fusion(prologues[input.prologue]);

        for (const auto & [name, is_fused] : {
                std::pair{ "ternary rotation",     input.hadamard != 0 },
                std::pair{ "ternary shared input", product.matrices[1].weights  != nullptr },
                std::pair{ "ternary residual",     product.matrices[0].residual != nullptr },
                std::pair{ "delta net gates",      delta_step != nullptr } }) {
            if (is_fused) {
                ggml_cuda_count_fusion(name);
            }
        }
    }
};

} // namespace

int ggml_cuda_try_fuse_ternary(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, int node_idx) {
    matcher m(cgraph, node_idx);
    if (!m.match(ggml_cuda_info().devices[ctx.device].cc)) {
        return 0;
    }

    GGML_ASSERT(!m.overwrites_weights());

    ggml_cuda_pool_alloc<float> normed(ctx.pool());
    if (m.delta_step) {
        m.gates.input = m.input.copy = normed.alloc((size_t) m.input.n_values*m.input.n_cols);
    }
    ggml_cuda_ternary_run(ctx, m.first_mm->src[0]->type, m.input, m.product);
    if (m.delta_step) {
        ggml_cuda_delta_step(ctx, m.delta_step, &m.gates);
    }
    m.count();
    return m.run.end - 1 - node_idx;
}
