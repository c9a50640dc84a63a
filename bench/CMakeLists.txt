add_executable(bench_coordinator coordinator.c)
target_link_libraries(bench_coordinator PRIVATE lks_engine)

add_executable(bench_kernels delta_net.c experts.c kernels.c)
target_link_libraries(bench_kernels PRIVATE lks_kernels m)

add_executable(bench_reduce reduce.c)
target_link_libraries(bench_reduce PRIVATE lks_kernels)
