#pragma once

// Finds what followed the last tokens of a text when they occurred before. Adding a token takes constant time.

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

class common_speculative_lookup {
public:
    // longer matches count as this long
    static constexpr int N_MATCH_MAX = 64;

    // `n_ctx` sizes the index; a longer text still works
    explicit common_speculative_lookup(size_t n_ctx);

    // replaces the text, and indexes only what follows the start that it shares with the old one
    void assign(const std::vector<int32_t> & text);

    void push(int32_t token);

    // how many of the last tokens the best match covers, 0 if there is none
    int n_match() const { return match_size; }

    // The next `n` tokens, given a match. One that runs into the end of the text repeats.
    void predict(int n, std::vector<int32_t> & result) const;

    bool predicts(int32_t token) const { return match_size > 0 && tokens[match_end] == token; }

private:
    static constexpr std::array<int, 5> NGRAM_SIZES = { 1, 2, 4, 8, 16 };

    // one value for each size of n-gram
    using per_size = std::array<uint32_t, NGRAM_SIZES.size()>;

    per_size buckets_of_end() const;

    void link(int32_t token);
    void unlink();
    void search();

    std::vector<int32_t> tokens;

    // Chains of the n-grams that share a bucket, latest first. An n-gram is named by the length of the text up to its end.
    std::vector<per_size> latest;   // by bucket
    std::vector<per_size> previous; // by token

    size_t match_end  = 0;
    int    match_size = 0;
};
