add_library(lks_kernels STATIC load_cuda.c matrix.c)
target_link_libraries(lks_kernels PUBLIC lks_base)

add_subdirectory(cpu)
if(LKS_HAVE_CUDA)
  add_subdirectory(cuda)
endif()
