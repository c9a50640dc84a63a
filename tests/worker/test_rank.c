/* One rank on the simulated GPU: its memory, its graphs, and what a step asks of the device. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tests/unit.h"
#include "tests/worker/simulated_gpu.h"
#include "worker/step/pipeline.h"

#define GIB (1UL << 30)

typedef struct {
    int layers, hidden, heads, kv_heads, ffn, vocab;
    const char *settings; /* more fields of config.json, each after a comma */
} sizes;

static const lks_sampler_params neutral = LKS_SAMPLER_DEFAULTS;

#define QUANTISED(method) ", \"quantization_config\": {\"quant_method\": \"" method "\"}"
#define EXPERTS(width)                                                                             \
    ", \"model_type\": \"qwen3_moe\", \"head_dim\": 128, \"num_experts\": 128, "                   \
    "\"num_experts_per_tok\": 8, \"moe_intermediate_size\": " #width

static const sizes tiny = {2, 128, 2, 1, 256, 300, ""},
                   tiny_experts = {1, 128, 2, 1, 256, 300, EXPERTS(16)},
                   llama_8b = {32, 4096, 32, 8, 14336, 128256, ""},
                   llama_70b = {80, 8192, 64, 8, 28672, 128256, ""},
                   fp8_70b = {80, 8192, 64, 8, 28672, 128256, QUANTISED("fp8")},
                   awq_70b = {80, 8192, 64, 8, 28672, 128256, QUANTISED("awq")},
                   qwen_30b = {48, 2048, 32, 4, 6144, 151936, EXPERTS(768)},
                   qwen_235b = {94, 4096, 64, 4, 12288, 151936, EXPERTS(1536)};

typedef struct {
    lks_collective host;
    lks_device_context context;
    lks_rank rank;
    lks_pipeline *pipeline;
    Lks__Wire__Loaded loaded;
    lks_error err;
} fixture;

static size_t free_before_group;

static void gather_alone(lks_collective *self, const void *send, void *receive, size_t bytes)
{
    (void)self;
    memmove(receive, send, bytes);
}

static lks_status load(fixture *f, const sizes *model, simulated_card card, Lks__Wire__Setup wire)
{
    char folder[] = "/tmp/lockstep-rank-XXXXXX";
    Lks__Wire__Model sent = LKS__WIRE__MODEL__INIT;
    lks_config config;

    assert_non_null(mkdtemp(folder));
    char *path = lks_format("%s/config.json", folder);
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fprintf(file,
            "{\"architectures\": [\"LlamaForCausalLM\"], \"num_hidden_layers\": %d, "
            "\"hidden_size\": %d, \"num_attention_heads\": %d, \"num_key_value_heads\": %d, "
            "\"intermediate_size\": %d, \"vocab_size\": %d %s}",
            model->layers, model->hidden, model->heads, model->kv_heads, model->ffn, model->vocab,
            model->settings);
    fclose(file);

    *f = (fixture){.host = {.ranks = 1, .all_gather = gather_alone},
                   .context = {.host = &f->host, .sharers = 1, .threads = 1}};
    f->context.free_before_group = free_before_group;
    simulated_gpu_card = card;
    assert_int_equal(simulated_gpu()->open(&(lks_device_options){0}, &f->context.dev, &f->err),
                     LKS_OK);
    assert_int_equal(lks_config_load(folder, &config, &f->err), LKS_OK);
    sent.config.data = lks_config_pack(&config, &sent.config.len);
    wire.model = &sent;
    wire.draft = wire.max_drafts ? &sent : NULL;
    wire.dummy_weights = wire.cuda = true;
    wire.dtype = LKS_BF16;
    wire.vocab = model->vocab;
    wire.page_size = 16;

    const lks_status rc = lks_rank_load(&f->rank, &f->context, &wire, &f->loaded, &f->err);
    unlink(path);
    rmdir(folder);
    free(path);
    free(sent.config.data);
    return rc;
}

static void start(fixture *f, const sizes *model, uint32_t max_len, uint32_t share_of_ranks)
{
    const Lks__Wire__Setup wire = {.max_model_len = max_len,
                                   .max_seqs = 12,
                                   .max_step_tokens = 64,
                                   .share_of_ranks = share_of_ranks,
                                   .gpu_memory_utilization = 0.9};
    Lks__Wire__Ready ready;

    assert_int_equal(load(f, model, (simulated_card){.total_bytes = GIB}, wire), LKS_OK);
    assert_int_equal(lks_rank_allocate(&f->rank, 12, &ready, &f->err), LKS_OK);
    assert_int_equal(ready.graphs, 10); /* 1, 2, 4, 8 and 12, masked and not */
    assert_int_equal(lks_pipeline_create(&f->rank, &f->pipeline, &f->err), LKS_OK);
}

static void stop(fixture *f)
{
    lks_pipeline_destroy(f->pipeline);
    lks_rank_free(&f->rank);
    lks_device_context_close(&f->context);
}

static Lks__Wire__Setup defaults(double fraction)
{
    return (Lks__Wire__Setup){.max_model_len = 131072,
                              .max_seqs = 1024,
                              .max_step_tokens = 8192,
                              .gpu_memory_utilization = fraction};
}

static void the_budget_goes_to_weights_and_pages(void **state)
{
    static const struct {
        const char *name;
        double fraction, others_gib; /* beside a context of half a GiB */
        double budget_gib, least_useful;
    } cases[] = {
        {"the defaults", 0.9, 0, 72, 0.95},
        {"the half that another program left", 0.45, 40, 36, 0.88},
        {"more than another program left", 0.9, 40, 40.5, 0.88},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const simulated_card card = {80 * GIB, (size_t)((cases[i].others_gib + 0.5) * GIB), GIB / 4,
                                     true, 0};
        Lks__Wire__Ready ready;
        size_t free_bytes, total_bytes;
        fixture f;

        assert_int_equal(load(&f, &llama_8b, card, defaults(cases[i].fraction)), LKS_OK);
        assert_int_equal(simulated_gpu_counts.tunings, 5);
        assert_int_equal(f.loaded.page_bytes, 16 * 131072);
        assert_in_range(f.loaded.step_weight_bytes, 15.005e9, 15.015e9);
        assert_int_equal(lks_rank_allocate(&f.rank, f.loaded.max_pages, &ready, &f.err), LKS_OK);

        f.context.dev->k->memory(f.context.dev, &free_bytes, &total_bytes);
        const double used = lks_gib(total_bytes - free_bytes) - cases[i].others_gib;
        const double useful = lks_gib(f.loaded.weight_bytes + f.rank.target.kv_pool.bytes);
        if (used > cases[i].budget_gib || useful < cases[i].least_useful * cases[i].budget_gib)
            fail_msg("%s: %.2f GiB used, %.2f of them useful", cases[i].name, used, useful);
        stop(&f);
    }
}

static void what_nccl_holds_counts_against_the_budget(void **state)
{
    const simulated_card card = {.total_bytes = 80 * GIB, .foreign_bytes = 4 * GIB, .idle = true};
    Lks__Wire__Ready ready;
    size_t free_bytes, total_bytes;
    fixture f;

    (void)state;
    free_before_group = 80 * GIB - GIB / 2;
    assert_int_equal(load(&f, &llama_8b, card, defaults(0.9)), LKS_OK);
    free_before_group = 0;
    assert_int_equal(lks_rank_allocate(&f.rank, f.loaded.max_pages, &ready, &f.err), LKS_OK);
    f.context.dev->k->memory(f.context.dev, &free_bytes, &total_bytes);
    assert_in_range(total_bytes - free_bytes, 71 * GIB, 72 * GIB);
    stop(&f);
}

static void a_restarted_rank_waits_for_the_memory_of_the_last(void **state)
{
    const simulated_card card = {.total_bytes = 80 * GIB, .idle = true, .crowded_looks = 3};
    Lks__Wire__Setup wire = defaults(0.9);
    fixture f;

    (void)state;
    assert_int_equal(load(&f, &llama_8b, card, wire), LKS_EFULL);
    stop(&f);
    wire.earlier_budget_bytes = 72 * GIB;
    assert_int_equal(load(&f, &llama_8b, card, wire), LKS_OK);
    assert_int_equal(f.loaded.budget_bytes, 72 * GIB);
    stop(&f);
}

static void a_model_that_does_not_fit_is_refused_before_loading(void **state)
{
    static const struct {
        const char *name;
        const sizes *model;
        size_t card_gib;
        const char *remedy;
    } cases[] = {
        {"15 GiB of weights on 16", &llama_8b, 16, "fits with --tp 2"},
        {"131 GiB of weights on 48", &llama_70b, 48, "fits with --tp 4"},
        {"the largest of 3 ranks has 3 leaves", &llama_70b, 64, "fits with --tp 3"},
        {"5 to 7 ranks still have 2 leaves", &llama_70b, 32, "fits with --tp 8"},
        {"68 GiB in FP8 on 48", &fp8_70b, 48, "fits with --tp 2"},
        {"38 GiB in 4 bits on 16", &awq_70b, 16, "fits with --tp 4"},
        {"57 GiB, nearly all experts, on 48", &qwen_30b, 48, "fits with --tp 2"},
        {"438 GiB of them on 80", &qwen_235b, 80, "fits with --tp 8"},
        {"131 GiB of weights on 16", &llama_70b, 16, "no --tp up to 8"},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const simulated_card card = {.total_bytes = cases[i].card_gib * GIB, .idle = true};
        fixture f;

        if (load(&f, cases[i].model, card, defaults(0.9)) != LKS_EFULL ||
            !strstr(f.err.message, cases[i].remedy) || simulated_gpu_counts.allocations)
            fail_msg("%s: got \"%s\"", cases[i].name, f.err.message);
        stop(&f);
    }
}

static void steps_are_padded_to_the_next_graph(void **state)
{
    static const struct {
        const char *name;
        lks_shape shape;
        int largest, size;
    } cases[] = {
        {"one", {1, 1, 1, 1}, 1024, 1},
        {"three", {3, 3, 3, 1}, 1024, 4},
        {"five", {5, 5, 5, 1}, 1024, 8},
        {"nine", {9, 9, 9, 1}, 1024, 16},
        {"just past the fine sizes", {257, 257, 257, 1}, 1024, 288},
        {"the largest is odd", {97, 97, 97, 1}, 99, 99},
        {"past the largest", {100, 100, 100, 1}, 99, 0},
        {"a prompt among decodes", {3, 4, 3, 2}, 1024, 0},
        {"a token that needs no logits", {3, 3, 2, 1}, 1024, 0},
        {"no runs", {0, 0, 0, 0}, 1024, 0},
        {"no graphs", {1, 1, 1, 1}, 0, 0},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        const int got = lks_graphs_find(&(lks_graphs){.largest = {cases[i].largest}},
                                        &(lks_pass){.shape = cases[i].shape});

        if (got != cases[i].size)
            fail_msg("%s: got %d, want %d", cases[i].name, got, cases[i].size);
    }
}

enum { SEQS = 3 };

/* One token for each of three sequences, in a new order each time. Step 1 also admits them. */
static void submit_decodes(fixture *f, uint64_t number, bool profile)
{
    uint32_t slots[SEQS], zeros[SEQS] = {0}, ones[SEQS] = {1, 1, 1}, runs[SEQS] = {0, 1, 2};
    int32_t prompts[SEQS] = {7, 8, 9};
    Lks__Wire__Admit admits[SEQS], *pointers[SEQS];
    Lks__Wire__Step step = {.number = number, .profile = profile, .admits = pointers};

    for (uint32_t i = 0; i < SEQS; i++) {
        admits[i] = (Lks__Wire__Admit){.slot = i,
                                       .n_tokens = 1,
                                       .tokens = &prompts[i],
                                       .max_length = 16,
                                       .params = {sizeof neutral, (uint8_t *)&neutral}};
        pointers[i] = &admits[i];
        slots[i] = (i + number) % SEQS;
    }
    step.n_admits = step.n_page_slots = step.n_page_firsts = step.n_page_counts = step.n_pages =
        number == 1 ? SEQS : 0;
    step.n_run_slots = step.n_run_tokens = step.n_run_logits = SEQS;
    step.run_slots = step.page_slots = step.pages = slots;
    step.run_tokens = step.run_logits = step.page_counts = ones;
    step.page_firsts = zeros;
    step.routed_runs = runs;
    step.n_routed_runs = lks_experts_of(&f->rank.target.setup.config).count ? SEQS : 0;
    assert_int_equal(lks_pipeline_submit(f->pipeline, &step, &f->err), LKS_OK);
}

static const Lks__Wire__StepDone *collect(fixture *f, uint64_t number)
{
    Lks__Wire__StepDone *done;

    assert_int_equal(lks_pipeline_collect(f->pipeline, true, &done, &f->err), LKS_OK);
    assert_int_equal(done->number, number);
    assert_int_equal(done->n_tokens, SEQS);
    return done;
}

static void overlapped_graphs_equal_single_eager_steps(void **state)
{
    enum { STEPS = 6 };
    float eager[STEPS + 1][SEQS];
    fixture f;

    (void)state;
    start(&f, &tiny, 16, 0);
    for (uint64_t n = 1; n <= STEPS; n++) {
        submit_decodes(&f, n, true);
        memcpy(eager[n], collect(&f, n)->logprobs, sizeof eager[n]);
    }
    stop(&f);

    start(&f, &tiny, 16, 0);
    simulated_gpu_counts = (simulated_counts){0};
    submit_decodes(&f, 1, false);
    for (uint64_t n = 1; n <= STEPS; n++) {
        submit_decodes(&f, n + 1, false);

        const Lks__Wire__StepDone *done = collect(&f, n);
        assert_true(done->graph);
        assert_memory_equal(done->logprobs, eager[n], sizeof eager[n]);
    }
    assert_int_equal(simulated_gpu_counts.allocations, 0);
    assert_int_equal(simulated_gpu_counts.syncs, 0);
    assert_int_equal(simulated_gpu_counts.copies, 2 * (STEPS + 1));
    assert_int_equal(simulated_gpu_counts.scatters, 1);
    stop(&f);
}

/* A round of two drafts by the model itself, for each of the three sequences. */
static void submit_rounds(fixture *f, uint64_t number, bool rejection)
{
    const uint32_t lag = 1;
    uint32_t slots[SEQS] = {2, 0, 1}, ones[SEQS] = {1, 1, 1}, lags[SEQS] = {lag, lag, lag};
    uint32_t draft_tokens[SEQS] = {lag + 1, lag + 1, lag + 1};
    Lks__Wire__Step step = {.number = number, .rounds = SEQS, .drafts = 2, .rejection = rejection};

    step.n_run_slots = step.n_run_tokens = step.n_run_logits = SEQS;
    step.n_draft_lags = step.n_draft_tokens = SEQS;
    step.run_slots = slots;
    step.run_tokens = step.run_logits = ones;
    step.draft_lags = lags;
    step.draft_tokens = draft_tokens;
    assert_int_equal(lks_pipeline_submit(f->pipeline, &step, &f->err), LKS_OK);
}

static void rounds_overlap_as_graphs_and_never_wait_for_the_host(void **state)
{
    enum { ROUNDS = 4 };

    (void)state;
    for (int rejection = 0; rejection < 2; rejection++) {
        const Lks__Wire__Setup wire = {.max_model_len = 16,
                                       .max_seqs = 12,
                                       .max_step_tokens = 64,
                                       .max_drafts = 2,
                                       .rejection = rejection,
                                       .gpu_memory_utilization = 0.9};
        Lks__Wire__StepDone *done;
        Lks__Wire__Ready ready;
        fixture f;

        assert_int_equal(load(&f, &tiny, (simulated_card){.total_bytes = GIB}, wire), LKS_OK);
        assert_int_equal(lks_rank_allocate(&f.rank, 12, &ready, &f.err), LKS_OK);
        assert_int_equal(ready.graphs, rejection ? 15 : 20);
        assert_int_equal(lks_pipeline_create(&f.rank, &f.pipeline, &f.err), LKS_OK);
        submit_decodes(&f, 1, false);
        collect(&f, 1);

        simulated_gpu_counts = (simulated_counts){0};
        submit_rounds(&f, 2, rejection);
        for (uint64_t n = 2; n < 2 + ROUNDS; n++) {
            submit_rounds(&f, n + 1, rejection);
            assert_int_equal(lks_pipeline_collect(f.pipeline, true, &done, &f.err), LKS_OK);
            assert_true(done->graph && done->n_tokens == (size_t)3 * SEQS &&
                        done->n_accepted == SEQS);
            for (int i = 0; i < SEQS; i++)
                assert_int_equal(done->accepted[i], 2);
        }
        assert_int_equal(simulated_gpu_counts.allocations, 0);
        assert_int_equal(simulated_gpu_counts.syncs, 0);
        assert_int_equal(simulated_gpu_counts.copies, 2 * (ROUNDS + 1));
        stop(&f);
    }
}

static void a_profile_counts_calls_and_work(void **state)
{
    /* The second step: 3 rows, each of which sees 2 keys. */
    static const struct {
        const char *name;
        int calls, flops;
    } cases[] = {
        {"qkv", 2, 2 * 2 * 3 * 256 * 128},    {"attention", 2, 2 * 4 * 6 * 128},
        {"ffn_up", 2, 2 * 2 * 3 * 512 * 128}, {"ffn_down", 2, 2 * 2 * 3 * 128 * 256},
        {"head", 1, 2 * 3 * 300 * 128},       {"add_norm", 5, 0},
    };
    fixture f;

    (void)state;
    start(&f, &tiny, 16, 0);
    submit_decodes(&f, 1, false);
    submit_decodes(&f, 2, true);
    assert_int_equal(collect(&f, 1)->n_profile, 0);

    const Lks__Wire__StepDone *done = collect(&f, 2);
    assert_false(done->graph);
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        bool found = false;

        for (size_t j = 0; j < done->n_profile; j++) {
            const Lks__Wire__OpTime *op = done->profile[j];

            found |= strcmp(op->name, cases[i].name) == 0 && (int)op->calls == cases[i].calls &&
                     (int)op->flops == cases[i].flops && op->seconds > 0 && op->bytes > 0;
        }
        if (!found)
            fail_msg("%s is missing or miscounted", cases[i].name);
    }
    stop(&f);
}

static void the_last_ffn_takes_only_the_rows_with_logits(void **state)
{
    enum { PROMPT = 7, FLOPS_A_ROW = 2 * 512 * 128 };
    int32_t prompt[PROMPT] = {3, 1, 4, 1, 5, 9, 2};
    uint32_t zero = 0, one = 1;

    (void)state;
    for (uint32_t logits = 0; logits <= 1; logits++) {
        uint32_t tokens = PROMPT - 1 + logits;
        Lks__Wire__Admit admit = {.n_tokens = PROMPT,
                                  .tokens = prompt,
                                  .max_length = 16,
                                  .params = {sizeof neutral, (uint8_t *)&neutral}};
        Lks__Wire__Step step = {.number = 1,
                                .profile = true,
                                .admits = &(Lks__Wire__Admit *){&admit},
                                .run_tokens = &tokens,
                                .run_logits = &logits,
                                .page_counts = &one};
        Lks__Wire__StepDone *done;
        double flops = 0;
        fixture f;

        step.n_admits = step.n_page_slots = step.n_page_firsts = step.n_page_counts = 1;
        step.n_pages = step.n_run_slots = step.n_run_tokens = step.n_run_logits = 1;
        step.run_slots = step.page_slots = step.page_firsts = step.pages = &zero;
        start(&f, &tiny, 16, 0);
        assert_int_equal(lks_pipeline_submit(f.pipeline, &step, &f.err), LKS_OK);
        assert_int_equal(lks_pipeline_collect(f.pipeline, true, &done, &f.err), LKS_OK);
        for (size_t i = 0; i < done->n_profile; i++) {
            if (strcmp(done->profile[i]->name, "ffn_up") == 0)
                flops += (double)done->profile[i]->flops;
        }
        assert_int_equal((int)flops, (tokens + logits) * FLOPS_A_ROW); /* of two layers */
        stop(&f);
    }
}

static void one_rank_stands_for_several_without_ending_sequences(void **state)
{
    (void)state;
    for (uint32_t ranks = 2; ranks <= LKS_MAX_RANKS; ranks++) {
        fixture f;

        start(&f, &tiny, 16, ranks);
        assert_int_equal(f.rank.target.setup.shard.ranks, ranks);
        for (uint64_t n = 1; n <= 2; n++) {
            submit_decodes(&f, n, n == 2);

            const Lks__Wire__StepDone *done = collect(&f, n);
            for (int i = 0; i < SEQS; i++) {
                assert_int_equal(done->finishes[i], LKS_RUNNING);
                assert_true(done->tokens[i] >= 0 && done->tokens[i] < tiny.vocab);
            }
        }
        stop(&f);
    }
}

/* Or it would read too few experts, and seem faster than it is. */
static void one_rank_that_stands_for_several_spreads_its_routes(void **state)
{
    enum { TOP_K = 8 };
    uint16_t ids[SEQS * TOP_K];
    bool taken[LKS_MAX_EXPERTS] = {0};
    int touched = 0;
    fixture f;

    (void)state;
    start(&f, &tiny_experts, 16, LKS_MAX_RANKS);
    submit_decodes(&f, 1, false);
    submit_decodes(&f, 2, false);
    collect(&f, 1);

    const ProtobufCBinaryData routes = collect(&f, 2)->routes;
    assert_int_equal(routes.len, sizeof ids);
    memcpy(ids, routes.data, sizeof ids);
    for (size_t i = 0; i < LKS_COUNT(ids); i++) {
        touched += !taken[ids[i]];
        taken[ids[i]] = true;
    }
    assert_in_range(touched, 20, SEQS * TOP_K); /* Even routes touch 22.5 on average. */
    stop(&f);
}

static void large_admissions_arrive_in_pieces(void **state)
{
    enum { COUNT = 12, LENGTH = 100003 };
    int32_t *tokens = lks_alloc(LENGTH + COUNT, sizeof *tokens),
            *got = lks_alloc(LENGTH, sizeof *got);
    Lks__Wire__Admit admits[COUNT], *pointers[COUNT];
    const Lks__Wire__Step step = {.number = 1, .n_admits = COUNT, .admits = pointers};
    fixture f;

    (void)state;
    for (int i = 0; i < LENGTH + COUNT; i++)
        tokens[i] = (i + i / 293) % 293;
    for (uint32_t i = 0; i < COUNT; i++) {
        admits[i] = (Lks__Wire__Admit){.slot = i,
                                       .n_tokens = LENGTH,
                                       .tokens = tokens + i,
                                       .max_length = LENGTH,
                                       .params = {sizeof neutral, (uint8_t *)&neutral}};
        pointers[i] = &admits[i];
    }
    start(&f, &tiny, LENGTH, 0);
    assert_int_equal(lks_pipeline_submit(f.pipeline, &step, &f.err), LKS_OK);
    assert_true(simulated_gpu_counts.scatters > 2);

    lks_device *dev = f.context.dev;
    for (size_t i = 0; i < COUNT; i++) {
        dev->k->copy(dev, got, f.rank.target.space.step.state.tokens + i * LENGTH,
                     LENGTH * sizeof *got);
        assert_int_equal(dev->k->sync(dev, &f.err), LKS_OK);
        assert_memory_equal(got, tokens + i, LENGTH * sizeof *got);
    }
    stop(&f);
    free(tokens);
    free(got);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_budget_goes_to_weights_and_pages),
        cmocka_unit_test(what_nccl_holds_counts_against_the_budget),
        cmocka_unit_test(a_restarted_rank_waits_for_the_memory_of_the_last),
        cmocka_unit_test(a_model_that_does_not_fit_is_refused_before_loading),
        cmocka_unit_test(steps_are_padded_to_the_next_graph),
        cmocka_unit_test(overlapped_graphs_equal_single_eager_steps),
        cmocka_unit_test(rounds_overlap_as_graphs_and_never_wait_for_the_host),
        cmocka_unit_test(a_profile_counts_calls_and_work),
        cmocka_unit_test(the_last_ffn_takes_only_the_rows_with_logits),
        cmocka_unit_test(one_rank_stands_for_several_without_ending_sequences),
        cmocka_unit_test(one_rank_that_stands_for_several_spreads_its_routes),
        cmocka_unit_test(large_admissions_arrive_in_pieces),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
