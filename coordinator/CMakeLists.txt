pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

# The engine and the built-in scheduler, which do no I/O.
add_library(lks_engine STATIC
            engine/check.c engine/draft_length.c engine/engine.c engine/finish.c engine/id_map.c
            engine/message.c engine/rounds.c engine/sampling.c engine/sequence.c engine/step.c
            engine/cache/groups.c engine/cache/pool.c engine/cache/prefix.c
            engine/replay/rebuild.c engine/replay/replay.c engine/replay/script.c
            scheduler.c scheduler_policy.c scheduler_queue.c scheduler_shares.c)
target_link_libraries(lks_engine PUBLIC lks_base lks_proto PRIVATE PkgConfig::XXHASH)

pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

# Start-up, the request path and the commands.
add_library(lks_coordinator STATIC
            acceptance.c answer.c assets.c draft.c fingerprint.c json_text.c limits.c lines.c messages.c
            messages_render.c request.c
            request_prompt.c request_truncate.c request_unknown.c
            runtime.c runtime_recover.c runtime_start.c seeds.c service.c sink.c synthetic.c usage.c
            bench/bench.c bench/client.c bench/dataset.c bench/lengths.c bench/remote.c bench/reply.c bench/report.c
            bench/rows.c bench/workload.c
            generate/defaults.c
            verify/probes.c verify/speculation.c verify/traffic.c verify/verify.c)
target_link_libraries(lks_coordinator
                      PUBLIC lks_engine lks_model lks_text PkgConfig::JANSSON
                      PRIVATE lks_hub lks_version PkgConfig::CURL PkgConfig::UTF8PROC
                              PkgConfig::XXHASH)

add_subdirectory(grpc)
add_subdirectory(http)
add_subdirectory(serve)
add_subdirectory(generate)
