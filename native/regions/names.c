/* The node's region names, which all its processes add to. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "regions/faults.h"
#include "regions/tag_state.h"

/* Names with the same text before their first digit are a family. A few are no numbered series. */
#define MIN_FAMILY 16

static size_t bytes_before_digit(const char *name, size_t length)
{
    size_t bytes = 0;
    while (bytes < length && (name[bytes] < '0' || name[bytes] > '9'))
        bytes++;
    return bytes;
}

/* Returns the hash of the name that stands for a name's family, or 0 if it has no digit. */
static uint64_t family_hash(const char *name, size_t length)
{
    size_t bytes = bytes_before_digit(name, length);
    return bytes < length ? name_hash(moneq_hash_step(moneq_hash(name, bytes), '#')) : 0;
}

static void write_name(size_t slot, const char *name, size_t length)
{
    char *place = memcpy(moneq_tags.node->names[slot], name, length);
    moneq_tags.node->name_families[slot] = (uint32_t)family_hash(name, length);
    MONEQ_STORE(moneq_tags.node->name_lengths[slot], (uint32_t)length);
    /* Each name would otherwise keep a page of its own in the rank's resident memory. */
    int saved_errno = errno;
    size_t into_page = (uintptr_t)place % (size_t)sysconf(_SC_PAGESIZE);
    madvise(place - into_page, into_page + length, MADV_DONTNEED);
    errno = saved_errno;
}

/* Returns the name's region, or 0 if it is new and the slots below `limit` are taken. A new name
 * gets the lowest that is free, so that the sampler's sums for a few regions share a few pages. */
static uint16_t claim_name(uint64_t hash, const char *name, size_t length, size_t limit)
{
    moneq_node *node = moneq_tags.node;
    for (size_t slot = 0; slot < MONEQ_MAX_REGIONS; slot++) {
        uint64_t found = MONEQ_LOAD(node->name_hashes[slot]);
        if (!found && slot >= limit)
            return 0;
        if (!found && MONEQ_SWAP(node->name_hashes[slot], &found, hash)) {
            __atomic_fetch_add(&node->name_count, 1, __ATOMIC_RELEASE);
            found = hash;
        }
        if (found == hash) {
            /* Whoever finds it unwritten writes it, in case the first one died here. */
            if (MONEQ_LOAD(node->name_lengths[slot]) != length)
                write_name(slot, name, length);
            moneq_remember_name((uint32_t)slot);
            return (uint16_t)(slot + 1);
        }
    }
    return 0;
}

static int is_numbered_series(uint64_t family)
{
    int members = 0;
    for (size_t slot = 0; family && slot < MONEQ_MAX_REGIONS && members < MIN_FAMILY; slot++)
        members += moneq_tags.node->name_families[slot] == (uint32_t)family;
    return members == MIN_FAMILY;
}

void moneq_remember_name(uint32_t region)
{
    uint64_t hash = moneq_tags.node->name_hashes[region];
    uint16_t *entry = look_up_name(hash);
    if (!*entry) {
        moneq_tags.uses[region] = (region_use){.hash = hash, .lasted_ns = INT64_MAX};
        *entry = (uint16_t)(region + 1);
    }
}

uint16_t moneq_add_name(uint64_t hash, const char *name, size_t length, int *warning)
{
    uint16_t region = claim_name(hash, name, length, MONEQ_MAX_NAMES);
    uint64_t family = family_hash(name, length);
    if (region || !is_numbered_series(family))
        return region ? region : claim_name(hash, name, length, MONEQ_MAX_REGIONS);
    *warning = MONEQ_NAME_MERGED;
    if (*look_up_name(family))
        return *look_up_name(family);
    char merged[MONEQ_MAX_NAME];
    size_t bytes = bytes_before_digit(name, length);
    memcpy(merged, name, bytes);
    merged[bytes] = '#';
    return claim_name(family, merged, bytes + 1, MONEQ_MAX_REGIONS);
}

uint16_t moneq_find_family(const char *name, size_t length)
{
    uint64_t family = family_hash(name, length);
    return family ? *look_up_name(family) : 0;
}
