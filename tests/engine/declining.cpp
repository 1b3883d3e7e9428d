// A back end that agrees to everything, as Metal's does to types that it has not heard of.
// For the name given, prints whether ggml takes that at its word for Q2_0, PQ2_0 and PTQ1_0.

#include "ggml-backend-impl.h"

#include <cstdio>
#include <initializer_list>

int main(int, char ** words) {
    ggml_backend_reg reg = {};
    reg.context        = words[1];
    reg.iface.get_name = [](ggml_backend_reg_t self) { return (const char *) self->context; };

    ggml_backend_device device = {};
    device.reg               = &reg;
    device.iface.supports_op = [](ggml_backend_dev_t, const ggml_tensor *) { return true; };

    ggml_context * ctx = ggml_init({ 1 << 16, nullptr, true });
    for (ggml_type type : { GGML_TYPE_Q2_0, GGML_TYPE_PQ2_0, GGML_TYPE_PTQ1_0 }) {
        ggml_tensor * product = ggml_mul_mat(ctx, ggml_new_tensor_2d(ctx, type, 128, 8), ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 128));
        printf("%d", ggml_backend_dev_supports_op(&device, product));
    }
}
