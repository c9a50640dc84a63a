/* The inside of a tokenizer, which tokenizer_load.c fills and tokenizer.c runs:
 *
 *   text -> raw added tokens -> normalizer -> normalized added tokens -> splitter -> BPE -> ids
 *
 * Each stage sees only the text between the tokens that earlier stages found. */
#pragma once

#include "text/added.h"
#include "text/bpe.h"
#include "text/decoder.h"
#include "text/normalizer.h"
#include "text/splitter.h"

struct lks_tokenizer {
    lks_added_set raw_added, normalized_added;
    lks_normalizer normalizer;
    lks_splitter splitter;
    lks_bpe bpe;
    lks_token_list before, after; /* what the post-processor puts around a text */
    lks_text supplied_bos;        /* the text of `before`, if it is not the post-processor's */
    lks_vocab pieces;             /* BPE's and the added tokens */
    lks_decoder decoder;
    int32_t eos;
    json_t *settings;
    uint64_t identity;
};
