/* Mappings that no view uses any more. Making one, faulting it in and removing it takes three times as
 * long as the rest of a get, so a few are kept.
 *
 * A private mapping that was never written to shows whatever the file holds now, so it is as good as
 * new for any later object in its range. Only the kernel knows of every write; where it cannot be
 * asked (before Linux 6.7), nothing is kept. */
#include <errno.h>
#include <fcntl.h>

#include "store.h"

/* Their pages are the store's own, but count in the process's resident size. */
#define SPARE_BYTES_MAX (128 * MIB)
#define SCAN_SECONDS_FREE 10e-6 /* what a new mapping costs at the least */
#define FADING 0.9

/* The program may have closed the descriptor, and the number may be another file's by now. */
static bool has_pagemap(const spare_mappings *spares) {
    return spares->pagemap.inode && os_is_open_on(spares->pagemap_fd, &spares->pagemap);
}

static void close_pagemap(spare_mappings *spares) {
    if (has_pagemap(spares)) os_close(spares->pagemap_fd);
    spares->pagemap = (os_file){0};
}

static int open_pagemap(spare_mappings *spares) {
    spares->pagemap = (os_file){0};
    int fd = spares->pagemap_fd = os_move_aside(os_open_in(AT_FDCWD, "/proc/self/pagemap", O_RDONLY));
    int error = fd < 0 ? -fd : os_describe(fd, &spares->pagemap);
    if (error && fd >= 0) os_close(fd);
    return error;
}

static bool is_unwritten(spare_mappings *spares, char *start, uint64_t size) {
    if (spares->refused) return false;
    bool written;
    int error = has_pagemap(spares) ? 0 : open_pagemap(spares);
    if (!error && !(error = os_find_writes(spares->pagemap_fd, start, size, &written))) return !written;
    close_pagemap(spares);
    spares->refused = !os_is_shortage(error);
    return false;
}

static file_mapping remove_at(spare_mappings *spares, unsigned index) {
    file_mapping removed = spares->kept[index];
    spares->bytes -= removed.size;
    for (spares->count--; index < spares->count; index++) spares->kept[index] = spares->kept[index + 1];
    return removed;
}

static void unmap_oldest(spare_mappings *spares) {
    file_mapping oldest = remove_at(spares, 0);
    os_unmap(oldest.start, oldest.size);
}

bool spare_take(pos_store *store, file_mapping *wanted) {
    spare_mappings *spares = &store->spares;
    file_mapping found = {0};
    pthread_mutex_lock(&store->gate);
    for (unsigned index = spares->count; !found.start && index--;)
        if (spares->kept[index].offset == wanted->offset && spares->kept[index].size == wanted->size)
            found = remove_at(spares, index);
    /* mlockall copies every private mapping, idle ones too, from its first page on. */
    bool is_good = found.start && is_unwritten(spares, found.start, store->label.page_size);
    pthread_mutex_unlock(&store->gate);
    if (is_good) *wanted = found;
    else if (found.start) os_unmap(found.start, found.size);
    return is_good;
}

/* A scan visits every page that any earlier view touched. If views touch few, it is better to start anew. */
static bool is_worth_keeping(spare_mappings *spares, file_mapping *mapping) {
    double closed_at = os_now_seconds();
    mapping->longest_use = MAX(closed_at - mapping->opened_at, mapping->longest_use * FADING);
    return is_unwritten(spares, mapping->start, mapping->size) &&
           os_now_seconds() - closed_at <= SCAN_SECONDS_FREE + mapping->longest_use / 2;
}

bool spare_keep(pos_store *store, file_mapping *mapping) {
    if (mapping->size > SPARE_BYTES_MAX) return false;
    spare_mappings *spares = &store->spares;
    pthread_mutex_lock(&store->gate);
    /* What the last owner set with mprotect or madvise must not reach the next. */
    bool keep = is_worth_keeping(spares, mapping) && !os_allow_writes(mapping->start, mapping->size) &&
                !os_set_inherited(mapping->start, mapping->size, true);
    if (keep) {
        while (spares->count == SPARES_MAX || spares->bytes + mapping->size > SPARE_BYTES_MAX)
            unmap_oldest(spares);
        spares->kept[spares->count++] = *mapping;
        spares->bytes += mapping->size;
    }
    pthread_mutex_unlock(&store->gate);
    return keep;
}

void spare_forget_parent(pos_store *store) { close_pagemap(&store->spares); }

void spare_release_all(pos_store *store) {
    pthread_mutex_lock(&store->gate);
    while (store->spares.count) unmap_oldest(&store->spares);
    close_pagemap(&store->spares);
    pthread_mutex_unlock(&store->gate);
}
