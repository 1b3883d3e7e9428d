#pragma once

#include "server-grid.h"

#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <optional>

struct server_slot_memory {
    llama_context * ctx_tgt;
    llama_context * ctx_dft; // may be null
    llama_seq_id    id;
};

// Conversations on disk, which outlive the server. Only their owner can read them.
//
//   LLAMA_STATE_DIR  the folder
//   LLAMA_STATE_MIB  what all its states may take together, those of other models too; the oldest go first
//   LLAMA_STATE_KEY  names the build and whatever else changes a result; the model, the devices and the caches are added here
class server_state_folder {
public:
    // null if no folder is asked for; throws if it cannot be used
    static std::unique_ptr<server_state_folder> open(const server_grid & grid, const common_params & params, const server_slot_memory & memory);

    // if much of the prompt is not on disk yet, copies the slot's state and writes it in the background
    void save(const server_slot_memory & memory, const server_prompt & prompt);

    // the last state that `is_better` accepts; a damaged one is deleted
    std::optional<server_prompt_cache_state> load(const std::function<bool(const server_prompt &)> & is_better);

private:
    using path = std::filesystem::path;

    void scan();
    void make_room(uint64_t size) const;
    void drop(path file, const char * why);

    server_grid grid;

    path     folder;
    uint64_t limit    = 0;
    uint64_t key      = 0;
    bool     has_mtmd = false;

    // the files with our key; their checkpoints have positions, but no data
    std::map<path, server_prompt> index;

    std::future<void> writing; // last, because its destructor waits
};
