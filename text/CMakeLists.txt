pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(TEXT_LIBS REQUIRED IMPORTED_TARGET libpcre2-8 libutf8proc libxxhash)

add_custom_command(
  OUTPUT harmony_template.c
  COMMAND ${CMAKE_COMMAND} -DINPUT=${CMAKE_CURRENT_SOURCE_DIR}/harmony.jinja
          -DNAME=lks_harmony_template -DOUTPUT=harmony_template.c
          -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
  DEPENDS harmony.jinja ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)

add_library(lks_text STATIC
  ${CMAKE_CURRENT_BINARY_DIR}/harmony_template.c
  added.c big_numbers.c bpe.c chat.c decoder.c detokenizer.c files.c normalizer.c pattern.c
  splitter.c stand_in.c reply_format.c tiktoken.c tokenizer.c tokenizer_load.c utf8.c vocab.c
  jinja/access.c jinja/builtins.c jinja/case.c jinja/expressions.c jinja/filters.c jinja/format.c
  jinja/jinja.c jinja/lexer.c jinja/methods.c jinja/operators.c jinja/parse_expressions.c
  jinja/parse_statements.c jinja/parser.c jinja/print.c jinja/run.c jinja/slice.c
  jinja/statements.c jinja/tests.c jinja/value.c)
target_link_libraries(lks_text PUBLIC lks_base PkgConfig::JANSSON PRIVATE PkgConfig::TEXT_LIBS)
if(LKS_FUZZ)
  set_source_files_properties(jinja/run.c PROPERTIES COMPILE_DEFINITIONS LKS_FUZZ)
endif()

add_subdirectory(grammar)
