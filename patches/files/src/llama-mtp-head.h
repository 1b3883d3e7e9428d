#pragma once

// One MTP head for the architectures that define none: a dense decoder block that takes only its attention
// sizes and its RoPE base from the model.
//
// To give an architecture this head, list it in llama_mtp_head_is_shared(), and have its graph narrow the last
// layer only if crop_before_nextn() and pass the normed hidden state through build_nextn_state().

#include "llama-model.h"

#include <memory>

bool llama_mtp_head_is_shared(const llama_model & model);

void llama_mtp_head_load(llama_model_base & model, llama_model_loader & ml);

// Loads the head's own output matrix, if it has one, and the list of tokens that its rows stand for.
void llama_mtp_head_load_output(llama_model_base & model, llama_model_loader & ml, int il, int flags);

// plain NeoX rotation, whatever the model's scaling
llama_rope_params llama_mtp_head_rope(const llama_model & model);

std::unique_ptr<llm_graph_context> llama_mtp_head_graph(const llm_graph_params & params);

// The logits of the whole vocabulary from a head's normed output. Tokens outside its draft vocabulary get -inf.
ggml_tensor * llama_mtp_head_logits(const llm_graph_context & graph, const llama_layer & layer, ggml_tensor * cur);
