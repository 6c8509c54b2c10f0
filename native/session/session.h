/* A process's open run. Every language goes through this one life cycle, so their ranks can share
 * a job. The ranks only carry records between agents, which make the decisions.
 */
#ifndef MONEQ_SESSION_H
#define MONEQ_SESSION_H

#include "ipc/agent_connection.h"
#include "ipc/collectives.h"

typedef enum {
    NO_RUN,
    GATHERED, /* with MPI, or alone */
    HOSTED,   /* one of a launcher's processes, without MPI */
    WRAPPED,  /* the run is that of a `moneq run` */
    DORMANT,  /* Initialize failed, and has said so */
    FORKED
} session_way;

typedef struct {
    session_way way;
    int status; /* the worst that Initialize met */
    int is_strict;
    int is_speaker; /* It prints what all ranks would. */
    int raises;     /* Its language turns strict mode's errors into exceptions. */
    int is_monitor;
    int nodes;
    record facts;  /* what the binding and the launcher say of this process */
    record run;    /* from the agent that describes it, and the same on every rank */
    record result; /* for moneq_result */
    team *world;
    team *node; /* only while Initialize runs */
    int has_departed;
    int is_output_unshared; /* Some node cannot see what another leaves beside the output. */
    int is_exiting;         /* It is too late to call MPI. */
    int has_tried_heir, has_heir;
    /* On a node's lowest rank: */
    team *leaders;
    record identity; /* what its agent stands for */
    agent_link agent;
} session;

/* opening.c */
void open_gathered(session *run);
/* Adds this process's rank, id, and answers to the agent's `questions` about GPUs. */
void describe_member(record *member, int rank, const record *questions);
/* Starts a further agent if `invitation` asks that of this rank. */
void assist(session *run, const record *invitation, int rank, record *problems);
void attach(session *run, const record *prepared, int index, record *problems);

/* door.c */
void open_hosted(session *run);
int close_hosted(session *run, int64_t patience_ms);

/* rescue.c */

/* Starts an agent that takes over the spool of one that has died. Returns whether it has. */
int inherit(session *run);
/* Has the agent save the run through files. It waits `patience_ms` for the node's other ranks. */
void rescue(session *run, int64_t patience_ms, record *outcome);

/* closing.c */
int close_gathered(session *run);
/* Has the agent save the run, with no collective. */
void leave(session *run, int64_t patience_ms);
void depart(session *run);
/* Waits for the file that some agent will publish. */
void await_output(session *run, int64_t until_ns);

/* problems.c */

/* A warning, or in strict mode the error. `is_shared` if the speaker has the problem too. */
void refuse(session *run, int is_shared, const char *problem);
/* Collective. Any rank's `problem` is one warning, or in strict mode an error on all.
 * Returns whether the run may go on. */
int settle(session *run, const record *problems);
/* Adds why the agent cannot measure, and dismisses it. */
void lose_agent(session *run, record *problems);
const char *host_name(void);

/* life.c */

/* What a tag's status is while none is recorded. */
int moneq_idle_status(void);
int moneq_is_monitor(void);
int moneq_was_strict(void);
int moneq_is_open(void);
/* A request of the open run's agent. Returns whether there was an answer. */
int moneq_ask(char kind, record *reply);
/* A warning that only the job's first process prints, since all are likely to have it. */
void moneq_warn_job(const char *text);

/* api.c */
extern int moneq_last_status;
void moneq_disable_file(void);

#endif
