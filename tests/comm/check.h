/* The one error that a test's calls write to. */
#pragma once

#include "base/error.h"
#include "tests/unit.h"

static lks_error err;

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != LKS_OK)                                                                      \
            fail_msg("%s", err.message);                                                           \
    } while (0)
