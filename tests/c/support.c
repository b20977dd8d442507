#include "support.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>

#include "store.h" /* only require_nothing_left looks inside */

#define TEST_SECONDS_MAX 120

char test_context[256];
static char folder[512], spill_path[600];
static int failures;

void fail_test(const char *file, int line, const char *what) {
    fprintf(stderr, "    %s:%d: %s\n    in: %s\n    last error: %s\n", file, line, what, test_context, pos_error_message());
    _exit(1);
}

static void on_alarm(int signal) {
    (void)signal;
    fail_test(__FILE__, __LINE__, "the test hangs");
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

void run_test(const char *group, const char *name, long (*test)(const void *), const void *argument) {
    char title[256];
    snprintf(title, sizeof title, "%s: %s", group, name);
    if (getenv("ONLY") && !strstr(title, getenv("ONLY"))) return;
    snprintf(folder, sizeof folder, "%s/c-test-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    REQUIRE(mkdtemp(folder));
    snprintf(spill_path, sizeof spill_path, "%s/spill", folder);

    long *trials = shared_zeros(sizeof *trials);
    double start = now_seconds();
    int pid = fork(), status;
    REQUIRE(pid >= 0);
    if (!pid) {
        setpgid(0, 0);
        prctl(PR_SET_CHILD_SUBREAPER, 1);
        signal(SIGALRM, on_alarm);
        alarm(TEST_SECONDS_MAX);
        *trials = test(argument);
        exit(0); /* not _exit: the sanitizers report here */
    }
    /* The test stays a zombie until its group is killed, so that the number is still its own. */
    REQUIRE(!waitid(P_PID, (id_t)pid, &(siginfo_t){0}, WEXITED | WNOWAIT));
    kill(-pid, SIGKILL);
    REQUIRE(waitpid(pid, &status, 0) == pid);
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);

    if (!status && *trials > 0) {
        printf("ok   %s (%ld trials, %.1f s)\n", title, *trials, now_seconds() - start);
    } else {
        printf("FAIL %s (wait status %#x)\n", title, (unsigned)status);
        failures++;
    }
    fflush(stdout);
    munmap(trials, sizeof *trials);
}

int tests_exit_status(void) { return failures != 0; }

double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void *shared_zeros(size_t size) {
    void *zeros = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(zeros != MAP_FAILED);
    return zeros;
}

/* ---- Stores ---- */

int store_file(void) {
    int fd = memfd_create("test of pyobjstore", MFD_ALLOW_SEALING);
    REQUIRE(fd >= 0);
    return fd;
}

pos_status store_format(int fd, uint64_t capacity) {
    pos_identity identity = {.capacity = capacity};
    strcpy(identity.spill_path, spill_path);
    return (pos_status)CALL(pos_format(fd, &identity));
}

pos_status store_open(int fd, pos_store **store) { return pos_open(fd, &(pos_limits){.cpus = 2}, store); }

void store_delete_all(pos_store *store) {
    pos_object_info info;
    for (uint32_t cursor = 0; MUST(pos_list(store, &cursor, &info, 1));)
        if (!info.is_ended) MUST(pos_delete(store, info.id));
}

static int remove_spill_files(void) {
    int count = 0;
    DIR *files = opendir(spill_path);
    for (struct dirent *file; files && (file = readdir(files));) count += !unlinkat(dirfd(files), file->d_name, 0);
    if (files) closedir(files);
    return count;
}

void require_nothing_left(pos_store *store, int fd, unsigned excuses) {
    MUST(pos_trim(store));
    for (uint32_t slot = 1; slot < COUNT(store, TABLE_RECORDS); slot++) REQUIRE(RECORD(store, slot)->state == STATE_FREE);
    for (uint32_t link = 1; link < COUNT(store, TABLE_LINKS); link++) REQUIRE(!LINK(store, link)->target);
    for (uint32_t name = 1; name < COUNT(store, TABLE_NAMES); name++) REQUIRE(!NAME(store, name)->object && !NAME(store, name)->claimant);
    REQUIRE(!heap_used_bytes(store));
    REQUIRE(!remove_spill_files() || excuses & MAY_KEEP_FILES);
    if (excuses & MAY_KEEP_MEMORY) return;

    /* The kernel is the judge: emptying the heaps by force must find no page to free. */
    struct stat before, after;
    off_t heaps = (off_t)store->plan.heaps[0].offset;
    REQUIRE(!fstat(fd, &before) && !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, heaps, before.st_size - heaps));
    REQUIRE(!fstat(fd, &after) && after.st_blocks == before.st_blocks);
    REQUIRE(!heap_warm_bytes(store));
}

/* ---- Payloads. Sanitizing these loops would only cost time. ---- */

#define UNSANITIZED __attribute__((no_sanitize("address", "thread", "undefined")))

static uint64_t stride_of(uint64_t size, uint64_t seed) { return (seed + (size << 32)) * UINT64_C(0x9e3779b97f4a7c15) | 1; }

UNSANITIZED void payload_fill(void *bytes, uint64_t size, uint64_t seed) {
    uint64_t *words = bytes, stride = stride_of(size, seed);
    for (uint64_t i = 0; i < size / 8; i++, seed += stride) words[i] = seed;
}

UNSANITIZED uint64_t payload_seed(const void *bytes, uint64_t size) {
    const uint64_t *words = bytes;
    uint64_t stride = stride_of(size, words[0]), expected = words[0], wrong_bits = 0;
    for (uint64_t i = 0; i < size / 8; i++, expected += stride) wrong_bits |= words[i] ^ expected;
    REQUIRE(!wrong_bits);
    return words[0];
}

pos_id payload_put(pos_store *store, uint64_t size, uint64_t seed, const char *name) {
    char *bytes = malloc(size);
    REQUIRE(bytes);
    payload_fill(bytes, size, seed);
    pos_id id = CALL(pos_put(store, bytes, 8, bytes + 8, size - 8, name ? &(pos_naming){name, true, seed} : NULL));
    free(bytes);
    return id;
}

int64_t payload_get(pos_store *store, pos_id id) {
    pos_view *view;
    int64_t result = CALL(pos_map(store, id, 0, &view));
    if (result) return result;
    result = (int64_t)payload_seed(view->data, view->size);
    pos_view_close(view);
    return result;
}
