#include "server-grid.h"

#include "ggml-invariant.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <set>

#ifdef __ELF__
// so that the server also runs on a ggml without it
#pragma weak ggml_batch_invariant
#endif

static constexpr uint32_t CUTS_MAGIC = 0x54554353; // "SCUT"

void server_grid::init(const llama_context * ctx) {
    const char * off = std::getenv("LLAMA_NO_PROMPT_GRID");

    const auto is_invariant = &ggml_batch_invariant;

    width = is_invariant && is_invariant() && !(off && std::string(off) == "1") ? llama_n_ubatch(ctx) : 0;
    vocab = llama_model_get_vocab(llama_get_model(ctx));
}

bool server_grid::covers(const server_task & task) const {
    return width > 0 && task.params.n_cache_reuse == 0 &&
        (task.type == SERVER_TASK_TYPE_COMPLETION || task.type == SERVER_TASK_TYPE_INFILL);
}

server_cuts server_grid::cuts(const server_task & task) const {
    server_cuts res;
    if (!covers(task)) {
        return res;
    }

    const auto & tokens = task.tokens;

    std::set<size_t> replies;
    for (const auto & span : task.params.message_spans.spans) {
        if (span.role == COMMON_CHAT_ROLE_ASSISTANT) {
            replies.insert(span.pos);
        }
    }

    // A cut where a reply begins leaves the next turn little but that reply to read again. Such cuts stay half a batch
    // apart, so that a prompt of many short messages is still read in wide batches.
    int32_t start      = 0;
    int32_t next_reply = 0;

    for (int32_t i = 1; i < task.n_tokens(); ++i) {
        if (tokens[i - 1] == LLAMA_TOKEN_NULL) { // media are batches of their own, and the text after them starts one
            start      = i;
            next_reply = 0;
            continue;
        }

        // a raw prompt has no roles, but may have ends of turns
        const bool is_reply = i >= next_reply && (replies.empty() ? llama_vocab_is_eog(vocab, tokens[i - 1]) : replies.count(i) > 0);
        if (is_reply) {
            next_reply = i + width/2;
        }

        if (is_reply || i - start == width || tokens[i] == LLAMA_TOKEN_NULL) {
            res.push_back(i);
            start = i;
        }
    }

    return res;
}

bool server_grid::is_worth_saving(int32_t n_tokens, int32_t n_total) const {
    return n_tokens >= std::clamp(n_total/16, width, 4*width);
}

int32_t server_grid_shared(const server_prompt & cached, size_t n_same_tokens, const server_cuts & cuts) {
    const auto same = std::mismatch(cuts.begin(), cuts.end(), cached.cuts.begin(), cached.cuts.end()).first;
    const auto end  = std::upper_bound(cuts.begin(), same, (int32_t) n_same_tokens);

    return end == cuts.begin() ? 0 : *std::prev(end);
}

int32_t server_grid_shared(const server_prompt & cached, const server_tokens & tokens, const server_cuts & cuts) {
    return server_grid_shared(cached, cached.tokens.get_common_prefix(tokens), cuts);
}

int32_t server_grid_held(const server_prompt & cached) {
    return server_grid_shared(cached, cached.tokens.size(), cached.cuts);
}

int32_t server_grid_reusable(const server_prompt & cached, const server_tokens & tokens, const server_cuts & cuts) {
    const int32_t n_shared = server_grid_shared(cached, tokens, cuts);

    int32_t res = cached.checkpoints.empty() ? n_shared : 0;
    for (const auto & ckpt : cached.checkpoints) {
        if (ckpt->n_tokens <= n_shared) {
            res = ckpt->n_tokens;
        }
    }

    return res;
}

size_t server_grid_append(const std::string & path, const server_cuts & cuts) {
    const uint32_t head[2] = { CUTS_MAGIC, (uint32_t) cuts.size() };
    const size_t   size    = cuts.size()*sizeof(int32_t);

    std::ofstream file(path, std::ios::binary | std::ios::app);
    file.write((const char *) head, sizeof(head)).write((const char *) cuts.data(), size).flush();

    return file ? sizeof(head) + size : 0;
}

size_t server_grid_read(const std::string & path, size_t offset, server_cuts & cuts) {
    std::ifstream file(path, std::ios::binary);

    uint32_t head[2];
    if (!file.seekg(offset).read((char *) head, sizeof(head)) || head[0] != CUTS_MAGIC) {
        return 0;
    }

    for (int32_t cut; cuts.size() < head[1] && file.read((char *) &cut, sizeof(cut));) {
        cuts.push_back(cut);
    }

    return sizeof(head) + cuts.size()*sizeof(int32_t);
}
