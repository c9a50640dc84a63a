find_package(MPI REQUIRED COMPONENTS C)

add_library(lks_launch STATIC
  gpus.c group.c hostfile.c job.c lifeline.c mpirun.c mpirun_output.c mpirun_path.c options.c
  process.c program.c rendezvous.c secrets.c signals.c small_file.c watch.c words.c worker_set.c)
target_link_libraries(lks_launch PUBLIC lks_base lks_channel lks_version Threads::Threads
                      PRIVATE ${CMAKE_DL_LIBS})

# Apart, as only a process that mpirun started needs MPI and a worker.
add_library(lks_rank STATIC rank.c)
target_link_libraries(lks_rank PUBLIC lks_launch PRIVATE lks_worker MPI::MPI_C)
