#version 450

// The gates and the delta rule. A thread keeps its part of one column of the state in registers, and alone reads and
// writes it in the cache.

#include "delta_step.glsl"

const uint LANES   = 8;            // threads that share a column
const uint COLUMNS = HEAD/LANES;   // of a workgroup
const uint QUADS   = HEAD/4/LANES; // of a thread

shared vec4  queries[TOKENS][HEAD/4];
shared vec4  keys   [TOKENS][HEAD/4];
shared float values [TOKENS][COLUMNS];
shared vec2  gates  [TOKENS];       // decay, beta
shared float matches[2][HEAD];      // parts of state times key; tokens take turns, so that one barrier is enough
shared float outputs[TOKENS][HEAD]; // parts of state times query

uint thread = gl_LocalInvocationID.x;
uint lane   = thread%LANES;
uint head   = gl_WorkGroupID.y;
uint seq    = gl_WorkGroupID.z;
uint first  = head*HEAD + gl_WorkGroupID.x*COLUMNS; // the workgroup's, among the values
uint value  = first + thread/LANES;

uint row;
vec4 s[QUADS];

uint state_at(uint i) { return (row*p.v_heads*HEAD + value)*(HEAD/4) + i*LANES + lane; }

void store() {
    [[unroll]] for (uint i = 0; i < QUADS; ++i) {
        state[state_at(i)] = s[i];
    }
}

// Replay repeats exactly this, which is why it gives the same bits.
void update(uint i, float decay, float delta, vec4 key) {
    precise const vec4 updated = fma(vec4(delta), key, decay*s[i]);
    s[i] = updated;
}

float total(vec4 v) {
    precise const float sum = (v.x + v.y) + (v.z + v.w);
    return sum;
}

vec2 gates_of(uint column) {
    const float alpha = alphas[p.alpha.x + column*p.alpha.y + head] + biases[head];
    const float e     = exp(alpha);

    // near 1, log has few correct digits
    precise const float softplus = alpha > 20.0 ? alpha : e < 0.01 ? e*(1.0 - e*(0.5 - e/3.0)) : log(1.0 + e);
    return vec2(exp(softplus*rates[head]), 1.0/(1.0 + exp(-betas[p.beta.x + column*p.beta.y + head])));
}

void fetch(uint start, uint count) {
    const uint query = head%p.k_heads*HEAD;

    [[unroll]] for (uint i = 0; i < TOKENS*HEAD/4; i += HEAD) {
        const uint t    = (i + thread)/(HEAD/4);
        const uint quad = thread%(HEAD/4);
        if (t < count) {
            const uint at = (mixed_at(seq*p.n_tokens + start + t) + query)/4 + quad;
            queries[t][quad] = dst_quads[at];
            keys   [t][quad] = dst_quads[at + p.k_heads*HEAD/4];
        }
    }
    const uint t = thread/COLUMNS;
    if (t < count) {
        const uint column = seq*p.n_tokens + start + t;
        values[t][thread%COLUMNS] = dst[mixed_at(column) + 2*p.k_heads*HEAD + first + thread%COLUMNS];
        if (thread%COLUMNS == 0) {
            gates[t] = gates_of(column);
        }
    }
}

// returns the token's delta
float advance(uint t) {
    vec4         key[QUADS];
    precise vec4 sums = vec4(0.0);
    [[unroll]] for (uint i = 0; i < QUADS; ++i) {
        key[i] = keys[t][i*LANES + lane];
        sums   = fma(s[i], key[i], sums);
    }
    matches[t%2][thread] = total(sums);
    barrier();

    precise float match = 0.0;
    [[unroll]] for (uint i = 0; i < LANES; ++i) {
        match += matches[t%2][thread - lane + i];
    }
    const float         decay = gates[t].x;
    precise const float delta = fma(-decay, match, values[t][thread/LANES])*gates[t].y;

    sums = vec4(0.0);
    [[unroll]] for (uint i = 0; i < QUADS; ++i) {
        update(i, decay, delta, key[i]);
        sums = fma(s[i], queries[t][i*LANES + lane], sums);
    }
    outputs[t][thread] = total(sums);
    return delta;
}

void note(uint entry, uint t, float delta) {
    if (lane == 0) {
        record[entry + p.entry_deltas + value] = delta;
    }
    if (gl_WorkGroupID.x == 0 && head < p.k_heads) {
        record[entry + p.entry_keys + head*HEAD + thread] = keys[t][thread/4][thread%4];
    }
    if (gl_WorkGroupID.x == 0 && thread == 0) {
        record[entry + p.entry_decays + head] = gates[t].x;
    }
}

void main() {
    const int replayed = count_of(seq);

    row = row_of(seq);
    [[unroll]] for (uint i = 0; i < QUADS; ++i) {
        s[i] = replayed == FRESH ? vec4(0.0) : state[state_at(i)];
    }
    for (int e = 0; e < replayed; ++e) {
        const float decay = kept[kept_at(seq, e) + p.k_heads*HEAD + head];
        const float delta = record[entry_at(row, e) + p.entry_deltas + value];
        [[unroll]] for (uint i = 0; i < QUADS; ++i) {
            update(i, decay, delta, kept_quads[(kept_at(seq, e) + head%p.k_heads*HEAD)/4 + i*LANES + lane]);
        }
    }
    if (p.n_tokens == 0) {
        store();
    }
    groupMemoryBarrier(); // the old deltas are read before any lane replaces them

    for (uint start = 0; start < p.n_tokens; start += TOKENS) {
        const uint count = min(TOKENS, p.n_tokens - start);

        fetch(start, count);
        barrier();
        for (uint t = 0; t < count; ++t) {
            const float delta = advance(t);
            if (start + t + 1 == p.n_settled) {
                store();
            } else if (start + t >= p.n_settled) {
                note(entry_at(row, start + t - p.n_settled), t, delta);
            }
        }
        barrier();

        const uint t = thread/COLUMNS;
        if (t < count) {
            precise float sum = 0.0;
            [[unroll]] for (uint i = 0; i < LANES; ++i) {
                sum += outputs[t][thread%COLUMNS*LANES + i];
            }
            dst[(seq*p.n_tokens + start + t)*p.v_heads*HEAD + first + thread%COLUMNS] = sum*inversesqrt(float(HEAD));
        }
    }
}
