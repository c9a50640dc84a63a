#include "text/jinja/run.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#if defined(__SANITIZE_ADDRESS__) || defined(LKS_FUZZ)
enum { BLOCK_SIZE = 0 }; /* Each allocation has its own block, so that an overrun is seen. */
#else
enum { BLOCK_SIZE = 64 << 10 };
#endif

#ifdef LKS_FUZZ /* A fuzzer would spend its time in loops that only wait for these limits. */
#define LKS_JINJA_MAX_STEPS 20000
#define LKS_JINJA_MAX_MEMORY (1 << 20)
#endif

lks_status lks_render_guard(lks_render *run, void (*body)(lks_render *run, void *context),
                            void *context, lks_error *err)
{
    run->err = err;
    if (setjmp(run->exit) != 0)
        return run->err->status;
    body(run, context);
    return LKS_OK;
}

void lks_render_free(lks_render *run)
{
    for (size_t i = 0; i < run->blocks.count; i++)
        free(run->blocks.items[i]);
    free(run->blocks.items);
}

void lks_render_fail(lks_render *run, lks_status status, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    vsnprintf(run->err->message, sizeof run->err->message, format, args);
    va_end(args);
    run->err->status = status;
    if (run->line > 0)
        lks_error_wrap(run->err, "line %d", run->line);
    longjmp(run->exit, 1);
}

static char *add_block(lks_render *run, size_t size)
{
    char *block = lks_alloc(size, 1);

    LKS_PUSH(&run->blocks, block);
    return block;
}

void *lks_render_alloc(lks_render *run, size_t count, size_t size)
{
    const size_t bytes = LKS_ROUND_UP(count * size + 1, 8);

    if (count > LKS_JINJA_MAX_MEMORY || bytes > LKS_JINJA_MAX_MEMORY - run->allocated)
        lks_render_fail(run, LKS_EFULL, "it needs more memory than the limit of %d MiB",
                        LKS_JINJA_MAX_MEMORY >> 20);
    run->allocated += bytes;
    if (bytes > BLOCK_SIZE / 16)
        return add_block(run, bytes);
    if (bytes > run->spare_size) {
        run->spare = add_block(run, BLOCK_SIZE);
        run->spare_size = BLOCK_SIZE;
    }
    run->spare_size -= bytes;
    return run->spare + run->spare_size;
}

void *lks_render_grow(lks_render *run, void *items, size_t count, size_t *capacity, size_t size)
{
    if (count < *capacity)
        return items;
    *capacity = LKS_MAX(2 * count, 2);
    void *moved = lks_render_alloc(run, *capacity, size);
    return count ? memcpy(moved, items, count * size) : moved;
}

void lks_render_spend(lks_render *run, size_t steps)
{
    if (steps > LKS_JINJA_MAX_STEPS - run->steps)
        lks_render_fail(run, LKS_EFULL, "it takes more steps than the limit of %d",
                        LKS_JINJA_MAX_STEPS);
    run->steps += steps;
}

void lks_render_spend_bytes(lks_render *run, size_t bytes)
{
    lks_render_spend(run, 1 + bytes / 16);
}

void lks_render_enter(lks_render *run)
{
    lks_render_spend(run, 1);
    if (++run->depth > LKS_JINJA_MAX_DEPTH)
        lks_render_fail(run, LKS_EFULL, "it nests deeper than the limit of %d",
                        LKS_JINJA_MAX_DEPTH);
}

void lks_render_leave(lks_render *run)
{
    run->depth--;
}

void lks_builder_add(lks_render *run, lks_builder *builder, lks_text text)
{
    const size_t size = builder->size + text.size;

    if (text.size == 0)
        return;
    if (size > LKS_JINJA_MAX_STRING)
        lks_render_fail(run, LKS_EFULL, "it makes a text longer than the limit of %d MiB",
                        LKS_JINJA_MAX_STRING >> 20);
    if (size > builder->capacity) {
        const lks_text old = lks_builder_text(builder);

        builder->capacity = LKS_MIN(size + size / 2 + 16, LKS_JINJA_MAX_STRING);
        builder->data = memcpy(lks_render_alloc(run, builder->capacity, 1), old.data, old.size);
    }
    memcpy(builder->data + builder->size, text.data, text.size);
    builder->size = size;
}

void lks_builder_puts(lks_render *run, lks_builder *builder, const char *text)
{
    lks_builder_add(run, builder, lks_text_of(text));
}

void lks_builder_put_char(lks_render *run, lks_builder *builder, uint32_t c)
{
    char bytes[4];
    const size_t size = (size_t)utf8proc_encode_char((int32_t)c, (uint8_t *)bytes);

    lks_builder_add(run, builder, (lks_text){bytes, size});
}

void lks_builder_printf(lks_render *run, lks_builder *builder, const char *format, ...)
{
    char text[64];
    va_list args;

    va_start(args, format);
    const int size = vsnprintf(text, sizeof text, format, args);
    va_end(args);
    assert(size >= 0 && (size_t)size < sizeof text);
    lks_builder_puts(run, builder, text);
}

lks_text lks_builder_text(const lks_builder *builder)
{
    return (lks_text){builder->data ? builder->data : "", builder->size};
}
