add_library(fuzz_shared OBJECT EXCLUDE_FROM_ALL fuzz.c mutate.c)
target_link_libraries(fuzz_shared PUBLIC lks_text)

add_custom_target(fuzzers)

# Only tests/fuzz/run builds these. Other builds know them so that the linters see them.
function(lks_fuzzer name)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_shared ${ARGN} -fsanitize=fuzzer)
  add_dependencies(fuzzers fuzz_${name})
endfunction()

lks_fuzzer(flags lks_arguments)
lks_fuzzer(config lks_model)
lks_fuzzer(safetensors lks_model)
lks_fuzzer(tokenizer)
lks_fuzzer(template)
lks_fuzzer(reply lks_coordinator)
lks_fuzzer(grammar lks_coordinator)
lks_fuzzer(grpc lks_grpc lks_rpc)
lks_fuzzer(request lks_commands lks_http -Wl,--wrap=lks_service_submit)

# The targets spend little of their time in these, and optimising them would double the build's.
if(LKS_FUZZ)
  foreach(library api_proto coordinator engine grpc http hub model proto rpc server)
    target_compile_options(lks_${library} PRIVATE -O0)
  endforeach()
endif()
