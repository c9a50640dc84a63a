find_package(MPI REQUIRED COMPONENTS C)

add_library(simulated_gpu OBJECT simulated_gpu.c)
target_link_libraries(simulated_gpu PUBLIC lks_worker)

lks_test(worker_cores SOURCES test_cores.c LIBS lks_worker)
lks_test(worker_validator SOURCES test_validator.c LIBS lks_worker)
lks_test(worker_rank SOURCES test_rank.c LIBS simulated_gpu)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)

# Open MPI never frees some of its own memory, so leaks go unchecked here.
add_executable(test_worker_reduce test_reduce.c)
target_link_libraries(test_worker_reduce PRIVATE lks_worker MPI::MPI_C PkgConfig::CMOCKA)
foreach(ranks RANGE 1 8)
  add_test(NAME worker_reduce_${ranks}
           COMMAND ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe --bind-to none
                   --mca pml ob1 --mca btl self,vader --mca btl_vader_single_copy_mechanism none
                   -np ${ranks} $<TARGET_FILE:test_worker_reduce>)
  set_tests_properties(worker_reduce_${ranks} PROPERTIES TIMEOUT 120
                                                         ENVIRONMENT ASAN_OPTIONS=detect_leaks=0)
endforeach()

add_executable(test_worker_peers test_peers.c)
target_link_libraries(test_worker_peers PRIVATE lks_kernels)
add_test(NAME worker_peers COMMAND test_worker_peers cpu 700)
if(TARGET lockstep_cuda)
  add_dependencies(test_worker_peers lockstep_cuda)
endif()

# The whole program, with the functions in WRAP replaced by those of SOURCES.
function(lockstep_variant name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBS;WRAP" ${ARGN})
  get_target_property(sources lockstep SOURCES)
  get_target_property(libraries lockstep LINK_LIBRARIES)
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/cli/)
  list(TRANSFORM ARG_WRAP PREPEND LINKER:--wrap=)
  add_executable(${name} ${sources} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${libraries} ${ARG_LIBS})
  target_link_options(${name} PRIVATE ${ARG_WRAP})
endfunction()

lockstep_variant(lockstep-wrong-order SOURCES wrap_wrong_order.c WRAP lks_reduce lks_shard_plan)
lockstep_variant(lockstep-faulty SOURCES wrap_faults.c
                 WRAP lks_pipeline_collect lks_pipeline_submit lks_selftest)
lockstep_variant(lockstep-simulated-gpu SOURCES wrap_simulated_gpu.c wrap_trainer.c LIBS simulated_gpu
                 WRAP lks_collective_open_nccl lks_cuda_kernels lks_gpus_choose lks_trainer_open)
