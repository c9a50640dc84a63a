find_package(MPI REQUIRED COMPONENTS C)

# The parts that need neither a coordinator nor a worker.
add_library(lks_launch STATIC crew.c gpus.c group.c hostfile.c job.c lifeline.c mpirun.c
                              options.c process.c program.c rendezvous.c secrets.c signals.c
                              small_file.c watch.c words.c)
target_link_libraries(lks_launch PUBLIC lks_base lks_channel lks_version Threads::Threads)

add_subdirectory(doctor)

pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)

add_library(lks_arguments STATIC arguments.c commands.c config_file.c dotted_keys.c flag_table.c
                                 flags.c settings.c suggest.c yaml_document.c
                                 vllm/speculation.c vllm/table.c vllm/vllm.c)
target_link_libraries(lks_arguments PUBLIC lks_launch lks_coordinator lks_serve
                                    PRIVATE PkgConfig::YAML)

add_executable(lockstep main.c rank.c)
target_link_libraries(lockstep PRIVATE lks_arguments lks_doctor lks_generate lks_worker lks_version MPI::MPI_C)

# The program loads these at run time.
foreach(module lockstep_cuda lockstep_nccl)
  if(TARGET ${module})
    add_dependencies(lockstep ${module})
  endif()
endforeach()
