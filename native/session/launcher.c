/* What a launcher's variables say of this process and its job. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "api/core.h"

#define MAX_ANCESTORS 32

/* A list of names gives the first that is set. */
typedef struct {
    const char *key_variable, *rank, *size, *local_rank;
    const char *local_size; /* a number, or Slurm's list for all nodes, as in 4(x2),3 */
    const char *node;
    const char *job; /* All of these, together, tell the job from others. */
} launcher;

/* Innermost first: torchrun may run under mpiexec, and mpiexec under srun. */
static const launcher launchers[] = {
    {"RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK",
     "MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE",
     "OMPI_MCA_orte_local_daemon_uri PMIX_HOSTNAME", "PMIX_NAMESPACE OMPI_MCA_orte_hnp_uri"},
    {"MPI_LOCALNRANKS", "PMI_RANK PMI_ID PMIX_RANK", "PMI_SIZE", "MPI_LOCALRANKID",
     "MPI_LOCALNRANKS", "", ""},
    {"PALS_RANKID", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE",
     "PALS_NODEID", "PALS_APID"},
    {"SLURM_STEP_ID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS SLURM_NTASKS", "SLURM_LOCALID",
     "SLURM_STEP_TASKS_PER_NODE SLURM_TASKS_PER_NODE", "SLURM_NODEID",
     "SLURM_JOB_ID SLURM_STEP_ID"},
    {"PMI_RANK", "PMI_RANK", "PMI_SIZE", "", "", "", ""},
};

/* Takes the first name off a list, and returns its value. */
static const char *take_variable(const char **names)
{
    char name[32];
    size_t length = strcspn(*names, " ");
    snprintf(name, sizeof name, "%.*s", (int)length, *names);
    *names += length + strspn(*names + length, " ");
    const char *value = getenv(name);
    return value ? value : "";
}

static const char *text_of(const char *names)
{
    const char *value = "";
    while (*names && !*value)
        value = take_variable(&names);
    return value;
}

static int number_of(const char *names)
{
    const char *text = text_of(names);
    size_t digits = strspn(text, "0123456789");
    return digits && digits <= 9 && !text[digits] ? atoi(text) : -1;
}

static int has_started_several(const launcher *candidate)
{
    int rank = number_of(candidate->rank), size = number_of(candidate->size);
    if (!*text_of(candidate->key_variable) || rank < 0)
        return 0;
    if (size < 0) /* PALS gives none. Hydra gives none with -pmi-port. */
        return candidate->local_size[0] && *text_of(candidate->local_size) &&
               number_of(candidate->local_rank) >= 0;
    return size > 1 && rank < size;
}

static const launcher *find_launcher(void)
{
    const launcher *found = NULL;
    for (const launcher *candidate = launchers;
         candidate < launchers + sizeof launchers / sizeof *candidate; candidate++) {
        if (!has_started_several(candidate))
            continue;
        /* Job scripts often copy srun's rank to RANK, and srun knows more. */
        if (!found || (!*text_of(found->local_size) && *text_of(candidate->local_size) &&
                       number_of(candidate->rank) == number_of(found->rank) &&
                       number_of(candidate->size) == number_of(found->size)))
            found = candidate;
    }
    return found;
}

static void read_proc(pid_t pid, const char *name, record *text)
{
    char path[64], piece[4096];
    snprintf(path, sizeof path, "/proc/%d/%s", (int)pid, name);
    FILE *file = fopen(path, "re");
    for (size_t size; file && (size = fread(piece, 1, sizeof piece, file));)
        record_append(text, piece, size);
    if (file)
        fclose(file);
}

/* Finds the nearest ancestor that did not start with this rank's number, past wrapper scripts. */
static pid_t find_launching_process(const launcher *candidate)
{
    pid_t pid = getppid();
    for (int step = 0; step < MAX_ANCESTORS; step++) {
        RECORD(variables);
        RECORD(stat);
        read_proc(pid, "environ", &variables);
        read_proc(pid, "stat", &stat);
        const char *name_end = stat.size ? strrchr(stat.bytes, ')') : NULL;
        if (!record_has(&variables, candidate->key_variable, text_of(candidate->key_variable)) ||
            !name_end || strlen(name_end) < 5)
            break;
        pid = atoi(name_end + 4);
    }
    return pid;
}

static void describe_job(const launcher *candidate, record *job)
{
    int has_id = 0;
    record_add(job, "size", text_of(candidate->size));
    record_add(job, "local_size", text_of(candidate->local_size));
    record_add(job, "node", text_of(candidate->node));
    record_add(job, "job", candidate->key_variable);
    for (const char *names = candidate->job; *names;) {
        const char *value = take_variable(&names);
        record_add(job, "job", value);
        has_id |= *value != '\0';
    }
    if (!has_id)
        record_add_number(job, "launcher", find_launching_process(candidate));
}

moneq_launcher_rank moneq_read_launcher(record *job)
{
    const launcher *found = find_launcher();
    if (!found)
        return (moneq_launcher_rank){0};
    if (job)
        describe_job(found, job);
    int rank = number_of(found->rank), local_rank = number_of(found->local_rank);
    return (moneq_launcher_rank){1, rank, local_rank < 0 ? rank : local_rank};
}
