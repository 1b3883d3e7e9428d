#include "speculative-odds.h"

#include <algorithm>
#include <cmath>

// variances of log-odds
static constexpr float VAR_NEW_TEXT = 0.4f;
static constexpr float VAR_MAX      = 1.0f;
static constexpr float DRIFT_SEQ    = 4e-3f; // for each token
static constexpr float DRIFT_SHARED = 1e-4f; // for each outcome

static float sigmoid(float x) {
    return 1.0f / (1.0f + std::exp(-x));
}

// 0, 1, 2-3, 4-7, ... 64 and more
static int match_bin(int n_match) {
    int bin = 0;
    for (; n_match > 0 && bin < 7; n_match /= 2) {
        ++bin;
    }
    return bin;
}

static int p_bin(float p) {
    static constexpr float edges[] = { 0.1f, 0.2f, 0.35f, 0.5f, 0.7f, 0.85f, 0.95f };

    return std::upper_bound(std::begin(edges), std::end(edges), p) - std::begin(edges);
}

static int pos_bin(int pos) {
    return std::min(pos, 3);
}

common_speculative_odds::common_speculative_odds(int n_seq) : seqs(n_seq, { { 0.0f, VAR_NEW_TEXT }, { 0.0f, VAR_NEW_TEXT } }) {
    head_base = { 0.5f, VAR_MAX };

    head_by_pos    .fill({ 0.0f, 0.1f });
    head_by_match  .fill({ 0.0f, 0.1f });
    head_by_p      .fill({ 0.0f, 0.3f });
    lookup_by_match.fill({ 0.0f, 0.5f });
}

void common_speculative_odds::begin(int seq) {
    // the next text is likely to be somewhat like the last
    head_base.mean += 0.5f * seqs[seq].head.mean;
    for (auto & other : seqs) {
        if (&other != &seqs[seq]) {
            other.head.mean -= 0.5f * seqs[seq].head.mean;
        }
    }

    seqs[seq] = { { 0.0f, VAR_NEW_TEXT }, { 0.0f, VAR_NEW_TEXT } };
}

float common_speculative_odds::head_log_odds(int seq, int pos, int n_match) const {
    return head_base.mean + seqs[seq].head.mean + head_by_pos[pos_bin(pos)].mean + head_by_match[match_bin(n_match)].mean;
}

float common_speculative_odds::head(int seq, int pos, int n_match, float p) const {
    return sigmoid(head_log_odds(seq, pos, n_match) + (p >= 0.0f ? head_by_p[p_bin(p)].mean : 0.0f));
}

void common_speculative_odds::learn_head(int seq, int pos, int n_match, float p, bool right) {
    const float log_odds = head_log_odds(seq, pos, n_match);

    // apart from the rest, which has to hold before the head has drafted
    if (p >= 0.0f) {
        term & by_p = head_by_p[p_bin(p)];
        learn({ &by_p }, log_odds + by_p.mean, right);
    }

    learn({ &head_base, &seqs[seq].head, &head_by_pos[pos_bin(pos)], &head_by_match[match_bin(n_match)] }, log_odds, right);
}

float common_speculative_odds::lookup_log_odds(int seq, int n_match) const {
    // before any outcome: one in eight after a match of 1, even after 5, and nine in ten after 30
    const float prior = 1.25f * std::log((float) std::min(n_match, 64)) - 2.0f;

    return prior + seqs[seq].lookup.mean + lookup_by_match[match_bin(n_match)].mean;
}

float common_speculative_odds::lookup(int seq, int n_match) const {
    return sigmoid(lookup_log_odds(seq, n_match));
}

void common_speculative_odds::learn_token(int seq, int n_match, bool lookup_right) {
    for (term * t : { &seqs[seq].head, &seqs[seq].lookup }) {
        t->var = std::min(t->var + DRIFT_SEQ, VAR_MAX);
    }

    if (n_match > 0) {
        learn({ &seqs[seq].lookup, &lookup_by_match[match_bin(n_match)] }, lookup_log_odds(seq, n_match), lookup_right);
    }
}

void common_speculative_odds::learn(std::initializer_list<term *> terms, float log_odds, bool right) {
    // beyond this a run of equal outcomes teaches nothing, and would only take long to unlearn
    static constexpr float LOG_ODDS_MAX = 5.0f;

    if (right ? log_odds > LOG_ODDS_MAX : log_odds < -LOG_ODDS_MAX) {
        return;
    }

    const float p    = sigmoid(log_odds);
    const float info = p * (1.0f - p);

    float scale = 1.0f;
    for (const term * t : terms) {
        scale += info * t->var;
    }

    for (term * t : terms) {
        t->mean += t->var * (right - p) / scale;
        t->var  += DRIFT_SHARED - t->var * t->var * info / scale;
    }
}
