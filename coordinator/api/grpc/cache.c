/* CacheEvents and ClearCache. An event is packed as a whole CacheEventsResponse, and those of one
 * turn of the loop are joined into one message. */
#include "coordinator/api/grpc/api.h"

#define KIND(name) LOCKSTEP__V1__CACHE_EVENT__KIND__KIND_##name

enum { MAX_SUBSCRIBERS = 64, MESSAGE_BYTES = 256 << 10 };

typedef struct lks_subscriber {
    LIST_ENTRY(lks_subscriber) link;
    lks_grpc *grpc;
    lks_rpc_call *call;
    bool with_tokens;
    lks_buf pending;
    struct event *flush;
    size_t allowance; /* the snapshot's size: a reader is not behind for having asked for that */
} subscriber;

static void send_pending(subscriber *s)
{
    if (s->pending.size > 0)
        lks_rpc_call_send_packed(s->call, &s->pending);
    lks_buf_truncate(&s->pending, 0);
}

static void on_flush(evutil_socket_t fd, short what, void *context)
{
    subscriber *s = context;

    (void)fd;
    (void)what;
    if (lks_rpc_call_is_behind(s->call, s->allowance))
        lks_rpc_call_finish(s->call, LKS_RPC_RESOURCE_EXHAUSTED,
                            "the events are not read fast enough: call again for a new snapshot");
    else
        send_pending(s);
}

static void add_event(subscriber *s, Lockstep__V1__CacheEvent__Kind kind,
                      const lks_cache_event *event)
{
    Lockstep__V1__CacheEventsResponse part = LOCKSTEP__V1__CACHE_EVENTS_RESPONSE__INIT;
    Lockstep__V1__CacheEvent out = LOCKSTEP__V1__CACHE_EVENT__INIT, *list = &out;

    out.number = event->number;
    /* A client that knows no groups skips these kinds, and so hears of each page once. */
    if (event->group > 0)
        kind = event->kind == LKS_CACHE_STORED ? KIND(GROUP_STORED) : KIND(GROUP_EVICTED);
    out.kind = kind;
    out.hash = event->hash;
    out.cache_group = (uint32_t)event->group;
    out.parent_hash = event->parent_hash;
    out.first_page = event->first;
    if (s->with_tokens && event->tokens && event->group == 0) {
        out.token_ids = (int32_t *)event->tokens;
        out.n_token_ids = (size_t)s->grpc->server->runtime->capacity.page_size;
    }
    part.n_events = 1;
    part.events = &list;
    if (s->pending.size >= MESSAGE_BYTES)
        send_pending(s);
    lks_rpc_pack(&s->pending, &part.base);
}

static void on_change(void *context, const lks_cache_event *event)
{
    static const Lockstep__V1__CacheEvent__Kind kinds[] = {
        [LKS_CACHE_STORED] = KIND(STORED),
        [LKS_CACHE_EVICTED] = KIND(EVICTED),
        [LKS_CACHE_CLEARED] = KIND(CLEARED),
        [LKS_CACHE_STATE_STORED] = KIND(STATE_STORED),
        [LKS_CACHE_STATE_EVICTED] = KIND(STATE_EVICTED)};
    const lks_grpc *grpc = context;

    for (subscriber *s = LIST_FIRST(&grpc->subscribers); s; s = LIST_NEXT(s, link)) {
        if (lks_rpc_call_key(s->call) != event->api_key)
            continue;
        if (s->pending.size == 0)
            event_active(s->flush, 0, 0);
        add_event(s, kinds[event->kind], event);
    }
}

static void on_snapshot_page(void *context, const lks_cache_event *event)
{
    add_event(context, event->kind == LKS_CACHE_STORED ? KIND(SNAPSHOT_PAGE) : KIND(STATE_STORED),
              event);
}

static void unsubscribe(void *state)
{
    subscriber *s = state;

    LIST_REMOVE(s, link);
    if (--s->grpc->n_subscribers == 0)
        lks_engine_listen(lks_grpc_engine(s->grpc), NULL, NULL);
    event_free(s->flush);
    lks_buf_free(&s->pending);
    free(s);
}

void lks_grpc_cache_events(void *context, lks_rpc_call *call, const void *message)
{
    const Lockstep__V1__CacheEventsRequest *request = message;
    lks_grpc *grpc = context;
    lks_engine *engine = lks_grpc_engine(grpc);
    lks_cache_event end = {0};
    subscriber *s;

    if (grpc->n_subscribers == MAX_SUBSCRIBERS) {
        lks_rpc_call_fail(call, LKS_RPC_RESOURCE_EXHAUSTED,
                          "%d calls of CacheEvents are open, which is the limit", MAX_SUBSCRIBERS);
        return;
    }
    s = lks_alloc(1, sizeof *s);
    s->grpc = grpc;
    s->call = call;
    s->with_tokens = request->include_token_ids;
    s->flush = lks_rpc_need(event_new(grpc->server->base, -1, 0, on_flush, s));
    LIST_INSERT_HEAD(&grpc->subscribers, s, link);
    grpc->n_subscribers++;
    lks_rpc_call_keep(call, s, unsubscribe);
    lks_engine_listen(engine, on_change, grpc);

    end.number = lks_engine_snapshot(engine, lks_rpc_call_key(call),
                                     request->omit_snapshot ? NULL : on_snapshot_page, s);
    add_event(s, KIND(SNAPSHOT_END), &end);
    send_pending(s);
    s->allowance = lks_rpc_call_backlog(call);
}

void lks_grpc_clear_cache(void *grpc, lks_rpc_call *call, const void *request)
{
    lks_engine *engine = lks_grpc_engine(grpc);
    Lockstep__V1__ClearCacheResponse out = LOCKSTEP__V1__CLEAR_CACHE_RESPONSE__INIT;

    (void)request;
    out.cleared_pages = (uint32_t)lks_engine_whole_pages(engine).cached;
    lks_engine_clear_cache(engine);
    lks_rpc_call_reply(call, &out.base);
}
