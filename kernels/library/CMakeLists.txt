include(CMakePackageConfigHelpers)

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(lockstep_kernels SHARED
  attention.c call.c experts.c layers.c metadata.c rejection.c sample.c weights.c)
target_compile_definitions(lockstep_kernels PRIVATE LKS_LIBRARY_VERSION="${PROJECT_VERSION}")
target_include_directories(lockstep_kernels PUBLIC
                           $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(lockstep_kernels PRIVATE lks_kernels lks_model)
target_link_options(lockstep_kernels PRIVATE LINKER:--version-script=${exports} LINKER:--as-needed)
set_target_properties(lockstep_kernels PROPERTIES SOVERSION 1 EXPORT_NAME kernels
                                                  LINK_DEPENDS ${exports})

# cmake --install BUILD --component kernels --prefix PREFIX. The result can be moved.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME kernels)
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/LockstepKernels)
install(TARGETS lockstep_kernels EXPORT LockstepKernels
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/lockstep_kernels.h TYPE INCLUDE)
install(EXPORT LockstepKernels FILE LockstepKernelsConfig.cmake NAMESPACE lockstep::
        DESTINATION ${package})
write_basic_package_version_file(LockstepKernelsConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/LockstepKernelsConfigVersion.cmake DESTINATION ${package})

file(RELATIVE_PATH prefix_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
file(RELATIVE_PATH include_from_prefix ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(lockstep-kernels.pc.in lockstep-kernels.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/lockstep-kernels.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(TARGET lockstep_cuda)
  add_dependencies(lockstep_kernels lockstep_cuda)
  # CMake leaves nvcc's own folder out, though the loader may not know it.
  set_target_properties(lockstep_cuda PROPERTIES INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR}
                                                 BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS lockstep_cuda DESTINATION ${LKS_MODULE_DIR})
endif()
