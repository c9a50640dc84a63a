pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)

add_library(lks_commands STATIC
  lines.c sink.c synthetic.c usage.c bench/api_key.c bench/bench.c bench/client.c
  bench/dataset.c bench/lengths.c
  bench/remote.c bench/reply.c bench/report.c bench/rows.c bench/workload.c doctor/devices.c
  doctor/doctor.c doctor/driver.c doctor/findings.c doctor/host.c doctor/isolate.c doctor/paths.c doctor/trial.c
  generate/batch.c generate/chat.c generate/conversation.c generate/defaults.c
  generate/format_native.c generate/format_openai.c generate/generate.c generate/match.c
  generate/repeats.c generate/result.c generate/resume.c generate/settings.c generate/transcript.c
  verify/conditions.c verify/groups.c verify/masks.c verify/probes.c
  verify/speculation.c verify/traffic.c verify/updates.c verify/verify.c)
target_link_libraries(lks_commands
                      PUBLIC lks_coordinator lks_launch
                      PRIVATE lks_arguments lks_http lks_serve lks_version PkgConfig::CURL PkgConfig::UTF8PROC
                              PkgConfig::XXHASH ${CMAKE_DL_LIBS})

add_library(lks_arguments STATIC arguments.c command_table.c
  flags/config_file.c flags/dotted_keys.c flags/flags.c flags/settings.c flags/suggest.c
  flags/table.c flags/yaml_document.c flags/vllm/keys.c flags/vllm/speculation.c
  flags/vllm/structured_outputs.c flags/vllm/table.c
  flags/vllm/vllm.c)
target_link_libraries(lks_arguments PUBLIC lks_coordinator lks_launch PRIVATE PkgConfig::YAML)

add_executable(lockstep main.c)
target_link_libraries(lockstep PRIVATE lks_arguments lks_commands lks_rank lks_serve lks_version)

# The program loads these at run time.
foreach(module lockstep_cuda lockstep_nccl)
  if(TARGET ${module})
    add_dependencies(lockstep ${module})
  endif()
endforeach()

add_subdirectory(manual)
