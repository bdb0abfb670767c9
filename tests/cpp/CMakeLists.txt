# A host that makes TensorRT's calls in TensorRT's order, for each interface that has IPluginV3.
foreach(major 10 11)
  add_library(plugin_host${major} SHARED plugin_host.cpp)
  target_compile_definitions(plugin_host${major} PRIVATE TRTCONV_TENSORRT=${major} TRTCONV_RTX=0 TRTCONV_TENSORRT_SDK=0)
  target_link_libraries(plugin_host${major} PRIVATE trtconv ${CMAKE_DL_LIBS})
  install(TARGETS plugin_host${major} DESTINATION ${TRTCONV_LIBRARY_DESTINATION})
endforeach()
