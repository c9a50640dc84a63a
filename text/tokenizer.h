/* A checkpoint's tokenizer: the BPE pipeline of tokenizer.json, with the changes that
 * tokenizer_config.json makes to it. docs/tokenizers.md lists the components.
 * Immutable once loaded: any number of threads may use one at once.
 * Text goes by pointer and size, and may hold NULs. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buf.h"
#include "base/error.h"
#include "base/mem.h"

enum { LKS_MAX_TEXT_BYTES = 16 << 20 }; /* to encode or decode in one call */

/* Read if there is no tokenizer.json. */
#define LKS_TIKTOKEN_FILE "cl100k_base.tiktoken"

typedef struct lks_tokenizer lks_tokenizer;
typedef LKS_VEC(int32_t) lks_token_list;

/* The caller owns *out, which is NULL on failure. LKS_ENOTFOUND: there is neither file. */
lks_status lks_tokenizer_load(const char *folder, lks_tokenizer **out, lks_error *err);

/* Accepts NULL. */
void lks_tokenizer_destroy(lks_tokenizer *tokenizer);

/* One more than the largest id, added tokens included. A model may have more rows, or fewer. */
int32_t lks_tokenizer_size(const lks_tokenizer *tokenizer);

/* -1 where the tokenizer names none. */
int32_t lks_tokenizer_eos(const lks_tokenizer *tokenizer);

/* How many tokens `add_special_tokens` puts on each side of this text. */
void lks_tokenizer_count_added(const lks_tokenizer *tokenizer, const char *text, size_t size,
                               size_t *before, size_t *after);

/* Its tokenizer_config.json, as lks_text_read_settings gave it. It is the tokenizer's own. */
const json_t *lks_tokenizer_settings(const lks_tokenizer *tokenizer);

/* For a fingerprint: a hash of the files that it was loaded from. */
uint64_t lks_tokenizer_identity(const lks_tokenizer *tokenizer);

/* Appends the ids of `text` to *ids, which a failure leaves as it was. `add_special_tokens` adds
 * what the post-processor does, such as BOS: true for a prompt, false for a rendered chat.
 * Invalid UTF-8 and too long a text are LKS_EINVAL. The time is close to linear in `size`. */
lks_status lks_tokenizer_encode(const lks_tokenizer *tokenizer, const char *text, size_t size,
                                bool add_special_tokens, lks_token_list *ids, lks_error *err);

/* Appends the text of ids[count] to *text, as valid UTF-8: stray bytes become U+FFFD. Ids that
 * the tokenizer lacks add nothing. To continue a prompt or to stream, see text/detokenizer.h. */
void lks_tokenizer_decode(const lks_tokenizer *tokenizer, const int32_t *ids, size_t count,
                          bool skip_special_tokens, lks_buf *text);

/* Refuses ids that stand for more than LKS_MAX_TEXT_BYTES, naming `field`. Call it before decoding
 * a client's ids: a few bytes can name a long token. */
lks_status lks_tokenizer_check_decode(const lks_tokenizer *tokenizer, const char *field,
                                      const int32_t *ids, size_t count, lks_error *err);

/* The bytes that a token stands for in the middle of a text, which may be part of a character.
 * They belong to the tokenizer. Empty for an id that it lacks. */
const char *lks_tokenizer_bytes(const lks_tokenizer *tokenizer, int32_t id, size_t *size);

/* Appends those bytes to *text as valid UTF-8. */
void lks_tokenizer_text(const lks_tokenizer *tokenizer, int32_t id, lks_buf *text);

/* The token as the vocabulary spells it ("Ġthe", "<0x0A>"): valid UTF-8, and otherwise as above. */
const char *lks_tokenizer_piece(const lks_tokenizer *tokenizer, int32_t id, size_t *size);

/* Whether it is a special token, or an added one in brackets, such as <think> or [ARGS]. */
bool lks_tokenizer_is_marker(const lks_tokenizer *tokenizer, int32_t id);
