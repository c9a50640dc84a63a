#include "worker/model/profile.h"

#include <string.h>

void lks_profile_mark(lks_profile *profile, lks_device *dev, const char *name, lks_cost cost)
{
    if (profile->used == profile->marks.count)
        LKS_PUSH(&profile->marks, (lks_mark){.end = dev->k->event_create(dev)});

    lks_mark *mark = &profile->marks.items[profile->used++];
    mark->name = name;
    mark->cost = cost;
    dev->k->event_record(dev, mark->end);
}

static Lks__Wire__OpTime *total_of(lks_profile *profile, const char *name)
{
    Lks__Wire__OpTime fresh = LKS__WIRE__OP_TIME__INIT;

    for (size_t i = 0; i < profile->totals.count; i++) {
        if (strcmp(profile->totals.items[i].name, name) == 0)
            return &profile->totals.items[i];
    }
    fresh.name = (char *)name;
    LKS_PUSH(&profile->totals, fresh);
    return &profile->totals.items[profile->totals.count - 1];
}

void lks_profile_report(lks_profile *profile, lks_device *dev, lks_event *start,
                        Lks__Wire__StepDone *done)
{
    profile->totals.count = profile->pointers.count = 0;
    for (size_t i = 0; i < profile->used; i++) {
        const lks_mark *mark = &profile->marks.items[i];
        Lks__Wire__OpTime *total = total_of(profile, mark->name);

        total->calls++;
        total->seconds += dev->k->event_seconds(dev, i ? mark[-1].end : start, mark->end);
        total->bytes += mark->cost.bytes;
        total->flops += mark->cost.flops;
    }
    profile->used = 0;
    for (size_t i = 0; i < profile->totals.count; i++)
        LKS_PUSH(&profile->pointers, &profile->totals.items[i]);
    done->n_profile = profile->pointers.count;
    done->profile = profile->pointers.items;
}

void lks_profile_free(lks_profile *profile, lks_device *dev)
{
    for (size_t i = 0; i < profile->marks.count; i++)
        dev->k->event_destroy(dev, profile->marks.items[i].end);
    free(profile->marks.items);
    free(profile->totals.items);
    free(profile->pointers.items);
    *profile = (lks_profile){0};
}
