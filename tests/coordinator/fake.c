/* The device of fake.h. */
#include "tests/coordinator/fake_device.h"
#include "tests/unit.h"

_Static_assert((int)LKS_REASON_NONE == (int)LKS_RUNNING &&
                   (int)LKS_REASON_STOP == (int)LKS_FINISH_STOP &&
                   (int)LKS_REASON_LENGTH == (int)LKS_FINISH_LENGTH &&
                   (int)LKS_REASON_NONFINITE == (int)LKS_FINISH_NONFINITE,
               "the engine takes the device's finish codes as they are");

lks_engine_config fake_config(int32_t page_size, int32_t n_pages, int32_t max_seqs,
                              int32_t max_step_tokens)
{
    return (lks_engine_config){.vocab = 50,
                               .max_model_len = 256,
                               .max_seqs = max_seqs,
                               .max_step_tokens = max_step_tokens,
                               .page_size = page_size,
                               .n_pages = n_pages,
                               .prefix_caching = true,
                               .n_groups = 1,
                               .route_layers = 2,
                               .route_top_k = 2,
                               .n_experts = 1 << 16,
                               .n_eos = 2,
                               .eos = {48, 49}};
}

lks_engine *fake_engine(const lks_engine_config *config)
{
    lks_engine *engine;
    lks_error err;

    if (lks_engine_create(config, &engine, &err) != LKS_OK)
        fail_msg("%s", err.message);
    return engine;
}

fake_draft_counts fake_drafts;

fake_device *fake_device_create(const lks_engine_config *config)
{
    fake_device *device = lks_alloc(1, sizeof *device);
    const int32_t max_len = config->max_model_len + config->speculation.tokens;
    const size_t kv_slots = (size_t)config->n_pages * (size_t)config->page_size;

    device->config = *config;
    device->max_pages = LKS_CEIL_DIV(max_len, config->page_size);
    device->slots = lks_alloc((size_t)config->max_seqs, sizeof *device->slots);
    device->kv = lks_alloc(kv_slots, sizeof(uint64_t));
    device->draft_kv = lks_alloc(kv_slots * (size_t)config->n_groups, sizeof(uint64_t));
    device->history.entries = lks_alloc((size_t)max_len, sizeof *device->history.entries);
    device->contexts = lks_alloc((size_t)max_len, sizeof(uint64_t));
    device->uses = lks_alloc((size_t)config->n_pages, sizeof *device->uses);
    device->entry_uses = lks_alloc(kv_slots, sizeof *device->entry_uses);
    for (which_model model = TARGET; model <= DRAFT; model++)
        device->states[model] = lks_alloc((size_t)max_len + 1, sizeof(uint64_t));
    for (int32_t i = 0; i < config->max_seqs; i++) {
        device->slots[i].state_pages = lks_alloc((size_t)config->state_pages + 1, sizeof(uint32_t));
        device->slots[i].tokens = lks_alloc((size_t)max_len, sizeof(int32_t));
        for (int32_t g = 0; g < config->n_groups; g++)
            device->slots[i].tables[g] = lks_alloc((size_t)device->max_pages, sizeof(int32_t));
    }
    return device;
}

void fake_device_destroy(fake_device *device)
{
    for (int32_t i = 0; i < device->config.max_seqs; i++) {
        free(device->slots[i].tokens);
        free(device->slots[i].state_pages);
        for (int32_t g = 0; g < device->config.n_groups; g++)
            free(device->slots[i].tables[g]);
    }
    for (fake_report *r = device->reports; r < device->reports + LKS_MAX_IN_FLIGHT; r++) {
        free(r->tokens.items);
        free(r->top_tokens.items);
        free(r->logprobs.items);
        free(r->top_logprobs.items);
        free(r->finishes.items);
        free(r->ranks.items);
        free(r->top_counts.items);
        free(r->accepted.items);
        free(r->routes.items);
    }
    free(device->slots);
    free(device->kv);
    free(device->draft_kv);
    free(device->history.entries);
    free(device->contexts);
    free(device->uses);
    free(device->entry_uses);
    free(device->states[TARGET]);
    free(device->states[DRAFT]);
    free(device);
}

static fake_slot *slot_at(fake_device *device, uint32_t slot)
{
    assert_in_range(slot, 0, device->config.max_seqs - 1);
    return &device->slots[slot];
}

static int32_t page_at(const fake_device *device, const fake_slot *slot, int32_t group,
                       int32_t entry)
{
    const int32_t page = slot->tables[group][entry];

    if (page < 0 || page >= device->config.n_pages)
        fail_msg("entry %d of group %d names page %d", entry, group, page);
    return page;
}

static uint64_t *entry_at(const fake_device *device, which_model model, const fake_slot *slot,
                          int32_t group, int32_t position)
{
    const int32_t page_size = device->config.page_size;
    const int32_t page = page_at(device, slot, model == DRAFT ? 0 : group, position / page_size);
    const int32_t kv_slot = page * page_size + position % page_size;

    return model == DRAFT ? &device->draft_kv[kv_slot * device->config.n_groups + group]
                          : &device->kv[kv_slot];
}

static void admit(fake_device *device, const Lks__Wire__Admit *a)
{
    fake_slot *slot = slot_at(device, a->slot);
    lks_sampler_params p;

    assert_int_equal(a->params.len, sizeof p);
    memcpy(&p, a->params.data, sizeof p);

    const float floats[] = {p.temperature,       p.top_p,           p.min_p, p.repetition_penalty,
                            p.frequency_penalty, p.presence_penalty};

    assert_in_range(a->max_length, a->n_tokens, device->config.max_model_len);
    assert_in_range(a->n_stop_ids, a->n_stop, LKS_MAX_STOP_IDS);
    assert_int_equal(a->n_bias_tokens, a->n_bias_values);
    slot->seq = (lks_seq){.length = (int32_t)a->n_tokens,
                          .computed = (int32_t)a->computed,
                          .prompt_length = (int32_t)a->prompt_length,
                          .min_length = (int32_t)a->min_length,
                          .max_length = (int32_t)a->max_length,
                          .n_top = a->n_top,
                          .n_prompt_top = a->n_prompt_top,
                          .n_stop = (int32_t)a->n_stop,
                          .n_masked = (int32_t)a->n_stop_ids};
    for (size_t i = 0; i < a->n_stop_ids; i++)
        slot->seq.stop_ids[i] = a->stop_ids[i];
    slot->key = mix(mix(mix(a->seed, a->choice), (uint64_t)LKS_MAX(p.top_k, 0)), a->prompt_length);
    slot->key = hash_floats(slot->key, floats, LKS_COUNT(floats));
    for (size_t i = 0; i < a->n_bias_tokens; i++)
        slot->key = hash_floats(mix(slot->key, (uint64_t)a->bias_tokens[i]), &a->bias_values[i], 1);
    assert_int_equal(a->n_state_pages, device->config.state_pages);
    for (size_t i = 0; i < a->n_state_pages; i++)
        slot->state_pages[i] = a->state_pages[i];
    memcpy(slot->tokens, a->tokens, a->n_tokens * sizeof(int32_t));
    for (int32_t g = 0; g < device->config.n_groups; g++)
        memset(slot->tables[g], 0xff, (size_t)device->max_pages * sizeof(int32_t));
}

static void set_pages(fake_device *device, const Lks__Wire__Step *step)
{
    size_t at = 0;

    assert_int_equal(step->n_page_groups, step->n_page_slots);
    for (size_t i = 0; i < step->n_page_slots; i++) {
        const uint32_t group = step->page_groups[i];
        fake_slot *slot = slot_at(device, step->page_slots[i]);

        for (size_t j = 0; j < i; j++)
            assert_false(step->page_slots[i] == step->page_slots[j] &&
                         group == step->page_groups[j]);
        assert_in_range(group, 0, device->config.n_groups - 1);
        assert_in_range(step->page_firsts[i] + step->page_counts[i], 1, device->max_pages);
        for (uint32_t j = 0; j < step->page_counts[i]; j++)
            slot->tables[group][step->page_firsts[i] + j] = (int32_t)step->pages[at++];
    }
    assert_int_equal(at, step->n_pages);
}

static void copy_page(uint64_t *kv, size_t page_entries, size_t from, size_t to)
{
    memcpy(kv + to * page_entries, kv + from * page_entries, page_entries * sizeof *kv);
}

static void copy_pages(fake_device *device, const Lks__Wire__Step *step)
{
    const size_t page_size = (size_t)device->config.page_size;

    for (size_t i = 0; i < step->n_copy_to; i++) {
        const uint32_t from = step->copy_from[i], to = step->copy_to[i];

        for (size_t j = 0; j < step->n_copy_from; j++) /* A real device copies them all at once. */
            assert_int_not_equal(to, step->copy_from[j]);
        assert_in_range(LKS_MAX(from, to), 0, device->config.n_pages - 1);
        copy_page(device->kv, page_size, from, to);
        copy_page(device->draft_kv, page_size * (size_t)device->config.n_groups, from, to);
    }
}

void fake_use_page(fake_device *device, uint32_t page, bool writes)
{
    page_use *use = &device->uses[page];

    assert_false(use->step == device->n_run && (use->written || writes));
    *use = (page_use){device->n_run, writes};
}

/* Runs are concurrent on a real device, so a page that one writes is no other's. With recurrent
 * state a fork writes shared pages again, and read_entry and write_entry see that it changes none.
 */
static void use_pages(fake_device *device, const fake_slot *slot, int32_t group, int32_t end)
{
    const int32_t page_size = device->config.page_size;

    for (int32_t i = first_seen(&device->config, group, slot->seq.computed) / page_size;
         i * page_size < end; i++)
        fake_use_page(device, (uint32_t)page_at(device, slot, group, i),
                      (i + 1) * page_size > slot->seq.computed && !device->config.state_pages);
}

static uint64_t read_entry(fake_device *device, which_model model, const fake_slot *slot,
                           const uint64_t *entry)
{
    if (model == TARGET && device->config.state_pages) {
        entry_use *use = &device->entry_uses[entry - device->kv];

        assert_false(use->changed_in == device->n_run && use->changer != slot);
        use->read_in = device->n_run;
    }
    return *entry;
}

static void write_entry(fake_device *device, which_model model, const fake_slot *slot,
                        uint64_t *entry, uint64_t value)
{
    if (model == TARGET && device->config.state_pages && *entry != value) {
        entry_use *use = &device->entry_uses[entry - device->kv];

        assert_false(use->read_in == device->n_run);
        *use = (entry_use){.changed_in = device->n_run, .changer = slot};
    }
    *entry = value;
}

static void add_row(fake_report *report, const fake_row *sampled)
{
    LKS_PUSH(&report->tokens, sampled->token);
    LKS_PUSH(&report->logprobs, sampled->logprob);
    LKS_PUSH(&report->finishes, (uint32_t)sampled->finish);
    LKS_PUSH(&report->ranks, (uint32_t)sampled->rank);
    LKS_PUSH(&report->top_counts, (uint32_t)sampled->n_top);
    for (int32_t i = 0; i < sampled->n_top; i++) {
        LKS_PUSH(&report->top_tokens, sampled->top[i].token);
        LKS_PUSH(&report->top_logprobs, sampled->top[i].logprob);
    }
    report->ranked |= sampled->rank > 0;
}

/* Computes the entries from `start` to `end`, and returns the context that the last one leaves. */
static uint64_t compute(fake_device *device, which_model model, const fake_slot *slot,
                        int32_t start, int32_t end)
{
    const lks_engine_config *config = &device->config;
    fake_history *history = &device->history;
    uint64_t context = 0;

    for (int32_t g = 0; g < config->n_groups; g++) {
        history->all_before[g] = 0;
        for (int32_t p = first_seen(config, g, start); p < start; p++)
            remember(history, g, p,
                     read_entry(device, model, slot, entry_at(device, model, slot, g, p)));
    }
    history->state = fake_load_state(device, model, slot);
    for (int32_t p = start; p < end; p++) {
        context = device->contexts[p] = forward(config, history, p, slot->tokens[p]);
        device->states[model][p + 1] = history->state;
        for (int32_t g = 0; g < config->n_groups; g++)
            write_entry(device, model, slot, entry_at(device, model, slot, g, p),
                        history->entries[p][g]);
    }
    return context;
}

static int32_t sample_at(const fake_device *device, const fake_slot *slot, int32_t position,
                         uint64_t context)
{
    const size_t masked = position < slot->seq.min_length ? (size_t)slot->seq.n_masked : 0;
    int attempt = 0;
    int32_t token;

    do
        token = draw(context, slot->key, attempt++, device->config.vocab);
    while (among(token, slot->seq.stop_ids, masked));
    return token;
}

/* Runs the draft model, if the step has it, and writes a round's drafts after the tokens. Returns
 * the context that the first one was drawn from. */
static uint64_t propose(fake_device *device, fake_slot *slot, const Lks__Wire__Step *step, size_t i,
                        int32_t n_drafts)
{
    const int32_t length = slot->seq.length;
    uint64_t first = 0;

    if (step->n_draft_tokens > 0) {
        const int32_t start = slot->seq.computed - (int32_t)step->draft_lags[i];
        const int32_t end = start + (int32_t)step->draft_tokens[i];

        assert_true(start >= 0 && end <= slot->seq.computed + (int32_t)step->run_tokens[i]);
        assert_true(n_drafts == 0 || end == length);
        first = compute(device, DRAFT, slot, start, end);
        fake_drafts.catch_ups += step->draft_lags[i] > 1;
    }
    for (int32_t p = length; p < length + n_drafts; p++) {
        uint64_t context = first;

        if (p > length && step->n_draft_tokens > 0)
            context = compute(device, DRAFT, slot, p - 1, p);
        else if (step->n_draft_tokens == 0) /* N-grams know the target's mind. */
            context =
                compute(device, step->draft_follows ? DRAFT : TARGET, slot, slot->seq.computed, p);
        if (p == length)
            first = context;
        slot->tokens[p] = context % 10 < 2 ? 0 : sample_at(device, slot, p, context);
    }
    if (step->draft_follows)
        compute(device, DRAFT, slot, slot->seq.computed,
                slot->seq.computed + (int32_t)step->run_tokens[i] + n_drafts);
    return first;
}

/* Sets *drafted if the token was the draft, and so the next row counts too. */
static fake_row next_token(const fake_device *device, fake_slot *slot, int32_t position,
                           uint64_t context, bool *drafted)
{
    lks_seq *seq = &slot->seq;

    *drafted = false;
    if (!is_finite(context)) {
        seq->finish = LKS_FINISH_NONFINITE;
        return (fake_row){.token = -1, .finish = LKS_FINISH_NONFINITE};
    }
    if (position < seq->length)
        return describe(context, slot->tokens[position], seq->n_prompt_top);
    assert_true(position < seq->max_length);

    fake_row sampled = describe(context, sample_at(device, slot, position, context), seq->n_top);

    if (seq->finish != LKS_RUNNING)
        return sampled;
    *drafted = sampled.token == slot->tokens[position];
    slot->tokens[seq->length++] = sampled.token;
    if (among(sampled.token, seq->stop_ids, (size_t)seq->n_stop))
        sampled.finish = seq->finish = LKS_FINISH_STOP;
    else if (seq->length == seq->max_length)
        sampled.finish = seq->finish = LKS_FINISH_LENGTH;
    return sampled;
}

/* Under match, a draft model that lags may find the pages behind group 0's window gone. */
static bool drafts_exactly(const fake_device *device)
{
    return device->config.windows[0] == 0 || device->config.speculation.rejection;
}

static void check_round(const fake_device *device, const lks_seq *seq, int32_t end,
                        int32_t n_logits, int32_t n_drafts)
{
    const lks_speculation *speculation = &device->config.speculation;
    const bool may_be = n_logits > 0 && end == seq->length && end > seq->prompt_length;

    assert_in_range(n_drafts, 0, may_be ? speculation->tokens : 0);
    if (may_be && speculation->rejection)
        assert_int_equal(n_drafts, speculation->tokens);
}

static bool is_routed(const Lks__Wire__Step *step, size_t run)
{
    return among((int32_t)run, (const int32_t *)step->routed_runs, step->n_routed_runs);
}

static void run(fake_device *device, const Lks__Wire__Step *step, size_t i, fake_report *report)
{
    fake_slot *slot = slot_at(device, step->run_slots[i]);
    const int32_t n_tokens = (int32_t)step->run_tokens[i], n_logits = (int32_t)step->run_logits[i];
    const int32_t n_drafts = i < step->rounds ? (int32_t)step->drafts : 0;
    const int32_t start = slot->seq.computed, end = start + n_tokens, length = slot->seq.length;
    const size_t last_row = report->tokens.count + (size_t)n_logits + (size_t)n_drafts;
    const bool dropped = slot->seq.finish != LKS_RUNNING;
    uint32_t accepted = 0;

    assert_true(slot->last_run < device->n_run);
    slot->last_run = device->n_run;
    assert_in_range(n_logits, 0, n_tokens);
    if (!dropped) {
        assert_in_range(n_tokens, 1, slot->seq.length - start);
        check_round(device, &slot->seq, end, n_logits, n_drafts);
        for (int32_t g = 0; g < device->config.n_groups; g++)
            use_pages(device, slot, g, end + n_drafts);

        const uint64_t draft_context = propose(device, slot, step, i, n_drafts);
        bool drafted = false;

        compute(device, TARGET, slot, start, end + n_drafts);
        for (int32_t p = end - n_logits; p < end + n_drafts; p++) {
            if (p >= end && (!drafted || slot->seq.finish != LKS_RUNNING))
                break;

            const uint64_t context = device->contexts[p];
            const fake_row sampled = next_token(device, slot, p + 1, context, &drafted);

            add_row(report, &sampled);
            accepted += drafted && p + 1 < end + n_drafts;
            if (n_drafts > 0 && p == end - 1 && (step->n_draft_tokens > 0 || step->draft_follows) &&
                drafts_exactly(device))
                assert_int_equal(draft_context, context);
        }
        slot->seq.computed = slot->seq.length > length ? slot->seq.length - 1 : end + n_drafts;
        if (device->config.state_pages)
            fake_store_states(device, step, i, start);
        fake_drafts.rounds += n_drafts > 0;
    }
    for (int32_t p = start; is_routed(step, i) && p < end + n_drafts; p++)
        LKS_PUSH(&report->routes, dropped ? 0 : device->contexts[p]);
    while (report->tokens.count < last_row)
        add_row(report, &(fake_row){.token = -1});
    if (n_drafts)
        LKS_PUSH(&report->accepted, accepted);
}

void fake_device_run(fake_device *device, const Lks__Wire__Step *sent)
{
    uint8_t *bytes = lks_alloc(lks__wire__step__get_packed_size(sent), 1);
    Lks__Wire__Step *step =
        lks__wire__step__unpack(NULL, lks__wire__step__pack(sent, bytes), bytes);
    fake_report *r = &device->reports[++device->n_run % LKS_MAX_IN_FLIGHT];
    uint32_t n_tokens = 0, draft_tokens = 0;

    assert_int_equal(step->number, device->n_run);
    assert_in_range(device->n_run - device->n_reported, 1, LKS_MAX_IN_FLIGHT);
    r->tokens.count = r->logprobs.count = r->finishes.count = r->ranks.count = 0;
    r->top_counts.count = r->top_tokens.count = r->top_logprobs.count = r->accepted.count = 0;
    r->routes.count = 0;
    r->ranked = false;

    for (size_t i = 0; i < step->n_admits; i++)
        admit(device, step->admits[i]);
    set_pages(device, step);
    copy_pages(device, step);
    fake_copy_states(device, step);
    for (size_t i = 0; i < step->n_run_slots; i++) {
        run(device, step, i, r);
        n_tokens += step->run_tokens[i];
        draft_tokens += step->n_draft_tokens ? step->draft_tokens[i] : 0;
    }
    assert_in_range(n_tokens, 0, device->config.max_step_tokens);
    assert_in_range(draft_tokens, 0, device->config.max_step_tokens + device->config.max_seqs);
    /* Drafts are cheap for a while, and then dear, so that their number keeps changing. */
    r->seconds = 1 + step->drafts * (device->n_run / 20 % 2 ? 2 : 0.05);
    lks__wire__step__free_unpacked(step, NULL);
    free(bytes);
}

#define LINK(r, field) ((r)->done.field = (r)->field.items, (r)->done.n_##field = (r)->field.count)

Lks__Wire__StepDone *fake_device_report(fake_device *device)
{
    fake_report *r = &device->reports[++device->n_reported % LKS_MAX_IN_FLIGHT];

    assert_true(device->n_reported <= device->n_run);
    lks__wire__step_done__init(&r->done);
    r->done.number = device->n_reported;
    LINK(r, tokens);
    LINK(r, logprobs);
    LINK(r, finishes);
    LINK(r, accepted);
    r->done.routes =
        (ProtobufCBinaryData){r->routes.count * sizeof(uint64_t), (uint8_t *)r->routes.items};
    r->done.device_seconds = r->seconds;
    if (r->ranked) {
        LINK(r, ranks);
        LINK(r, top_counts);
        LINK(r, top_tokens);
        LINK(r, top_logprobs);
    }
    return &r->done;
}
