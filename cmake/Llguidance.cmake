# The grammar engine, llguidance, as the module that text/grammar/llguidance.c loads. Debian has no
# package of it, and building it would take a Rust toolchain. So it comes from its makers' Python
# wheel, which holds the whole C API, unless LKS_LLGUIDANCE names a file.
set(LKS_LLGUIDANCE "" CACHE FILEPATH "llguidance's wheel or a libllguidance.so; empty downloads it")

set(llguidance_version 1.9.1)
set(llguidance_sha256_x86_64 dfac6021d9c4c5ef16b3a1d336c05ca5e8208ff30dec29d1c63ebcafbee3a346)
set(llguidance_sha256_aarch64 31b75c9f6e09d000d062ef7e4eb3bcb3759fc1eda5619be50fdd8a830b0e8bdf)
set(llguidance_dir ${PROJECT_BINARY_DIR}/llguidance)

function(download_llguidance out)
  set(platform manylinux_2_31_${CMAKE_SYSTEM_PROCESSOR})
  set(wheel ${llguidance_dir}/llguidance-${llguidance_version}-cp39-abi3-${platform}.whl)
  if(NOT EXISTS ${wheel})
    execute_process(COMMAND pip3 download --quiet --no-deps --only-binary :all: --platform ${platform}
                            --dest ${llguidance_dir} llguidance==${llguidance_version}
                    RESULT_VARIABLE result)
  endif()
  if(NOT EXISTS ${wheel})
    message(FATAL_ERROR "pip3 could not download ${wheel} (${result}). Without a network, bring "
                        "that file or a libllguidance.so, and set -DLKS_LLGUIDANCE=FILE")
  endif()
  set(${out} ${wheel} PARENT_SCOPE)
endfunction()

function(unpack_llguidance wheel out)
  file(SHA256 ${wheel} sum)
  if(NOT sum STREQUAL llguidance_sha256_${CMAKE_SYSTEM_PROCESSOR})
    message(FATAL_ERROR "${wheel} is not llguidance ${llguidance_version} as published: its "
                        "SHA-256 is ${sum}. Remove it, and try again")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${wheel} DESTINATION ${llguidance_dir} PATTERNS "*.so" "*/LICENSE")
  install(FILES ${llguidance_dir}/llguidance-${llguidance_version}.dist-info/licenses/LICENSE
          TYPE DOC RENAME LICENSE.llguidance)
  set(${out} ${llguidance_dir}/llguidance/_lib.abi3.so PARENT_SCOPE)
endfunction()

# The wheel's library also binds Python's functions as it loads, though the C API calls none. Each
# gets a definition that traps, so no Python is needed.
function(write_python_stubs library source)
  execute_process(COMMAND ${CMAKE_NM} --dynamic ${library} OUTPUT_VARIABLE symbols
                  COMMAND_ERROR_IS_FATAL ANY)
  file(READ ${PROJECT_SOURCE_DIR}/text/grammar/llguidance.h header)
  string(REGEX MATCHALL "X\\([^,]+, [a-z0-9_]+," entries "${header}")
  foreach(entry ${entries})
    string(REGEX REPLACE ".*, ([a-z0-9_]+)," "llg_\\1" name "${entry}")
    if(NOT symbols MATCHES " T ${name}\n")
      message(FATAL_ERROR "${library} lacks ${name}: use llguidance ${llguidance_version}")
    endif()
  endforeach()
  string(REGEX MATCHALL " U _?Py[A-Za-z0-9_]*" stubs "${symbols}")
  string(REGEX REPLACE " U ([^;]*);?" "void \\1(void) { __builtin_trap(); }\n" text "${stubs}")
  file(CONFIGURE OUTPUT ${source} CONTENT "${text}")
endfunction()

set(llguidance ${LKS_LLGUIDANCE})
if(NOT llguidance)
  download_llguidance(llguidance)
endif()
if(llguidance MATCHES "\\.whl$")
  unpack_llguidance(${llguidance} llguidance)
endif()
file(SHA256 ${llguidance} LKS_LLGUIDANCE_SHA256)
configure_file(${llguidance} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libllguidance.so COPYONLY)
write_python_stubs(${llguidance} ${llguidance_dir}/stubs.c)

add_library(lockstep_grammar MODULE ${llguidance_dir}/stubs.c)
target_compile_options(lockstep_grammar PRIVATE -Wno-missing-prototypes)
target_link_libraries(lockstep_grammar PRIVATE -L${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
                      -Wl,--push-state,--no-as-needed,-lllguidance,-lc,--pop-state)
set_target_properties(lockstep_grammar PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
install(TARGETS lockstep_grammar DESTINATION ${LKS_MODULE_DIR})
install(FILES ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libllguidance.so DESTINATION ${LKS_MODULE_DIR})
