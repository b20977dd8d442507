/* A child inherits Refs and arrays, and the parent may drop its own the moment fork returns. So the
 * parent gives the child a session, with all its holds and pins, before the fork.
 *
 * If that cannot be done (the table of processes is full, a stopped process has the lock), the parent instead
 * keeps what it has now for good, and the child keeps the parent's session alive until it has its own. */
#include "store.h"

/* Python waits out a busy lock before it forks, where it can say why and be interrupted. */
#define FORK_PATIENCE_SECONDS 10.0

/* Taken before any gate. */
static pthread_mutex_t open_stores_lock = PTHREAD_MUTEX_INITIALIZER;
static pos_store *open_stores;

static bool prepare_child(pos_store *store) {
    if (!store->session.process || session_begin(store, &store->child_session, false)) return false;
    if (!lock_acquire(store, FORK_PATIENCE_SECONDS, true)) {
        process_add(store, &store->child_session, 0);
        lock_release(store);
    }
    if (!store->child_session.process) session_forget(store, &store->child_session);
    return store->child_session.process;
}

static void keep_all_marks(pos_store *store) {
    for (uint32_t slot = 1; slot < store->used_slot_end; slot++)
        for (mark_kind kind = 0; kind < MARK_KINDS; kind++)
            if (store->uses[slot][kind]) store->uses[slot][kind]++;
}

static void set_anchor_inherited(pos_store *store, bool inherited) {
    if (store->session.anchor) os_set_inherited(store->session.anchor, store->label.page_size, inherited);
}

static void before_fork(void) {
    pthread_mutex_lock(&open_stores_lock);
    for (pos_store *store = open_stores; store; store = store->next_open) {
        pthread_mutex_lock(&store->gate);
        draft_detach_all(store);
        if (!prepare_child(store)) set_anchor_inherited(store, true);
    }
}

static void after_fork_in_parent(void) {
    for (pos_store *store = open_stores; store; store = store->next_open) {
        if (!store->child_session.process && store->session.process) {
            keep_all_marks(store);
            store->backs_a_child = true;
        }
        if (!store->child_session.process) set_anchor_inherited(store, false);
        session_forget(store, &store->child_session);
        pthread_mutex_unlock(&store->gate);
    }
    pthread_mutex_unlock(&open_stores_lock);
}

static void after_fork_in_child(void) {
    for (pos_store *store = open_stores; store; store = store->next_open) {
        if (!store->child_session.process) {
            if (store->session.process) store->inherited_anchor = store->session.anchor;
            else session_forget(store, &store->session);
        }
        store->session = store->child_session;
        store->child_session = (store_session){0};
        store->backs_a_child = false;
        set_anchor_inherited(store, false);
        session_note_namespace(store);
        if (store->session.process) PROCESS(store, store->session.process)->pid = store->pid;
        /* The threads that were inside a call are gone, and the child never had their pins. */
        for (uint32_t slot = 1; slot < store->used_slot_end; slot++)
            if (store->uses[slot][USE_CALL_PIN]) store->uses[slot][USE_CALL_PIN] = 0;
        draft_abandon_all(store);
        pagemap_close(store);
        store->populated.end = 0; /* the kernel gives a child no page tables for a shared file */
        pthread_mutex_unlock(&store->gate);
    }
    pthread_mutex_unlock(&open_stores_lock);
}

static void install_handlers(void) { pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child); }

void fork_watch(pos_store *store) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    pthread_mutex_lock(&open_stores_lock);
    store->next_open = open_stores;
    open_stores = store;
    pthread_mutex_unlock(&open_stores_lock);
}

void fork_unwatch(pos_store *store) {
    pthread_mutex_lock(&open_stores_lock);
    pos_store **link = &open_stores;
    while (*link != store) link = &(*link)->next_open;
    *link = store->next_open;
    pthread_mutex_unlock(&open_stores_lock);
}
