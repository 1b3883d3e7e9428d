#pragma once

// The first thing done to the input of a fused ternary product. ternary_input.comp has the same numbers.
enum ternary_prologue {
    TERNARY_PROLOGUE_NONE,       // a
    TERNARY_PROLOGUE_NORM,       // rms_norm(a) * norm_weight
    TERNARY_PROLOGUE_SWIGLU,     // a * silu(b)
    TERNARY_PROLOGUE_SIGMOID,    // a * sigmoid(b)
    TERNARY_PROLOGUE_GATED_NORM, // rms_norm(a) * norm_weight * silu(b), over heads of 128
};
