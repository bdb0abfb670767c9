# cmake -B build -DTensorRT_ROOT=<the SDK, unless it is installed system-wide> && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(run_frames LANGUAGES CXX)

find_package(CUDAToolkit REQUIRED)
find_path(TensorRT_INCLUDE_DIR NvInferRuntime.h HINTS "${TensorRT_ROOT}/include" REQUIRED)
find_library(TensorRT_LIBRARY nvinfer HINTS "${TensorRT_ROOT}/lib" REQUIRED)
find_library(TensorRT_PLUGIN_LIBRARY nvinfer_plugin HINTS "${TensorRT_ROOT}/lib" REQUIRED)

add_executable(run_frames main.cpp frame_runner.cpp)
target_compile_features(run_frames PRIVATE cxx_std_17)
target_include_directories(run_frames SYSTEM PRIVATE "${TensorRT_INCLUDE_DIR}")
target_link_libraries(run_frames PRIVATE "${TensorRT_LIBRARY}" "${TensorRT_PLUGIN_LIBRARY}" CUDA::cudart_static
                                         ${CMAKE_DL_LIBS})
