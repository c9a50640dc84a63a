add_library(lks_http STATIC
            anthropic_read.c anthropic_write.c blocks.c
            body.c completion.c completion_dialect.c completion_read.c completion_write.c
            connection.c control.c control_read.c
            error.c exchange.c generate.c logprobs.c message.c origin.c provenance.c
            responses_input.c responses_read.c responses_tools.c responses_write.c server.c
            status.c tokens.c translation.c translation_chat.c)
target_link_libraries(lks_http PUBLIC lks_server PRIVATE lks_version)
