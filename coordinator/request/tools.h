/* A chat's tools and its reasoning: the request's fields, what the template is told of them, and
 * how the reply is to be read. docs/tools.md has the fields. Safe from any thread. */
#pragma once

#include "coordinator/request/reply/parser.h"
#include "coordinator/runtime/model_files.h"

enum { LKS_MAX_TOOLS = 1024 };

typedef enum {
    LKS_CHOICE_AUTO,
    LKS_CHOICE_NONE,
    LKS_CHOICE_REQUIRED,
    LKS_CHOICE_NAMED
} lks_tool_choice;

/* Zero is no tools. Owns what it points to. */
typedef struct {
    json_t *list; /* as the request gave it; NULL if it is empty */
    lks_tool_choice choice;
    json_t *named; /* the function's name, under LKS_CHOICE_NAMED */
} lks_tools;

/* Each reads the field of its name, which is not null. *effort is static. */
lks_status lks_read_tools(lks_tools *tools, json_t *value, lks_error *err);
lks_status lks_read_tool_choice(lks_tools *tools, json_t *value, lks_error *err);
lks_status lks_read_reasoning_effort(const char **effort, const json_t *value, lks_error *err);

/* The level nearest to `effort` that the template names, the higher of two; or else `effort`. */
const char *lks_nearest_effort(const lks_chat *chat, const char *effort);

static inline bool lks_tools_force_call(const lks_tools *tools)
{
    return tools->choice == LKS_CHOICE_REQUIRED || tools->choice == LKS_CHOICE_NAMED;
}

/* Fills in the part of *reply that is about calls, whose functions the caller then owns. Unless
 * a call is forced, fails if the model could not see the tools or its calls could not be read. */
lks_status lks_tools_prepare_reply(const lks_tools *tools, const lks_model_files *model,
                                   lks_reply_options *reply, lks_error *err);

/* Whether the template gets them. */
bool lks_tools_are_shown(const lks_tools *tools, const lks_model_files *model);

/* The request's chat_template_kwargs, with the tools and the effort added. `kwargs` and `effort`
 * may be NULL. The caller owns the result. */
json_t *lks_template_variables(const lks_model_files *model, json_t *kwargs, const lks_tools *tools,
                               const char *effort);

void lks_tools_free(lks_tools *tools);
