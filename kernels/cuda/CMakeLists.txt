# Compiled once: the code for Hopper alone, and some that only runs on the host.
add_library(lks_cuda_hopper OBJECT attention/decode_hopper.cu attention/prefill_hopper.cu
  attention/prefill_hopper_wide.cu experts/experts.cu gemm/hopper.cu
  gemm/hopper_fp8.cu gemm/hopper_quantised.cu gemm/strip_tiling.cu)
target_compile_options(lks_cuda_hopper PRIVATE ${LKS_CUDA_HOPPER})

add_library(lks_cuda_portable OBJECT batch.cu device.cu memory.cu operators.cu state.cu table.cu
  virtual_memory.cu
  attention/attention.cu attention/decode.cu attention/merge.cu attention/plan.cu
  attention/prefill.cu attention/rope.cu attention/shared_prefix.cu attention/gate.cu
  experts/route.cu experts/sum.cu
  gemm/cublaslt.cu gemm/dequantise.cu gemm/gemm.cu gemm/portable.cu gemm/quantised.cu gemm/tiling.cu
  recurrent/delta_net.cu recurrent/scan.cu
  reduce/peers.cu reduce/residual.cu
  sampling/drafts.cu sampling/groups.cu sampling/rejection.cu sampling/sample.cu)
target_compile_options(lks_cuda_portable PRIVATE ${LKS_CUDA_PORTABLE} ${LKS_CUDA_HOPPER})
set_target_properties(lks_cuda_hopper lks_cuda_portable PROPERTIES CUDA_VISIBILITY_PRESET hidden)

add_library(lockstep_cuda MODULE)
target_link_libraries(lockstep_cuda PRIVATE lks_cuda_hopper lks_cuda_portable lks_base
                                            CUDA::cudart CUDA::cublasLt)
set_target_properties(lockstep_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
