/* Every system call that the store makes. Unless it says otherwise, a function returns 0 or an errno. */
#ifndef POS_OS_H
#define POS_OS_H

#include <pthread.h>

#include "layout.h"

/* Enough to tell whether a descriptor still stands for the file that it was opened on. */
typedef struct {
    uint64_t device, inode, size, allocated, links, owner;
} os_file;

bool os_is_shortage(int error); /* one that may pass */
int64_t os_now_ms(void);        /* cheap, and a few ms coarse */
double os_now_seconds(void);    /* exact */
int os_pid(void);
uint64_t os_pid_namespace(void);
bool os_pid_is_gone(int pid);
int os_parent_of(int pid, int *parent);
/* These two stop when `visit` returns false. The second gives the inodes of open pipes and sockets. */
int os_each_process(bool (*visit)(int pid, void *argument), void *argument);
int os_each_pipe(int pid, bool (*visit)(uint64_t inode, void *argument), void *argument);
int os_user(void);
uint64_t os_data_limit(void); /* `ulimit -d`, or UINT64_MAX */
uint64_t os_page_size(void);
uint64_t os_memory_size(void);
/* The largest store that this process's resource limits leave room for. */
uint64_t os_store_size_limit(void);
void os_yield(void);
void os_relax(void);

/* Returns false if the time ran out. */
bool os_futex_wait(void *word, uint32_t expected, double seconds);
void os_futex_wake(void *word, int count);
/* The same, but a wake reaches only those who wait for one of its bits. `deadline` is by os_now_seconds. */
bool os_futex_wait_bits(void *word, uint32_t expected, uint32_t bits, double deadline);
void os_futex_wake_bits(void *word, uint32_t bits, int count);
/* The thread starts on another CPU than the caller's, with every signal blocked. */
int os_thread_start(pthread_t *thread, void *(*run)(void *), void *argument);
void os_thread_pull(pthread_t thread); /* to the caller's CPU */

/* Those that open a file return its descriptor, or minus an errno. */
int os_memory_file(const char *name);
int os_set_aside(int fd);                     /* see pos_set_aside */
int os_move_aside(int fd);                    /* the same in place of `fd`, if it can; passes an error on */
int os_reopen(int fd);                        /* a new open file description, so its locks are its own */
int os_find_open_file(const os_file *file);   /* through any process that has it open */
int os_open_private_folder(const char *path); /* EPERM if it is another user's */
int os_open_in(int folder, const char *name, int flags);
int os_close(int fd);
int os_remove_in(int folder, const char *name);

int os_make_folder(const char *path); /* unless it is there */
int os_mount_of(const char *folder, uint64_t *mount);

int os_describe(int fd, os_file *file);
int os_describe_path(const char *path, os_file *file);
bool os_is_open_on(int fd, const os_file *file);
int os_read(int fd, void *data, uint64_t size, uint64_t offset); /* ENODATA past the end */
int os_write(int fd, const void *data, uint64_t size, uint64_t offset);
int os_fix_size(int fd, uint64_t size);
int os_allocate(int fd, uint64_t offset, uint64_t size);
int os_allocate_disk(int fd, uint64_t size);
int os_punch(int fd, void *mapped, uint64_t offset, uint64_t size);
uint64_t os_free_space(int fd); /* UINT64_MAX if the file system sets no limit */
/* The number after `key` at the start of a line; an empty key gives the first number. */
bool os_read_number(const char *path, const char *key, uint64_t *number);
uint64_t os_count_lines(const char *path); /* 0 if it cannot be read */

int os_lock_file(int fd);
void os_unlock_file(int fd);
int os_lock_byte(int fd, uint64_t byte);
int os_test_byte(int fd, uint64_t byte, bool *locked);

/* These return NULL on failure, with errno set. An fd of -1 gives zeros. */
void *os_map(void *fixed_address, uint64_t size, bool shared, int fd, uint64_t offset);
void *os_map_aligned(uint64_t size, bool shared, int fd, uint64_t offset); /* to a huge page */
void os_unmap(void *address, uint64_t size);
int os_move_mapping(void *from, void *to, uint64_t size);
void os_forbid_writes(void *address, uint64_t size);
int os_allow_writes(void *address, uint64_t size);
int os_set_inherited(void *address, uint64_t size, bool inherited);
void os_drop_pages(void *address,
                   uint64_t size); /* the whole ones within private memory; they read as zeros */
int os_collapse(void *address, uint64_t size);
int os_populate(void *address, uint64_t size);
/* Whether a private mapping of a file has pages of its own. `pagemap` is /proc/self/pagemap. */
int os_find_writes(int pagemap, void *address, uint64_t size, bool *found);
/* Faults pages in without changing them, and fails where a plain access would raise SIGBUS. */
int os_touch(void *address, uint64_t size);

#endif
