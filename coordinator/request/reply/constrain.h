/* Joins a chat's calls, its reasoning and the grammar of its answer into one constraint. */
#pragma once

#include "coordinator/request/request.h"

/* For a request whose prompt and `reply` are set. It may open the reasoning in the prompt. */
lks_status lks_reply_constrain(lks_request *request, lks_error *err);
