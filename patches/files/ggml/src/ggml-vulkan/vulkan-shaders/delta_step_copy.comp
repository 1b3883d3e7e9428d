#version 450

// Gives a sequence its own copy of a row that it shared.

#include "delta_step.glsl"

#define COPY(cache, size) \
    for (uint i = gl_GlobalInvocationID.x; i < (size); i += gl_NumWorkGroups.x*HEAD) { cache[to*(size) + i] = cache[from*(size) + i]; }

void main() {
    const uint pair = p.n_seqs + gl_WorkGroupID.z;
    const uint from = row_of(pair);
    const uint to   = uint(plan[p.first_pair + 2*pair + 1]);

    COPY(conv,   p.channels*PAST)
    COPY(state,  p.v_heads*HEAD*HEAD/4)
    COPY(record, p.capacity*p.entry_size)
}
