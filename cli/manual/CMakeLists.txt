add_executable(write_manual completion.c main.c man.c)
target_link_libraries(write_manual PRIVATE lks_arguments)
set_target_properties(write_manual PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

string(TIMESTAMP date %Y-%m-%d UTC)  # or SOURCE_DATE_EPOCH's
set(formats man bash zsh fish)
set(templates lockstep.1 lockstep.bash lockstep.zsh lockstep.fish)
set(outputs man/man1/lockstep.1 bash-completion/completions/lockstep zsh/site-functions/_lockstep
            fish/vendor_completions.d/lockstep.fish)
list(TRANSFORM outputs PREPEND ${PROJECT_BINARY_DIR}/share/)

foreach(format template output IN ZIP_LISTS formats templates outputs)
  configure_file(${template} ${template} @ONLY)
  cmake_path(GET output PARENT_PATH folder)
  add_custom_command(OUTPUT ${output}
                     COMMAND ${CMAKE_COMMAND} -E make_directory ${folder}
                     COMMAND write_manual ${format} <${template} >${output}
                     DEPENDS write_manual ${CMAKE_CURRENT_BINARY_DIR}/${template})
endforeach()
add_custom_target(manual ALL DEPENDS ${outputs})
