/* What keeps users' prefix caches apart. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { LKS_MAX_CACHE_SALT = 1024 /* bytes */, LKS_MAX_API_KEYS = 32 };

/* Sequences share cached pages only if their salts are equal. */
typedef struct {
    const char *data; /* the client's: any bytes, or none */
    size_t size;
    int32_t api_key; /* the server's part, below LKS_MAX_API_KEYS; it is in no page's hash */
} lks_salt;

static inline bool lks_salt_equal(lks_salt a, lks_salt b)
{
    return a.api_key == b.api_key && a.size == b.size &&
           (a.size == 0 || memcmp(a.data, b.data, a.size) == 0);
}
