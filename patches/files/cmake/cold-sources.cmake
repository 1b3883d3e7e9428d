# These run once for a program or a request, never for a token, and GCC compiles them much sooner at -O1.

function(llama_cold_sources target)
    if (NOT TARGET ${target})
        return()
    endif()

    get_target_property(folder ${target} SOURCE_DIR)
    list(TRANSFORM ARGN PREPEND "${folder}/" OUTPUT_VARIABLE patterns)
    file(GLOB sources ${patterns})
    set_property(SOURCE ${sources} TARGET_DIRECTORY ${target} APPEND PROPERTY COMPILE_OPTIONS -O1)
endfunction()

if (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_BUILD_TYPE STREQUAL "Release" AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.18)
    llama_cold_sources(llama          llama-model-loader.cpp llama-model-saver.cpp)
    llama_cold_sources(llama-common   arg.cpp chat-diff-analyzer.cpp debug.cpp download.cpp fit.cpp hf-cache.cpp preset.cpp parsers/*.cpp)
    llama_cold_sources(mtmd           mtmd.cpp mtmd-helper-gen.cpp mtmd-model.cpp mtmd-subcontext.cpp)
    llama_cold_sources(server-context server.cpp server-decision.cpp server-mcp.cpp server-models.cpp server-tools.cpp)
endif()
