add_library(lks_base STATIC buf.c dtype.c error.c log.c log_queue.c mem.c module.c progress.c reduce_plan.c
            sampler_params.c spelling.c thread.c)
target_link_libraries(lks_base PUBLIC m ${CMAKE_DL_LIBS} Threads::Threads)

# A library of its own, so that an edit elsewhere relinks only the programs that name their build.
set(version_source ${PROJECT_BINARY_DIR}/generated/version.c)
add_custom_target(lks_build_id
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${version_source}
          -DVERSION=${PROJECT_VERSION} -DHAVE_CUDA=${LKS_HAVE_CUDA}
          "-DCOMPILERS=${CMAKE_C_COMPILER_ID} ${CMAKE_C_COMPILER_VERSION} ${CMAKE_CUDA_COMPILER_VERSION}"
          -P ${PROJECT_SOURCE_DIR}/cmake/BuildId.cmake
  BYPRODUCTS ${version_source}
  VERBATIM)
add_library(lks_version STATIC ${version_source})
