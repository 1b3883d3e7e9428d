#include "speculative-lookup.h"

#include <algorithm>

// how far a search follows each chain
static constexpr int N_CANDIDATES = 4;

common_speculative_lookup::common_speculative_lookup(size_t n_ctx) {
    size_t n_buckets = 256;
    while (n_buckets < n_ctx) {
        n_buckets *= 2;
    }
    latest.resize(n_buckets);
}

void common_speculative_lookup::assign(const std::vector<int32_t> & text) {
    const size_t n_shared = std::mismatch(tokens.begin(), tokens.end(), text.begin(), text.end()).first - tokens.begin();

    while (tokens.size() > n_shared) {
        unlink();
    }
    for (size_t i = n_shared; i < text.size(); ++i) {
        link(text[i]);
    }

    match_size = 0;
    search();
}

void common_speculative_lookup::push(int32_t token) {
    if (predicts(token)) {
        match_end += 1;
        match_size = std::min(match_size + 1, N_MATCH_MAX);
    } else {
        match_size = 0;
    }

    link(token);
    search();
}

void common_speculative_lookup::predict(int n, std::vector<int32_t> & result) const {
    result.resize(n);
    for (int i = 0; i < n; ++i) {
        result[i] = tokens[match_end + i % (tokens.size() - match_end)];
    }
}

common_speculative_lookup::per_size common_speculative_lookup::buckets_of_end() const {
    per_size result;

    uint64_t hash = 0;
    size_t   n    = 0;
    for (size_t k = 0; k < NGRAM_SIZES.size(); ++k) {
        for (; n < std::min<size_t>(NGRAM_SIZES[k], tokens.size()); ++n) {
            hash = (hash + (uint32_t) tokens[tokens.size() - 1 - n] + 1) * 0x9e3779b97f4a7c15ull;
        }
        result[k] = (hash >> 32) & (latest.size() - 1);
    }

    return result;
}

void common_speculative_lookup::link(int32_t token) {
    tokens.push_back(token);
    previous.emplace_back();

    const per_size buckets = buckets_of_end();
    for (size_t k = 0; k < buckets.size(); ++k) {
        previous.back()[k]    = latest[buckets[k]][k];
        latest[buckets[k]][k] = tokens.size();
    }
}

void common_speculative_lookup::unlink() {
    const per_size buckets = buckets_of_end();
    for (size_t k = 0; k < buckets.size(); ++k) {
        latest[buckets[k]][k] = previous.back()[k];
    }

    tokens.pop_back();
    previous.pop_back();
}

// Only a longer match replaces the present one, so a copy keeps its place in a text that repeats itself.
void common_speculative_lookup::search() {
    const size_t n = tokens.size();

    for (size_t k = NGRAM_SIZES.size(); k-- > 0 && n > 0 && match_size < N_MATCH_MAX;) {
        size_t end = previous[n - 1][k];

        for (int i = 0; i < N_CANDIDATES && end > 0; ++i, end = previous[end - 1][k]) {
            const int size_max = std::min<size_t>(end, N_MATCH_MAX);

            int size = 0;
            while (size < size_max && tokens[end - 1 - size] == tokens[n - 1 - size]) {
                ++size;
            }

            if (size > match_size) {
                match_end  = end;
                match_size = size;
            }
        }
    }
}
