/* Asks the kernel whether a private mapping was written to. A write by any route, a system call's included,
 * replaces the file's page with an anonymous one, and /proc/self/pagemap tells the two apart. */
#include <errno.h>
#include <fcntl.h>

#include "store.h"

#define ENTRIES_PER_READ 1024
#define IS_PRESENT (UINT64_C(1) << 63)
#define IS_SWAPPED (UINT64_C(1) << 62)
#define IS_FILE (UINT64_C(1) << 61)

/* The program may have closed the descriptor, and the number may be another file's by now. */
static bool is_open(const page_map *map) { return map->file.inode && os_is_open_on(map->fd, &map->file); }

void pagemap_close(pos_store *store) {
    if (is_open(&store->pagemap)) os_close(store->pagemap.fd);
    store->pagemap.file = (os_file){0};
}

static int open_once(page_map *map) {
    if (is_open(map)) return 0;
    map->file = (os_file){0};
    int fd = map->fd = os_move_aside(os_open_in(AT_FDCWD, "/proc/self/pagemap", O_RDONLY));
    int error = fd < 0 ? -fd : os_describe(fd, &map->file);
    if (error && fd >= 0) os_close(fd);
    return error;
}

bool pagemap_scan_unwritten(pos_store *store, const char *start, uint64_t size) {
    page_map *map = &store->pagemap;
    if (map->refuses_scans) return false;
    bool written;
    int error = open_once(map);
    if (!error && !(error = os_find_writes(map->fd, (void *)start, size, &written))) return !written;
    pagemap_close(store);
    map->refuses_scans = !os_is_shortage(error);
    return false;
}

static bool is_anonymous(uint64_t entry) { return entry & (IS_PRESENT | IS_SWAPPED) && !(entry & IS_FILE); }

static bool read_entries(pos_store *store, const void *address, uint64_t *entries, uint64_t count) {
    uint64_t page = (uintptr_t)address / store->label.page_size;
    return !os_read(store->pagemap.fd, entries, count * sizeof *entries, page * sizeof *entries);
}

bool pagemap_is_unwritten(pos_store *store, const char *start, uint64_t size) {
    if (pagemap_scan_unwritten(store, start, size)) return true;
    if (!store->pagemap.refuses_scans) return false;
    /* A sandbox may answer with zeros, so first ask about a page that we know we have written. */
    uint64_t entries[ENTRIES_PER_READ] = {0}, page = store->label.page_size;
    if (open_once(&store->pagemap) || !read_entries(store, entries, entries, 1) || !is_anonymous(entries[0]))
        return false;
    for (uint64_t done = 0, count; done < size; done += count * page) {
        count = MIN((size - done) / page, ENTRIES_PER_READ);
        if (!read_entries(store, start + done, entries, count)) return false;
        for (uint64_t i = 0; i < count; i++)
            if (is_anonymous(entries[i])) return false;
    }
    return true;
}
