/* Takes the steps that its arguments name, such as `init start=a 1:burn=5 finalize`.
 *
 * `1:` is for rank 1 alone. A step that fails prints its rank, its name and its status.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <moneq.h>

#include "planted.h"

enum { THREADS = 4 };

static int rank;

static void finalize_at_exit(void)
{
    MonEQ_Finalize();
}

static void exit_now(int number)
{
    exit(number);
}

static void *tag_and_read(void *passes)
{
    MonEQ_Reading reading;
    long status = 0;
    for (long pass = 0; pass < (long)passes; pass++) {
        status |= MonEQ_StartPowerTag("threaded");
        status |= MonEQ_Read(&reading);
        status |= MonEQ_EndPowerTag("threaded");
    }
    return (void *)status;
}

static int from_threads(long passes)
{
    pthread_t threads[THREADS];
    int status = 0;
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, tag_and_read, (void *)passes);
    for (int i = 0; i < THREADS; i++) {
        void *result;
        pthread_join(threads[i], &result);
        status |= (int)(long)result;
    }
    return status;
}

static void *tag_for_ever(void *unused)
{
    for (;;)
        tag_and_read((void *)100);
    return unused;
}

static int in_forked_child(void)
{
    int status;
    if (fork() == 0)
        exit(MonEQ_StartPowerTag("child") || MonEQ_Initialize() || MonEQ_Finalize());
    return wait(&status) < 0 ? -99 : status;
}

static int repeat(int count, const char *format, int has_end)
{
    char name[32];
    int status = 0;
    for (int number = 0; number < count; number++) {
        snprintf(name, sizeof name, format, number);
        status = MonEQ_StartPowerTag(name);
        if (has_end)
            MonEQ_EndPowerTag(name);
    }
    return status;
}

/* They have no digit, so they are no numbered family. */
static int unlike_names(int count)
{
    int status = 0;
    for (int number = 0; number < count; number++) {
        char name[] = {'a' + number % 26, 'a' + number / 26 % 26, 'a' + number / (26 * 26), '\0'};
        status = MonEQ_StartPowerTag(name);
        MonEQ_EndPowerTag(name);
    }
    return status;
}

#define IS(name) (strcmp(step, name) == 0)

#ifndef MONEQ_SERIAL
static int take_mpi_step(const char *step, int number)
{
    MPI_Comm part;
    if (IS("mpi_init"))
        return MPI_Init(NULL, NULL);
    if (IS("mpi_finalize"))
        return MPI_Finalize();
    if (IS("barrier"))
        return MPI_Barrier(MPI_COMM_WORLD);
    if (IS("abort"))
        return MPI_Abort(MPI_COMM_WORLD, number);
    if (IS("init_below")) {
        MPI_Comm_split(MPI_COMM_WORLD, rank < number ? 0 : MPI_UNDEFINED, 0, &part);
        return MonEQ_InitializeComm(part);
    }
    abort();
}
#else
#define take_mpi_step(step, number) (abort(), 0)
#endif

static int take(const char *step, const char *text)
{
    int number = text ? atoi(text) : 0;
    MonEQ_Reading reading;
    pthread_t thread;
    if (IS("init"))
        return MonEQ_Initialize();
    if (IS("finalize"))
        return MonEQ_Finalize();
    if (IS("start"))
        return MonEQ_StartPowerTag(text);
    if (IS("end"))
        return MonEQ_EndPowerTag(text);
    if (IS("interval"))
        return MonEQ_SetCollectionInterval(0, number);
    if (IS("read"))
        return MonEQ_Read(text ? &reading : NULL);
    if (IS("many"))
        return repeat(number, "name %d", 1);
    if (IS("unlike"))
        return unlike_names(number);
    if (IS("deep"))
        return repeat(number, "deep", 0);
    if (IS("burn"))
        return planted_burn(number), 0;
    if (IS("threads"))
        return from_threads(number);
    if (IS("tag_for_ever"))
        return pthread_create(&thread, NULL, tag_for_ever, NULL) || pthread_detach(thread);
    if (IS("exit_in_a_tag")) {
        signal(SIGVTALRM, exit_now);
        setitimer(ITIMER_VIRTUAL, &(struct itimerval){.it_value = {0, 30000}}, NULL);
        tag_for_ever(NULL);
    }
    if (IS("fork"))
        return in_forked_child();
    if (IS("atexit"))
        return atexit(finalize_at_exit);
    if (IS("locale"))
        return !setlocale(LC_ALL, "");
    if (IS("sh"))
        return text ? system(text) : -99;
    if (IS("sleep"))
        return usleep(1000 * (useconds_t)number);
    if (IS("touch"))
        return text ? close(creat(text, 0666)) : -99;
    if (IS("await")) {
        while (text && access(text, F_OK) != 0)
            usleep(2000);
        return 0;
    }
    if (IS("raise")) /* As an exception that nothing catches ends in C++. */
        abort();
    if (IS("close"))
        return close(number);
    if (IS("close_all")) {
        for (int fd = 3; fd < 100; fd++)
            dup2(STDOUT_FILENO, fd);
        return 0;
    }
    if (IS("exit"))
        exit(number);
    if (IS("kill"))
        return raise(number);
    return take_mpi_step(step, number);
}

int main(int argc, char **argv)
{
    const char *variables[] = {"PMI_RANK", "OMPI_COMM_WORLD_RANK", "RANK"};
    for (int i = 0; i < 3; i++)
        rank = getenv(variables[i]) ? atoi(getenv(variables[i])) : rank;
    for (int i = 1; i < argc; i++) {
        char *word = strdupa(argv[i]), *text = strchr(word, '=');
        char *step = word + (word[1] == ':' ? 2 : 0);
        if (text)
            *text++ = '\0';
        int status = step == word || word[0] - '0' == rank ? take(step, text) : 0;
        if (status && (!*MonEQ_ErrorText(status) || dprintf(1, "%d %s %d\n", rank, step, status) < 0))
            return 99;
    }
    return 0;
}
