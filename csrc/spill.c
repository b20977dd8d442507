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
    snprintf(name.text, sizeof name.text, "%lx", (unsigned long)(id & ~POS_BYTES));
    return name;
}

int spill_open(pos_store *store, pos_id id, int flags) {
    int folder = folder_open(store, flags & O_CREAT);
    if (folder < 0) return folder;
    int fd = os_open_in(folder, name_of(id).text, flags | O_NOFOLLOW);
    os_close(folder);
    return fd;
}

bool spill_remove(pos_store *store, pos_id id) {
    char path[POS_PATH_MAX + sizeof(file_name)];
    snprintf(path, sizeof path, "%s/%s", store->label.identity.spill_path, name_of(id).text);
    /* By path, so that it works with no descriptor to spare. */
    int error = os_remove_in(AT_FDCWD, path);
    bool is_beyond_us = error == EACCES || (error == ENOENT && !folder_is_in_sight(store));
    if (is_beyond_us) store->leaves_files_to_others = true;
    return !is_beyond_us;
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

/* Returns POS_OK unless the error says that the folder is there for others, but not for this process. */
static pos_status fail_if_shut_out(pos_store *store, int error, pos_status status, const char *situation) {
    const char *path = store->label.identity.spill_path;
    os_file folder;
    if (error == OUT_OF_SIGHT)
        return fail(status,
                    "%s, and this process does not see the spill folder %s: its container or mount namespace "
                    "has another place at that path than the store's maker had. Mount the same folder there "
                    "in every container, or make the store anew with such a spill_dir or a larger capacity",
                    situation, path);
    if (error == EPERM && !os_describe_path(path, &folder) && (int)folder.owner != os_user())
        return fail(
            POS_SYSTEM,
            "%s, and the spill folder %s belongs to user %d, while this process runs as user %d. Raise "
            "PYOBJSTORE_CAPACITY, or store objects only after privileges are dropped",
            situation, path, (int)folder.owner, os_user());
    return POS_OK;
}

pos_status spill_fail(pos_store *store, int error, uint64_t size) {
    const char *path = store->label.identity.spill_path;
    pos_status status = fail_if_shut_out(store, error, POS_FULL, "the store's memory is full");
    if (status) return status;
    if (error == EMFILE) return fail_system(error, "open a spill file");
    if (error != ENOSPC && error != EDQUOT && error != EFBIG)
        return fail(POS_SYSTEM,
                    "the store's memory is full and it cannot spill to %s: %s. "
                    "Make that path writable, or make the store anew with PYOBJSTORE_SPILL_DIR set to a "
                    "writable folder on a disk",
                    path, strerror(error));
    int folder = folder_open(store, false);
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
    pos_status status = fail_if_shut_out(store, error, POS_SYSTEM, "this object is on disk");
    if (status) return status;
    if (error && error != ENOENT) return fail_system(error, "open a spill file");
    return fail(
        POS_BROKEN,
        "this object's spill file %s/%s was %s by another program. Delete the object and put it again; "
        "get_or_put does that by itself",
        store->label.identity.spill_path, name_of(id).text, error ? "removed" : "truncated");
}

pos_status spill_verify(pos_store *store, pos_id id, uint64_t size) {
    int fd;
    pos_status status = spill_open_whole(store, id, size, O_RDONLY, &fd);
    if (!status) os_close(fd);
    return status == POS_BROKEN ? status : POS_OK;
}
