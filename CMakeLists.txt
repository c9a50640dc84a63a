cmake_minimum_required(VERSION 3.22)
project(lockstep VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Tensor-parallel LLM inference with the same bits on any number of GPUs")

set(LKS_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
option(LKS_TESTS "Build the tests" ON)
option(LKS_SANITIZE "Build the host code with ASan and UBSan" OFF)
option(LKS_FUZZ "The same, with libFuzzer's probes; for tests/fuzz/run" OFF)
option(LKS_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
set(LKS_MODULE_DIR lib/lockstep)  # base/module.c looks there

include(cmake/Compiler.cmake)
include(cmake/Cuda.cmake)
include(cmake/Llguidance.cmake)
find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)

foreach(folder base proto kernels comm model kernels/library text worker coordinator launch cli
               bench)
  add_subdirectory(${folder})
endforeach()
include(cmake/Install.cmake)
include(cmake/Package.cmake)

if(LKS_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
