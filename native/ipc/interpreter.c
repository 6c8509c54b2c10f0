/* Finds the Python for the agent of a native program, from where libmoneq itself lies:
 *
 *     PREFIX/lib/python3.N/site-packages/moneq/lib/libmoneq.so
 *
 * So the program needs no variable and no activated environment.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "api/core.h"

#define HEAD_BYTES (2 * PATH_MAX)

static char library[PATH_MAX];

/* Now, since the loader's name for it may be relative, and the program may change its folder. */
__attribute__((constructor)) static void locate_library(void)
{
    Dl_info found;
    if (!dladdr(library, &found) || !realpath(found.dli_fname, library))
        library[0] = '\0';
}

/* Cuts the last name off a path, and returns it. */
static const char *go_up(char *path)
{
    char *slash = strrchr(path, '/');
    if (!slash)
        return "";
    *slash = '\0';
    return slash + 1;
}

static int read_head(const char *folder, const char *name, char head[HEAD_BYTES])
{
    RECORD(own);
    record_format(&own, "path", "%s/%s", folder, name);
    FILE *file = fopen(record_text(&own, "path"), "re");
    head[file ? fread(head, 1, HEAD_BYTES - 1, file) : 0] = '\0';
    return file && fclose(file) == 0;
}

static int try_python(record *facts, const char *python)
{
    int is_usable = python[0] == '/' && access(python, X_OK) == 0;
    if (is_usable)
        record_add(facts, "python", python);
    return is_usable;
}

/* The `moneq` command names its interpreter. Where that path is long or has a space,
 * it does so on the second line, for a shell. */
static int try_command(record *facts, const char *folder, const char *name)
{
    static const char through_shell[] = "\n'''exec' ";
    char head[HEAD_BYTES];
    if (!read_head(folder, name, head) || strncmp(head, "#!", 2) != 0)
        return 0;
    char *python = strstr(head, through_shell);
    python = python ? python + sizeof through_shell - 1 : head + 2 + strspn(head + 2, " ");
    char quote[] = {*python, '\0'};
    int is_quoted = *python == '"' || *python == '\'';
    python += is_quoted;
    python[strcspn(python, is_quoted ? quote : " \n")] = '\0';
    return strstr(strrchr(python, '/') ? strrchr(python, '/') : "", "python") &&
           try_python(facts, python);
}

static int try_commands_on_path(record *facts)
{
    char *folders = getenv("PATH") ? strdup(getenv("PATH")) : NULL, *rest = folders, *folder;
    int is_found = 0;
    while (!is_found && (folder = strsep(&rest, ":")))
        is_found = folder[0] == '/' && try_command(facts, folder, "moneq");
    free(folders);
    return is_found;
}

/* A checkout is no part of any environment, so an editable install leaves a note. */
static int try_note(record *facts, const char *folder)
{
    char head[HEAD_BYTES], *rest = head;
    if (!read_head(folder, "interpreter", head) || !try_python(facts, strsep(&rest, "\n")) || !rest)
        return 0;
    record_add(facts, "path", strsep(&rest, "\n"));
    return 1;
}

int moneq_find_interpreter(record *facts)
{
    RECORD(own);
    char folder[PATH_MAX];
    memcpy(folder, library, sizeof folder);
    go_up(folder);
    if (try_note(facts, folder))
        return 1;
    go_up(folder);
    go_up(folder);
    record_add(facts, "path", folder);
    if (try_command(facts, folder, "bin/moneq")) /* pip install --target */
        return 1;
    go_up(folder);
    const char *version = go_up(folder);
    go_up(folder);
    record_format(&own, "python", "%s/bin/%s", folder, version);
    return (strncmp(version, "python3", 7) == 0 &&
            try_python(facts, record_text(&own, "python"))) ||
           try_command(facts, folder, "bin/moneq") || try_commands_on_path(facts);
}
