/* Which key `bench --url` sends. */
#pragma once

#include <stdbool.h>

/* Whether OPENAI_API_KEY is meant for this server: one on loopback, OpenAI's own, or the one that
 * OPENAI_BASE_URL names. The variable is often set for other programs, and holds a real key. */
bool lks_may_have_openai_key(const char *url);
