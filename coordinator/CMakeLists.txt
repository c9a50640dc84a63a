pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

# The engine and the built-in scheduler, which do no I/O.
add_library(lks_engine STATIC
  engine/check.c engine/draft_length.c engine/engine.c engine/finish.c engine/id_map.c
  engine/masks.c engine/message.c engine/rounds.c engine/routes.c
  engine/sampling.c engine/sequence.c engine/step.c
  engine/recurrent.c engine/saves.c engine/cache/saved.c
  engine/cache/groups.c engine/cache/pool.c engine/cache/prefix.c engine/replay/rebuild.c
  engine/replay/replay.c engine/replay/script.c scheduler/policy.c scheduler/queue.c
  scheduler/scheduler.c scheduler/shares.c)
target_link_libraries(lks_engine PUBLIC lks_base lks_proto PRIVATE PkgConfig::XXHASH)

# The request path, and the workers behind it.
add_library(lks_coordinator STATIC
  request/acceptance.c request/answer.c request/constraint.c request/constraint_read.c
  request/fingerprint.c request/json_text.c request/routed_experts.c
  request/messages.c request/messages_render.c request/output.c request/prompt.c request/request.c
  request/seeds.c request/sequence.c request/service.c request/tools.c request/truncate.c
  request/unknown_fields.c
  request/values.c request/weight_spans.c
  request/reply/arguments.c request/reply/call_grammar.c request/reply/constrain.c
  request/reply/lark.c request/reply/match.c request/reply/message.c
  request/reply/parameter.c request/reply/parser.c request/reply/parts.c runtime/draft.c
  runtime/faults.c runtime/limits.c runtime/masker.c runtime/model_files.c runtime/recover.c runtime/runtime.c
  runtime/start.c runtime/steps.c runtime/thread_pool.c runtime/updates.c runtime/waiting.c)
target_link_libraries(lks_coordinator
                      PUBLIC lks_engine lks_grammar lks_model lks_text PkgConfig::JANSSON
                      PRIVATE lks_hub lks_version PkgConfig::CRYPTO PkgConfig::UTF8PROC
                              PkgConfig::XXHASH)

add_subdirectory(api)
