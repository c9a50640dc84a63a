/* Python's ranges and slices. */
#include "text/jinja/builtins.h"

uint64_t lks_range_length(lks_render *run, int64_t start, int64_t stop, int64_t step)
{
    if (step == 0)
        lks_render_fail(run, LKS_EINVAL, "a step cannot be zero");
    if (step > 0)
        return start < stop ? ((uint64_t)stop - (uint64_t)start - 1) / (uint64_t)step + 1 : 0;
    return start > stop ? ((uint64_t)start - (uint64_t)stop - 1) / -(uint64_t)step + 1 : 0;
}

/* Moves over `count` characters, in either direction. They must be there. */
static size_t move_over(lks_text text, size_t at, int64_t count)
{
    for (; count > 0; count--)
        lks_utf8_next(text.data, &at);
    for (; count < 0; count++)
        lks_utf8_previous(text.data, &at);
    return at;
}

lks_value lks_value_take(lks_render *run, lks_value value, int64_t start, int64_t step,
                         int64_t count)
{
    if (value.type != LKS_V_STRING) {
        const lks_value part = lks_value_container(run, value.type);

        if (step == 1 && count > 0)
            *part.values = (lks_values){value.values->items + start, (size_t)count, (size_t)count};
        for (int64_t i = 0; step != 1 && i < count; i++)
            lks_values_push(run, part.values, value.values->items[start + i * step]);
        return part;
    }
    const lks_text text = value.text;
    size_t at = count > 0 ? move_over(text, 0, start) : 0;
    lks_builder out = {0};

    if (step == 1)
        return lks_string_like(value, lks_text_slice(text, at, move_over(text, at, count)));
    for (int64_t i = 0; i < count; i++) {
        at = move_over(text, at, i > 0 ? step : 0);
        lks_builder_add(run, &out, lks_text_slice(text, at, move_over(text, at, 1)));
    }
    return lks_string_like(value, lks_builder_text(&out));
}

static int64_t clamp_bound(lks_render *run, lks_value bound, int64_t length, bool back,
                           int64_t otherwise)
{
    if (bound.type == LKS_V_NONE)
        return otherwise;
    const int64_t at = lks_value_integer(run, bound);
    return at < 0 ? LKS_MAX(at + length, -(int64_t)back) : LKS_MIN(at, length - back);
}

lks_value lks_value_slice(lks_render *run, lks_value value, const lks_value bounds[3])
{
    if (!lks_value_is(value, LKS_ARRAYS | LKS_TYPE(STRING)))
        lks_value_refuse(run, "slice", value);
    const int64_t length = (int64_t)lks_value_length(run, value);
    const int64_t step = bounds[2].type == LKS_V_NONE ? 1 : lks_value_integer(run, bounds[2]);
    const bool back = step < 0;
    const int64_t start = clamp_bound(run, bounds[0], length, back, back ? length - 1 : 0);
    const int64_t stop = clamp_bound(run, bounds[1], length, back, back ? -1 : length);

    return lks_value_take(run, value, start, step,
                          (int64_t)lks_range_length(run, start, stop, step));
}
