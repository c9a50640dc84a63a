#include <math.h>
#include <string.h>

#include "model/generation.h"
#include "model/shard.h"
#include "tests/model/folder.h"

/* A later field overrides an earlier one, so a row adds only what it changes. */
#define LLAMA                                                                                      \
    "'architectures':['LlamaForCausalLM'],'num_hidden_layers':2,'hidden_size':4096,"               \
    "'num_attention_heads':32,'intermediate_size':11008,'vocab_size':32000"
#define GPT2                                                                                       \
    "'model_type':'gpt2','n_layer':12,'n_embd':768,'n_head':12,'n_positions':1024,"                \
    "'vocab_size':50257"
#define AS(architecture) LLAMA ",'architectures':['" architecture "ForCausalLM']"
#define PHI3_SMALL                                                                                 \
    AS("Phi3Small")                                                                                \
    ",'vocab_size':100352,'num_key_value_heads':8,'ff_intermediate_size':14336,"                   \
    "'blocksparse_block_size':64,'blocksparse_num_local_blocks':16,'blocksparse_vert_stride':8,"   \
    "'dense_attention_every_n_layers':2,'gegelu_limit':20,'attention_bias':false"
#define GEMMA3 "'model_type':'gemma3_text'"
#define GEMMA4 "'model_type':'gemma4_text','hidden_size_per_layer_input':0"
#define GEMMA4_31B                                                                                 \
    GEMMA4 ",'num_hidden_layers':60,'num_attention_heads':32,'num_key_value_heads':16,"            \
           "'attention_k_eq_v':true,'num_global_key_value_heads':4,'sliding_window':1024"
#define EIGHT "[1,1,1,1,1,1,1,1]"
#define LONGROPE                                                                                   \
    AS("Phi3")                                                                                     \
    ",'partial_rotary_factor':0.125,'max_position_embeddings':131072,"                             \
    "'original_max_position_embeddings':4096,"                                                     \
    "'rope_scaling':{'short_factor':" EIGHT ",'long_factor':[4,4,4,4,4,4,4,4],"
#define LLAMA3                                                                                     \
    "'rope_type':'llama3','factor':8.0,'low_freq_factor':1.0,'high_freq_factor':4.0,"              \
    "'original_max_position_embeddings':8192"

/* The fields use ' for ". */
static char *make_object(const char *fields)
{
    char *json = lks_format("{%s}", fields);

    for (char *quote = json; (quote = strchr(quote, '\''));)
        *quote = '"';
    return json;
}

static void write_object(const char *dir, const char *name, const char *fields)
{
    char *json = make_object(fields);

    folder_write(dir, name, json, strlen(json));
    free(json);
}

static lks_status load(const char *dir, const char *model, const char *generation, lks_config *out,
                       lks_error *err)
{
    write_object(dir, "config.json", model);
    write_object(dir, "generation_config.json", generation);
    LKS_TRY(lks_config_load_with(dir, NULL, out, err));
    return lks_generation_load(dir, NULL, NULL, out, err);
}

static lks_config must_load(const char *dir, const char *model, const char *generation)
{
    lks_config config;
    lks_error err;

    if (load(dir, model, generation, &config, &err) != LKS_OK)
        fail_msg("%s", err.message);
    return config;
}

static void omitted_settings_take_the_defaults_of_transformers(void **state)
{
    const lks_config llama = must_load(*state, LLAMA ",'head_dim':null,'rope_scaling':null", "");
    const lks_config gpt2 = must_load(*state, GPT2 ",'n_inner':null", "");

    assert_int_equal(llama.features, LKS_GATED_FFN | LKS_ROTARY);
    assert_int_equal(llama.types[0].mixer.kv_heads, 32);
    assert_int_equal(llama.types[0].mixer.head_dim, 128);
    assert_int_equal(llama.max_positions, 0);
    assert_true(llama.types[0].norm_eps == 1e-6f && llama.ropes[0].theta == 10000 &&
                llama.dtype == LKS_F32);
    assert_true(llama.sampling.params.temperature == 1 && llama.sampling.params.top_p == 1);
    assert_true(gpt2.features & LKS_TIED_HEAD);
    assert_int_equal(gpt2.types[0].ffn.width, 3072);
    assert_int_equal(gpt2.ropes[0].dim, 0);
    assert_true(gpt2.types[0].norm_eps == 1e-5f && gpt2.types[0].mixer.scale == 0.125f);
}

static void both_generations_of_config_are_read(void **state)
{
    static const struct {
        const char *name, *fields;
        double theta, original_positions;
        lks_rope_type type;
        lks_dtype dtype;
    } cases[] = {
        {"transformers 4",
         LLAMA ",'torch_dtype':'bfloat16','rope_theta':500000,'rope_scaling':{" LLAMA3 "}", 5e5,
         8192, LKS_ROPE_LLAMA3, LKS_BF16},
        {"transformers 5",
         LLAMA ",'dtype':'float16','rope_parameters':{'rope_theta':5e5," LLAMA3 "}", 5e5, 8192,
         LKS_ROPE_LLAMA3, LKS_F16},
        {"the old name of rope_type", LLAMA ",'rope_scaling':{'type':'linear','factor':2}", 1e4, 0,
         LKS_ROPE_LINEAR, LKS_F32},
        {"an empty rope_scaling, and two dtypes",
         LLAMA ",'dtype':'bfloat16','torch_dtype':'float16','rope_theta':9,'rope_scaling':{},"
               "'rope_parameters':{'rope_theta':9}",
         9, 0, LKS_ROPE_DEFAULT, LKS_BF16},
        {"both objects, where nothing is lost",
         LLAMA ",'rope_theta':5e5,'rope_parameters':{'rope_theta':5e5,'rope_type':'default'},"
               "'rope_scaling':{" LLAMA3 "}",
         5e5, 8192, LKS_ROPE_LLAMA3, LKS_F32},
        {"dynamic, which changes nothing within the context",
         LLAMA ",'max_position_embeddings':64,'rope_scaling':{'type':'dynamic','factor':2}", 1e4, 0,
         LKS_ROPE_DEFAULT, LKS_F32},
    };

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const lks_config c = must_load(*state, cases[i].fields, "");

        if (c.ropes[0].theta != cases[i].theta || c.ropes[0].type != cases[i].type ||
            c.ropes[0].original_positions != cases[i].original_positions ||
            c.dtype != cases[i].dtype)
            fail_msg("%s", cases[i].name);
    }
}

#define TWO_LAYERS(first, second)                                                                  \
    ",'num_hidden_layers':2,'layer_types':['" first "_attention','" second "_attention']"
#define QWEN_WINDOW AS("Qwen2") ",'use_sliding_window':true"

static void windows_are_read_as_transformers_reads_them(void **state)
{
    static const struct {
        const char *name, *fields;
        int first, last; /* layers' windows */
    } cases[] = {
        {"Mistral's default", AS("Mistral"), 4096, 4096},
        {"null is none", AS("Mistral") ",'sliding_window':null", 0, 0},
        {"Ministral", AS("Mistral") TWO_LAYERS("full", "sliding"), 0, 4096},
        {"Phi-3-mini", AS("Phi3") ",'sliding_window':2047,'max_position_embeddings':4096", 2047,
         2047},
        {"Phi-3's default", AS("Phi3"), 0, 0},
        {"as long as the context", AS("Phi3") ",'sliding_window':64,'max_position_embeddings':64",
         0, 0},
        {"Qwen's is off", AS("Qwen2") ",'sliding_window':64" TWO_LAYERS("full", "full"), 0, 0},
        {"Qwen's defaults", QWEN_WINDOW ",'num_hidden_layers':29", 0, 4096},
        {"Qwen's default first layer", QWEN_WINDOW ",'num_hidden_layers':28", 0, 0},
        {"from Qwen's first layer", QWEN_WINDOW ",'max_window_layers':0", 4096, 4096},
        {"Qwen's list wins", QWEN_WINDOW TWO_LAYERS("sliding", "full"), 4096, 0},
        {"Llama has none", LLAMA ",'sliding_window':64", 0, 0},
        {"Gemma, with a context that only yarn takes past the window",
         GEMMA3 ",'num_hidden_layers':6,'max_position_embeddings':4096,'rope_scaling':{'rope_type':"
                "'yarn','factor':4}",
         4096, 0},
    };

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const lks_config c = must_load(*state, cases[i].fields, "");
        const int first = lks_type_of(&c, 0)->mixer.window;
        const int last = lks_type_of(&c, c.layers - 1)->mixer.window;

        if (first != cases[i].first || last != cases[i].last)
            fail_msg("%s: got %d and %d", cases[i].name, first, last);
    }
}

/* No two layers may have the same place in the same group. */
static void check_places(const lks_config *c)
{
    for (int i = 0; i < c->layers; i++) {
        const lks_layer *layer = &c->layer[i];

        assert_in_range(layer->cache_layer, 0, c->page_layers - 1);
        assert_int_equal(c->cache_groups[layer->cache_group].window,
                         lks_type_of(c, i)->mixer.window);
        for (const lks_layer *other = c->layer; other < layer; other++)
            assert_true(other->cache_group != layer->cache_group ||
                        other->cache_layer != layer->cache_layer ||
                        other->cache_part != layer->cache_part);
    }
}

static void layers_are_dealt_into_groups_of_one_size(void **state)
{
    static const struct {
        const char *name;
        int layers, full_every;
        int groups, page_layers;
    } cases[] = {
        {"all full", 32, 1, 1, 32},
        {"all windowed", 32, 99, 1, 32},
        {"alternating", 24, 2, 2, 12},
        {"five to one", 48, 6, 6, 8},
        {"10 and 52, with the spare layers behind a window", 62, 6, 7, 10},
        {"one full layer among many", 40, 40, 8, 6},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_config c = {.layers = cases[i].layers, .n_types = 2};

        c.types[0].mixer = c.types[1].mixer =
            (lks_mixer){.heads = 8, .kv_heads = 8, .head_dim = 64};
        c.types[0].mixer.window = 128;
        for (int layer = 0; layer < c.layers; layer++)
            c.layer[layer].type = (layer + 1) % cases[i].full_every == 0;
        lks_config_group_layers(&c, 1);
        if (c.n_cache_groups != cases[i].groups || c.page_layers != cases[i].page_layers)
            fail_msg("%s: %d groups of %d", cases[i].name, c.n_cache_groups, c.page_layers);
        assert_true(c.n_cache_groups == 1 || c.cache_groups[0].window == 0);
        check_places(&c);
    }
}

/* The elements of keys that a rank's pool gives a sequence, once its windows have been freed. */
static int64_t held_for(const lks_config *c, int ranks, int tokens)
{
    const lks_shard shard = lks_shard_plan(c, 0, ranks);
    int64_t held = 0;

    for (int group = 0; group < c->n_cache_groups; group++)
        held += c->cache_groups[group].window ? c->cache_groups[group].window : tokens;
    return held * c->page_layers * lks_shard_place_width(c, &shard);
}

static void layers_of_two_widths_waste_no_room_in_a_page(void **state)
{
    static const struct {
        int ranks, groups;
        int local, global; /* a rank's elements of keys for a token in one layer */
    } cases[] = {{1, 11, 16 * 256, 4 * 512}, {4, 11, 4 * 256, 512}, {8, 6, 2 * 256, 512}};
    lks_config c = must_load(*state, GEMMA4_31B, "");

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_config_group_layers(&c, cases[i].ranks);
        check_places(&c);
        assert_int_equal(c.n_cache_groups, cases[i].groups);
        assert_int_equal(held_for(&c, cases[i].ranks, 32768),
                         50 * 1024 * cases[i].local + 10 * 32768 * cases[i].global);
    }
}

/* Google's config for the 4B model names little but these. */
static void a_wrapped_gemma3_takes_the_defaults_of_transformers(void **state)
{
    const lks_config c = must_load(
        *state,
        "'model_type':'gemma3','eos_token_id':[1,106],'torch_dtype':'bfloat16','text_config':{"
        "'hidden_size':2560,'num_hidden_layers':34,'sliding_window':1024,"
        "'rope_scaling':{'rope_type':'linear','factor':8}}",
        "");
    const lks_mixer *local = &lks_type_of(&c, 33)->mixer, *global = &lks_type_of(&c, 29)->mixer;

    assert_true(c.vocab == 262208 && c.max_positions == 131072 && c.n_eos == 2);
    assert_true(c.dtype == LKS_BF16 && (c.features & LKS_TIED_HEAD) && c.logit_cap == 0);
    assert_true(local->heads == 8 && local->kv_heads == 4 && local->head_dim == 256);
    assert_true(local->scale == 1.0f / 16 && local->window == 1024 && global->window == 0);
    assert_true(c.ropes[local->rope].theta == 1e4 && c.ropes[local->rope].factor == 1);
    assert_true(c.ropes[global->rope].theta == 1e6 && c.ropes[global->rope].factor == 8);
}

static void a_wrapper_may_have_settings_at_either_level(void **state)
{
    static const struct {
        const char *outer, *inner;
        bool tied, quantised;
    } cases[] = {
        {"'x':0", "'x':0", false, false},
        {"'tie_word_embeddings':true", "'tie_word_embeddings':false", true, false},
        {"'tie_word_embeddings':false", "'tie_word_embeddings':true", true, false},
        {"'quantization_config':{'quant_method':'fp8'}", "'x':0", false, true},
        {"'quantization_config':null", "'quantization_config':{'quant_method':'fp8'}", false, true},
    };

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        char *fields = lks_format("'model_type':'mistral3',%s,'text_config':{" AS("Mistral") ",%s}",
                                  cases[i].outer, cases[i].inner);
        const lks_config c = must_load(*state, fields, "");

        if (!!(c.features & LKS_TIED_HEAD) != cases[i].tied ||
            !!c.quantization.method != cases[i].quantised)
            fail_msg("%s", fields);
        free(fields);
    }
}

static void phi3_small_has_its_published_pattern(void **state)
{
    const lks_config c = must_load(*state, PHI3_SMALL, "");
    const lks_mixer *sparse = &lks_type_of(&c, 0)->mixer;

    assert_true(c.features & LKS_QKV_BIAS);
    assert_true(c.ropes[0].theta == 1e6 && c.types[0].mixer.scale == 1.0f / 128);
    assert_true(sparse->sparsity.heads_per_offset == 1 && sparse->sparsity.offset_step == 1);
    assert_true(sparse->sparsity.block && !lks_type_of(&c, 1)->mixer.sparsity.block);
    assert_int_equal(c.n_cache_groups, 1);

    /* Far back, a query head sees one block in 8, and a KV head's four see half between them. */
    const lks_attention_work near = lks_count_attention(sparse, 4095, 4096);
    const lks_attention_work far = lks_count_attention(sparse, 4095 + 800, 4096 + 800);
    assert_true(far.pairs - near.pairs == 100 && far.keys - near.keys == 400);
    assert_int_equal(c.n_unused, 91);
    assert_memory_equal(c.unused_ids,
                        ((int32_t[]){100256, 100258, 100259, 100260, 100264, 100265, 100267}),
                        7 * sizeof(int32_t));
}

static void a_null_truncate_is_false_as_in_transformers(void **state)
{
#define YARN LLAMA ",'max_position_embeddings':4096,'rope_scaling':{'type':'yarn','factor':4"
    const lks_config absent = must_load(*state, YARN "}", "");
    const lks_config null = must_load(*state, YARN ",'truncate':null}", "");
#undef YARN

    assert_true(absent.ropes[0].ramp_end == ceil(null.ropes[0].ramp_end));
    assert_true(absent.ropes[0].ramp_end > null.ropes[0].ramp_end);
}

static void longrope_turns_long_past_the_original_context(void **state)
{
    static const char *const spellings[] = {LONGROPE "'rope_type':'longrope'}",
                                            LONGROPE "'type':'su'}", LONGROPE "'type':'yarn'}"};

    for (size_t i = 0; i < LKS_COUNT(spellings); i++) {
        lks_config c = must_load(*state, spellings[i], "");

        lks_config_fit_rope(&c, 4096);
        assert_true(lks_rope_frequency(c.ropes, 0) == 1);
        lks_config_fit_rope(&c, 4097);
        assert_true(lks_rope_frequency(c.ropes, 0) == 0.25f);
        assert_true(fabs(c.ropes[0].amplitudes[1] - sqrt(1 + 5.0 / 12)) < 1e-12);
    }
}

/* The slopes of 8 heads, and then every other one of those for 16. */
static void alibi_slopes_suit_any_head_count(void **state)
{
    static const float exponents[12] = {1, 2, 3, 4, 5, 6, 7, 8, 0.5f, 1.5f, 2.5f, 3.5f};

    (void)state;
    for (int head = 0; head < 12; head++)
        assert_true(fabsf(log2f(lks_alibi_slope(head, 12)) + exponents[head]) < 1e-6f);
    assert_true(lks_alibi_slope(0, 1) == 0x1p-8f && lks_alibi_slope(31, 32) == 0x1p-8f);
}

static void generation_config_adds_eos_ids_and_defaults(void **state)
{
    const lks_config c = must_load(*state, LLAMA ",'eos_token_id':2",
                                   "'eos_token_id':[9,2,-1,32000,8],'temperature':0.6,'top_p':0.9,'"
                                   "top_k':-1,'min_p':null,'repetition_penalty':1.1");

    assert_int_equal(c.n_eos, 3);
    assert_memory_equal(c.eos_ids, ((int32_t[]){2, 9, 8}), 3 * sizeof(int32_t));
    assert_true(c.sampling.params.temperature == 0.6f && c.sampling.params.top_p == 0.9f);
    assert_true(c.sampling.params.top_k == 0 && c.sampling.params.min_p == 0);
    assert_true(c.sampling.params.repetition_penalty == 1.1f);
}

static void the_family_goes_by_model_type(void **state)
{
    static const struct {
        const char *name, *fields, *architecture;
        int heads, kv_heads, head_dim;
    } cases[] = {
        {"a wrapped class", AS("FSDPLlama") ",'model_type':'llama'", "LlamaForCausalLM", 32, 32,
         128},
        {"another family's class", LLAMA ",'model_type':'mistral'", "MistralForCausalLM", 32, 8,
         128},
        {"a null is not the family's default", AS("Mistral") ",'num_key_value_heads':null",
         "MistralForCausalLM", 32, 32, 128},
        {"code that transformers has too", AS("Phi3") ",'auto_map':{'AutoModelForCausalLM':'m.P'}",
         "Phi3ForCausalLM", 32, 32, 128},
        {"Qwen3's own head size", AS("Qwen3") ",'hidden_size':2048", "Qwen3ForCausalLM", 32, 32,
         128},
        {"a base model, and an alias",
         GPT2 ",'architectures':['GPT2Model'],'num_attention_heads':6", "GPT2LMHeadModel", 6, 6,
         128},
    };

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const lks_config c = must_load(*state, cases[i].fields, "");

        if (strcmp(c.architecture, cases[i].architecture) != 0 ||
            c.types[0].mixer.heads != cases[i].heads ||
            c.types[0].mixer.kv_heads != cases[i].kv_heads ||
            c.types[0].mixer.head_dim != cases[i].head_dim)
            fail_msg("%s", cases[i].name);
    }
}

static void an_override_of_rope_wins_wherever_the_file_has_the_setting(void **state)
{
    static const struct {
        const char *name, *fields, *overrides;
        double theta, factor;
    } cases[] = {
        {"the old name over the new", LLAMA ",'rope_parameters':{'rope_theta':9," LLAMA3 "}",
         "'rope_scaling':{'type':'linear','factor':2}", 9, 2},
        {"the new name over the old", LLAMA ",'rope_theta':7,'rope_scaling':{" LLAMA3 "}",
         "'rope_parameters':{'rope_type':'linear','factor':2,'rope_theta':9}", 9, 2},
        {"theta alone", LLAMA ",'rope_parameters':{'rope_theta':9," LLAMA3 "}", "'rope_theta':7", 7,
         8},
        {"inside a wrapper", "'model_type':'mistral3','text_config':{" AS("Mistral") "}",
         "'text_config':{'rope_theta':7}", 7, 1},
        {"no scaling", LLAMA ",'rope_parameters':{'rope_theta':9," LLAMA3 "}",
         "'rope_scaling':null", 9, 1},
    };

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        char *overrides = make_object(cases[i].overrides);
        lks_error err = {.message = "wrong values"};
        lks_config c;

        write_object(*state, "config.json", cases[i].fields);
        if (lks_config_load_with(*state, overrides, &c, &err) != LKS_OK ||
            c.ropes[0].theta != cases[i].theta || c.ropes[0].factor != cases[i].factor)
            fail_msg("%s: %s", cases[i].name, err.message);
        free(overrides);
    }
}

static void suppressed_tokens_are_those_of_transformers(void **state)
{
    const lks_config c = must_load(*state, LLAMA ",'eos_token_id':2",
                                   "'suppress_tokens':[5,32000],'begin_suppress_tokens':[2],"
                                   "'bad_words_ids':[[7],[2],[8,9]]");

    assert_true(c.n_suppressed == 2 && c.suppressed_ids[0] == 5 && c.suppressed_ids[1] == 7);
    assert_true(c.n_first_suppressed == 1 && c.first_suppressed_ids[0] == 2);
}

static void refusals_name_the_cause(void **state)
{
    static const struct {
        const char *model, *generation, *message;
    } cases[] = {
        {"", "", "neither architectures nor model_type"},
        {LLAMA ",", "", "config.json is not valid JSON: line 1"},
        {"'architectures':['MambaForCausalLM']", "",
         "MambaForCausalLM is not supported; these are: llama (LlamaForCausalLM), mistral"},
        {LLAMA ",'model_type':'granite'", "", "model_type granite is not supported"},
        {AS("Own") ",'model_type':'llama','auto_map':{'AutoModelForCausalLM':'own.Own'}", "",
         "OwnForCausalLM is the checkpoint's own code"},
        {LLAMA ",'per_layer_config':{'1':{'rms_norm_eps':1}}", "", "per_layer_config"},
        {LLAMA ",'transformers_weights':'new.safetensors'", "", "names new.safetensors"},
        {LLAMA ",'dual_chunk_attention_config':{'local_size':8}", "", "chunk_size is missing"},
        {LLAMA ",'rope_parameters':{'rope_theta':1e6},'rope_scaling':{" LLAMA3 "}", "",
         "rope_theta would be lost: move the fields of rope_scaling into rope_parameters"},
        {LLAMA ",'rope_parameters':{" LLAMA3 "},'rope_scaling':{" LLAMA3 ",'factor':4}", "",
         "factor would be lost"},
        {LLAMA ",'rope_theta':7,'rope_parameters':{'rope_theta':9}", "",
         "rope_theta is 7, but 9 in rope_parameters"},
        {LLAMA ",'original_max_position_embeddings':64,'rope_scaling':{" LLAMA3 "}", "",
         "is 64, but 8192 in rope_scaling"},
        {LLAMA ",'rope_parameters':{'rope_type':'default','type':'yarn','factor':4}", "",
         "type is \"yarn\" but its rope_type is \"default\""},
        {LLAMA ",'rope_scaling':{'factor':4}", "", "no rope_type that uses one"},
        {LLAMA ",'rope_scaling':{'rope_type':'axial'}", "", "RoPE type \"axial\""},
        {LLAMA, "'do_sample':'false'", "do_sample must be true or false"},
        {LLAMA, "'suppress_tokens':['a']", "suppress_tokens holds something"},
        {LLAMA, "'bad_words_ids':[5]", "bad_words_ids must hold lists"},
        {GPT2 ",'architectures':['GPT2ForTokenClassification']", "", "GPT2ForTokenClassification"},
        {LLAMA ",'quantization_config':{'quant_method':'hqq'}", "", "hqq\" is not supported"},
        {LLAMA ",'quantization':{'bits':4}", "", "quantised"},
        {LLAMA ",'dtype':'float8_e4m3fn'", "", "dtype float8_e4m3fn"},
        {LLAMA ",'hidden_act':'relu'", "", "hidden_act \"relu\""},
        {GPT2 ",'activation_function':'gelu'", "", "activation_function \"gelu\""},
        {GPT2 ",'scale_attn_weights':false", "", "scale_attn_weights = false"},
        {GPT2 ",'scale_attn_by_inverse_layer_idx':true", "", "inverse_layer_idx = true"},
        {GPT2 ",'n_positions':null", "", "n_positions is missing"},
        {GPT2 ",'n_head':7", "", "(768) is not a multiple of n_head (7)"},
        {LLAMA ",'head_dim':32", "", "head size 32"},
        {LLAMA ",'num_key_value_heads':5", "", "not a multiple of num_key_value_heads (5)"},
        {LLAMA ",'num_key_value_heads':0", "", "num_key_value_heads is 0"},
        {LLAMA ",'hidden_size':32768", "", "hidden_size is 32768, but must be from 1 to 16384"},
        {LLAMA ",'hidden_size':4100", "", "multiple of 16"},
        {LLAMA ",'hidden_size':'4096'", "", "hidden_size must be a number"},
        {LLAMA ",'vocab_size':100000000000000000000000", "", "vocab_size is 1e+23"},
        {LLAMA ",'num_hidden_layers':2.5", "", "must be an integer"},
        {LLAMA ",'mlp_bias':'yes'", "", "mlp_bias must be true or false"},
        {LLAMA ",'rope_scaling':{'type':'dynamic','factor':2}", "", "RoPE type \"dynamic\""},
        {LLAMA ",'rope_scaling':{'type':'linear'}", "", "has no factor"},
        {LLAMA ",'rope_scaling':{" LLAMA3 ",'low_freq_factor':4}", "", "above low_freq_factor"},
        {LLAMA ",'rope_scaling':8", "", "must be objects"},
        {LLAMA ",'rope_parameters':{'full_attention':{}}", "", "by layer type"},
        {LLAMA ",'partial_rotary_factor':0.5", "", "partial_rotary_factor 0.5"},
        {AS("Phi3") ",'partial_rotary_factor':0.3", "", "rotates 38 of a head's values"},
        {LONGROPE "'type':'su','long_factor':[1,2]}", "", "long_factor must be a list of 8"},
        {LONGROPE "'type':'su','short_factor':[1,1,1,1,1,1,1,0]}", "", "short_factor must be"},
        {LLAMA ",'rope_scaling':{'type':'yarn','factor':4}", "", "no original_max_position"},
        {AS("Qwen2") TWO_LAYERS("sliding", "full"), "", "no sliding_window is in force"},
        {AS("Phi3") ",'sliding_window':9" TWO_LAYERS("sliding", "full"), "", "in every layer"},
        {AS("Mistral") TWO_LAYERS("sliding", "linear"), "", "layer_types[1] is neither"},
        {AS("Mistral") ",'layer_types':['full_attention']", "", "must list each of the"},
        {AS("Mistral") ",'sliding_window':0", "", "sliding_window is 0"},
        {AS("Bloom") ",'apply_residual_connection_post_layernorm':true", "",
         "post_layernorm = true"},
        {AS("Phi3Small") ",'ff_intermediate_size':64,'gegelu_limit':20", "",
         "blocksparse_block_size is missing"},
        {PHI3_SMALL ",'blocksparse_block_size':24", "", "is 24, but must be a multiple of 16"},
        {"'model_type':'gemma4'", "", "needs a text_config"},
        {"'model_type':'gemma3n','text_config':{}", "", "model_type gemma3n is not supported"},
        {"'model_type':'mistral3','text_config':{'model_type':'mistral4'}", "", "mistral4 is not"},
        {"'model_type':'gemma3','architectures':['Gemma3ForSequenceClassification'],'text_config':{"
         "}",
         "", "does not generate text"},
        {AS("Ministral3"), "", "no llama_4_scaling_beta"},
        {GEMMA3 ",'attn_logit_softcapping':50", "", "attn_logit_softcapping is not"},
        {GEMMA3 ",'use_bidirectional_attention':true", "", "use_bidirectional_attention = true"},
        {GEMMA3 ",'rope_parameters':{'rope_theta':9}", "",
         "just the objects sliding_attention and"},
        {GEMMA3 ",'rope_theta':7,'rope_parameters':{'full_attention':{'rope_theta':9}}", "",
         "RoPE of full_attention: rope_theta is 7, but 9"},
        {GEMMA4 ",'hidden_size_per_layer_input':256", "", "E2B and E4B"},
        {GEMMA4 ",'num_kv_shared_layers':2", "", "num_kv_shared_layers is 2"},
        {GEMMA4 ",'use_bidirectional_attention':'all'", "", "\"all\" is not supported"},
        {GEMMA4 ",'rope_scaling':{'factor':2}", "", "set it in rope_parameters.full_attention"},
        {GEMMA4 ",'global_head_dim':384", "", "head size 384"},
        {GEMMA4 ",'enable_moe_block':true", "", "num_experts is missing"},
        {GEMMA4_31B ",'num_global_key_value_heads':5", "", "num_global_key_value_heads (5)"},
        {GEMMA4 ",'per_layer_config':{'05':{'head_dim':512}}", "", "layer 11 differs"},
        {GEMMA4 ",'per_layer_config':{'30':{}}", "", "\"30\" is not a layer's number"},
        {GEMMA4 ",'per_layer_config':{'0':{'rms_norm_eps':1}}", "", "layer 0 may set only"},
        {PHI3_SMALL ",'blocksparse_vert_stride':null", "", "vert_stride must be a number"},
        {PHI3_SMALL ",'dummy_token_indices':[1,100352]", "", "dummy_token_indices[1]"},
        {PHI3_SMALL ",'hidden_act':'silu'", "", "gegelu is"},
        {LLAMA, "'eos_token_id':'</s>'", "generation_config.json: eos_token_id"},
        {LLAMA, "'top_p':1.5", "generation_config.json: top_p is 1.5"},
    };

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_config config;
        lks_error err = {.message = "no error"};

        if (load(*state, cases[i].model, cases[i].generation, &config, &err) == LKS_OK ||
            !strstr(err.message, cases[i].message))
            fail_msg("want \"%s\", got \"%s\"", cases[i].message, err.message);
    }
}

/* From transformers' LlamaRotaryEmbedding for Llama 3.1, at position 20,000. */
static void rope_table_rounds_as_transformers_does(void **state)
{
    enum { POSITION = 20000, DIM = 128 };
    static const struct {
        const char *name;
        int pair;
        float cosine, sine;
    } cases[] = {
        {"fastest", 0, 0.81319970f, 0.58198476f},
        {"short wave", 1, 0.99897754f, 0.04520963f},
        {"another short wave", 9, 0.55210406f, -0.83377522f},
        {"last kept", 28, 0.17285682f, 0.98494697f},
        {"first blended", 29, 0.79554856f, -0.60588980f},
        {"blended", 32, -0.47824362f, -0.87822723f},
        {"last blended", 34, -0.90956378f, -0.41556439f},
        {"first slowed", 35, -0.33390766f, 0.94260579f},
        {"slowest", 63, 0.99998116f, 0.00613781f},
    };
    const lks_config c =
        must_load(*state, LLAMA ",'rope_theta':5e5,'rope_scaling':{" LLAMA3 "}", "");
    float *table = lks_alloc(POSITION + 1, DIM * sizeof *table), row[DIM];

    lks_rope_table(c.ropes, POSITION + 1, table);
    memcpy(row, table + (size_t)POSITION * DIM, sizeof row);
    free(table);
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const float cosine = row[cases[i].pair], sine = row[DIM / 2 + cases[i].pair];

        if (fabsf(cosine - cases[i].cosine) > 2e-7f || fabsf(sine - cases[i].sine) > 2e-7f)
            fail_msg("%s: got %.8f, %.8f", cases[i].name, cosine, sine);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(omitted_settings_take_the_defaults_of_transformers),
        cmocka_unit_test(both_generations_of_config_are_read),
        cmocka_unit_test(layers_are_dealt_into_groups_of_one_size),
        cmocka_unit_test(layers_of_two_widths_waste_no_room_in_a_page),
        cmocka_unit_test(a_wrapped_gemma3_takes_the_defaults_of_transformers),
        cmocka_unit_test(a_wrapper_may_have_settings_at_either_level),
        cmocka_unit_test(windows_are_read_as_transformers_reads_them),
        cmocka_unit_test(phi3_small_has_its_published_pattern),
        cmocka_unit_test(a_null_truncate_is_false_as_in_transformers),
        cmocka_unit_test(longrope_turns_long_past_the_original_context),
        cmocka_unit_test(alibi_slopes_suit_any_head_count),
        cmocka_unit_test(generation_config_adds_eos_ids_and_defaults),
        cmocka_unit_test(the_family_goes_by_model_type),
        cmocka_unit_test(an_override_of_rope_wins_wherever_the_file_has_the_setting),
        cmocka_unit_test(suppressed_tokens_are_those_of_transformers),
        cmocka_unit_test(refusals_name_the_cause),
        cmocka_unit_test(rope_table_rounds_as_transformers_does),
    };

    return cmocka_run_group_tests(tests, folder_create, folder_remove);
}
