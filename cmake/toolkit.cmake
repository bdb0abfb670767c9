# Finds nvcc: CUDACXX, the one on PATH, the one in CUDA_HOME or /usr/local/cuda, and last that of NVIDIA's wheels, whose
# site-packages is in CMAKE_PREFIX_PATH. build_backend.py looks in the same places before it asks for the wheels.

if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  # project() sets CMAKE_CUDA_COMPILER from it, and keeps any options that follow the program's name.
  get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS nvcc_options)
else()
  find_program(nvcc nvcc PATHS ENV PATH "$ENV{CUDA_HOME}/bin" /usr/local/cuda/bin NO_DEFAULT_PATH NO_CACHE)
  find_program(nvcc nvcc PATH_SUFFIXES nvidia/cu13/bin NO_CACHE)
  if(NOT nvcc)
    message(FATAL_ERROR "There is no nvcc. Install CUDA 12.6 or later, or set CUDACXX. "
                        "`pip install .` and `make` need neither, since they fetch NVIDIA's wheels.")
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
endif()

# The wheels keep their libraries in lib, and their nvcc looks in lib64.
cmake_path(GET nvcc PARENT_PATH nvcc_folder)
if(nvcc_folder MATCHES "/nvidia/cu13/bin$")
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${nvcc_folder}/../lib\"")
  link_directories("${nvcc_folder}/../lib") # CMake learns it from nvcc too, but not if the path has a space.
endif()
