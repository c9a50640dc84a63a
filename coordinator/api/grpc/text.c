/* Tokenize and Detokenize, which work and pack their replies off the loop. */
#include "coordinator/api/grpc/api.h"
#include "text/utf8.h"

typedef struct {
    const lks_model_files *model;
    bool special; /* add or skip special tokens */
    lks_buf text;
    lks_token_list ids;
    lks_buf reply;
    lks_error err;
} job;

static job *create_job(const lks_grpc *grpc, bool special)
{
    job *j = lks_alloc(1, sizeof *j);

    j->model = grpc->server->runtime->model;
    j->special = special;
    return j;
}

static void answer(void *argument, lks_rpc_call *call)
{
    job *j = argument;

    if (call && j->err.status != LKS_OK) {
        lks_grpc_fail(call, &j->err);
    } else if (call) {
        lks_rpc_call_send_packed(call, &j->reply);
        lks_rpc_call_finish(call, LKS_RPC_OK, NULL);
    }
    lks_buf_free(&j->text);
    lks_buf_free(&j->reply);
    free(j->ids.items);
    free(j);
}

static void encode(void *argument)
{
    job *j = argument;
    Lockstep__V1__TokenizeResponse out = LOCKSTEP__V1__TOKENIZE_RESPONSE__INIT;

    if (lks_tokenizer_encode(j->model->tokenizer, lks_buf_text(&j->text).data, j->text.size,
                             j->special, &j->ids, &j->err) != LKS_OK)
        return;
    out.token_ids = j->ids.items;
    out.n_token_ids = j->ids.count;
    lks_rpc_pack(&j->reply, &out.base);
}

void lks_grpc_tokenize(void *grpc, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__TokenizeRequest *request = message;
    job *j =
        create_job(grpc, !request->optional_add_special_tokens_case || request->add_special_tokens);

    if (request->text.len > 0)
        lks_buf_add(&j->text, request->text.data, request->text.len);
    lks_grpc_run_errand(grpc, call, j->text.size, encode, answer, j);
}

static lks_status check_ids(const job *j, lks_error *err)
{
    const lks_tokenizer *tokenizer = j->model->tokenizer;
    /* The embedding's padding can be among a reply's best tokens, so it has to pass. */
    const int32_t known = LKS_MAX(j->model->config.vocab, lks_tokenizer_size(tokenizer));

    LKS_TRY(lks_check_token_ids("token_ids", j->ids.items, j->ids.count, known, err));
    return lks_tokenizer_check_decode(tokenizer, "token_ids", j->ids.items, j->ids.count, err);
}

static void decode(void *argument)
{
    job *j = argument;
    Lockstep__V1__DetokenizeResponse out = LOCKSTEP__V1__DETOKENIZE_RESPONSE__INIT;

    if (check_ids(j, &j->err) != LKS_OK)
        return;
    lks_tokenizer_decode(j->model->tokenizer, j->ids.items, j->ids.count, j->special, &j->text);
    out.text = (ProtobufCBinaryData){j->text.size, (uint8_t *)j->text.data};
    lks_rpc_pack(&j->reply, &out.base);
}

void lks_grpc_detokenize(void *grpc, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__DetokenizeRequest *request = message;
    const size_t n = request->n_token_ids, bytes = n * sizeof(int32_t);
    job *j = create_job(grpc, request->skip_special_tokens);

    j->ids = (lks_token_list){lks_memdup(request->token_ids, bytes), n, n};
    lks_grpc_run_errand(grpc, call, bytes, decode, answer, j);
}
