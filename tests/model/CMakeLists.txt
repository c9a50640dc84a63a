lks_test(model_config SOURCES test_config.c LIBS lks_model)
lks_test(model_shard SOURCES test_shard.c LIBS lks_model)
lks_test(model_quant SOURCES test_quant.c LIBS lks_model)
