/* The part of updates.c that runtime.c calls. */
#pragma once

#include "coordinator/runtime/state.h"

lks_status lks_runtime_take_order_report(lks_runtime *rt, Lks__Wire__Report **report,
                                         lks_error *err);

/* The fault, if a command could not be sent or an order is overdue. */
lks_status lks_runtime_check_order(const lks_runtime *rt, lks_error *err);
