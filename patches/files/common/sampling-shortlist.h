#pragma once

// A sampler chain that starts with top-k looks at few tokens, so it need not be given the whole vocabulary.

#include "common.h"

#include <vector>

// the rank down to which a token can survive the first steps of `chain`, or 0 if any token can
int common_shortlist_rank(llama_sampler * chain, const common_params_sampling & params, const llama_vocab * vocab);

// In the order of their ids, the tokens that are among the best `rank` of those up to them. These are all that
// a heap selection would ever take in, so it gives the same result from them as from all tokens, even for ties.
void common_shortlist(const float * logits, int n_vocab, int rank, std::vector<llama_token_data> & result);
