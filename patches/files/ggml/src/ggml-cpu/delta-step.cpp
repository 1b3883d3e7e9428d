// ggml_delta_step. Every token runs the same instructions, whatever the batch and the number of threads.

#include "delta-step.h"
#include "ggml-cpu-impl.h"
#include "vec.h"

#include <algorithm>
#include <cmath>

namespace {

constexpr int HEAD  = GGML_DELTA_HEAD;
constexpr int PAST  = GGML_DELTA_TAPS - 1;
constexpr int STRIP = 32; // columns of a state that are worked on together, which fit the first cache

// one sequence of a step
struct sequence {
    const ggml_tensor *       node;
    const ggml_delta_layout & l;

    int64_t first_col; // of its tokens among all
    int     row;
    int     count;     // of tokens to replay

    sequence(const ggml_tensor * node, const ggml_delta_layout & l, int index) : node(node), l(l), first_col((int64_t) index*l.n_tokens) {
        const int32_t * plan = (const int32_t *) node->src[GGML_DELTA_SRC_PLAN]->data;
        row   = plan[2*index];
        count = std::min(plan[2*index + 1], l.capacity);
        GGML_ASSERT(row >= 0 && row < node->src[GGML_DELTA_SRC_STATE]->ne[1] && count >= GGML_DELTA_FRESH);
    }

    float * at(ggml_delta_src src, int dim, int64_t index) const {
        return (float *) ((char *) node->src[src]->data + index*node->src[src]->nb[dim]);
    }

    float * entry(int index) const {
        return at(GGML_DELTA_SRC_RECORD, 2, row) + (int64_t) index*l.entry_size;
    }

    float * mixed(int token) const {
        return (float *) node->data + l.scratch + (first_col + token)*l.channels;
    }

    float decay(int token, int head) const {
        const float alpha = at(GGML_DELTA_SRC_ALPHA, 1, first_col + token)[head] + *at(GGML_DELTA_SRC_BIAS, 0, head);
        return expf((alpha > 20.0f ? alpha : log1pf(expf(alpha)))**at(GGML_DELTA_SRC_RATE, 0, head));
    }

    float beta(int token, int head) const {
        return 1.0f/(1.0f + expf(-at(GGML_DELTA_SRC_BETA, 2, first_col + token)[head]));
    }

    // `head` counts through queries, keys and values
    void convolve(int head) const {
        const int first = head*HEAD;
        float *   conv  = at(GGML_DELTA_SRC_CONV, 1, row) + first*PAST;

        float past[PAST][HEAD];
        for (int j = 0; j < PAST; ++j) {
            const int age = count + j;
            for (int c = 0; c < HEAD; ++c) {
                past[j][c] = count == GGML_DELTA_FRESH ? 0.0f : age < PAST ? conv[c*PAST + age] : entry(age - PAST)[first + c];
            }
        }
        const auto input = [&](int token) -> const float * {
            return token < 0 ? past[token + PAST] : at(GGML_DELTA_SRC_QKV, 1, first_col + token) + first;
        };

        for (int token = 0; token < l.n_tokens; ++token) {
            const float * taps = at(GGML_DELTA_SRC_TAPS, 1, first);

            float sums[HEAD] = {};
            for (int j = 0; j < GGML_DELTA_TAPS; ++j) {
                const float * x = input(token + j - PAST);
                for (int c = 0; c < HEAD; ++c) {
                    sums[c] += x[c]*taps[c*GGML_DELTA_TAPS + j];
                }
            }

            float * out = mixed(token) + first;
            ggml_vec_silu_f32(HEAD, out, sums);
            if (head < 2*l.k_heads) {
                float squares;
                ggml_vec_dot_f32(HEAD, &squares, 0, out, 0, out, 0, 1);
                ggml_vec_scale_f32(HEAD, out, 1.0f/sqrtf(squares + l.eps));
            }
        }

        for (int j = 0; j < PAST; ++j) {
            const float * x = input(l.n_settled + j - PAST);
            for (int c = 0; c < HEAD; ++c) {
                conv[c*PAST + j] = x[c];
            }
        }
        for (int token = l.n_settled; token < l.n_tokens; ++token) {
            std::copy_n(input(token), HEAD, entry(token - l.n_settled) + first);
        }
    }

    // `strip` counts through the states of all value heads
    void recur(int strip) const {
        const int first = strip*STRIP; // among the values
        const int head  = first/HEAD;
        const int query = head%l.k_heads*HEAD;

        float * s = at(GGML_DELTA_SRC_STATE, 1, row) + first*HEAD;
        if (count == GGML_DELTA_FRESH) {
            std::fill_n(s, STRIP*HEAD, 0.0f);
        }
        for (int i = 0; i < count; ++i) {
            const float * e = entry(i);
            ggml_vec_scale_f32(STRIP*HEAD, s, e[l.entry_decays + head]);
            for (int c = 0; c < STRIP; ++c) {
                ggml_vec_mad_f32(HEAD, s + c*HEAD, e + l.entry_keys + query, e[l.entry_deltas + first + c]);
            }
        }

        float unsettled[STRIP*HEAD];
        for (int token = 0; token < l.n_tokens; ++token) {
            if (token == l.n_settled) {
                std::copy_n(s, STRIP*HEAD, unsettled);
                s = unsettled;
            }
            const float * q    = mixed(token) + query;
            const float * k    = q + l.k_heads*HEAD;
            const float * v    = mixed(token) + 2*l.k_heads*HEAD + first;
            const float   gate = beta(token, head);
            float *       out  = (float *) node->data + (first_col + token)*l.v_heads*HEAD + first;

            float deltas[STRIP];
            ggml_vec_scale_f32(STRIP*HEAD, s, decay(token, head));
            for (int c = 0; c < STRIP; ++c) {
                ggml_vec_dot_f32(HEAD, &deltas[c], 0, s + c*HEAD, 0, k, 0, 1);
                deltas[c] = (v[c] - deltas[c])*gate;
            }
            for (int c = 0; c < STRIP; ++c) {
                ggml_vec_mad_f32(HEAD, s + c*HEAD, k, deltas[c]);
                ggml_vec_dot_f32(HEAD, &out[c], 0, s + c*HEAD, 0, q, 0, 1);
            }
            ggml_vec_scale_f32(STRIP, out, 1.0f/sqrtf(HEAD));

            if (token >= l.n_settled) {
                std::copy_n(deltas, STRIP, entry(token - l.n_settled) + l.entry_deltas + first);
            }
        }
    }

    // the part of an entry that several strips read, and so none may replace
    void record_shared(int index) const {
        const int token = l.n_settled + index;
        std::copy_n(mixed(token) + l.k_heads*HEAD, l.k_heads*HEAD, entry(index) + l.entry_keys);
        for (int head = 0; head < l.v_heads; ++head) {
            entry(index)[l.entry_decays + head] = decay(token, head);
        }
    }
};

void copy_row(const ggml_tensor * cache, int dim, int from, int to) {
    if (cache) {
        GGML_ASSERT(from >= 0 && from < cache->ne[dim] && to >= 0 && to < cache->ne[dim] && from != to);
        memcpy((char *) cache->data + to*cache->nb[dim], (const char *) cache->data + from*cache->nb[dim], cache->nb[dim]);
    }
}

} // namespace

void ggml_compute_forward_delta_step(const ggml_compute_params * params, ggml_tensor * node) {
    const ggml_delta_layout l = ggml_delta_step_layout(node);

    // gives each thread adjacent tasks, and waits for all
    const auto share = [&](int64_t n_tasks, auto task) {
        for (int64_t i = n_tasks*params->ith/params->nth; i < n_tasks*(params->ith + 1)/params->nth; ++i) {
            task(i);
        }
        if (n_tasks > 0) {
            ggml_barrier(params->threadpool);
        }
    };
    const auto for_sequences = [&](int n_each, void (sequence::*task)(int) const) {
        share((int64_t) l.n_seqs*n_each, [&](int64_t i) { (sequence(node, l, i/n_each).*task)(i%n_each); });
    };

    share(l.n_copies, [&](int64_t i) {
        const int32_t * rows = (const int32_t *) node->src[GGML_DELTA_SRC_PLAN]->data + 2*(l.n_seqs + i);
        copy_row(node->src[GGML_DELTA_SRC_CONV],   1, rows[0], rows[1]);
        copy_row(node->src[GGML_DELTA_SRC_STATE],  1, rows[0], rows[1]);
        copy_row(node->src[GGML_DELTA_SRC_RECORD], 2, rows[0], rows[1]);
    });
    for_sequences(l.channels/HEAD,           &sequence::convolve);
    for_sequences(l.v_heads*HEAD/STRIP,      &sequence::recur);
    for_sequences(l.n_tokens - l.n_settled, &sequence::record_shared);
}
