/* Carries out the coordinator's orders: new weights, sleep and waking. See Order in
 * proto/step.proto. The worker's thread only, and one order at a time. */
#pragma once

#include "comm/trainer.h"
#include "worker/rank.h"

typedef struct lks_updater lks_updater;

/* Borrows `rank`, which is loaded. `listen` is called while an order waits for the trainer. The
 * caller owns *out, which is NULL on failure. */
lks_status lks_updater_create(lks_rank *rank, const Lks__Wire__Setup *setup, lks_patience listen,
                              lks_updater **out, lks_error *err);

/* Accepts NULL. The device must be idle. */
void lks_updater_destroy(lks_updater *updater);

/* A failure here is the rank's. An order that merely cannot be carried out says so in its report.
 */
lks_status lks_updater_obey(lks_updater *updater, const Lks__Wire__Order *order, lks_error *err);

/* Whether an order has yet to be reported. */
bool lks_updater_is_busy(const lks_updater *updater);

/* The report of that order, borrowed until the next one; NULL while it is not done. */
Lks__Wire__OrderDone *lks_updater_collect(lks_updater *updater);

/* See Leave. */
void lks_updater_leave(lks_updater *updater);
