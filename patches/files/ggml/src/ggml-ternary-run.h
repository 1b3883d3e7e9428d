#pragma once

// Finds what lies between two ternary products: a norm or gate, signs, a Hadamard transform, the products of that
// input, and a residual.
//
// A backend reads all inputs in one launch and writes all results in a second, so they may share memory. The second also
// reads the weights, so a copy of host weights, whose memory later results may take, must be the last thing claimed.
// No decision here depends on where a tensor was allocated: that would make rounding depend on the batch width.

#include "ggml-backend.h"
#include "ggml-node-run.h"
#include "ggml-ternary-prologue.h"

struct ggml_ternary_run {
    static constexpr int HEAD = 128; // values in a block of weights, and in a head that is normed or moved

    // f32 columns made of equally spaced runs; all counts are floats and multiples of 4
    struct operand {
        const ggml_tensor * tensor;
        int                 run;
        int64_t             run_stride;
        int64_t             col_stride;
    };

    ggml_node_run run;

    // what becomes of the activations, in this order
    ternary_prologue    prologue    = TERNARY_PROLOGUE_NONE;
    operand             a           = {};
    operand             b           = {};
    const ggml_tensor * norm_weight = nullptr;
    float               eps         = 0.0f;
    const ggml_tensor * normed      = nullptr;
    int                 head_groups = 0; // if not 0, heads go from [groups, repeats] to [repeats, groups]
    const ggml_tensor * signs       = nullptr;
    int                 hadamard    = 0; // block size of the transform, 0 for none

    int n_values = 0;
    int n_cols   = 0;

    std::vector<const ggml_tensor *> products;
    const ggml_tensor *              residual = nullptr; // added to the only product

    // all that is needed outside the run, starting with one for each product
    std::vector<const ggml_tensor *> results;

    ggml_ternary_run(const ggml_cgraph * graph, int first) : run(graph, first) {}

    virtual ~ggml_ternary_run() = default;

    bool match(size_t max_products, int64_t max_hadamard) {
        if (!take_prologue()) {
            return false;
        }
        const int64_t permuted = take_permutation();
        take_rotation(max_hadamard);
        if (!take_products(max_products)) {
            return false;
        }

        const int64_t n       = n_values;
        const bool    is_norm = prologue == TERNARY_PROLOGUE_NORM;
        if ((permuted && permuted != n) || (signs && signs->ne[0] != n) || (hadamard && n % hadamard != 0) ||
                (is_norm && (normed->ne[0] != n || permuted))) {
            return false;
        }

        if (may_continue && is_norm) {
            serve_readers_of_norm();
        }
        if (may_continue && results.size() == 1) {
            take_residual();
        }
        return run.end - run.first > 1 && describe(a) && (!b.tensor || describe(b)) && run.needs_only(results);
    }

protected:
    // whether the backend has a ternary kernel for this product
    virtual bool multiplies(const ggml_tensor * mm) const = 0;

    // A delta net's gates are made from the norm's result, after the products. May claim more, and add to `results`.
    virtual void serve_readers_of_norm() = 0;

    static bool is_resident(const ggml_tensor * weights) {
        const ggml_tensor * t = ggml_node_run::storage(weights);
        return t->op == GGML_OP_NONE && t->buffer && ggml_backend_buffer_get_usage(t->buffer) != GGML_BACKEND_BUFFER_USAGE_COMPUTE;
    }

    bool is_plain_product(const ggml_tensor * t) const {
        return t->op == GGML_OP_MUL_MAT && ggml_is_matrix(t->src[0]) && ggml_is_contiguous(t->src[0]) && !run.makes(t->src[0]) &&
            ggml_is_contiguous(t->src[1]) && t->type == GGML_TYPE_F32 && ggml_is_contiguous(t);
    }

    static bool is_hadamard(const ggml_tensor * t) {
        return t->op == GGML_OP_MUL_MAT && ggml_get_op_params_i32(t, 1) == GGML_HINT_SRC0_IS_HADAMARD && t->src[0]->type == GGML_TYPE_F32 &&
            t->type == GGML_TYPE_F32 && ggml_is_contiguous(t) && ggml_is_contiguous(t->src[1]) && ggml_are_same_shape(t->src[1], t);
    }

private:
    // the value that the next stage must read; before the first stage, null
    const ggml_tensor * value = nullptr;

    bool may_continue = true;

    static bool has_quads(const ggml_tensor * t) {
        return t->type == GGML_TYPE_F32 && ((uintptr_t) t->data | t->nb[1] | t->nb[2] | t->nb[3]) % (4*sizeof(float)) == 0;
    }

    bool is_value(const ggml_tensor * t) const {
        return !value || run.without_reshapes(t) == value;
    }

    // `node` has been claimed and reads `source`
    void advance(const ggml_tensor * node, const ggml_tensor * source) {
        a.tensor = value ? a.tensor : source;
        value    = node;
    }

    const ggml_tensor * take_unary(ggml_unary_op op) {
        return run.take_if([=](const ggml_tensor * t) { return t->op == GGML_OP_UNARY && ggml_get_unary_op(t) == op; });
    }

    // value times one vector for all rows
    const ggml_tensor * take_scaling() {
        return run.take_if([&](const ggml_tensor * t) {
            return t->op == GGML_OP_MUL && is_value(t->src[0]) && has_quads(t->src[1]) && ggml_is_vector(t->src[1]) &&
                t->src[1]->ne[0] == t->ne[0] && ggml_is_contiguous(t->src[1]) && !run.makes(t->src[1]);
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
            value       = normed;
            norm_weight = normed->src[1];
            eps         = ggml_get_op_params_f32(norm, 0);
            prologue    = TERNARY_PROLOGUE_NORM;

            const ggml_tensor * silu = take_unary(GGML_UNARY_OP_SILU);
            if (silu) {
                b.tensor = silu->src[0];
                prologue = TERNARY_PROLOGUE_GATED_NORM;
            }
            return !silu || (norm->ne[0] == HEAD && take_gating(silu));
        }
        if (const ggml_tensor * glu = run.take(GGML_OP_GLU)) {
            advance(glu, glu->src[1]);
            b.tensor = glu->src[0];
            prologue = TERNARY_PROLOGUE_SWIGLU;
            return a.tensor && ggml_get_glu_op(glu) == GGML_GLU_OP_SWIGLU;
        }
        const ggml_tensor * cont = run.take(GGML_OP_CONT);
        if (const ggml_tensor * sigmoid = take_unary(GGML_UNARY_OP_SIGMOID)) {
            b.tensor = (cont ? cont : sigmoid)->src[0];
            prologue = TERNARY_PROLOGUE_SIGMOID;
            return (!cont || sigmoid->src[0] == cont) && take_gating(sigmoid);
        }
        return !cont;
    }

    // returns the number of values that the permutation spans, or 0
    int64_t take_permutation() {
        const ggml_tensor * cont = run.take_if([&](const ggml_tensor * t) {
            static const int32_t swap_heads[4] = { 0, 2, 1, 3 };
            return t->op == GGML_OP_CONT && t->src[0]->op == GGML_OP_PERMUTE && t->src[0]->ne[0] == HEAD &&
                memcmp(t->src[0]->op_params, swap_heads, sizeof(swap_heads)) == 0 && value && is_value(t->src[0]->src[0]);
        });
        if (!cont) {
            return 0;
        }
        value       = cont;
        head_groups = cont->src[0]->ne[2];
        return HEAD*cont->src[0]->ne[1]*cont->src[0]->ne[2];
    }

    void take_rotation(int64_t max_hadamard) {
        if (const ggml_tensor * mul = take_scaling()) {
            advance(mul, mul->src[0]);
            signs = mul->src[1];
        }
        const ggml_tensor * fwht = run.take_if([&](const ggml_tensor * t) {
            const int64_t n = t->ne[0];
            return is_hadamard(t) && is_value(t->src[1]) && n >= HEAD && n <= max_hadamard && (n & (n - 1)) == 0;
        });
        if (fwht) {
            advance(fwht, fwht->src[1]);
            hadamard = fwht->ne[0];
        }
    }

    bool take_products(size_t max_products) {
        const auto is_next = [&](const ggml_tensor * t) {
            return is_plain_product(t) && multiplies(t) &&
                (products.empty() ? is_value(t->src[1]) : t->src[1] == products[0]->src[1] && t->src[0]->type == products[0]->src[0]->type);
        };
        while (may_continue && products.size() < max_products) {
            const ggml_tensor * mm = run.take_if(is_next);
            if (!mm) {
                break;
            }
            products.push_back(mm);
            may_continue = is_resident(mm->src[0]);
        }
        if (products.empty()) {
            return false;
        }
        const ggml_tensor * input = products[0]->src[1];

        results  = products;
        a.tensor = value ? a.tensor : input;
        n_values = input->ne[0];
        n_cols   = ggml_nrows(input);
        return true;
    }

    void take_residual() {
        const ggml_tensor * other = nullptr;
        const ggml_tensor * add   = run.take_if([&](const ggml_tensor * t) {
            if (t->op != GGML_OP_ADD || t->view_src || t->type != GGML_TYPE_F32) {
                return false;
            }
            const int side = run.without_reshapes(t->src[0]) == products[0] ? 0 : 1;
            other = t->src[1 - side];
            return run.without_reshapes(t->src[side]) == products[0] && ggml_are_same_shape(t->src[0], t->src[1]) &&
                other->type == GGML_TYPE_F32 && ggml_is_contiguous(other) && !run.makes(other);
        });
        if (add) {
            results  = { add };
            residual = other;
        }
    }

    bool describe(operand & o) const {
        const ggml_tensor * t = o.tensor;
        if (!has_quads(t) || t->nb[0] != sizeof(float) || t->ne[0] % 4 != 0 || run.makes(t)) {
            return false;
        }
        const int64_t s1 = t->nb[1]/sizeof(float);
        const int64_t s2 = t->nb[2]/sizeof(float);
        if (ggml_is_contiguous(t)) {
            o = { t, n_values, 0, n_values };
        } else if (t->ne[0] == n_values && t->ne[1] == n_cols) {
            o = { t, n_values, 0, s1 };
        } else if (t->ne[0]*t->ne[1] == n_values && t->ne[2] == n_cols) {
            o = { t, (int) t->ne[0], s1, s2 };
        } else {
            return false;
        }
        return true;
    }
};
