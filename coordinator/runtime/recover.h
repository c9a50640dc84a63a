/* Decides what to do about a fault: restart the workers, at once or after a back-off, or give up.
 */
#pragma once

#include "coordinator/runtime/state.h"

/* Answers the fault in *err with new workers, or gives it back as the runtime's failure. */
lks_status lks_runtime_recover(lks_runtime *rt, lks_error *err);

/* Waits as lks_runtime_receive does, and restarts the workers if the back-off is then over. */
lks_status lks_runtime_go_on_backing_off(lks_runtime *rt, int wake_fd, int timeout_ms,
                                         lks_error *err);
