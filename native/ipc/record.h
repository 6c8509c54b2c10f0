/* What ranks and agents tell each other: `key=value` fields, each ended by a null byte.
 *
 * A key may repeat, and two records in a row are one. Values are passed on unread,
 * so the core needs no JSON. moneq/common/protocol.py is the agent's side.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    char *bytes;
    size_t size, room;
} record;

/* An empty record that is freed with its scope. */
#define RECORD(name) __attribute__((cleanup(record_clear))) record name = {0}

/* A string that is formatted as by printf, and freed with its scope. */
#define FORMATTED(name, ...)                                                                       \
    RECORD(name##_storage);                                                                        \
    const char *name = record_format(&name##_storage, "", __VA_ARGS__)

#define RECORD_EACH(value, fields, key)                                                            \
    for (const char *value = record_get(fields, key); value;                                       \
         value = record_next(fields, key, value))

void record_clear(record *fields);

/* Adds `size` bytes for the caller to fill. Without memory, it fails the step and returns null. */
char *record_extend(record *fields, size_t size);
void record_append(record *fields, const void *bytes, size_t size);
void record_join(record *fields, const record *more);

void record_add(record *fields, const char *key, const char *value);
void record_add_number(record *fields, const char *key, int64_t number);
/* Adds a value that is formatted as by printf, and returns it, or "" without memory. */
const char *record_format(record *fields, const char *key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Adds every value that `source` has for `source_key`. */
void record_copy(record *fields, const char *key, const record *source, const char *source_key);

/* Returns the first value of `key`, or null. A value lasts until the record next changes. */
const char *record_get(const record *fields, const char *key);
const char *record_next(const record *fields, const char *key, const char *value);
const char *record_text(const record *fields, const char *key); /* "" if there is none */
int64_t record_number(const record *fields, const char *key);
int record_has(const record *fields, const char *key, const char *value);
