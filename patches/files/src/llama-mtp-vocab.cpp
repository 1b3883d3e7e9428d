#include "llama-mtp-vocab.h"

#include "llama-impl.h"
#include "llama-mtp-block.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

static ggml_tensor * output_matrix(const llama_model & model) {
    ggml_tensor * own = model.layers[model.hparams.n_layer()].nextn.shared_head_head;

    return own ? own : model.output;
}

// the type of buffer for more rows of this matrix, or null if its rows cannot be read, as when they are interleaved
static ggml_backend_buffer_type_t plain_buffer_type(const ggml_tensor * matrix) {
    if (ggml_backend_buffer_is_host(matrix->buffer)) {
        return ggml_backend_cpu_buffer_type();
    }
    ggml_backend_buffer_type_t buft = ggml_backend_buffer_get_type(matrix->buffer);
    ggml_backend_dev_t         dev  = ggml_backend_buft_get_device(buft);

    return dev && buft == ggml_backend_dev_buffer_type(dev) ? buft : nullptr;
}

static ggml_backend_buffer_t alloc_mapped_buffer(ggml_backend_dev_t dev, size_t size) {
    using alloc_t = ggml_backend_buffer_t (*)(ggml_backend_dev_t, size_t);

    ggml_backend_reg_t reg   = ggml_backend_dev_backend_reg(dev);
    const alloc_t      alloc = reg ? (alloc_t) ggml_backend_reg_get_proc_address(reg, "ggml_backend_alloc_mapped_buffer") : nullptr;

    return alloc ? alloc(dev, size) : nullptr;
}

static void place(ggml_tensor * t, ggml_backend_buffer_t buf) {
    if (!buf || ggml_backend_tensor_alloc(buf, t, ggml_backend_buffer_get_base(buf)) != GGML_STATUS_SUCCESS) {
        throw std::runtime_error(format("failed to allocate %s", t->name));
    }
    ggml_backend_buffer_set_usage(buf, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
}

static ggml_context * new_context() {
    return ggml_init({ 8*ggml_tensor_overhead(), nullptr, /*no_alloc =*/ true });
}

llama_mtp_vocab::llama_mtp_vocab(const llama_model & model) :
    model(model), table(llm_graph_mtp_block::embedding_table(model)), ctx(new_context()) {
    if (model.d2t) {
        ids.resize(model.d2t->ne[0]);
        ggml_backend_tensor_get(model.d2t, ids.data(), 0, ggml_nbytes(model.d2t));

        if (std::any_of(ids.begin(), ids.end(), [&](llama_token id) { return (uint32_t) id >= model.vocab.n_tokens(); })) {
            throw std::runtime_error("the draft vocabulary lists a token that the model does not have");
        }
    }
    gather_embeddings();
}

bool llama_mtp_vocab::can_shorten(const llama_model & model, int32_t n_first) {
    const ggml_tensor * output = output_matrix(model);

    return n_first >= 16 && int64_t(n_first) + n_first/8 < model.vocab.n_tokens() &&
        !model.d2t && !model.get_w_scale(output) && plain_buffer_type(output);
}

llama_mtp_vocab::llama_mtp_vocab(const llama_model & model, int32_t n_first) :
    model(model), table(llm_graph_mtp_block::embedding_table(model)), ids(n_first), ctx(new_context()),
    spares(n_first/8), spare_of(model.vocab.n_tokens(), -1) {
    std::iota(ids.begin(), ids.end(), 0);

    const auto add_spares = [&](size_t n_max, bool special_only) {
        for (llama_token id = n_first; id < (llama_token) spare_of.size() && ids.size() - n_first < n_max; ++id) {
            if (spare_of[id] < 0 && (!special_only || model.vocab.is_control(id) || model.vocab.is_user_defined(id))) {
                spare_of[id] = ids.size() - n_first;
                ids.push_back(id);
            }
        }
    };
    add_spares(spares.size()/8, true);
    hand = n_special = ids.size() - n_first;
    add_spares(spares.size(), false);

    ggml_tensor * output = output_matrix(model);

    output_first = ggml_view_2d(ctx.get(), output, output->ne[0], n_first, output->nb[1], 0);
    if (ggml_backend_view_init(output_first) != GGML_STATUS_SUCCESS) {
        throw std::runtime_error("failed to view the output matrix");
    }

    output_spare = ggml_new_tensor_2d(ctx.get(), output->type, output->ne[0], spares.size());
    ggml_set_name(output_spare, "mtp_draft_output");

    ggml_backend_buffer_type_t buft = plain_buffer_type(output);

    buf_output.reset(ggml_backend_buft_alloc_buffer(buft, ggml_backend_buft_get_alloc_size(buft, output_spare)));
    place(output_spare, buf_output.get());

    LLAMA_LOG_INFO("%s: %10s draft vocabulary buffer size = %8.2f MiB\n", __func__,
            ggml_backend_buffer_name(buf_output.get()), ggml_backend_buffer_get_size(buf_output.get())/1024.0/1024.0);

    gather_embeddings();
    update();
}

void llama_mtp_vocab::gather_embeddings() {
    ggml_backend_dev_t dev = model.dev_layer(model.hparams.n_layer());

    embeddings = table;
    if (ids.empty() && !ggml_backend_buffer_is_host(table->buffer)) {
        return;
    }

    ggml_tensor * rows = ggml_new_tensor_2d(ctx.get(), table->type, table->ne[0], ids.empty() ? table->ne[1] : ids.size());
    ggml_set_name(rows, "mtp_draft_embd");

    // with the padding that a device may ask of any tensor
    const size_t size = ggml_backend_buft_get_alloc_size(ggml_backend_dev_buffer_type(dev), rows);

    if (ggml_backend_dev_supports_op(dev, ggml_get_rows(ctx.get(), rows, ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, 1)))) {
        buf_embeddings.reset(alloc_mapped_buffer(dev, size));
    }
    if (buf_embeddings) {
        LLAMA_LOG_INFO("%s: %.2f MiB of embeddings are pinned on the host for %s\n", __func__, size/1024.0/1024.0, ggml_backend_dev_name(dev));
    } else if (ids.empty()) {
        return;
    } else {
        buf_embeddings.reset(ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size));
    }
    place(rows, buf_embeddings.get());

    embeddings = rows;
    for (int64_t row = 0; row < rows->ne[1]; ++row) {
        copy_embedding(row);
    }
}

void llama_mtp_vocab::copy_embedding(int64_t row) {
    const size_t size = table->nb[1];

    ggml_backend_tensor_get(table, (char *) embeddings->data + row*size, token(row)*size, size);
}

bool llama_mtp_vocab::learn(llama_token id) {
    const size_t n_first = output_first->ne[1];

    if ((size_t) id < n_first || (size_t) id >= spare_of.size()) {
        return false;
    }
    if (spare_of[id] >= 0) {
        spares[spare_of[id]].seen = true;
        return false;
    }

    const auto advance = [&]() { hand = hand + 1 < spares.size() ? hand + 1 : n_special; };

    for (; spares[hand].seen; advance()) {
        spares[hand].seen = false;
    }

    spare_of[ids[n_first + hand]] = -1;
    spare_of[id]                  = hand;

    ids[n_first + hand] = id;
    spares[hand].stale  = any_stale = true;
    advance();

    return true;
}

void llama_mtp_vocab::update() {
    if (!any_stale) {
        return;
    }
    any_stale = false;

    const ggml_tensor * output = output_matrix(model);

    std::vector<char> data(output->nb[1]);

    for (size_t i = 0; i < spares.size(); ++i) {
        if (spares[i].stale) {
            spares[i].stale = false;

            const int64_t row = output_first->ne[1] + i;

            ggml_backend_tensor_get(output,       data.data(), ids[row]*data.size(), data.size());
            ggml_backend_tensor_set(output_spare, data.data(), i*data.size(),        data.size());
            copy_embedding(row);
        }
    }
}

ggml_tensor * llama_mtp_vocab::build_logits(const llm_graph_context & graph, ggml_tensor * state) const {
    if (!output_spare) {
        return llama_mtp_block_logits(graph, model.layers[model.hparams.n_layer()], state);
    }

    ggml_tensor * input = graph.build_hadamard_input(output_matrix(model), state);
    ggml_tensor * first = ggml_mul_mat(graph.ctx0, output_first, input);
    ggml_tensor * spare = ggml_mul_mat(graph.ctx0, output_spare, input);

    return ggml_concat(graph.ctx0, first, spare, 0);
}

ggml_tensor * llama_mtp_vocab::build_embedding(const llm_graph_context & graph, ggml_tensor * row) const {
    return graph.build_hadamard_inverse(table, ggml_get_rows(graph.ctx0, embeddings, row));
}
