#pragma once

// A plan is what a scheduler has worked out for one graph: its splits, and where its tensors lie. With it the
// scheduler can go back to that graph after others, at next to no cost. The graphs share the compute buffers,
// so each loses its inputs and results when another runs.

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ggml_backend_sched_plan * ggml_backend_sched_plan_t;

// Call once, after ggml_backend_sched_alloc_graph(). The graph then points into the plan, and needs it to be computed.
// NULL with pipeline parallelism, or if a buffer keeps data of its own for each tensor.
GGML_API ggml_backend_sched_plan_t ggml_backend_sched_plan_save(ggml_backend_sched_t sched);

// Makes the plan's graph the allocated one of the scheduler that saved it, unless the compute buffers have moved.
// ggml_backend_sched_get_tensor_backend() then knows only the graph's outputs.
GGML_API bool ggml_backend_sched_plan_restore(ggml_backend_sched_t sched, ggml_backend_sched_plan_t plan);

GGML_API void ggml_backend_sched_plan_free(ggml_backend_sched_plan_t plan);

// how often the allocator has replaced a buffer, which leaves the tensors of earlier graphs dangling
GGML_API uint64_t ggml_gallocr_n_moves(ggml_gallocr_t galloc);

#ifdef __cplusplus
}
#endif
