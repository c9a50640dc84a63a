#include "coordinator/api/http/control.h"

#include "coordinator/request/json_text.h"

/* Replies. */

static void refuse(lks_exchange *x, const lks_error *cause)
{
    lks_api_error error = {.status = 400, .cause = *cause};

    if (cause->status == LKS_ESTATE)
        error.status = 409;
    else if (cause->status == LKS_EWORKER || cause->status == LKS_EFULL)
        error.status = 503;
    lks_exchange_refuse(x, &error);
}

/* Ends the object that is open. */
static void reply_with_name(lks_exchange *x)
{
    const lks_runtime *runtime = x->server->runtime;

    lks_buf_puts(&x->text, "\"weight_version\":");
    lks_json_string(&x->text, runtime->weight_version, strlen(runtime->weight_version));
    lks_buf_printf(&x->text, ",\"system_fingerprint\":\"%s\"}", runtime->fingerprint);
    lks_exchange_reply_json(x);
}

static void put_waking(lks_buf *out, const lks_control_call *call, bool asleep)
{
    static const char *const tags[] = {[0] = "[\"scheduling\"]",
                                       [LKS_WEIGHT_MEMORY] = "[\"weights\"]",
                                       [LKS_CACHE_MEMORY] = "[\"kv_cache\"]",
                                       [LKS_ALL_MEMORY] = "null"};

    lks_buf_printf(out, "\"status\":\"%s\",\"tags\":%s,", asleep ? "sleeping" : "awake",
                   tags[call->memory]);
}

static void reply(lks_exchange *x, const lks_control_call *call, const lks_outcome *outcome)
{
    static const char *const members[] = {
        [LKS_PAUSE] = "\"status\":\"paused\",",
        [LKS_RESUME] = "\"status\":\"resumed\",",
        [LKS_SLEEP] = "\"status\":\"sleeping\",",
        [LKS_WAKE] = "",
        [LKS_UPDATE_FROM_DISK] = "\"success\":true,\"message\":\"Weights updated\",",
        [LKS_SET_VERSION] = "\"success\":true,",
        [LKS_JOIN_TRAINER] = "\"message\":\"Weight transfer initialized\",",
        [LKS_LEAVE_TRAINER] = "\"message\":\"Weight transfer shut down\",",
        [LKS_START_UPDATE] = "\"message\":\"Weight update started\",",
        [LKS_RECEIVE_WEIGHTS] = "\"message\":\"Weights updated\",",
        [LKS_FINISH_UPDATE] = "\"message\":\"Weight update finished\",",
    };
    const lks_runtime *runtime = x->server->runtime;
    lks_buf *out = &x->text;

    lks_buf_printf(out, "{%s", members[call->kind]);
    if (call->kind == LKS_SLEEP)
        lks_buf_printf(out, "\"level\":%d,", call->level);
    if (call->kind == LKS_WAKE)
        put_waking(out, call, lks_control_is_paused(call->control));
    if (call->kind == LKS_UPDATE_FROM_DISK || call->kind == LKS_FINISH_UPDATE)
        lks_buf_printf(out, "\"paused_seconds\":%.6f,", outcome->paused_seconds);
    if (call->kind == LKS_SET_VERSION) {
        lks_buf_puts(out, "\"new_version\":");
        lks_json_string(out, runtime->weight_version, strlen(runtime->weight_version));
        lks_buf_putc(out, ',');
    }
    reply_with_name(x);
}

/* Operations. */

static void on_outcome(void *exchange, const lks_outcome *outcome)
{
    lks_exchange *x = exchange;
    lks_control_call *call = x->state;

    call->operation = NULL;
    if (outcome->error.status != LKS_OK)
        refuse(x, &outcome->error);
    else if (!x->answered)
        reply(x, call, outcome);
}

static void submit(lks_exchange *x)
{
    lks_control_call *call = x->state;
    lks_error err;

    call->control = x->server->control;
    call->kind = call->request.kind;
    call->level = call->request.level;
    call->memory = call->request.memory;
    if (lks_control_submit(call->control, &call->request, on_outcome, x, &call->operation, &err) !=
        LKS_OK)
        refuse(x, &err);
}

/* For a route whose parameters are in its query. It ignores a body, as vLLM does. */
static void submit_query(lks_exchange *x, lks_operation_kind kind)
{
    lks_control_call *call = lks_control_call_attach(x, kind);
    lks_error err;

    if (lks_control_read_query(x->message->query, &call->request, &err) == LKS_OK)
        submit(x);
    else
        refuse(x, &err);
}

static void pause_server(lks_exchange *x)
{
    submit_query(x, LKS_PAUSE);
}

static void resume_server(lks_exchange *x)
{
    submit_query(x, LKS_RESUME);
}

static void sleep_server(lks_exchange *x)
{
    submit_query(x, LKS_SLEEP);
}

static void wake_server(lks_exchange *x)
{
    submit_query(x, LKS_WAKE);
}

static void start_update(lks_exchange *x)
{
    submit_query(x, LKS_START_UPDATE);
}

static void leave_trainer(lks_exchange *x)
{
    submit_query(x, LKS_LEAVE_TRAINER);
}

static void refuse_transfer(lks_exchange *x)
{
    lks_control_refuse_transfer(x->server->control);
}

/* What is done at once. */

static void abort_requests(lks_exchange *x)
{
    const json_t *list = ((lks_control_call *)x->state)->ids;
    const size_t count = json_array_size(list);
    lks_text *ids = lks_alloc(count, sizeof *ids);
    size_t aborted;
    lks_error err;

    for (size_t i = 0; i < count; i++) {
        const json_t *id = json_array_get(list, i);

        ids[i] = (lks_text){json_string_value(id), json_string_length(id)};
    }
    if (lks_control_abort(x->server->control, ids, count, &aborted, &err) == LKS_OK) {
        lks_buf_printf(&x->text, "{\"status\":\"aborted\",\"aborted\":%zu}", aborted);
        lks_exchange_reply_json(x);
    } else {
        refuse(x, &err);
    }
    free(ids);
}

/* Running requests keep their pages, as computing them again would give the same bits. */
static void reset_prefix_cache(lks_exchange *x)
{
    lks_engine_clear_cache(x->server->runtime->engine);
    lks_buf_puts(&x->text, "{\"success\":true}");
    lks_exchange_reply_json(x);
}

static void reply_whether_paused(lks_exchange *x, const char *name)
{
    lks_buf_printf(&x->text, "{\"%s\":%s}", name,
                   lks_control_is_paused(x->server->control) ? "true" : "false");
    lks_exchange_reply_json(x);
}

static void is_paused(lks_exchange *x)
{
    reply_whether_paused(x, "is_paused");
}

/* As in vLLM, a pause is a sleep of level 0. */
static void is_sleeping(lks_exchange *x)
{
    reply_whether_paused(x, "is_sleeping");
}

static void weight_info(lks_exchange *x)
{
    lks_buf_printf(&x->text, "{\"needs_weights\":%s,",
                   x->server->runtime->lacks_weights ? "true" : "false");
    reply_with_name(x);
}

static void get_world_size(lks_exchange *x)
{
    lks_buf_printf(&x->text, "{\"world_size\":%d}", x->server->runtime->n_ranks);
    lks_exchange_reply_json(x);
}

/* The parts of vLLM's config that trainers read. */
static void server_info(lks_exchange *x)
{
    const lks_runtime *runtime = x->server->runtime;

    lks_buf_puts(&x->text, "{\"vllm_config\":{\"model_config\":{\"model\":");
    lks_json_string(&x->text, x->server->model, strlen(x->server->model));
    lks_buf_printf(&x->text,
                   ",\"dtype\":\"torch.%s\",\"max_model_len\":%d,\"logprobs_mode\":\"%s\","
                   "\"return_sampling_mask\":false},"
                   "\"parallel_config\":{\"tensor_parallel_size\":%d,\"data_parallel_size\":1},"
                   "\"weight_transfer_config\":%s,\"lora_config\":null}}",
                   lks_dtype_name(runtime->model->dtype), runtime->capacity.max_model_len,
                   runtime->model->processed_logprobs ? "processed_logprobs" : "raw_logprobs",
                   runtime->n_ranks, runtime->launcher->cuda ? "{\"backend\":\"nccl\"}" : "null");
    lks_exchange_reply_json(x);
}

const lks_route lks_control_routes[] = {
    {"POST /pause", "req-", .answer = pause_server},
    {"POST /resume", "req-", .answer = resume_server},
    {"POST /sleep", "req-", .answer = sleep_server},
    {"POST /wake_up", "req-", .answer = wake_server},
    {"POST /reset_prefix_cache", "req-", .answer = reset_prefix_cache},
    {"POST /abort_requests", "req-", lks_route_read_abort, .answer = abort_requests},
    {"POST /update_weights_from_disk", "req-", lks_route_read_folder, .answer = submit},
    {"POST /update_weight_version", "req-", lks_route_read_version, .answer = submit},
    {"POST /init_weight_transfer_engine", "req-", lks_route_read_group, .answer = submit},
    {"POST /shutdown_weight_transfer_engine", "req-", .answer = leave_trainer},
    {"POST /start_weight_update", "req-", .answer = start_update},
    {"POST /update_weights", "req-", lks_route_read_tensors, submit,
     .body_refused = refuse_transfer},
    {"POST /finish_weight_update", "req-", lks_route_read_finish, submit, .body_is_optional = true},
    {"GET /is_paused", "req-", .answer = is_paused},
    {"GET /is_sleeping", "req-", .answer = is_sleeping},
    {"GET /weight_info", "req-", .answer = weight_info},
    {"GET /get_world_size", "req-", .answer = get_world_size},
    {"GET /server_info", "req-", .answer = server_info},
    {0},
};
