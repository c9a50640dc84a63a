add_library(lks_worker STATIC rank.c worker.c
  model/attention.c model/delta_net.c model/experts.c
  model/ffn.c model/forward.c model/head.c model/kv_pool.c model/model.c
  model/pass.c model/profile.c model/reduce.c model/sample.c model/setup.c model/tables.c
  model/stand_in.c model/states.c model/weight_loader.c model/weights.c model/workspace.c
  start/budget.c start/cores.c start/device_context.c start/peer_memory.c
  start/reduce_planner.c start/reduce_probe.c start/selftest.c
  step/graphs.c step/masks.c step/pipeline.c step/results.c step/routes.c
  step/step.c step/upload.c step/validator.c
  step/waiter.c
  update/host_copy.c update/receiver.c update/sleep.c update/staging.c update/updater.c)
target_link_libraries(lks_worker PUBLIC lks_base lks_channel lks_collective lks_kernels lks_model
                                        lks_proto lks_version Threads::Threads)
