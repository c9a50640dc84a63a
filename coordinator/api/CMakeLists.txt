pkg_check_modules(SERVER_LIBS REQUIRED IMPORTED_TARGET libevent_core libevent_extra libcrypto)

# What the HTTP and gRPC front ends share.
add_library(lks_server STATIC call.c listener.c metrics.c server.c tasks.c
            control/control.c control/manifest.c control/operations.c)
target_link_libraries(lks_server PUBLIC lks_coordinator PkgConfig::SERVER_LIBS PRIVATE lks_version)

add_subdirectory(grpc)
add_subdirectory(http)

# The command.
add_library(lks_serve STATIC serve.c)
target_link_libraries(lks_serve PRIVATE lks_grpc lks_http)
