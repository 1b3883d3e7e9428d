#version 450

// Convolution, SiLU, and the norms of queries and keys. A thread takes one channel of a few tokens.
// The workgroups with the first tokens also keep the caches.

#include "delta_step.glsl"

const uint PARTS = HEAD/TOKENS; // of a token's sum of squares

shared float activated[TOKENS][HEAD];
shared float parts[TOKENS][PARTS];

uint thread  = gl_LocalInvocationID.x;
uint head    = gl_WorkGroupID.x; // counts through queries, keys and values
uint channel = gl_GlobalInvocationID.x;
uint seq     = gl_WorkGroupID.z;

vec3 past = vec3(0.0);

// `age` is the token's index plus PAST
float input_at(uint age) {
    return age < PAST ? past[age] : qkv[p.qkv.x + (seq*p.n_tokens + age - PAST)*p.qkv.y + channel];
}

void advance_caches() {
    const uint row    = row_of(seq);
    const int  count  = count_of(seq);
    const uint stored = (row*p.channels + channel)*PAST;

    [[unroll]] for (uint j = 0; j < PAST; ++j) {
        if (count != FRESH) {
            const uint age = uint(count) + j;
            past[j] = age < PAST ? conv[stored + age] : record[entry_at(row, age - PAST) + channel];
        }
    }
    [[unroll]] for (uint j = 0; j < PAST; ++j) {
        conv[stored + j] = input_at(p.n_settled + j);
    }
    for (uint token = p.n_settled; token < p.n_tokens; ++token) {
        record[entry_at(row, token - p.n_settled) + channel] = input_at(token + PAST);
    }

    for (int i = 0; i < count; ++i) {
        if (head < p.k_heads) {
            kept[kept_at(seq, i) + channel] = record[entry_at(row, i) + p.entry_keys + channel];
        }
        if (channel < p.v_heads) {
            kept[kept_at(seq, i) + p.k_heads*HEAD + channel] = record[entry_at(row, i) + p.entry_decays + channel];
        }
    }
}

void main() {
    const uint start = gl_WorkGroupID.y*TOKENS;
    const uint count = min(TOKENS, p.n_tokens - start);

    if (start == 0) {
        advance_caches();
    }
    for (uint t = 0; t < count; ++t) {
        precise float sum = 0.0;
        [[unroll]] for (uint j = 0; j <= PAST; ++j) {
            sum = fma(input_at(start + t + j), taps[channel][j], sum);
        }
        precise const float y = sum/(1.0 + exp(-sum));
        activated[t][thread] = y;
    }

    const bool is_normed = head < 2*p.k_heads;
    barrier();
    if (is_normed && thread/PARTS < count) {
        precise float squares = 0.0;
        [[unroll]] for (uint i = 0; i < HEAD; i += PARTS) {
            const float y = activated[thread/PARTS][i + thread%PARTS];
            squares = fma(y, y, squares);
        }
        parts[thread/PARTS][thread%PARTS] = squares;
    }
    barrier();

    for (uint t = 0; t < count; ++t) {
        precise float y = activated[t][thread];
        if (is_normed) {
            precise float squares = 0.0;
            [[unroll]] for (uint i = 0; i < PARTS; ++i) {
                squares += parts[t][i];
            }
            y *= inversesqrt(squares + p.eps);
        }
        dst[mixed_at(seq*p.n_tokens + start + t) + channel] = y;
    }
}
