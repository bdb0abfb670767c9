# Compiles through ccache where it is installed, unless a launcher is set. CCACHE_DISABLE=1 turns it off.

find_program(ccache ccache NO_CACHE)
foreach(language CXX CUDA)
  if(ccache AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
    # Depend mode hashes the headers themselves. nvcc's preprocessed output holds only one side of each
    # `#if __CUDA_ARCH__`, so it would hide a change to the other. The base folder lets checkouts share results.
    set(CMAKE_${language}_COMPILER_LAUNCHER
        "${CMAKE_COMMAND}" -E env CCACHE_DEPEND=1 "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${ccache}")
  endif()
endforeach()
