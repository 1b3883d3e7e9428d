// A block of 128 ternary weights, as 8 words. A word splits into planes, which hold one weight's
// code in each byte. A code is the weight plus one.

#extension GL_EXT_control_flow_attributes : require

const uint WORDS = 8;

#ifdef PTQ1_0

const uint PLANES = 5;

layout (binding = 0) readonly buffer W { uint weights[]; };

float scale_of(uint block) { return unpackHalf2x16(weights[7*block + 6]).y; }

// The last one does not exist, and holds no weights.
uint word_of(uint block, uint w) { return weights[7*block + min(w, 6)]; }

// A byte is a fraction whose digits in base 3 are the trits.
// With q(n) = b*3^n >> 8, trit n of byte b is q(n + 1) - 3 q(n). The products fit in 16 bits.
void split(uint word, out uint planes[PLANES]) {
    const uint even = word      & 0x00FF00FFu;
    const uint odd  = word >> 8 & 0x00FF00FFu;

    uint previous = 0;
    [[unroll]] for (uint n = 0, power = 3; n < PLANES; ++n, power *= 3) {
        const uint q = (even*power >> 8 & 0x00FF00FFu) | (odd*power & 0xFF00FF00u);
        planes[n] = q - 3*previous;
        previous  = q;
    }
}

// which weight byte j of the block has in plane n, or 128 for none
uint place(uint n, uint j) {
    return j < 16 ? 16*n + j : j < 24 ? 64 + 8*n + j : j < 26 && n < 4 ? 96 + 2*n + j : 128;
}

#else

#extension GL_EXT_shader_16bit_storage : require

const uint PLANES = 4;

layout (binding = 0) readonly buffer W { uint16_t weights[]; };

float scale_of(uint block) { return unpackHalf2x16(uint(weights[17*block])).x; }

uint word_of(uint block, uint w) { return uint(weights[17*block + 2*w + 1]) | uint(weights[17*block + 2*w + 2]) << 16; }

void split(uint word, out uint planes[PLANES]) {
    [[unroll]] for (uint n = 0; n < PLANES; ++n) {
        planes[n] = word >> 2*n & 0x03030303u;
    }
}

uint place(uint n, uint j) { return 4*j + n; }

#endif

// What meets a word is two vectors, WORDS apart: five planes of bytes, their scale, and minus their sum.
// `block` counts through all columns.
uint input_at(uint block, uint w) { return block*2*WORDS + w; }
