pkg_check_modules(NGHTTP2 REQUIRED IMPORTED_TARGET libnghttp2)
pkg_check_modules(EVENT_CORE REQUIRED IMPORTED_TARGET libevent_core)

# gRPC itself, with health and reflection.
add_library(lks_rpc STATIC
            rpc/call.c rpc/connection.c rpc/health.c rpc/reflection.c rpc/rpc.c rpc/wire.c)
target_link_libraries(lks_rpc PUBLIC lks_base lks_api_proto PkgConfig::EVENT_CORE
                      PRIVATE PkgConfig::NGHTTP2)

# From nghttp2 1.57, and in the distributions' updates of older versions.
include(CheckLibraryExists)
check_library_exists("${NGHTTP2_LINK_LIBRARIES}" nghttp2_option_set_stream_reset_rate_limit ""
                     LKS_HAVE_RESET_LIMIT)
if(LKS_HAVE_RESET_LIMIT)
  target_compile_definitions(lks_rpc PRIVATE LKS_HAVE_RESET_LIMIT)
endif()

# The lockstep.v1 service.
add_library(lks_grpc STATIC
            async_task.c cache.c constraint.c control.c driver.c
            generate.c messages.c queries.c server.c step.c text.c)
target_link_libraries(lks_grpc PUBLIC lks_server
                      PRIVATE lks_rpc lks_version PkgConfig::XXHASH)
