/* The store file, format version 2. Everything here is shared between processes, so it holds
 * offsets and indexes, never pointers. Index 0 of a table means "none", and all-zero is a valid
 * empty store. README.md beside this file has the rules.
 *
 * session   one process's stay in the store; its number is never used again
 * record    one object; an id is its slot in the table plus that slot's generation
 * hold      a bit that says a process has a Ref: it keeps the object alive
 * pin       a bit that says a process uses the bytes: it keeps them in place
 * link      a hold that belongs to no process: a ticket, or an object's hold on its child
 * home      an object whose bytes others *borrow*, by a link that keeps those bytes but not the object
 * queue     an object whose children, its *messages*, come and go
 * stranded  kept by tickets alone
 * outsider  a process to which the spill folder's path means another place, as in another container
 * extent    a run of units in a heap
 * slab      a 64 KiB extent cut into equal chunks, for small objects
 * warm      free, but still backed by memory
 *
 * Fields above a "derived" line are the truth, and change by single commits. Those below it are
 * rebuilt from them after a process dies inside the lock. */
#ifndef POS_LAYOUT_H
#define POS_LAYOUT_H

#include <stdatomic.h>
#include <stdbool.h>

#include "pyobjstore.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "pyobjstore needs a 64-bit little-endian machine"
#endif

#define FORMAT_MAGIC UINT64_C(0x74736a626f797089) /* "\x89pyobjst" */
#define FORMAT_VERSION 2 /* version 1 is the same but for borrowing, which its first readers would undo */

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define HUGE_PAGE (2 * MIB)
#define HEADER_BYTES (64 * KIB)

#define WEAK_PREFIX ".pyobjstore/weak/"

#define SLOT_BITS 24
#define SLOT_MASK ((1u << SLOT_BITS) - 1)
#define GENERATION_MAX ((UINT64_C(1) << (62 - SLOT_BITS)) - 1) /* the bit above is POS_BYTES */
#define PROCESS_LIMIT 4096
#define CAPACITY_MAX (UINT64_C(1) << 44)
#define OBJECT_SIZE_MAX (UINT64_C(1) << 47)

#define SLAB_SHIFT 16
#define CHUNK_STEP 64
#define GROUP_UNITS 512
#define GROUP_WORDS (GROUP_UNITS / 64)
#define AWAITED_WORDS 256

/* A store that takes effect after everything before it, and before everything after it. */
#define COMMIT(field, value)                                                                                 \
    do {                                                                                                     \
        atomic_store_explicit(&(field), value, memory_order_release);                                        \
        atomic_signal_fence(memory_order_seq_cst);                                                           \
    } while (0)

typedef enum { STATE_FREE, STATE_DRAFT, STATE_SEALED, STATE_ENDED } record_state;

/* A place is one of these, or the offset of the object's bytes in the store file. */
#define PLACE_NONE 0
#define PLACE_DISK 1

typedef enum {
    LIST_NONE,
    LIST_FREE,
    LIST_IDLE_LARGE, /* can be spilled; least recently used first */
    LIST_IDLE_SMALL,
    LIST_TRASH,     /* ended, with a spill file still to remove */
    LIST_UNSETTLED, /* has just lost its last parent */
    LIST_COUNT
} record_list;

typedef enum {
    TALLY_SEALED,
    TALLY_SPILLED,
    TALLY_STRANDED,
    TALLY_IDLE_LARGE,
    TALLY_IDLE_SMALL,
    TALLY_COUNT
} tally_kind;

typedef enum { KIND_FIXED, KIND_MUTABLE, KIND_QUEUE } record_kind;

/* A queue's word, which its waiters sleep on. The first two bits are hints. */
enum { QUEUE_AWAITS_MESSAGE = 1, QUEUE_AWAITS_ROOM = 2, QUEUE_SHUT_DOWN = 4, QUEUE_MAXSIZE_SHIFT = 3 };

typedef struct {
    uint64_t generation;
    uint64_t size;
    _Atomic uint64_t place;
    union {
        uint64_t version; /* of a named object */
        uint64_t arrival; /* of a message: a later one has a greater number */
        struct {
            _Atomic uint32_t word;
            uint32_t oldest; /* derived: the last of its links */
        } queue;
    };
    _Atomic uint32_t child_count; /* of a queue: derived, never too low, and also read outside the lock */
    _Atomic uint8_t state;
    _Atomic uint8_t may_have_file;
    union {
        _Atomic uint8_t kind;
        uint8_t is_mutable; /* so is a queue: it must not be copied */
    };
    uint8_t pinned_again; /* since a spill began; means nothing at other times */
    /* derived */
    uint16_t holders, unused;
    uint16_t pinners, borrowers;
    uint32_t tickets, parents;
    uint32_t name, first_child, first_ticket;
    uint32_t previous, next;
    uint8_t name_is_weak;
    uint8_t list;
    uint8_t tallies;    /* a bit for each tally_kind that counts this record */
    uint8_t is_ordered; /* a queue's links run from newest to oldest; `oldest` and `child_count` are right */
} shared_record;

typedef struct {
    _Atomic pos_id target; /* 0 if the link is free; with POS_BYTES if it borrows */
    pos_id parent;         /* 0 for a ticket */
    uint64_t generation;
    union {
        uint32_t position; /* among the parent's children; 0 for a message */
        uint32_t pipe;     /* of a ticket: the inode that its pickle travels through, or 0 */
    };
    /* derived */
    uint32_t previous, next;
    /* hints */
    uint16_t made_at; /* in seconds, which wrap */
    uint8_t misses;   /* looks in a row that did not find its pipe */
} shared_link;

/* In use while it has an object or a claimant. */
typedef struct {
    _Atomic pos_id object;
    _Atomic uint32_t claimant; /* the process that runs get_or_put's loader */
    char text[POS_NAME_MAX + 1];
    /* derived */
    uint32_t hash, next;
} shared_name;

typedef struct {
    _Atomic uint32_t session; /* 0 if the entry is free */
    _Atomic int32_t pid;
    uint32_t mark_bytes; /* how much of this entry's marks is backed by memory */
    uint32_t has_claimed;
} shared_process;

typedef enum { MARK_HOLD, MARK_PIN, MARK_KINDS } mark_kind;

/* One process's holds and pins on 64 consecutive records. */
typedef struct {
    _Atomic uint64_t bits[MARK_KINDS];
} shared_marks;

/* A bit for each of GROUP_UNITS units. backed <= has memory <= touched, at every instant. */
typedef struct {
    uint64_t touched[GROUP_WORDS];
    uint64_t backed[GROUP_WORDS];
    /* derived */
    uint64_t used[GROUP_WORDS];
} shared_group;

/* All derived. */
typedef struct {
    uint64_t taken[GROUP_WORDS];
    uint32_t previous, next; /* among the slabs of this chunk size that have room */
    uint16_t chunk_steps, taken_count;
} shared_slab;

typedef enum { HEAP_SLABS, HEAP_PAGES, HEAP_COUNT } heap_kind;

typedef enum {
    TABLE_PROCESSES,
    TABLE_RECORDS,
    TABLE_LINKS,
    TABLE_NAMES,
    TABLE_BUCKETS,
    TABLE_SLABS,
    TABLE_GROUPS, /* one for each heap */
    TABLE_REFUSALS = TABLE_GROUPS + HEAP_COUNT,
    TABLE_COUNT = TABLE_REFUSALS + HEAP_COUNT
} table_kind;

/* Written once. Every offset in the file follows from it. */
typedef struct {
    uint64_t magic; /* written last */
    uint32_t version;
    uint32_t page_size;
    uint32_t slot_limit;
    uint32_t reserved;
    pos_identity identity;
    uint64_t checksum; /* of all above but the magic */
} shared_label;

typedef struct {
    uint64_t used_units, warm_units;
    uint32_t first_open_group; /* those before it are full */
    uint32_t warm_group_end;   /* those from here on have nothing warm */
} shared_heap;

typedef struct {
    struct {
        uint32_t first, last;
    } lists[LIST_COUNT];
    struct {
        uint64_t objects, bytes;
    } tallies[TALLY_COUNT];
    shared_heap heaps[HEAP_COUNT];
    uint32_t free_link, free_name;
    uint32_t tickets, names, processes;
    uint32_t open_slabs[POS_SMALL_MAX / CHUNK_STEP + 1];
} shared_derived;

typedef struct {
    shared_label label;
    /* These five are also used outside the lock. */
    _Alignas(64) _Atomic uint64_t lock;
    _Alignas(64) _Atomic uint32_t name_events;
    _Atomic uint32_t last_session;
    _Atomic uint64_t pid_namespace;
    _Atomic uint32_t spans_namespaces;

    _Alignas(64) _Atomic uint32_t destroyed, damaged;
    struct {
        _Atomic uint32_t count; /* entries ever used, with entry 0 */
        uint64_t backed_bytes;
    } tables[TABLE_COUNT];
    uint64_t trims, recoveries;

    /* Hints: any value is safe. */
    uint32_t awaited_by_groups, reap_cursor;
    int64_t last_tick_ms, last_decay_ms, last_notice_ms;
    uint64_t unneeded_warm_bytes; /* the least warm memory seen since the last decay */

    shared_derived derived;

    /* Earlier releases leave the rest zero, which is valid, and can share a store of version 1. */
    _Alignas(64) _Atomic uint64_t spill_site; /* see folder.c; also used outside the lock */
    _Atomic uint32_t has_outsiders;           /* one has used an object, so no object may leave memory */
    /* More hints. Waiters sleep on the last two, outside the lock. */
    int64_t last_pipe_look_ms, last_survey_ms;
    _Atomic uint32_t group_wakes, awaited[AWAITED_WORDS];
    uint64_t last_arrival; /* the truth: no message has a greater number */
} shared_header;

_Static_assert(sizeof(shared_label) == 1080 && sizeof(shared_record) == 80 && sizeof(shared_link) == 40 &&
                   sizeof(shared_name) == 280 && sizeof(shared_slab) == 80 &&
                   offsetof(shared_header, spill_site) == 2752,
               "a change of layout needs a new FORMAT_VERSION and a migration");
_Static_assert(sizeof(shared_header) <= 4096, "only the header's first page has memory");

#endif
