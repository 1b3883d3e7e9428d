#version 450

// Writes the same weights as Q2_0, whose blocks are a scale and 64 codes in order. A thread takes 16.

#extension GL_EXT_shader_16bit_storage : require

#include "ternary.glsl"

layout (local_size_x = 128) in;

layout (binding = 1) writeonly buffer D { uint16_t halves[]; };

#ifdef PTQ1_0
// the codes of weights 4q to 4q + 3, in one byte
uint quad(uint block, uint q) {
    const uint powers[5] = uint[5](1, 3, 9, 27, 81);

    uint word = word_of(block, q < 20 ? q%4 : q < 30 ? 4 + q%2 : 6);
    if (q >= 30) {
        word = (word & 0xFFFFu) | ((word & 0xFFu)*3 & 0xFFu) << 16 | (word & 0xFF00u)*3 << 16;
    }
    return trits(word, powers[q < 20 ? q/4 : q < 30 ? q/2 - 10 : 2*(q - 30)])*0x01041040u >> 24;
}

uint codes_of(uint block, uint w) {
    return quad(block, 4*w) | quad(block, 4*w + 1) << 8 | quad(block, 4*w + 2) << 16 | quad(block, 4*w + 3) << 24;
}

uint scale_bits(uint block) { return weights[7*block + 6] >> 16; }
#else
uint codes_of(uint block, uint w) { return word_of(block, w); }
uint scale_bits(uint block)       { return uint(weights[17*block]); }
#endif

void main() {
    const uint w     = gl_GlobalInvocationID.x % WORDS;
    const uint block = gl_GlobalInvocationID.x / WORDS;
    if (block >= p.rows*p.blocks) {
        return;
    }
    const uint codes = codes_of(p.first_block + block, w);
    const uint at    = 9*(2*block + w/4);
    if (w%4 == 0) {
        halves[at] = uint16_t(scale_bits(p.first_block + block));
    }
    halves[at + 2*(w%4) + 1] = uint16_t(codes & 0xFFFFu);
    halves[at + 2*(w%4) + 2] = uint16_t(codes >> 16);
}
