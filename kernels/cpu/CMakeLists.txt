find_package(OpenMP REQUIRED COMPONENTS C)

# The arithmetic is written once, over simd/vec.h, and compiled for each instruction set.
set(simd_sources simd/attention.c simd/gemm.c simd/rows.c simd/scans.c simd/table.c
                 simd/delta_net.c simd/gate.c)

target_sources(lks_kernels PRIVATE batch.c device.c experts.c fp8_input.c memory.c operators.c peers.c plan.c sample.c
                                   speculate.c state.c threads.c weights.c ${simd_sources})
target_link_libraries(lks_kernels PRIVATE OpenMP::OpenMP_C)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_library(lks_cpu_avx2 OBJECT ${simd_sources})
  target_compile_definitions(lks_cpu_avx2 PRIVATE LKS_AVX2)
  target_compile_options(lks_cpu_avx2 PRIVATE -mavx2 -mfma -mf16c)
  target_sources(lks_kernels PRIVATE $<TARGET_OBJECTS:lks_cpu_avx2>)
endif()

# Without AVX, passing a 32-byte vector draws a note on the ABI. All such calls are inlined.
set_source_files_properties(${simd_sources} TARGET_DIRECTORY lks_kernels
                            PROPERTIES COMPILE_OPTIONS -Wno-psabi)
