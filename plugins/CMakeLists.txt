# libtrtconv.so: the operators, their kernels and the C interface. It needs only the driver.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS core/*.cpp kernels/*.cpp kernels/*.cu ops/*.cpp ops/*.cu capi/*.cpp)
add_library(trtconv SHARED ${sources})
target_include_directories(trtconv PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>")
target_include_directories(trtconv SYSTEM PUBLIC "$<BUILD_INTERFACE:${CUDAToolkit_INCLUDE_DIRS}>")
target_compile_definitions(trtconv PRIVATE TRTCONV_HAS_SM90A=${TRTCONV_HAS_SM90A})
target_compile_options(trtconv PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--extended-lambda;-Xfatbin=-compress-all>")
target_link_options(trtconv PRIVATE "LINKER:--exclude-libs,ALL" "LINKER:-z,nodelete")
install(TARGETS trtconv DESTINATION ${TRTCONV_LIBRARY_DESTINATION})

add_subdirectory(tensorrt)
