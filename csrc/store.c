/* Joining a store and leaving it. */
#include <errno.h>
#include <stdlib.h>

#include "store.h"

static pos_store *_Atomic job_store;

static uint64_t uses_size(const pos_store *store) { return store->label.slot_limit * sizeof *store->uses; }

static void leave_for_good(pos_store *store) {
    if (!store->session.process || store->backs_a_child || store_enter_to_tidy(store, PATIENCE_SECONDS))
        return;
    bool is_last = DERIVED(store)->processes == 1;
    store_leave(store);
    /* A named store outlives us, and nobody would be there to let its warm memory decay. */
    if (is_last && store->file.links) pos_trim(store);
    if (lock_acquire(store, PATIENCE_SECONDS, true)) return;
    process_remove(store, store->session.process);
    lock_release(store);
}

static void dispose(pos_store *store) {
    spare_release_all(store);
    session_forget(store, &store->session);
    if (store->inherited_anchor) os_unmap(store->inherited_anchor, store->label.page_size);
    store->next_fd_search_ms = INT64_MAX;
    if (backing_descriptor(store) >= 0) os_close(store->fd);
    if (store->header) os_unmap(store->header, store->plan.file_size);
    if (store->uses) os_unmap(store->uses, uses_size(store));
    pthread_mutex_destroy(&store->gate);
    free(store->deferred);
    free(store);
}

void store_release(pos_store *store) {
    if (atomic_fetch_sub_explicit(&store->references, 1, memory_order_acq_rel) > 1) return;
    fork_unwatch(store);
    leave_for_good(store);
    dispose(store);
}

static pos_status map_store(pos_store *store, int fd) {
    pos_status status = label_read(fd, &store->label, &store->plan, &store->file);
    if (status) return status;
    store->fd = os_set_aside(fd);
    if (store->fd < 0) return fail_system(-store->fd, "open the store");
    if (!(store->header = os_map_aligned(store->plan.file_size, true, fd, 0)) ||
        !(store->uses = os_map(NULL, uses_size(store), false, -1, 0)))
        return fail_system(errno, "map the store");
    store->ceiling = store->label.identity.capacity;
    if (!tables_fit(store)) return fail(POS_BROKEN, "the file's header is damaged; remove it");
    folder_is_in_sight(store);
    return POS_OK;
}

pos_status pos_open(int fd, const pos_limits *limits, pos_store **opened) {
    pos_store *store = calloc(1, sizeof *store);
    if (!store) return fail_system(ENOMEM, "open the store");
    store->fd = -1;
    store->references = 1;
    store->limits = *limits;
    pthread_mutex_init(&store->gate, NULL);
    pos_status status = map_store(store, fd);
    if (status) {
        dispose(store);
        return status;
    }
    /* The session begins with the first call, so that opening never waits for the lock. */
    fork_watch(store);
    *opened = store;
    return POS_OK;
}

void pos_close(pos_store *store) { store_release(store); }

int pos_descriptor(pos_store *store) { return backing_descriptor(store); }

pos_store *pos_job_store(void) { return job_store; }

void pos_set_job_store(pos_store *store) {
    /* Never released: an op's thread may use it until the process ends. */
    store_retain(store);
    job_store = store;
}
