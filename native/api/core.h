/* What the files of libmoneq share, and do not export. No Python and no MPI in here. */
#ifndef MONEQ_CORE_H
#define MONEQ_CORE_H

#include <sys/types.h>

#include "api/binding.h"
#include "ipc/record.h"

#define MONEQ_MS INT64_C(1000000)

/* attaching.c */

/* Attaches to a spare rank's clocks, which are this process's until it ends. */
int moneq_attach_spare(const char *path, int32_t number);
/* Closes and flags the open regions. */
void moneq_close_regions(void);
/* The same at Finalize. Later tags do nothing. */
void moneq_finish(void);
/* Returns 0 if there is no total to read. It `lacks_rate` until a counter's second sample. */
int moneq_read(MonEQ_Reading *reading, int *lacks_rate);
/* Adds each name that this rank has tagged as a field `name`. */
void moneq_list_names(record *names);

/* spawn.c */

/* Starts `argv` in a session of its own, as no child of the caller, with
 * `control_fd` as its descriptor 3 and `log_fd` as its standard error.
 * Returns 0 or an errno. */
int moneq_spawn(char *const argv[], int control_fd, int log_fd, pid_t *pid);

/* card.c: which Blue Gene/Q node card this is, or -1 on any other machine. */
long moneq_node_card(void);

/* interpreter.c: adds the `python` that moneq was installed with and the `path` to the package.
 * Returns 0 if there is none. */
int moneq_find_interpreter(record *facts);

/* wrapper.c */

/* The first call looks for the run of a `moneq run` above this process, and attaches to it.
 * Returns whether it has. */
int moneq_join_wrapper(void);
/* For `moneq run` itself and for forked children, which join nothing. */
void moneq_shun_wrapper(void);
/* The file that a `moneq run` above this process will write, or null if there is no such run. */
const char *moneq_wrapper_output(void);

/* launcher.c */

typedef struct {
    int is_several; /* Otherwise it is rank 0 of 1. */
    int rank, local_rank;
} moneq_place;

/* What the launcher's variables say of this process. With `facts`, it describes the job there. */
moneq_place moneq_launcher_place(record *facts);

/* host.c */

void moneq_use_hooks(const moneq_hooks *hooks);
/* One line on standard error. */
void moneq_say(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* The same from any thread at any time, since it goes through no hook. */
void moneq_say_plainly(const char *text);
/* As moneq_poll, through the hook. It does not wait once there is trouble. */
int moneq_wait(int fd, short events, int64_t ns);
/* An errno as a phrase, such as "permission denied". It lasts until the next call. */
const char *moneq_cause(int error);
/* Moves a descriptor past 0 to 2, to which the program may write even if it has closed them. */
int moneq_above_stdio(int fd);

/* Trouble ends a step of the life cycle: every later collective and request does nothing. */
enum { MONEQ_DESERTED = -101 }; /* Another rank has left for good. */
extern int moneq_trouble;       /* 0, that, MONEQ_INTERRUPTED or MONEQ_FAILED */
extern char moneq_trouble_text[64];
void moneq_stumble(int trouble, const char *text);

#endif
