#include "llama-kv-pool.h"

#include "llama-context.h"
#include "llama-ext.h"
#include "llama-impl.h"
#include "llama-model.h"

#include "ggml-invariant.h"

#include <algorithm>
#include <atomic>
#include <numeric>

static constexpr uint32_t PAGE = LLAMA_KV_SHARE_PAGE;

static std::atomic<bool> is_allowed = false;

static thread_local const llama_kv_pool::scope * current_scope = nullptr;

void llama_kv_share_allow(bool allow) {
    is_allowed = allow;
}

uint32_t llama_kv_share_pages(const llama_context * ctx) {
    return ctx->get_cparams().kv_pooled ? ctx->n_ctx()/PAGE : 0;
}

bool llama_kv_pool::suits(const llama_model & model, const llama_context_params & params) {
    // those whose graphs attend only through the two build_attn() that know windows
    static constexpr llm_arch known[] = {
        LLM_ARCH_GEMMA3, LLM_ARCH_LLAMA, LLM_ARCH_QWEN2, LLM_ARCH_QWEN3, LLM_ARCH_QWEN3MOE, LLM_ARCH_QWEN35, LLM_ARCH_QWEN35MOE,
    };

    return is_allowed && ggml_batch_invariant() && std::count(std::begin(known), std::end(known), model.arch) > 0 &&
        params.kv_unified && params.n_seq_max > 1 && params.n_seq_max <= GGML_INVARIANT_MAX_BATCH && !params.embeddings &&
        params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_ENABLED && model.split_mode() != LLAMA_SPLIT_MODE_TENSOR &&
        !llama_model_classifier_free_guidance(&model);
}

llama_kv_pool::scope::scope(bool enabled, uint32_t n_ctx, std::function<void()> wait) : n_ctx(n_ctx), wait(std::move(wait)) {
    current_scope = enabled ? this : nullptr;
}

llama_kv_pool::scope::~scope() {
    current_scope = nullptr;
}

std::unique_ptr<llama_kv_pool> llama_kv_pool::create(uint32_t n_cells, uint32_t n_stream) {
    if (!current_scope) {
        return nullptr;
    }

    // the ring of a sliding window is as long for a short text as for a long one, so each stream gets all of it
    const uint32_t n_rows = n_cells < current_scope->n_ctx ? n_cells*n_stream : n_cells;

    return std::unique_ptr<llama_kv_pool>(new llama_kv_pool(n_cells, n_rows, n_stream, current_scope->wait));
}

llama_kv_pool::llama_kv_pool(uint32_t n_cells, uint32_t n_rows, uint32_t n_stream, std::function<void()> wait) :
    n_cells(n_cells), n_pages(n_rows/PAGE), wait(std::move(wait)), firsts(n_stream, 0) {
    GGML_ASSERT(n_cells % PAGE == 0);
}

void llama_kv_pool::add(ggml_tensor * rows, const std::vector<ggml_tensor *> & views) {
    if (rows) {
        tensors.push_back({ rows, views });
    }
}

// `order` has the n_held streams that hold cells, by their place, and then the new ones
std::vector<uint32_t> llama_kv_pool::leave_in_place(std::vector<uint32_t> order, size_t n_held, const std::vector<uint32_t> & sizes) const {
    std::vector<uint32_t> res = firsts;

    const auto gap_begin = [&](size_t i) { return i == 0 ? 0 : res[order[i - 1]] + sizes[order[i - 1]]; };
    const auto gap_end   = [&](size_t i) { return i == n_held ? n_pages : res[order[i]]; };

    for (size_t i = 0; i <= n_held; ++i) {
        if (gap_begin(i) > gap_end(i)) {
            return {};
        }
    }

    for (; n_held < order.size(); ++n_held) {
        const uint32_t stream = order[n_held];

        size_t widest = 0;
        for (size_t i = 1; i <= n_held; ++i) {
            if (gap_end(i) - gap_begin(i) > gap_end(widest) - gap_begin(widest)) {
                widest = i;
            }
        }
        if (gap_begin(widest) + sizes[stream] > gap_end(widest)) {
            return {};
        }

        // the run before it, if there is one, gets as much room to grow as it does
        res[stream] = widest == 0 ? 0 : (gap_begin(widest) + gap_end(widest) - sizes[stream])/2;

        std::rotate(order.begin() + widest, order.begin() + n_held, order.begin() + n_held + 1);
    }
    return res;
}

bool llama_kv_pool::reserve(const std::vector<uint32_t> & held, const std::vector<uint32_t> & wanted) {
    const auto pages = [](uint32_t n) { return (n + PAGE - 1)/PAGE; };

    std::vector<uint32_t> sizes(firsts.size());
    std::vector<uint32_t> order;

    for (uint32_t s = 0; s < firsts.size(); ++s) {
        sizes[s] = pages(std::max(held[s], wanted[s]));
        if (sizes[s] > 0) {
            order.push_back(s);
        }
    }

    const uint32_t n_taken = std::accumulate(sizes.begin(), sizes.end(), 0u);
    if (n_taken > n_pages) {
        return false;
    }

    const auto place = [&](uint32_t s) { return held[s] > 0 ? firsts[s] : n_pages + s; };

    std::sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) { return place(a) < place(b); });

    std::vector<uint32_t> next = leave_in_place(order, std::count_if(held.begin(), held.end(), [](uint32_t n) { return n > 0; }), sizes);

    if (next.empty()) {
        LLAMA_LOG_DEBUG("%s: moving %zu runs, which take %u of %u pages\n", __func__, order.size(), n_taken, n_pages);

        next = firsts;

        uint32_t page = 0;
        for (const uint32_t s : order) {
            next[s] = page;
            page   += sizes[s] + (n_pages - n_taken)/order.size();
        }

        // the runs keep their order, so this way none lands on one that has yet to move
        wait();
        for (const uint32_t s : order) {
            if (next[s] < firsts[s]) {
                move_pages(firsts[s], next[s], pages(held[s]));
            }
        }
        for (auto s = order.rbegin(); s != order.rend(); ++s) {
            if (next[*s] > firsts[*s]) {
                move_pages(firsts[*s], next[*s], pages(held[*s]));
            }
        }
    }

    for (uint32_t s = 0; s < firsts.size(); ++s) {
        if (firsts[s] == next[s]) {
            continue;
        }
        firsts[s] = next[s];

        for (const auto & [rows, views] : tensors) {
            ggml_tensor * view = views[s];

            view->ne[1]     = std::min(n_cells, n_rows() - first_row(s));
            view->nb[2]     = view->nb[3] = view->ne[1]*view->nb[1];
            view->view_offs = first_row(s)*rows->nb[1];
            view->data      = (char *) rows->data + view->view_offs;
        }
    }
    return true;
}

void llama_kv_pool::copy(uint32_t from, uint32_t to, uint32_t n_cells) const {
    wait();
    move_pages(firsts[from], firsts[to], (n_cells + PAGE - 1)/PAGE);
}

void llama_kv_pool::move_pages(uint32_t from, uint32_t to, uint32_t n) const {
    const ggml_context_ptr ctx(ggml_init({ 2*ggml_tensor_overhead(), nullptr, true }));

    // no piece overlaps the place that it goes to
    const uint32_t distance = std::max(from, to) - std::min(from, to);

    for (uint32_t n_done = 0; n_done < n; n_done += distance) {
        const uint32_t n_piece = std::min(distance, n - n_done);
        const uint32_t offset  = to < from ? n_done : n - n_done - n_piece;

        for (const tensor & t : tensors) {
            const auto piece = [&](uint32_t page) {
                ggml_tensor * view = ggml_view_2d(ctx.get(), t.rows, t.rows->ne[0], n_piece*PAGE, t.rows->nb[1], size_t(page + offset)*PAGE*t.rows->nb[1]);
                ggml_backend_view_init(view);
                return view;
            };

            ggml_reset(ctx.get());
            ggml_backend_tensor_copy(piece(from), piece(to));
        }
    }
}

ggml_tensor * llama_kv_pool_attend(const llm_graph_context & graph, const std::vector<llm_attn_window> & windows,
        ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, ggml_tensor * sinks, float scale, int il) {
    const auto part = [&](ggml_tensor * t, int64_t first, int64_t n) {
        return n == t->ne[2] ? t : ggml_view_4d(graph.ctx0, t, t->ne[0], t->ne[1], n, 1, t->nb[1], t->nb[2], t->nb[3], first*t->nb[2]);
    };

    const int64_t n_tokens = q->ne[2]/windows.size();

    ggml_tensor * res = nullptr;

    for (size_t i = 0; i < windows.size(); ++i) {
        const auto & [first, mask] = windows[i];

        ggml_tensor * cur = graph.build_attn_mha(part(q, i*n_tokens, n_tokens), part(k, first, mask->ne[0]), part(v, first, mask->ne[0]),
                nullptr, mask, nullptr, sinks, nullptr, 0, scale, il);

        res = res ? ggml_concat(graph.ctx0, res, cur, 1) : cur;
    }
    return res;
}
