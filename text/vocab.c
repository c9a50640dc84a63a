#include "text/vocab.h"

#include <xxhash.h>

void lks_vocab_set(lks_vocab *vocab, int32_t id, lks_text piece)
{
    while (vocab->pieces.count <= (size_t)id)
        LKS_PUSH(&vocab->pieces, (lks_piece_span){0, 0});
    vocab->pieces.items[id] = (lks_piece_span){(uint32_t)vocab->text.size, (uint32_t)piece.size};
    lks_buf_add(&vocab->text, piece.data, piece.size);
}

lks_text lks_vocab_piece(const lks_vocab *vocab, int32_t id)
{
    if (id < 0 || (size_t)id >= vocab->pieces.count)
        return (lks_text){"", 0};
    const lks_piece_span extent = vocab->pieces.items[id];
    return lks_text_slice(lks_buf_text(&vocab->text), extent.start, extent.start + extent.size);
}

/* The slot that holds `piece`, or the free one where it would go. */
static int32_t *find_slot(const lks_vocab *vocab, lks_text piece)
{
    for (size_t at = XXH3_64bits(piece.data, piece.size);; at++) {
        int32_t *slot = &vocab->slots[at & (vocab->n_slots - 1)];

        if (*slot == 0 || lks_text_equal(lks_vocab_piece(vocab, *slot - 1), piece))
            return slot;
    }
}

void lks_vocab_index(lks_vocab *vocab)
{
    for (vocab->n_slots = 1; vocab->n_slots <= 2 * vocab->pieces.count;)
        vocab->n_slots *= 2;
    free(vocab->slots);
    vocab->slots = lks_alloc(vocab->n_slots, sizeof *vocab->slots);
    for (int32_t id = 0; (size_t)id < vocab->pieces.count; id++) {
        const lks_text piece = lks_vocab_piece(vocab, id);

        if (piece.size > 0)
            *find_slot(vocab, piece) = id + 1;
    }
}

int32_t lks_vocab_find(const lks_vocab *vocab, lks_text piece)
{
    return *find_slot(vocab, piece) - 1;
}

void lks_vocab_free(lks_vocab *vocab)
{
    lks_buf_free(&vocab->text);
    free(vocab->pieces.items);
    free(vocab->slots);
}
