#include "fusion-count.cuh"
#include "ggml-impl.h"

#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

namespace {

struct fusion_counts {
    std::mutex                  mutex;
    std::map<std::string, long> by_name;
};

// null unless asked for; never freed, since a backend may outlive the statics
fusion_counts * counts() {
    static const char *    wanted = getenv("GGML_CUDA_FUSION_COUNTS");
    static fusion_counts * counts = wanted && atoi(wanted) ? new fusion_counts : nullptr;
    return counts;
}

} // namespace

void ggml_cuda_count_fusion(const char * name) {
    if (fusion_counts * c = counts()) {
        std::lock_guard<std::mutex> lock(c->mutex);
        c->by_name[name]++;
    }
}

void ggml_cuda_log_fusions() {
    if (fusion_counts * c = counts()) {
        std::lock_guard<std::mutex> lock(c->mutex);
        for (const auto & [name, count] : c->by_name) {
            GGML_LOG_WARN("CUDA fusion %s: %ld\n", name.c_str(), count);
        }
        c->by_name.clear();
    }
}
