#include "speculative-policy.h"

#include <algorithm>
#include <cmath>

// of the time, for trials and again for probes
static constexpr double EXPLORE_SHARE = 0.005;

// in steps
static constexpr double TRIAL_CREDIT_MAX = 6.0;
static constexpr double TRIAL_SETUP      = 1.0; // allowed for building graphs
static constexpr double PROBE_DEBT_MAX   = 1.0;

void common_speculative_policy::offer::add(float chance) {
    all_right[n + 1] = all_right[n] * chance;
    n_right  [n + 1] = n_right[n] + all_right[n + 1];
    n += 1;
}

common_speculative_policy::common_speculative_policy(int n_seq, const limits & lim) : lim(lim), odds(n_seq), trial_credit(TRIAL_CREDIT_MAX) {
    for (int n = 0; n <= std::min(std::max(lim.n_head, lim.n_lookup), N_DRAFT_MAX); ++n) {
        const bool fills_tile = (n & (n + 1)) == 0; // with the token before it, a power of two

        if (fills_tile || n <= 5 || n == lim.n_head || n == lim.n_lookup) {
            lengths.push_back(n);
        }
    }
}

void common_speculative_policy::gather_lookup(const std::vector<sequence> & seqs) {
    offered.assign(seqs.size(), {});

    for (size_t s = 0; s < seqs.size(); ++s) {
        const int n = seqs[s].n_match > 0 ? std::min({ seqs[s].n_max, lim.n_lookup, N_DRAFT_MAX }) : 0;

        // each right token makes the match longer
        for (int i = 0; i < n; ++i) {
            offered[s].lookup.add(odds.lookup(seqs[s].id, seqs[s].n_match + i));
        }
    }
}

common_speculative_policy::option common_speculative_policy::evaluate(int n_head, int n_draft, std::vector<sequence> * chosen) const {
    const int n_seq = offered.size();

    double n_tokens   = 0.0;
    double no_replay  = 1.0;
    int    n_total    = 0;
    int    n_longest  = 0;
    int    n_shortest = n_draft;

    for (int s = 0; s < n_seq; ++s) {
        const auto & [head, lookup] = offered[s];

        const int n_from_head   = std::min({ head.n, n_head, n_draft });
        const int n_from_lookup = std::min(lookup.n, n_draft);

        const bool from_lookup = lookup.n_right[n_from_lookup] > head.n_right[n_from_head];

        const offer & source = from_lookup ? lookup        : head;
        const int     n      = from_lookup ? n_from_lookup : n_from_head;

        n_tokens  += 1.0 + source.n_right[n];
        n_total   += 1 + n;
        n_longest  = std::max(n_longest,  n);
        n_shortest = std::min(n_shortest, n);

        if (lim.replays) {
            // a replay is one more round, and gives one more token
            n_tokens  += 1.0 - source.all_right[n];
            no_replay *= source.all_right[n];
        }

        if (chosen) {
            (*chosen)[s].n_draft     = n;
            (*chosen)[s].from_lookup = from_lookup;
        }
    }

    option result;
    result.n_head  = n_head;
    result.n_draft = n_draft;
    result.batch   = { costs_t::VERIFY, n_seq, n_longest + 1, n_shortest < n_longest };

    if (costs.ready() && n_longest == n_draft && (n_draft == 0 || n_total <= lim.n_batch)) {
        const auto   cost = costs.get(result.batch);
        const double host = costs.get({ costs_t::HOST, n_seq, 1 }).likely;

        result.n_tokens = n_tokens;
        result.cost     = { (cost.likely + host) * (2.0 - no_replay), (cost.least + host) * (2.0 - no_replay) };
    }

    return result;
}

int common_speculative_policy::plan(const std::vector<sequence> & seqs) {
    gather_lookup(seqs);

    planned  = {};
    is_trial = false;
    is_probe = false;

    if (!costs.ready()) {
        return 0;
    }

    int n_head_max = 0;
    for (size_t s = 0; s < seqs.size(); ++s) {
        for (int i = 0; i < std::min({ seqs[s].n_max, lim.n_head, N_DRAFT_MAX }); ++i) {
            offered[s].head.add(odds.head(seqs[s].id, i, seqs[s].n_match, -1.0f));
        }
        n_head_max = std::max(n_head_max, offered[s].head.n);
    }

    std::vector<option> options;

    for (const int n_head : lengths) {
        if (n_head > n_head_max) {
            break;
        }

        const auto cost = costs.get({ costs_t::DRAFT, (int) seqs.size(), n_head });

        for (const int n_draft : lengths) {
            // a longer draft is the lookup's, so the head would serve only the other sequences
            if (n_draft < n_head || (n_draft > n_head && n_head > 0 && seqs.size() == 1)) {
                continue;
            }

            option o = evaluate(n_head, n_draft);
            if (o.n_tokens > 0.0) {
                o.cost.likely += cost.likely;
                o.cost.least  += cost.least;
                options.push_back(o);
            }
        }
    }

    const option & best = *std::max_element(options.begin(), options.end(), [](const option & a, const option & b) {
        return a.rate() < b.rate();
    });

    rate = best.rate();
    step = options.front().cost.likely;

    const double earned = EXPLORE_SHARE * best.cost.likely / step;

    trial_credit = std::min(trial_credit + earned, TRIAL_CREDIT_MAX);
    probe_credit = std::min(probe_credit + earned, 0.0);

    planned = explore(options, best);

    // as long as the head is right, it goes on at once
    if (planned.n_head == 0 && n_head_max > 0 && probe_credit >= (head_was_right ? -PROBE_DEBT_MAX : 0.0)) {
        planned.n_head = 1;
        is_probe       = true;
    }

    return planned.n_head;
}

common_speculative_policy::option common_speculative_policy::explore(const std::vector<option> & options, const option & best) {
    const auto loss = [&](const option & o) {
        return (o.cost.likely - o.n_tokens / rate) / step;
    };

    if (n_trial_rounds == 0) {
        double hope_max = best.n_tokens / best.cost.least;

        for (const option & o : options) {
            const double hope = o.n_tokens / o.cost.least;

            // the margin keeps the nearly equal from being tried all the time
            if (hope > hope_max && hope > 1.03 * rate && TRIAL_SETUP + costs_t::N_MEASURED * loss(o) <= trial_credit) {
                hope_max       = hope;
                trial          = o;
                n_trial_rounds = costs_t::N_MEASURED;
            }
        }

        trial_credit -= n_trial_rounds > 0 ? TRIAL_SETUP : 0.0;
    }

    for (const option & o : options) {
        if (n_trial_rounds > 0 && o.n_head == trial.n_head && o.n_draft == trial.n_draft && loss(o) <= trial_credit) {
            n_trial_rounds -= 1;
            trial_credit   -= loss(o);
            is_trial        = true;

            return o;
        }
    }

    n_trial_rounds = 0;

    return best;
}

void common_speculative_policy::drafted(double time) {
    const costs_t::shape shape = { costs_t::DRAFT, (int) offered.size(), planned.n_head };

    // a head that was idle first catches up, which is no cost of this length
    if (!head_was_idle || !costs.measured(shape)) {
        costs.record(shape, time);
    }

    if (is_probe) {
        probe_credit -= std::min(time / step, PROBE_DEBT_MAX);
    }
}

void common_speculative_policy::choose(std::vector<sequence> & seqs) {
    head_was_idle = planned.n_head == 0;

    for (size_t s = 0; s < seqs.size(); ++s) {
        offered[s].head = {};
        for (int i = 0; i < std::min((int) seqs[s].head_p.size(), planned.n_head); ++i) {
            offered[s].head.add(odds.head(seqs[s].id, i, seqs[s].n_match, seqs[s].head_p[i]));
        }
    }

    // the drafting is paid for by now, so a token is worth verifying if it gains more than that time would elsewhere
    int    n_draft  = 0;
    double gain_max = -INFINITY;

    const auto consider = [&](int n) {
        const option o = evaluate(planned.n_head, n);

        const double gain = is_trial && n == planned.n_draft ? INFINITY : o.n_tokens - rate * o.cost.likely;
        if (o.n_tokens > 0.0 && gain > gain_max) {
            gain_max = gain;
            n_draft  = n;
        }
    };

    for (const int n : lengths) {
        consider(n);
    }

    // some heads stop early by themselves
    for (const auto & o : offered) {
        if (o.head.n > 0 && o.head.n < planned.n_head) {
            consider(o.head.n);
        }
    }

    planned.batch = evaluate(planned.n_head, n_draft, &seqs).batch;
}

void common_speculative_policy::verified(double time) {
    costs.record(planned.batch, time);
}

void common_speculative_policy::finished(double time) {
    costs.record({ costs_t::HOST, planned.batch.n_seq, 1 }, time);
}

void common_speculative_policy::begin(int seq) {
    odds.begin(seq);
}

void common_speculative_policy::learn_head(int seq, int pos, int n_match, float p, bool right) {
    odds.learn_head(seq, pos, n_match, p, right);

    if (pos == 0) {
        head_was_right = right;
    }
}

void common_speculative_policy::learn_token(int seq, int n_match, bool lookup_right) {
    odds.learn_token(seq, n_match, lookup_right);
}
