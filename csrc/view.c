/* Reading objects: a copy if that is cheaper, else a private mapping that pins the object. */
#include <errno.h>
#include <fcntl.h>
#include <search.h>
#include <stdlib.h>

#include "store.h"

static _Atomic uint64_t mappings;

/* At the limit even malloc fails, so once the process has seven eighths of it, views are copies.
 * Counting is slow, so each count allows half of what it found free. */
bool view_may_map(void) {
    static _Atomic uint64_t allowed = 64;
    static _Atomic int64_t next_count_ms;
    if (mappings < allowed) return true;
    if (os_now_ms() < next_count_ms) return false;
    uint64_t limit = 65530, present = MAX(os_count_lines("/proc/self/maps"), mappings);
    os_read_number("/proc/sys/vm/max_map_count", "", &limit);
    limit -= limit / 8;
    uint64_t more = (limit - MIN(present, limit)) / 2;
    allowed = mappings + more;
    if (!more) next_count_ms = os_now_ms() + 1000;
    return more;
}

static pos_status read_bytes(pos_store *store, pos_id id, uint64_t place, uint64_t offset, void *to,
                             uint64_t size) {
    if (in_memory(place)) {
        memcpy(to, BYTES_AT(store, place + offset), size);
        return POS_OK;
    }
    int fd;
    pos_status status = spill_open_whole(store, id, offset + size, O_RDONLY, &fd);
    if (status) return status;
    int error = os_read(fd, to, size, offset);
    os_close(fd);
    return error ? fail_system(error, "read a spill file") : POS_OK;
}

pos_status view_read(store_view *view, uint64_t offset, void *to, uint64_t size) {
    return read_bytes(view->store, view->public.id, view->place, offset, to, size);
}

/* Views never overlap, so one that overlaps the key is the one that is sought. */
static int compare_addresses(const void *left, const void *right) {
    const pos_view *one = left, *other = right;
    uintptr_t start = (uintptr_t)one->data, other_start = (uintptr_t)other->data;
    return start + one->size <= other_start ? -1 : other_start + other->size <= start;
}

void view_index(store_view *view) {
    store_view **entry = tsearch(view, &view->store->homes, compare_addresses);
    view->is_indexed = entry && *entry == view;
}

store_view *view_around(pos_store *store, const void *data, uint64_t size) {
    store_view **entry =
        tfind(&(pos_view){.data = (void *)data, .size = 1}, &store->homes, compare_addresses);
    if (!entry) return NULL;
    const pos_view *found = &(*entry)->public;
    return size <= found->size - (uint64_t)((const char *)data - (char *)found->data) ? *entry : NULL;
}

pos_status view_new(pos_store *store, store_view **view) {
    if (!(*view = calloc(1, sizeof **view))) return fail_system(ENOMEM, "open an object");
    (*view)->store = store;
    (*view)->pin = USE_CALL_PIN;
    pthread_mutex_init(&(*view)->writing, NULL);
    store_retain(store);
    return POS_OK;
}

/* Maps the view's part of its file; over its present mapping, if it has one. */
static char *map_file(store_view *view, bool shared) {
    bool on_disk = !in_memory(view->place);
    int fd = on_disk ? -1 : backing_descriptor(view->store);
    if (on_disk ? spill_open_whole(view->store, view->public.id, view->public.size,
                                   shared ? O_RDWR : O_RDONLY, &fd)
                : fd < 0)
        return NULL;
    char *mapping = view->mapping.start
                        ? os_map(view->mapping.start, view->mapping.size, shared, fd, view->mapping.offset)
                        : os_map_aligned(view->mapping.size, shared, fd, view->mapping.offset);
    if (!mapping) fail_system(errno, "map an object");
    if (on_disk) os_close(fd);
    return mapping;
}

bool view_map(store_view *view, bool shared) {
    /* The kernel maps a huge page as one only if the mapping covers all of it. */
    uint64_t start = in_memory(view->place) ? view->place : 0;
    uint64_t step =
        in_memory(view->place) && !in_slab(view->store, start) && backing_uses_huge_pages(view->store)
            ? HUGE_PAGE
            : view->store->label.page_size;
    view->mapping.offset = ROUND_DOWN(start, step);
    view->mapping.size = ROUND_UP(start + view->public.size, step) - view->mapping.offset;
    view->may_be_spared = !shared && in_memory(view->place);
    bool reused = view->may_be_spared && spare_take(view->store, &view->mapping);
    if (!reused && (shared || view_may_map())) view->mapping.start = map_file(view, shared);
    if (!view->mapping.start) return false;
    view->mapping.opened_at = os_now_seconds();
    mappings++;
    view->public.data = view->mapping.start + (start - view->mapping.offset);
    return true;
}

pos_status view_copy(store_view *view) {
    if (posix_memalign(&view->copy, 64, view->public.size)) return fail_system(ENOMEM, "copy an object");
    pos_status status = view_read(view, 0, view->copy, view->public.size);
    if (status) free(view->copy);
    view->public.data = view->copy = status ? NULL : view->copy;
    return status;
}

bool view_make_private(store_view *view) {
    if (view->writes_through && !map_file(view, false)) {
        char *copy = os_map(NULL, view->mapping.size, false, -1, 0);
        if (!copy) return false;
        memcpy(copy + ((char *)view->public.data - view->mapping.start), view->public.data,
               view->public.size);
        if (os_move_mapping(copy, view->mapping.start, view->mapping.size)) {
            os_unmap(copy, view->mapping.size);
            return false;
        }
    }
    view->writes_through = false;
    return true;
}

void view_keep_pin(store_view *view) {
    uint32_t *uses = view->store->uses[slot_of(view->public.id)];
    uses[view->pin]--;
    uses[view->pin = USE_VIEW_PIN]++;
}

void view_unpin(store_view *view) {
    bool was_pinned = view->pinned;
    view->pinned = false;
    if (was_pinned) store_drop_mark(view->store, slot_of(view->public.id), view->pin);
}

void view_free(store_view *view) {
    if (view->is_indexed) {
        pthread_mutex_lock(&view->store->gate);
        tdelete(view, &view->store->homes, compare_addresses);
        pthread_mutex_unlock(&view->store->gate);
    }
    if (view->mapping.start) {
        if (!view->may_be_spared || !spare_keep(view->store, &view->mapping))
            os_unmap(view->mapping.start, view->mapping.size);
        mappings--;
    }
    view_unpin(view);
    store_release(view->store);
    pthread_mutex_destroy(&view->writing);
    /* There may be thousands, and malloc returns nothing that lies below a block in use. */
    if (view->copy && view->copy_stands_in) os_drop_pages(view->copy, view->public.size);
    free(view->copy);
    free(view);
}

static pos_status pin(store_view *view, bool *is_mutable) {
    pos_store *store = view->store;
    pos_status status = store_enter(store);
    if (status) return status;
    uint32_t slot = record_find_bytes(store, view->public.id);
    if (!(status = slot ? mark_take(store, slot, USE_CALL_PIN) : fail_stale())) {
        view->pinned = true;
        view->public.size = RECORD(store, slot)->size;
        view->place = RECORD(store, slot)->place;
        *is_mutable = RECORD(store, slot)->is_mutable;
    }
    store_leave(store);
    return status;
}

static pos_status open_view(store_view *view, bool shared) {
    bool is_mutable;
    pos_status status = pin(view, &is_mutable);
    if (status) return status;
    if (shared && in_memory(view->place)) {
        view->public.data = BYTES_AT(view->store, view->place);
        return POS_OK;
    }
    if (shared) return view_map(view, true) ? POS_OK : POS_SYSTEM;
    /* A private mapping shows others' later writes, so it is no copy of a mutable object. */
    bool wants_mapping = view->public.size > POS_COPY_MAX && !is_mutable;
    if (wants_mapping && view_map(view, false)) return POS_OK;
    view->copy_stands_in = wants_mapping;
    status = view_copy(view);
    view_unpin(view);
    return status;
}

pos_status pos_map(pos_store *store, pos_id id, unsigned flags, pos_view **opened) {
    store_view *view;
    pos_status status = view_new(store, &view);
    if (status) return status;
    view->public.id = id;
    if ((status = open_view(view, flags & POS_MAP_SHARED))) {
        view_free(view);
        return status;
    }
    pthread_mutex_lock(&store->gate);
    if (view->pinned) view_keep_pin(view);
    if (view->mapping.start && !(flags & POS_MAP_SHARED)) view_index(view);
    pthread_mutex_unlock(&store->gate);
    *opened = &view->public;
    return POS_OK;
}

/* Needs the lock. POS_SLOW if the bytes are too many, or too far away, to be read inside it. */
static pos_status read_small(pos_store *store, uint32_t slot, void *buffer, uint64_t size) {
    if (!slot) return fail_stale();
    const shared_record *record = RECORD(store, slot);
    if (size > record->size) return fail(POS_INVALID, "the object has fewer than %lu bytes", size);
    if (!in_memory(record->place) || size > POS_SMALL_MAX) return POS_SLOW;
    folder_note_use(store);
    memcpy(buffer, BYTES_AT(store, record->place), size);
    return POS_OK;
}

pos_status pos_read_into(pos_store *store, pos_id id, void *buffer, uint64_t size) {
    pos_status status = store_enter(store);
    if (status) return status;
    uint32_t slot = record_find_bytes(store, id);
    bool pinned = (status = read_small(store, slot, buffer, size)) == POS_SLOW &&
                  !(status = mark_take(store, slot, USE_CALL_PIN));
    uint64_t place = pinned ? RECORD(store, slot)->place : PLACE_NONE;
    store_leave(store);
    if (!pinned) return status;
    status = read_bytes(store, id, place, 0, buffer, size);
    store_drop_mark(store, slot, USE_CALL_PIN);
    return status;
}

pos_status pos_try_read_into(pos_store *store, pos_id id, void *buffer, uint64_t size) {
    if (size > POS_SMALL_MAX || !store_try_enter(store)) return POS_SLOW;
    return (pos_status)store_leave_at_once(store,
                                           read_small(store, record_find_bytes(store, id), buffer, size));
}

pos_status pos_try_read_named(pos_store *store, const char *name, void *buffer, uint64_t *size) {
    pos_status status = name_validate(name);
    if (status || !store_try_enter(store)) return status ? status : POS_SLOW;
    uint32_t slot = name_slot(store, name_find(store, name));
    if (!slot) status = fail_unnamed(name);
    else if (RECORD(store, slot)->child_count) status = POS_SLOW;
    else status = read_small(store, slot, buffer, *size = RECORD(store, slot)->size);
    return (pos_status)store_leave_at_once(store, status);
}
