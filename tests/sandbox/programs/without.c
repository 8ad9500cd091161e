/* Runs a command as on a kernel that lacks some features: without landlock,seccomp,namespaces COMMAND... */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define REFUSE(feature, value, error) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1), \
        BPF_STMT(BPF_RET | BPF_K, strstr(argv[1], feature) ? SECCOMP_RET_ERRNO | error : SECCOMP_RET_ALLOW)

int main(int argc, char **argv) {
    struct sock_filter rules[] = {
        LOAD(nr),
        REFUSE("landlock", 444, ENOSYS),
        REFUSE("namespaces", SYS_unshare, EPERM),
        REFUSE("seccomp", SYS_seccomp, ENOSYS),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_prctl, 0, 3),
        LOAD(args[0]),
        REFUSE("seccomp", PR_SET_SECCOMP, EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof rules / sizeof *rules, rules};
    if (argc < 3 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
        return 125;
    return execvp(argv[2], argv + 2);
}
