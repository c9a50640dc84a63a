/* Brings an empty device to the state that an engine believes it has. It does no I/O.
 *
 * A replay is a list of steps, fixed when it is made. They compute the KV of every page that a
 * sequence holds and its recurrent state, fill the slots, and run the steps in flight again. Of
 * their reports it makes the ones that the engine waits for. The engine may be used meanwhile, as
 * if the device were slow. */
#pragma once

#include "coordinator/engine/engine.h"

typedef struct lks_replay lks_replay;

/* Pages that the device needs after the engine's. Behind a sliding window, keys have to be computed
 * again in pages that no sequence holds, and the engine may have handed out all of its own. */
int32_t lks_replay_spare_pages(const lks_engine_config *config);

/* Clears the prefix cache. Unlike lks_engine_clear_cache, it lets the pages that sequences hold
 * enter it again, so a replay must follow before the engine takes another report. */
void lks_replay_forget_cache(lks_engine *engine);

/* Calls lks_replay_forget_cache. `isolate`: run one sequence at a time, so that a fault can be
 * blamed on one. The caller owns the result. */
lks_replay *lks_replay_create(lks_engine *engine, bool isolate);

/* Accepts NULL. */
void lks_replay_destroy(lks_replay *replay);

/* Copies a step that the engine has made since, to follow the replay's own. */
void lks_replay_defer(lks_replay *replay, const Lks__Wire__Step *step);

/* The next step to send, or NULL if there is none for now. It is valid until the next call, and has
 * the number of the engine's step that it is part of, whose masks it takes. */
Lks__Wire__Step *lks_replay_next(lks_replay *replay);

/* Takes the report of the oldest step, until the replay has finished. *out is NULL, or the report
 * of the engine's oldest step, but for its number; it is valid until the next call of this.
 * LKS_EWORKER if the report does not fit. */
lks_status lks_replay_take(lks_replay *replay, const Lks__Wire__StepDone *done,
                           Lks__Wire__StepDone **out, lks_error *err);

/* Whether all of its own steps have been reported. lks_replay_next then gives the deferred ones. */
bool lks_replay_finished(const lks_replay *replay);

/* If it isolates, and the step on the device is a sequence's, gives that sequence. */
bool lks_replay_suspect(const lks_replay *replay, uint64_t *id);

/* Marks a sequence's request as a poison request, one that kills the workers. None of its sequences
 * is computed again, since each would cost as many faults to find. Each loses its pages, and its
 * next result, which may be one in flight, finishes it with LKS_REASON_FAULT. Only for when the
 * device is lost. */
void lks_engine_poison(lks_engine *engine, uint64_t id);
