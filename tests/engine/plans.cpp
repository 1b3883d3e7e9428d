// Saves the plan of a small graph on a scheduler with one back end. Prints whether it can be restored
// after a graph that fits the same buffer, and after one for which the buffer has to grow.

#include "ggml-backend-plan.h"
#include "ggml-cpu.h"

#include <cstdio>
#include <initializer_list>

int main() {
    ggml_backend_t       cpu   = ggml_backend_cpu_init();
    ggml_backend_sched_t sched = ggml_backend_sched_new(&cpu, nullptr, 1, 64, false, false);
    ggml_context *       ctx   = ggml_init({ 1 << 20, nullptr, true });

    const auto allocate = [&](int length) {
        ggml_cgraph * graph = ggml_new_graph_custom(ctx, 8, false);
        ggml_build_forward_expand(graph, ggml_sqr(ctx, ggml_new_tensor_1d(ctx, GGML_TYPE_F32, length)));
        ggml_backend_sched_reset(sched);
        ggml_backend_sched_alloc_graph(sched, graph);
    };

    allocate(64);
    ggml_backend_sched_plan_t plan = ggml_backend_sched_plan_save(sched);

    for (int length : { 32, 1 << 16 }) {
        allocate(length);
        printf("%d", ggml_backend_sched_plan_restore(sched, plan));
    }
}
