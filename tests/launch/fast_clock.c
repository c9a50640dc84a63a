/* For LD_PRELOAD: the monotonic clock is ahead by a second for each byte of the file that
 * CLOCK_AHEAD names. Timers do not follow, so time-outs only come late. */
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's are reserved
int clock_gettime(clockid_t clock, struct timespec *now)
{
    const int result = (int)syscall(SYS_clock_gettime, clock, now);
    const char *path = getenv("CLOCK_AHEAD");
    struct stat file;

    if (result == 0 && clock == CLOCK_MONOTONIC && path && stat(path, &file) == 0)
        now->tv_sec += file.st_size;
    return result;
}
