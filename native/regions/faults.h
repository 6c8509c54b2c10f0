/* What a failed tag means. The rank prints it, and the agent puts it in the file. */
#pragma once

#include "api/binding.h"
#include "regions/timers.h"

#define MONEQ_QUOTE(text) #text
#define MONEQ_TEXT(number) MONEQ_QUOTE(number)

/* Returns the warning for a status, or null if that is no fault of a tag. */
static inline const char *moneq_fault_text(int status)
{
    switch (status) {
    case MONEQ_BAD_NAME:
        return "a tag was ignored: its name is null or over " MONEQ_TEXT(MONEQ_MAX_NAME)
               " bytes. Use a shorter name.";
    case MONEQ_TOO_MANY_REGIONS:
        return "a tag was ignored: a node can have " MONEQ_TEXT(MONEQ_MAX_REGIONS)
               " region names. Reuse one name in a loop instead of numbering them.";
    case MONEQ_TOO_MANY_OPEN:
        return "a tag was ignored: a rank can have " MONEQ_TEXT(MONEQ_MAX_OPEN)
               " regions open at once. Check that every start has its end.";
    case MONEQ_NOT_OPEN:
        return "a tag was ignored: it ends a region that was not started. "
               "Check that the start and the end use the same name.";
    default:
        return NULL;
    }
}
