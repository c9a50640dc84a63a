/* Chooses the runs that bring an empty device to the engine's state. */
#pragma once

#include "coordinator/engine/replay/script.h"

/* The device has `device_pages`: the engine's, and then spare ones. With `isolate`, no step has
 * more than one run. The caller frees *out and what it holds. */
void lks_rebuild_script(lks_engine *engine, int32_t device_pages, bool isolate, lks_script *out);
