#include "server-state-folder.h"

#define XXH_INLINE_ALL
#include "hash/xxhash/xxhash.h"

#include <algorithm>
#include <cinttypes>
#include <cstdlib>
#include <fstream>
#include <regex>

namespace fs = std::filesystem;

namespace {

// A file is a row of arrays, each as its size, its bytes and a checksum. A checksum is seeded with the one before, and
// the first with the key, so neither a moved array nor a renamed file passes.
struct state_writer {
    std::ofstream file;
    uint64_t      sum;

    template <typename Vector>
    void put(const Vector & data) {
        const uint64_t size = data.size()*sizeof(data[0]);

        sum = XXH3_64bits_withSeed(data.data(), size, sum);

        file.write((const char *) &size, sizeof(size)).write((const char *) data.data(), size).write((const char *) &sum, sizeof(sum));
    }
};

struct state_reader {
    std::ifstream file;
    uint64_t      file_size;
    uint64_t      sum;

    state_reader(const fs::path & path, uint64_t key) : file(path, std::ios::binary), file_size(fs::file_size(path)), sum(key) {}

    template <typename Vector>
    void get(Vector & data) {
        uint64_t size   = 0;
        uint64_t stored = 0;

        if (!file.read((char *) &size, sizeof(size)) || size > file_size || size % sizeof(data[0]) != 0) {
            throw std::runtime_error("it is damaged");
        }

        data.resize(size/sizeof(data[0]));
        file.read((char *) data.data(), size).read((char *) &stored, sizeof(stored));

        if (!file || stored != (sum = XXH3_64bits_withSeed(data.data(), size, sum))) {
            throw std::runtime_error("it is damaged");
        }
    }
};

struct checkpoint_place {
    int32_t   n_tokens;
    llama_pos pos_min;
    llama_pos pos_max;
};

void write_state(const fs::path & path, uint64_t key, const server_prompt_cache_state & state) {
    state_writer out { std::ofstream(path, std::ios::binary), key };
    fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);

    std::vector<checkpoint_place> places;
    for (const auto & ckpt : state.prompt.checkpoints) {
        places.push_back({ (int32_t) ckpt->n_tokens, ckpt->pos_min, ckpt->pos_max });
    }

    out.put(state.prompt.tokens.serialize());
    out.put(state.prompt.cuts);
    out.put(places);

    for (const auto & ckpt : state.prompt.checkpoints) {
        out.put(ckpt->data_tgt);
        out.put(ckpt->data_dft);
        out.put(ckpt->data_spec);
    }

    out.put(state.data.main);
    out.put(state.data.drft);

    if (!out.file.flush()) {
        throw std::runtime_error("cannot write " + path.string());
    }
}

server_prompt_cache_state read_state(const fs::path & path, uint64_t key, bool has_mtmd, bool with_data) {
    state_reader in(path, key);

    server_prompt_cache_state     state;
    llama_tokens                  packed;
    std::vector<checkpoint_place> places;

    in.get(packed);
    in.get(state.prompt.cuts);
    in.get(places);

    state.prompt.tokens = server_tokens::deserialize(packed, has_mtmd);

    for (const auto & place : places) {
        auto ckpt = std::make_shared<common_prompt_checkpoint>();
        ckpt->update_pos(place.n_tokens, place.pos_min, place.pos_max);

        if (with_data) {
            in.get(ckpt->data_tgt);
            in.get(ckpt->data_dft);
            in.get(ckpt->data_spec);
        }

        state.prompt.checkpoints.push_back(std::move(ckpt));
    }

    if (with_data) {
        in.get(state.data.main);
        in.get(state.data.drft);
    }

    return state;
}

std::string from_env(const char * name) {
    const char * value = std::getenv(name);
    return value ? value : "";
}

std::string hex(uint64_t value) {
    return string_format("%016" PRIx64, value);
}

// nothing else in the folder is ever counted or deleted
bool is_state(const fs::path & path) {
    static const std::regex name("[0-9a-f]{16}-[0-9a-f]{16}\\.(state|part)");
    return std::regex_match(path.filename().string(), name);
}

// of all its shards, and by content: a model may be replaced by another of the same name, size and date
uint64_t hash_model(const std::string & path, uint64_t sum) {
    static const std::regex first_shard("(.*)-00001-of-(\\d{5})\\.gguf");

    std::smatch shards;
    const int n_files = std::regex_match(path, shards, first_shard) ? std::stoi(shards[2]) : 1;

    std::vector<char> block(1 << 20);

    for (int i = 1; i <= n_files; ++i) {
        const std::string name = i == 1 ? path : string_format("%s-%05d-of-%05d.gguf", shards.str(1).c_str(), i, n_files);

        std::ifstream file(fs::u8path(name), std::ios::binary);
        while (file.read(block.data(), block.size()).gcount() > 0) {
            sum = XXH3_64bits_withSeed(block.data(), file.gcount(), sum);
        }
        if (!file.eof()) {
            throw std::runtime_error("cannot read " + name);
        }
    }

    return sum;
}

uint64_t make_key(const common_params & params, const server_slot_memory & memory) {
    const auto & draft = params.speculative.draft;

    std::string text = string_format("format 1 %s %s %s %d %d %d %d %d %d %d",
            from_env("LLAMA_STATE_KEY").c_str(), llama_version(), llama_print_system_info(),
            params.n_gpu_layers, params.flash_attn_type, params.cache_type_k, params.cache_type_v,
            memory.ctx_dft != nullptr, draft.cache_type_k, draft.cache_type_v);

    for (size_t i = 0; i < ggml_backend_dev_count(); ++i) {
        text += ggml_backend_dev_description(ggml_backend_dev_get(i));
    }

    std::vector<std::string> files = { params.model.path, params.mmproj.path, draft.mparams.path };
    for (const auto & vector : params.control_vectors) {
        files.push_back(vector.fname);
    }

    uint64_t sum = XXH3_64bits(text.data(), text.size());
    for (const auto & file : files) {
        sum = file.empty() ? sum : hash_model(file, sum);
    }

    return sum;
}

size_t state_size(llama_context * ctx, llama_seq_id id) {
    return ctx ? llama_state_seq_get_size_ext(ctx, id, LLAMA_STATE_SEQ_FLAGS_NONE) : 0;
}

void copy_state(llama_context * ctx, llama_seq_id id, common_state_data & data) {
    data.resize(state_size(ctx, id));

    if (ctx && llama_state_seq_get_data_ext(ctx, data.data(), data.size(), id, LLAMA_STATE_SEQ_FLAGS_NONE) != data.size()) {
        throw std::runtime_error("cannot copy the slot's state");
    }
}

// checkpoints are large, so they thin out towards the start
server_prompt with_few_checkpoints(const server_prompt & prompt) {
    server_prompt res = prompt.clone();
    res.checkpoints.clear();

    int64_t distance = 0;
    for (auto it = prompt.checkpoints.rbegin(); it != prompt.checkpoints.rend(); ++it) {
        const int64_t back = prompt.checkpoints.back()->n_tokens - (*it)->n_tokens;
        if (back >= 4*distance) {
            res.checkpoints.push_front(*it);
            distance = back;
        }
    }

    return res;
}

} // namespace

std::unique_ptr<server_state_folder> server_state_folder::open(const server_grid & grid, const common_params & params, const server_slot_memory & memory) {
    if (from_env("LLAMA_STATE_DIR").empty()) {
        return nullptr;
    }

    auto res = std::make_unique<server_state_folder>();

    res->grid     = grid;
    res->folder   = fs::u8path(from_env("LLAMA_STATE_DIR"));
    res->limit    = (uint64_t) std::max(0, std::atoi(from_env("LLAMA_STATE_MIB").c_str())) << 20;
    res->has_mtmd = !params.mmproj.path.empty();

    if (res->limit == 0 || from_env("LLAMA_STATE_KEY").empty()) {
        throw std::runtime_error("it needs LLAMA_STATE_MIB and LLAMA_STATE_KEY");
    }
    if (grid.width == 0 || params.n_cache_reuse > 0 || !params.lora_adapters.empty()) {
        throw std::runtime_error("it needs the batch-invariant mode with its prompt grid, no --cache-reuse and no LoRA adapter");
    }

    if (fs::create_directories(res->folder)) {
        fs::permissions(res->folder, fs::perms::owner_all);
    }
#ifndef _WIN32
    if ((fs::status(res->folder).permissions() & (fs::perms::group_all | fs::perms::others_all)) != fs::perms::none) {
        throw std::runtime_error("other users have access to " + res->folder.string());
    }
#endif

    res->key = make_key(params, memory);
    res->make_room(0);
    res->scan();

    SRV_INF("%zu saved conversation(s) in %s\n", res->index.size(), res->folder.string().c_str());

    return res;
}

void server_state_folder::scan() {
    for (const auto & entry : fs::directory_iterator(folder)) {
        const path & file = entry.path();

        if (!is_state(file) || file.filename().string().rfind(hex(key), 0) != 0) {
            continue;
        }

        try {
            if (file.extension() == ".part") {
                throw std::runtime_error("it was not finished");
            }
            index[file] = read_state(file, key, has_mtmd, false).prompt;
        } catch (const std::exception & e) {
            drop(file, e.what());
        }
    }
}

void server_state_folder::make_room(uint64_t size) const {
    std::multimap<fs::file_time_type, path> by_age;

    for (const auto & entry : fs::directory_iterator(folder)) {
        if (is_state(entry.path())) {
            size += entry.file_size();
            by_age.emplace(entry.last_write_time(), entry.path());
        }
    }

    for (auto it = by_age.begin(); it != by_age.end() && size > limit; ++it) {
        size -= fs::file_size(it->second);
        fs::remove(it->second);
    }
}

void server_state_folder::drop(path file, const char * why) {
    SRV_WRN("dropping the saved conversation %s: %s\n", file.string().c_str(), why);

    std::error_code ignored;
    fs::remove(file, ignored);
    index.erase(file);
}

void server_state_folder::save(const server_slot_memory & memory, const server_prompt & prompt) try {
    const int32_t n_held = server_grid_held(prompt);

    const bool is_writing = writing.valid() && writing.wait_for(std::chrono::seconds(0)) != std::future_status::ready;

    int32_t n_saved = 0;
    std::vector<path> outdated;

    for (auto it = index.begin(); it != index.end();) {
        if (!is_writing && !fs::exists(it->first)) {
            it = index.erase(it);
            continue;
        }

        const int32_t n_there  = server_grid_held(it->second);
        const int32_t n_shared = server_grid_shared(it->second, prompt.tokens, prompt.cuts);

        n_saved = std::max(n_saved, n_shared);
        if (!grid.is_worth_saving(n_there - n_shared, n_there)) {
            outdated.push_back(it->first);
        }
        ++it;
    }

    if (!grid.is_worth_saving(n_held - n_saved, n_held)) {
        return;
    }

    server_prompt_cache_state state { with_few_checkpoints(prompt), {} };

    const std::vector<char> packed = prompt.tokens.serialize();

    // the last term is ample for sizes, checksums and the places of checkpoints
    const uint64_t size = state.size() + state_size(memory.ctx_tgt, memory.id) + state_size(memory.ctx_dft, memory.id) +
        packed.size() + prompt.cuts.size()*sizeof(int32_t) + 128*(1 + state.prompt.checkpoints.size());

    if (size > limit) {
        throw std::runtime_error(string_format("its %.0f MiB are more than the folder may hold", size/1048576.0));
    }

    if (writing.valid()) {
        writing.get(); // one copy in memory at a time
    }

    copy_state(memory.ctx_tgt, memory.id, state.data.main);
    copy_state(memory.ctx_dft, memory.id, state.data.drft);

    const path file = folder/(hex(key) + "-" + hex(XXH3_64bits(packed.data(), packed.size())) + ".state");

    for (const auto & old : outdated) {
        index.erase(old);
    }

    auto & listed = index[file] = state.prompt.clone();
    for (auto & ckpt : listed.checkpoints) {
        auto place = std::make_shared<common_prompt_checkpoint>();
        place->update_pos(ckpt->n_tokens, ckpt->pos_min, ckpt->pos_max);
        ckpt = std::move(place);
    }

    writing = std::async(std::launch::async, [this, file, size, outdated, copy = std::move(state)]() mutable {
        const auto state = std::move(copy); // the future would keep it
        const path part  = path(file).replace_extension(".part");

        try {
            // they are the first to go if room is short, and otherwise stay until the new one is whole
            for (const auto & old : outdated) {
                std::error_code gone;
                fs::last_write_time(old, fs::file_time_type::clock::now() - std::chrono::hours(24*3650), gone);
            }

            make_room(size);
            write_state(part, key, state);
            fs::rename(part, file);

            for (const auto & old : outdated) {
                if (old != file) {
                    fs::remove(old);
                }
            }

            SRV_INF("saved a conversation of %d tokens\n", state.prompt.n_tokens());
        } catch (const std::exception & e) {
            SRV_WRN("a conversation was not saved: %s\n", e.what());

            std::error_code ignored;
            fs::remove(part, ignored);
        }
    });
} catch (const std::exception & e) {
    SRV_WRN("a conversation was not saved: %s\n", e.what());
}

std::optional<server_prompt_cache_state> server_state_folder::load(const std::function<bool(const server_prompt &)> & is_better) {
    path best;
    for (const auto & [file, prompt] : index) {
        if (is_better(prompt)) {
            best = file;
        }
    }

    if (best.empty()) {
        return std::nullopt;
    }

    if (writing.valid()) {
        writing.get();
    }

    try {
        auto state = read_state(best, key, has_mtmd, true);
        fs::last_write_time(best, fs::file_time_type::clock::now());

        SRV_INF("read a saved conversation of %d tokens\n", state.prompt.n_tokens());

        return state;
    } catch (const std::exception & e) {
        drop(best, e.what());
        return std::nullopt;
    }
}
