/* Makes the Masks message of an engine's oldest step, on several threads. Equal masks are sent
 * once: most rows of a step are inside a string, or still reasoning. */
#pragma once

#include "coordinator/engine/engine.h"

typedef struct lks_masker lks_masker;

/* For one engine, which it borrows. */
lks_masker *lks_masker_create(lks_engine *engine);

/* Accepts NULL. */
void lks_masker_destroy(lks_masker *masker);

/* The step has masks. The message is valid until the next call. */
Lks__Wire__Masks *lks_masker_make(lks_masker *masker);
