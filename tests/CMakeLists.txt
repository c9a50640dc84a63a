pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# lks_test(NAME SOURCES file... LIBS target...): one cmocka program, run by ctest.
# Exit status 77 means skipped.
function(lks_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBS" ${ARGN})
  add_executable(test_${name} ${ARG_SOURCES})
  target_link_libraries(test_${name} PRIVATE ${ARG_LIBS} PkgConfig::CMOCKA)
  set_target_properties(test_${name} PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()

foreach(folder base kernels ops comm model text worker coordinator launch fuzz)
  add_subdirectory(${folder})
endforeach()
