#include "llama-mtp-chain.h"

#include "llama-mtp-block.h"
#include "llama-mtp-draft.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace {

constexpr uint32_t SHORT_VOCAB = 32768;
constexpr float    MISS_ROUNDS = 32; // that the share of misses is averaged over

struct chain_result {
    int32_t row;
    float   prob;
};

// The first step takes all the known tokens of each sequence, and each later one its next place.
class chain_input : public llm_graph_input_i {
public:
    explicit chain_input(size_t n_seqs) : n_seqs(n_seqs) {}

    void set_input(const llama_ubatch * ubatch) override {
        const size_t length = ubatch->n_tokens/n_seqs;

        const auto set = [](ggml_tensor * t, const void * data, size_t i, size_t size) { ggml_backend_tensor_set(t, data, i*size, size); };

        for (size_t s = 0; s < n_seqs; ++s) {
            set(tokens, ubatch->token      + s*length,               s, ggml_nbytes(tokens)/n_seqs);
            set(states, ubatch->embd_state + s*length*states->ne[0], s, ggml_nbytes(states)/n_seqs);

            size_t first = s*length;
            for (ggml_tensor * pos : positions) {
                const size_t n = pos->ne[0]/ubatch->n_pos/n_seqs;
                for (size_t section = 0; section < ubatch->n_pos; ++section) {
                    set(pos, ubatch->pos + section*ubatch->n_tokens + first, section*n_seqs + s, n*sizeof(llama_pos));
                }
                first += n;
            }
        }
    }

    bool can_reuse(const llm_graph_params & params) override {
        return params.ubatch.n_seqs_unq == n_seqs && params.ubatch.n_tokens == tokens->ne[0] + (positions.size() - 1)*n_seqs;
    }

    const size_t n_seqs;

    ggml_tensor * tokens = nullptr; // I32 [n_known*n_seqs]
    ggml_tensor * states = nullptr; // F32 [n_embd, n_known*n_seqs]

    std::vector<ggml_tensor *> positions; // of each step
};

// The cells that each step writes to, for several sequences. It is set after the cache's own input, which it picks from.
class chain_cells : public llm_graph_input_i {
public:
    chain_cells(const ggml_tensor * all, size_t n_seqs) : all(all), n_seqs(n_seqs) {}

    void set_input(const llama_ubatch * ubatch) override {
        for (size_t s = 0; s < n_seqs; ++s) {
            const char * from = (const char *) all->data + s*(ubatch->n_tokens/n_seqs)*all->nb[0];

            for (ggml_tensor * cells : steps) {
                const size_t size = ggml_nbytes(cells)/n_seqs;

                ggml_backend_tensor_set(cells, from, s*size, size);
                from += size;
            }
        }
    }

    bool can_reuse(const llm_graph_params &) override { return true; }

    const ggml_tensor * all;
    const size_t        n_seqs;

    std::vector<ggml_tensor *> steps;
};

struct chain_graph : llm_graph_mtp_block {
    const int64_t n_seqs = ubatch.n_seqs_unq;
    const int64_t length = n_tokens/n_seqs;

    chain_cells * picked = nullptr;

    chain_graph(const llm_graph_params & params, int64_t n_drafts, const llama_mtp_vocab & vocab) : llm_graph_mtp_block(params) {
        const int64_t n_known = length - (n_drafts - 1);

        auto * inp = static_cast<chain_input *>(res->add_input(std::make_unique<chain_input>(n_seqs)));

        inp->tokens = new_input(GGML_TYPE_I32, n_known*n_seqs);
        inp->states = new_input(GGML_TYPE_F32, n_embd, n_known*n_seqs);

        ggml_tensor * embd  = build_embd_rows(embedding_table(model), inp->tokens);
        ggml_tensor * state = inp->states;

        with_cache([&](auto * cache) {
            cache->self_attn_mask.first_read = n_known - 1;

            if (n_seqs > 1) {
                ggml_build_forward_expand(gf, cache->self_k_idxs);
                ggml_build_forward_expand(gf, cache->self_v_idxs);
                picked = static_cast<chain_cells *>(res->add_input(std::make_unique<chain_cells>(cache->self_k_idxs, n_seqs)));
            }

            for (int64_t step = 0; step < n_drafts; ++step) {
                const int64_t n_rows = step == 0 ? n_known : 1;

                ggml_tensor * pos = inp->positions.emplace_back(new_input(GGML_TYPE_I32, n_rows*n_seqs*hparams.n_pos_per_embd()));

                state = build_block(embd, state, pos, attention(*cache, n_known + step - n_rows, n_rows), step == 0 ? n_seqs : 0);

                ggml_tensor * logits = vocab.build_logits(*this, state);

                for (int64_t s = 0; s < n_seqs; ++s) {
                    ggml_tensor * row = build_choice(n_seqs == 1 ? logits : ggml_view_1d(ctx0, logits, logits->ne[0], s*logits->nb[1]));

                    embd = s == 0 ? vocab.build_embedding(*this, row) : ggml_concat(ctx0, embd, vocab.build_embedding(*this, row), 1);
                }
            }
        });
    }

    ggml_tensor * new_input(ggml_type type, int64_t ne0, int64_t ne1 = 1) const {
        ggml_tensor * t = ggml_new_tensor_2d(ctx0, type, ne0, ne1);
        ggml_set_input(t);
        return t;
    }

    // stores some consecutive tokens of each sequence, and attends from the last of them
    template <typename T>
    attend_fn attention(T & cache, int64_t first, int64_t n_rows) const {
        return [this, &cache, first, n_rows](ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, float scale) {
            ggml_tensor *       k_idxs = cache.self_k_idxs;
            ggml_tensor *       v_idxs = cache.self_v_idxs;
            const llm_attn_mask masks  = cache.self_attn_mask;

            const auto cells = [&](ggml_tensor * idxs) {
                const int64_t per_token = idxs->ne[0]/n_tokens;
                return ggml_view_1d(ctx0, idxs, n_rows*per_token, first*per_token*idxs->nb[0]);
            };
            const auto last_row = [&](ggml_tensor * mask) {
                return ggml_view_1d(ctx0, mask, mask->ne[0], (first + n_rows - 1)*mask->nb[1]);
            };

            // a pool's K and V have the same rows
            cache.self_k_idxs = picked ? picked->steps.emplace_back(new_input(GGML_TYPE_I64, n_rows*n_seqs)) : cells(k_idxs);
            cache.self_v_idxs = picked ? cache.self_k_idxs : cells(v_idxs);

            cache.self_attn_mask.raw = last_row(masks.raw);
            for (auto & window : cache.self_attn_mask.windows) {
                window.mask = last_row(window.mask);
            }

            ggml_tensor * cur = build_attn(&cache, nullptr, nullptr, nullptr, q, k, v, nullptr, nullptr, nullptr, scale, il);

            cache.self_k_idxs    = k_idxs;
            cache.self_v_idxs    = v_idxs;
            cache.self_attn_mask = masks;

            return cur;
        };
    }

    // the best row of the vocabulary; it and its probability are outputs
    ggml_tensor * build_choice(ggml_tensor * logits) const {
        ggml_tensor * row  = ggml_argmax(ctx0, logits);
        ggml_tensor * prob = ggml_get_rows(ctx0, ggml_reshape_2d(ctx0, ggml_soft_max(ctx0, logits), 1, logits->ne[0]), row);

        for (ggml_tensor * t : { row, prob }) {
            ggml_build_forward_expand(gf, t);
            res->t_sampling_all.push_back(t);
        }
        return row;
    }
};

size_t first_length(const llama_batch_ext & batch) {
    const auto & entries = batch.tokens;

    return std::find_if(entries.begin(), entries.end(), [&](const auto & t) { return t.seq_ids != entries[0].seq_ids; }) - entries.begin();
}

} // namespace

bool llama_mtp_chain::can_draft(const llama_batch_ext & batch, int32_t n_drafts, bool is_pooled) {
    const auto & entries = batch.tokens;
    const size_t length  = first_length(batch);

    if (n_drafts < 1 || n_drafts > LLAMA_MTP_MAX_DRAFTS || length < (size_t) n_drafts || entries.size() % length != 0 ||
            entries.size()/length > (is_pooled ? LLAMA_MTP_MAX_CHOICES/n_drafts : 1u)) {
        return false;
    }

    for (size_t i = 0; i < entries.size(); ++i) {
        const auto & t = entries[i];

        if (t.id == LLAMA_TOKEN_NULL || !t.has_state || t.output || t.seq_ids.size() != 1 || t.seq_ids != entries[i - i % length].seq_ids ||
                (i >= length && *t.seq_ids.begin() <= *entries[i - length].seq_ids.begin())) {
            return false;
        }
    }
    return true;
}

bool llama_mtp_chain::supports(const llama_model & model) {
    return llm_graph_mtp_block::supports(model) && !model.no_alloc() && model.split_mode() != LLAMA_SPLIT_MODE_TENSOR;
}

llama_mtp_chain::llama_mtp_chain(const llama_model & model) : vocab_whole(model) {
    int32_t n_first = model.vocab.n_tokens() >= 3*SHORT_VOCAB ? SHORT_VOCAB : 0;

    if (const char * value = getenv("LLAMA_MTP_VOCAB")) {
        n_first = atoi(value);
    }
    if (const char * value = getenv("LLAMA_MTP_VOCAB_MISSES")) {
        max_misses = atof(value);
    }
    if (llama_mtp_vocab::can_shorten(model, n_first)) {
        vocab_short = std::make_unique<llama_mtp_vocab>(model, n_first);
        use_short   = true;
    }

    ggml_backend_buffer_type_t pinned = ggml_backend_dev_host_buffer_type(model.dev_layer(model.hparams.n_layer()));

    buf_results.reset(ggml_backend_buft_alloc_buffer(pinned ? pinned : ggml_backend_cpu_buffer_type(), LLAMA_MTP_MAX_CHOICES*sizeof(chain_result)));
    if (!buf_results) {
        throw std::runtime_error("failed to allocate the buffer for drafts");
    }
}

bool llama_mtp_chain::learn(const llama_batch_ext & batch) {
    bool missed = false;
    for (size_t i = 0; vocab_short && i < batch.tokens.size(); ++i) {
        missed |= vocab_short->learn(batch.tokens[i].id);
    }
    return missed;
}

uint32_t llama_mtp_chain::start_round(const llama_batch_ext & batch, uint32_t n_drafts) {
    this->n_drafts = n_drafts;
    this->n_seqs   = batch.tokens.size()/first_length(batch);

    if (vocab_short) {
        misses += (learn(batch) - misses)/MISS_ROUNDS;

        // a gap between the two limits, since each change may cost a graph
        use_short = misses <= (use_short ? max_misses : 0.75f*max_misses);
        if (use_short) {
            vocab_short->update();
        }
    }
    return 2*n_drafts + use_short;
}

ggml_cgraph * llama_mtp_chain::build_graph(const llm_graph_params & params) const {
    const chain_graph graph(params, n_drafts, vocab());

    graph.res->set_outputs(params);

    return graph.gf;
}

void llama_mtp_chain::read(const llm_graph_result & res, ggml_backend_sched_t sched, llama_token * tokens, float * probs) const {
    auto * results = (chain_result *) ggml_backend_buffer_get_base(buf_results.get());

    const auto fetch = [&](ggml_tensor * t, void * dst) {
        ggml_backend_tensor_get_async(ggml_backend_sched_get_tensor_backend(sched, t), t, dst, 0, ggml_nbytes(t));
    };
    for (size_t i = 0; i < n_drafts*n_seqs; ++i) {
        chain_result & result = results[i % n_seqs*n_drafts + i/n_seqs]; // the graph goes step by step

        fetch(res.t_sampling_all[2*i],     &result.row);
        fetch(res.t_sampling_all[2*i + 1], &result.prob);
    }
    ggml_backend_sched_synchronize(sched);

    for (size_t i = 0; i < n_drafts*n_seqs; ++i) {
        tokens[i] = vocab().token(results[i].row);
        probs[i]  = results[i].prob;
    }
}
