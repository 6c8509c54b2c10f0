/* Initialize, with MPI or alone. A rank that fails still takes every step, so none waits for it. */
#define _GNU_SOURCE
#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "regions/timers.h"
#include "session/session.h"

/* The files named `stem` and a number. It opens none, which could wake a GPU, but `access` asks
 * the device cgroup too. */
static void list_devices(record *member, const char *stem)
{
    RECORD(own);
    const char *prefix = strrchr(stem, '/') + 1;
    record_format(&own, "folder", "%.*s", (int)(prefix - stem), stem);
    DIR *folder = opendir(record_text(&own, "folder"));
    if (!folder)
        return;
    for (struct dirent *entry; (entry = readdir(folder));) {
        if (strncmp(entry->d_name, prefix, strlen(prefix)) != 0)
            continue;
        const char *number = entry->d_name + strlen(prefix);
        if (*number && !number[strspn(number, "0123456789")]) {
            int is_ours = faccessat(dirfd(folder), entry->d_name, R_OK | W_OK, 0) == 0;
            record_add(member, is_ours ? "device" : "denied_device", entry->d_name);
        }
    }
    closedir(folder);
}

void describe_member(record *member, int rank, const record *questions)
{
    record_add_number(member, "rank", rank);
    record_add_number(member, "pid", getpid());
    RECORD_EACH (name, questions, "gpu_variable")
        if (getenv(name))
            record_format(member, "gpu_variable", "%s=%s", name, getenv(name));
    RECORD_EACH (stem, questions, "device_stem")
        list_devices(member, stem);
}

void assist(session *run, const record *invitation, int rank, record *problems)
{
    RECORD(request);
    agent_link further = {0};
    record_add_number(&request, "rank", rank);
    if (!record_has(invitation, "assistant", record_text(&request, "rank")))
        return;
    record_copy(&request, "meeting", invitation, "meeting");
    record_copy(&request, "cpus", invitation, "cpus");
    record_add_number(&request, "pid", getpid());
    if (!link_start(&further, &run->facts) || !link_ask(&further, ASK_ASSIST, &request, NULL))
        record_format(problems, "problem",
                      "a rank's own GPUs are not measured, as its agent failed (%s). Let all "
                      "ranks open the job's GPUs, as with Slurm's --gpus-per-node.",
                      further.failure);
    link_close(&further);
}

void attach(session *run, const record *prepared, int index, record *problems)
{
    const char *clocks = record_get(prepared, "clocks");
    int error = clocks ? moneq_attach(clocks, (uint32_t)index) : 0;
    if (error)
        record_format(problems, "problem",
                      "a rank cannot open its node's spool (%s), so its tags are ignored. "
                      "Set MONEQ_SPOOL to a folder that all ranks of a node share.",
                      moneq_cause(error));
    record_copy(&run->result, "clocks", prepared, "clocks");
    record_copy(&run->run, "spool", prepared, "spool");
}

/* Only a rank that has an agent asks. */
static void ask(session *run, char kind, const record *request, record *reply, record *problems)
{
    RECORD(answer);
    if (run->agent.socket && !link_ask(&run->agent, kind, request, &answer))
        lose_agent(run, problems);
    record_copy(problems, "problem", &answer, "problem");
    if (reply)
        record_join(reply, &answer);
}

/* The lowest rank with an agent lets it choose the output. Returns whether this is that rank. */
static int describe_run(session *run, const record *greeting, record *problems)
{
    RECORD(notes);
    int root = team_first(run->world, run->agent.socket != 0);
    if (root < 0)
        return 0;
    if (root == run->world->rank) {
        RECORD(request);
        record_add_number(&request, "ranks", run->world->size);
        record_add_number(&request, "strict", run->is_strict);
        ask(run, ASK_DESCRIBE, &request, &run->run, problems);
        if (run->agent.socket && !record_get(&run->run, "run"))
            run->status = MONEQ_NO_FILE;
    }
    team_broadcast(run->world, &run->run, root);
    team_collect(run->world, greeting, "note", "", &notes);
    RECORD_EACH (note, &notes, "text")
        if (run->is_speaker)
            moneq_say("%s", note);
    return root == run->world->rank;
}

/* On Blue Gene/Q one meter covers a card of 32 hosts, so they make one node with one agent. The
 * ranks of its other hosts are guests. They share no memory with it, so their tags are lost. */
static void merge_cards(session *run, int may_be_on_card)
{
    long card = may_be_on_card ? moneq_node_card() : -1;
    if (!team_total(run->world, card >= 0))
        return;
    RECORD(guests);
    team *hosts = team_split(run->world, card >= 0 ? (int)card : MONEQ_NO_COLOUR);
    if (!hosts)
        return;
    if (hosts->rank)
        record_copy(&guests, "guest", &run->identity, "rank");
    team_gather(hosts, &guests);
    if (hosts->rank) {
        run->is_monitor = 0;
        link_dismiss(&run->agent);
    }
    record_join(&run->identity, &guests);
    record_add_number(&run->identity, "card", card);
    record_add_number(&run->identity, "hosts", hosts->size);
    team_free(&hosts);
}

/* The agent finds its sensors and makes the spool, and all ranks of its node attach. */
static void prepare_node(session *run, team *node, record *greeting, record *problems)
{
    RECORD(members);
    RECORD(prepared);
    team_broadcast(node, greeting, 0);
    describe_member(&members, run->world->rank, greeting);
    team_gather(node, &members);
    if (run->is_monitor)
        record_copy(&run->identity, "rank", &members, "rank");
    merge_cards(run, run->is_monitor && record_get(greeting, "may_be_on_card"));

    run->nodes = (int)team_total(run->world, run->is_monitor);
    if (run->is_monitor) {
        RECORD(request);
        record_copy(&run->identity, "run", &run->run, "run");
        record_add(&run->identity, "host", host_name());
        record_add_number(&run->identity, "nodes", run->nodes);
        record_join(&request, &run->identity);
        record_copy(&request, "plugins", &run->run, "plugins");
        record_add(&request, "members", "");
        record_join(&request, &members);
        ask(run, ASK_PREPARE, &request, &prepared, problems);
    }
    team_broadcast(node, &prepared, 0);
    if (record_get(&prepared, "meeting")) {
        assist(run, &prepared, node->rank, problems);
        team_barrier(node);
        record_clear(&prepared);
        ask(run, ASK_CONCLUDE, NULL, &prepared, problems);
        team_broadcast(node, &prepared, 0);
    }
    if (!moneq_trouble)
        attach(run, &prepared, node->rank, problems);
}

/* The tightest of a few pairs, since the process can lose its core between two reads. */
static void add_both_clocks(record *clock, const char *monotonic_key, const char *unix_key)
{
    int64_t shortest_ns = INT64_MAX, monotonic_ns = 0, unix_ns = 0;
    for (int pair = 0; pair < 3; pair++) {
        struct timespec wall;
        int64_t before_ns = moneq_now_ns();
        clock_gettime(CLOCK_REALTIME, &wall);
        int64_t span_ns = moneq_now_ns() - before_ns;
        if (span_ns < shortest_ns) {
            shortest_ns = span_ns;
            monotonic_ns = before_ns + span_ns / 2;
            unix_ns = wall.tv_sec * 1000 * MONEQ_MS + wall.tv_nsec;
        }
    }
    record_add_number(clock, monotonic_key, monotonic_ns);
    record_add_number(clock, unix_key, unix_ns);
}

/* All nodes start together, so that none measures its wait for a slower one. */
static int start_sampling(session *run, const record *shown, int has_described)
{
    RECORD(problems);
    /* Only now, with the node's freed: a third communicator costs 2 MiB in MPICH. */
    run->leaders = team_split(run->world, run->is_monitor ? 0 : MONEQ_NO_COLOUR);
    if (run->leaders) {
        RECORD(request);
        RECORD(names); /* So that a recovered file can name the nodes that it lacks. */
        record_add(&names, "name", host_name());
        team_gather(run->leaders, &names);
        int64_t offset_ns, error_ns;
        team_clock_offset(run->leaders, &offset_ns, &error_ns);
        add_both_clocks(&request, "origin_ns", "origin_unix_ns");
        team_broadcast(run->leaders, &request, 0);
        add_both_clocks(&request, "monotonic_ns", "unix_ns");
        record_add_number(&request, "offset_ns", offset_ns);
        record_add_number(&request, "error_ns", error_ns);
        record_add_number(&run->identity, "node", run->leaders->rank);
        record_add_number(&request, "node", run->leaders->rank);
        record_add_number(&request, "owns_output", has_described);
        record_copy(&request, "shown", shown, "problem");
        record_join(&request, &names);
        ask(run, ASK_START, &request, NULL, &problems);
    }
    int may_go_on = settle(run, &problems);
    const char *listed = record_get(&run->run, "names"); /* Node 0's agent has just written it. */
    if (listed && run->nodes > 1)
        run->is_output_unshared = team_total(run->world, run->leaders && access(listed, F_OK)) != 0;
    return may_go_on && !moneq_trouble;
}

void open_gathered(session *run)
{
    RECORD(problems);
    RECORD(hello);
    RECORD(greeting);
    run->is_monitor = run->node->rank == 0;
    if (run->is_monitor && !link_start(&run->agent, &run->facts))
        lose_agent(run, &problems);
    record_join(&hello, &run->facts);
    record_add_number(&hello, "job_is_strict", run->is_strict);
    ask(run, ASK_HELLO, &hello, &greeting, &problems);

    int has_described = describe_run(run, &greeting, &problems);
    int is_described = record_get(&run->run, "run") != NULL;
    if (is_described)
        prepare_node(run, run->node, &greeting, &problems);
    team_free(&run->node);
    if (settle(run, &problems) && is_described && start_sampling(run, &problems, has_described) &&
        (!run->status || team_total(run->world, run->agent.socket != 0))) {
        run->way = GATHERED;
        run->world->marker = record_get(&run->run, "marker");
        run->world->heeds_alerts = 1;
        if (run->leaders)
            run->leaders->marker = run->world->marker;
    }
}
