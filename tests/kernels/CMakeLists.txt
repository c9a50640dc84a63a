add_executable(test_kernels main.c harness.c arrays.c attention.c attention_batches.c batch.c
                            delta_net.c device.c drafts.c experts.c experts_reference.c
                            fp8_cache.c
                            gemm.c operators.c overflow.c quantised.c rejection.c
                            rounds.c rows.c sample.c sample_cases.c sample_reference.c states.c)
target_link_libraries(test_kernels PRIVATE lks_kernels PkgConfig::CMOCKA)
set_target_properties(test_kernels PROPERTIES
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)
if(TARGET lockstep_cuda)
  add_dependencies(test_kernels lockstep_cuda)
endif()

set(backends cpu cuda cuda-portable)
if(NOT LKS_SANITIZE) # It has the same source as cpu, and takes two minutes under the sanitizers.
  list(APPEND backends cpu-portable)
endif()
foreach(backend ${backends})
  set(arguments ${backend})
  # Checking each lane's access, or doing each FMA in software, makes the whole run take minutes.
  if(LKS_SANITIZE OR backend STREQUAL "cpu-portable")
    list(APPEND arguments --quick)
  endif()
  add_test(NAME kernels-${backend} COMMAND test_kernels ${arguments})
  set_tests_properties(kernels-${backend} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600
                                                     ENVIRONMENT GOMP_SPINCOUNT=0)
endforeach()
