#version 450

// Everything between two products: norm or gate, signs, Hadamard transform. It then quantises the columns, and lays
// them out as the weights' planes are, or writes them as halves for a matrix kernel. A thread takes four values.

#include "ternary.glsl"

const uint NORM = 1, SWIGLU = 2, SIGMOID = 3, GATED_NORM = 4;

const uint THREADS = 256;
const uint QUADS   = 32; // of a block

layout (local_size_x = THREADS) in;

layout (binding = 1) writeonly buffer Q { uvec4 inputs[]; };
layout (binding = 1) writeonly buffer H { uvec2 halves[]; };
layout (binding = 2) readonly  buffer A { vec4 a_values[]; };
layout (binding = 3) readonly  buffer B { vec4 b_values[]; };
layout (binding = 4) readonly  buffer N { vec4 norm_weight[]; };
layout (binding = 5) readonly  buffer S { vec4 signs[]; };
layout (binding = 6) writeonly buffer C { vec4 normed[]; };

// Places and sizes are in quads.
layout (push_constant) uniform parameter {
    uvec4 a, b; // columns made of runs: the start, a run's size, and the strides of runs and of columns
    uint  prologue;
    uint  blocks;
    uint  first_weight;
    float eps;
    uint  keeps_normed;
    uint  head_groups;
    int   first_sign; // negative for none
    uint  hadamard;
    uint  as_halves;
} p;

// Each exchange takes the other half, so that one barrier is enough.
shared vec4 exchange[2][THREADS];
uint        turn = 0;

void publish(vec4 v) {
    turn ^= 1;
    exchange[turn][gl_LocalInvocationID.x] = v;
    barrier();
}

vec4 from_partner(vec4 v, uint bit) {
    publish(v);
    return exchange[turn][gl_LocalInvocationID.x ^ bit];
}

// over groups of `threads`, which between them hold the squares of `count` values
float inverse_rms(vec4 squares, uint threads, uint count) {
    for (uint bit = 1; bit < threads; bit *= 2) {
        squares += from_partner(squares, bit);
    }
    return inversesqrt(dot(squares, vec4(1.0))/float(count) + p.eps);
}

uint place_in(uvec4 operand, uint quad) {
    return operand.x + quad/operand.y*operand.z + quad%operand.y + gl_WorkGroupID.y*operand.w;
}

vec4 after_prologue(uint quad) {
    vec4 v = a_values[place_in(p.a, quad)];

    if (p.prologue == NORM) {
        // every workgroup sums the whole column, which costs less than a dispatch
        vec4 squares = vec4(0.0);
        for (uint i = gl_LocalInvocationID.x; i < p.blocks*QUADS; i += THREADS) {
            const vec4 x = a_values[p.a.x + gl_WorkGroupID.y*p.a.w + i];
            squares += x*x;
        }
        v = v*inverse_rms(squares, THREADS, p.blocks*128)*norm_weight[p.first_weight + quad];
    } else if (p.prologue == GATED_NORM) {
        v = v*inverse_rms(v*v, QUADS, 128)*norm_weight[p.first_weight + quad%QUADS];
    }
    if (p.prologue >= SWIGLU) {
        const vec4 gate = b_values[place_in(p.b, quad)];
        v *= (p.prologue == SIGMOID ? vec4(1.0) : gate)/(1.0 + exp(-gate));
    }
    return v;
}

vec4 transformed(vec4 v) {
    v *= inversesqrt(float(4*p.hadamard));
    v = vec4(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
    v = vec4(v.xy + v.zw, v.xy - v.zw);
    for (uint bit = 1; bit < p.hadamard; bit *= 2) {
        v = from_partner(v, bit) + ((gl_LocalInvocationID.x & bit) == 0 ? v : -v);
    }
    return v;
}

// what meets word `w` of the block whose values were published from thread `first` on
void quantise(uint first, uint w, uint to) {
    vec4 x[PLANES];
    vec4 ranges = vec4(1e-30);
    [[unroll]] for (uint n = 0; n < PLANES; ++n) {
        [[unroll]] for (uint j = 0; j < 4; ++j) {
            const uint at = place(n, 4*w + j);
            x[n][j] = at < 128 ? exchange[turn][first + at/4%QUADS][at%4] : 0.0;
        }
        ranges = max(ranges, abs(x[n]));
    }
    const float range = max(max(ranges.x, ranges.y), max(ranges.z, ranges.w));

    uint planes[5] = uint[5](0, 0, 0, 0, 0);
    int  sum       = 0;
    [[unroll]] for (uint n = 0; n < PLANES; ++n) {
        const ivec4 q = ivec4(roundEven(x[n]*(127.0/range)));
        const uvec4 b = uvec4(q) & 255u;
        planes[n] = b.x | b.y << 8 | b.z << 16 | b.w << 24;
        sum += q.x + q.y + q.z + q.w;
    }
    inputs[to]         = uvec4(planes[0], planes[1], planes[2], planes[3]);
    inputs[to + WORDS] = uvec4(planes[4], floatBitsToUint(range/127.0), uint(-sum), 0);
}

void main() {
    const uint thread = gl_LocalInvocationID.x;
    const uint column = gl_WorkGroupID.y;

    // Threads past the end repeat the last block, since all must reach the barriers.
    const uint block = min(gl_GlobalInvocationID.x/QUADS, p.blocks - 1);
    const uint quad  = block*QUADS + thread%QUADS;

    uint source = block;
    if (p.head_groups != 0) {
        const uint repeats = p.blocks/p.head_groups;
        source = block/repeats + block%repeats*p.head_groups;
    }

    vec4 v = after_prologue(source*QUADS + thread%QUADS);
    if (p.keeps_normed != 0 && quad == gl_GlobalInvocationID.x) {
        normed[column*p.blocks*QUADS + quad] = v;
    }
    if (p.first_sign >= 0) {
        v *= signs[p.first_sign + quad];
    }
    if (p.hadamard != 0) {
        v = transformed(v);
    }
    if (p.as_halves != 0) {
        if (quad == gl_GlobalInvocationID.x) {
            halves[column*p.blocks*QUADS + quad] = uvec2(packHalf2x16(v.xy), packHalf2x16(v.zw));
        }
        return;
    }
    publish(v);

    const uint own = gl_WorkGroupID.x*(THREADS/QUADS) + thread/WORDS;
    if (thread/WORDS < THREADS/QUADS && own < p.blocks) {
        quantise(thread/WORDS*QUADS, thread%WORDS, input_at(column*p.blocks + own, thread%WORDS));
    }
}
