/* The shard plan, and weights read from a checkpoint in which each element names its own place. */
#include <stdio.h>
#include <string.h>

#include "model/identity.h"
#include "tests/model/folder.h"

enum { HIDDEN = 192, HEADS = 3, HEAD_DIM = 64, FFN = 100, VOCAB = 2100, POSITIONS = 40 };

static lks_config llama_8b(void)
{
    lks_config config = {
        .features = LKS_GATED_FFN | LKS_ROTARY,
        .layers = 32,
        .hidden = 4096,
        .vocab = 128256,
        .n_types = 1,
        .types = {{.mixer = {.heads = 32, .kv_heads = 8, .head_dim = 128}, .ffn.width = 14336}},
    };

    lks_config_group_layers(&config, 1);
    return config;
}

static void plans_match_hand_worked_ones(void **state)
{
    static const struct {
        const char *name;
        int heads, kv_heads, rank, ranks;
        int want[5]; /* first_q_head, q_heads, first_kv_head, kv_heads, phase */
    } cases[] = {
        {"one rank", 32, 8, 0, 1, {0, 32, 0, 8, 0}},
        {"32 heads, first of 3", 32, 8, 0, 3, {0, 8, 0, 2, 0}},
        {"32 heads, last of 3", 32, 8, 2, 3, {20, 12, 5, 3, 0}},
        {"9 heads, first of 2", 9, 3, 0, 2, {0, 4, 0, 2, 0}},
        {"9 heads, second of 2 shares a KV head", 9, 3, 1, 2, {4, 5, 1, 2, 1}},
        {"52 heads, middle of 3", 52, 4, 1, 3, {13, 19, 1, 2, 0}},
        {"a rank with no head", 3, 1, 3, 8, {1, 0, 0, 0, 1}},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_config config = llama_8b();

        config.types[0].mixer.heads = cases[i].heads;
        config.types[0].mixer.kv_heads = cases[i].kv_heads;
        const lks_layer_shard s = lks_shard_plan(&config, cases[i].rank, cases[i].ranks).types[0];
        const int got[] = {s.first_q_head, s.q_heads, s.first_kv_head, s.kv_heads, s.phase};
        if (memcmp(got, cases[i].want, sizeof got) != 0)
            fail_msg("%s: got %d %d %d %d %d", cases[i].name, got[0], got[1], got[2], got[3],
                     got[4]);
    }
}

/* The promise rests on this: a leaf holds the same columns on any number of ranks. */
static void check_tiling(const lks_config *config, int ranks)
{
    const lks_layer_shard whole = lks_shard_plan(config, 0, 1).types[0];
    const lks_mixer *mixer = &config->types[0].mixer;
    const int ffn = config->types[0].ffn.width;
    int leaf = 0, tokens = 0;

    for (int rank = 0; rank < ranks; rank++) {
        const lks_shard s = lks_shard_plan(config, rank, ranks);
        const lks_layer_shard *part = &s.types[0];

        assert_int_equal(s.first_leaf, leaf);
        for (int i = 0; i <= s.n_leaves; i++) {
            assert_int_equal(part->first_q_head * mixer->head_dim + part->attention_bounds[i],
                             whole.attention_bounds[leaf + i]);
            assert_int_equal(part->first_ffn + part->ffn_bounds[i], whole.ffn_bounds[leaf + i]);
        }
        for (int h = 0; h < part->q_heads; h++) {
            assert_in_range((part->phase + h) / part->group, 0, part->kv_heads - 1);
            assert_int_equal(part->first_kv_head + (part->phase + h) / part->group,
                             (part->first_q_head + h) * mixer->kv_heads / mixer->heads);
        }
        assert_int_equal(s.shard_tokens % LKS_VOCAB_BLOCK, 0);
        assert_true(s.n_tokens == 0 || s.first_token == tokens);
        leaf += s.n_leaves;
        tokens += s.n_tokens;
    }
    assert_int_equal(leaf, LKS_LEAVES);
    assert_int_equal(tokens, config->vocab);
    assert_int_equal(whole.q_heads, mixer->heads);
    assert_in_range(whole.ffn, ffn, ffn + LKS_FFN_TILE - 1);
}

static void ranks_tile_the_model(void **state)
{
    lks_config config = llama_8b();
    lks_mixer *mixer = &config.types[0].mixer;

    (void)state;
    for (mixer->kv_heads = 1; mixer->kv_heads <= 13; mixer->kv_heads++) {
        for (int group = 1; group <= 8; group++) {
            mixer->heads = mixer->kv_heads * group;
            config.types[0].ffn.width = 37 * mixer->heads;
            config.vocab = 1009 * mixer->heads;
            for (int ranks = 1; ranks <= LKS_MAX_RANKS; ranks++)
                check_tiling(&config, ranks);
        }
    }
}

static void sizes_are_those_of_llama_8b(void **state)
{
    const uint64_t parameters = 8030261248, norms = 65 * 4096ULL;
    const lks_config config = llama_8b();
    const lks_shard whole = lks_shard_plan(&config, 0, 1);
    uint64_t elements[2] = {0}; /* of matrices, and in FP32 */

    (void)state;
    for (int layer = 0; layer < config.layers; layer++) {
        for (int kind = layer ? LKS_FIRST_LAYER_WEIGHT : 0; kind < LKS_WEIGHT_KINDS; kind++) {
            const lks_weight w = lks_shard_weight(&config, NULL, &whole, kind, layer);

            elements[w.fp32] += (uint64_t)w.rows * w.columns;
        }
    }
    assert_int_equal(elements[false], parameters - norms);
    assert_int_equal(elements[true], norms);
    assert_int_equal(lks_shard_token_bytes(&config, &whole, LKS_BF16), 128 << 10);
}

static void each_layer_has_the_shapes_of_its_type(void **state)
{
    lks_config config = llama_8b();

    (void)state;
    config.types[config.n_types++] =
        (lks_layer_type){.mixer = {.heads = 8, .kv_heads = 2, .head_dim = 256}, .ffn.width = 1024};
    config.layer[5].type = 1;

    const lks_shard half = lks_shard_plan(&config, 1, 2);
    assert_int_equal(lks_shard_weight(&config, NULL, &half, LKS_W_QKV, 4).rows, (16 + 8) * 128);
    assert_int_equal(lks_shard_weight(&config, NULL, &half, LKS_W_QKV, 5).rows, (4 + 2) * 256);
    assert_int_equal(lks_shard_weight(&config, NULL, &half, LKS_W_DOWN, 4).columns, 7168);
    assert_int_equal(lks_shard_weight(&config, NULL, &half, LKS_W_DOWN, 5).columns, 512);
}

typedef struct {
    const char *name;
    int rows, columns; /* 0 columns for a vector */
} stored_tensor;

static const stored_tensor gpt2_tensors[] = {
    {"h.0.attn.c_attn.weight", HIDDEN, 3 * HIDDEN},
    {"h.0.mlp.c_proj.weight", FFN, HIDDEN},
    {"wte.weight", VOCAB, HIDDEN},
    {"wpe.weight", POSITIONS, HIDDEN},
    {"ln_f.weight", HIDDEN, 0},
    {"ln_f.bias", HIDDEN, 0},
    {"h.0.ln_1.weight", HIDDEN, 0},
    {"h.0.ln_1.bias", HIDDEN, 0},
    {"h.0.ln_2.weight", HIDDEN, 0},
    {"h.0.ln_2.bias", HIDDEN, 0},
    {"h.0.attn.c_attn.bias", 3 * HIDDEN, 0},
    {"h.0.attn.c_proj.weight", HIDDEN, HIDDEN},
    {"h.0.attn.c_proj.bias", HIDDEN, 0},
    {"h.0.mlp.c_fc.weight", HIDDEN, FFN},
    {"h.0.mlp.c_fc.bias", FFN, 0},
    {"h.0.mlp.c_proj.bias", HIDDEN, 0},
    {0},
};

static const stored_tensor llama_tensors[] = {
    {"layers.0.mlp.gate_proj.weight", FFN, HIDDEN},
    {"layers.0.mlp.up_proj.weight", FFN, HIDDEN},
    {"layers.0.mlp.down_proj.weight", HIDDEN, FFN},
    {"embed_tokens.weight", VOCAB, HIDDEN},
    {"norm.weight", HIDDEN, 0},
    {"layers.0.input_layernorm.weight", HIDDEN, 0},
    {"layers.0.post_attention_layernorm.weight", HIDDEN, 0},
    {"layers.0.self_attn.q_proj.weight", HIDDEN, HIDDEN},
    {"layers.0.self_attn.k_proj.weight", HIDDEN, HIDDEN},
    {"layers.0.self_attn.v_proj.weight", HIDDEN, HIDDEN},
    {"layers.0.self_attn.o_proj.weight", HIDDEN, HIDDEN},
    {0},
};

/* Element i of the file's data is i + base, which a float holds exactly. */
static void write_counting(const char *dir, const stored_tensor *tensors, int base)
{
    lks_buf header = {0}, file = {0};
    int count = 0;

    for (const stored_tensor *t = tensors; t->name; t++) {
        const int end = count + t->rows * LKS_MAX(t->columns, 1);

        lks_buf_printf(&header, "%c\"%s\":{\"dtype\":\"F32\",\"shape\":[%d", count ? ',' : '{',
                       t->name, t->rows);
        if (t->columns)
            lks_buf_printf(&header, ",%d", t->columns);
        lks_buf_printf(&header, "],\"data_offsets\":[%d,%d]}", 4 * count, 4 * end);
        count = end;
    }
    lks_buf_puts(&header, header.size % 2 ? "} " : "}"); /* The data starts at an odd offset. */
    lks_buf_add(&file, &(uint64_t){header.size}, sizeof(uint64_t));
    lks_buf_add(&file, header.data, header.size);
    for (int i = 0; i < count; i++)
        lks_buf_add(&file, &(float){(float)(i + base)}, sizeof(float));
    folder_write(dir, "model.safetensors", file.data, file.size);
    lks_buf_free(&header);
    lks_buf_free(&file);
}

static lks_checkpoint *open_counting(const char *dir, const stored_tensor *tensors, int base,
                                     lks_config *config)
{
    char *json = lks_format("{\"model_type\":\"%s\",\"num_hidden_layers\":1,\"hidden_size\":%d,"
                            "\"num_attention_heads\":%d,\"intermediate_size\":%d,\"n_inner\":%d,"
                            "\"vocab_size\":%d,\"n_positions\":%d,\"tie_word_embeddings\":true}",
                            tensors == gpt2_tensors ? "gpt2" : "llama", HIDDEN, HEADS, FFN, FFN,
                            VOCAB, POSITIONS);
    lks_checkpoint *checkpoint = NULL;
    lks_error err;

    folder_write(dir, "config.json", json, strlen(json));
    free(json);
    write_counting(dir, tensors, base);
    if (lks_config_load(dir, config, &err) || lks_checkpoint_open(dir, config, &checkpoint, &err))
        fail_msg("%s", err.message);
    return checkpoint;
}

/* Each gives 1 + the element's place in the file, or 0 for padding. */
static int fused_transposed_qkv(const lks_shard *s, int row, int column)
{
    const int part = s->types[0].q_heads * HEAD_DIM;

    return 1 + column * 3 * HIDDEN + row / part * HIDDEN + s->types[0].first_q_head * HEAD_DIM +
           row % part;
}

static int transposed_down(const lks_shard *s, int row, int column)
{
    const int unit = s->types[0].first_ffn + column;

    return unit < FFN ? 1 + 3 * HIDDEN * HIDDEN + unit * HIDDEN + row : 0;
}

static int gate_and_up(const lks_shard *s, int row, int column)
{
    const int run = row / LKS_GATE_RUN;
    const int unit = s->types[0].first_ffn + run / 2 * LKS_GATE_RUN + row % LKS_GATE_RUN;

    return unit < FFN ? 1 + (run % 2 * FFN + unit) * HIDDEN + column : 0;
}

static int plain_down(const lks_shard *s, int row, int column)
{
    const int unit = s->types[0].first_ffn + column;

    return unit < FFN ? 1 + 2 * FFN * HIDDEN + row * FFN + unit : 0;
}

static int embedding(const lks_shard *s, int row, int column)
{
    return 1 + (3 * FFN + s->first_token + row) * HIDDEN + column;
}

typedef int place(const lks_shard *s, int row, int column);

/* Returns the digest. */
static uint64_t read_rows(const lks_checkpoint *checkpoint, const lks_weight *w, int first,
                          int rows, lks_dtype dtype, void *out)
{
    uint64_t digest = 0;
    lks_error err;

    assert_int_equal(lks_weight_read(checkpoint, w, first, rows, dtype, out, &digest, &err),
                     LKS_OK);
    return digest;
}

/* Reads in steps that cut across runs and tiles, into buffers that hold rubbish. */
static int count_wrong(const lks_checkpoint *checkpoint, const lks_weight *w, const lks_shard *s,
                       place *want)
{
    enum { STEP = 37 };
    static float wide[STEP * HIDDEN];
    static uint16_t narrow[STEP * HIDDEN], narrowed[STEP * HIDDEN];
    int wrong = 0;

    for (int first = 0; first < w->rows; first += STEP) {
        const int rows = LKS_MIN(STEP, w->rows - first), count = rows * w->columns;

        memset(wide, 0xff, sizeof wide);
        memset(narrow, 0xff, sizeof narrow);
        read_rows(checkpoint, w, first, rows, LKS_F32, wide);
        read_rows(checkpoint, w, first, rows, LKS_BF16, narrow);
        lks_convert(narrowed, LKS_BF16, wide, LKS_F32, count);
        for (int i = 0; i < count; i++)
            wrong += wide[i] != (float)want(s, first + i / w->columns, i % w->columns) ||
                     narrow[i] != narrowed[i];
    }
    return wrong;
}

static void weights_hold_the_right_elements(void **state)
{
    static const struct {
        const char *name;
        const stored_tensor *tensors;
        place *want;
        lks_weight_kind kind;
        int elements; /* over all ranks, with the FFN padded to 128 */
    } cases[] = {
        {"fused, transposed QKV", gpt2_tensors, fused_transposed_qkv, LKS_W_QKV,
         3 * HIDDEN * HIDDEN},
        {"transposed, padded down", gpt2_tensors, transposed_down, LKS_W_DOWN, 128 * HIDDEN},
        {"gate and up in turns", llama_tensors, gate_and_up, LKS_W_UP, 256 * HIDDEN},
        {"padded down", llama_tensors, plain_down, LKS_W_DOWN, 128 * HIDDEN},
        {"embedding", llama_tensors, embedding, LKS_W_EMBEDDING, VOCAB * HIDDEN},
    };

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_config config;
        lks_checkpoint *checkpoint = open_counting(*state, cases[i].tensors, 1, &config);

        for (int ranks = 1; ranks <= LKS_MAX_RANKS; ranks++) {
            int elements = 0, wrong = 0;

            for (int rank = 0; rank < ranks; rank++) {
                const lks_shard s = lks_shard_plan(&config, rank, ranks);
                const lks_weight w = lks_shard_weight(&config, checkpoint, &s, cases[i].kind, 0);

                elements += w.rows * w.columns;
                wrong += count_wrong(checkpoint, &w, &s, cases[i].want);
            }
            if (wrong || elements != cases[i].elements)
                fail_msg("%s on %d ranks: %d of %d wrong", cases[i].name, ranks, wrong, elements);
        }
        lks_checkpoint_close(checkpoint);
    }
}

static uint64_t read_shard(const lks_config *config, const lks_checkpoint *checkpoint,
                           const lks_shard *shard, lks_dtype dtype)
{
    uint64_t digest = 0;

    for (lks_weight_kind kind = 0; kind < LKS_WEIGHT_KINDS; kind++) {
        const lks_weight w = lks_shard_weight(config, checkpoint, shard, kind, 0);
        float *rows = lks_alloc((size_t)w.rows * w.columns, sizeof *rows);
        const int some = w.rows / 3;

        digest += read_rows(checkpoint, &w, 0, some, dtype, rows);
        digest += read_rows(checkpoint, &w, some, w.rows - some, dtype, rows);
        free(rows);
    }
    return digest;
}

/* In place, as `cp` does it, so that an open mapping shows the change. */
static void flip_bit(const char *dir, long element)
{
    char *path = lks_format("%s/model.safetensors", dir);
    FILE *file = fopen(path, "r+b");
    uint64_t header;

    assert_int_equal(fread(&header, sizeof header, 1, file), 1);
    fseek(file, (long)(sizeof header + header + element * sizeof(float)), SEEK_SET);
    const int byte = fgetc(file);
    fseek(file, -1, SEEK_CUR);
    fputc(byte ^ 1, file);
    fclose(file);
    free(path);
}

static void a_digest_differs_just_where_a_changed_byte_was_loaded(void **state)
{
    static const struct {
        const char *name;
        const stored_tensor *tensors;
        int element;  /* -1 for none */
        bool for_all; /* else one rank holds it */
    } cases[] = {
        {"nothing, in GPT-2", gpt2_tensors, -1, false},
        {"nothing, in Llama", llama_tensors, -1, false},
        {"transposed Q", gpt2_tensors, 70, false},
        {"transposed down", gpt2_tensors, (3 * HIDDEN + FFN) * HIDDEN - 1, false},
        {"the last row of up", llama_tensors, 2 * FFN * HIDDEN - 1, false},
        {"a column of down", llama_tensors, 2 * FFN * HIDDEN + 64, false},
        {"the embedding", llama_tensors, (3 * FFN + VOCAB) * HIDDEN - 1, false},
        {"a norm", llama_tensors, (3 * FFN + VOCAB) * HIDDEN, true},
    };

    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_config config;
        lks_checkpoint *checkpoint = open_counting(*state, cases[i].tensors, 1, &config);
        lks_identity *identity = lks_identity_start(&config, checkpoint);
        lks_error err;

        lks_identity_get(identity);
        assert_int_equal(
            lks_checkpoint_reopen(*state, lks_identity_files(identity), &config, &checkpoint, &err),
            LKS_OK);
        if (cases[i].element >= 0)
            flip_bit(*state, cases[i].element);
        for (int ranks = 1; ranks <= LKS_MAX_RANKS; ranks++) {
            const int want = cases[i].for_all ? ranks : cases[i].element >= 0;
            int differ = 0;

            for (int rank = 0; rank < ranks; rank++) {
                const lks_shard s = lks_shard_plan(&config, rank, ranks);

                differ += read_shard(&config, checkpoint, &s, rank % 2 ? LKS_BF16 : LKS_F32) !=
                          lks_identity_digest(identity, &s);
            }
            if (differ != want)
                fail_msg("%s: %d of %d ranks differ", cases[i].name, differ, ranks);
        }
        lks_checkpoint_close(checkpoint);
        lks_identity_destroy(identity);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plans_match_hand_worked_ones),
        cmocka_unit_test(ranks_tile_the_model),
        cmocka_unit_test(sizes_are_those_of_llama_8b),
        cmocka_unit_test(each_layer_has_the_shapes_of_its_type),
        cmocka_unit_test(weights_hold_the_right_elements),
        cmocka_unit_test(a_digest_differs_just_where_a_changed_byte_was_loaded),
    };

    return cmocka_run_group_tests(tests, folder_create, folder_remove);
}
