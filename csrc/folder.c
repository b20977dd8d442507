/* The spill folder. Its path is the same for all processes, but in another container the path may lead
 * elsewhere. A process there is an *outsider*: it must not make a second folder, or take files for lost.
 *
 * A missing folder does not tell an outsider from a process whose folder was removed. So the store notes
 * its *site*: which directory the folder lies in and, since that may be removed too, which mount. */
#include <errno.h>

#include "store.h"

typedef struct {
    char text[POS_PATH_MAX];
} path;

static path own_path(pos_store *store) {
    path own;
    strcpy(own.text, store->label.identity.spill_path);
    return own;
}

static bool go_up(path *at) {
    char *slash = strrchr(at->text, '/');
    if (!slash || !at->text[1]) return false;
    slash[slash == at->text] = 0;
    return true;
}

/* Never 0, unless there is nothing at the path. */
static uint32_t digest_of(const path *at) {
    os_file file;
    if (os_describe_path(at->text, &file)) return 0;
    uint64_t facts[] = {file.device, file.inode, strlen(at->text)};
    return MAX((uint32_t)hash_bytes(facts, sizeof facts), 1u);
}

/* The top of the mount that the path is in, or would be made in. 0 if it cannot be told. */
static uint32_t digest_of_mount(path at) {
    uint64_t mount, above;
    int error;
    while ((error = os_mount_of(at.text, &mount)) == ENOENT && go_up(&at)) continue;
    for (path up = at; !error && go_up(&up) && !(error = os_mount_of(up.text, &above)) && above == mount;)
        at = up;
    return error ? 0 : digest_of(&at);
}

static path base_of(pos_store *store) {
    path base = own_path(store);
    go_up(&base);
    return base;
}

static uint64_t site_here(pos_store *store) {
    path base = base_of(store);
    return (uint64_t)digest_of(&base) << 32 | digest_of_mount(base);
}

static bool agree(uint64_t digest, uint64_t other) {
    return (uint32_t)digest && (uint32_t)digest == (uint32_t)other;
}

static bool is_at_site(pos_store *store) {
    path folder = own_path(store), base = base_of(store);
    uint64_t site = store->header->spill_site;
    if (agree(site >> 32, digest_of(&base))) return true;
    /* Its name is unique and no outsider makes it, so a folder that is there is the real one. */
    bool exists = digest_of(&folder);
    if (site) return exists || agree(site, digest_of_mount(base));
    /* The first to come sets the site, unless an earlier release has left files somewhere else. */
    if (!exists && DERIVED(store)->tallies[TALLY_SPILLED].objects) return false;
    return atomic_compare_exchange_strong(&store->header->spill_site, &site, site_here(store)) ||
           is_at_site(store);
}

bool folder_is_in_sight(pos_store *store) {
    bool in_sight = is_at_site(store);
    store->is_outsider = !in_sight;
    return in_sight;
}

static int make_with_parents(path at) {
    int error = os_make_folder(at.text);
    path up = at;
    if (error == ENOENT && go_up(&up) && !(error = make_with_parents(up))) error = os_make_folder(at.text);
    return error;
}

int folder_open(pos_store *store, bool create) {
    int fd = os_open_private_folder(store->label.identity.spill_path);
    if (fd != -ENOENT) return fd;
    if (!folder_is_in_sight(store)) return -OUT_OF_SIGHT;
    int error = create ? make_with_parents(own_path(store)) : ENOENT;
    if (error) return -error;
    uint64_t site = site_here(store); /* the directory around it may be new too */
    if (site) COMMIT(store->header->spill_site, site);
    return os_open_private_folder(store->label.identity.spill_path);
}
