/* Gives parts of the sparse file memory. Touching a part that has none can raise SIGBUS, so
 * everything is reserved first. Each fast way has a slower one for when the kernel refuses it. */
#include <errno.h>

#include "store.h"

#define HUGE_CAPACITY_MIN (64 * MIB)
#define TABLE_STEP_MAX (256 * KIB)

int backing_descriptor(pos_store *store) {
    /* The program may have closed every descriptor, and the number may be another file's by now. */
    os_file file;
    int fd = store->fd, error = os_describe(fd, &file);
    if (!error && file.device == store->file.device && file.inode == store->file.inode) return fd;
    if ((error && error != EBADF) || os_now_ms() < store->next_fd_search_ms) return -1;
    int found = os_move_aside(os_find_open_file(&store->file));
    if (found < 0) {
        store->next_fd_search_ms = os_now_ms() + 1000;
        return -1;
    }
    if (found == fd || atomic_compare_exchange_strong(&store->fd, &fd, found)) return found;
    os_close(found);
    return fd;
}

bool backing_reserve(pos_store *store, uint64_t offset, uint64_t size) {
    uint64_t page = store->label.page_size;
    size = ROUND_UP(offset + size, page) - ROUND_DOWN(offset, page);
    offset = ROUND_DOWN(offset, page);
    /* This also fills the page tables, which saves a fault for each page. */
    int error = os_populate(BYTES_AT(store, offset), size);
    if (!error || error == EFAULT || error == ENOMEM) return !error;
    int fd = backing_descriptor(store);
    error = fd < 0 ? EBADF : os_allocate(fd, offset, size);
    if (!error || error == ENOSPC || error == ENOMEM) return !error;
    return !os_touch(BYTES_AT(store, offset), size);
}

bool backing_uses_huge_pages(pos_store *store) {
    return store->label.page_size * GROUP_UNITS == HUGE_PAGE &&
           store->label.identity.capacity >= HUGE_CAPACITY_MIN;
}

bool backing_collapse(pos_store *store, uint64_t offset, uint64_t size) {
    int fd = store->huge_pages_refused ? -1 : backing_descriptor(store);
    if (fd < 0) return false;
    /* The kernel collapses only where it finds a page. */
    for (uint64_t done = 0; done < size; done += HUGE_PAGE)
        if (os_allocate(fd, offset + done, store->label.page_size)) return false;
    int error = os_collapse(BYTES_AT(store, offset), size);
    if (error == EINVAL || error == EPERM || error == ENOSYS) store->huge_pages_refused = true;
    return !error;
}

bool tables_fit(pos_store *store) {
    for (table_kind kind = 0; kind < TABLE_COUNT; kind++)
        if (COUNT(store, kind) > store->plan.tables[kind].limit) return false;
    uint32_t names = COUNT(store, TABLE_NAMES); /* first, since the buckets grow first */
    return names <= COUNT(store, TABLE_BUCKETS);
}

/* The way out of the lock makes room, unless that has just been tried in vain. */
pos_status fail_no_table_memory(pos_store *store) {
    store->must_relieve_tables = os_now_ms() >= store->next_relief_ms;
    if (store->must_relieve_tables)
        return fail(POS_NOTICE,
                    "the file system under the store is full: spilling, so that its index can grow");
    return fail(POS_FULL,
                "the file system under the store is full, its index cannot grow, and nothing more can be "
                "spilled: free some room there");
}

pos_status table_grow(pos_store *store, table_kind kind, uint64_t count) {
    if (count <= COUNT(store, kind)) return POS_OK;
    uint64_t limit = store->plan.tables[kind].limit, entry_size = store->plan.tables[kind].entry_size;
    if (count > limit) {
        const char *what = kind == TABLE_PROCESSES ? "processes"
                           : kind == TABLE_LINKS   ? "unloaded pickles and Refs inside objects"
                                                   : "objects";
        return fail(POS_FULL, "the store has reached its limit of %lu %s", limit - 1, what);
    }
    uint64_t *backed = &store->header->tables[kind].backed_bytes;
    if (count * entry_size > *backed) {
        uint64_t ahead = MIN(count * entry_size + MIN(*backed, TABLE_STEP_MAX), limit * entry_size);
        uint64_t wanted = ROUND_UP(ahead, store->label.page_size);
        if (!backing_reserve(store, store->plan.tables[kind].offset + *backed, wanted - *backed))
            return fail_no_table_memory(store);
        *backed = wanted;
    }
    COMMIT(store->header->tables[kind].count, (uint32_t)count);
    return POS_OK;
}
