/* A node's bundle on its way through its lowest rank, which saves it if the gather fails.
 * moneq/store/bundle.py has the format. */
#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "session/session.h"

#define HEAD_BYTES 28

void bundle_of_lost_node(bundle *own, const record *node_info)
{
    char head[HEAD_BYTES] = "MONEQL1\n";
    uint64_t size = htole64(node_info->size);
    memcpy(head + 8, &size, sizeof size);
    record_append(&own->memory, head, sizeof head);
    record_join(&own->memory, node_info);
    own->size = (int64_t)own->memory.size;
}

void bundle_clear(bundle *own)
{
    if (own->file)
        close(own->file);
    record_clear(&own->memory);
}

int make_private_folder(const char *path)
{
    struct stat folder, parent;
    char *copy = strdup(path);
    int is_open_to_all = 0;
    for (char *slash = copy; slash && *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(copy, 0777);
        is_open_to_all = stat(copy, &parent) == 0 && parent.st_mode & S_IWOTH;
        *slash = '/';
    }
    free(copy);
    if ((mkdir(path, 0700) != 0 && errno != EEXIST) || lstat(path, &folder) != 0)
        return errno;
    if (!S_ISDIR(folder.st_mode))
        return ENOTDIR;
    return is_open_to_all && folder.st_uid != geteuid() ? EACCES : 0;
}

static int write_whole(const bundle *own, const char *path)
{
    struct rlimit most;
    if (getrlimit(RLIMIT_FSIZE, &most) == 0 && most.rlim_cur < (rlim_t)own->size)
        return EFBIG; /* The write would end the program, with SIGXFSZ. */
    char piece[16384];
    unlink(path);
    FILE *file = fopen(path, "wxe");
    int is_whole = file != NULL;
    for (int64_t offset = 0; is_whole && offset < own->size; offset += sizeof piece) {
        size_t rest = (size_t)(own->size - offset);
        size_t size = rest < sizeof piece ? rest : sizeof piece;
        payload_read(own, offset, piece, size);
        is_whole = fwrite(piece, 1, size, file) == size;
    }
    int error = is_whole && fflush(file) == 0 && fsync(fileno(file)) == 0 ? 0 : errno;
    if (file)
        fclose(file);
    return error;
}

/* Saves the bundle so that its file appears whole or not at all. Returns 0 or an errno. */
static int save_in(const bundle *own, const char *folder, int node)
{
    int error = *folder ? make_private_folder(folder) : ENOENT;
    if (error)
        return error;
    FORMATTED(final, BUNDLE_PATH, folder, node);
    FORMATTED(temporary, BUNDLE_PATH ".tmp", folder, node);
    error = write_whole(own, temporary);
    if (!error && rename(temporary, final) != 0)
        error = errno;
    unlink(temporary);
    return error;
}

void bundle_save(const bundle *own, const record *run_info, int node, record *outcome)
{
    const char *parts = record_text(run_info, "parts"), *spool = record_text(run_info, "spool");
    int error = save_in(own, parts, node);
    if (!error)
        record_format(outcome, "problem", "run `moneq recover` on %s to get it.",
                      record_text(run_info, "output"));
    else {
        save_in(own, spool, node);
        record_format(outcome, "problem",
                      "cannot save beside %s (%s). Mend that, and run `moneq recover` on the "
                      "file's path on %s, before its spool is wiped.",
                      record_text(run_info, "output"), moneq_errno_text(error), host_name());
    }
}
