#include "coordinator/api/http/message.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

enum { MAX_CHUNK_LINE = 4096, MAX_SIZE_DIGITS = 15 };

static const char blanks[] = " \t";

static bool refuse(lks_http_fault *fault, int status, const char *message)
{
    *fault = (lks_http_fault){status, message};
    return false;
}

static bool is_token(const char *text)
{
    const char *c = text;

    while (*c && (isalnum((unsigned char)*c) || strchr("!#$%&'*+-.^_`|~", *c)))
        c++;
    return c > text && !*c;
}

/* Whether a comma-separated list holds `word`. */
static bool lists(const char *list, const char *word)
{
    while (*(list += strspn(list, ", \t"))) {
        const size_t length = strcspn(list, ", \t");

        if (length == strlen(word) && strncasecmp(list, word, length) == 0)
            return true;
        list += length;
    }
    return false;
}

static bool read_request_line(lks_http_message *m, char *line, lks_http_fault *fault)
{
    m->method = strsep(&line, " ");

    char *target = strsep(&line, " ");

    if (!is_token(m->method) || !line || !*target || strncmp(line, "HTTP/", 5) != 0)
        return refuse(fault, 400, "the request does not start with METHOD PATH HTTP/1.1");
    m->old_version = strcmp(line, "HTTP/1.0") == 0;
    m->keep_alive = !m->old_version;
    if (!m->old_version && strcmp(line, "HTTP/1.1") != 0)
        return refuse(fault, 505, "this port speaks HTTP/1.1; for gRPC, use the --grpc address");
    m->query = strchr(target, '?') ? strchr(target, '?') + 1 : NULL;
    target[strcspn(target, "?")] = '\0';
    if (strncasecmp(target, "http://", 7) == 0)
        target += 7 + strcspn(target + 7, "/");
    m->path = target;
    return true;
}

static bool read_length(lks_http_message *m, const char *value, lks_http_fault *fault)
{
    const size_t digits = strspn(value, "0123456789");

    if (digits == 0 || value[digits] || m->has_length)
        return refuse(fault, 400, "Content-Length must be one number");
    m->has_length = true;
    m->left = LKS_MIN(strtoull(value, NULL, 10), SIZE_MAX / 2);
    return true;
}

static bool use_header(lks_http_message *m, const char *name, const char *value,
                       lks_http_fault *fault)
{
    if (strcasecmp(name, "Content-Length") == 0)
        return read_length(m, value, fault);
    if (strcasecmp(name, "Transfer-Encoding") == 0) {
        if (strcasecmp(value, "chunked") != 0 || m->chunked || m->old_version)
            return refuse(fault, 400, "the only Transfer-Encoding is HTTP/1.1's chunked");
        m->chunked = true;
    } else if (strcasecmp(name, "Content-Encoding") == 0) {
        if (strcasecmp(value, "identity") != 0)
            return refuse(fault, 415, "Content-Encoding is not supported: send the body as it is");
    } else if (strcasecmp(name, "Connection") == 0) {
        m->keep_alive &= !lists(value, "close");
    } else if (strcasecmp(name, "Expect") == 0) {
        m->expects_continue = !m->old_version && lists(value, "100-continue");
    } else if (strcasecmp(name, "Authorization") == 0) {
        m->authorization = value;
    } else if (strcasecmp(name, "X-Api-Key") == 0) {
        m->x_api_key = value;
    } else if (strcasecmp(name, "X-Request-Id") == 0) {
        m->request_id = value;
    } else if (strcasecmp(name, "Origin") == 0) {
        m->origin = value;
    } else if (strcasecmp(name, "Host") == 0) {
        m->host = value;
    } else if (strcasecmp(name, "User-Agent") == 0) {
        m->user_agent = value;
    } else if (strcasecmp(name, "Access-Control-Request-Headers") == 0) {
        m->requested_headers = value;
    }
    return true;
}

static bool read_header(lks_http_message *m, char *line, lks_http_fault *fault)
{
    const char *name = strsep(&line, ":");

    if (!line || !is_token(name))
        return refuse(fault, 400, "a header is not of the form Name: value");
    line += strspn(line, blanks);
    for (size_t n = strlen(line); n > 0 && strchr(blanks, line[n - 1]); n--)
        line[n - 1] = '\0';
    return use_header(m, name, line, fault);
}

/* The head's lines each end in a NUL. */
static bool read_head(lks_http_message *m, lks_http_fault *fault)
{
    for (size_t at = 0, length; at < m->head.size; at += length + 1) {
        char *line = m->head.data + at;

        length = strlen(line);
        if (!(at == 0 ? read_request_line(m, line, fault) : read_header(m, line, fault)))
            return false;
    }
    if (m->chunked && m->has_length)
        return refuse(fault, 400, "a request has Content-Length or Transfer-Encoding, not both");
    m->at = m->chunked ? LKS_AT_SIZE : m->left > 0 ? LKS_AT_DATA : LKS_AT_END;
    return true;
}

static bool read_chunk_size(lks_http_message *m, const char *line, lks_http_fault *fault)
{
    const size_t digits = strspn(line, "0123456789abcdefABCDEF");
    const char next = line[digits + strspn(line + digits, blanks)];

    if (digits == 0 || digits > MAX_SIZE_DIGITS || (next && next != ';'))
        return refuse(fault, 400, "a chunk of the body does not start with its size");
    m->left = strtoull(line, NULL, 16);
    m->at = m->left > 0 ? LKS_AT_DATA : LKS_AT_TRAILER;
    return true;
}

/* `line` has no line end, and ends in a NUL. */
static bool use_line(lks_http_message *m, lks_text line, lks_http_fault *fault)
{
    switch (m->at) {
    case LKS_AT_HEAD:
        if (line.size > 0)
            lks_buf_add(&m->head, line.data, line.size + 1);
        return line.size > 0 || m->head.size == 0 || read_head(m, fault);
    case LKS_AT_SIZE:
        return read_chunk_size(m, line.data, fault);
    case LKS_AT_DATA_END:
        m->at = LKS_AT_SIZE;
        return line.size == 0 || refuse(fault, 400, "a chunk of the body is longer than its size");
    default:
        m->trailer_bytes += line.size;
        if (line.size == 0)
            m->at = LKS_AT_END;
        return true;
    }
}

static bool check_line_part(const lks_http_message *m, lks_text part, lks_http_fault *fault)
{
    const size_t length = m->line.size + part.size;

    /* This is also how a client that speaks TLS gets an answer at once. */
    for (size_t i = 0; i < part.size; i++)
        if (iscntrl((unsigned char)part.data[i]) && part.data[i] != '\t' && part.data[i] != '\r')
            return refuse(fault, 400, "the request is not plain HTTP: it has a control character");
    if (m->at == LKS_AT_SIZE || m->at == LKS_AT_DATA_END)
        return length <= MAX_CHUNK_LINE || refuse(fault, 400, "a chunk's line is too long");
    return m->head.size + m->trailer_bytes + length <= LKS_MAX_HEAD_BYTES ||
           refuse(fault, 431, "the path and the headers are longer than the limit of 64 KiB");
}

static bool take_line(lks_http_message *m, lks_text *input, lks_http_fault *fault)
{
    const char *end = memchr(input->data, '\n', input->size);
    const lks_text part =
        lks_text_slice(*input, 0, end ? (size_t)(end - input->data) : input->size);
    lks_buf *line = &m->line;

    if (!check_line_part(m, part, fault))
        return false;
    lks_buf_add(line, part.data, part.size);
    *input = lks_text_slice(*input, part.size + (end != NULL), input->size);
    if (!end)
        return true;

    const bool has_cr = line->size > 0 && line->data[line->size - 1] == '\r';

    lks_buf_truncate(line, line->size - has_cr);
    /* A head that was typed by hand may lack its CRs. */
    if (strchr(lks_buf_text(line).data, '\r') || (!has_cr && m->at != LKS_AT_HEAD))
        return refuse(fault, 400, "a line does not end in CR LF");

    const bool used = use_line(m, lks_buf_text(line), fault);

    lks_buf_truncate(line, 0);
    return used;
}

static void take_data(lks_http_message *m, lks_text *input)
{
    const size_t size = LKS_MIN(m->left, input->size);

    lks_buf_add(&m->body, input->data, size);
    *input = lks_text_slice(*input, size, input->size);
    m->left -= size;
    if (m->left == 0)
        m->at = m->chunked ? LKS_AT_DATA_END : LKS_AT_END;
}

lks_http_progress lks_http_read(lks_http_message *m, lks_text *input, lks_http_fault *fault)
{
    while (m->at != LKS_AT_END && input->size > 0) {
        const bool in_head = m->at == LKS_AT_HEAD;

        if (m->at == LKS_AT_DATA)
            take_data(m, input);
        else if (!take_line(m, input, fault))
            return LKS_HTTP_FAULT;
        if (in_head && m->at != LKS_AT_HEAD)
            return LKS_HTTP_HEAD;
    }
    return m->at == LKS_AT_END ? LKS_HTTP_WHOLE : LKS_HTTP_MORE;
}

bool lks_http_has_more(const lks_http_message *m)
{
    return m->at != LKS_AT_HEAD && m->at != LKS_AT_END;
}

void lks_http_message_free(lks_http_message *m)
{
    lks_buf_free(&m->body);
    lks_buf_free(&m->head);
    lks_buf_free(&m->line);
    *m = (lks_http_message){0};
}
