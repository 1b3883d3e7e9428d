#include "speculative-auto.h"

#include "ggml-invariant.h"
#include "log.h"
#include "speculative-lookup.h"
#include "speculative-policy.h"

#include <algorithm>
#include <random>
#include <utility>

using policy_t = common_speculative_policy;

// the most tokens that one verification may hold
static int32_t batch_limit(const common_params & params) {
    // a recurrent model needs a micro-batch longer than the tokens that it can roll back
    const int32_t n = std::min(params.n_batch, params.n_ubatch > 0 ? params.n_ubatch : params.n_batch) - 1;

    return std::max(1, ggml_batch_invariant() ? std::min(n, GGML_INVARIANT_MAX_BATCH) : n);
}

int32_t common_speculative_auto_n_max(const common_params & params) {
    if (!params.speculative.draft.automatic) {
        return 0;
    }

    const int32_t n_wanted = std::max(common_speculative_n_max(&params.speculative), params.speculative.draft.n_lookup_max);

    return std::min({ n_wanted, batch_limit(params) - 1, policy_t::N_DRAFT_MAX });
}

struct common_speculative_auto::impl {
    struct sequence {
        common_speculative_lookup lookup;

        common_speculative_draft_params request = {};

        // the head's last draft, which the text is checked against even where it was not verified
        llama_tokens       head         = {};
        std::vector<float> head_p       = {};
        size_t             head_next    = 0;
        int                head_n_match = 0;

        // what is being verified
        size_t n_draft     = 0;
        bool   from_lookup = false;
    };

    common_speculative * spec;

    const bool has_lookup;
    const int  n_head_max;

    const std::vector<double> synth_probs;
    std::mt19937              synth_rng;

    policy_t policy;

    std::vector<sequence>           seqs;
    std::vector<policy_t::sequence> round;

    int n_head_asked = 0; // for this round, which then teaches the policy no costs

    int32_t n_batch_timed = 0; // the size of the batch that is being timed, 0 if none is
    int64_t t_batch_start = 0;
    int64_t t_batch_end   = 0; // 0 unless the last batch was timed

    impl(common_speculative * spec, int n_seq, size_t n_ctx, const policy_t::limits & lim) :
        spec(spec),
        has_lookup(lim.n_lookup > 0),
        n_head_max(lim.n_head),
        synth_probs(spec ? common_speculative_get_synth_probs(spec) : std::vector<double>()),
        policy(n_seq, lim),
        seqs(n_seq, { common_speculative_lookup(has_lookup ? n_ctx : 0) }) {}

    void draft_head(int n_head) {
        for (const auto & r : round) {
            auto & seq = seqs[r.id];

            seq.head.clear();
            seq.head_p.clear();
            seq.head_next    = 0;
            seq.head_n_match = r.n_match;

            auto & dp = common_speculative_get_draft_params(spec, r.id);

            dp          = seq.request;
            dp.drafting = r.n_max > 0;
            dp.n_max    = std::min(n_head, r.n_max);
            dp.result   = &seq.head;
            dp.result_p = &seq.head_p;
        }

        const int64_t t_start = ggml_time_us();

        common_speculative_draft(spec);

        const int64_t t_us = ggml_time_us() - t_start;

        LOG_DBG("%s: the head took %d us\n", __func__, (int) t_us);

        if (n_head_asked == 0) {
            policy.drafted(t_us);
        }

        for (auto & r : round) {
            auto & seq = seqs[r.id];

            // rejection sampling is exact only if no token's own probability decides whether it is verified
            if (seq.request.result_q && !seq.request.result_q->empty()) {
                seq.head_p.clear();
            }

            seq.head_p.resize(seq.head.size(), -1.0f);
            r.head_p = seq.head_p;

            // a head that gives nothing has cost its time, like one that is wrong
            if (r.n_max > 0 && seq.head.empty()) {
                policy.learn_head(r.id, 0, r.n_match, -1.0f, false);
            }
        }
    }

    // whether token `i` of those that a decode added is the next of the head's draft
    bool head_is_right(const sequence & seq, llama_token token, size_t i, size_t n_matched) {
        if (synth_probs.empty()) {
            return token == seq.head[seq.head_next];
        }

        // simulated acceptance has nothing to do with the tokens
        return i < seq.n_draft ? i < n_matched : std::bernoulli_distribution(synth_probs[seq.head_next])(synth_rng);
    }
};

common_speculative_auto::common_speculative_auto(const common_params & params, common_speculative * spec, llama_context * ctx_tgt, bool replays) {
    int32_t n_max = common_speculative_auto_n_max(params);
    if (llama_n_rs_seq(ctx_tgt) > 0) {
        n_max = std::min<int32_t>(n_max, llama_n_rs_seq(ctx_tgt));
    }

    policy_t::limits lim;
    lim.n_head   = std::min(n_max, common_speculative_n_max(spec));
    lim.n_lookup = std::min(n_max, params.speculative.has_synth() ? 0 : params.speculative.draft.n_lookup_max); // the rates are the head's
    lim.n_batch  = batch_limit(params);
    lim.replays  = replays;

    LOG_INF("%s: drafting up to %d tokens with the head and %d by lookup\n", __func__, lim.n_head, lim.n_lookup);

    pimpl = std::make_unique<impl>(spec, params.n_parallel, llama_n_ctx_seq(ctx_tgt), lim);
}

common_speculative_auto::~common_speculative_auto() = default;

void common_speculative_auto::begin(llama_seq_id seq_id, const llama_tokens & prompt) {
    auto & seq = pimpl->seqs[seq_id];

    if (pimpl->has_lookup) {
        seq.lookup.assign(prompt);
    }

    seq.head.clear();
    seq.n_draft = 0;

    pimpl->policy.begin(seq_id);
}

void common_speculative_auto::add(llama_seq_id seq_id, const common_speculative_draft_params & dp, int32_t n_head) {
    auto & seq = pimpl->seqs[seq_id];

    pimpl->n_head_asked = std::max(pimpl->round.empty() ? 0 : pimpl->n_head_asked, std::min(n_head, pimpl->n_head_max));

    seq.request = dp;
    seq.n_draft = 0;

    pimpl->round.push_back({ seq_id, std::max(0, dp.n_max), seq.lookup.n_match() });
}

void common_speculative_auto::draft(bool has_replay) {
    auto & self = *pimpl;

    // also after an exception, no sequence stays for the next round
    struct cleanup {
        std::vector<policy_t::sequence> & round;
        ~cleanup() { round.clear(); }
    } at_exit { self.round };

    self.n_batch_timed = 0;

    const int64_t t_batch_end = std::exchange(self.t_batch_end, 0);

    if (self.round.empty() || has_replay) {
        return;
    }

    if (t_batch_end > 0) {
        self.policy.finished(ggml_time_us() - t_batch_end);
    }

    const int n_head = self.n_head_asked > 0 ? self.n_head_asked : self.policy.plan(self.round);
    if (n_head > 0) {
        self.draft_head(n_head);
    }

    if (self.n_head_asked == 0) {
        self.policy.choose(self.round);
    } else {
        for (auto & r : self.round) {
            r.n_draft = r.head_p.size();
        }
    }

    for (const auto & r : self.round) {
        auto & seq = self.seqs[r.id];

        seq.n_draft     = r.n_draft;
        seq.from_lookup = r.from_lookup;

        if (r.from_lookup) {
            seq.lookup.predict(r.n_draft, *seq.request.result);
        } else {
            seq.request.result->assign(seq.head.begin(), seq.head.begin() + r.n_draft);
        }

        if (auto * q = seq.request.result_q; q && !q->empty()) {
            q->resize(r.from_lookup ? 0 : r.n_draft);
        }

        self.n_batch_timed += self.n_head_asked == 0 ? 1 + r.n_draft : 0;

        LOG_DBG("%s: seq %d: the head drafted %d, the match is %d long, verifying %d from the %s\n",
                __func__, r.id, (int) r.head_p.size(), r.n_match, r.n_draft, r.from_lookup ? "lookup" : "head");
    }

    self.t_batch_start = ggml_time_us();
}

void common_speculative_auto::decoded(int32_t n_tokens) {
    pimpl->t_batch_end = 0;

    if (n_tokens == pimpl->n_batch_timed) {
        pimpl->t_batch_end = ggml_time_us();

        const int64_t t_us = pimpl->t_batch_end - pimpl->t_batch_start;

        LOG_DBG("%s: verified %d tokens in %d us\n", __func__, n_tokens, (int) t_us);

        pimpl->policy.verified(t_us);
    }

    pimpl->n_batch_timed = 0;
}

void common_speculative_auto::accept(llama_seq_id seq_id, const llama_token * tokens, size_t n_tokens, size_t n_matched) {
    auto & self = *pimpl;
    auto & seq  = self.seqs[seq_id];

    if (self.spec && seq.n_draft > 0) {
        (seq.from_lookup ? common_speculative_accept_other : common_speculative_accept)(self.spec, seq_id, n_tokens - 1);
    }

    for (size_t i = 0; i < n_tokens; ++i) {
        if (seq.head_next < seq.head.size()) {
            const bool right = self.head_is_right(seq, tokens[i], i, n_matched);

            self.policy.learn_head(seq_id, seq.head_next, seq.head_n_match, seq.head_p[seq.head_next], right);

            seq.head_next = right ? seq.head_next + 1 : seq.head.size();
        }

        self.policy.learn_token(seq_id, seq.lookup.n_match(), seq.lookup.predicts(tokens[i]));

        if (self.has_lookup) {
            seq.lookup.push(tokens[i]);
        }
    }

    seq.n_draft = 0;
}
