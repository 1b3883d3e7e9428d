#pragma once

struct common_params;

// With LLAMA_FIT_SIZES set to some context sizes, as in "2048 8192", this prints the buffers that
// each would take, allocates none of them, and ends the process. Otherwise it does nothing.
// A line is: "sizes", the context size, "target" or "draft", "device" or "host", then the bytes
// of weights, of cache and state, and of the compute buffer.
void common_fit_print_sizes(common_params params);
