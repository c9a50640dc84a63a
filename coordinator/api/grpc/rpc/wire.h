/* The parts of gRPC's wire format that lie above HTTP/2. No I/O, and no trust in the input. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <string.h>

#include "base/buf.h"
#include "base/mem.h"

/* gRPC's status codes, as far as they are used. */
typedef enum {
    LKS_RPC_OK = 0,
    LKS_RPC_CANCELLED = 1,
    LKS_RPC_INVALID_ARGUMENT = 3,
    LKS_RPC_DEADLINE_EXCEEDED = 4,
    LKS_RPC_NOT_FOUND = 5,
    LKS_RPC_ALREADY_EXISTS = 6,
    LKS_RPC_PERMISSION_DENIED = 7,
    LKS_RPC_RESOURCE_EXHAUSTED = 8,
    LKS_RPC_FAILED_PRECONDITION = 9,
    LKS_RPC_ABORTED = 10,
    LKS_RPC_OUT_OF_RANGE = 11,
    LKS_RPC_UNIMPLEMENTED = 12,
    LKS_RPC_INTERNAL = 13,
    LKS_RPC_UNAVAILABLE = 14,
    LKS_RPC_UNAUTHENTICATED = 16,
} lks_rpc_code;

/* A call's bytes are a run of frames, cut anywhere by the transport:
 *
 *     [ compressed: 1 byte ][ size: 4 bytes, big-endian ][ message: size bytes ] */
enum { LKS_FRAME_HEADER = 5 };

void lks_frame_header(uint8_t header[LKS_FRAME_HEADER], size_t size);

/* Set `limit`, and leave the rest zero. The caller frees `message`. */
typedef struct {
    size_t limit;
    uint8_t header[LKS_FRAME_HEADER];
    size_t n_header;
    size_t size;     /* that the header states */
    lks_buf message; /* grows as bytes arrive, whatever the header states */
} lks_framer;

typedef enum {
    LKS_FRAME_PARTIAL,
    LKS_FRAME_WHOLE,      /* take `message`, and call lks_framer_next */
    LKS_FRAME_TOO_LARGE,  /* known from the header alone; the rest cannot be read */
    LKS_FRAME_COMPRESSED, /* likewise */
} lks_frame_state;

/* Takes bytes up to the end of the current frame, and returns how many. */
size_t lks_framer_feed(lks_framer *framer, const uint8_t *data, size_t size);

lks_frame_state lks_framer_state(const lks_framer *framer);
void lks_framer_next(lks_framer *framer);

/* Reads a grpc-timeout header: up to eight digits and a unit. */
bool lks_rpc_parse_timeout(const char *text, size_t size, double *seconds);

/* Appends `message` in the percent-encoding of the grpc-message header. */
void lks_rpc_encode_status(lks_buf *out, const char *message);

/* Memory that is freed all at once. Zero is the empty arena. */
typedef struct {
    LKS_VEC(char *) blocks;
    char *next;
    size_t left; /* after `next` */
} lks_arena;

/* Not zeroed, and aligned for any message. */
void *lks_arena_alloc(lks_arena *arena, size_t count, size_t size) LKS_NEVER_NULL;

/* Ends every allocation, and keeps one block for the next. */
void lks_arena_reset(lks_arena *arena);
void lks_arena_free(lks_arena *arena);

/* Two bytes on the wire can stand for hundreds in memory. A message may take this much. */
static inline size_t lks_rpc_unpack_limit(size_t size)
{
    return 4 * size + (16 << 20);
}

/* Unpacks into the arena. The type must not contain itself, so that the depth is bounded.
 * LKS_RPC_INTERNAL if the bytes are malformed, LKS_RPC_RESOURCE_EXHAUSTED past the limit above. */
lks_rpc_code lks_rpc_unpack(const ProtobufCMessageDescriptor *type, const void *data, size_t size,
                            lks_arena *arena, ProtobufCMessage **out);

/* Appends the packed message. Joining two of one type merges them: lists are joined. */
void lks_rpc_pack(lks_buf *out, const ProtobufCMessage *message);

/* For a bytes field of a message that is only packed. */
static inline ProtobufCBinaryData lks_rpc_string(const char *text)
{
    return (ProtobufCBinaryData){strlen(text), (uint8_t *)text};
}

static inline bool lks_rpc_bytes_equal(ProtobufCBinaryData a, ProtobufCBinaryData b)
{
    return a.len == b.len && (a.len == 0 || memcmp(a.data, b.data, a.len) == 0);
}
