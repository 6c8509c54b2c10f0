#define _GNU_SOURCE
#include "ipc/record.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/core.h"

void record_clear(record *fields)
{
    free(fields->bytes);
    *fields = (record){0};
}

char *record_extend(record *fields, size_t size)
{
    if (size >= fields->room - fields->size) {
        size_t room = 2 * fields->size + size + 256;
        char *bytes = size < SIZE_MAX / 4 ? realloc(fields->bytes, room) : NULL;
        if (!bytes) {
            moneq_fail_step(MONEQ_FAILED, "out of memory");
            return NULL;
        }
        fields->bytes = bytes;
        fields->room = room;
    }
    fields->size += size;
    fields->bytes[fields->size] = '\0'; /* So that a field that is cut short still ends. */
    return fields->bytes + fields->size - size;
}

void record_append(record *fields, const void *bytes, size_t size)
{
    char *end = size ? record_extend(fields, size) : NULL;
    if (end)
        memcpy(end, bytes, size);
}

void record_join(record *fields, const record *more)
{
    record_append(fields, more->bytes, more->size);
}

const char *record_format(record *fields, const char *key, const char *format, ...)
{
    char *value;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&value, format, arguments);
    va_end(arguments);
    if (length < 0) {
        moneq_fail_step(MONEQ_FAILED, "out of memory");
        return "";
    }
    char *field = record_extend(fields, strlen(key) + (size_t)length + 2);
    if (field)
        strcpy(stpcpy(stpcpy(field, key), "="), value);
    free(value);
    return field ? field + strlen(key) + 1 : "";
}

void record_add(record *fields, const char *key, const char *value)
{
    record_format(fields, key, "%s", value);
}

void record_add_number(record *fields, const char *key, int64_t number)
{
    record_format(fields, key, "%" PRId64, number);
}

void record_copy(record *fields, const char *key, const record *source, const char *source_key)
{
    RECORD_EACH (value, source, source_key)
        record_add(fields, key, value);
}

static const char *find_from(const record *fields, const char *key, size_t start)
{
    size_t length = strlen(key);
    for (; start < fields->size; start += strlen(fields->bytes + start) + 1) {
        const char *field = fields->bytes + start;
        if (strncmp(field, key, length) == 0 && field[length] == '=')
            return field + length + 1;
    }
    return NULL;
}

const char *record_get(const record *fields, const char *key)
{
    return find_from(fields, key, 0);
}

const char *record_next(const record *fields, const char *key, const char *value)
{
    return find_from(fields, key, (size_t)(value - fields->bytes) + strlen(value) + 1);
}

const char *record_text(const record *fields, const char *key)
{
    const char *value = record_get(fields, key);
    return value ? value : "";
}

int64_t record_number(const record *fields, const char *key)
{
    return strtoll(record_text(fields, key), NULL, 10);
}

int record_has(const record *fields, const char *key, const char *value)
{
    RECORD_EACH (other, fields, key)
        if (strcmp(other, value) == 0)
            return 1;
    return 0;
}
