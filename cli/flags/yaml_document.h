/* What libyaml leaves to its caller: limits, messages, and the types of scalars. */
#pragma once

#include <stdbool.h>
#include <yaml.h>

#include "base/buf.h"
#include "base/error.h"

/* Parses one document. On success, the caller deletes *out. */
lks_status lks_yaml_load(const lks_buf *text, yaml_document_t *out, lks_error *err);

/* NULL unless the node is a scalar without a NUL. */
const char *lks_yaml_text(const yaml_node_t *node);

bool lks_yaml_is_null(const yaml_node_t *node);

/* Unquoted scalars get YAML 1.1's types, as PyYAML gives them. The caller frees *out, NULL on
 * failure. */
lks_status lks_yaml_to_json(yaml_document_t *document, const yaml_node_t *node, char **out,
                            lks_error *err);
