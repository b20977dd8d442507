#include "os.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Newer than the oldest headers that we build with. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

#define ERRNO_OF(call) (TEMP_FAILURE_RETRY(call) < 0 ? errno : 0)

static int descriptor_or_errno(long fd) { return fd < 0 ? -errno : (int)fd; }

bool os_is_shortage(int error) { return error == EMFILE || error == ENFILE || error == ENOMEM; }

/* ---- Processes and time ---- */

int64_t os_now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

double os_now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int os_pid(void) { return getpid(); }

uint64_t os_pid_namespace(void) {
    struct stat status;
    return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

bool os_pid_is_gone(int pid) {
    if (pid <= 0) return false;
    if (kill(pid, 0) < 0 && errno == ESRCH) return true;
    /* A zombie still takes signals. */
    struct pollfd exit = {.fd = (int)syscall(SYS_pidfd_open, pid, 0), .events = POLLIN};
    if (exit.fd < 0) return false;
    bool has_exited = poll(&exit, 1, 0) > 0 && exit.revents & POLLIN;
    close(exit.fd);
    return has_exited;
}

int os_parent_of(int pid, int *parent) {
    char path[32];
    uint64_t number = 0;
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    errno = ENOENT;
    if (!os_read_number(path, "PPid:", &number)) return errno;
    *parent = (int)number;
    return 0;
}

static struct dirent *next_entry(DIR *folder, int *error) {
    errno = 0;
    struct dirent *entry = readdir(folder);
    if (!entry) *error = errno;
    return entry;
}

int os_each_process(bool (*visit)(int pid, void *argument), void *argument) {
    DIR *processes = opendir("/proc");
    if (!processes) return errno;
    int error = 0;
    for (struct dirent *entry; (entry = next_entry(processes, &error));)
        if (atoi(entry->d_name) && !visit(atoi(entry->d_name), argument)) break;
    closedir(processes);
    return error;
}

static DIR *open_descriptors(int pid) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    return opendir(path);
}

int os_each_pipe(int pid, bool (*visit)(uint64_t inode, void *argument), void *argument) {
    DIR *descriptors = open_descriptors(pid);
    if (!descriptors) return errno;
    int error = 0;
    for (struct dirent *entry; !error && (entry = next_entry(descriptors, &error));) {
        char target[32] = {0};
        if (entry->d_name[0] == '.') continue;
        if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) < 0 && errno != ENOENT)
            error = errno;
        bool is_pipe = !strncmp(target, "pipe:[", 6) || !strncmp(target, "socket:[", 8);
        if (is_pipe && !visit(strtoull(strchr(target, '[') + 1, NULL, 10), argument)) break;
    }
    closedir(descriptors);
    return error;
}

int os_user(void) { return (int)geteuid(); }

uint64_t os_data_limit(void) {
    struct rlimit data;
    return getrlimit(RLIMIT_DATA, &data) < 0 ? UINT64_MAX : data.rlim_cur;
}

uint64_t os_page_size(void) { return (uint64_t)sysconf(_SC_PAGESIZE); }

uint64_t os_memory_size(void) { return (uint64_t)sysconf(_SC_PHYS_PAGES) * os_page_size(); }

uint64_t os_store_size_limit(void) {
    struct rlimit addresses, file;
    if (getrlimit(RLIMIT_AS, &addresses) < 0 || getrlimit(RLIMIT_FSIZE, &file) < 0) return UINT64_MAX;
    return addresses.rlim_cur / 4 < file.rlim_cur ? addresses.rlim_cur / 4 : file.rlim_cur;
}

void os_yield(void) { sched_yield(); }

void os_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static bool futex_wait(void *word, int operation, uint32_t expected, uint32_t bits, double seconds) {
    struct timespec time = {.tv_sec = (time_t)seconds};
    time.tv_nsec = (long)((seconds - (double)time.tv_sec) * 1e9);
    return syscall(SYS_futex, word, operation, expected, &time, NULL, bits) == 0 || errno == EAGAIN;
}

bool os_futex_wait(void *word, uint32_t expected, double seconds) {
    return futex_wait(word, FUTEX_WAIT, expected, 0, seconds);
}

bool os_futex_wait_bits(void *word, uint32_t expected, uint32_t bits, double deadline) {
    return futex_wait(word, FUTEX_WAIT_BITSET, expected, bits, deadline);
}

void os_futex_wake_bits(void *word, uint32_t bits, int count) {
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET, count, NULL, NULL, bits);
}

void os_futex_wake(void *word, int count) { syscall(SYS_futex, word, FUTEX_WAKE, count, NULL, NULL, 0); }

int os_thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    int error = pthread_attr_init(&attributes), here = sched_getcpu();
    if (error) return error;
    /* Left alone, the scheduler often queues a new thread behind its busy creator. */
    cpu_set_t others;
    if (here >= 0 && !sched_getaffinity(0, sizeof others, &others) && CPU_COUNT(&others) > 1) {
        CPU_CLR(here, &others);
        pthread_attr_setaffinity_np(&attributes, sizeof others, &others);
    }
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    error = pthread_create(thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

void os_thread_pull(pthread_t thread) {
    int here = sched_getcpu();
    if (here < 0) return;
    cpu_set_t ours;
    CPU_ZERO(&ours);
    CPU_SET(here, &ours);
    pthread_setaffinity_np(thread, sizeof ours, &ours);
}

/* ---- Files ---- */

static int duplicate(int fd, int lowest) { return descriptor_or_errno(fcntl(fd, F_DUPFD_CLOEXEC, lowest)); }

int os_set_aside(int fd) {
    /* Nothing can be read or written at the last offset. Not every file system lets us go that far. */
    if (lseek(fd, INT64_MAX, SEEK_SET) < 0) lseek(fd, 0, SEEK_END);
    /* From 64 on the kernel must grow its table, which stalls a process with threads for over 10 ms. */
    int high = duplicate(fd, fd > 48 ? fd : 48);
    return high < 0 ? duplicate(fd, STDERR_FILENO + 1) : high;
}

/* In a program that runs with a standard stream closed, its output would otherwise land in our file. */
static int above_standard_streams(long fd) {
    if (fd < 0 || fd > STDERR_FILENO) return descriptor_or_errno(fd);
    int moved = duplicate((int)fd, STDERR_FILENO + 1);
    close((int)fd);
    return moved;
}

int os_memory_file(const char *name) {
    int fd = above_standard_streams(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    int error = fd < 0 ? 0 : ERRNO_OF(fchmod(fd, 0600));
    if (error) close(fd);
    return error ? -error : fd;
}

int os_move_aside(int fd) {
    int moved = fd < 0 ? fd : os_set_aside(fd);
    if (moved < 0) return fd;
    close(fd);
    return moved;
}

int os_reopen(int fd) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return os_open_in(AT_FDCWD, path, O_RDWR);
}

static int open_if_same(int folder, const char *entry, const os_file *wanted) {
    char target[POS_PATH_MAX] = {0};
    /* By name first: a stat of someone's file on a dead server would hang. */
    if (readlinkat(folder, entry, target, sizeof target - 1) < 0 || !strstr(target, "pyobjstore"))
        return -ENOENT;
    int handle = os_open_in(folder, entry, O_PATH), fd = -ENOENT;
    if (handle < 0) return handle;
    if (os_is_open_on(handle, wanted)) fd = os_reopen(handle);
    close(handle);
    return fd;
}

typedef struct {
    const os_file *wanted;
    int fd;
} file_search;

static bool lacks_file(int pid, void *argument) {
    file_search *search = argument;
    DIR *descriptors = open_descriptors(pid);
    if (!descriptors) return true;
    for (struct dirent *entry; search->fd < 0 && (entry = readdir(descriptors));)
        search->fd = open_if_same(dirfd(descriptors), entry->d_name, search->wanted);
    closedir(descriptors);
    return search->fd < 0;
}

int os_find_open_file(const os_file *file) {
    file_search search = {file, -ENOENT};
    int error = os_each_process(lacks_file, &search);
    return error ? -error : search.fd;
}

int os_open_private_folder(const char *path) {
    int fd = os_open_in(AT_FDCWD, path, O_PATH | O_DIRECTORY | O_NOFOLLOW);
    if (fd < 0) return fd;
    struct stat status;
    int error = fstat(fd, &status) < 0 ? errno : status.st_uid != geteuid() ? EPERM : 0;
    if (error) close(fd);
    return error ? -error : fd;
}

int os_open_in(int folder, const char *name, int flags) {
    /* systemd-tmpfiles removes old files from /var/tmp, but spares sticky ones. */
    return above_standard_streams(
        TEMP_FAILURE_RETRY(openat(folder, name, flags | O_CLOEXEC, S_ISVTX | 0600)));
}

int os_close(int fd) { return close(fd) < 0 && errno != EINTR ? errno : 0; }

int os_remove_in(int folder, const char *name) { return ERRNO_OF(unlinkat(folder, name, 0)); }

int os_make_folder(const char *path) { return mkdir(path, 0700) < 0 && errno != EEXIST ? errno : 0; }

int os_mount_of(const char *folder, uint64_t *mount) {
    char path[40];
    int fd = os_open_in(AT_FDCWD, folder, O_PATH);
    if (fd < 0) return -fd;
    snprintf(path, sizeof path, "/proc/self/fdinfo/%d", fd);
    bool known = os_read_number(path, "mnt_id:", mount);
    close(fd);
    return known ? 0 : ENODATA;
}

static int describe(int result, const struct stat *status, os_file *file) {
    if (result < 0) return errno;
    *file = (os_file){
        status->st_dev,   status->st_ino, (uint64_t)status->st_size, (uint64_t)status->st_blocks * 512,
        status->st_nlink, status->st_uid};
    return 0;
}

int os_describe(int fd, os_file *file) {
    struct stat status;
    return describe(fstat(fd, &status), &status, file);
}

int os_describe_path(const char *path, os_file *file) {
    struct stat status;
    return describe(stat(path, &status), &status, file);
}

bool os_is_open_on(int fd, const os_file *file) {
    os_file found = {0};
    return !os_describe(fd, &found) && found.device == file->device && found.inode == file->inode;
}

int os_read(int fd, void *data, uint64_t size, uint64_t offset) {
    for (uint64_t done = 0; done < size;) {
        long count = TEMP_FAILURE_RETRY(pread(fd, (char *)data + done, size - done, (off_t)(offset + done)));
        if (count <= 0) return count ? errno : ENODATA;
        done += (uint64_t)count;
    }
    return 0;
}

int os_write(int fd, const void *data, uint64_t size, uint64_t offset) {
    for (uint64_t done = 0; done < size;) {
        long count =
            TEMP_FAILURE_RETRY(pwrite(fd, (const char *)data + done, size - done, (off_t)(offset + done)));
        if (count <= 0) return count ? errno : ENOSPC;
        done += (uint64_t)count;
    }
    return 0;
}

int os_fix_size(int fd, uint64_t size) {
    int error = ERRNO_OF(ftruncate(fd, (off_t)size));
    /* Only a memfd takes the seal; with it, no stray truncate can cause SIGBUS. */
    if (!error) fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK);
    return error;
}

int os_allocate(int fd, uint64_t offset, uint64_t size) {
    return ERRNO_OF(fallocate(fd, 0, (off_t)offset, (off_t)size));
}

int os_allocate_disk(int fd, uint64_t size) {
    int error;
    do error = posix_fallocate(fd, 0, (off_t)size);
    while (error == EINTR);
    return error;
}

int os_punch(int fd, void *mapped, uint64_t offset, uint64_t size) {
    int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    if (fd >= 0 && !ERRNO_OF(fallocate(fd, mode, (off_t)offset, (off_t)size))) return 0;
    return ERRNO_OF(madvise(mapped, size, MADV_REMOVE));
}

uint64_t os_free_space(int fd) {
    struct statvfs status;
    return fstatvfs(fd, &status) < 0 || !status.f_blocks ? UINT64_MAX : status.f_bavail * status.f_frsize;
}

bool os_read_number(const char *path, const char *key, uint64_t *number) {
    char text[8192] = "\n", pattern[64];
    int fd = os_open_in(AT_FDCWD, path, O_RDONLY);
    if (fd < 0) return false;
    long count = TEMP_FAILURE_RETRY(read(fd, text + 1, sizeof text - 2));
    close(fd);
    snprintf(pattern, sizeof pattern, "\n%s", key);
    char *line = count > 0 ? strstr(text, pattern) : NULL, *end;
    if (!line) return false;
    line += strlen(pattern);
    uint64_t found = strtoull(line, &end, 10);
    if (end != line) *number = found;
    return end != line;
}

uint64_t os_count_lines(const char *path) {
    char text[8192];
    uint64_t lines = 0;
    int fd = os_open_in(AT_FDCWD, path, O_RDONLY);
    if (fd < 0) return 0;
    for (long count; (count = TEMP_FAILURE_RETRY(read(fd, text, sizeof text))) > 0;)
        while (count--) lines += text[count] == '\n';
    close(fd);
    return lines;
}

/* ---- Locks that end with their holder ---- */

int os_lock_file(int fd) { return ERRNO_OF(flock(fd, LOCK_EX | LOCK_NB)); }

void os_unlock_file(int fd) { flock(fd, LOCK_UN); }

int os_lock_byte(int fd, uint64_t byte) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = (off_t)byte, .l_len = 1};
    return ERRNO_OF(fcntl(fd, F_OFD_SETLK, &lock));
}

int os_test_byte(int fd, uint64_t byte, bool *locked) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = (off_t)byte, .l_len = 1};
    int error = ERRNO_OF(fcntl(fd, F_OFD_GETLK, &lock));
    *locked = lock.l_type != F_UNLCK;
    return error;
}

/* ---- Memory ---- */

static void *map_at(void *address, int placement, uint64_t size, bool shared, int fd, uint64_t offset) {
    int flags =
        placement | (shared ? MAP_SHARED : MAP_PRIVATE) | MAP_NORESERVE | (fd < 0 ? MAP_ANONYMOUS : 0);
    address = mmap(address, size, PROT_READ | PROT_WRITE, flags, fd, (off_t)offset);
    if (address == MAP_FAILED) return NULL;
    if (fd >= 0) madvise(address, size, MADV_DONTDUMP);
    return address;
}

void *os_map(void *fixed_address, uint64_t size, bool shared, int fd, uint64_t offset) {
    return map_at(fixed_address, fixed_address ? MAP_FIXED : 0, size, shared, fd, offset);
}

void *os_map_aligned(uint64_t size, bool shared, int fd, uint64_t offset) {
    /* The last place is often free again, and asking for it takes one call instead of four. */
    static _Atomic uintptr_t last_end;
    uintptr_t end = last_end, span = (size + HUGE_PAGE - 1) & -HUGE_PAGE;
    char *room = end > span ? map_at((void *)(end - span), 0, size, shared, fd, offset) : NULL;
    if (room && (uintptr_t)room % HUGE_PAGE == 0) return room;
    if (room) munmap(room, size);

    /* The kernel checks `ulimit -d` for new addresses only, and a process past it can allocate nothing. */
    room = mmap(NULL, size + HUGE_PAGE, shared ? PROT_NONE : PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) return NULL;
    uint64_t lead = -(uintptr_t)room % HUGE_PAGE;
    if (!os_map(room + lead, size, shared, fd, offset)) {
        int error = errno;
        munmap(room, size + HUGE_PAGE);
        errno = error;
        return NULL;
    }
    if (lead) munmap(room, lead);
    munmap(room + lead + size, HUGE_PAGE - lead);
    last_end = (uintptr_t)room + lead + span;
    return room + lead;
}

void os_unmap(void *address, uint64_t size) { munmap(address, size); }

int os_move_mapping(void *from, void *to, uint64_t size) {
    return mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to) == MAP_FAILED ? errno : 0;
}

void os_forbid_writes(void *address, uint64_t size) { mprotect(address, size, PROT_READ); }

int os_allow_writes(void *address, uint64_t size) {
    return ERRNO_OF(mprotect(address, size, PROT_READ | PROT_WRITE));
}

int os_set_inherited(void *address, uint64_t size, bool inherited) {
    return ERRNO_OF(madvise(address, size, inherited ? MADV_DOFORK : MADV_DONTFORK));
}

void os_drop_pages(void *address, uint64_t size) {
    uint64_t page = os_page_size(), lead = -(uintptr_t)address % page;
    if (size > lead) madvise((char *)address + lead, (size - lead) / page * page, MADV_DONTNEED);
}

int os_collapse(void *address, uint64_t size) { return ERRNO_OF(madvise(address, size, MADV_COLLAPSE)); }

int os_populate(void *address, uint64_t size) {
    return ERRNO_OF(madvise(address, size, MADV_POPULATE_WRITE));
}

int os_find_writes(int pagemap, void *address, uint64_t size, bool *found) {
    /* PAGEMAP_SCAN, which is newer than the oldest headers that we build with. */
    enum { IS_FILE = 4, IS_PRESENT = 8, IS_SWAPPED = 16 };
    uint64_t match[3];
    struct {
        uint64_t size, flags, start, end, walk_end, matches, match_room, max_pages;
        uint64_t inverted, all_of, any_of, reported;
    } scan = {
        .size = sizeof scan,
        .start = (uintptr_t)address,
        .end = (uintptr_t)address + size,
        .matches = (uintptr_t)match,
        .match_room = 1,
        .max_pages = 1,
        .inverted = IS_FILE,
        .all_of = IS_FILE,
        .any_of = IS_PRESENT | IS_SWAPPED,
    };
    int count = ioctl(pagemap, _IOWR('f', 16, scan), &scan);
    *found = count || scan.walk_end != scan.end;
    return count < 0 ? errno : 0;
}

int os_touch(void *address, uint64_t size) {
    for (uint64_t done = 0, page = os_page_size(); done < size; done += page) {
        /* Wakes and moves nobody, but has the kernel read the word. */
        char *word = (char *)address + done;
        if (syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, NULL, word + 4, 0) < 0 && errno != EAGAIN)
            return errno;
    }
    return 0;
}
