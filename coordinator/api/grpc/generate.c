/* Generate: one request on the path that HTTP and batch files take, with its deltas as replies. */
#include "coordinator/api/call.h"
#include "coordinator/api/grpc/api.h"

typedef struct {
    lks_grpc *grpc; /* gone if the call is */
    const lks_runtime *runtime;
    lks_rpc_call *call;
    lks_request request;

    /* Until it is submitted. */
    lks_buf text;
    json_t *constraints; /* or NULL */
    lks_error err;

    /* From then on. */
    lks_call *served;
    const char *outcome; /* for the log */
    bool started;        /* its first reply was sent */
    int32_t scored;      /* prompt positions reported */
} generation;

static void destroy(generation *g)
{
    lks_request_free(&g->request);
    lks_buf_free(&g->text);
    json_decref(g->constraints);
    free(g);
}

static void close_generation(void *state)
{
    generation *g = state;

    lks_call_close(g->served, g->outcome);
    g->grpc->n_generating--;
    destroy(g);
}

static Lockstep__V1__GenerateStart *write_start(const generation *g, const lks_delta *delta)
{
    Lockstep__V1__GenerateStart *start;

    LKS_GRPC_NEW(&g->grpc->arena, start, GENERATE_START);
    start->prompt_token_ids = g->request.prompt.items;
    start->n_prompt_token_ids = g->request.prompt.count;
    start->seed = (int64_t)g->request.sampling.seed;
    start->fingerprint = lks_rpc_string(g->grpc->server->runtime->fingerprint);
    start->cached_tokens = (uint32_t)delta->cached_tokens;
    start->request_id = lks_rpc_string(lks_call_id(g->served));
    return start;
}

static void send_delta(generation *g, const lks_delta *delta)
{
    lks_arena *arena = &g->grpc->arena;
    const lks_grpc_tokens output = lks_grpc_write_tokens(arena, delta->tokens, delta->n_tokens);
    Lockstep__V1__GenerateResponse out = LOCKSTEP__V1__GENERATE_RESPONSE__INIT;

    out.choice_index = (uint32_t)delta->choice;
    LKS_GRPC_SET_OUTPUT(&out, output);
    out.prompt_logprobs =
        lks_grpc_write_scores(arena, delta->scores, delta->n_scores, 1 + g->scored);
    out.routed_experts = lks_grpc_write_routes(arena, delta->routes, delta->n_routes,
                                               delta->first_route, &g->runtime->capacity);
    out.text = (ProtobufCBinaryData){delta->text_size, (uint8_t *)delta->text};
    out.finish_reason = lks_grpc_write_finish(delta->finish);
    if (lks_finish_error(delta->finish))
        out.error = lks_rpc_string(lks_finish_error(delta->finish));
    if (delta->stop_string != LKS_NO_STOP) {
        const lks_stop_string *stop = &g->request.stops.items[delta->stop_string];

        out.stop_reason_case = LOCKSTEP__V1__GENERATE_RESPONSE__STOP_REASON_STOP_STRING;
        out.stop_string = (ProtobufCBinaryData){stop->size, (uint8_t *)stop->text};
    } else if (delta->stop_token >= 0) {
        out.stop_reason_case = LOCKSTEP__V1__GENERATE_RESPONSE__STOP_REASON_STOP_TOKEN_ID;
        out.stop_token_id = delta->stop_token;
    }
    if (g->grpc->server->weight_updates) {
        out.fingerprint = lks_rpc_string(delta->weights->fingerprint.text);
        out.weight_version = lks_rpc_string(delta->weights->version);
    }
    out.start = g->started ? NULL : write_start(g, delta);
    lks_rpc_call_send(g->call, &out.base);
    lks_arena_reset(arena);
    g->started = true;
    g->scored += delta->n_scores;
}

static void on_delta(void *context, const lks_delta *delta)
{
    generation *g = context;

    if (lks_rpc_call_is_behind(g->call, 0)) {
        g->outcome = "not read";
        lks_rpc_call_finish(g->call, LKS_RPC_RESOURCE_EXHAUSTED,
                            "the answer is not read fast enough, and the request was cancelled");
        return;
    }
    send_delta(g, delta);
    if (delta->last) {
        g->outcome = "OK";
        lks_rpc_call_finish(g->call, LKS_RPC_OK, NULL);
    }
}

/* A lks_async_task_done, for a request that has its tokens or has failed. */
static void start(void *argument, lks_rpc_call *call)
{
    generation *g = argument;
    lks_error err = g->err;

    if (!call) {
        destroy(g);
        return;
    }
    lks_buf_free(&g->text);
    g->call = call;
    g->served = lks_call_open(g->grpc->server, "gRPC Generate", "grpc-", NULL);
    g->outcome = "cancelled";
    g->grpc->n_generating++;
    lks_rpc_call_keep(call, g, close_generation);
    if (err.status != LKS_OK ||
        lks_call_submit(g->served, &g->request, 1, on_delta, g, &err) != LKS_OK) {
        g->outcome = "refused";
        lks_call_note(g->served, "reason", err.message);
        lks_grpc_fail(call, &err);
    }
}

static lks_status complete(generation *g, lks_error *err)
{
    const lks_model_files *model = g->runtime->model;
    lks_request *request = &g->request;

    if (g->text.size > 0 &&
        lks_tokenizer_encode(model->tokenizer, g->text.data, g->text.size,
                             request->add_special_tokens, &request->prompt, err) != LKS_OK)
        return lks_error_wrap(err, "prompt");
    if (g->constraints)
        LKS_TRY(lks_request_read(request, g->constraints, (const char *const[]){NULL}, err));
    LKS_TRY(lks_request_complete(request, &g->runtime->capacity, LKS_GRPC_MAX_TOKENS, err));
    return lks_requests_compile(request, 1, model, &g->runtime->capacity, err);
}

/* Off the loop, if there is text to tokenize or to compile. */
static void prepare(void *argument)
{
    generation *g = argument;

    g->err.status = complete(g, &g->err);
}

static lks_status read_stops(lks_request *request, const Lockstep__V1__GenerateRequest *message,
                             int limit, lks_error *err)
{
    if (message->n_stop > (size_t)limit)
        return lks_fail(err, LKS_EINVAL,
                        "stop has %zu strings, but the limit is %d (--max-stop-strings)",
                        message->n_stop, limit);
    if (message->n_stop > 0)
        lks_request_clear_stops(request);
    for (size_t i = 0; i < message->n_stop; i++) {
        const ProtobufCBinaryData stop = message->stop[i];

        LKS_PUSH(&request->stops, (lks_stop_string){lks_memdup(stop.data, stop.len), stop.len});
    }
    return lks_stops_check(request->stops.items, request->stops.count, err);
}

static lks_status read_request(generation *g, const Lockstep__V1__GenerateRequest *message,
                               lks_error *err)
{
    lks_request *request = &g->request;

    LKS_TRY(lks_grpc_check_known(&message->base, err));
    if (message->prompt.len > 0 && message->n_prompt_token_ids > 0)
        return lks_fail(err, LKS_EINVAL, "give prompt or prompt_token_ids, not both");
    if (message->prompt.len > 0 && !g->runtime->model->tokenizer)
        return lks_fail(err, LKS_EINVAL,
                        "prompt needs the tokenizer: use prompt_token_ids under "
                        "--skip-tokenizer-init");
    request->n = LKS_MAX(lks_grpc_count(message->n), 1);
    if (request->n > g->grpc->server->options->max_n)
        return lks_fail(err, LKS_EINVAL, "n is %d, but the limit is %d (--max-n)", request->n,
                        g->grpc->server->options->max_n);
    request->sampling.choice = message->choice_index;
    for (size_t i = 0; i < message->n_output_prefix; i++)
        LKS_PUSH(&request->output_prefix, message->output_prefix[i]);
    request->priority = message->priority;
    request->include_stop_str_in_output = message->include_stop_str_in_output;
    if (message->optional_skip_special_tokens_case)
        request->skip_special_tokens = message->skip_special_tokens;
    if (message->optional_add_special_tokens_case)
        request->add_special_tokens = message->add_special_tokens ? 1 : 0;
    LKS_TRY(read_stops(request, message, g->grpc->server->options->max_stop_strings, err));
    LKS_TRY(lks_grpc_read_constraint(request, message, &g->constraints, err));
    return lks_grpc_read_request(request, message->sampling, message->prompt_token_ids,
                                 message->n_prompt_token_ids, err);
}

void lks_grpc_generate(void *context, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__GenerateRequest *request = message;
    lks_grpc *grpc = context;
    const lks_model_files *model = grpc->server->runtime->model;
    generation *g = lks_alloc(1, sizeof *g);

    g->grpc = grpc;
    g->runtime = grpc->server->runtime;
    lks_request_init(&g->request, model);
    g->request.api_key = lks_rpc_call_key(call);
    if (read_request(g, request, &g->err) != LKS_OK) {
        start(g, call);
        return;
    }
    if (request->prompt.len == 0 && !g->constraints) {
        prepare(g);
        start(g, call);
        return;
    }

    const size_t bytes = lockstep__v1__generate_request__get_packed_size(request);

    if (request->prompt.len > 0)
        lks_buf_add(&g->text, request->prompt.data, request->prompt.len);
    lks_grpc_run_errand(grpc, call, g->constraints ? LKS_MAX(bytes, LKS_LARGE_TASK) : bytes,
                        prepare, start, g);
}
