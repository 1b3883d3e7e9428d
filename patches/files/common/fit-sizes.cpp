#include "fit-sizes.h"

#include "common.h"
#include "fit.h"
#include "log.h"
#include "speculative.h"

#include <cstdio>
#include <cstdlib>
#include <sstream>

[[noreturn]] static void finish(int code) {
    common_log_flush(common_log_main());
    fflush(stdout);
    std::_Exit(code); // a server's other threads are running
}

static void print_rows(int32_t n_ctx, const char * role, const llama_context * ctx) {
    if (!ctx) {
        finish(1);
    }
    for (const auto & row : common_memory_breakdown_rows(ctx)) {
        const char * place = row.kind == common_memory_breakdown_row::DEVICE ? "device" : "host";

        printf("sizes %d %s %s %zu %zu %zu\n", n_ctx, role, place, row.model, row.context, row.compute);
    }
}

void common_fit_print_sizes(common_params params) {
    const char * wanted = getenv("LLAMA_FIT_SIZES");
    if (!wanted) {
        return;
    }

    params.no_alloc  = true;
    params.load_mode = LLAMA_LOAD_MODE_NONE;

    const llama_model_params mparams = common_model_params_to_llama(params);
    const llama_model_ptr    model(common_model_load(params.model.get_paths(), mparams));
    if (!model) {
        finish(1);
    }

    for (std::istringstream sizes(wanted); sizes >> params.n_ctx;) {
        const llama_context_ptr ctx(llama_init_from_model(model.get(), common_context_params_to_llama(params)));
        print_rows(params.n_ctx, "target", ctx.get());

        if (mparams.load_mtp && !params.speculative.has_dft()) {
            common_params params_dft = common_base_params_to_speculative(params);
            print_rows(params.n_ctx, "draft", common_speculative_init_from_params(params_dft, model.get(), ctx.get())->context());
        }
    }
    finish(0);
}
