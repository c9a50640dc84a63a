/* A GPU's power limiter sets its clock by the recent load, so the time of a row would depend on
 * what ran before it. Each row therefore starts from rest. */
#pragma once

#include <time.h>

enum { LKS_REST_MS = 700 };

/* Call it with the GPU idle: after all preparation, and before the warm-up. */
static inline void lks_rest_gpu(void)
{
    nanosleep(&(struct timespec){.tv_nsec = LKS_REST_MS * 1000000L}, NULL);
}
