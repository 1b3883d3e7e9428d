#pragma once

#include "common.h"
#include "speculative.h"

#include <functional>
#include <vector>

// Lets slots share one context so that each request gets the bits that it would get alone.
//
// The context's pool keeps the sequences' cells apart. This keeps their batches apart: an iteration is either one batch
// of one prompt, or one round of all the replies, narrow enough to be invariant. And no request fails for lack of room
// that others took: a new one waits until its prompt fits, and when replies outgrow the pool, the youngest wait in
// host memory.
class server_share {
public:
    struct slot {
        enum kind_t { IDLE, PROMPT, REPLY, OTHER } kind;

        int32_t n_held;      // tokens in its memory
        int32_t n_wanted;    // and once its prompt is read
        int32_t n_copies;    // slots that wait for a copy of it
        int32_t n_pending;   // drafted tokens that it has to decode again
        int64_t t_last_used;
    };

    using slots_t = std::vector<slot>;

    struct callbacks {
        std::function<void(int)> evict;  // saves and clears an idle slot
        std::function<void(int)> resume; // a reply's state is back
    };

    // call before the contexts are made
    static void allow(const common_params & params);

    void init(llama_context * ctx_tgt, llama_context * ctx_dft, common_speculative * spec, int n_slots, callbacks on);

    explicit operator bool() const { return n_pages > 0; }

    bool ever_fits(int32_t n_tokens, int32_t n_copies) const;

    // whether a task may start now; the first that may not is served before any later one
    bool admits(const slots_t & slots, int id_task, int32_t n_tokens, int32_t n_copies);

    // evicts idle slots until slot `id` has room for so many tokens, if that is enough
    void make_room(slots_t slots, int id, int32_t n_tokens, int32_t n_copies = 0) const;

    void launched(int id);

    // true if the slot's state was waiting in host memory, and is now lost
    bool released(int id);

    // chooses who is in the next batch, and makes room for them
    void plan(const slots_t & slots);

    bool has_turn(int id) const { return n_pages == 0 || seats[id].has_turn; }

    int32_t n_draft_max() const { return draft_max; }

private:
    struct seat {
        uint64_t age      = 0; // lower is older
        bool     has_turn = false;
        bool     is_out   = false;

        std::vector<uint8_t> state_tgt;
        std::vector<uint8_t> state_dft;
    };

    uint32_t pages(int32_t n_tokens, int32_t n_copies = 0) const;
    uint32_t pages(const slot & s) const { return pages(std::max(s.n_held, s.n_wanted), s.n_copies); }

    void evict_idle(const slots_t & slots, uint32_t n_busy) const;

    void swap_out(int id);
    void swap_in (int id);

    void choose_turn(const slots_t & slots, const std::vector<int> & present);

    llama_context *      ctx_tgt = nullptr;
    llama_context *      ctx_dft = nullptr;
    common_speculative * spec    = nullptr;

    callbacks on;

    uint32_t n_pages = 0;

    std::vector<seat> seats;

    uint64_t n_launched   = 0;
    int      id_waiting   = -1; // a task
    int      last_reader  = -1;
    bool     last_replied = true;
    int32_t  draft_max    = INT32_MAX;
};
