# nvcc spends about 4 s on the headers of each file, which is more than on many files' kernels. So the files of a folder
# are compiled in batches, and the names in them must differ. It takes CMake 3.31. -DCMAKE_UNITY_BUILD=OFF turns it off,
# so that a change to one kernel compiles only that.

function(compile_in_batches target)
  set(most_files 4)
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON)
  endif()
  # A batch names its files by relative paths (from CMake 4.0 on), so that ccache serves other checkouts too.
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    file(RELATIVE_PATH name "${CMAKE_CURRENT_SOURCE_DIR}" "${source}")
    string(REGEX REPLACE "^(ops/)?([^/]+)/.*" "\\2" folder "${name}")
    list(APPEND folders ${folder})
    list(APPEND files_of_${folder} "${source}")
  endforeach()
  list(REMOVE_DUPLICATES folders)
  foreach(folder IN LISTS folders)
    list(LENGTH files_of_${folder} count)
    math(EXPR batches "(${count} + ${most_files} - 1) / ${most_files}")
    # Files with like names take like times, so they are dealt out in turn.
    foreach(source IN LISTS files_of_${folder})
      math(EXPR count "${count} - 1")
      math(EXPR batch "${count} % ${batches}")
      set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${folder}_${batch})
    endforeach()
  endforeach()
endfunction()
