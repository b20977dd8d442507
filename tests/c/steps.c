/* The Makefile links the core so that its call to X reaches __wrap_X here, and compiles it so that
 * each of its writes first calls __asan_store*. No sanitizer is linked: those are defined here too. */
#include "steps.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>

enum { ADVICE_POPULATE_WRITE = 23, ADVICE_COLLAPSE = 25 };

unsigned steps_refused;
_Atomic bool steps_memory_is_full;
_Atomic long *steps_refusals;

static upset *plan;
static _Atomic long steps_taken, descriptors, allocations, file_mappings;
static struct {
    uintptr_t start, size;
} store_mapping; /* of the store opened last */

void steps_arm(upset *planned) {
    plan = planned;
    steps_taken = 0;
}

bool steps_upset_happened(void) { return plan && plan->happened; }

long steps_resources_held(void) { return descriptors + allocations + file_mappings; }

static bool is_due(upset_kind kind, const char *call) {
    if (!plan || plan->kind != kind) return false;
    long step = ++steps_taken;
    bool due = step == plan->step || (step > plan->step && (kind == UPSET_LASTING || kind == UPSET_KILL));
    if (due && !atomic_exchange(&plan->happened, true)) snprintf(plan->call, sizeof plan->call, "%s", call);
    return due;
}

static void may_die(const char *call) {
    if (!is_due(UPSET_KILL, call)) return;
    kill(getpid(), SIGKILL);
    for (;;) pause();
}

static bool sets_errno(bool fails, int error) {
    if (fails) errno = error;
    return fails;
}

static bool fails(const char *call, int shortage, int error) {
    may_die(call);
    return sets_errno(is_due(UPSET_SHORTAGE, call) || is_due(UPSET_LASTING, call), shortage) ||
           sets_errno(is_due(UPSET_ERROR, call), error);
}

static bool blocking_fails(const char *call, int shortage, int error) {
    return fails(call, shortage, error) || sets_errno(is_due(UPSET_INTERRUPTION, call), EINTR);
}

static bool is_refused(unsigned feature, int error) {
    if (steps_refused & feature && steps_refusals) ++*steps_refusals;
    return sets_errno(steps_refused & feature, error);
}

static int opened(int fd) {
    descriptors += fd >= 0;
    return fd;
}

/* ---- Writes ---- */

static void before_write(const void *address) {
    if (plan && (uintptr_t)address - store_mapping.start < store_mapping.size) may_die("a write");
}

#define ON_STORE(size) \
    void __asan_store##size##_noabort(void *address) { before_write(address); }
ON_STORE(1) ON_STORE(2) ON_STORE(4) ON_STORE(8) ON_STORE(16)

void __asan_storeN_noabort(void *address, long size) { (void)size, before_write(address); }

void __asan_handle_no_return(void) {}

/* A bulk write has a second step, halfway. */
void *__wrap_memcpy(char *to, const char *from, size_t size) {
    before_write(to);
    memcpy(to, from, size / 2);
    before_write(to);
    memcpy(to + size / 2, from + size / 2, size - size / 2);
    return to;
}

void *__wrap_memset(char *to, int byte, size_t size) {
    before_write(to);
    memset(to, byte, size / 2);
    before_write(to);
    memset(to + size / 2, byte, size - size / 2);
    return to;
}

char *__wrap_strcpy(char *to, const char *from) { return __wrap_memcpy(to, from, strlen(from) + 1); }

/* ---- Memory and threads ---- */

static void *allocated(void *block) {
    allocations += block != NULL;
    return block;
}

void *__wrap_malloc(size_t size) { return fails("malloc", ENOMEM, ENOMEM) ? NULL : allocated(malloc(size)); }

void *__wrap_calloc(size_t count, size_t size) { return fails("calloc", ENOMEM, ENOMEM) ? NULL : allocated(calloc(count, size)); }

void *__wrap_realloc(void *block, size_t size) {
    return fails("realloc", ENOMEM, ENOMEM) ? NULL : block ? realloc(block, size) : allocated(malloc(size));
}

int __wrap_posix_memalign(void **block, size_t alignment, size_t size) {
    int error = fails("posix_memalign", ENOMEM, ENOMEM) ? errno : posix_memalign(block, alignment, size);
    allocations += !error;
    return error;
}

void __wrap_free(void *block) {
    allocations -= block != NULL;
    free(block);
}

static void *view_addresses[64];

static void replace_view_address(void *old, void *new) {
    for (size_t i = 0; i < LENGTH(view_addresses); i++)
        if (view_addresses[i] == old) {
            view_addresses[i] = new;
            file_mappings += (new != NULL) - (old != NULL);
            return;
        }
}

void *__wrap_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset) {
    if (fails("mmap", ENOMEM, EACCES)) return MAP_FAILED;
    void *mapped = mmap(address, size, protection, flags, fd, offset);
    if (mapped == MAP_FAILED || fd < 0) return mapped;
    if (!offset && size >= 64 * MB) {
        store_mapping.start = (uintptr_t)mapped;
        store_mapping.size = size;
    } else if (size > (size_t)getpagesize()) {
        replace_view_address(mapped, NULL);
        replace_view_address(NULL, mapped);
    }
    return mapped;
}

int __wrap_munmap(void *address, size_t size) {
    may_die("munmap");
    replace_view_address(address, NULL);
    return munmap(address, size);
}

void *__wrap_mremap(void *from, size_t size, size_t new_size, int flags, void *to) {
    return fails("mremap", ENOMEM, EPERM) ? MAP_FAILED : mremap(from, size, new_size, flags, to);
}

int __wrap_mprotect(void *address, size_t size, int protection) {
    return protection & PROT_WRITE && fails("mprotect", ENOMEM, EACCES) ? -1 : mprotect(address, size, protection);
}

int __wrap_madvise(void *address, size_t size, int advice) {
    if (sets_errno(advice == ADVICE_POPULATE_WRITE && atomic_exchange(&steps_memory_is_full, false), EFAULT)) return -1;
    unsigned feature = advice == ADVICE_COLLAPSE         ? NO_COLLAPSE
                       : advice == ADVICE_POPULATE_WRITE ? NO_POPULATE
                       : advice == MADV_REMOVE           ? NO_REMOVE
                                                         : 0;
    return is_refused(feature, EINVAL) || blocking_fails("madvise", ENOMEM, EINVAL) ? -1 : madvise(address, size, advice);
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
    return is_refused(NO_THREADS, EAGAIN) || fails("pthread_create", EAGAIN, EPERM) ? errno : pthread_create(thread, attributes, run, argument);
}

int __wrap_sched_getcpu(void) { return fails("sched_getcpu", ENOSYS, ENOSYS) ? -1 : sched_getcpu(); }

int __wrap_sched_getaffinity(int pid, size_t size, cpu_set_t *cpus) {
    return fails("sched_getaffinity", ENOMEM, EINVAL) ? -1 : sched_getaffinity(pid, size, cpus);
}

int __wrap_pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t *cpus) {
    return fails("sched_setaffinity", ENOMEM, EPERM) ? errno : pthread_setaffinity_np(thread, size, cpus);
}

long __wrap_syscall(long number, void *word, int operation, unsigned value, void *timeout, void *other_word, unsigned other_value) {
    if (number == SYS_pidfd_open)
        return is_refused(NO_PIDFD, ENOSYS) || fails("pidfd_open", EMFILE, ENOSYS) ? -1 : opened((int)syscall(number, word, operation));
    REQUIRE(number == SYS_futex);
    if (fails("futex", ENOMEM, ENOSYS)) return -1;
    /* Thousands of trials cannot each wait out a nap. Waking early is always allowed. */
    struct timespec instant = {.tv_nsec = 1000};
    return syscall(number, word, operation, value, operation == FUTEX_WAIT || operation == FUTEX_WAIT_BITSET ? &instant : timeout, other_word, other_value);
}

int __wrap_poll(struct pollfd *files, nfds_t count, int timeout) { return blocking_fails("poll", ENOMEM, EINVAL) ? -1 : poll(files, count, timeout); }

int __wrap_getrlimit(int resource, struct rlimit *limit) { return fails("getrlimit", EPERM, EPERM) ? -1 : getrlimit(resource, limit); }

int __wrap_kill(int pid, int signal) { return fails("kill", EPERM, EPERM) ? -1 : kill(pid, signal); }

/* ---- Files ---- */

static int uncounted = -1; /* a descriptor whose calls are no steps */

int __wrap_openat(int folder, const char *path, int flags, mode_t mode) {
    bool is_figure = !strncmp(path, "/proc/", 6) && strncmp(path, "/proc/self/", 11);
    /* How many of these are read depends on what else the machine runs. */
    if (is_figure && atoi(path + 6)) return uncounted = opened(openat(folder, path, flags, mode));
    if (is_refused(is_figure ? NO_PROC_FIGURES : 0, ENOENT) || blocking_fails("openat", EMFILE, EACCES)) return -1;
    return opened(openat(folder, path, flags, mode));
}

/* Linux closes the descriptor even when it reports an error. */
int __wrap_close(int fd) {
    bool is_step = fd != uncounted;
    uncounted = -1;
    bool failed = is_step && blocking_fails("close", ENOSPC, EIO);
    int error = errno;
    REQUIRE(!close(fd));
    descriptors--;
    return sets_errno(failed, error) ? -1 : 0;
}

int __wrap_fcntl(int fd, int command, void *argument) {
    if (is_refused(command == F_OFD_SETLK || command == F_OFD_GETLK ? NO_OFD_LOCKS : 0, EINVAL)) return -1;
    if (command == F_DUPFD_CLOEXEC) return fails("fcntl", EMFILE, EINVAL) ? -1 : opened(fcntl(fd, command, argument));
    return fails("fcntl", ENOLCK, EINVAL) ? -1 : fcntl(fd, command, argument);
}

int __wrap_fallocate(int fd, int mode, off_t offset, off_t size) {
    if (is_refused(mode ? NO_PUNCH : NO_FALLOCATE, EOPNOTSUPP) || blocking_fails("fallocate", ENOSPC, EOPNOTSUPP)) return -1;
    return fallocate(fd, mode, offset, size);
}

int __wrap_posix_fallocate(int fd, off_t offset, off_t size) {
    return blocking_fails("posix_fallocate", ENOSPC, EIO) ? errno : posix_fallocate(fd, offset, size);
}

static size_t maybe_half(const char *call, size_t size) { return is_due(UPSET_SHORT_COUNT, call) ? (size + 1) / 2 : size; }

ssize_t __wrap_pread(int fd, void *data, size_t size, off_t offset) {
    return blocking_fails("pread", ENOMEM, EIO) ? -1 : pread(fd, data, maybe_half("pread", size), offset);
}

ssize_t __wrap_pwrite(int fd, const void *data, size_t size, off_t offset) {
    return blocking_fails("pwrite", ENOSPC, EIO) ? -1 : pwrite(fd, data, maybe_half("pwrite", size), offset);
}

int __wrap_unlinkat(int folder, const char *path, int flags) {
    if (!fails("unlinkat", ENOMEM, EIO)) return unlinkat(folder, path, flags);
    plan->hit_a_removal = true;
    return -1;
}

ssize_t __wrap_read(int fd, void *data, size_t size) { return fd != uncounted && blocking_fails("read", ENOMEM, EIO) ? -1 : read(fd, data, size); }

int __wrap_ioctl(int fd, unsigned long request, void *argument) {
    return is_refused(NO_PAGEMAP_SCAN, ENOTTY) || fails("ioctl", ENOMEM, EINVAL) ? -1 : ioctl(fd, request, argument);
}

off_t __wrap_lseek(int fd, off_t offset, int origin) { return fails("lseek", EINVAL, EINVAL) ? -1 : lseek(fd, offset, origin); }

int __wrap_ftruncate(int fd, off_t size) { return blocking_fails("ftruncate", EFBIG, EIO) ? -1 : ftruncate(fd, size); }

int __wrap_flock(int fd, int operation) { return blocking_fails("flock", ENOLCK, EINVAL) ? -1 : flock(fd, operation); }

int __wrap_mkdir(const char *path, mode_t mode) { return fails("mkdir", ENOSPC, EROFS) ? -1 : mkdir(path, mode); }

int __wrap_stat(const char *path, struct stat *status) { return fails("stat", ENOMEM, EACCES) ? -1 : stat(path, status); }

int __wrap_fstat(int fd, struct stat *status) { return fails("fstat", ENOMEM, EIO) ? -1 : fstat(fd, status); }

int __wrap_fstatvfs(int fd, struct statvfs *status) { return fails("fstatvfs", ENOMEM, ENOSYS) ? -1 : fstatvfs(fd, status); }

/* Not each process's folder, or the number of steps would depend on what else the machine runs. */
DIR *__wrap_opendir(const char *path) { return !strcmp(path, "/proc") && fails("opendir", EMFILE, EACCES) ? NULL : opendir(path); }
