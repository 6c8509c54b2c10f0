/* Starts the agent without the application noticing.
 *
 * A direct child would turn up in the application's wait(), and the usual
 * double fork would send it a SIGCHLD. So posix_spawn is called by an intermediary
 * process that is cloned with no exit signal, which only __WCLONE can wait for.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "api/core.h"

#define CONTROL_FD 3
#define INTERMEDIARY_STACK_BYTES (256 * 1024)

/* ThreadSanitizer takes every clone for a fork, and would reset the state that this one shares. */
#ifdef __GLIBC__
extern int __clone(int (*function)(void *), void *stack, int flags, void *argument, ...);
#define clone __clone
#endif

typedef struct {
    char *const *argv;
    char **envp;
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    pid_t pid;
} launch;

static int run_intermediary(void *argument)
{
    launch *agent = argument;
    return posix_spawn(&agent->pid, agent->argv[0], &agent->files, &agent->attributes, agent->argv,
                       agent->envp);
}

static int spawn_through_intermediary(launch *agent)
{
    char *stack = malloc(INTERMEDIARY_STACK_BYTES);
    if (!stack)
        return ENOMEM;

    /* It shares our memory, so none of the application's handlers may run in it. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int status = 0, error;
    pid_t pid =
        clone(run_intermediary, stack + INTERMEDIARY_STACK_BYTES, CLONE_VM | CLONE_VFORK, agent);
    if (pid < 0 || waitpid(pid, &status, (int)__WCLONE) < 0)
        error = errno;
    else
        error = WIFEXITED(status) ? WEXITSTATUS(status) : ECHILD;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    free(stack);
    return error;
}

/* A preloaded tracer or MPI wrapper is meant for the application alone. */
static char **environment_without_preload(void)
{
    static const char preload[] = "LD_PRELOAD=";
    size_t count = 0, kept = 0;
    while (environ && environ[count])
        count++;
    char **envp = calloc(count + 1, sizeof *envp);
    for (size_t i = 0; envp && i < count; i++)
        if (strncmp(environ[i], preload, sizeof preload - 1) != 0)
            envp[kept++] = environ[i];
    return envp;
}

static int spawn_with(launch *agent, int control_fd, int log_fd)
{
    sigset_t all, none;
    sigfillset(&all);
    sigemptyset(&none);
    posix_spawnattr_init(&agent->attributes);
    posix_spawnattr_setsigdefault(&agent->attributes, &all);
    posix_spawnattr_setsigmask(&agent->attributes, &none);
    /* In the ranks' session, the launcher would kill the agent before it can save. */
    posix_spawnattr_setflags(&agent->attributes,
                             POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSIGMASK);

    /* The agent closes the higher descriptors itself: the C libraries of older
     * clusters have no spawn action for that. */
    posix_spawn_file_actions_t *files = &agent->files;
    posix_spawn_file_actions_init(files);
    int error = ENOMEM;
    if (!posix_spawn_file_actions_addopen(files, STDIN_FILENO, "/dev/null", O_RDONLY, 0) &&
        !posix_spawn_file_actions_addopen(files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0) &&
        !posix_spawn_file_actions_adddup2(files, log_fd, STDERR_FILENO) &&
        !posix_spawn_file_actions_adddup2(files, control_fd, CONTROL_FD))
        error = spawn_through_intermediary(agent);
    posix_spawn_file_actions_destroy(files);
    posix_spawnattr_destroy(&agent->attributes);
    return error;
}

int moneq_spawn(char *const argv[], int control_fd, int log_fd, pid_t *pid)
{
    /* Copies above 3 cannot be overwritten while descriptors 0 to 3 are set up. */
    int control = fcntl(control_fd, F_DUPFD_CLOEXEC, CONTROL_FD + 1);
    int log = fcntl(log_fd, F_DUPFD_CLOEXEC, CONTROL_FD + 1);
    launch agent = {.argv = argv, .envp = environment_without_preload()};
    int error = control < 0 || log < 0 || !agent.envp ? errno : spawn_with(&agent, control, log);
    free(agent.envp);
    close(control);
    close(log);
    *pid = agent.pid;
    return error;
}
