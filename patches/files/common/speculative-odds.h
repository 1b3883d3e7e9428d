#pragma once

// Learns how likely a drafted token is to be right, given that those before it were.
//
// Log-odds are sums of terms. Each term carries its uncertainty, as in a Kalman filter, and an outcome moves the
// least certain ones most. A sequence's own terms lose certainty with every token, so they follow the recent text,
// and one outcome after a long pause counts for much. All other terms are shared, and change slowly.

#include <array>
#include <initializer_list>
#include <vector>

class common_speculative_odds {
public:
    explicit common_speculative_odds(int n_seq);

    // a new text starts in this sequence
    void begin(int seq);

    // Token `pos` of the head's draft. `n_match` is the lookup's match when it was drafted, since what repeats is
    // easier for a head too. `p` is the probability that the head gave the token, negative if unknown.
    float head(int seq, int pos, int n_match, float p) const;
    void  learn_head(int seq, int pos, int n_match, float p, bool right);

    // the token that followed a match of this length
    float lookup(int seq, int n_match) const;

    // for every token of the text, whether or not the lookup drafted it
    void learn_token(int seq, int n_match, bool lookup_right);

private:
    struct term {
        float mean;
        float var;
    };

    struct seq_terms {
        term head;
        term lookup;
    };

    static void learn(std::initializer_list<term *> terms, float log_odds, bool right);

    float head_log_odds  (int seq, int pos, int n_match) const;
    float lookup_log_odds(int seq, int n_match) const;

    std::vector<seq_terms> seqs;

    term                head_base;
    std::array<term, 4> head_by_pos;
    std::array<term, 8> head_by_match;
    std::array<term, 8> head_by_p; // stay near 0 if the head's probabilities say nothing
    std::array<term, 8> lookup_by_match;
};
