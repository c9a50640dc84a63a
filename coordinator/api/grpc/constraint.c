/* Turns Generate's constraints into the JSON fields of the same names, for the one reader of those.
 */
#include "coordinator/api/grpc/messages.h"

#define KIND(NAME) LOCKSTEP__V1__STRUCTURED_OUTPUTS__KIND_##NAME

/* What is not UTF-8 becomes false, which the reader refuses as no string. */
static json_t *text_of(ProtobufCBinaryData text)
{
    json_t *string = json_stringn(text.len ? (const char *)text.data : "", text.len);

    return string ? string : json_false();
}

static json_t *texts_of(const ProtobufCBinaryData *texts, size_t count)
{
    json_t *list = json_array();

    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, text_of(texts[i]));
    return list;
}

static json_t *kind_of(const Lockstep__V1__StructuredOutputs *message)
{
    switch (message->kind_case) {
    case KIND(JSON):
        return json_pack("{so}", "json", text_of(message->json));
    case KIND(JSON_OBJECT):
        return json_pack("{sb}", "json_object", message->json_object);
    case KIND(REGEX):
        return json_pack("{so}", "regex", text_of(message->regex));
    case KIND(CHOICE):
        return json_pack("{so}", "choice",
                         texts_of(message->choice->texts, message->choice->n_texts));
    case KIND(GRAMMAR):
        return json_pack("{so}", "grammar", text_of(message->grammar));
    default:
        return json_object();
    }
}

static json_t *structured_outputs_of(const Lockstep__V1__StructuredOutputs *message)
{
    json_t *object = kind_of(message);

    if (message->disable_any_whitespace)
        json_object_set_new(object, "disable_any_whitespace", json_true());
    if (message->disable_additional_properties)
        json_object_set_new(object, "disable_additional_properties", json_true());
    if (message->whitespace_pattern.len > 0)
        json_object_set_new(object, "whitespace_pattern", text_of(message->whitespace_pattern));
    return object;
}

static lks_status check_sizes(const Lockstep__V1__GenerateRequest *message, lks_error *err)
{
    const Lockstep__V1__StructuredOutputs *outputs = message->structured_outputs;

    if (message->n_bad_words > LKS_MAX_BAD_WORDS)
        return lks_fail(err, LKS_EINVAL, "bad_words has %zu words, but the limit is %d",
                        message->n_bad_words, LKS_MAX_BAD_WORDS);
    if (!outputs)
        return LKS_OK;
    if (lockstep__v1__structured_outputs__get_packed_size(outputs) > LKS_MAX_GRAMMAR_BYTES)
        return lks_fail(err, LKS_EINVAL, "structured_outputs is larger than the limit of %d bytes",
                        LKS_MAX_GRAMMAR_BYTES);
    return lks_grpc_check_known(&outputs->base, err);
}

lks_status lks_grpc_read_constraint(lks_request *request,
                                    const Lockstep__V1__GenerateRequest *message, json_t **fields,
                                    lks_error *err)
{
    LKS_TRY(check_sizes(message, err));
    for (size_t i = 0; i < message->n_allowed_token_ids; i++)
        LKS_PUSH(&request->constraint.allowed, message->allowed_token_ids[i]);
    if (message->structured_outputs || message->n_bad_words > 0)
        *fields = json_pack(
            "{so?so}", "structured_outputs",
            message->structured_outputs ? structured_outputs_of(message->structured_outputs) : NULL,
            "bad_words", texts_of(message->bad_words, message->n_bad_words));
    return LKS_OK;
}
