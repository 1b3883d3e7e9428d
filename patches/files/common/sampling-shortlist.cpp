#include "sampling-shortlist.h"

#include "log.h"

#include "../src/llama-grammar-mask.h"
#include "../src/llama-logit-tops.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <queue>
#include <string_view>

#if defined(__SSE2__) || defined(_M_X64)
#include <emmintrin.h>
#define SHORTLIST_SSE2
#endif

#ifdef __ELF__
#pragma weak llama_get_logit_tops_ith
#endif

static constexpr int MAX_HEAP_TOP_K = 128; // beyond this, top-k sorts by buckets

static bool is_enabled() {
    static const char * off = std::getenv("LLAMA_NO_SHORTLIST");
    return !off || std::string_view(off) == "0";
}

static std::string_view step_name(llama_sampler * chain, int i) {
    return i < llama_sampler_chain_n(chain) ? llama_sampler_name(llama_sampler_chain_get(chain, i)) : "";
}

// how many of the best tokens the chain looks at after its biases and penalties, or 0 if it may look at all
static int rank_of(llama_sampler * chain, const common_params_sampling & params) {
    for (const llama_logit_bias & bias : params.logit_bias) {
        if (!(bias.bias < INFINITY)) {
            return 0; // it would make a NaN of a forbidden token
        }
    }
    for (int i = 0;; ++i) {
        const std::string_view name = step_name(chain, i);
        if (name == "top-k") {
            return params.top_k <= MAX_HEAP_TOP_K ? params.top_k : 0;
        }
        if (name == "temp-ext") {
            return params.temp == 0.0f && params.dynatemp_range == 0.0f && step_name(chain, i + 1) == "greedy";
        }
        // a question mark: switched off
        if (name != "logit-bias" && name != "penalties" && name != "dry" && name.substr(0, 1) != "?") {
            return 0;
        }
    }
}

const float * common_shortlist_tops(llama_context * ctx, int32_t idx) {
    const auto get = &llama_get_logit_tops_ith;

    return get ? get(ctx, idx) : nullptr;
}

int common_shortlist_window(llama_sampler * chain, const common_params_sampling & params) {
    int window = 0;
    for (int i = 0; i < llama_sampler_chain_n(chain); ++i) {
        const std::string_view name = step_name(chain, i);
        window = std::max(window, name == "penalties" ? params.penalty_last_n : name == "dry" ? params.dry_penalty_last_n : 0);
    }
    return window;
}

static constexpr int RUN = 32;

static void prefetch([[maybe_unused]] const float * run, [[maybe_unused]] uintptr_t ahead) {
#ifdef SHORTLIST_SSE2
    _mm_prefetch((const char *) ((uintptr_t) run + ahead),      _MM_HINT_T0);
    _mm_prefetch((const char *) ((uintptr_t) run + ahead + 64), _MM_HINT_T0);
#endif
}

static bool any_above(const float * run, float bar) {
#ifdef SHORTLIST_SSE2
    // with a NaN, the maximum is the second operand
    const __m128 bars = _mm_set1_ps(bar);
    __m128       even = bars;
    __m128       odd  = bars;
    for (int i = 0; i < RUN; i += 8) {
        even = _mm_max_ps(_mm_loadu_ps(run + i),     even);
        odd  = _mm_max_ps(_mm_loadu_ps(run + i + 4), odd);
    }
    return _mm_movemask_ps(_mm_cmpgt_ps(_mm_max_ps(even, odd), bars));
#else
    int found = 0;
    for (int i = 0; i < RUN; ++i) {
        found |= run[i] > bar;
    }
    return found;
#endif
}

// `ahead` is how many bytes on to fetch meanwhile
static void collect_above(const float * logits, int begin, int end, float bar, uintptr_t ahead, std::vector<llama_token_data> & result) {
    for (int id = begin; id < end; id += RUN) {
        const int count = std::min(RUN, end - id);

        prefetch(logits + id, ahead);
        if (count == RUN && !any_above(logits + id, bar)) {
            continue;
        }
        for (int i = id; i < id + count; ++i) {
            if (logits[i] > bar) {
                result.push_back({ i, logits[i], 0.0f });
            }
        }
    }
}

static void collect_above(const float * logits, const float * tops, int begin, int end, float bar, std::vector<llama_token_data> & result) {
    result.clear();
    if (!tops) {
        // the processor's own prefetching stops at the end of each page
        collect_above(logits, begin, end, bar, 4096, result);
        return;
    }

    // all are asked for before the first is read
    std::vector<llama_token_data> runs;
    collect_above(tops, begin/LLAMA_LOGIT_RUN, (end + LLAMA_LOGIT_RUN - 1)/LLAMA_LOGIT_RUN, bar, 1024, runs);
    for (const llama_token_data & run : runs) {
        for (int i = 0; i < LLAMA_LOGIT_RUN; i += RUN) {
            prefetch(logits + run.id*LLAMA_LOGIT_RUN + i, 0);
        }
    }
    for (const llama_token_data & run : runs) {
        collect_above(logits, std::max(begin, run.id*LLAMA_LOGIT_RUN), std::min(end, (run.id + 1)*LLAMA_LOGIT_RUN), bar, 0, result);
    }
}

llama_grammar_mask * common_shortlist::mask() {
    if (!grammar_mask) {
        // a call, unlike an address, is bound when it is made, so these programs still load with upstream's libllama
        grammar_mask.reset(llama_grammar_mask_init(), [](llama_grammar_mask * m) { llama_grammar_mask_free(m); });
    }
    return grammar_mask.get();
}

void common_shortlist::apply_grammar(llama_sampler * grammar, llama_token_data_array * cur_p) {
    if (is_enabled()) {
        llama_grammar_mask_apply(mask(), grammar, cur_p);
    } else {
        llama_sampler_apply(grammar, cur_p);
    }
}

void common_shortlist::mark_changed(const common_shortlist_request & request) {
    const int n_vocab = llama_vocab_n_tokens(request.vocab);
    changed.assign((n_vocab + 63) / 64, 0);

    const auto mark = [&](llama_token id) {
        if (id >= 0 && id < n_vocab) {
            changed[id / 64] |= uint64_t(1) << (id % 64);
        }
    };

    for (const llama_logit_bias & bias : request.params.logit_bias) {
        mark(bias.token);
    }

    int32_t n_suppressed = 0;
    const llama_token * suppressed = llama_vocab_get_suppress_tokens(request.vocab, &n_suppressed);
    std::for_each(suppressed, suppressed + n_suppressed, mark);

    if (common_shortlist_window(request.chain, request.params) > 0) {
        std::for_each(request.recent, request.recent + request.n_recent, mark);
    }
}

// Appends the tokens from `rank` on that are allowed and among the best `rank` up to them, and all the changed ones.
// Those never raise the bar, so it is at most what top-k's heap will hold, wherever the chain moves them.
void common_shortlist::scan(const common_shortlist_request & request, const float * logits, int n_vocab, int rank, std::vector<llama_token_data> & result) {
    constexpr int max_stretch = 16384;

    std::priority_queue<float, std::vector<float>, std::greater<float>> best(std::greater<float>(), std::vector<float>(rank, -INFINITY));

    // a stretch as long as all before it holds about `rank` tokens above the bar, which the grammar judges together
    for (int begin = 0, end = rank; begin < n_vocab; begin = end, end += std::min({ end, max_stretch, n_vocab - end })) {
        collect_above(logits, request.tops, begin, end, best.top(), batch);
        if (request.grammar) {
            llama_token_data_array array = { batch.data(), batch.size(), -1, false };
            apply_grammar(request.grammar, &array);
        }
        for (const llama_token_data & token : batch) {
            if (token.logit > best.top() && !is_changed(token.id)) {
                best.pop();
                best.push(token.logit);
                if (token.id >= rank) {
                    result.push_back(token);
                }
            }
        }
    }

    const size_t n_unchanged = result.size();
    for (size_t word = 0; word < changed.size(); ++word) {
        llama_token id = 64 * word;
        for (uint64_t bits = changed[word]; bits; bits >>= 1, ++id) {
            if (bits & 1 && id >= rank) {
                result.push_back({ id, logits[id], 0.0f });
            }
        }
    }
    std::inplace_merge(result.begin(), result.begin() + n_unchanged, result.end(), [](const auto & a, const auto & b) { return a.id < b.id; });
}

bool common_shortlist::select(const common_shortlist_request & request, const float * logits, std::vector<llama_token_data> & result) {
    const int n_vocab = llama_vocab_n_tokens(request.vocab);
    const int rank    = is_enabled() ? std::min(rank_of(request.chain, request.params), n_vocab) : 0;
    if (rank <= 0) {
        return false;
    }

    // the heap starts with these, allowed or not
    result.clear();
    for (llama_token id = 0; id < rank; ++id) {
        result.push_back({ id, logits[id], 0.0f });
    }

    const auto add = [&](llama_token id) {
        if (id >= rank && id < n_vocab) {
            result.push_back({ id, logits[id], 0.0f });
        }
    };

    if (request.forced != LLAMA_TOKEN_NULL) {
        add(request.forced);
    } else if (const auto * few = request.grammar ? llama_grammar_mask_few(mask(), request.grammar) : nullptr) {
        std::for_each(few->begin(), few->end(), add);
    } else {
        mark_changed(request);
        scan(request, logits, n_vocab, rank, result);
    }

    if (!has_logged) {
        COM_TRC("a shortlist of %zu tokens in %d%s\n", result.size(), n_vocab, request.tops ? ", by their tops" : "");
        has_logged = true;
    }
    return true;
}
