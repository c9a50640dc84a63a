lks_test(text SOURCES test_text.c LIBS lks_text Threads::Threads)

# The Python tests compare these programs with the tokenizers, jinja2 and jsonschema libraries.
foreach(name tokenizer chat grammar)
  add_executable(${name}_driver ${name}_driver.c driver.c)
  target_link_libraries(${name}_driver PRIVATE lks_grammar)
  set_target_properties(${name}_driver PROPERTIES
                        RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)
endforeach()
