/* What a language binding needs from the core. No Python and no MPI in here. */
#ifndef MONEQ_CORE_H
#define MONEQ_CORE_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#pragma GCC visibility push(hidden)

/* Makes this process rank `index` of the clocks at `path`. Returns 0 or an errno. */
int moneq_attach(const char *path, uint32_t index);

/* At Finalize: closes and flags the open regions. Later tags do nothing. */
void moneq_finish(void);

/* Lets go of the clocks, finished or not. The agent waits for this, or for the rank's death. */
void moneq_detach(void);

/* As the tags of moneq.h, for names that may hold any byte. */
int moneq_start(const char *name, size_t length);
int moneq_end(const char *name, size_t length);

/* The node's total as of its latest samples. Returns 0 if no run is open. */
int moneq_read(double *energy_j, double *power_w);

/* Starts `argv` in a session of its own, as no child of the caller, with
 * `control_fd` as its descriptor 3 and `log_fd` as its standard error.
 * Returns 0 or an errno. */
int moneq_spawn(char *const argv[], int control_fd, int log_fd, pid_t *pid);

/* Which Blue Gene/Q node card this is, or -1 on any other machine. */
long moneq_node_card(void);

#pragma GCC visibility pop

#endif
