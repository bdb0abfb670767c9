# How all of our C++ is compiled.
add_library(trtconv_settings INTERFACE)
target_include_directories(trtconv_settings INTERFACE .)
target_include_directories(trtconv_settings SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
list(JOIN TRTCONV_CODES " " codes)
target_compile_definitions(trtconv_settings INTERFACE TRTCONV_HAS_SM90A=${TRTCONV_HAS_SM90A})
target_compile_options(trtconv_settings INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--extended-lambda>")
set(TRTCONV_BUILD_INFO "version=${PROJECT_VERSION};cuda=${CMAKE_CUDA_COMPILER_VERSION};codes=${codes}")
file(CONFIGURE OUTPUT generated/build_info.h CONTENT "#define TRTCONV_BUILD_INFO \"@TRTCONV_BUILD_INFO@\"\n" @ONLY)
target_include_directories(trtconv_settings INTERFACE "${CMAKE_CURRENT_BINARY_DIR}/generated")

# libtrtconv.so: the operators, their kernels and the C interface. It needs only the driver.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS core/*.cpp kernels/*.cpp kernels/*.cu ops/*.cpp ops/*.cu gradients/*.cu
     capi/*.cpp)
add_library(trtconv SHARED ${sources})
target_link_libraries(trtconv PRIVATE trtconv_settings)
target_include_directories(trtconv INTERFACE "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_compile_options(trtconv PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${TRTCONV_GENCODE};-Xfatbin=-compress-all>")
target_link_options(trtconv PRIVATE "LINKER:--exclude-libs,ALL" "LINKER:-z,nodelete")
install(TARGETS trtconv EXPORT trtconv DESTINATION ${TRTCONV_LIBRARY_DESTINATION})

add_subdirectory(tensorrt)
