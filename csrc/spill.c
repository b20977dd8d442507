/* Spill files: one for each object, holding its frame and nothing else.
 *
 * A spilled object is never copied back. Readers map its file, so the page cache keeps the hot ones
 * in memory, shared, and gives that memory up when the machine needs it. A file's name is its
 * object's id, which is never used again, so any process may remove it, any number of times. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>

#include "store.h"

typedef struct {
    char text[24];
} file_name;

static file_name name_of(pos_id id) {
    file_name name;
    snprintf(name.text, sizeof name.text, "%lx", (unsigned long)id);
    return name;
}

int spill_open(pos_store *store, pos_id id, int flags) {
    int folder = os_open_private_folder(store->label.identity.spill_path, flags & O_CREAT);
    if (folder < 0) return folder;
    int fd = os_open_in(folder, name_of(id).text, flags | O_NOFOLLOW);
    os_close(folder);
    return fd;
}

void spill_remove(pos_store *store, pos_id id) {
    char path[POS_PATH_MAX + sizeof(file_name)];
    snprintf(path, sizeof path, "%s/%s", store->label.identity.spill_path, name_of(id).text);
    /* By path, so that it works with no descriptor to spare. */
    os_remove_in(AT_FDCWD, path);
}

/* Makes the file, with `written` bytes in it and room reserved for `size`. */
int spill_write(pos_store *store, pos_id id, const void *bytes, uint64_t written, uint64_t size) {
    int fd = spill_open(store, id, O_RDWR | O_CREAT | O_TRUNC);
    if (fd < 0) return fd;
    /* Asking first spares other programs a moment with a full disk. */
    int error = size > os_free_space(fd)        ? ENOSPC
                : written < size || size >= MIB ? os_allocate_disk(fd, size)
                                                : 0;
    if (!error) error = os_write(fd, bytes, written, 0);
    int late_error = os_close(fd);
    if (error || (error = late_error)) spill_remove(store, id);
    return -error;
}

pos_status spill_fail(pos_store *store, int error, uint64_t size) {
    const char *path = store->label.identity.spill_path;
    if (error == EMFILE) return fail_system(error, "open a spill file");
    if (error != ENOSPC && error != EDQUOT && error != EFBIG)
        return fail(POS_SYSTEM,
                    "the store's memory is full and it cannot spill to %s: %s. "
                    "Set PYOBJSTORE_SPILL_DIR to a writable folder on a disk",
                    path, strerror(error));
    int folder = os_open_private_folder(path, false);
    uint64_t disk_free = folder < 0 ? 0 : os_free_space(folder);
    if (folder >= 0) os_close(folder);
    return fail(
        POS_FULL,
        "no room for an object of %lu bytes (%.1f MiB): the store may use %.1f MiB of memory, and the disk "
        "under %s has %.1f MiB free (%s). Nothing stored is lost. Drop or delete objects, or set "
        "PYOBJSTORE_SPILL_DIR or PYOBJSTORE_CAPACITY",
        size, in_mib(size), in_mib(store->ceiling), path, in_mib(disk_free), strerror(error));
}

/* Mapping a file that something has cut short would raise SIGBUS. */
pos_status spill_open_whole(pos_store *store, pos_id id, uint64_t size, int flags, int *fd) {
    os_file file;
    int error = (*fd = spill_open(store, id, flags)) < 0 ? -*fd : os_describe(*fd, &file);
    if (!error && file.size >= size) return POS_OK;
    if (*fd >= 0) os_close(*fd);
    if (error && error != ENOENT) return fail_system(error, "open a spill file");
    return fail(POS_BROKEN, "this object's spill file %s/%s was %s by another program",
                store->label.identity.spill_path, name_of(id).text, error ? "removed" : "truncated");
}
