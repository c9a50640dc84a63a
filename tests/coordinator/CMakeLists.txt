pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

add_library(lks_fake_device STATIC fake.c fake_loop.c fake_random.c fake_state.c
  engine_model.c router.c scheduler_rig.c)
target_link_libraries(lks_fake_device PUBLIC lks_engine PkgConfig::CMOCKA PkgConfig::XXHASH)

foreach(name cache_groups draft_length engine engine_random pool recurrent replay sampling_check
             scheduler shares)
  lks_test(${name} SOURCES test_${name}.c LIBS lks_fake_device)
endforeach()
target_compile_definitions(test_shares PRIVATE
                           CHAT_WORKLOAD="${PROJECT_SOURCE_DIR}/bench/workloads/chat-1000.tsv")
lks_test(reply_parser SOURCES test_reply_parser.c LIBS lks_coordinator)

add_subdirectory(api)
