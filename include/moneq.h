/* moneq: energy per region of an MPI program.
 *
 * These calls belong to the core that the tags of every language share. They
 * do nothing until a run is open, which today only Python can do.
 */
#ifndef MONEQ_H
#define MONEQ_H

#ifdef __cplusplus
extern "C" {
#endif

/* A call that fails changes nothing, and warns once per node and run. */
enum {
    MONEQ_OK = 0,
    MONEQ_BAD_NAME = 1,         /* null, or over 512 bytes */
    MONEQ_TOO_MANY_REGIONS = 2, /* over 4096 different names on one node */
    MONEQ_TOO_MANY_OPEN = 3,    /* over 4096 calls open at once on one rank */
    MONEQ_NOT_OPEN = 4          /* an end without a start */
};

/* Open and close the region with this UTF-8 name. Regions may nest, repeat and
 * overlap. Any thread may call these, but a signal handler may not. */
int MonEQ_StartPowerTag(const char *name);
int MonEQ_EndPowerTag(const char *name);

#ifdef __cplusplus
}
#endif

#endif
