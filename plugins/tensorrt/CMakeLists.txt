# One adapter library for each TensorRT. None links to TensorRT: it finds the one that is in the process.

if(TensorRT_ROOT)
  find_path(sdk_headers NvInferVersion.h PATHS "${TensorRT_ROOT}" NO_DEFAULT_PATH NO_CACHE REQUIRED
            PATH_SUFFIXES include "include/${CMAKE_LIBRARY_ARCHITECTURE}")
  file(STRINGS "${sdk_headers}/NvInferVersion.h" line REGEX "#define (NV_TENSORRT_MAJOR|TRT_MAJOR_[A-Z]+) +[0-9]+" LIMIT_COUNT 1)
  string(REGEX MATCH " ([0-9]+)" line "${line}")
  if(CMAKE_MATCH_1 EQUAL 1)
    set(sdk_adapter rtx)
  else()
    set(sdk_adapter trt${CMAKE_MATCH_1})
  endif()
  if(NOT sdk_adapter MATCHES "^(trt8|trt10|trt11|rtx)$")
    message(FATAL_ERROR "TensorRT_ROOT holds TensorRT ${CMAKE_MATCH_1}. trtconv supports 8, 10, 11 and RTX 1.")
  endif()
  message(STATUS "libtrtconv_${sdk_adapter}.so uses the headers in ${sdk_headers}")
endif()

function(add_adapter name major)
  set(target trtconv_${name})
  add_library(${target} SHARED bridge.cpp host.cpp registration.cpp ${ARGN})
  target_compile_definitions(${target} PRIVATE TRTCONV_TENSORRT=${major} TRTCONV_RTX=$<STREQUAL:${name},rtx>
                             TRTCONV_TENSORRT_SDK=$<STREQUAL:${name},${sdk_adapter}>)
  if(name STREQUAL "${sdk_adapter}")
    target_include_directories(${target} SYSTEM PRIVATE "${sdk_headers}")
    target_compile_options(${target} PRIVATE -Wno-deprecated-declarations)
  endif()
  target_link_libraries(${target} PUBLIC trtconv PRIVATE trtconv_settings ${CMAKE_DL_LIBS})
  # The registry keeps pointers into the library, so a dlclose must not unload it.
  target_link_options(${target} PRIVATE "LINKER:-z,nodelete" "LINKER:--no-undefined")
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  # Polygraphy opens us before it imports tensorrt. dlopen then finds the wheels that pip put beside our package.
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH
               "$ORIGIN/../../tensorrt_libs" "$ORIGIN/../../tensorrt_rtx_libs" "$ORIGIN/../../tensorrt")
  install(TARGETS ${target} EXPORT trtconv DESTINATION ${TRTCONV_LIBRARY_DESTINATION})
endfunction()

add_adapter(trt8 8 plugin_v2.cpp)
add_adapter(trt10 10 plugin_v2.cpp plugin_v3.cpp)
add_adapter(trt11 11 plugin_v2.cpp plugin_v3.cpp)
add_adapter(rtx 11 plugin_v3.cpp)

# See rtx_alias.cpp. The first library only lends its SONAME to the linker, and is not installed.
add_library(rtx_soname SHARED rtx_alias.cpp)
set_target_properties(rtx_soname PROPERTIES NO_SONAME ON LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
target_link_options(rtx_soname PRIVATE "LINKER:-soname,libtensorrt_rtx.so.1")
add_library(trtconv_rtx_alias SHARED rtx_alias.cpp)
set_target_properties(trtconv_rtx_alias PROPERTIES NO_SONAME ON)
target_link_options(trtconv_rtx_alias PRIVATE "LINKER:-soname,libtensorrt_rtx.so" "LINKER:--no-as-needed,$<TARGET_FILE:rtx_soname>")
add_dependencies(trtconv_rtx_alias rtx_soname)
install(TARGETS trtconv_rtx_alias DESTINATION ${TRTCONV_LIBRARY_DESTINATION})
