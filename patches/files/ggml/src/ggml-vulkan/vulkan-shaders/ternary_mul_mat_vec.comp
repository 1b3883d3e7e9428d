#version 450

// Some rows times a few columns. It uses no subgroups, and a column's sums have one order at any width.

#ifdef INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif

#include "ternary.glsl"

const uint THREADS = 64;

layout (constant_id = 0) const uint COLUMNS = 1;
layout (constant_id = 1) const uint ROWS    = 8; // times COLUMNS, at most THREADS

layout (local_size_x = THREADS) in;

layout (binding = 1) readonly  buffer Q { uvec4 inputs[]; };
layout (binding = 2) writeonly buffer D { float results[]; };
layout (binding = 3) readonly  buffer R { float residual[]; };

layout (push_constant) uniform parameter {
    uint first_block; // of the weights, in their buffer
    uint blocks;      // of a row
    uint rows;
    uint first_column;
    int  first_residual; // negative for none
} p;

shared float parts[ROWS*COLUMNS][THREADS + 1]; // the one more keeps the readers in different banks

int dot4(uint codes, uint x) {
#ifdef INTEGER_DOT
    return dotPacked4x8EXT(int(codes), int(x));
#else
    int sum = 0;
    [[unroll]] for (int j = 0; j < 32; j += 8) {
        sum += bitfieldExtract(int(codes), j, 8)*bitfieldExtract(int(x), j, 8);
    }
    return sum;
#endif
}

void main() {
    const uint thread    = gl_LocalInvocationID.x;
    const uint w         = thread % WORDS;
    const uint first_row = (gl_WorkGroupID.y*gl_NumWorkGroups.x + gl_WorkGroupID.x)*ROWS;

    precise float sums[ROWS][COLUMNS];
    [[unroll]] for (uint i = 0; i < ROWS*COLUMNS; ++i) {
        sums[i/COLUMNS][i%COLUMNS] = 0.0;
    }

    for (uint block = thread/WORDS; block < p.blocks; block += THREADS/WORDS) {
        uvec4 first[COLUMNS];
        uvec4 rest[COLUMNS];
        [[unroll]] for (uint c = 0; c < COLUMNS; ++c) {
            const uint at = input_at((p.first_column + c)*p.blocks + block, w);
            first[c] = inputs[at];
            rest[c]  = inputs[at + WORDS];
        }
        [[unroll]] for (uint r = 0; r < ROWS; ++r) {
            const uint  at    = p.first_block + min(first_row + r, p.rows - 1)*p.blocks + block;
            const float scale = scale_of(at);

            uint planes[PLANES];
            split(word_of(at, w), planes);
            [[unroll]] for (uint c = 0; c < COLUMNS; ++c) {
                int sum = int(rest[c].z);
                [[unroll]] for (uint n = 0; n < PLANES; ++n) {
                    sum += dot4(planes[n], n < 4 ? first[c][n & 3] : rest[c].x);
                }
                sums[r][c] = fma(float(sum), scale*uintBitsToFloat(rest[c].y), sums[r][c]);
            }
        }
    }

    [[unroll]] for (uint i = 0; i < ROWS*COLUMNS; ++i) {
        parts[i][thread] = sums[i%ROWS][i/ROWS];
    }
    barrier();

    const uint row = first_row + thread%ROWS;
    if (thread < ROWS*COLUMNS && row < p.rows) {
        precise vec4 total = vec4(0.0);
        [[unroll]] for (uint t = 0; t < THREADS; t += 4) {
            total += vec4(parts[thread][t], parts[thread][t + 1], parts[thread][t + 2], parts[thread][t + 3]);
        }
        const uint at = (p.first_column + thread/ROWS)*p.rows + row;

        precise float result = (total.x + total.y) + (total.z + total.w);
        if (p.first_residual >= 0) {
            result += residual[p.first_residual + at];
        }
        results[at] = result;
    }
}
