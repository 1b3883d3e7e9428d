#pragma once

// Learns how long drafting and verifying take, for each shape of batch, and how long the host takes between rounds.
//
// Times are kept relative to a pace that follows whichever shape is in use, so a growing context or a busy machine
// does not make the idle shapes look cheap. A shape's cost is the lower quartile of its last times, which leaves out
// the rounds that built a graph or were interrupted.

#include <array>
#include <cstdint>
#include <vector>

class common_speculative_costs {
public:
    enum stage_t { DRAFT, VERIFY, HOST };

    struct shape {
        stage_t stage;
        int     n_seq;
        int     n_tokens;       // in the longest sequence
        bool    ragged = false; // some are shorter, for which many models run twice

        bool operator==(const shape & o) const {
            return stage == o.stage && n_seq == o.n_seq && n_tokens == o.n_tokens && ragged == o.ragged;
        }
    };

    // in the unit of the recorded times
    struct estimate {
        double likely = 0.0;
        double least  = 0.0; // what it might be by now, if it is a guess or was measured long ago
    };

    // the times needed for a shape to count as measured: the first builds a graph, and the second may capture it
    static constexpr int N_MEASURED = 3;

    // false until some verification is measured, before which there are no estimates
    bool ready() const { return is_ready; }

    bool measured(const shape & s) const;

    estimate get(const shape & s) const;

    void record(const shape & s, double time);

private:
    struct entry {
        shape key;

        std::array<double, 8> times = {};

        int64_t n_times    = 0;
        int64_t last_round = 0;
        double  cost       = 0.0;
    };

    const entry * find(const shape & s) const;

    static double scaled(const entry & e, const shape & s);

    double cheapest_wider(const shape & s) const;
    double guess(const shape & s) const;

    std::vector<entry> entries;

    bool    is_ready = false;
    double  pace     = 1.0;
    int64_t round    = 0; // verifications so far
    int64_t n_run    = 0; // of the last one's shape in a row
};
