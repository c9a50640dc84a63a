add_library(lks_http STATIC
            body.c completion.c completion_dialect.c completion_read.c completion_write.c
            connection.c error.c exchange.c generate.c logprobs.c message.c origin.c server.c
            status.c tokens.c)
target_link_libraries(lks_http PUBLIC lks_server PRIVATE lks_version)
