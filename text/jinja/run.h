/* One compilation or one rendering: its memory, its budgets and its way out.
 * All memory comes from the run and lasts as long as it does. So a failure has nothing to clean up,
 * and jumps straight back to lks_render_guard. No code under it may hold any other resource. */
#pragma once

#include <setjmp.h>
#include <stdnoreturn.h>

#include "base/mem.h"
#include "text/jinja/jinja.h"

typedef struct {
    LKS_VEC(void *) blocks;
    char *spare; /* the unused end of the latest shared block */
    size_t spare_size, allocated, steps;
    int depth, line;
    lks_template_clock *clock;
    lks_error *err;
    jmp_buf exit;
} lks_render;

/* Calls `body`, and returns the status that it failed with, if it did. */
lks_status lks_render_guard(lks_render *run, void (*body)(lks_render *run, void *context),
                            void *context, lks_error *err);
void lks_render_free(lks_render *run);

/* The message starts with the template's line, unless that is 0. */
noreturn void lks_render_fail(lks_render *run, lks_status status, const char *format, ...)
    LKS_PRINTF(3, 4);

/* The arguments for "%.*s", cut at a whole character so that the message fits. */
#define LKS_QUOTE(text) (int)lks_utf8_valid((text).data, LKS_MIN((text).size, 600)), (text).data

/* Zeroed. */
void *lks_render_alloc(lks_render *run, size_t count, size_t size) LKS_NEVER_NULL;

/* Returns room for one more than `count` items, moving them if they fill *capacity. */
void *lks_render_grow(lks_render *run, void *items, size_t count, size_t *capacity,
                      size_t size) LKS_NEVER_NULL;

void lks_render_spend(lks_render *run, size_t steps);
void lks_render_spend_bytes(lks_render *run, size_t bytes);

/* Around each recursive call. */
void lks_render_enter(lks_render *run);
void lks_render_leave(lks_render *run);

/* A string in the making. Zero is empty. Bytes once added never change. */
typedef struct {
    char *data;
    size_t size, capacity;
} lks_builder;

void lks_builder_add(lks_render *run, lks_builder *builder, lks_text text);
void lks_builder_puts(lks_render *run, lks_builder *builder, const char *text);
void lks_builder_put_char(lks_render *run, lks_builder *builder, uint32_t c);

/* For short results: at most 63 bytes. */
void lks_builder_printf(lks_render *run, lks_builder *builder, const char *format, ...)
    LKS_PRINTF(3, 4);
lks_text lks_builder_text(const lks_builder *builder);
