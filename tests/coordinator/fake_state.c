/* The recurrent states of fake.h's device. They lie in the same memory as the entries, and every
 * one of a state's pages is needed to read it. */
#include "tests/coordinator/fake_device.h"
#include "tests/unit.h"

static uint64_t *word_of(const fake_device *device, which_model model, uint32_t page)
{
    assert_in_range(page, 0, device->config.n_pages - 1);
    return (model == DRAFT ? device->draft_kv : device->kv) +
           (size_t)page * device->config.page_size;
}

void fake_copy_states(fake_device *device, const Lks__Wire__Step *step)
{
    const lks_engine_config *config = &device->config;

    assert_int_equal(step->n_state_from, step->n_state_to);
    assert_in_range(step->n_state_to, 0, 2 * config->max_seqs * config->state_pages);
    for (size_t i = 0; i < step->n_state_to; i++) {
        /* A real device copies them all at once, and after the pages of entries. */
        for (size_t j = 0; j < step->n_state_to; j++)
            assert_true(step->state_to[i] != step->state_from[j] &&
                        (i == j || step->state_to[i] != step->state_to[j]));
        for (which_model model = TARGET; model <= DRAFT; model++)
            *word_of(device, model, step->state_to[i]) =
                *word_of(device, model, step->state_from[i]);
    }
}

uint64_t fake_load_state(const fake_device *device, which_model model, const fake_slot *slot)
{
    uint64_t state = 0;

    for (int32_t i = 0; slot->seq.computed > 0 && i < device->config.state_pages; i++)
        state ^= *word_of(device, model, slot->state_pages[i]);
    return state;
}

static void store(fake_device *device, const Lks__Wire__Step *step, const uint32_t *pages,
                  int32_t position)
{
    for (which_model model = TARGET; model <= (step->draft_follows ? DRAFT : TARGET); model++) {
        const uint64_t state = device->states[model][position];
        uint64_t *first = word_of(device, model, pages[0]);

        *first = state;
        for (int32_t i = 1; i < device->config.state_pages; i++)
            *first ^= *word_of(device, model, pages[i]) = mix(state, (uint64_t)i);
    }
    for (int32_t i = 0; i < device->config.state_pages; i++)
        fake_use_page(device, pages[i], true);
}

void fake_store_states(fake_device *device, const Lks__Wire__Step *step, size_t run, int32_t start)
{
    const fake_slot *slot = &device->slots[step->run_slots[run]];
    const size_t state_pages = (size_t)device->config.state_pages;
    int32_t n_saves = 0, last = 0;

    assert_int_equal(step->n_save_pages, step->n_save_runs * state_pages);
    store(device, step, slot->state_pages, slot->seq.computed);
    for (size_t i = 0; i < step->n_save_runs; i++) {
        const int32_t position = (int32_t)step->save_positions[i];

        assert_true(i == 0 || step->save_runs[i - 1] <= step->save_runs[i]);
        if (step->save_runs[i] != run)
            continue;
        assert_true(++n_saves <= LKS_MAX_STATE_SAVES && position >= last);
        last = position;
        if (start < position && position <= slot->seq.computed)
            store(device, step, step->save_pages + i * state_pages, position);
    }
}
