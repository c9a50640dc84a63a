/* A chat's reply as a person reads it: the content, reasoning in <think> tags whatever the model's
 * own markers, and each call on a line of its own, as NAME(ARGUMENTS). */
#pragma once

#include "coordinator/request/reply/parts.h"

/* Zero is the start of a reply. */
typedef struct {
    bool begun;
    lks_part_kind kind; /* of the latest part */
} lks_transcript;

/* Appends the reply's next parts. Once it has `ended`, the transcript is zero again. */
void lks_transcript_add(lks_transcript *transcript, const lks_parts *parts, bool ended,
                        lks_buf *out);
