/* Under --share-of-ranks one rank is timed without the others. With experts, a layer would wait for
 * the busiest of them, so this one is given that rank's work. */
#pragma once

#include "worker/model/pass.h"

bool lks_stands_in_with_experts(const lks_pass *pass);

/* In place of the embedding. The rank has few tokens' embeddings, and decodes only token 0, so its
 * rows would all take the same experts. Noise spreads them, and gives each row the same routes in
 * every step. */
void lks_embed_noise(const lks_model *model, const lks_embed_args *args);

/* Zero to begin with. */
typedef struct {
    int rows, passes; /* of the latest pass, and how many in a row had as many */
} lks_stand_in;

/* Call it once a pass is queued, with its `rows` less any padding. It waits for the first two
 * passes of each size. In each router, the rank's experts then change places with those of the rank
 * that had most to do, so that it is the busiest in every layer of later passes. */
lks_status lks_stand_in_follow(lks_stand_in *s, const lks_pass *pass, int rows, lks_error *err);
