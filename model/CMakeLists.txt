pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)

add_library(lks_model STATIC
  arch.c binding.c cache_groups.c checkpoint.c config.c delta_net.c expert_tensors.c experts.c
  features.c files.c gemma.c generation.c gpt_oss.c identity.c layer.c masks.c overrides.c read.c
  roles.c rope.c safetensors.c settings.c shard.c shard_plan.c stored.c successor.c wrapper.c
  quant/bind.c quant/choice.c quant/codes.c quant/compressed_tensors.c quant/dummy.c quant/fields.c
  quant/kv_cache.c quant/kv_scales.c quant/methods.c quant/modelopt.c quant/modules.c
  quant/packed.c quant/rows.c quant/scheme.c)
# Their loops run over every weight, and -O2 does not vectorise them.
set_source_files_properties(quant/codes.c quant/packed.c quant/rows.c PROPERTIES COMPILE_OPTIONS -O3)
target_link_libraries(lks_model PUBLIC lks_base
                      PRIVATE PkgConfig::JANSSON PkgConfig::PCRE2 PkgConfig::XXHASH)

# Apart, so that only what downloads links libcurl and OpenSSL.
pkg_check_modules(HUB_LIBS REQUIRED IMPORTED_TARGET libcurl libcrypto)
add_library(lks_hub STATIC hub/blob.c hub/cache.c hub/environment.c hub/http.c hub/resolve.c)
target_link_libraries(lks_hub PUBLIC lks_base
                      PRIVATE lks_model PkgConfig::JANSSON PkgConfig::HUB_LIBS)
