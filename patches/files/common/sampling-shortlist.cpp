#include "sampling-shortlist.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <set>
#include <string_view>

static constexpr int MAX_HEAP_TOP_K = 128; // beyond this, top-k sorts by buckets
static constexpr int MAX_BIASES     = 128;

static bool starts_with_top_k(llama_sampler * chain) {
    for (int i = 0; i < llama_sampler_chain_n(chain); ++i) {
        const std::string_view name = llama_sampler_name(llama_sampler_chain_get(chain, i));
        if (name != "logit-bias" && name.substr(0, 1) != "?") { // a question mark: switched off
            return name == "top-k";
        }
    }
    return false;
}

int common_shortlist_rank(llama_sampler * chain, const common_params_sampling & params, const llama_vocab * vocab) {
    int32_t n_suppressed = 0;
    const llama_token * suppressed = llama_vocab_get_suppress_tokens(vocab, &n_suppressed);
    if (params.top_k > MAX_HEAP_TOP_K || params.logit_bias.size() + n_suppressed > MAX_BIASES || !starts_with_top_k(chain)) {
        return 0;
    }

    // each lowered token lets one more in; on a shortlist, a token would take only the first of two biases
    std::set<llama_token> lowered(suppressed, suppressed + n_suppressed);
    for (const llama_logit_bias & bias : params.logit_bias) {
        if (!(bias.bias <= 0.0f) || !lowered.insert(bias.token).second) {
            return 0;
        }
    }
    return params.top_k + lowered.size();
}

void common_shortlist(const float * logits, int n_vocab, int rank, std::vector<llama_token_data> & result) {
    constexpr int run = 64;

    std::priority_queue<float, std::vector<float>, std::greater<float>> best;
    result.clear();

    llama_token id = 0;
    for (; id < std::min(rank, n_vocab); ++id) {
        best.push(logits[id]);
        result.push_back({ id, logits[id], 0.0f });
    }
    for (; id < n_vocab; id += run) {
        const int   count = std::min(run, n_vocab - id);
        const float bar   = best.top();

        // this loop is vectorized, and most runs hold nothing
        int found = 0;
        for (int i = 0; i < count; ++i) {
            found += logits[id + i] > bar;
        }
        for (int i = 0; found && i < count; ++i) {
            if (logits[id + i] > best.top()) {
                best.pop();
                best.push(logits[id + i]);
                result.push_back({ id + i, logits[id + i], 0.0f });
            }
        }
    }
}
