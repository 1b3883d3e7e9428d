// The CPU's ternary kernel alone, so that it can be compiled for any processor.
// ternary_product TYPE ROWS BLOCKS COLUMNS: reads the weights and the columns, and writes the
// products of the last 1, 2, ... COLUMNS of them.

#include "ternary/kernel.h"

#include <cstdio>
#include <cstdlib>
#include <vector>

using namespace ggml::cpu::ternary;

template <typename T> static std::vector<T> read(size_t count) {
    std::vector<T> values(count);
    if (fread(values.data(), sizeof(T), count, stdin) != count) {
        exit(1);
    }
    return values;
}

template <typename F> static void run(int rows, int blocks, int columns) {
    const auto weights = read<typename F::block>(rows*blocks);
    const auto values  = read<float>(columns*blocks*QK_TERNARY);

    for (int width = 1; width <= columns; ++width) {
        std::vector<input<F>> inputs(width*blocks);
        for (int i = 0; i < width*blocks; ++i) {
            inputs[i].set(&values[((columns - width + i%width)*blocks + i/width)*QK_TERNARY]);
        }
        std::vector<float> results(width*rows);
        multiply<F>({ (const char *) weights.data(), blocks*sizeof(weights[0]), rows, blocks, inputs.data(), results.data(), size_t(rows) }, width);
        fwrite(results.data(), sizeof(float), results.size(), stdout);
    }
}

int main(int, char ** words) {
    (strcmp(words[1], "PTQ1_0") ? run<pq2_0> : run<ptq1_0>)(atoi(words[2]), atoi(words[3]), atoi(words[4]));
}
