#include "worker/step/masks.h"

#include <string.h>

void lks_masks_list(const Lks__Wire__Step *step, lks_masked_slots *out)
{
    out->count = 0;
    for (size_t i = 0; i < step->n_run_masks; i++)
        if (step->run_masks[i])
            LKS_PUSH(out, (lks_masked_run){step->run_slots[i], step->run_masks[i]});
}

static lks_status choose_masks(const lks_masked_slots *runs, const Lks__Wire__Masks *masks,
                               size_t count, int32_t *mask_of_slot, lks_error *err)
{
    for (const lks_masked_run *run = runs->items; run < runs->items + runs->count; run++) {
        if (run->number > masks->n_choices || masks->choices[run->number - 1] >= count)
            return lks_fail(err, LKS_EFORMAT, "the mask of slot %u is missing", run->slot);
        mask_of_slot[run->slot] = (int32_t)masks->choices[run->number - 1];
    }
    return LKS_OK;
}

lks_status lks_masks_upload(lks_device *dev, const lks_setup *setup, const lks_workspace *space,
                            const lks_masked_slots *runs, const Lks__Wire__Masks *masks,
                            int32_t *staging, lks_error *err)
{
    const size_t stride = (size_t)lks_workspace_masks(setup, space).stride;
    const size_t bytes = LKS_CEIL_DIV((size_t)setup->vocab, 32) * sizeof(uint32_t);
    const size_t count = masks->words.len / bytes;
    int32_t *to = staging + setup->max_seqs;

    if (masks->words.len % bytes != 0 || count > lks_most_masks(setup))
        return lks_fail(err, LKS_EFORMAT, "%zu bytes are not up to %zu masks", masks->words.len,
                        lks_most_masks(setup));
    memset(staging, -1, (size_t)setup->max_seqs * sizeof *staging);
    if (count > 0)
        LKS_TRY(choose_masks(runs, masks, count, staging, err));
    for (size_t i = 0; i < count; i++, to += stride) {
        memcpy(to, masks->words.data + i * bytes, bytes);
        memset((char *)to + bytes, 0, stride * sizeof *to - bytes);
    }
    dev->k->copy(dev, space->masks, staging, (size_t)(to - staging) * sizeof *staging);
    return LKS_OK;
}
