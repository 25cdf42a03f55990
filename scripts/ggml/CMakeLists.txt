# ggml as ggnet carries it. The target `cpu` or `vulkan` puts its libraries in the folder `out`.
cmake_minimum_required(VERSION 3.21)
project(ggnet C CXX)

set(BUILD_SHARED_LIBS ON)
set(GGML_NATIVE OFF)
set(GGML_BACKEND_DL ON)
set(GGML_CPU_ALL_VARIANTS ON)
set(GGML_LLAMAFILE ON)
set(GGML_ALL_WARNINGS OFF)
set(GGML_BLAS OFF)
set(GGML_METAL OFF)
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
    # There, a second OpenMP library in the process, such as PyTorch's, aborts. ggml uses threads of its own.
    set(GGML_OPENMP OFF)
endif()
set(CMAKE_WINDOWS_EXPORT_ALL_SYMBOLS ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
if(APPLE)
    set(CMAKE_INSTALL_RPATH "@loader_path")
else()
    set(CMAKE_INSTALL_RPATH "$ORIGIN")
endif()

function(patch_vulkan name pattern replacement)
    set(path "${GGML_SOURCE}/src/ggml-vulkan/${name}")
    file(READ "${path}" before)
    string(REGEX REPLACE "${pattern}" "${replacement}" after "${before}")
    if(after STREQUAL before)
        message(FATAL_ERROR "ggml's ${name} has nothing that matches ${pattern}")
    endif()
    file(WRITE "${path}" "${after}")
endfunction()

# With subgroups of 4 or 16 threads, the small tile of a product has warps to spare, which write over the next tile.
patch_vulkan(ggml-vulkan.cpp "(= { subgroup_size_32,[0-9, ]+)s_warptile_wm" "\\1std::min(subgroup_size_8, 32u)")
# With subgroups of 4, im2col unrolls into 128 nested branches, and lavapipe silently drops those past 80.
patch_vulkan(ggml-vulkan.cpp "(vk_op_im2col_push_constants., {512, 1, 1}, { )device->subgroup_size" "\\1subgroup_size_8")
# A software driver needs the core that ggml would spin on.
patch_vulkan(ggml-vulkan.cpp "// Spin .w/pause. waiting" [[
    if (ctx->device->properties.deviceType == vk::PhysicalDeviceType::eCpu) {
        VK_CHECK(ctx->device->device.waitForFences({ ctx->fence }, true, UINT64_MAX), "fence");
    }
    \0]])
# The products for mixtures of experts are half of the library and of its build. ggnet has no `mul_mat_id`, and ggml
# reads a shader only when it is first used.
patch_vulkan(vulkan-shaders/vulkan-shaders-gen.cpp "compile_count_guard slot = acquire" [[
    if (name.rfind("matmul_id_", 0) == 0 || name.rfind("mul_mat_vec_id_", 0) == 0) {
        write_binary_file(out_path, "none");
        std::lock_guard<std::mutex> guard(lock);
        shader_fnames.emplace_back(name, out_path);
        return;
    }
    \0]])
# This function only lists the pipelines, but optimising it is most of GCC's work on the file.
patch_vulkan(ggml-vulkan.cpp "static void ggml_vk_load_shaders.vk_device& device, vk_pipeline requested. {"
    [=[[[gnu::optimize("O0")]] \0]=])

add_subdirectory("${GGML_SOURCE}" ggml EXCLUDE_FROM_ALL)

# Each variant is a whole compilation. Those left out add little or nothing to the ops that ggnet uses.
set(cpu ${GGML_AVAILABLE_BACKENDS})
list(FILTER cpu INCLUDE REGEX "^ggml-cpu")
list(FILTER cpu EXCLUDE REGEX "sse42|ivybridge|piledriver|cannonlake|icelake|zen4|sapphirerapids")
list(FILTER cpu EXCLUDE REGEX "armv8.2_[13]|armv8.6|armv9|apple_m4")
include(CheckCCompilerFlag)
check_c_compiler_flag(-mavxvnni RECENT_COMPILER)
if(NOT RECENT_COMPILER)
    list(FILTER cpu EXCLUDE REGEX "alderlake|cooperlake")
endif()
if(NOT "$ENV{GGNET_CPUS}" STREQUAL "")
    string(REPLACE " " "|" wanted "$ENV{GGNET_CPUS}")
    set(known ${cpu})
    list(FILTER cpu INCLUDE REGEX "^ggml-cpu-(${wanted})$")
    if(NOT cpu)
        string(REPLACE "ggml-cpu-" " " known ${known})
        message(FATAL_ERROR "GGNET_CPUS names none of:${known}")
    endif()
endif()
list(APPEND cpu ggml-base)
add_custom_target(cpu DEPENDS ${cpu})
if(GGML_VULKAN)
    set(vulkan ggml-vulkan)
    add_custom_target(vulkan DEPENDS ${vulkan})
endif()

# The prefix keeps the loader from mistaking another package's ggml for this one. A wheel cannot hold links.
foreach(target ${cpu} ${vulkan})
    set_property(TARGET ${target} PROPERTY VERSION)
    set_property(TARGET ${target} PROPERTY SOVERSION)
    set_target_properties(${target} PROPERTIES
        PREFIX "ggnet-"
        SUFFIX "${CMAKE_SHARED_LIBRARY_SUFFIX}"
        LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/out"
        RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/out"
    )
endforeach()
