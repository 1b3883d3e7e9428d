#pragma once

// With GGML_CUDA_FUSION_COUNTS=1, counts how often each fusion is launched. Replays of a captured graph do not count.

void ggml_cuda_count_fusion(const char * name);

// logs the counts since the last call, a line for each
void ggml_cuda_log_fusions();
