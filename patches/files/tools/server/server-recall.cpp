#include "server-recall.h"

static bool restore(llama_context * ctx, llama_seq_id id, const common_state_data & data) {
    return !ctx || llama_state_seq_set_data_ext(ctx, data.data(), data.size(), id, LLAMA_STATE_SEQ_FLAGS_NONE) == data.size();
}

bool server_recall(
        const server_grid & grid,
        server_prompt_cache * cache,
        server_state_folder * folder,
        const server_slot_memory & memory,
        server_prompt & prompt,
        const server_task & task,
        const std::vector<common_adapter_lora_info> & lora,
        const std::function<void()> & save) {
    if (!grid.covers(task) || !task.params.cache_prompt) {
        return true;
    }

    const server_cuts cuts = grid.cuts(task);

    const auto reusable = [&](const server_prompt & cached) {
        return lora_should_clear_cache(cached.lora, lora) ? 0 : server_grid_reusable(cached, task.tokens, cuts);
    };
    const auto loses_much = [&](const server_prompt & cached) {
        const int32_t n_held = server_grid_held(cached);
        return grid.is_worth_saving(n_held - server_grid_shared(cached, task.tokens, cuts), n_held);
    };

    int32_t n_best = reusable(prompt);

    const auto is_better = [&](const server_prompt & cached) {
        const int32_t n = reusable(cached);
        if (!grid.is_worth_saving(n - n_best, cached.n_tokens())) {
            return false;
        }
        n_best = n;
        return true;
    };

    // taken out of the cache, where saving the slot might evict it
    std::list<server_prompt_cache_state> found;

    if (cache) {
        auto best = cache->states.rend();
        for (auto it = cache->states.rbegin(); it != cache->states.rend(); ++it) {
            if (is_better(it->prompt)) {
                best = it;
            }
        }
        if (best != cache->states.rend()) {
            found.splice(found.end(), cache->states, std::prev(best.base()));
        }
    }

    if (auto state = folder ? folder->load(is_better) : std::nullopt) {
        found.push_back(std::move(*state));
    }

    if (cache && (!found.empty() || loses_much(prompt))) {
        save();
    }

    bool ok = true;

    if (!found.empty()) {
        const auto & best = found.back();

        ok     = restore(memory.ctx_tgt, memory.id, best.data.main) && restore(memory.ctx_dft, memory.id, best.data.drft);
        prompt = best.prompt.clone();

        if (!ok || !loses_much(prompt)) {
            found.pop_back();
        }
    }

    if (cache) {
        cache->states.splice(cache->states.end(), found);
        cache->update();
    }

    return ok;
}
