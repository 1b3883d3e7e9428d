#version 450

// Quantises the columns, and lays them out as the weights' planes are.

#include "ternary.glsl"

layout (local_size_x = 64) in;

layout (binding = 1) readonly  buffer X { float values[]; };
layout (binding = 2) writeonly buffer Q { uvec4 inputs[]; };

void main() {
    const uint w      = gl_GlobalInvocationID.x % WORDS;
    const uint block  = gl_GlobalInvocationID.x / WORDS;
    const uint column = gl_GlobalInvocationID.y;
    if (block >= p.blocks) {
        return;
    }

    vec4 x[PLANES];
    vec4 ranges = vec4(1e-30);
    [[unroll]] for (uint n = 0; n < PLANES; ++n) {
        [[unroll]] for (uint j = 0; j < 4; ++j) {
            const uint at = place(n, 4*w + j);
            x[n][j] = at < 128 ? values[(column*p.blocks + block)*128 + at] : 0.0;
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
    const uint at = input_at(column, block, w);
    inputs[at]         = uvec4(planes[0], planes[1], planes[2], planes[3]);
    inputs[at + WORDS] = uvec4(planes[4], floatBitsToUint(range/127.0), uint(-sum), 0);
}
