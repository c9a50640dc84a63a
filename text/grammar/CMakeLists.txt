add_library(lks_grammar STATIC compiler.c llguidance.c matcher.c schema.c trial.c)
target_link_libraries(lks_grammar PUBLIC lks_text)
set_source_files_properties(llguidance.c PROPERTIES
                            COMPILE_DEFINITIONS LKS_LLGUIDANCE_SHA256="${LKS_LLGUIDANCE_SHA256}")
add_dependencies(lks_grammar lockstep_grammar)
