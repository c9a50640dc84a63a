# Sets LKS_HAVE_CUDA, and with it the targets CUDA::* and NCCL::nccl.
set(LKS_HAVE_CUDA OFF)
if(NOT LKS_CUDA)
  return()
endif()

find_program(CMAKE_CUDA_COMPILER nvcc HINTS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
if(CMAKE_CUDA_COMPILER)
  find_package(CUDAToolkit 12.3 QUIET)
endif()
if(CUDAToolkit_FOUND)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS $ENV{NCCL_HOME}/include ${CUDAToolkit_INCLUDE_DIRS})
  find_library(NCCL_LIBRARY nccl HINTS $ENV{NCCL_HOME}/lib ${CUDAToolkit_LIBRARY_DIR})
endif()

if(NOT CUDAToolkit_FOUND)
  set(missing "the CUDA toolkit, 12.3 or later, was not found (set CUDA_HOME)")
elseif(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  set(missing "NCCL was not found (install libnccl-dev, or set NCCL_HOME)")
endif()
if(missing AND LKS_CUDA STREQUAL "AUTO")
  message(STATUS "Building for the CPU alone: ${missing}")
  return()
elseif(missing)
  message(FATAL_ERROR "LKS_CUDA is ON, but ${missing}")
endif()

# sm_80 code also runs on sm_86 and sm_89. The driver can compile its PTX for later chips, but that
# is slow, fails if the driver is older than the toolkit, and has no PDL.
set(LKS_CUDA_PORTABLE "-gencode=arch=compute_80,code=[sm_80,compute_80]"
    CACHE STRING "nvcc's targets for GPUs before Hopper; empty builds for Hopper alone")
set(LKS_CUDA_HOPPER "-gencode=arch=compute_90a,code=sm_90a")

# The portable kernels use nothing newer than sm_90, so one pass of the compiler serves Blackwell too.
set(LKS_CUDA_FROM_HOPPER_ON "-gencode=arch=compute_90,code=sm_90")
if(LKS_CUDA_PORTABLE AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  set(LKS_CUDA_FROM_HOPPER_ON "-gencode=arch=compute_90,code=[sm_90,sm_100,sm_120]")
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 17)
enable_language(CUDA)
set(CMAKE_CUDA_FLAGS_RELEASE "-O3")

# -fmad=false: every fused multiply-add is spelled out, so fused and plain kernels round alike.
set(cuda_flags -fmad=false -Xcompiler=-Wall,-Wextra)
if(LKS_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings -Xcompiler=-Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

add_library(NCCL::nccl UNKNOWN IMPORTED)
set_target_properties(NCCL::nccl PROPERTIES IMPORTED_LOCATION ${NCCL_LIBRARY}
                                            INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})
set(LKS_HAVE_CUDA ON)
