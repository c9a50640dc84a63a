/* Streams a checkpoint into a rank's block of weights, with a bounded amount of host memory. */
#pragma once

#include "worker/model/weights.h"

/* Uses up to `threads` threads, sets weights->digest, and returns when the device has everything.
 * Without a checkpoint it makes up the quantised weights, and leaves the others. */
lks_status lks_read_weights(lks_weights *weights, lks_device *dev, const lks_checkpoint *checkpoint,
                            int threads, lks_error *err);
