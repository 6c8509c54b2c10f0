/* A stub of a kernel driver behind a planted file, as a preloaded library.
 *
 * A file that starts with "!" holds answers, separated by "|", which successive reads get in turn:
 *   error N       fails with errno N
 *   block         sleeps until the file holds something else
 *   slow MS TEXT  gives TEXT after MS milliseconds
 *   draws US      gives the microjoules that FILE.draws adds up to, as of the last multiple of US
 *                 microseconds. That has pairs of int64: a monotonic time in ns, and watts from then.
 *   TEXT          gives TEXT
 * Each read of FILE adds a byte to FILE.reads, if that exists.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { FILES = 4096 };
static unsigned turns[FILES];

static int open_beside(int fd, const char *suffix, int flags)
{
    char link[64], path[4096];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, sizeof path - strlen(suffix) - 1);
    if (length <= 0)
        return -1;
    strcpy(path + length, suffix);
    return open(path, flags);
}

static int64_t drawn_uj(int fd, int64_t update_ns)
{
    int64_t draws[1 << 13][2];
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t until_ns = (now.tv_sec * 1000000000 + now.tv_nsec) / update_ns * update_ns, nj = 0;
    int log = open_beside(fd, ".draws", O_RDONLY);
    ssize_t count = read(log, draws, sizeof draws) / (ssize_t)sizeof *draws;
    close(log);
    while (count-- > 0)
        if (draws[count][0] < until_ns) {
            nj += (until_ns - draws[count][0]) * draws[count][1];
            until_ns = draws[count][0];
        }
    return nj / 1000;
}

static void count_read(int fd)
{
    int tally = open_beside(fd, ".reads", O_WRONLY | O_APPEND);
    if (tally >= 0 && (write(tally, ".", 1) < 0 || close(tally) < 0))
        abort();
}

static char *next_answer(int fd, char *script)
{
    struct stat file;
    char *answers[64];
    unsigned count = 0;
    script[strcspn(script, "\n")] = '\0';
    while (script && count < 64)
        answers[count++] = strsep(&script, "|");
    fstat(fd, &file);
    return answers[turns[file.st_ino % FILES]++ % count];
}

ssize_t pread64(int fd, void *buffer, size_t size, off64_t offset)
{
    count_read(fd);
    for (;;) {
        char script[512] = "";
        int number, skip = 0;
        ssize_t length = syscall(SYS_pread64, fd, buffer, size, offset);
        if (length <= 0 || offset || length >= (ssize_t)sizeof script || *(char *)buffer != '!')
            return length;
        memcpy(script, buffer, (size_t)length);
        char *answer = next_answer(fd, script + 1);
        if (strcmp(answer, "block") == 0) {
            usleep(2000);
            continue;
        }
        if (sscanf(answer, "error %d", &number) == 1) {
            errno = number;
            return -1;
        }
        if (sscanf(answer, "draws %d", &number) == 1)
            return snprintf(buffer, size, "%lld\n", (long long)drawn_uj(fd, number * 1000));
        if (sscanf(answer, "slow %d %n", &number, &skip) == 1)
            usleep((unsigned)number * 1000);
        return snprintf(buffer, size, "%s\n", answer + skip);
    }
}

ssize_t pread(int fd, void *buffer, size_t size, off_t offset)
{
    return pread64(fd, buffer, size, offset);
}
