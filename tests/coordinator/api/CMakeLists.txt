lks_test(grpc_wire SOURCES test_grpc_wire.c LIBS lks_rpc)
lks_test(http_message SOURCES test_http_message.c LIBS lks_http)
