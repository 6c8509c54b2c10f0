/* Starts a node's agent, and talks to it. moneq/common/protocol.py says what each request means. */
#ifndef MONEQ_LINK_H
#define MONEQ_LINK_H

#include "api/core.h"

enum {
    ASK_HELLO = 'H',
    ASK_DESCRIBE = 'R',
    ASK_PREPARE = 'P',
    ASK_ASSIST = 'A',
    ASK_CONCLUDE = 'C',
    ASK_START = 'S',
    ASK_DOMAINS = 'M',
    ASK_STOP = 'T',
    ASK_WRITE = 'W',
    ASK_PUBLISH = 'U',
    ASK_INHERIT = 'I',
    ASK_DISCARD = 'D',
    ASK_LEAVE = 'L'
};

/* All zeros is a link that has never been opened. No descriptor of a link is below 3. */
typedef struct {
    int socket, log;
    ino_t inode; /* The program may close every descriptor, and then reuse the numbers. */
    pid_t pid;   /* 0 if another rank started the agent */
    int file;    /* one that came with the latest reply, which is the caller's to close */
    int64_t sent_bytes, extra_ms;
    char failure[1024]; /* why the latest call failed, as a phrase */
} agent_link;

/* These return whether they succeeded. A link that is lost is closed. */

/* Starts an agent of this rank's own, with the `python` and `path` in `facts`. */
int link_start(agent_link *link, const record *facts);
/* Starts one that is given `control` instead, as the socket at which ranks will call. */
int link_spawn(agent_link *link, const record *facts, int control);
int link_adopt(agent_link *link, int socket);

/* Adds the answer to `reply`. Either record may be null. */
int link_ask(agent_link *link, char kind, const record *request, record *reply);

/* Has the agent remove its spool, and waits until it has gone. */
void link_dismiss(agent_link *link);
/* Lets go of the agent without a word to it. */
void link_close(agent_link *link);

#endif
