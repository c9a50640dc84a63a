#include "coordinator/api/http/error.h"

#include <string.h>

#include "coordinator/request/json_text.h"

void lks_api_error_classify(lks_api_error *error)
{
    const lks_status rc = error->cause.status;

    error->status = rc == LKS_ENOTFOUND ? 404 : rc == LKS_EIO ? 500 : 400;
    error->code = rc == LKS_ENOTFOUND      ? "model_not_found"
                  : rc == LKS_EUNSUPPORTED ? "unsupported_parameter"
                  : rc == LKS_ECONTEXT     ? "context_length_exceeded"
                                           : NULL;
    error->quotes_request = true;
}

static void put_optional(lks_buf *out, const char *name, const char *text)
{
    lks_buf_printf(out, ",\"%s\":", name);
    if (text && *text)
        lks_json_string(out, text, strlen(text));
    else
        lks_buf_puts(out, "null");
}

void lks_api_error_write(lks_buf *out, const lks_api_error *error)
{
    lks_buf_puts(out, "{\"error\":{\"message\":");
    lks_json_string(out, error->cause.message, strlen(error->cause.message));
    put_optional(out, "type",
                 error->status == 429   ? "rate_limit_error"
                 : error->status >= 500 ? "server_error"
                                        : "invalid_request_error");
    put_optional(out, "param", error->cause.field);
    put_optional(out, "code", error->code);
    lks_buf_puts(out, "}}");
}

/* A message starts with the place that it is about. */
void lks_reword_error(const json_t *origins, lks_error *err)
{
    const lks_error said = *err;
    const size_t length = strcspn(said.message, " .:");
    const char *place = json_string_value(json_object_getn(origins, said.message, length));
    const char *field = json_string_value(json_object_get(origins, said.field));

    if (place)
        lks_error_set(err, said.status, "%s%s", place, said.message + length);
    lks_error_blame(err, field ? field : said.field);
}
