# `generate` and `chat`. A batch in OpenAI's format needs the HTTP API's bodies.
add_library(lks_generate STATIC
            batch.c chat.c conversation.c format_native.c format_openai.c generate.c match.c
            repeats.c result.c resume.c settings.c)
target_link_libraries(lks_generate
                      PUBLIC lks_coordinator
                      PRIVATE lks_http lks_serve PkgConfig::XXHASH)
