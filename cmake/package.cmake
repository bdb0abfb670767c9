# What C++ users get beside the libraries: the C header, and find_package(trtconv).
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/trtconv)
install(FILES plugins/capi/trtconv.h TYPE INCLUDE)
install(EXPORT trtconv NAMESPACE trtconv:: FILE trtconvConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(trtconvConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/trtconvConfigVersion.cmake" DESTINATION ${package_folder})
