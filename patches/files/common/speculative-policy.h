#pragma once

// Chooses each round's drafts so as to get the most tokens in a given time. It knows no model and reads no clock.
//
// A round calls plan(), lets the head draft, and calls drafted(), choose(), verified() and finished(). All sequences
// of a round get drafts of one length where they can, from a short list, so that few graphs serve all rounds.

#include "speculative-costs.h"
#include "speculative-odds.h"

#include <array>
#include <vector>

class common_speculative_policy {
public:
    static constexpr int N_DRAFT_MAX = 31;

    struct limits {
        int  n_head;   // the longest draft of the head, 0 if there is none
        int  n_lookup; // and of the lookup
        int  n_batch;  // tokens in a batch, over all sequences
        bool replays;  // after a rejection the accepted tokens are decoded again
    };

    struct sequence {
        int id;
        int n_max;   // the longest draft that it has room for
        int n_match; // the length of the lookup's match

        // for each token that the head drafted, its probability, negative if unknown
        std::vector<float> head_p = {};

        // set by choose()
        int  n_draft     = 0;
        bool from_lookup = false;
    };

    common_speculative_policy(int n_seq, const limits & lim);

    // how many tokens the head is to draft
    int plan(const std::vector<sequence> & seqs);

    void drafted(double time);

    // chooses between the head and the lookup, and how much of the draft to verify
    void choose(std::vector<sequence> & seqs);

    // leave this out if the batch held anything else
    void verified(double time);

    // The time from then until the next round, if that follows at once. Every round pays it, so it favours longer drafts.
    void finished(double time);

    void begin(int seq);
    void learn_head(int seq, int pos, int n_match, float p, bool right);
    void learn_token(int seq, int n_match, bool lookup_right);

private:
    using costs_t = common_speculative_costs;

    // what a source of drafts offers to one sequence
    struct offer {
        int n = 0;

        std::array<float, N_DRAFT_MAX + 1> all_right = { 1.0f }; // the chance, by length
        std::array<float, N_DRAFT_MAX + 1> n_right   = { 0.0f }; // the expectation, by length

        void add(float chance);
    };

    struct offers {
        offer head;
        offer lookup;
    };

    struct option {
        int n_head  = 0;
        int n_draft = 0;

        double            n_tokens = 0.0; // expected, 0 if the option is not open
        costs_t::estimate cost     = {};
        costs_t::shape    batch    = {};

        double rate() const { return n_tokens / cost.likely; }
    };

    void gather_lookup(const std::vector<sequence> & seqs);

    // the verification of up to n_draft tokens a sequence, of which the head gives n_head at most
    option evaluate(int n_head, int n_draft, std::vector<sequence> * chosen = nullptr) const;

    option explore(const std::vector<option> & options, const option & best);

    const limits lim;

    std::vector<int> lengths;

    common_speculative_odds odds;
    costs_t                 costs;

    // this round
    std::vector<offers> offered;

    option planned;
    double rate     = 0.0; // of the best option, which is what time is worth
    double step     = 0.0; // the cost without drafts
    bool   is_trial = false;
    bool   is_probe = false;

    // A trial measures an option that may have become the best. A probe lets an idle head draft one token, to see if
    // it would be right. Each has a share of the time, saved up in steps.
    option trial;
    int    n_trial_rounds = 0;
    double trial_credit;
    double probe_credit   = 0.0;
    bool   head_was_right = false;
    bool   head_was_idle  = true;
};
