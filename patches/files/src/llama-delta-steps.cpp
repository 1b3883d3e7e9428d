#include "llama-delta-steps.h"

#include "ggml-cpp.h"
#include "ggml-invariant.h"
#include "llama-cparams.h"
#include "llama-io.h"
#include "llama-model.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

static ggml_context_ptr new_context() {
    return ggml_context_ptr(ggml_init({ 16*ggml_tensor_overhead() + ggml_graph_overhead_custom(16, false), nullptr, true }));
}

static bool has_delta_step(ggml_backend_dev_t dev) {
    const ggml_context_ptr ctx = new_context();

    const ggml_delta_caches caches = {
        ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, (GGML_DELTA_TAPS - 1)*3*GGML_DELTA_HEAD),
        ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, GGML_DELTA_HEAD*GGML_DELTA_HEAD),
        nullptr,
    };
    ggml_tensor * step  = ggml_delta_settle(ctx.get(), caches, ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, 2), 1);
    ggml_tensor * other = ggml_custom_4d(ctx.get(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, nullptr, 1, nullptr);

    switch (ggml_backend_dev_type(dev)) {
        case GGML_BACKEND_DEVICE_TYPE_CPU:  return true;
        case GGML_BACKEND_DEVICE_TYPE_META: return false; // it splits the caches among its devices
        // a device that agrees to any custom operation has not looked at this one
        default: return ggml_backend_dev_supports_op(dev, step) && !ggml_backend_dev_supports_op(dev, other);
    }
}

std::unique_ptr<llama_delta_steps> llama_delta_steps::create(
        const llama_model & model, ggml_type type_r, ggml_type type_s, bool offload, const llama_memory_i::layer_filter_cb & filter) {
    const llama_hparams & hparams  = model.hparams;
    const char *          disabled = getenv("LLAMA_NO_DELTA_STEP");

    if ((disabled && atoi(disabled)) || (model.arch != LLM_ARCH_QWEN35 && model.arch != LLM_ARCH_QWEN35MOE) ||
            type_r != GGML_TYPE_F32 || type_s != GGML_TYPE_F32 || hparams.ssm_d_conv != GGML_DELTA_TAPS ||
            hparams.ssm_d_state != GGML_DELTA_HEAD || hparams.ssm_d_inner != GGML_DELTA_HEAD*hparams.ssm_dt_rank) {
        return nullptr;
    }

    for (const auto & device : model.devices) {
        if (!has_delta_step(device.dev)) {
            return nullptr;
        }
    }

    std::unique_ptr<llama_delta_steps> steps(new llama_delta_steps(model));
    for (int il = 0; il < (int) hparams.n_layer(); ++il) {
        if (filter && !filter(il)) {
            continue;
        }
        ggml_backend_dev_t dev = offload ? model.dev_layer(il) : ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);

        const llama_layer & weights = model.layers[il];
        const auto is_f32 = [](const ggml_tensor * t) { return t && t->type == GGML_TYPE_F32; };
        if (!is_f32(weights.ssm_conv1d) || !is_f32(weights.ssm_dt) || !is_f32(weights.ssm_a)) {
            return nullptr;
        }
        steps->layers[il] = { dev, {} };
    }
    return steps->layers.empty() ? nullptr : std::move(steps);
}

void llama_delta_steps::add_layer(ggml_context * ctx, int il, ggml_tensor * conv, ggml_tensor * state, uint32_t n_rs_seq) {
    ggml_tensor * record = nullptr;
    if (n_rs_seq > 0) {
        record = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, ggml_delta_entry_size(model.hparams.ssm_n_group, model.hparams.ssm_dt_rank), n_rs_seq, state->ne[1]);
        ggml_format_name(record, "cache_record_l%d", il);
    }
    layers.at(il).caches = { conv, state, record };
}

size_t llama_delta_steps::record_bytes() const {
    size_t bytes = 0;
    for (const auto & [_, layer] : layers) {
        bytes += layer.caches.record ? ggml_nbytes(layer.caches.record) : 0;
    }
    return bytes;
}

void llama_delta_steps::place(std::vector<llama_memory_recurrent::mem_cell> & cells, uint32_t first, uint32_t n_seqs) {
    std::vector<int> n_users(cells.size(), 0);
    for (const auto & cell : cells) {
        if (cell.src >= 0) {
            n_users[cell.src]++;
        }
    }

    // The last user of a shared row keeps it, so no copy lands on the source of another.
    plan.resize(2*n_seqs);
    for (uint32_t s = 0; s < n_seqs; ++s) {
        auto & cell = cells[first + s];
        const int32_t from = cell.src;
        if (from < 0 || n_users[from] > 1) {
            cell.src = std::find(n_users.begin(), n_users.end(), 0) - n_users.begin();
            n_users.at(cell.src)++;
            if (from >= 0) {
                n_users[from]--;
                plan.insert(plan.end(), { from, cell.src });
            }
        }
        plan[2*s]     = cell.src;
        plan[2*s + 1] = from < 0 ? GGML_DELTA_FRESH : (int32_t) cell.rs_max;
    }
}

// the card that should read this batch for a layer whose state is on the host, if any
static ggml_backend_t borrower(const llm_graph_context & graph) {
    // batches that drafts can make stay where single tokens are
    const uint32_t longest_kept = std::max<uint32_t>({ 32, GGML_INVARIANT_MAX_BATCH, graph.cparams.n_rs_seq + 1 });
    if (!graph.cparams.op_offload || graph.ubatch.n_seq_tokens <= longest_kept) {
        return nullptr;
    }
    ggml_backend_t backend = ggml_backend_sched_get_backend(graph.sched, 0);
    ggml_backend_dev_t dev = ggml_backend_get_device(backend);
    return ggml_backend_dev_type(dev) != GGML_BACKEND_DEVICE_TYPE_CPU && has_delta_step(dev) ? backend : nullptr;
}

ggml_tensor * llama_delta_steps::build(const llm_graph_context & graph, const llm_graph_input_rs * inp, int il,
        ggml_tensor * qkv, ggml_tensor * alpha, ggml_tensor * beta) const {
    const llama_layer & weights = model.layers[il];
    const layer &       own     = layers.at(il);
    ggml_context *      ctx     = graph.ctx0;

    const auto step = [&](const ggml_delta_caches & caches, ggml_tensor * plan) {
        ggml_tensor * out = ggml_delta_step(ctx, caches, plan,
                { qkv, alpha, beta, weights.ssm_conv1d, weights.ssm_dt, weights.ssm_a, model.hparams.f_norm_rms_eps });
        ggml_format_name(out->view_src, "delta_step-%d", il);
        ggml_build_forward_expand(graph.gf, out);
        return out;
    };

    ggml_backend_t card = ggml_backend_dev_type(own.dev) == GGML_BACKEND_DEVICE_TYPE_CPU ? borrower(graph) : nullptr;
    if (!card) {
        return step(own.caches, inp->s_copy);
    }

    // The host copies rows and settles its own record. The card then works on duplicates of the caches, which go back.
    ggml_build_forward_expand(graph.gf, ggml_delta_settle(ctx, own.caches, inp->s_copy, graph.ubatch.n_seqs));

    const ggml_delta_caches lent = { ggml_cont(ctx, own.caches.conv), ggml_cont(ctx, own.caches.state), nullptr };

    ggml_tensor * out = step(lent, ggml_view_1d(ctx, inp->s_copy, 2*graph.ubatch.n_seqs, 0));
    for (ggml_tensor * node : { lent.conv, lent.state, out->view_src }) {
        ggml_backend_sched_set_tensor_backend(graph.sched, node, card);
    }
    ggml_build_forward_expand(graph.gf, ggml_cpy(ctx, lent.conv,  own.caches.conv));
    ggml_build_forward_expand(graph.gf, ggml_cpy(ctx, lent.state, own.caches.state));
    return out;
}

//
// settler
//

// Caches of one row. They are on the layer's own device, whose arithmetic the next step would have used.
struct llama_delta_steps::settler::workspace {
    ggml_context_ptr        ctx = new_context();
    ggml_backend_buffer_ptr buffer;
    ggml_backend_ptr        backend;

    ggml_delta_caches caches;
    ggml_tensor *     plan;
    ggml_cgraph *     graph;

    explicit workspace(const layer & like) : backend(ggml_backend_dev_init(like.dev, nullptr)) {
        caches = {
            ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, like.caches.conv->ne[0]),
            ggml_new_tensor_1d(ctx.get(), GGML_TYPE_F32, like.caches.state->ne[0]),
            ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F32, like.caches.record->ne[0], like.caches.record->ne[1]),
        };
        plan  = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, 2);
        graph = ggml_new_graph_custom(ctx.get(), 16, false);
        ggml_build_forward_expand(graph, ggml_delta_settle(ctx.get(), caches, plan, 1));

        buffer.reset(backend ? ggml_backend_alloc_ctx_tensors(ctx.get(), backend.get()) : nullptr);
        if (!buffer) {
            throw std::runtime_error("failed to allocate room to settle a recurrent state");
        }
    }
};

// between one row of a cache and a tensor of that size
static void copy_row(ggml_tensor * cache, uint32_t row, ggml_tensor * single, bool to_cache) {
    const ggml_context_ptr ctx = new_context();

    ggml_tensor * view = ggml_view_2d(ctx.get(), cache, single->ne[0], single->ne[1], single->nb[1], row*ggml_nbytes(single));
    ggml_backend_view_init(view);
    ggml_backend_tensor_copy(to_cache ? single : view, to_cache ? view : single);
}

llama_delta_steps::settler::settler(const llama_delta_steps & steps) : steps(steps) {}

llama_delta_steps::settler::~settler() = default;

llama_delta_steps::settler::workspace & llama_delta_steps::settler::settled(int il, uint32_t row, uint32_t count) {
    const layer & source = steps.layers.at(il);

    auto & w = workspaces[source.dev];
    if (!w) {
        w = std::make_unique<workspace>(source);
    }
    copy_row(source.caches.conv,   row, w->caches.conv,   false);
    copy_row(source.caches.state,  row, w->caches.state,  false);
    copy_row(source.caches.record, row, w->caches.record, false);

    const int32_t plan[2] = { 0, (int32_t) count };
    ggml_backend_tensor_set(w->plan, plan, 0, sizeof(plan));
    if (ggml_backend_graph_compute(w->backend.get(), w->graph) != GGML_STATUS_SUCCESS) {
        throw std::runtime_error("failed to settle a recurrent state");
    }
    return *w;
}

void llama_delta_steps::settler::write(llama_io_write_i & io, int il, ggml_tensor * cache, uint32_t row, uint32_t count) {
    if (count == 0 || io.only_counts()) {
        io.write_tensor(cache, row*cache->nb[1], cache->nb[1]);
        return;
    }
    const ggml_delta_caches & result = settled(il, row, count).caches;

    // write_tensor may read later, when the workspace has moved on
    std::vector<uint8_t> bytes(cache->nb[1]);
    ggml_backend_tensor_get(cache == steps.layers.at(il).caches.conv ? result.conv : result.state, bytes.data(), 0, bytes.size());
    io.write(bytes.data(), bytes.size());
}

void llama_delta_steps::settler::settle_in_place(uint32_t row, uint32_t count) {
    for (const auto & [il, layer] : steps.layers) {
        const ggml_delta_caches & result = settled(il, row, count).caches;
        copy_row(layer.caches.conv,  row, result.conv,  true);
        copy_row(layer.caches.state, row, result.state, true);
    }
}
