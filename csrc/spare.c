/* Mappings that no view uses any more. Making one, faulting it in and removing it takes three times as
 * long as the rest of a get, so a few are kept.
 *
 * A private mapping that was never written to shows whatever the file holds now, so it is as good as
 * new for any later object in its range. Only the kernel knows of every write; where it cannot be
 * asked quickly (before Linux 6.7), nothing is kept. */
#include "store.h"

/* Their pages are the store's own, but count in the process's resident size. */
#define SPARE_BYTES_MAX (128 * MIB)
#define SCAN_SECONDS_FREE 10e-6 /* what a new mapping costs at the least */
#define FADING 0.9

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
    bool is_good = found.start && pagemap_scan_unwritten(store, found.start, store->label.page_size);
    pthread_mutex_unlock(&store->gate);
    if (is_good) *wanted = found;
    else if (found.start) os_unmap(found.start, found.size);
    return is_good;
}

/* A scan visits every page that any earlier view touched. If views touch few, it is better to start anew. */
static bool is_worth_keeping(pos_store *store, file_mapping *mapping) {
    double closed_at = os_now_seconds();
    mapping->longest_use = MAX(closed_at - mapping->opened_at, mapping->longest_use * FADING);
    return pagemap_scan_unwritten(store, mapping->start, mapping->size) &&
           os_now_seconds() - closed_at <= SCAN_SECONDS_FREE + mapping->longest_use / 2;
}

bool spare_keep(pos_store *store, file_mapping *mapping) {
    if (mapping->size > SPARE_BYTES_MAX) return false;
    spare_mappings *spares = &store->spares;
    pthread_mutex_lock(&store->gate);
    /* What the last owner set with mprotect or madvise must not reach the next. */
    bool keep = is_worth_keeping(store, mapping) && !os_allow_writes(mapping->start, mapping->size) &&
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

void spare_release_all(pos_store *store) {
    pthread_mutex_lock(&store->gate);
    while (store->spares.count) unmap_oldest(&store->spares);
    pagemap_close(store);
    pthread_mutex_unlock(&store->gate);
}
