pkg_check_modules(ZMQ REQUIRED IMPORTED_TARGET GLOBAL libzmq)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
add_library(lks_channel STATIC channel.c endpoint.c gate.c key.c link.c tcp.c)
target_link_libraries(lks_channel PUBLIC lks_base lks_proto PRIVATE PkgConfig::ZMQ PkgConfig::CRYPTO)

find_package(MPI REQUIRED COMPONENTS C)
add_library(lks_collective STATIC collective.c collective_load.c collective_mpi.c trainer_store.c)
target_link_libraries(lks_collective PUBLIC lks_base PRIVATE MPI::MPI_C)

if(LKS_HAVE_CUDA)
  add_library(lockstep_nccl MODULE collective_nccl.c trainer_nccl.c)
  target_link_libraries(lockstep_nccl PRIVATE lks_base NCCL::nccl CUDA::cudart)
endif()
