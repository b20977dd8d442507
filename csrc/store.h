/* One process's side of a store, and what the files here offer each other, lowest layer first.
 * A function needs the store's lock unless it is marked "unlocked". */
#ifndef POS_STORE_H
#define POS_STORE_H

#include <string.h>

#include "layout.h"
#include "os.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_DOWN(value, step) ((value) / (step) * (step))
#define ROUND_UP(value, step) ROUND_DOWN((value) + (step) - 1, step)

/* Where everything lies in the file. */
typedef struct {
    struct {
        uint64_t offset;
        uint32_t entry_size, limit;
    } tables[TABLE_COUNT];
    struct {
        uint64_t offset;
        unsigned unit_shift;
    } heaps[HEAP_COUNT];
    uint64_t marks_offset, marks_stride, file_size;
} store_plan;

typedef struct {
    uint32_t number;
    void *anchor; /* the mapping that keeps the session's file lock held */
    uint32_t process;
} store_session;

/* Why this process has a mark. A child inherits the first two, but not a pin that some call needs. */
typedef enum { USE_HOLD = MARK_HOLD, USE_VIEW_PIN = MARK_PIN, USE_CALL_PIN, USE_KINDS } use_kind;

typedef struct {
    uint32_t slot;
    use_kind kind;
} deferred_drop;

typedef struct {
    char *start;
    uint64_t size, offset;
    double opened_at;   /* by its present view */
    double longest_use; /* of those before, fading with each; the first includes the page faults */
} file_mapping;

#define SPARES_MAX 64

typedef struct {
    file_mapping kept[SPARES_MAX]; /* oldest first */
    unsigned count;
    uint64_t bytes;
} spare_mappings;

typedef struct {
    os_file file; /* all zero unless fd is open */
    int fd;
    bool refuses_scans;
} page_map;

typedef struct {
    _Atomic uint32_t *word; /* NULL if nobody is to be woken */
    uint32_t bit;
    bool groups_too, only_one;
} pending_wake;

typedef struct store_view store_view;

struct pos_store {
    shared_header *header; /* also the start of the whole file's mapping */
    shared_label label;    /* a checked copy */
    store_plan plan;
    pos_limits limits;
    os_file file;
    _Atomic int fd;
    _Atomic int64_t next_fd_search_ms;
    _Atomic uint64_t references; /* the opener, each hold and each view */
    _Atomic uint64_t ceiling;    /* the capacity, or less when the machine is short of memory */
    _Atomic bool huge_pages_refused;
    _Atomic bool is_outsider, leaves_files_to_others;
    _Atomic int last_pipe_owner; /* a hint: the pid that had a pipe open which we looked for */
    struct {
        _Atomic uint64_t start, end, trims;
    } populated; /* a hint: this range was in our page tables when the store had made that many trims */
    pos_store *next_open;

    /* Taken before the store's lock, and across fork. It guards everything below. */
    pthread_mutex_t gate;
    store_session session, child_session;
    void *inherited_anchor; /* the parent's, while its marks stand in for ours */
    bool backs_a_child;     /* our marks stand in for a child's */
    int pid;
    uint32_t (*uses)[USE_KINDS]; /* for each slot, how many holds and pins stand behind our mark */
    uint32_t used_slot_end;
    deferred_drop *deferred;
    size_t deferred_count, deferred_room;
    store_view *drafts;
    void *homes; /* a tsearch tree of the views that can be borrowed from, by address */
    spare_mappings spares;
    page_map pagemap;
    pending_wake due_wake;
    bool must_relieve_tables;
    int64_t ceiling_measured_ms, next_trim_ms, next_reap_ms, next_relief_ms;
};

#define TABLE(store, kind, type) ((type *)((char *)(store)->header + (store)->plan.tables[kind].offset))
#define RECORD(store, slot) (TABLE(store, TABLE_RECORDS, shared_record) + (slot))
#define LINK(store, index) (TABLE(store, TABLE_LINKS, shared_link) + (index))
#define NAME(store, index) (TABLE(store, TABLE_NAMES, shared_name) + (index))
#define PROCESS(store, index) (TABLE(store, TABLE_PROCESSES, shared_process) + (index))
#define SLAB(store, index) (TABLE(store, TABLE_SLABS, shared_slab) + (index))
#define COUNT(store, kind) atomic_load_explicit(&(store)->header->tables[kind].count, memory_order_relaxed)
#define DERIVED(store) (&(store)->header->derived)
#define BYTES_AT(store, offset) ((char *)(store)->header + (offset))

static inline uint32_t slot_of(pos_id id) { return (uint32_t)id & SLOT_MASK; }
static inline pos_id make_id(uint64_t generation, uint32_t slot) {
    return (pos_id)(generation << SLOT_BITS | slot);
}
static inline pos_id id_of(pos_store *store, uint32_t slot) {
    return make_id(RECORD(store, slot)->generation, slot);
}
static inline bool format_allows_borrowing(const pos_store *store) { return store->label.version >= 2; }
static inline bool in_memory(uint64_t place) { return place > PLACE_DISK; }

/* Clocks of different time namespaces may disagree, so the past can seem to lie ahead. */
static inline bool has_passed(int64_t last, int64_t now, int64_t interval) {
    return !last || now < last || now - last >= interval;
}
static inline bool is_due(int64_t *last, int64_t now, int64_t interval) {
    if (!has_passed(*last, now, interval)) return false;
    *last = now;
    return true;
}

/* error.c (unlocked) */
pos_status fail(pos_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
pos_status fail_unnamed(const char *name); /* a valid name */
pos_status fail_system(int error, const char *action);
static inline double in_mib(uint64_t bytes) { return (double)bytes / (double)MIB; }

/* format.c (unlocked) */
uint64_t hash_bytes(const void *bytes, size_t size);
/* Checks the first bytes of a file, which may be anything, and works out its plan. */
pos_status label_parse(const shared_label *label, uint64_t file_size, store_plan *plan);
pos_status label_read(int fd, shared_label *label, store_plan *plan, os_file *file);

/* backing.c */
int backing_descriptor(pos_store *store);                                /* unlocked; -1 if there is none */
bool backing_reserve(pos_store *store, uint64_t offset, uint64_t size);  /* unlocked */
bool backing_uses_huge_pages(pos_store *store);                          /* unlocked */
bool backing_collapse(pos_store *store, uint64_t offset, uint64_t size); /* unlocked */
/* Makes a table's first `count` entries safe to touch, and counts them as used. */
pos_status table_grow(pos_store *store, table_kind kind, uint64_t count);
bool tables_fit(pos_store *store); /* unlocked */
pos_status fail_no_table_memory(pos_store *store);

/* heap.c. Offsets and sizes are bytes of the file. */
typedef struct {
    uint64_t offset;
    uint64_t backed_size;          /* this much of its start needs no reserving */
    uint64_t dirty_size;           /* past this it is known to be zeros */
    bool starts_fresh, ends_fresh; /* nothing else has touched the huge page that it starts or ends in */
} heap_extent;
bool heap_take(pos_store *store, heap_kind kind, uint64_t size, heap_extent *extent);
bool heap_retake(pos_store *store, heap_kind kind, uint64_t offset, uint64_t size); /* false on overlap */
void heap_give(pos_store *store, heap_kind kind, uint64_t offset, uint64_t size);
void heap_note_touched(pos_store *store, heap_kind kind, uint64_t offset, uint64_t size);
void heap_note_backed(pos_store *store, heap_kind kind, uint64_t offset, uint64_t size);
bool heap_trim_step(pos_store *store, heap_kind kind); /* false if it could release nothing */
void heap_reset(pos_store *store, heap_kind kind);
bool heap_is_used(pos_store *store, heap_kind kind, uint64_t offset, uint64_t size, bool and_backed);
bool heap_counts_agree(pos_store *store, heap_kind kind);
uint64_t heap_used_bytes(pos_store *store);
uint64_t heap_warm_bytes(pos_store *store);

/* slab.c */
uint32_t slab_chunk_size(uint64_t size);
bool slab_has_room(pos_store *store, uint64_t size);
uint64_t slab_take(pos_store *store, uint64_t size); /* 0 if there is no memory */
bool slab_retake(pos_store *store, uint64_t offset, uint64_t size);
void slab_give(pos_store *store, uint64_t offset);
bool slab_is_taken(pos_store *store, uint64_t offset, uint64_t size);
static inline bool in_slab(pos_store *store, uint64_t offset) {
    return offset < store->plan.heaps[HEAP_PAGES].offset;
}

/* record.c */
uint32_t record_find(pos_store *store, pos_id id);     /* the slot of a sealed object, or 0 */
uint32_t record_find_any(pos_store *store, pos_id id); /* in any state but free */
/* Like record_find, but for an id with POS_BYTES the slot of any immutable object that still has its bytes.
 */
uint32_t record_find_bytes(pos_store *store, pos_id id);
pos_status fail_stale(void);
pos_status record_spare(pos_store *store, uint32_t *slot);
void record_begin(pos_store *store, uint32_t slot, uint64_t size, uint64_t place, unsigned flags);
void record_move(pos_store *store, uint32_t slot, uint64_t place); /* gives up its memory */
void record_leave_draft(pos_store *store, uint32_t slot, record_state state);
void record_end(pos_store *store, uint32_t slot);
void record_settle(pos_store *store, uint32_t slot); /* after any change to it */
uint32_t record_next_to_spill(pos_store *store);     /* or 0 */
void record_unsettle(pos_store *store, uint32_t slot);
bool record_ends_quickly(pos_store *store, uint32_t slot); /* its end would leave no chore to do */
bool record_is_held_or_named(const shared_record *record);
bool record_is_wanted(const shared_record *record);
record_list record_due_list(pos_store *store, const shared_record *record);
unsigned record_due_tallies(pos_store *store, const shared_record *record);

/* link.c */
pos_status link_add(pos_store *store, pos_id target, pos_id parent, uint32_t position, uint32_t *index);
void link_index(pos_store *store, uint32_t index);
void link_remove(pos_store *store, uint32_t index);
void link_free(pos_store *store, uint32_t index);
int64_t link_age_ms(pos_store *store, const shared_link *link); /* to a second */

/* order.c */
void order_restore(pos_store *store, uint32_t slot); /* of a queue */

/* name.c */
uint32_t name_hash(const char *text); /* unlocked */
uint32_t name_find(pos_store *store, const char *text);
pos_status name_find_or_add(pos_store *store, const char *text, uint32_t *index); /* then name_settle */
void name_note_on_record(pos_store *store, uint32_t index, uint32_t slot);
void name_bind(pos_store *store, uint32_t index, uint32_t slot);
void name_unbind(pos_store *store, uint32_t index);
void name_unclaim(pos_store *store, uint32_t index);
void name_settle(pos_store *store, uint32_t index);
void name_reindex(pos_store *store);
uint32_t name_slot(pos_store *store, uint32_t index); /* of its object, or 0; accepts index 0 */
pos_status name_validate(const char *text);           /* unlocked */

/* wake.c */
typedef struct {
    _Atomic uint32_t *word;
    uint32_t seen, bits;
    uint32_t needed; /* how many of the names must come */
} name_watch;
void wake_watch(pos_store *store, const char *name, bool in_group, name_watch *watch); /* adds to it */
void wake_announce(pos_store *store, uint32_t hash);
void wake_later(pos_store *store, pending_wake wake);   /* the way out of the lock delivers */
void wake_deliver(pos_store *store, pending_wake wake); /* unlocked */
/* Waiters look again this often, and so learn of a death, a destroyed store or a wake-up that was lost. */
#define NAP_SECONDS 0.05

/* session.c (unlocked) */
pos_status session_begin(pos_store *store, store_session *session, bool may_fail);
void session_forget(pos_store *store, store_session *session);
void session_note_namespace(pos_store *store);
bool session_is_dead(pos_store *store, uint32_t number, int pid);
bool session_pid_is_gone(pos_store *store, int pid);

/* process.c */
shared_marks *process_marks(pos_store *store, uint32_t process);
pos_status process_add(pos_store *store, store_session *session, int pid); /* with all our holds and pins */
void process_remove(pos_store *store, uint32_t process);
bool process_reap(pos_store *store, uint32_t process); /* if it is dead */
void process_reap_some(pos_store *store, uint32_t most);
pos_status mark_reserve(pos_store *store, uint32_t process, uint32_t slot);
pos_status mark_take(pos_store *store, uint32_t slot, use_kind kind); /* cannot fail after mark_reserve */
void mark_drop(pos_store *store, uint32_t slot, use_kind kind);
bool mark_is_used(pos_store *store, uint32_t slot, mark_kind kind); /* by this process */
uint16_t *mark_count(shared_record *record, mark_kind kind);
#define FOR_EACH_MARK(store, process, kind, slot)                                                            \
    for (uint32_t word_ = 0; word_ < PROCESS(store, process)->mark_bytes / sizeof(shared_marks); word_++)    \
        for (uint64_t bits_ = process_marks(store, process)[word_].bits[kind], slot;                         \
             bits_ && (slot = word_ * 64u + (unsigned)__builtin_ctzll(bits_), true); bits_ &= bits_ - 1)

/* recover.c */
void recover(pos_store *store);

/* lock.c. Each but lock_release is called with the gate held. */
#define PATIENCE_SECONDS 0.05
#define LONG_PATIENCE_SECONDS 1.0 /* for calls that cannot report failure */
pos_status lock_acquire(pos_store *store, double patience, bool keep_gate);
bool lock_try(pos_store *store);     /* spins for a few microseconds at most */
bool lock_release(pos_store *store); /* returns whether anyone was waiting */

/* folder.c (unlocked) */
#define OUT_OF_SIGHT EXDEV                      /* the errno of an outsider */
bool folder_is_in_sight(pos_store *store);      /* and sets is_outsider */
int folder_open(pos_store *store, bool create); /* a descriptor, or minus an errno */
/* Needs the lock. What an outsider has made or read must stay where it can reach it. */
static inline void folder_note_use(pos_store *store) {
    if (store->is_outsider) COMMIT(store->header->has_outsiders, true);
}

/* spill.c (unlocked, with the object pinned or ended). An int is 0, a descriptor or minus an errno. */
int spill_open(pos_store *store, pos_id id, int flags);
int spill_write(pos_store *store, pos_id id, const void *bytes, uint64_t written, uint64_t size);
bool spill_remove(pos_store *store, pos_id id); /* false if only another process can */
pos_status spill_fail(pos_store *store, int error, uint64_t size);
pos_status spill_open_whole(pos_store *store, pos_id id, uint64_t size, int flags, int *fd);
/* POS_BROKEN if the file is known to be gone or cut short, else POS_OK. Needs no pin, but without one
 * the answer stands only if the object is still sealed afterwards. */
pos_status spill_verify(pos_store *store, pos_id id, uint64_t size);

/* pagemap.c (unlocked, with the gate). For whole pages of a private mapping; false in doubt. */
bool pagemap_scan_unwritten(pos_store *store, const char *start, uint64_t size); /* quick, from Linux 6.7 */
bool pagemap_is_unwritten(pos_store *store, const char *start, uint64_t size);   /* on any kernel */
void pagemap_close(pos_store *store);

/* spare.c (unlocked). Only for private mappings of the store's own file. */
bool spare_take(pos_store *store, file_mapping *wanted);  /* by its offset and size */
bool spare_keep(pos_store *store, file_mapping *mapping); /* if not, the caller unmaps it */
void spare_release_all(pos_store *store);

/* access.c: the way in and out for every public call (unlocked) */
pos_status store_enter(pos_store *store);
pos_status store_enter_to_tidy(pos_store *store, double patience); /* a destroyed store lets it in too */
void store_leave(pos_store *store);
/* These two need the lock, and let others in between their steps. If they fail, they have left it. */
pos_status store_tidy(pos_store *store, uint64_t warm_goal);
typedef pos_status (*link_visitor)(pos_store *store, uint32_t index, void *argument); /* likewise */
pos_status store_visit_links(pos_store *store, link_visitor visit, void *argument);
/* For pos_try_*: false if entering would mean a wait or a chore. Leaving passes the call's result on. */
bool store_try_enter(pos_store *store);
pos_id store_leave_at_once(pos_store *store, pos_id result);
bool store_try_drop_hold(pos_store *store, uint32_t slot);
void store_drop_mark(pos_store *store, uint32_t slot, use_kind kind); /* never fails */
void store_retain(pos_store *store);
uint64_t store_warm_limit(pos_store *store);

/* store.c (unlocked) */
void store_release(pos_store *store);

/* fork.c (unlocked) */
void fork_watch(pos_store *store);
void fork_unwatch(pos_store *store);

/* room.c */
#define ROOM_IF_FREE 0x80000000u /* a flag: fail rather than spill or go to disk */
/* Starts a draft record without leaving the lock, or sets *slot to 0 if room must be made first. */
pos_status room_try(pos_store *store, uint64_t size, unsigned flags, uint32_t *slot, heap_extent *extent);
/* Unlocked. On success it returns inside the lock, with a draft record in memory or on disk. */
pos_status room_make(pos_store *store, uint64_t size, unsigned flags, uint32_t *slot, heap_extent *extent);
/* Spills an idle object, and leaves the lock. Sets *spilled unless the disk refused. */
pos_status room_spill_and_leave(pos_store *store, uint32_t slot, bool *spilled);

/* pipes.c, forgotten.c: chores for pickles that nobody loads. They fail only as store_tidy does. */
#define LOOK_EVERY_MS 5000
pos_status pipes_end_tickets(pos_store *store, int64_t now_ms);
pos_status forgotten_spill(pos_store *store, int64_t now_ms);

/* copy.c (unlocked). Offsets are from the start of the object. */
typedef struct {
    const uint64_t *offsets;
    char *const *sources;
    const uint64_t *sizes;
    size_t count;
} copy_pieces;
typedef struct {
    heap_extent extent;
    uint64_t size;
    uint64_t trims_at_start;
    uint64_t written;   /* every byte before this is the object's own */
    bool collapsed_end; /* the rest of its last huge page has memory too */
} copy_target;
/* Writes the pieces, and zeros wherever else the target is unwritten before `end`.
 * Returns false if the system has no memory to back it. */
bool copy_fill(pos_store *store, copy_target *target, const copy_pieces *pieces, uint64_t end);

/* view.c (unlocked) */
typedef enum { DRAFT_NONE, DRAFT_OPEN, DRAFT_FROZEN, DRAFT_ALLOCATED } draft_state;
struct store_view {
    pos_view public;
    pos_store *store;
    uint64_t place;
    bool pinned;
    use_kind pin;
    void *copy;          /* if the data is plain memory of this process */
    bool copy_stands_in; /* for a mapping that could not be had */
    file_mapping mapping;
    bool may_be_spared; /* its mapping has been private, and of the store's file, all along */
    bool is_indexed;    /* in store->homes */
    bool is_allocation;

    /* Drafts only. */
    _Atomic draft_state draft;
    bool writes_through; /* the mapping is shared */
    pthread_mutex_t writing;
    copy_target target;
    store_view *previous, *next;
};
bool view_may_map(void);
pos_status view_read(store_view *view, uint64_t offset, void *to, uint64_t size); /* its object's own bytes */
store_view *view_around(pos_store *store, const void *data, uint64_t size);       /* needs the gate */
void view_index(store_view *view);                                                /* likewise; may fail */
pos_status view_new(pos_store *store, store_view **view);
bool view_map(store_view *view, bool shared);
pos_status view_copy(store_view *view);
bool view_make_private(store_view *view);
void view_keep_pin(store_view *view); /* needs the gate; once the caller can reach the data */
void view_unpin(store_view *view);
void view_free(store_view *view);

/* inspect.c (unlocked). POS_BROKEN if a spilled object has lost its file, POS_NOT_FOUND if it has ended. */
pos_status inspect_spill_file(pos_store *store, pos_id id, uint64_t size);

/* draft.c */
bool draft_detach(store_view *view);      /* with the gate: an allocation stops writing to its home */
void draft_detach_all(pos_store *store);  /* with the gate, before a fork */
void draft_abandon_all(pos_store *store); /* unlocked, in a forked child */

#endif
