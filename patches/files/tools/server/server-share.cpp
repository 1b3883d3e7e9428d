#include "server-share.h"

#include "ggml-invariant.h"
#include "log.h"

#include "../../src/llama-kv-share.h"

#include <algorithm>
#include <stdexcept>

#ifdef __ELF__
// so that the server also runs on a libllama without them
#pragma weak llama_kv_share_allow
#pragma weak llama_kv_share_pages
#endif

// cells for the next round: its batch, and what a drafter writes ahead of that
static constexpr int32_t ROUND_CELLS = 2*GGML_INVARIANT_MAX_BATCH;

void server_share::allow(const common_params & params) {
    if (const auto allow = &llama_kv_share_allow) {
        allow(!params.ctx_shift && params.n_cache_reuse == 0);
    }
}

void server_share::init(llama_context * ctx_tgt, llama_context * ctx_dft, common_speculative * spec, int n_slots, callbacks on) {
    const auto pages_of = &llama_kv_share_pages;

    *this = {};

    this->ctx_tgt = ctx_tgt;
    this->ctx_dft = ctx_dft;
    this->spec    = spec;
    this->on      = std::move(on);

    n_pages = pages_of ? pages_of(ctx_tgt) : 0;
    seats.resize(n_slots);

    if (n_pages > 0) {
        LOG_INF("%s: %d slots share the context, each as if it were alone\n", __func__, n_slots);
    }
}

uint32_t server_share::pages(int32_t n_tokens, int32_t n_copies) const {
    const uint32_t n = n_tokens == 0 ? 0 : (n_tokens + ROUND_CELLS + LLAMA_KV_SHARE_PAGE - 1)/LLAMA_KV_SHARE_PAGE;

    return std::min(n, n_pages)*(1 + n_copies);
}

bool server_share::ever_fits(int32_t n_tokens, int32_t n_copies) const {
    return pages(n_tokens, n_copies) <= n_pages;
}

bool server_share::admits(const slots_t & slots, int id_task, int32_t n_tokens, int32_t n_copies) {
    uint32_t n_busy = 0;
    for (const slot & s : slots) {
        n_busy += s.kind == slot::IDLE ? 0 : pages(s);
    }

    // once all are idle any task may start, for the one that waited may have hung up
    const bool is_next = id_waiting < 0 || id_waiting == id_task || n_busy == 0;
    const bool fits    = n_busy + pages(n_tokens, n_copies) <= n_pages;

    if (is_next) {
        id_waiting = fits ? -1 : id_task;
    }
    return is_next && fits;
}

void server_share::make_room(slots_t slots, int id, int32_t n_tokens, int32_t n_copies) const {
    slots[id].kind     = slot::PROMPT;
    slots[id].n_wanted = n_tokens;
    slots[id].n_copies = n_copies;

    uint32_t n_busy = 0;
    for (const slot & s : slots) {
        n_busy += s.kind == slot::IDLE ? 0 : pages(s);
    }
    evict_idle(slots, n_busy);
}

void server_share::evict_idle(const slots_t & slots, uint32_t n_busy) const {
    std::vector<int> idle;
    for (size_t id = 0; id < slots.size(); ++id) {
        if (slots[id].kind == slot::IDLE && slots[id].n_held > 0) {
            idle.push_back(id);
        }
    }
    std::sort(idle.begin(), idle.end(), [&](int a, int b) { return slots[a].t_last_used > slots[b].t_last_used; });

    for (const int id : idle) {
        if (n_busy + pages(slots[id]) <= n_pages) {
            n_busy += pages(slots[id]);
        } else {
            on.evict(id);
        }
    }
}

void server_share::launched(int id) {
    seats[id].age = ++n_launched;
}

bool server_share::released(int id) {
    const bool was_out = seats[id].is_out;

    seats[id] = {};

    return was_out;
}

void server_share::swap_out(int id) {
    LOG_INF("%s: slot %d waits in host memory, for the context is full\n", __func__, id);

    common_speculative_end(spec, id);

    for (const auto & [ctx, state] : { std::pair(ctx_tgt, &seats[id].state_tgt), std::pair(ctx_dft, &seats[id].state_dft) }) {
        if (!ctx) {
            continue;
        }
        state->resize(llama_state_seq_get_size(ctx, id));
        if (llama_state_seq_get_data(ctx, state->data(), state->size(), id) != state->size()) {
            throw std::runtime_error("failed to save the state of a slot that has to wait");
        }
        seats[id].is_out = true;
        llama_memory_seq_rm(llama_get_memory(ctx), id, -1, -1);
    }
}

void server_share::swap_in(int id) {
    for (const auto & [ctx, state] : { std::pair(ctx_tgt, &seats[id].state_tgt), std::pair(ctx_dft, &seats[id].state_dft) }) {
        if (ctx && llama_state_seq_set_data(ctx, state->data(), state->size(), id) != state->size()) {
            throw std::runtime_error("failed to restore the state of a slot that has waited");
        }
        *state = std::vector<uint8_t>();
    }
    seats[id].is_out = false;
}

void server_share::plan(const slots_t & slots) {
    std::vector<int> busy;
    for (size_t id = 0; id < slots.size(); ++id) {
        seats[id].has_turn = false;
        if (slots[id].kind != slot::IDLE) {
            busy.push_back(id);
        }
    }
    std::sort(busy.begin(), busy.end(), [&](int a, int b) { return seats[a].age < seats[b].age; });

    std::vector<int> present;
    uint32_t         n_taken = 0;

    for (const int id : busy) {
        if (present.empty() || slots[id].kind == slot::OTHER || n_taken + pages(slots[id]) <= n_pages) {
            n_taken += pages(slots[id]);
            present.push_back(id);
        } else if (!seats[id].is_out && slots[id].n_held > 0) {
            swap_out(id);
        }
    }

    evict_idle(slots, n_taken);

    for (const int id : present) {
        if (seats[id].is_out) {
            swap_in(id);
            if (slots[id].kind == slot::REPLY) {
                on.resume(id);
            }
        }
    }

    choose_turn(slots, present);
}

void server_share::choose_turn(const slots_t & slots, const std::vector<int> & present) {
    std::vector<int> readers;
    std::vector<int> writers;

    for (const int id : present) {
        if (slots[id].kind != slot::OTHER) {
            (slots[id].kind == slot::PROMPT ? readers : writers).push_back(id);
        }
    }

    last_replied = readers.empty() || (!writers.empty() && !last_replied);

    if (!last_replied) {
        std::sort(readers.begin(), readers.end());

        const auto next = std::upper_bound(readers.begin(), readers.end(), last_reader);

        last_reader = next == readers.end() ? readers.front() : *next;
        seats[last_reader].has_turn = true;

        return;
    }

    draft_max = writers.size() > 1 ? GGML_INVARIANT_MAX_BATCH/writers.size() - 1 : INT32_MAX;

    // only a draft from a round with fewer replies can be too long, and then some sit this round out
    int64_t n_tokens = 0;
    for (const int id : writers) {
        const int64_t n = 1 + (int64_t) (slots[id].n_pending > 0 ? slots[id].n_pending : draft_max);

        if (n_tokens == 0 || n_tokens + n <= GGML_INVARIANT_MAX_BATCH) {
            n_tokens += n;
            seats[id].has_turn = true;
        }
    }
}
