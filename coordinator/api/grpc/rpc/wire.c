#include "coordinator/api/grpc/rpc/wire.h"

enum { BLOCK = 128 << 10, ALIGNMENT = 8 };

void lks_frame_header(uint8_t header[LKS_FRAME_HEADER], size_t size)
{
    header[0] = 0;
    for (int i = LKS_FRAME_HEADER - 1; i > 0; i--, size >>= 8)
        header[i] = (uint8_t)size;
}

lks_frame_state lks_framer_state(const lks_framer *framer)
{
    if (framer->n_header < LKS_FRAME_HEADER)
        return LKS_FRAME_PARTIAL;
    if (framer->header[0] != 0)
        return LKS_FRAME_COMPRESSED;
    if (framer->size > framer->limit)
        return LKS_FRAME_TOO_LARGE;
    return framer->message.size == framer->size ? LKS_FRAME_WHOLE : LKS_FRAME_PARTIAL;
}

size_t lks_framer_feed(lks_framer *framer, const uint8_t *data, size_t size)
{
    size_t used = 0;

    for (; used < size && framer->n_header < LKS_FRAME_HEADER; used++) {
        if (framer->n_header > 0)
            framer->size = framer->size << 8 | data[used];
        framer->header[framer->n_header++] = data[used];
    }
    if (used < size && lks_framer_state(framer) == LKS_FRAME_PARTIAL) {
        const size_t more = LKS_MIN(size - used, framer->size - framer->message.size);

        lks_buf_add(&framer->message, data + used, more);
        used += more;
    }
    return used;
}

void lks_framer_next(lks_framer *framer)
{
    lks_buf_free(&framer->message);
    *framer = (lks_framer){.limit = framer->limit};
}

bool lks_rpc_parse_timeout(const char *text, size_t size, double *seconds)
{
    static const struct {
        char name;
        double seconds;
    } units[] = {{'H', 3600}, {'M', 60}, {'S', 1}, {'m', 1e-3}, {'u', 1e-6}, {'n', 1e-9}};
    int count = 0;

    if (size < 2 || size > 9)
        return false;
    for (size_t i = 0; i < size - 1; i++) {
        if (text[i] < '0' || text[i] > '9')
            return false;
        count = 10 * count + (text[i] - '0');
    }
    for (size_t i = 0; i < LKS_COUNT(units); i++) {
        if (units[i].name == text[size - 1]) {
            *seconds = count * units[i].seconds;
            return true;
        }
    }
    return false;
}

void lks_rpc_encode_status(lks_buf *out, const char *message)
{
    for (const char *at = message; *at; at++) {
        const unsigned char c = (unsigned char)*at;
        /* HTTP/2 forbids a space at either end of a value. */
        const bool inner_space = c == ' ' && at > message && at[1];

        if (inner_space || (c > ' ' && c <= '~' && c != '%'))
            lks_buf_putc(out, *at);
        else
            lks_buf_printf(out, "%%%02X", c);
    }
}

static char *add_block(lks_arena *arena, size_t size)
{
    char *block = lks_realloc(NULL, size, 1);

    LKS_PUSH(&arena->blocks, block);
    return block;
}

void *lks_arena_alloc(lks_arena *arena, size_t count, size_t size)
{
    const size_t bytes = LKS_ROUND_UP(count * size, ALIGNMENT);
    const bool large = bytes > BLOCK / 4;
    char *start;

    /* The first block is always a plain one, for lks_arena_reset to keep. */
    if (!arena->next || (bytes > arena->left && !large)) {
        arena->next = add_block(arena, BLOCK);
        arena->left = BLOCK;
    }
    if (bytes > arena->left)
        return add_block(arena, bytes);
    start = arena->next;
    arena->next += bytes;
    arena->left -= bytes;
    return start;
}

void lks_arena_reset(lks_arena *arena)
{
    if (arena->blocks.count == 0)
        return;
    while (arena->blocks.count > 1)
        free(arena->blocks.items[--arena->blocks.count]);
    arena->next = arena->blocks.items[0];
    arena->left = BLOCK;
}

void lks_arena_free(lks_arena *arena)
{
    for (size_t i = 0; i < arena->blocks.count; i++)
        free(arena->blocks.items[i]);
    free(arena->blocks.items);
    *arena = (lks_arena){0};
}

typedef struct {
    lks_arena *arena;
    size_t left;
    bool exhausted;
} allowance;

static void *take(void *context, size_t size)
{
    allowance *a = context;

    if (size > a->left) {
        a->exhausted = true;
        return NULL;
    }
    a->left -= LKS_MIN(a->left, LKS_ROUND_UP(size, ALIGNMENT));
    return lks_arena_alloc(a->arena, size, 1);
}

/* Nothing is given back, which also bounds the work of merging a message that is sent in pieces. */
static void keep(void *context, void *pointer)
{
    (void)context;
    (void)pointer;
}

lks_rpc_code lks_rpc_unpack(const ProtobufCMessageDescriptor *type, const void *data, size_t size,
                            lks_arena *arena, ProtobufCMessage **out)
{
    allowance a = {.arena = arena, .left = lks_rpc_unpack_limit(size)};
    ProtobufCAllocator allocator = {take, keep, &a};

    *out = protobuf_c_message_unpack(type, &allocator, size, data);
    if (*out)
        return LKS_RPC_OK;
    return a.exhausted ? LKS_RPC_RESOURCE_EXHAUSTED : LKS_RPC_INTERNAL;
}

void lks_rpc_pack(lks_buf *out, const ProtobufCMessage *message)
{
    const size_t size = protobuf_c_message_get_packed_size(message);

    out->data = lks_grow(out->data, &out->capacity, out->size + size + 1, 1);
    out->size += protobuf_c_message_pack(message, (uint8_t *)out->data + out->size);
    out->data[out->size] = '\0';
}
