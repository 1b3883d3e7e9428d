#pragma once

// A sampler chain that comes to top-k after steps that change few logits need not be given the whole vocabulary.
//
// Top-k keeps a heap, and passes over any token that is no better than the k best before it. A shortlist holds, in the
// order of their ids, all the tokens that the heap could take in. So the chain leaves the same candidates in the same
// order as it would from the whole vocabulary, even among equal logits, and draws the same random numbers.
//
// LLAMA_NO_SHORTLIST=1 turns off all that is here.

#include "common.h"

#include <memory>
#include <vector>

struct llama_grammar_mask;

struct common_shortlist_request {
    llama_sampler                * chain;
    const common_params_sampling & params;
    const llama_vocab            * vocab;

    // the last accepted tokens, in any order: at least common_shortlist_window() of them, if there are so many
    const llama_token * recent;
    size_t              n_recent;

    // what is applied before the chain
    llama_sampler * grammar; // or null
    llama_token     forced;  // the only token that is allowed, or LLAMA_TOKEN_NULL

    const float * tops; // or null
};

// what llama-logit-tops.h has for this output, if libllama has that
const float * common_shortlist_tops(llama_context * ctx, int32_t idx);

// how many of the last tokens the penalties of `chain` remember
int common_shortlist_window(llama_sampler * chain, const common_params_sampling & params);

// Working space and caches, on which no result depends.
class common_shortlist {
public:
    // Gives the candidates with their logits unchanged, or returns false if the chain needs the whole vocabulary.
    bool select(const common_shortlist_request & request, const float * logits, std::vector<llama_token_data> & result);

    // does what llama_sampler_apply(grammar, cur_p) does
    void apply_grammar(llama_sampler * grammar, llama_token_data_array * cur_p);

private:
    void mark_changed(const common_shortlist_request & request);
    void scan(const common_shortlist_request & request, const float * logits, int n_vocab, int rank, std::vector<llama_token_data> & result);

    bool is_changed(llama_token id) const { return changed[id / 64] >> (id % 64) & 1; }

    llama_grammar_mask * mask();

    std::shared_ptr<llama_grammar_mask> grammar_mask;
    std::vector<uint64_t>               changed; // a bit for each token that a bias or a penalty may move
    std::vector<llama_token_data>       batch;
    bool                                has_logged = false;
};
