// The parts of ggml_delta_step. They use no subgroups, and a token runs the same arithmetic whatever the batch.

#extension GL_EXT_control_flow_attributes : require

const uint HEAD   = 128;
const uint PAST   = 3; // tokens that the convolution looks back
const int  FRESH  = -1;
const uint TOKENS = 8; // in shared memory at a time

layout (local_size_x = HEAD) in;

layout (binding = 0)          buffer Conv   { float conv[]; };
layout (binding = 1)          buffer State  { vec4  state[]; };
layout (binding = 2) readonly buffer Plan   { int   plan[]; };
layout (binding = 3)          buffer Record { float record[]; };
layout (binding = 4) readonly buffer QKV    { float qkv[]; };
layout (binding = 5) readonly buffer Alpha  { float alphas[]; };
layout (binding = 6) readonly buffer Beta   { float betas[]; };
layout (binding = 7) readonly buffer Taps   { vec4  taps[]; };
layout (binding = 8) readonly buffer Bias   { float biases[]; };
layout (binding = 9) readonly buffer Rate   { float rates[]; };

// the result, and after it the convolved channels
layout (binding = 10) buffer Dst      { float dst[]; };
layout (binding = 10) buffer DstQuads { vec4  dst_quads[]; };

// For each entry to replay, its keys and decays. Several workgroups read those while one records new ones.
layout (binding = 11) buffer Kept      { float kept[]; };
layout (binding = 11) buffer KeptQuads { vec4  kept_quads[]; };

layout (push_constant) uniform parameter {
    uvec2 qkv, alpha, beta; // the start, and the stride of columns
    uint  first_pair;

    // as in ggml_delta_layout
    uint  k_heads, v_heads, channels, n_tokens, n_seqs, n_settled, capacity;
    uint  entry_keys, entry_deltas, entry_decays, entry_size, scratch;
    float eps;
} p;

// A workgroup serves one pair of the plan, which is a sequence or a copy.
uint row_of(uint pair)   { return uint(plan[p.first_pair + 2*pair]); }
int  count_of(uint pair) { return min(plan[p.first_pair + 2*pair + 1], int(p.capacity)); }

uint entry_at(uint row, uint index) { return (row*p.capacity + index)*p.entry_size; }
uint kept_at(uint seq, uint index)  { return (seq*p.capacity + index)*(p.k_heads*HEAD + p.entry_size - p.entry_decays); }
uint mixed_at(uint column)          { return p.scratch + column*p.channels; }
