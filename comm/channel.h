/* The step channel: commands from the coordinator to every worker, and reports back.
 *
 *                      ┌── lks_link (rank 0)
 *          lks_channel ┼── lks_link (rank 1)        ZeroMQ ROUTER and DEALER
 *                      └── ...
 *
 * Nothing is dropped and order is kept. A send never blocks: messages queue for a slow peer, and
 * the coordinator keeps commands for a rank that has not connected yet. Every message is numbered,
 * and a gap in those numbers or in Step.number is an error.
 *
 * On one host the channel is a Unix socket, and does not notice a peer's death. Over TCP it is
 * encrypted, each end proves that it has the key, and each notices when the other is lost.
 *
 * One thread at a time uses each end. After an error, an end is only good for closing. */
#pragma once

#include "comm/tcp.h"
#include "proto/step.pb-c.h"

enum {
    LKS_MAX_MESSAGE_BYTES = 256 << 20, /* packed; a larger message fails with LKS_EFULL */
    LKS_MAX_STRANGERS = 64, /* TCP connections that are not ranks'; past it the oldest is closed */
    LKS_WAIT_FOREVER = -1,
};

typedef struct lks_channel lks_channel;
typedef struct lks_link lks_link;

/* Listens at a ZeroMQ address for `ranks` workers. Whoever can reach the address is trusted, so an
 * ipc:// socket belongs in a private folder. The caller owns *out, which is NULL on failure. */
lks_status lks_channel_open(const char *address, int ranks, lks_channel **out, lks_error *err);

/* As that, at a resolved address. A worker whose key, build, number of ranks or ticket is wrong is
 * turned away with a warning. Workers get in only during a receive. If it `gives_ticket`, the first
 * rank 0 that asks gets it, and so does the next if that job leaves before it is whole. */
lks_status lks_channel_open_tcp(const lks_tcp *tcp, int ranks, bool gives_ticket, lks_channel **out,
                                lks_error *err);
int lks_channel_port(const lks_channel *channel);

/* Packs the command once and queues it for every rank. */
lks_status lks_channel_broadcast(lks_channel *channel, const Lks__Wire__Command *command,
                                 lks_error *err);

/* Sleeps until a report arrives, `wake_fd` (or -1) is readable, a signal is handled or `timeout_ms`
 * pass. A waiting report comes first; without one *out is NULL. `wake_fd` is not read.
 * Over TCP it fails with LKS_EWORKER if a rank is lost after all have joined, and no report waits.
 * The caller frees *out with lks__wire__report__free_unpacked(*out, NULL). */
lks_status lks_channel_receive(lks_channel *channel, int wake_fd, int timeout_ms,
                               Lks__Wire__Report **out, lks_error *err);

/* Over TCP: drops reports until every rank that joined has left, and returns whether they have. */
bool lks_channel_await_ranks(lks_channel *channel, int timeout_ms);

/* LKS_RANK_NAME once the rank has said Hello, and just "rank R" before. */
const char *lks_channel_name(const lks_channel *channel, int rank);

/* For an event loop; never read it. It signals an edge, which a broadcast can swallow: when it is
 * readable, and after each broadcast, receive with a timeout of 0 until there is no report. */
int lks_channel_fd(const lks_channel *channel);

/* Accepts NULL. Queued commands are dropped. */
void lks_channel_close(lks_channel *channel);

/* Connects in the background; the coordinator need not listen yet. Ownership as in
 * lks_channel_open. */
lks_status lks_link_open(const char *address, int rank, lks_link **out, lks_error *err);

/* Returns once the coordinator has let this rank in, and leaves the group's ticket in *tcp. Without
 * a ticket it waits up to `timeout_ms` for a coordinator to listen. Ownership as above. */
lks_status lks_link_open_tcp(lks_tcp *tcp, int rank, int ranks, int timeout_ms, lks_link **out,
                             lks_error *err);

/* Over TCP: sleeps until the coordinator is lost and returns true, or until `wake_fd` is readable
 * or `timeout_ms` pass. One other thread, which handles no signals, may call this while the link is
 * in use. */
bool lks_link_await_loss(const lks_link *link, int wake_fd, int timeout_ms);

/* The receiving end fills in the report's `rank`. */
lks_status lks_link_send(lks_link *link, const Lks__Wire__Report *report, lks_error *err);

/* As lks_channel_receive. The caller frees *out with lks__wire__command__free_unpacked(*out, NULL).
 */
lks_status lks_link_receive(lks_link *link, int wake_fd, int timeout_ms, Lks__Wire__Command **out,
                            lks_error *err);

/* Accepts NULL. Queued reports get a second to leave, so close the link after sending a Failure. */
void lks_link_close(lks_link *link);
