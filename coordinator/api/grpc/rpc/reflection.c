#include "coordinator/api/grpc/rpc/reflection.h"

#include <assert.h>

#include "proto/grpc/reflection/v1/reflection.pb-c.h"
#include "proto/outline.pb-c.h"

#define ASKS(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_REQUEST__MESSAGE_REQUEST_##name
#define GIVES(name) GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__MESSAGE_RESPONSE_##name

typedef Grpc__Reflection__V1__ServerReflectionRequest question;
typedef Grpc__Reflection__V1__ServerReflectionResponse answer;

typedef enum { FILE_NAME = 1, MESSAGE_NAME = 2, OTHER_SYMBOL = 4 } name_kind;

typedef struct {
    char *name;
    name_kind kind;
    ProtobufCBinaryData *file;
} entry;

struct lks_reflection {
    const lks_rpc *rpc;
    Lks__Outline__Set *set;
    LKS_VEC(entry) entries;
    ProtobufCBinaryData *file; /* being indexed */
};

/* Returns the full name. */
static const char *add_name(lks_reflection *r, const char *scope, ProtobufCBinaryData name,
                            name_kind kind)
{
    char *full = lks_format("%s%s%.*s", scope, *scope ? "." : "", (int)name.len, name.data);

    LKS_PUSH(&r->entries, (entry){full, kind, r->file});
    return full;
}

/* An enum's values belong to the scope around it, and a service's methods to the service. */
static void add_groups(lks_reflection *r, const char *scope, Lks__Outline__Group **groups, size_t n,
                       bool enums)
{
    for (size_t i = 0; i < n; i++) {
        const char *name = add_name(r, scope, groups[i]->name, OTHER_SYMBOL);

        for (size_t j = 0; j < groups[i]->n_members; j++)
            add_name(r, enums ? scope : name, groups[i]->members[j]->name, OTHER_SYMBOL);
    }
}

static void add_messages(lks_reflection *r, const char *scope, Lks__Outline__Message **messages,
                         size_t n)
{
    for (size_t i = 0; i < n; i++) {
        const Lks__Outline__Message *message = messages[i];
        const char *name = add_name(r, scope, message->name, MESSAGE_NAME);

        for (size_t j = 0; j < message->n_fields; j++)
            add_name(r, name, message->fields[j]->name, OTHER_SYMBOL);
        add_messages(r, name, message->messages, message->n_messages);
        add_groups(r, name, message->enums, message->n_enums, true);
    }
}

static void add_file(lks_reflection *r, ProtobufCBinaryData *packed)
{
    Lks__Outline__File *file = lks__outline__file__unpack(NULL, packed->len, packed->data);

    assert(file);

    char *package = lks_format("%.*s", (int)file->package.len, file->package.data);

    r->file = packed;
    add_name(r, "", file->name, FILE_NAME);
    add_messages(r, package, file->messages, file->n_messages);
    add_groups(r, package, file->enums, file->n_enums, true);
    add_groups(r, package, file->services, file->n_services, false);
    free(package);
    lks__outline__file__free_unpacked(file, NULL);
}

static ProtobufCBinaryData *find(const lks_reflection *r, ProtobufCBinaryData name, unsigned kinds)
{
    for (size_t i = 0; i < r->entries.count; i++) {
        const entry *e = &r->entries.items[i];

        if ((e->kind & kinds) && lks_rpc_bytes_equal(name, lks_rpc_string(e->name)))
            return e->file;
    }
    return NULL;
}

static void send_error(lks_rpc_call *call, answer a, lks_rpc_code code, const char *message)
{
    Grpc__Reflection__V1__ErrorResponse error = GRPC__REFLECTION__V1__ERROR_RESPONSE__INIT;

    error.error_code = (int32_t)code;
    error.error_message = lks_rpc_string(message);
    a.message_response_case = GIVES(ERROR_RESPONSE);
    a.error_response = &error;
    lks_rpc_call_send(call, &a.base);
}

static void send_file(lks_rpc_call *call, answer a, ProtobufCBinaryData *file)
{
    Grpc__Reflection__V1__FileDescriptorResponse files =
        GRPC__REFLECTION__V1__FILE_DESCRIPTOR_RESPONSE__INIT;

    if (!file) {
        send_error(call, a, LKS_RPC_NOT_FOUND, "there is no such file or symbol");
        return;
    }
    files.n_file_descriptor_proto = 1;
    files.file_descriptor_proto = file;
    a.message_response_case = GIVES(FILE_DESCRIPTOR_RESPONSE);
    a.file_descriptor_response = &files;
    lks_rpc_call_send(call, &a.base);
}

static void send_extensions(const lks_reflection *r, lks_rpc_call *call, answer a,
                            ProtobufCBinaryData type)
{
    Grpc__Reflection__V1__ExtensionNumberResponse none =
        GRPC__REFLECTION__V1__EXTENSION_NUMBER_RESPONSE__INIT;

    if (!find(r, type, MESSAGE_NAME)) {
        send_error(call, a, LKS_RPC_NOT_FOUND, "there is no such message");
        return;
    }
    none.base_type_name = type;
    a.message_response_case = GIVES(ALL_EXTENSION_NUMBERS_RESPONSE);
    a.all_extension_numbers_response = &none;
    lks_rpc_call_send(call, &a.base);
}

static void send_services(const lks_reflection *r, lks_rpc_call *call, answer a)
{
    Grpc__Reflection__V1__ListServiceResponse list =
        GRPC__REFLECTION__V1__LIST_SERVICE_RESPONSE__INIT;
    lks_arena arena = {0};

    while (lks_rpc_service_at(r->rpc, list.n_service))
        list.n_service++;
    list.service = lks_arena_alloc(&arena, list.n_service, sizeof(void *));
    for (size_t i = 0; i < list.n_service; i++) {
        list.service[i] = lks_arena_alloc(&arena, 1, sizeof **list.service);
        grpc__reflection__v1__service_response__init(list.service[i]);
        list.service[i]->name = lks_rpc_string(lks_rpc_service_at(r->rpc, i)->name);
    }
    a.message_response_case = GIVES(LIST_SERVICES_RESPONSE);
    a.list_services_response = &list;
    lks_rpc_call_send(call, &a.base);
    lks_arena_free(&arena);
}

static void reflect(void *context, lks_rpc_call *call, const void *request)
{
    const lks_reflection *r = context;
    const question *q = request;
    answer a = GRPC__REFLECTION__V1__SERVER_REFLECTION_RESPONSE__INIT;

    if (!q) {
        lks_rpc_call_finish(call, LKS_RPC_OK, NULL);
        return;
    }
    a.valid_host = q->host;
    a.original_request = (question *)q;
    switch (q->message_request_case) {
    case ASKS(FILE_BY_FILENAME):
        send_file(call, a, find(r, q->file_by_filename, FILE_NAME));
        break;
    case ASKS(FILE_CONTAINING_SYMBOL):
        send_file(call, a, find(r, q->file_containing_symbol, MESSAGE_NAME | OTHER_SYMBOL));
        break;
    case ASKS(FILE_CONTAINING_EXTENSION):
        send_file(call, a, NULL);
        break;
    case ASKS(ALL_EXTENSION_NUMBERS_OF_TYPE):
        send_extensions(r, call, a, q->all_extension_numbers_of_type);
        break;
    case ASKS(LIST_SERVICES):
        send_services(r, call, a);
        break;
    default:
        send_error(call, a, LKS_RPC_INVALID_ARGUMENT, "the request asks nothing");
    }
}

lks_reflection *lks_reflection_create(lks_rpc *rpc, const void *descriptors, size_t size)
{
    static const char *const names[] = {"grpc.reflection.v1.ServerReflection",
                                        "grpc.reflection.v1alpha.ServerReflection"};
    static const lks_rpc_method method = {
        "ServerReflectionInfo", &grpc__reflection__v1__server_reflection_request__descriptor,
        .handle = reflect, .stream = true};
    lks_reflection *r = lks_alloc(1, sizeof *r);

    r->rpc = rpc;
    r->set = lks__outline__set__unpack(NULL, size, descriptors);
    assert(r->set);
    for (size_t i = 0; i < r->set->n_files; i++)
        add_file(r, &r->set->files[i]);
    for (size_t i = 0; i < LKS_COUNT(names); i++)
        lks_rpc_add(rpc, &(lks_rpc_service){.name = names[i],
                                            .methods = &method,
                                            .n_methods = 1,
                                            .context = r,
                                            .max_message = LKS_RPC_SMALL_MESSAGE});
    return r;
}

void lks_reflection_destroy(lks_reflection *r)
{
    for (size_t i = 0; i < r->entries.count; i++)
        free(r->entries.items[i].name);
    free(r->entries.items);
    lks__outline__set__free_unpacked(r->set, NULL);
    free(r);
}
