// PTQ1_0 and PQ2_0 weights for the matrix kernels, chosen by MmTypeA. A code is the weight plus one.

#include "ternary_trits.glsl"

layout (binding = 0) readonly buffer BUF_PTQ1_0 { uint     data[]; } a_ptq1_0;
layout (binding = 0) readonly buffer BUF_PQ2_0  { uint16_t data[]; } a_pq2_0;

const bool IS_TERNARY = MmTypeA == GGML_TYPE_PTQ1_0 || MmTypeA == GGML_TYPE_PQ2_0;

uint ternary_scale_bits(uint block) {
    return MmTypeA == GGML_TYPE_PTQ1_0 ? a_ptq1_0.data[7*block + 6] >> 16 : uint(a_pq2_0.data[17*block]);
}

float ternary_scale(uint block) { return unpackHalf2x16(ternary_scale_bits(block)).x; }

// the codes of weights 4q to 4q + 3, one in each byte
uint ternary_quad(uint block, uint q) {
    if (MmTypeA == GGML_TYPE_PTQ1_0) {
        return quad_from(a_ptq1_0.data[7*block + word_with_quad(q)], q);
    }
    const uint codes  = uint(a_pq2_0.data[17*block + 1 + q/2]) >> 8*(q%2) & 0xFFu;
    const uint spread = codes | codes << 12;
    return (spread | spread << 6) & 0x03030303u;
}

#ifdef IS_MUL_MM2

// A cooperative load decodes one weight at a time. So a thread fetches a whole block early, and later leaves its
// codes in shared memory, 16 to a word, then its scale. A row has room for an even and an odd block.
const uint STAGED_BLOCK = 9, STAGED_ROW = 2*STAGED_BLOCK + 1;

shared uint staged[IS_TERNARY ? BM*STAGED_ROW : 1];

uint fetched[STAGED_BLOCK];

void fetch_ternary(uint first_row, uint first_byte, uint row_blocks, uint k, uint thread, bool in_bounds) {
    if (!IS_TERNARY || thread >= 2*BM) {
        return;
    }
    const uint row   = min(first_row + thread/2, p.M - 1);
    const uint own   = k/128 + (k/128 + thread)%2;
    const uint block = first_byte/MmABlockBytes + row*row_blocks + min(own, row_blocks - 1);

    if (MmTypeA == GGML_TYPE_PTQ1_0) {
        [[unroll]] for (uint w = 0; w < 7; ++w) {
            fetched[w] = a_ptq1_0.data[7*block + w];
        }
    } else {
        [[unroll]] for (uint w = 0; w < 8; ++w) {
            fetched[w] = uint(a_pq2_0.data[17*block + 2*w + 1]) | uint(a_pq2_0.data[17*block + 2*w + 2]) << 16;
        }
        fetched[8] = ternary_scale_bits(block);
    }
}

void store_ternary(uint thread) {
    if (!IS_TERNARY) {
        return;
    }
    barrier();
    if (thread < 2*BM) {
        const uint at = thread/2*STAGED_ROW + thread%2*STAGED_BLOCK;
        [[unroll]] for (uint w = 0; w < 8; ++w) {
            uint codes = MmTypeA == GGML_TYPE_PTQ1_0 ? 0 : fetched[w];
            [[unroll]] for (uint i = 0; i < 4 && MmTypeA == GGML_TYPE_PTQ1_0; ++i) {
                codes |= quad_from(fetched[word_with_quad(4*w + i)], 4*w + i) << 2*i;
            }
            staged[at + w] = codes;
        }
        staged[at + 8] = MmTypeA == GGML_TYPE_PTQ1_0 ? fetched[6] >> 16 : fetched[8];
    }
    barrier();
}

float16_t decode_ternary(const in uint block[2], uint i) {
    const uint at = block[0]%BM*STAGED_ROW + block[1]%2*STAGED_BLOCK;

    // where its two bits are: a word of PTQ1_0's has four quads, each spread over the bytes
    const uint bit = MmTypeA == GGML_TYPE_PTQ1_0 ? 8*(i%4) + 2*(i/4%4) : 2*(i%16);

    // A small integer, set into the mantissa of the half 1024, reads as their sum.
    const f16vec2 two    = unpackFloat2x16(staged[at + i/16] >> bit%16 & 0x00030003u | 0x64006400u) - float16_t(1025.0);
    const f16vec2 scaled = two*unpackFloat2x16(staged[at + 8]).x;
    return bit < 16 ? scaled.x : scaled.y;
}

f16vec4 decode_ternary_v(const in uint block[2], uint i) {
    return f16vec4(decode_ternary(block, i), decode_ternary(block, i + 1), decode_ternary(block, i + 2), decode_ternary(block, i + 3));
}

#define fetch_scales fetch_ternary
#define store_scales store_ternary

#endif // IS_MUL_MM2
