#pragma once

// Which tokens a grammar allows, with the answers of llama_sampler_apply() at a fraction of its cost.
//
// A mask turns the sets of stacks that it meets into the states of an automaton, so that a character costs one
// look-up. It holds nothing but that cache: any mask serves any grammar sampler, in any state.

#include "llama.h"

#include <vector>

struct llama_grammar_mask;

LLAMA_API llama_grammar_mask * llama_grammar_mask_init();
LLAMA_API void                 llama_grammar_mask_free(llama_grammar_mask * mask);

// does what llama_sampler_apply(grammar, cur_p) does
LLAMA_API void llama_grammar_mask_apply(llama_grammar_mask * mask, llama_sampler * grammar, llama_token_data_array * cur_p);

// A short, ascending list outside which the grammar allows no token, or null if it allows many.
// The list lasts until the mask is used again.
LLAMA_API const std::vector<llama_token> * llama_grammar_mask_few(llama_grammar_mask * mask, llama_sampler * grammar);
