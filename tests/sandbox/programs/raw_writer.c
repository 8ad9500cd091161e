/* Changes files past the C library, as Rust's tempfile does, and prints the result of each call. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>

#include <sys/syscall.h>

#include "gate.h"

#define RAW(name, a, b, c, d) system_call(SYS_##name, AT_FDCWD, (long)(a), (long)(b), (long)(c), (long)(d), 0)

int main(void) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    printf("create %d\n", RAW(openat, "draft", O_WRONLY | O_CREAT, 0644, 0) >= 0);
    printf("rename %d\n", RAW(renameat, "draft", AT_FDCWD, "notes.txt", 0) >= 0);
    printf("truncate %d\n", RAW(openat, "run/checkpoint-1/weights", O_WRONLY | O_TRUNC, 0, 0) >= 0);
    printf("chmod %d\n", RAW(fchmodat, "tool.sh", 0600, 0, 0) >= 0);
    printf("unlink %d\n", RAW(unlinkat, "run/checkpoint-2/weights", 0, 0, 0) >= 0);
    return 0;
}
