/* The store's public C interface. An op starts from pos_job_store() and the two pos_array_* calls.
 *
 * Every call is thread-safe, and none prints or aborts. A call that fails returns a negative
 * pos_status, has changed nothing, and leaves its reason in pos_error_message(). After POS_BUSY or
 * POS_NOTICE, make the same call again. Names are UTF-8 and end with NUL.
 *
 * A *hold* keeps an object alive; a *view* keeps its bytes in place. Both end with their process. */
#ifndef PYOBJSTORE_H
#define PYOBJSTORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)
/* begin declarations */

#define POS_NAME_MAX 255
#define POS_PATH_MAX 1024
#define POS_SMALL_MAX 16384
#define POS_COPY_MAX 262144 /* up to here a copy is cheaper than a mapping */
#define POS_DIMENSIONS_MAX 64
#define POS_ARRAY_HEAD_MAX 704

typedef enum {
    POS_OK = 0,
    POS_NOT_FOUND = -1,
    POS_NAME_TAKEN = -2,
    POS_FULL = -3,    /* the disk is full, or a stated limit is reached */
    POS_TIMEOUT = -4,
    POS_BUSY = -5,    /* another process has had the lock for 50 ms; the message names it */
    POS_NOTICE = -6,  /* the message is worth logging */
    POS_INVALID = -7, /* a bad argument */
    POS_BROKEN = -8,  /* the store is destroyed, damaged, foreign or newer */
    POS_SYSTEM = -9,  /* a system call failed */
    POS_SLOW = -10,   /* only from pos_try_*, and with no message: make the ordinary call */
    POS_SHUT_DOWN = -11 /* the queue takes no more messages, or has given its last */
} pos_status;

/* Positive, and never used twice in one store. Calls that return one return a pos_status on failure. */
typedef int64_t pos_id;
typedef struct pos_store pos_store;

/* Why this thread's last call failed. */
const char *pos_error_message(void);

/* ---- Views ---- */

typedef struct {
    void *data; /* 64-byte aligned */
    uint64_t size;
    pos_id id;
} pos_view;

#define POS_MAP_SHARED 1 /* the store's own pages; write only to a POS_MUTABLE object */

/* The object's bytes, as the caller's own: copied if small, else mapped copy-on-write. */
pos_status pos_map(pos_store *store, pos_id id, unsigned flags, pos_view **view);
/* Ends a view or a draft, and discards a draft that is not sealed. Accepts NULL. */
void pos_view_close(pos_view *view);
/* Copies the object's first `size` bytes. */
pos_status pos_read_into(pos_store *store, pos_id id, void *buffer, uint64_t size);

/* ---- Making objects ---- */

#define POS_MUTABLE 1 /* pos_create: processes will write to it through shared views */

typedef struct {
    const char *name;
    int replace;      /* take the name from the object that has it */
    uint64_t version; /* what pos_claim compares */
} pos_naming;

/* A draft: an object that only its maker sees. It will hold `children` for as long as it lives. */
pos_status pos_create(pos_store *store, uint64_t size, unsigned flags, const pos_id *children,
                      size_t child_count, pos_view **draft);
/* Copies `count` buffers, in ascending order of offset, into a draft. Uses every allowed core. */
pos_status pos_write(pos_view *draft, const uint64_t *offsets, char *const *sources,
                     const uint64_t *sizes, size_t count);
/* Sets draft->data, for filling in place. Whatever lies past the last pos_write reads as zeros. */
pos_status pos_expose(pos_view *draft);
/* The same without the cost of a mapping, and so without its protection: draft->data may be the store's
 * own pages, which must not be touched after the seal or the discard, nor in a forked child. */
pos_status pos_lend(pos_view *draft);
/* Publishes a draft and gives the caller a hold. `naming` may be NULL. From here on, writes through
 * draft->data stay in this process. The caller still closes the draft. */
pos_id pos_seal(pos_view *draft, const pos_naming *naming);
/* Abandons a draft. draft->data stays usable, with any content, until the draft is closed. */
void pos_discard(pos_view *draft);
/* Creates, writes and seals head + body. The caller gets a hold. */
pos_id pos_put(pos_store *store, const char *head, uint64_t head_size, const char *body,
               uint64_t body_size, const pos_naming *naming);
/* The same for any number of parts. */
pos_id pos_put_parts(pos_store *store, char *const *parts, const uint64_t *sizes, size_t count,
                     const pos_naming *naming);

/* ---- Bytes that objects share. docs/formats/values.md says how a frame names them. ----
 * `id | POS_BYTES` stands for an object's bytes alone, in calls that hold, describe or read. Among a draft's
 * children it *borrows* them: they stay while the new object lives, even if their *home* is deleted. */

#define POS_BYTES 0x4000000000000000
#define POS_BORROW_MIN 65536 /* a smaller buffer is not worth looking for */

typedef struct {
    pos_id home; /* with POS_BYTES */
    uint64_t home_size, offset;
} pos_range;

/* Whether this memory lies in a private mapping of an object, or comes from pos_allocate. */
int pos_locate(pos_store *store, const void *data, uint64_t size, pos_range *range);
/* Whether it is also sure to equal its home's bytes. If so, later writes to it stay in this process. */
int pos_may_borrow(pos_store *store, const void *data, uint64_t size);
/* Page-aligned memory of the caller's own, which is a home from the start. NULL if the store has no room
 * without spilling, or is busy. */
void *pos_allocate(pos_store *store, uint64_t size, int zeroed);
/* Returns 0, and does nothing, for an address that pos_allocate did not return. */
int pos_free(pos_store *store, void *data);

/* ---- Arrays, in the form that Python's put and get use. These two retry POS_BUSY themselves. ---- */

typedef struct {
    char dtype[32]; /* numpy's dtype.str, such as "<f4" */
    int fortran_order;
    int dimensions;
    uint64_t shape[POS_DIMENSIONS_MAX];
    void *data;
    uint64_t size; /* of data, in bytes */
} pos_array;

/* Stores a copy of the array. The caller gets a hold. */
pos_id pos_array_put(pos_store *store, const pos_array *array, const pos_naming *naming);
/* Waits for a named array. array->data is valid until the caller closes `view`. */
pos_status pos_array_get(pos_store *store, const char *name, double timeout_seconds,
                         pos_array *array, pos_view **view);
/* Writes what comes before a valid array's data in its frame, and returns the size of that. */
uint64_t pos_array_head(const pos_array *array, char head[POS_ARRAY_HEAD_MAX]);
/* Describes the array in a frame; POS_INVALID if the frame holds anything else. */
pos_status pos_array_parse(void *frame, uint64_t frame_size, pos_array *array);

/* ---- Lifetime ---- */

pos_id pos_hold(pos_store *store, pos_id id); /* returns `id` */
void pos_release(pos_store *store, pos_id id); /* ignores a status or 0 */
/* A ticket keeps an object alive, whatever process dies, until it is redeemed. */
pos_id pos_ticket(pos_store *store, pos_id id);
/* A ticket that also ends once no process has the pipe or socket with this inode number open.
 * With 0, a plain ticket. */
pos_id pos_ticket_for_pipe(pos_store *store, pos_id id, uint32_t inode);
/* Takes a hold, and uses the ticket up if nobody has yet. */
pos_id pos_redeem(pos_store *store, pos_id id, pos_id ticket);
/* Ends the object for everyone. Views of it stay valid. */
pos_status pos_delete(pos_store *store, pos_id id);
pos_status pos_delete_named(pos_store *store, const char *name);
/* Takes the name off its object, which lives on while anything else keeps it. */
pos_status pos_remove_name(pos_store *store, const char *name);

/* ---- Names. A negative timeout waits for ever. ----
 * A name keeps its object alive. One that starts ".pyobjstore/weak/" does so only while a view exists. */

/* Waits for the name, gives the caller a hold, and sets `size`. */
pos_id pos_find(pos_store *store, const char *name, double timeout_seconds, uint64_t *size);
/* The same, but waits until the name means another object than `after`. */
pos_id pos_find_after(pos_store *store, const char *name, pos_id after, double timeout_seconds,
                      uint64_t *size);
/* Like pos_find for this version of the object, except that it returns 0 to the one caller that
 * must now make it. That caller calls pos_unclaim when it has, or has failed to. */
pos_id pos_claim(pos_store *store, const char *name, uint64_t version, double timeout_seconds,
                 uint64_t *size);
pos_status pos_unclaim(pos_store *store, const char *name);
/* Waits until `wanted` of the names exist, then marks those that do in `present`. */
pos_status pos_wait(pos_store *store, char *const *names, size_t count, size_t wanted,
                    double timeout_seconds, char *present);
/* Writes names, each ended by NUL, and returns their total length: 0 when no more are left.
 * Start with *cursor = 0. */
int pos_list_names(pos_store *store, uint32_t *cursor, char *buffer, int buffer_size);

/* ---- Queues. A queue is an object, and keeps its messages as it would keep children. ---- */

typedef struct {
    uint32_t length, maxsize;
    int is_shut_down;
} pos_queue_info;

/* With a maxsize of 0 it is unbounded. The caller gets a hold. */
pos_id pos_queue_create(pos_store *store, uint64_t maxsize);
/* Appends an object that has no name and lies in no other. POS_TIMEOUT, at once, if the queue is full. */
pos_status pos_queue_put(pos_store *store, pos_id queue, pos_id message);
/* Takes the oldest message, gives the caller a hold, and sets `size`. POS_TIMEOUT, at once, if there is none. */
pos_id pos_queue_get(pos_store *store, pos_id queue, uint64_t *size);
/* POS_OK once a put (with `for_room`) or a get is worth trying. It returns POS_TIMEOUT after 50 ms at the
 * latest, and on a signal, so call it in a loop. */
pos_status pos_queue_wait(pos_store *store, pos_id queue, int for_room, double timeout_seconds);
/* Refuses all later puts. With `immediate`, it also drops the messages. */
pos_status pos_queue_shutdown(pos_store *store, pos_id queue, int immediate);
pos_status pos_queue_describe(pos_store *store, pos_id queue, pos_queue_info *info);

/* ---- Calls that never wait, for a caller that holds a lock of its own, such as Python's ----
 * Each does what its namesake does, or changes nothing and returns POS_SLOW: if a lock is taken, a chore
 * is due, or the work is more than a copy of POS_SMALL_MAX bytes. None returns POS_BUSY or POS_NOTICE. */

pos_id pos_try_put_parts(pos_store *store, char *const *parts, const uint64_t *sizes, size_t count,
                         const pos_naming *naming);
pos_status pos_try_read_into(pos_store *store, pos_id id, void *buffer, uint64_t size);
/* pos_find, pos_read_into and pos_release in one step, into a buffer of POS_SMALL_MAX bytes. Sets `size`.
 * An object with children is POS_SLOW, since they cannot be reached without a hold. */
pos_status pos_try_read_named(pos_store *store, const char *name, void *buffer, uint64_t *size);
pos_id pos_try_find(pos_store *store, const char *name, uint64_t *size);
pos_id pos_try_ticket(pos_store *store, pos_id id);
pos_id pos_try_redeem(pos_store *store, pos_id id, pos_id ticket); /* with ticket 0, it is pos_hold */
pos_status pos_try_release(pos_store *store, pos_id id);
/* A put or a read, with its pos_queue_* call and its release, in one step. Each is POS_SLOW unless it succeeds.
 * The buffer has POS_SMALL_MAX bytes. */
pos_status pos_try_queue_put_parts(pos_store *store, pos_id queue, char *const *parts, const uint64_t *sizes,
                                   size_t count);
pos_status pos_try_queue_read(pos_store *store, pos_id queue, void *buffer, uint64_t *size);

/* ---- Looking inside ---- */

typedef struct {
    pos_id id;
    uint64_t size;
    uint32_t holders, viewers; /* processes */
    uint32_t tickets, parents, children;
    int is_draft, is_ended, is_spilled, is_mutable;
    char name[256];
} pos_object_info;

typedef struct {
    uint64_t objects, names, processes;
    uint64_t used_bytes, warm_bytes, warm_limit, capacity;
    uint64_t spilled_objects, spilled_bytes;
    uint64_t tickets, stranded_objects, stranded_bytes; /* stranded: kept by tickets alone */
    uint64_t recoveries;
} pos_stats;

/* POS_NOT_FOUND also for an object whose spill file another program has removed. */
pos_status pos_describe(pos_store *store, pos_id id, pos_object_info *info);
/* Each returns a count of entries. For pos_list, start with *cursor = 0 and stop at 0.
 * pos_children writes none unless all fit. */
int pos_list(pos_store *store, uint32_t *cursor, pos_object_info *infos, int capacity);
int pos_children(pos_store *store, pos_id id, pos_id *children, int capacity);
int pos_holder_pids(pos_store *store, pos_id id, int32_t *pids, int capacity);
pos_status pos_get_stats(pos_store *store, pos_stats *stats);
/* Verifies every invariant and spill file; POS_BROKEN names the first that fails. */
pos_status pos_check(pos_store *store);
/* Gives all freed memory back to the system. */
pos_status pos_trim(pos_store *store);

/* A session is one process's stay in a store. A session that has ended never lives again. */
int64_t pos_session(pos_store *store);
int pos_session_alive(pos_store *store, int64_t session);

/* ---- Stores ---- */

typedef struct {
    uint8_t id[12];
    uint64_t capacity;
    char spill_path[POS_PATH_MAX]; /* a folder of this store's own, made at the first spill */
} pos_identity;

/* What this process may use. */
typedef struct {
    uint32_t cpus;
    uint64_t memory_limit;                 /* of the tightest cgroup, or 0 */
    char memory_usage_path[POS_PATH_MAX];  /* that cgroup's usage file */
    char memory_stat_path[POS_PATH_MAX];
} pos_limits;

/* A new, empty file in memory that only this user can open. Returns its descriptor. */
int pos_memory_file(const char *name);
/* Returns a copy of `fd` that a stray small number does not reach, and that exec closes. From here on,
 * a stray read or write misses the file's content through either of them. */
int pos_set_aside(int fd);
/* Makes an empty file a store. Does nothing if another process got there first. */
pos_status pos_format(int fd, const pos_identity *identity);
/* Reads a store's identity without joining it. POS_NOT_FOUND if the file is not formatted yet. */
pos_status pos_identify(int fd, pos_identity *identity);
/* Joins a store. The caller keeps `fd`. */
pos_status pos_open(int fd, const pos_limits *limits, pos_store **store);
/* The store stays joined until its last hold and view in this process have ended too. */
void pos_close(pos_store *store);
/* Deletes every object and refuses all later calls, in every process. */
pos_status pos_destroy(pos_store *store);
int pos_is_destroyed(pos_store *store);
/* The descriptor through which other processes can reach the store, or -1. */
int pos_descriptor(pos_store *store);

/* The store behind Python's put and get; NULL until Python has opened it. */
pos_store *pos_job_store(void);
void pos_set_job_store(pos_store *store);

/* end declarations */
#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
