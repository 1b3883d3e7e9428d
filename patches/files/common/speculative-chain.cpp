#include "speculative-chain.h"

#include "log.h"

#include "../src/llama-kv-share.h"
#include "../src/llama-mtp-draft.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#ifdef __ELF__
// so that these programs also run on a libllama without them
#pragma weak llama_kv_share_pages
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
    is_pooled(llama_kv_share_pages(ctx_dft) > 0),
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
    return batch_tgt.size() <= MAX_DEFERRED &&
        std::all_of(batch_tgt.tokens.begin(), batch_tgt.tokens.end(), [&](const common_batch::token & t) {
            return (is_pooled || t.seq_id == batch_tgt.tokens[0].seq_id) &&
                (size_t) t.seq_id < seqs.size() && seqs[t.seq_id].generating && t.id != LLAMA_TOKEN_NULL;
        });
}

bool common_speculative_chain::defer(const common_batch::token * tokens, int32_t n, const float * state_before, const float * states) {
    const llama_seq_id seq_id = tokens[0].seq_id;

    if (!settle(seq_id, tokens[0].pos[0], MAX_WIDTH - 1)) {
        return false;
    }
    for (int32_t i = 0; i < n; ++i) {
        const float * state = i == 0 ? state_before : states + (i - 1)*n_embd;
        seqs[seq_id].rows.push_back({ tokens[i].id, { state, state + n_embd } });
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

bool common_speculative_chain::can_draft(size_t n_seqs, int32_t n_drafts) const {
    return (is_pooled || n_seqs == 1) && n_drafts <= LLAMA_MTP_MAX_DRAFTS && MAX_WIDTH + n_drafts - 1 <= llama_n_ubatch(ctx);
}

void common_speculative_chain::draft(const std::vector<request> & requests) {
    std::vector<request> settled;

    int32_t n_drafts  = 0;
    size_t  n_waiting = 0;

    for (const request & r : requests) {
        r.tokens->clear();
        r.probs->clear();

        if (settle(r.seq_id, r.pos, MAX_WIDTH - 1)) {
            settled.push_back(r);

            n_drafts  = std::max(n_drafts,  r.n_drafts);
            n_waiting = std::max(n_waiting, seqs[r.seq_id].n_waiting());
        }
    }

    // several sequences make a wide batch, so they are padded no more than their drafts call for
    const size_t usual = settled.size() > 1 ? std::min<size_t>(draft_width, n_drafts + 2) : draft_width;
    const size_t width = n_waiting < usual ? usual : MAX_WIDTH;

    std::vector<request> together;

    for (const request & r : settled) {
        const sequence & s = seqs[r.seq_id];

        const size_t n_seqs = together.size() + 1;

        const bool is_alike = r.n_drafts == n_drafts && s.n_waiting() + std::min<size_t>(s.n_fed, s.pos_next) >= width - 1;
        const bool has_room = n_seqs*n_drafts <= LLAMA_MTP_MAX_CHOICES && n_seqs*(width + n_drafts - 1) <= llama_n_ubatch(ctx);

        if (is_pooled && is_alike && has_room) {
            together.push_back(r);
        } else {
            draft_together({ r }, width);
        }
    }

    if (!together.empty()) {
        draft_together(together, width);
    }
}

void common_speculative_chain::draft_together(const std::vector<request> & requests, size_t width) {
    const int32_t n_drafts = requests[0].n_drafts;

    size_t n_rows = 0;

    batch.clear();
    for (const request & r : requests) {
        n_rows = add_rows(r.seq_id, seqs[r.seq_id].n_waiting(), width - 1);

        for (int32_t i = 0; i < n_drafts; ++i) {
            add_to_batch(r.seq_id, r.pos + i, r.id_last, r.state);
        }
    }

    llama_token tokens[LLAMA_MTP_MAX_CHOICES];
    float       probs [LLAMA_MTP_MAX_CHOICES];

    const int32_t rc = llama_mtp_draft(ctx, batch.get(), n_drafts, tokens, probs);

    for (size_t i = 0; i < requests.size(); ++i) {
        const request & r = requests[i];

        if (finish_batch(r.seq_id, n_rows, rc)) {
            r.tokens->assign(tokens + i*n_drafts, tokens + (i + 1)*n_drafts);
            r.probs ->assign(probs  + i*n_drafts, probs  + (i + 1)*n_drafts);
        }
        llama_memory_seq_rm(mem, r.seq_id, r.pos, -1);
    }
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
        batch.clear();

        const size_t n = add_rows(seq_id, std::min(s.n_waiting(), MAX_WIDTH), MAX_WIDTH);

        if (!finish_batch(seq_id, n, llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get()))) {
            return false;
        }
    }
    return true;
}

size_t common_speculative_chain::add_rows(llama_seq_id seq_id, size_t n, size_t width) {
    sequence & s = seqs[seq_id];

    const size_t n_again = std::min({ width - n, s.n_fed, (size_t) s.pos_next });

    s.n_fed    -= n_again;
    s.pos_next -= n_again;
    llama_memory_seq_rm(mem, seq_id, s.pos_next, -1);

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
