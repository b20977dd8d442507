/* Who is alive. A session holds a lock on the byte of the store file that has its number, and the
 * kernel drops it when the process ends or execs. The lock's file description is kept open by a
 * mapping alone, so closing descriptors does not drop it, and children do not inherit it.
 *
 * Where such a lock cannot be had or tested, only a pid that no longer exists proves a death. */
#include <errno.h>

#include "store.h"

#define UNWATCHED (1u << 30) /* in a session's number: it has no lock */

/* Returns NULL, with errno set, if this process cannot hold a lock. */
static void *anchor_lock(pos_store *store, uint32_t number) {
    int shared = backing_descriptor(store), fd = shared < 0 ? -EBADF : os_reopen(shared);
    int error = fd < 0 ? -fd : os_lock_byte(fd, number);
    void *anchor = error ? NULL : os_map(NULL, store->label.page_size, true, fd, 0);
    if (!error && !anchor) error = errno;
    if (fd >= 0) os_close(fd);

    bool locked = false;
    if (anchor && ((error = os_test_byte(shared, number, &locked)) || !locked)) {
        os_unmap(anchor, store->label.page_size);
        anchor = NULL;
    }
    errno = error;
    return anchor;
}

pos_status session_begin(pos_store *store, store_session *session, bool may_fail) {
    uint32_t number;
    do number = ++store->header->last_session % UNWATCHED;
    while (!number);
    void *anchor = anchor_lock(store, number);
    /* A shortage is no reason to go unwatched for life, if the caller can try again. */
    if (!anchor && may_fail && os_is_shortage(errno)) return fail_system(errno, "join the store");
    *session = (store_session){.number = anchor ? number : number | UNWATCHED, .anchor = anchor};
    return POS_OK;
}

void session_forget(pos_store *store, store_session *session) {
    if (session->anchor) os_unmap(session->anchor, store->label.page_size);
    *session = (store_session){0};
}

/* Comes before this process writes its pid anywhere. */
void session_note_namespace(pos_store *store) {
    uint64_t ours = os_pid_namespace(), first = 0;
    if (!ours ||
        (!atomic_compare_exchange_strong(&store->header->pid_namespace, &first, ours) && first != ours))
        store->header->spans_namespaces = true;
    store->pid = os_pid();
}

bool session_pid_is_gone(pos_store *store, int pid) {
    return !store->header->spans_namespaces && os_pid_is_gone(pid);
}

bool session_is_dead(pos_store *store, uint32_t number, int pid) {
    int fd = number & UNWATCHED ? -1 : backing_descriptor(store);
    bool locked;
    return fd < 0 || os_test_byte(fd, number, &locked) ? session_pid_is_gone(store, pid) : !locked;
}
