/* The calls of the original MonEQ, for programs that were written for Blue Gene/Q.
 * New programs need only moneq.h, which has Initialize, Finalize, the tags and the interval.
 *
 * The output is moneq's HDF5 file. MonEQ_PREFIX names its folder, unless MONEQ_OUTPUT is set.
 */
#ifndef MONEQ_POWERMON_BGQ_H
#define MONEQ_POWERMON_BGQ_H

/* Programs of its time count on these being brought in. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>

#include "bgq_err.h"
#include "moneq.h"

/* The original's limits, for programs that name them. Neither limits moneq. */
#define MAX_SAMPLES 16384
#define MAX_TAGS 1000

#ifdef __cplusplus
extern "C" {
#endif

#ifndef MONEQ_DISABLE

/* Before Initialize: write no file. Power can still be read. The two names do the same. */
void MonEQ_DisableAutoCollection(void);
void MonEQ_DisableCollection(void);

/* Has no effect, since the first sample is taken at Initialize. EFSTCOLLSHORT under 3 s. */
int MonEQ_SetFirstCollectionDelay(int seconds, int microseconds);

/* 1 on one rank of each node (each node card on Blue Gene/Q) during a run, and otherwise 0. */
int MonEQ_MonitorAgentOnRank(void);

/* These return the node's watts as of its latest sample, on the monitor rank. On other ranks
 * and on failure they return -1 and leave the arrays alone.
 *
 * The 7 domains are chip core, DRAM, optics, optics with PCI Express, network, link chip and
 * SRAM. Without EMON the processors stand for the chip core and the memory for DRAM, all on
 * supply 0. The other domains are then 0, and voltage and current fail.
 *
 * `volts` and `amps` have 14 values, at 2 * domain + supply. Their product times the domain's
 * VTM ratio is watts. Under `moneq run` only MonEQ_GetPower works. */
double MonEQ_GetPower(void);
double MonEQ_GetDomainPower(double *watts);
double MonEQ_GetDomainPowerByDCA(double *supply0, double *supply1);
double MonEQ_GetVoltageAndCurrent(double *volts, double *amps);

/* Blue Gene/Q's constants, on any machine. Each array has 7 values. */
int MonEQ_GetNumDomains(void);
int MonEQ_GetNumDCA(void);
int MonEQ_GetDomainIDs(int *ids);
int MonEQ_GetVTMRatio(uint32_t *ratios);

/* To standard output: a line for each domain, or for each name that this rank has tagged. */
void MonEQ_PrintDomainInfo(void);
void MonEQ_PrintVTMRatio(void);
void MonEQ_PrintPowerTagsList(void);

#else /* MONEQ_DISABLE: there are no domains, and no rank is a monitor. */

static inline void MonEQ_DisableAutoCollection(void) {}
static inline void MonEQ_DisableCollection(void) {}
static inline int MonEQ_SetFirstCollectionDelay(int s, int us) { return (void)s, (void)us, 0; }
static inline int MonEQ_MonitorAgentOnRank(void) { return 0; }
static inline double MonEQ_GetPower(void) { return -1; }
static inline double MonEQ_GetDomainPower(double *a) { return (void)a, -1; }
static inline double MonEQ_GetDomainPowerByDCA(double *a, double *b) { return (void)a, (void)b, -1; }
static inline double MonEQ_GetVoltageAndCurrent(double *a, double *b) { return (void)a, (void)b, -1; }
static inline int MonEQ_GetNumDomains(void) { return 0; }
static inline int MonEQ_GetNumDCA(void) { return 0; }
static inline int MonEQ_GetDomainIDs(int *ids) { return (void)ids, 0; }
static inline int MonEQ_GetVTMRatio(uint32_t *ratios) { return (void)ratios, 0; }
static inline void MonEQ_PrintDomainInfo(void) {}
static inline void MonEQ_PrintVTMRatio(void) {}
static inline void MonEQ_PrintPowerTagsList(void) {}

#endif

#ifdef __cplusplus
}
#endif

#endif
