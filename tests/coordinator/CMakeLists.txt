pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

add_library(lks_fake_device STATIC fake.c fake_loop.c fake_random.c)
target_link_libraries(lks_fake_device PUBLIC lks_engine PkgConfig::CMOCKA PkgConfig::XXHASH)

foreach(name engine engine_random pace pool replay sampling_check scheduler)
  lks_test(${name} SOURCES test_${name}.c LIBS lks_fake_device)
endforeach()
