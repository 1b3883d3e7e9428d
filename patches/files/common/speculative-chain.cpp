#include "speculative-chain.h"

#include "log.h"

#include "../src/llama-mtp-draft.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#ifdef __ELF__
// so that these programs also run on a libllama without them
#pragma weak llama_mtp_draft_init
#pragma weak llama_mtp_draft
#endif

std::unique_ptr<common_speculative_chain> common_speculative_chain::create(llama_context * ctx_dft, uint32_t n_seq, int32_t n_max) {
    const char * enabled = getenv("LLAMA_MTP_CHAIN");
    const auto   init    = &llama_mtp_draft_init;

    if ((enabled && strcmp(enabled, "0") == 0) || llama_n_ubatch(ctx_dft) < MAX_WIDTH || !init || !init(ctx_dft)) {
        return nullptr;
    }
    return std::make_unique<common_speculative_chain>(ctx_dft, n_seq, n_max);
}

common_speculative_chain::common_speculative_chain(llama_context * ctx_dft, uint32_t n_seq, int32_t n_max) :
    ctx(ctx_dft),
    mem(llama_get_memory(ctx_dft)),
    n_embd(llama_model_n_embd_out(llama_get_model(ctx_dft))),
    // a round leaves its first token and the accepted drafts, and the next one adds a token
    draft_width(std::min<size_t>(MAX_WIDTH, std::max(n_max, 0) + 2)),
    batch(ctx_dft),
    seqs(n_seq) {
}

void common_speculative_chain::begin(llama_seq_id seq_id) {
    seqs[seq_id].generating = true;
}

bool common_speculative_chain::end(llama_seq_id seq_id, llama_pos pos) {
    seqs[seq_id].generating = false;

    return catch_up(seq_id, pos);
}

bool common_speculative_chain::can_defer(const common_batch & batch_tgt) const {
    const llama_seq_id seq_id = batch_tgt.tokens[0].seq_id;

    return batch_tgt.size() <= MAX_DEFERRED && (size_t) seq_id < seqs.size() && seqs[seq_id].generating &&
        std::all_of(batch_tgt.tokens.begin(), batch_tgt.tokens.end(), [&](const common_batch::token & t) {
            return t.seq_id == seq_id && t.id != LLAMA_TOKEN_NULL;
        });
}

bool common_speculative_chain::defer(const common_batch & batch_tgt, const float * state_before, const float * states) {
    const llama_seq_id seq_id = batch_tgt.tokens[0].seq_id;

    if (!settle(seq_id, batch_tgt.tokens[0].pos[0], MAX_WIDTH - 1)) {
        return false;
    }
    for (int32_t i = 0; i < batch_tgt.size(); ++i) {
        const float * state = i == 0 ? state_before : states + (i - 1)*n_embd;
        seqs[seq_id].rows.push_back({ batch_tgt.tokens[i].id, { state, state + n_embd } });
    }
    return true;
}

bool common_speculative_chain::catch_up(llama_seq_id seq_id, llama_pos pos) {
    sequence & s = seqs[seq_id];

    const bool ok = s.n_waiting() == 0 || settle(seq_id, pos, 0);

    s.rows.clear();
    s.n_fed = 0;

    return ok;
}

bool common_speculative_chain::can_draft(int32_t n_drafts) const {
    return n_drafts <= LLAMA_MTP_MAX_DRAFTS && MAX_WIDTH + n_drafts - 1 <= llama_n_ubatch(ctx);
}

void common_speculative_chain::draft(llama_seq_id seq_id, llama_pos pos, llama_token id_last, const float * state, int32_t n_drafts,
        llama_tokens & tokens, std::vector<float> & probs) {
    sequence & s = seqs[seq_id];

    tokens.clear();
    probs.clear();

    if (!settle(seq_id, pos, MAX_WIDTH - 1)) {
        return;
    }

    const size_t width = s.n_waiting() < draft_width ? draft_width : MAX_WIDTH;
    const size_t n     = start_batch(seq_id, s.n_waiting(), width - 1);

    for (int32_t i = 0; i < n_drafts; ++i) {
        add_to_batch(seq_id, pos + i, id_last, state);
    }

    tokens.resize(n_drafts);
    probs.resize(n_drafts);

    if (!finish_batch(seq_id, n, llama_mtp_draft(ctx, batch.get(), n_drafts, tokens.data(), probs.data()))) {
        tokens.clear();
        probs.clear();
    }
    llama_memory_seq_rm(mem, seq_id, pos, -1);
}

bool common_speculative_chain::settle(llama_seq_id seq_id, llama_pos pos, size_t n_left) {
    sequence & s = seqs[seq_id];

    s.pos_next = llama_memory_seq_pos_max(mem, seq_id) + 1;

    if (pos >= s.pos_next && size_t(pos - s.pos_next) <= s.n_waiting()) {
        s.rows.resize(s.n_fed + (pos - s.pos_next));
    } else {
        // the sequence has gone back, or has jumped as it does after an image
        llama_memory_seq_rm(mem, seq_id, pos, -1);
        s.rows.clear();
        s.n_fed    = 0;
        s.pos_next = pos;
    }

    while (s.n_waiting() > n_left) {
        const size_t n = start_batch(seq_id, std::min(s.n_waiting(), MAX_WIDTH), MAX_WIDTH);

        if (!finish_batch(seq_id, n, llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get()))) {
            return false;
        }
    }
    return true;
}

size_t common_speculative_chain::start_batch(llama_seq_id seq_id, size_t n, size_t width) {
    sequence & s = seqs[seq_id];

    const size_t n_again = std::min({ width - n, s.n_fed, (size_t) s.pos_next });

    s.n_fed    -= n_again;
    s.pos_next -= n_again;
    llama_memory_seq_rm(mem, seq_id, s.pos_next, -1);

    batch.clear();
    for (size_t i = 0; i < n_again + n; ++i) {
        const row & r = s.rows[s.n_fed + i];
        add_to_batch(seq_id, s.pos_next + i, r.token, r.state.data());
    }
    return n_again + n;
}

void common_speculative_chain::add_to_batch(llama_seq_id seq_id, llama_pos pos, llama_token token, const float * state) {
    batch.set_embd_state(batch.add(token, pos, seq_id, false), { state, 1, n_embd });
}

bool common_speculative_chain::finish_batch(llama_seq_id seq_id, size_t n, int32_t rc) {
    sequence & s = seqs[seq_id];

    if (rc != 0) {
        LOG_ERR("%s: the MTP head failed at position %d, rc = %d\n", __func__, s.pos_next, rc);
        return false;
    }

    s.n_fed    += n;
    s.pos_next += n;
    for (; s.n_fed > MAX_WIDTH; s.n_fed--) {
        s.rows.pop_front();
    }
    return true;
}
