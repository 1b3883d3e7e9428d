#pragma once

#include "server-grid.h"
#include "server-state-folder.h"

#include <functional>

// Gives a slot the saved state that spares the most reading, from the prompt cache or from the folder. Either may be null.
//
// The scheduler goes by shares of a prompt's length, so it overlooks a conversation that has a long system prompt in
// common with the side request that displaces it. `save` puts the slot in the prompt cache; it is called if the slot
// is about to lose much. Returns false if the slot's memory is left broken, and must be cleared.
bool server_recall(
        const server_grid & grid,
        server_prompt_cache * cache,
        server_state_folder * folder,
        const server_slot_memory & memory,
        server_prompt & prompt,
        const server_task & task,
        const std::vector<common_adapter_lora_info> & lora,
        const std::function<void()> & save);
