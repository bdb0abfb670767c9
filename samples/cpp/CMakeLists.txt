# cmake -B build -DCMAKE_PREFIX_PATH=<where trtconv was installed> && cmake --build build && build/shift
cmake_minimum_required(VERSION 3.26)
project(shift LANGUAGES CXX CUDA)

find_package(trtconv 0.1 REQUIRED)
add_executable(shift shift.cu)
target_link_libraries(shift PRIVATE trtconv::trtconv)
