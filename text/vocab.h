/* The map between ids and pieces, which are tokens as tokenizer.json spells them.
 * Zero is the empty vocabulary. Ids may have gaps. Safe to read from many threads. */
#pragma once

#include "base/mem.h"
#include "text/utf8.h"

typedef struct {
    uint32_t start, size;
} lks_piece_span;

typedef struct {
    lks_buf text;
    LKS_VEC(lks_piece_span) pieces; /* by id, into `text`; a gap is empty */
    int32_t *slots;                 /* open addressing; id + 1, or 0 */
    size_t n_slots;
} lks_vocab;

/* Gives `id` its piece, in place of any that it had. */
void lks_vocab_set(lks_vocab *vocab, int32_t id, lks_text piece);

/* Empty for a gap and for an id out of range. Valid until the next lks_vocab_set. */
lks_text lks_vocab_piece(const lks_vocab *vocab, int32_t id);

/* Lets lks_vocab_find see the pieces set so far. */
void lks_vocab_index(lks_vocab *vocab);

/* -1 if there is no such piece. */
int32_t lks_vocab_find(const lks_vocab *vocab, lks_text piece);

void lks_vocab_free(lks_vocab *vocab);
