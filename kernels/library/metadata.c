/* The five metadata operations, as cases of the one kernel in kernels/operators.h. */
#include <inttypes.h>

#include "kernels/library/call.h"

#define MAX_COUNT ((int64_t)1 << 40)

/* The field of `a`, which has `least` items or more. */
#define INTS(field, least) checked(call, #field, a.field, least)

static lks_ints checked(lks_op_call *call, const char *name, lockstep_ints ints, int64_t least)
{
    const bool wide = ints.item_bytes == 8;

    lks_require(call, wide || ints.item_bytes == 4,
                "the items of %s have %" PRId64 " bytes, and must have 4 or 8", name,
                ints.item_bytes);
    lks_require(call, ints.count >= least && ints.count <= MAX_COUNT,
                "%s has %" PRId64 " items, and needs from %" PRId64 " to 2^40", name, ints.count,
                least);
    lks_check_array(call, name, ints.data, ints.count, wide ? 8 : 4);
    return (lks_ints){ints.data, ints.count, wide};
}

/* Sizes that failed their checks are zero. */
static lks_metadata_args begin(lks_op_call *call, lks_metadata_op op, int64_t requests,
                               int64_t width)
{
    lks_check_range(call, "requests", requests, 0, LKS_MAX_SEQUENCES, 1);
    lks_check_range(call, "width", width, 0, LKS_MAX_CONTEXT, 1);
    if (!lks_passed(call))
        return (lks_metadata_args){0};
    return (lks_metadata_args){.op = op, .requests = (int)requests, .width = width};
}

static void launch(lks_op_call *call, const lks_metadata_args *m)
{
    if (lks_passed(call))
        call->dev->k->metadata(call->dev, m);
}

static void block_tables_to_padded(lks_op_call *call, const void *args)
{
    lockstep_block_tables_to_padded_args a;

    lks_read_args(call, args, &a, sizeof a);
    lks_metadata_args m = begin(call, LKS_TO_PADDED, a.requests, a.width);
    m.starts = INTS(cu_seqlen, m.requests + 1);
    m.from = INTS(ragged, 0);
    m.to = INTS(block_tables, m.requests * m.width);
    launch(call, &m);
}

static void block_tables_to_ragged(lks_op_call *call, const void *args)
{
    lockstep_block_tables_to_ragged_args a;

    lks_read_args(call, args, &a, sizeof a);
    lks_metadata_args m = begin(call, LKS_TO_RAGGED, a.requests, a.width);
    m.cached = INTS(cache_lengths, m.requests);
    m.input = INTS(input_lengths, m.requests);
    m.from = INTS(block_tables, m.requests * m.width);
    m.to = INTS(ragged, 0);
    launch(call, &m);
}

static void copy_next_input_ids(lks_op_call *call, const void *args)
{
    lockstep_copy_next_input_ids_args a;

    lks_read_args(call, args, &a, sizeof a);
    lks_metadata_args m = begin(call, LKS_COPY_NEXT, a.requests, a.width);
    m.starts = INTS(cu_accepted_ids, m.requests + 1);
    m.cached = INTS(cache_lengths, m.requests);
    m.input = INTS(input_lengths, m.requests);
    m.prompt = INTS(prompt_lengths, m.requests);
    m.from = INTS(next_input_ids, 0);
    m.to = INTS(all_input_ids, m.requests * m.width);
    launch(call, &m);
}

static void prepare_position_slot_ids(lks_op_call *call, const void *args)
{
    lockstep_prepare_position_slot_ids_args a;

    lks_read_args(call, args, &a, sizeof a);
    lks_metadata_args m = begin(call, LKS_POSITION_SLOTS, a.requests, 0);
    m.starts = INTS(cu_seqlen, m.requests + 1);
    m.cached = INTS(cache_lengths, m.requests);
    m.base = INTS(cu_slots, m.requests + 1);
    m.to = INTS(position_ids, 0);
    m.to_slots = INTS(slot_indices, m.to.count);
    launch(call, &m);
}

static void slots_filtering(lks_op_call *call, const void *args)
{
    lockstep_slots_filtering_args a;

    lks_read_args(call, args, &a, sizeof a);
    lks_metadata_args m = begin(call, LKS_FILTER_SLOTS, a.requests, 0);
    m.starts = INTS(cu_slots, m.requests + 1);
    m.base = INTS(slots_start, m.requests);
    m.from = INTS(slots, 0);
    m.to = INTS(filtered_slots, 0);
    launch(call, &m);
}

LKS_ENTRY(block_tables_to_padded)
LKS_ENTRY(block_tables_to_ragged)
LKS_ENTRY(copy_next_input_ids)
LKS_ENTRY(prepare_position_slot_ids)
LKS_ENTRY(slots_filtering)
