/* Entering and leaving the store. There is no daemon, so the chores are done here, by whoever
 * comes by: reaping the dead and seeing to old tickets on the way in; removing files and trimming memory
 * on the way out. */
#include <stdlib.h>

#include "store.h"

#define TICK_MS 100
#define REAPS_PER_TICK 64
#define RELIEF_PAUSE_MS 1000
#define DECAY_MS 30000
#define LINKS_PER_VISIT 4096

void store_retain(pos_store *store) {
    atomic_fetch_add_explicit(&store->references, 1, memory_order_relaxed);
}

uint64_t store_warm_limit(pos_store *store) {
    return store->header->destroyed ? 0 : store->label.identity.capacity / 5 * 2;
}

static bool trim_step(pos_store *store) {
    return heap_trim_step(store, HEAP_PAGES) || heap_trim_step(store, HEAP_SLABS);
}

/* Others have filled the file system. This is the only I/O inside the lock: a process that cannot
 * even join has no pins with which to spill outside it. */
static void relieve_tables(pos_store *store) {
    store->must_relieve_tables = false;
    for (uint32_t slot; !trim_step(store);) {
        /* Warm memory that stays means that the kernel takes none back, so spilling would gain nothing. */
        shared_record *record =
            RECORD(store, slot = heap_warm_bytes(store) ? 0 : record_next_to_spill(store));
        if (slot) COMMIT(record->may_have_file, true);
        if (!slot || spill_write(store, id_of(store, slot), BYTES_AT(store, record->place), record->size,
                                 record->size)) {
            store->next_relief_ms = os_now_ms() + RELIEF_PAUSE_MS;
            return;
        }
        record_move(store, slot, PLACE_DISK);
        record_settle(store, slot);
    }
}

/* Returns whether another process was waiting. */
static bool unlock(pos_store *store) {
    if (store->must_relieve_tables) relieve_tables(store);
    pending_wake wake = store->due_wake;
    if (wake.word) store->due_wake = (pending_wake){0};
    bool contended = lock_release(store);
    pthread_mutex_unlock(&store->gate);
    if (wake.word) wake_deliver(store, wake);
    return contended;
}

static pos_status join(pos_store *store) {
    pos_status status = process_add(store, &store->session, store->pid);
    if (!status && store->inherited_anchor) {
        os_unmap(store->inherited_anchor, store->label.page_size);
        store->inherited_anchor = NULL;
    }
    return status;
}

static pos_status begin_own_session(pos_store *store) {
    session_note_namespace(store);
    pos_status status = session_begin(store, &store->session, true);
    int error = status || !store->session.anchor
                    ? 0
                    : os_set_inherited(store->session.anchor, store->label.page_size, false);
    if (!error) return status;
    session_forget(store, &store->session);
    return fail_system(error, "join the store");
}

/* Takes over the gate, which it unlocks if it fails. */
static pos_status enter_from_gate(pos_store *store, double patience) {
    pos_status status = store->session.number ? POS_OK : begin_own_session(store);
    if (status || (status = lock_acquire(store, patience, false))) {
        pthread_mutex_unlock(&store->gate);
        return status;
    }
    if (!store->session.process && (status = join(store))) {
        unlock(store);
        return status;
    }
    while (store->deferred_count) {
        deferred_drop drop = store->deferred[--store->deferred_count];
        mark_drop(store, drop.slot, drop.kind);
    }
    return POS_OK;
}

pos_status store_enter_to_tidy(pos_store *store, double patience) {
    pthread_mutex_lock(&store->gate);
    return enter_from_gate(store, patience);
}

static uint64_t warm_allowance(pos_store *store) {
    uint64_t used = heap_used_bytes(store), ceiling = store->ceiling;
    return MIN(store_warm_limit(store), ceiling - MIN(used, ceiling));
}

static bool is_too_warm(pos_store *store, uint64_t warm_goal) {
    uint64_t warm = heap_warm_bytes(store);
    store->header->unneeded_warm_bytes = MIN(store->header->unneeded_warm_bytes, warm);
    return warm > MIN(warm_goal, warm_allowance(store)) && os_now_ms() >= store->next_trim_ms;
}

/* Leaves the lock, and takes it again for each step of the chores, so that others get their turn. */
static pos_status leave_tidy(pos_store *store, uint64_t warm_goal) {
    for (;;) {
        bool too_warm = is_too_warm(store, warm_goal);
        /* Where the kernel will not take memory back, asking on every call would only waste time. */
        if (too_warm && !trim_step(store)) store->next_trim_ms = os_now_ms() + TICK_MS;

        uint32_t slot = DERIVED(store)->lists[LIST_TRASH].first;
        pos_id trash = slot && !store->leaves_files_to_others ? id_of(store, slot) : 0;
        bool contended = unlock(store);
        if (!trash && !too_warm) return POS_OK;
        if (trash && !spill_remove(store, trash)) trash = 0;
        if (!trash && contended) os_yield();

        pos_status status = store_enter_to_tidy(store, PATIENCE_SECONDS);
        if (status) return status;
        if ((slot = record_find_any(store, trash))) {
            COMMIT(RECORD(store, slot)->may_have_file, false);
            record_settle(store, slot);
        }
    }
}

void store_leave(pos_store *store) { leave_tidy(store, UINT64_MAX); }

pos_status store_tidy(pos_store *store, uint64_t warm_goal) {
    pos_status status = leave_tidy(store, warm_goal);
    return status ? status : store_enter_to_tidy(store, PATIENCE_SECONDS);
}

pos_status store_visit_links(pos_store *store, link_visitor visit, void *argument) {
    pos_status status = POS_OK;
    for (uint32_t index = 1; !status && index < COUNT(store, TABLE_LINKS); index++) {
        if (LINK(store, index)->target) status = visit(store, index, argument);
        if (status || index % LINKS_PER_VISIT) continue;
        if (unlock(store)) os_yield();
        status = store_enter_to_tidy(store, PATIENCE_SECONDS);
    }
    return status;
}

/* If it fails, it has left the lock. */
static pos_status tick(pos_store *store, int64_t now) {
    shared_header *header = store->header;
    uint64_t warm = heap_warm_bytes(store), unneeded = MIN(warm, header->unneeded_warm_bytes);
    process_reap_some(store, REAPS_PER_TICK);
    pos_status status = POS_OK;
    if (is_due(&header->last_decay_ms, now, DECAY_MS)) {
        /* Warm memory that a whole period did not need goes back. */
        header->unneeded_warm_bytes = UINT64_MAX;
        status = store_tidy(store, heap_warm_bytes(store) - unneeded);
    }
    if (!status) status = pipes_end_tickets(store, now);
    return status ? status : forgotten_spill(store, now);
}

pos_status store_enter(pos_store *store) {
    shared_header *header = store->header;
    pos_status status = store_enter_to_tidy(store, PATIENCE_SECONDS);
    if (status) return status;
    int64_t now = os_now_ms();
    if (is_due(&header->last_tick_ms, now, TICK_MS) && (status = tick(store, now))) return status;
    if (!header->destroyed) return POS_OK;
    store_leave(store);
    return fail(POS_BROKEN, "this store has been destroyed");
}

/* Takes over the gate, which it unlocks if it fails. */
static bool try_enter_from_gate(pos_store *store) {
    const shared_header *header = store->header;
    if (!store->session.process || store->deferred_count || store->must_relieve_tables || !lock_try(store)) {
        pthread_mutex_unlock(&store->gate);
        return false;
    }
    bool needs_care = header->damaged || header->destroyed || is_too_warm(store, UINT64_MAX) ||
                      has_passed(header->last_tick_ms, os_now_ms(), TICK_MS);
    if (needs_care) unlock(store);
    return !needs_care;
}

bool store_try_enter(pos_store *store) {
    return !pthread_mutex_trylock(&store->gate) && try_enter_from_gate(store);
}

pos_id store_leave_at_once(pos_store *store, pos_id result) {
    /* Only a call that got nowhere asks for relief. The ordinary call will ask again. */
    if (store->must_relieve_tables) result = POS_SLOW;
    store->must_relieve_tables = false;
    unlock(store);
    return result;
}

pos_status pos_trim(pos_store *store) {
    spare_release_all(store);
    pos_status status = store_enter_to_tidy(store, PATIENCE_SECONDS);
    if (status) return status;
    process_reap_some(store, PROCESS_LIMIT);
    store->next_trim_ms = 0;
    return leave_tidy(store, 0);
}

/* With no memory even for this, the mark lasts as long as the process. */
static void defer(pos_store *store, deferred_drop drop) {
    if (store->deferred_count == store->deferred_room) {
        size_t room = MAX(2 * store->deferred_room, 64u);
        deferred_drop *grown = realloc(store->deferred, room * sizeof *grown);
        if (!grown) return;
        store->deferred = grown;
        store->deferred_room = room;
    }
    store->deferred[store->deferred_count++] = drop;
}

/* Needs the gate, which it unlocks if the mark has other uses and so stays. */
static bool drop_one_of_many(pos_store *store, uint32_t slot, use_kind kind) {
    if (store->uses[slot][kind] <= 1) return false;
    store->uses[slot][kind]--;
    pthread_mutex_unlock(&store->gate);
    return true;
}

bool store_try_drop_hold(pos_store *store, uint32_t slot) {
    if (pthread_mutex_trylock(&store->gate)) return false;
    if (drop_one_of_many(store, slot, USE_HOLD)) return true;
    if (!try_enter_from_gate(store)) return false;
    bool quick = store->uses[slot][USE_HOLD] && record_ends_quickly(store, slot);
    if (quick) mark_drop(store, slot, USE_HOLD);
    unlock(store);
    return quick;
}

/* Finalizers call this, so it must not hang behind a stopped process. The next call finishes the job. */
void store_drop_mark(pos_store *store, uint32_t slot, use_kind kind) {
    pthread_mutex_lock(&store->gate);
    if (drop_one_of_many(store, slot, kind)) return;
    double patience = store->deferred_count ? 0 : LONG_PATIENCE_SECONDS;
    defer(store, (deferred_drop){slot, kind});
    if (!enter_from_gate(store, patience)) store_leave(store);
}
