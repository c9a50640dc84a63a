# Compiled once: the code for Hopper alone, and some that only runs on the host.
add_library(lks_cuda_hopper OBJECT attention/decode_hopper.cu attention/prefill_hopper.cu
  attention/prefill_hopper_wide.cu experts/experts.cu gemm/hopper.cu
  gemm/hopper_fp8.cu gemm/hopper_quantised.cu gemm/strip_tiling.cu recurrent/step_hopper.cu)
target_compile_options(lks_cuda_hopper PRIVATE ${LKS_CUDA_HOPPER})

add_library(lks_cuda_portable OBJECT attention/decode.cu attention/prefill.cu gemm/portable.cu
  gemm/quantised.cu recurrent/delta_net.cu recurrent/scan.cu)
target_compile_options(lks_cuda_portable PRIVATE ${LKS_CUDA_PORTABLE} ${LKS_CUDA_FROM_HOPPER_ON})

# nvcc spends seconds on a file's headers, for each target. So small files are compiled together,
# and their private names must differ.
function(compile_together name)
  list(TRANSFORM ARGN REPLACE ".+" "#include \"kernels/cuda/\\0\"\n" OUTPUT_VARIABLE lines)
  list(JOIN lines "" lines)
  file(CONFIGURE OUTPUT ${name}.cu CONTENT "${lines}")
  target_sources(lks_cuda_portable PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
endfunction()

compile_together(device batch.cu device.cu memory.cu operators.cu state.cu table.cu
  virtual_memory.cu)
compile_together(attention attention/attention.cu attention/gate.cu attention/merge.cu
  attention/plan.cu attention/rope.cu attention/shared_prefix.cu)
compile_together(experts experts/route.cu experts/sum.cu)
compile_together(gemm gemm/cublaslt.cu gemm/dequantise.cu gemm/gemm.cu gemm/tiling.cu)
compile_together(reduce reduce/peers.cu reduce/residual.cu)
compile_together(sampling sampling/drafts.cu sampling/groups.cu sampling/rejection.cu
  sampling/sample.cu)

set_target_properties(lks_cuda_hopper lks_cuda_portable PROPERTIES CUDA_VISIBILITY_PRESET hidden)

add_library(lockstep_cuda MODULE)
target_link_libraries(lockstep_cuda PRIVATE lks_cuda_hopper lks_cuda_portable lks_base
                                            CUDA::cudart CUDA::cublasLt)
set_target_properties(lockstep_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
