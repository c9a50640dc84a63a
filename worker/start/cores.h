/* The cores that a rank's threads run on. */
#pragma once

#include <sched.h>
#include <stdbool.h>

/* Narrows *cores to those nearest the PCI device `bus_id`, such as "0000:3b:00.0", as the files
 * under `root` ("" but for tests) have it. Returns false and changes nothing if all are as near, or
 * if the near ones would be too few for the host's `ranks`. */
bool lks_cores_near(const char *root, const char *bus_id, int ranks, cpu_set_t *cores);

/* Moves every thread of this process, and so those that they start. */
void lks_cores_bind(const cpu_set_t *cores);
