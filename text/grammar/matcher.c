#include "text/grammar/compiled.h"

struct lks_matcher {
    llg_matcher *state;
    size_t mask_bytes;
};

lks_matcher *lks_matcher_create(const lks_grammar *grammar)
{
    lks_matcher *matcher = lks_alloc(1, sizeof *matcher);

    *matcher = (lks_matcher){lks_llg.clone_matcher(grammar->start), grammar->mask_bytes};
    return matcher;
}

void lks_matcher_destroy(lks_matcher *matcher)
{
    if (matcher)
        lks_llg.free_matcher(matcher->state);
    free(matcher);
}

lks_status lks_matcher_accept(lks_matcher *matcher, int32_t token, lks_error *err)
{
    lks_llg.matcher_consume_token(matcher->state, (uint32_t)token);
    return lks_llguidance_check(matcher->state, err);
}

lks_status lks_matcher_mask(lks_matcher *matcher, uint32_t *mask, lks_error *err)
{
    lks_llg.matcher_compute_mask_into(matcher->state, mask, matcher->mask_bytes);
    return lks_llguidance_check(matcher->state, err);
}
