# nvcc spends seconds on the headers of each file before it reaches a kernel, so small files are compiled together.

# In the list `sources`, replaces the files that match `pattern` by files that include `size` of them each.
# A further argument is text for those files to begin with.
function(ggml_cuda_group sources name size pattern)
    set(members ${${sources}})
    list(FILTER members INCLUDE REGEX "/(${pattern})\\.cu$")
    list(REMOVE_ITEM ${sources} ${members})

    list(LENGTH members count)
    math(EXPR last "${count} - 1")
    foreach(first RANGE 0 ${last} ${size})
        list(SUBLIST members ${first} ${size} group)
        set(text "${ARGN}")
        foreach(member IN LISTS group)
            file(RELATIVE_PATH member "${CMAKE_CURRENT_SOURCE_DIR}/.." "${member}")
            string(APPEND text "#include \"${member}\"\n")
        endforeach()
        file(GENERATE OUTPUT "group-${name}-${first}.cu" CONTENT "${text}")
        list(APPEND ${sources} "${CMAKE_CURRENT_BINARY_DIR}/group-${name}-${first}.cu")
    endforeach()

    set(${sources} ${${sources}} PARENT_SCOPE)
endfunction()

# see ggml_cuda_flash_attn_ext_mma_f16_switch_ncols1
list(FILTER GGML_SOURCES_CUDA EXCLUDE REGEX "ncols1_(8-ncols2_1|16-ncols2_1|8-ncols2_2|4-ncols2_4|2-ncols2_8)\\.cu$")
ggml_cuda_group(GGML_SOURCES_CUDA turing 1 "[^/]*ncols1_(32-ncols2_1|16-ncols2_2|8-ncols2_4|4-ncols2_8)"
                "#if __CUDA_ARCH__ >= 800\n#define GGML_CUDA_NO_FA\n#endif\n")

ggml_cuda_group(GGML_SOURCES_CUDA mmq  2  "mmq-instance-[^/]*")
ggml_cuda_group(GGML_SOURCES_CUDA mmf  4  "mmf-instance-[^/]*")
ggml_cuda_group(GGML_SOURCES_CUDA cub  5  "cumsum|mean|ssm-scan|sum|top-k")
ggml_cuda_group(GGML_SOURCES_CUDA a    16 "acc|add-id|arange|argmax|batch-copy|clamp|col2im-1d|concat|conv-transpose-1d|conv2d-transpose|conv3d|count-equal|cross-entropy-loss|diag|dsv4-hc|fill")
ggml_cuda_group(GGML_SOURCES_CUDA b    16 "conv2d|fp8|fwht|gla|im2col|moe-weighted-reduction|opt-step-adamw|opt-step-sgd|out-prod|pad|pad_reflect_1d|pool1d|pool2d|roll|scale|set")
ggml_cuda_group(GGML_SOURCES_CUDA c    16 "conv2d-dw|fattn-tile|mmf|mmid|sleep|snake|softcap|solve_tri|ssm-conv|sumrows|top-k-mask|tri|tsembd|upscale|wkv")
