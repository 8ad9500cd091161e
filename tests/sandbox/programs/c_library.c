/* Uses those parts of the C library that open files without calling its public `open`. */
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <semaphore.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static int holds(const char *path, const char *text) {
    char found[64] = "";
    FILE *file = fopen(path, "r");
    return file && fread(found, 1, sizeof found - 1, file) && !fclose(file) && !strcmp(found, text);
}

int main(void) {
    FILE *file = fopen("notes.txt", "a");
    assert(file && ftell(file) == 6 && fputs("more", file) >= 0);
    assert(freopen("run/log", "w", file) && fputs("log", file) >= 0 && !fclose(file));
    assert(holds("notes.txt", "notes\nmore") && holds("run/log", "log"));
    assert(!fopen("notes.txt", "wx") && tmpfile());

    char folder[] = "run/checkpoint-XXXXXX", draft[] = "run/XXXXXX.tmp";
    assert(mkdtemp(folder) && mkstemps(draft, 4) >= 0 && !remove("run/checkpoint-1/weights"));
    assert(!remove("run/checkpoint-1"));
    glob_t matches;
    assert(!glob("run/checkpoint-*", 0, NULL, &matches) && matches.gl_pathc == 2);
    struct dirent **entries;
    assert(scandir("run", &entries, NULL, alphasort) == 6);
    assert(!strcmp(strstr(realpath(folder, NULL), "/work/") + 6, folder));

    int value, status;
    assert(sem_open("/oomless-test", O_CREAT | O_EXCL, 0600, 3) != SEM_FAILED);
    assert(sem_open("/oomless-test", O_CREAT | O_EXCL, 0600, 3) == SEM_FAILED);
    assert(!sem_getvalue(sem_open("/oomless-test", 0), &value) && value == 3);

    pid_t child;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, 1, "notes.txt", O_WRONLY | O_TRUNC, 0);
    posix_spawn_file_actions_addchdir_np(&actions, folder);
    char *words[] = {"sh", "-c", "printf spawned; printf here > mark", NULL};
    assert(!posix_spawnp(&child, "sh", &actions, NULL, words, (char *[]){NULL}));
    assert(wait(&status) == child && status == 0 && !posix_spawn_file_actions_destroy(&actions));
    assert(holds("notes.txt", "spawned") && !chdir(folder) && holds("mark", "here"));

    clearenv();
    assert(!system("printf bare > ../../notes.txt") && holds("../../notes.txt", "bare"));
    return 0;
}
