#include "speculative-costs.h"

#include <algorithm>
#include <cmath>

// the share by which an estimate may be too high
static constexpr double DOUBT_MAX       = 0.3; // also that of a guess
static constexpr double DOUBT_FEW_TIMES = 0.1;
static constexpr double DOUBT_PER_ROUND = 1.0 / 4096; // out of use

// a shape that has been out of use may need its graph built again, which a slight gain does not pay for
static constexpr int    N_ROUNDS_WARM = 32;
static constexpr double COLD_FACTOR   = 1.02;

const common_speculative_costs::entry * common_speculative_costs::find(const shape & s) const {
    const auto it = std::find_if(entries.begin(), entries.end(), [&](const entry & e) { return e.key == s; });

    return it == entries.end() ? nullptr : &*it;
}

bool common_speculative_costs::measured(const shape & s) const {
    const entry * e = find(s);

    return e && e->n_times >= N_MEASURED;
}

double common_speculative_costs::cheapest_wider(const shape & s) const {
    double cost = INFINITY;

    for (const entry & e : entries) {
        if (e.key.n_tokens > s.n_tokens && e.key == shape{ s.stage, s.n_seq, e.key.n_tokens, s.ragged }) {
            cost = std::min(cost, e.cost);
        }
    }

    return cost;
}

double common_speculative_costs::scaled(const entry & e, const shape & s) {
    if (s.stage == HOST) {
        return e.cost;
    }
    if (s.stage == DRAFT) {
        return e.cost * std::pow((double) s.n_tokens / e.key.n_tokens, 0.8);
    }

    const double ratio = (double) (s.n_seq * s.n_tokens) / (e.key.n_seq * e.key.n_tokens);

    return e.cost * std::pow(ratio, ratio > 1.0 ? 0.3 : 0.5);
}

// Scales the nearest measured shape on either side. A guess errs on the cheap side, since only a shape that is used
// gets measured, and one that was only tried may have been measured cold.
double common_speculative_costs::guess(const shape & s) const {
    std::array<double, 2> distances = { INFINITY, INFINITY };
    std::array<double, 2> guesses   = { INFINITY, INFINITY };

    for (const entry & e : entries) {
        if (e.key.stage != s.stage || e.n_times < N_MEASURED) {
            continue;
        }

        const bool   is_wider = e.key.n_tokens > s.n_tokens;
        const double distance = std::abs(std::log((double) s.n_tokens / e.key.n_tokens)) + (s.n_seq != e.key.n_seq) * 4 + (s.ragged != e.key.ragged) * 2;

        if (distance < distances[is_wider]) {
            distances[is_wider] = distance;
            guesses  [is_wider] = scaled(e, s);
        }
    }

    if (std::isinf(distances[0]) && std::isinf(distances[1])) {
        return s.stage == HOST ? 0.0 : 0.1 * s.n_tokens * guess({ VERIFY, s.n_seq, 1 });
    }

    // one with other sequences counts only for lack of a better
    return std::abs(distances[0] - distances[1]) < 1.0 ? std::min(guesses[0], guesses[1]) : guesses[distances[1] < distances[0]];
}

common_speculative_costs::estimate common_speculative_costs::get(const shape & s) const {
    if (s.n_tokens == 0) {
        return {};
    }

    const entry * e = find(s);

    if (e && e->n_times >= N_MEASURED) {
        const int64_t age       = round - e->last_round;
        const double  doubt_new = e->n_times < 2 * N_MEASURED ? DOUBT_FEW_TIMES : 0.0;
        const double  doubt     = doubt_new + age * DOUBT_PER_ROUND;

        // a shape that seems dearer than a wider one was measured at a bad moment, and has to be used to correct that
        const double wider = cheapest_wider(s);
        const double cost  = pace * (e->cost > wider ? wider * (1.0 - doubt_new) : e->cost);

        return { cost * (age > N_ROUNDS_WARM ? COLD_FACTOR : 1.0), cost * (1.0 - std::min(doubt, DOUBT_MAX)) };
    }

    const double cost = pace * (e ? std::min(e->cost, guess(s)) : guess(s));

    return { cost * COLD_FACTOR, cost * (1.0 - DOUBT_MAX) };
}

void common_speculative_costs::record(const shape & s, double time) {
    if (!find(s)) {
        entries.push_back({ s });
    }

    entry & e = entries[find(s) - entries.data()];

    const int64_t n_kept   = e.times.size();
    const double  relative = std::max(time, 1e-9) / pace;

    if (s.stage == VERIFY) {
        n_run  = e.n_times > 0 && e.last_round == round ? n_run + 1 : 1;
        round += 1;

        // small steps, three times as large downwards, settle on the lower quartile
        if (e.n_times >= N_MEASURED && n_run > 1) {
            const double error = std::clamp(std::log(relative / e.cost), -0.05, 0.05);
            pace *= std::exp(error * (error < 0.0 ? 0.75 : 0.25));
        }
    }

    e.last_round = round;

    // only the times soon after a change compare this shape with the others
    if (s.stage == VERIFY && n_run > 4 && e.n_times >= n_kept) {
        return;
    }

    e.times[e.n_times++ % n_kept] = relative;

    const int64_t n = std::min(e.n_times, n_kept);

    auto sorted = e.times;
    std::nth_element(sorted.begin(), sorted.begin() + (n - 1) / 4, sorted.begin() + n);
    e.cost = sorted[(n - 1) / 4];

    is_ready |= s.stage == VERIFY && e.n_times >= N_MEASURED;
}
