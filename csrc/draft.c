/* Making objects. A draft is a record that its maker pins: if the maker dies, nothing keeps it. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

#include "store.h"

static const copy_pieces NO_PIECES;

static pos_status fail_closed(void) {
    return fail(POS_INVALID, "this draft is closed: it was sealed or discarded, or belongs to the process "
                             "that this one was forked from");
}

/* Looks before it locks: in a forked child, the thread that had the lock may be gone. */
static bool lock_if_open(store_view *draft) {
    if (draft->draft == DRAFT_NONE) return false;
    pthread_mutex_lock(&draft->writing);
    return true;
}

/* Both need the gate. */
static void list_draft(store_view *draft) {
    draft->draft = DRAFT_OPEN;
    if ((draft->next = draft->store->drafts)) draft->next->previous = draft;
    draft->store->drafts = draft;
}

static void unlist_draft(store_view *draft) {
    draft->draft = DRAFT_NONE;
    *(draft->previous ? &draft->previous->next : &draft->store->drafts) = draft->next;
    if (draft->next) draft->next->previous = draft->previous;
}

bool draft_detach(store_view *view) {
    if (!view_make_private(view)) return false;
    unlist_draft(view);
    return true;
}

/* Or the child would see what its parent writes later. */
void draft_detach_all(pos_store *store) {
    for (store_view *draft = store->drafts, *next; draft; draft = next) {
        next = draft->next;
        if (draft->draft == DRAFT_ALLOCATED) draft_detach(draft);
    }
}

void draft_abandon_all(pos_store *store) {
    for (store_view *draft; (draft = store->drafts);) {
        draft->pinned &= draft->pin == USE_VIEW_PIN;
        /* With no way to a copy of its own, the child loses the mapping rather than write to the object. */
        if (!view_make_private(draft) && !os_map(draft->mapping.start, draft->mapping.size, false, -1, 0))
            os_forbid_writes(draft->mapping.start, draft->mapping.size);
        draft->writes_through = false;
        unlist_draft(draft);
    }
}

static pos_status link_children(pos_store *store, uint32_t slot, const pos_id *children, size_t count) {
    for (uint32_t position = 0, index; position < count; position++) {
        uint32_t child = record_find_bytes(store, children[position]);
        if (children[position] & POS_BYTES && !child) return fail_stale();
        if (children[position] & POS_BYTES && RECORD(store, child)->borrowers == UINT16_MAX)
            return fail(POS_FULL, "%u objects already share these bytes, which is the limit", UINT16_MAX);
        pos_status status = link_add(store, children[position], id_of(store, slot), position, &index);
        if (status) return status;
        if (child) record_settle(store, child);
    }
    RECORD(store, slot)->child_count = (uint32_t)count;
    return POS_OK;
}

static pos_status start_draft(store_view *draft, uint64_t size, unsigned flags, const pos_id *children,
                              size_t count) {
    pos_store *store = draft->store;
    uint32_t slot;
    pos_status status = room_make(store, size, flags, &slot, &draft->target.extent);
    if (status) return status;
    draft->public.id = id_of(store, slot);
    draft->public.size = draft->target.size = size;
    draft->place = draft->target.extent.offset;
    draft->target.trims_at_start = store->header->trims;
    draft->pinned = !mark_take(store, slot, USE_CALL_PIN);
    list_draft(draft);
    status = link_children(store, slot, children, count);
    store_leave(store);
    int error = status || in_memory(draft->place) ? 0 : -spill_write(store, draft->public.id, NULL, 0, size);
    return error ? spill_fail(store, error, size) : status;
}

pos_status pos_create(pos_store *store, uint64_t size, unsigned flags, const pos_id *children,
                      size_t child_count, pos_view **created) {
    if (!size || size > OBJECT_SIZE_MAX) return fail(POS_INVALID, "an object cannot have %lu bytes", size);
    if (child_count >= store->label.slot_limit)
        return fail(POS_INVALID, "an object cannot contain %zu Refs: the limit is %u", child_count,
                    store->label.slot_limit - 1);
    for (size_t i = 0; i < child_count; i++) {
        if (children[i] <= 0) return fail(POS_INVALID, "child %zu is not an object's id", i);
        if (children[i] & POS_BYTES && !format_allows_borrowing(store))
            return fail(POS_INVALID,
                        "this value shares bytes with another, which a store made before 0.2 cannot hold: "
                        "make the store anew, or load the value without store= and put its Ref there");
    }
    store_view *draft;
    pos_status status = view_new(store, &draft);
    if (status) return status;
    if ((status = start_draft(draft, size, flags, children, child_count))) pos_view_close(&draft->public);
    else *created = &draft->public;
    return status;
}

/* For when the system refuses memory that the store had counted on. Nobody has its address yet. */
static pos_status move_to_disk(store_view *draft) {
    pos_store *store = draft->store;
    uint32_t slot = slot_of(draft->public.id);
    pos_status status = store_enter(store);
    if (status) return status;
    COMMIT(RECORD(store, slot)->may_have_file, true);
    store->ceiling_measured_ms = 0;
    store_leave(store);

    int error = -spill_write(store, draft->public.id, BYTES_AT(store, draft->place), draft->target.written,
                             draft->public.size);
    if (error) return spill_fail(store, error, draft->public.size);
    if ((status = store_enter(store))) return status;
    record_move(store, slot, draft->place = PLACE_DISK);
    store_leave(store);
    pos_trim(store); /* what we did get of that memory is better left for the index */
    return POS_OK;
}

static pos_status write_to_disk(store_view *draft, const copy_pieces *pieces) {
    if (!pieces->count) return POS_OK;
    int fd = spill_open(draft->store, draft->public.id, O_WRONLY), error = fd < 0 ? -fd : 0;
    for (size_t i = 0; !error && i < pieces->count; i++)
        error = os_write(fd, pieces->sources[i], pieces->sizes[i], pieces->offsets[i]);
    int late_error = fd < 0 ? 0 : os_close(fd);
    return error || late_error ? spill_fail(draft->store, error ? error : late_error, draft->public.size)
                               : POS_OK;
}

static pos_status fill(store_view *draft, const copy_pieces *pieces, uint64_t end) {
    if (in_memory(draft->place) && copy_fill(draft->store, &draft->target, pieces, end)) return POS_OK;
    pos_status status = in_memory(draft->place) ? move_to_disk(draft) : POS_OK;
    return status ? status : write_to_disk(draft, pieces);
}

static pos_status write_pieces(store_view *draft, const copy_pieces *pieces) {
    if (draft->draft != DRAFT_OPEN) return fail_closed();
    uint64_t end = 0, size = draft->public.size;
    for (size_t i = 0; i < pieces->count; end = pieces->offsets[i] + pieces->sizes[i], i++)
        if (pieces->offsets[i] < end || pieces->offsets[i] > size ||
            pieces->sizes[i] > size - pieces->offsets[i])
            return fail(
                POS_INVALID,
                "%lu bytes at offset %lu overlap the buffer before them or the end of a draft of %lu bytes",
                pieces->sizes[i], pieces->offsets[i], size);
    if (!draft->copy) return fill(draft, pieces, end);
    for (size_t i = 0; i < pieces->count; i++)
        memmove((char *)draft->copy + pieces->offsets[i], pieces->sources[i], pieces->sizes[i]);
    return POS_OK;
}

pos_status pos_write(pos_view *view, const uint64_t *offsets, char *const *sources, const uint64_t *sizes,
                     size_t count) {
    store_view *draft = (store_view *)view;
    if (!lock_if_open(draft)) return fail_closed();
    pos_status status = write_pieces(draft, &(copy_pieces){offsets, sources, sizes, count});
    pthread_mutex_unlock(&draft->writing);
    return status;
}

/* One call is several times faster than the caller's fault on each. */
static void populate_small_pages(store_view *draft) {
    if (in_memory(draft->place) &&
        (draft->store->huge_pages_refused || !backing_uses_huge_pages(draft->store)))
        os_populate(draft->public.data, draft->public.size);
}

static pos_status expose(store_view *draft, bool guarded) {
    if (draft->draft != DRAFT_OPEN) return fail_closed();
    if (draft->mapping.start || draft->copy) return POS_OK;
    pos_status status = fill(draft, &NO_PIECES, draft->public.size);
    if (status) return status;
    if (!guarded && in_memory(draft->place)) {
        draft->public.data = BYTES_AT(draft->store, draft->place);
        return POS_OK;
    }
    /* Under the gate, so that a fork finds the mapping if it inherits it. */
    pthread_mutex_lock(&draft->store->gate);
    draft->writes_through = draft->public.size > POS_SMALL_MAX && view_map(draft, true);
    if (draft->writes_through) view_keep_pin(draft);
    pthread_mutex_unlock(&draft->store->gate);
    if (!draft->writes_through) return view_copy(draft);
    populate_small_pages(draft);
    return POS_OK;
}

static pos_status expose_locked(pos_view *view, bool guarded) {
    store_view *draft = (store_view *)view;
    if (!lock_if_open(draft)) return fail_closed();
    pos_status status = expose(draft, guarded);
    pthread_mutex_unlock(&draft->writing);
    return status;
}

pos_status pos_expose(pos_view *view) { return expose_locked(view, true); }

pos_status pos_lend(pos_view *view) { return expose_locked(view, false); }

/* Completes the object's bytes, and cuts off every way to change them. */
static pos_status freeze(store_view *draft) {
    uint64_t start = 0, size = draft->public.size;
    char *copy = draft->copy;
    pos_status status = fill(draft, &(copy_pieces){&start, &copy, &size, copy != NULL}, size);
    if (status) return status;
    if (!view_make_private(draft)) return fail_system(ENOMEM, "seal a draft");
    draft->draft = DRAFT_FROZEN;
    return POS_OK;
}

/* Needs the lock. Sets *name to the entry that publish will bind, or to 0. */
static pos_status prepare_name(pos_store *store, const pos_naming *naming, uint32_t *name) {
    *name = 0;
    pos_status status = naming ? name_find_or_add(store, naming->name, name) : POS_OK;
    if (status || !naming || naming->replace || !NAME(store, *name)->object) return status;
    return fail(POS_NAME_TAKEN, "an object is already named '%s': pass replace=True, or delete it first",
                naming->name);
}

/* Needs the lock, and cannot fail. */
static pos_id publish(pos_store *store, uint32_t slot, const pos_naming *naming, uint32_t name) {
    RECORD(store, slot)->version = naming ? naming->version : 0;
    record_leave_draft(store, slot, STATE_SEALED);
    mark_take(store, slot, USE_HOLD);
    if (name) name_bind(store, name, slot);
    return id_of(store, slot);
}

static void note_backed(store_view *draft) {
    pos_store *store = draft->store;
    if (!in_memory(draft->place) || in_slab(store, draft->place)) return;
    uint64_t end = draft->place + draft->public.size;
    /* The rest of the last huge page is not ours, so a trim may have taken it since. */
    if (draft->target.collapsed_end && store->header->trims == draft->target.trims_at_start)
        end = ROUND_UP(end, HUGE_PAGE);
    heap_note_backed(store, HEAP_PAGES, draft->place, end - draft->place);
}

static pos_id seal(store_view *draft, const pos_naming *naming) {
    pos_store *store = draft->store;
    pos_status status = draft->draft == DRAFT_NONE ? fail_closed()
                        : naming                   ? name_validate(naming->name)
                                                   : POS_OK;
    if (!status && draft->draft == DRAFT_OPEN) status = freeze(draft);
    if (status || (status = store_enter(store))) return status;
    uint32_t slot = slot_of(draft->public.id), name;
    if (!(status = prepare_name(store, naming, &name))) {
        note_backed(draft);
        publish(store, slot, naming, name);
        unlist_draft(draft);
        if (!(draft->pinned = draft->mapping.start != NULL)) mark_drop(store, slot, draft->pin);
    }
    store_leave(store);
    return status ? status : draft->public.id;
}

pos_id pos_seal(pos_view *view, const pos_naming *naming) {
    store_view *draft = (store_view *)view;
    if (!lock_if_open(draft)) return fail_closed();
    pos_id result = seal(draft, naming);
    pthread_mutex_unlock(&draft->writing);
    return result;
}

void pos_discard(pos_view *view) {
    store_view *draft = (store_view *)view;
    if (!view || !lock_if_open(draft)) return;
    if (draft->draft != DRAFT_NONE) {
        /* Its memory may go to another object only once our mapping no longer shows it. */
        bool detached =
            !draft->mapping.start || os_map(draft->mapping.start, draft->mapping.size, false, -1, 0);
        pthread_mutex_lock(&draft->store->gate);
        unlist_draft(draft);
        pthread_mutex_unlock(&draft->store->gate);
        if (detached) view_unpin(draft);
    }
    pthread_mutex_unlock(&draft->writing);
}

void pos_view_close(pos_view *view) {
    pos_discard(view);
    if (view) view_free((store_view *)view);
}

/* An allocation is never sealed. It ends at once, and lives on as bytes that are pinned or borrowed. */
static bool turn_into_allocation(store_view *draft, bool zeroed) {
    pos_store *store = draft->store;
    uint64_t size = draft->public.size;
    if (!zeroed) draft->target.extent.dirty_size = 0;
    if (!copy_fill(store, &draft->target, &NO_PIECES, size) || store_enter(store)) return false;
    note_backed(draft);
    record_end(store, slot_of(draft->public.id));
    store_leave(store);
    /* Mapped twice, the pages would count twice in the process's resident size. */
    os_drop_pages(BYTES_AT(store, draft->place), size);

    pthread_mutex_lock(&store->gate);
    if ((draft->writes_through = view_map(draft, true))) {
        view_keep_pin(draft);
        view_index(draft);
    }
    if ((draft->is_allocation = draft->is_indexed)) draft->draft = DRAFT_ALLOCATED;
    pthread_mutex_unlock(&store->gate);
    if (draft->is_allocation) populate_small_pages(draft);
    return draft->is_allocation;
}

void *pos_allocate(pos_store *store, uint64_t size, int zeroed) {
    pos_view *draft;
    if (size <= POS_SMALL_MAX || !format_allows_borrowing(store) || !view_may_map() ||
        pos_create(store, size, ROOM_IF_FREE, NULL, 0, &draft))
        return NULL;
    if (turn_into_allocation((store_view *)draft, zeroed)) return draft->data;
    pos_view_close(draft);
    return NULL;
}

int pos_free(pos_store *store, void *data) {
    if ((uintptr_t)data % store->label.page_size) return false;
    pthread_mutex_lock(&store->gate);
    store_view *view = view_around(store, data, 1);
    bool is_ours = view && view->is_allocation && view->public.data == data;
    if (is_ours && view->draft != DRAFT_NONE) unlist_draft(view);
    pthread_mutex_unlock(&store->gate);
    if (is_ours) view_free(view);
    return is_ours;
}

static uint64_t sum_of(const uint64_t *sizes, size_t count) {
    uint64_t sum = 0;
    while (count) sum += sizes[--count];
    return sum;
}

static bool fits_a_slab(uint64_t size) { return size && size <= POS_SMALL_MAX; }

/* Needs the lock, and no draft. Returns 0 if room must be made first. */
static pos_id put_small(pos_store *store, char *const *parts, const uint64_t *sizes, uint64_t size,
                        const pos_naming *naming, bool must_be_quick) {
    uint32_t name, slot = 0;
    heap_extent extent;
    pos_id result = prepare_name(store, naming, &name);
    uint32_t replaced = name_slot(store, name);
    if (!result && (!must_be_quick || !replaced || record_ends_quickly(store, replaced)))
        result = room_try(store, size, 0, &slot, &extent);
    if (slot) {
        for (uint64_t done = 0; done < size; done += *sizes++, parts++)
            if (*sizes) memcpy(BYTES_AT(store, extent.offset + done), *parts, *sizes);
        result = publish(store, slot, naming, name);
    }
    if (name) name_settle(store, name);
    return result;
}

static pos_id put_through_draft(pos_store *store, char *const *parts, const uint64_t *sizes, size_t count,
                                const pos_naming *naming) {
    uint64_t size = 0, *offsets = calloc(count + 1, sizeof *offsets);
    if (!offsets) return fail_system(ENOMEM, "store an object");
    for (size_t i = 0; i < count; size += sizes[i++]) offsets[i] = size;
    pos_view *draft = NULL;
    pos_id result = pos_create(store, size, 0, NULL, 0, &draft);
    if (!result) result = write_pieces((store_view *)draft, &(copy_pieces){offsets, parts, sizes, count});
    if (!result) result = seal((store_view *)draft, naming);
    pos_view_close(draft);
    free(offsets);
    return result;
}

pos_id pos_put_parts(pos_store *store, char *const *parts, const uint64_t *sizes, size_t count,
                     const pos_naming *naming) {
    uint64_t size = sum_of(sizes, count);
    pos_id result = naming ? name_validate(naming->name) : POS_OK;
    if (!result && fits_a_slab(size) && !(result = store_enter(store))) {
        result = put_small(store, parts, sizes, size, naming, false);
        store_leave(store);
    }
    return result ? result : put_through_draft(store, parts, sizes, count, naming);
}

pos_id pos_try_put_parts(pos_store *store, char *const *parts, const uint64_t *sizes, size_t count,
                         const pos_naming *naming) {
    uint64_t size = sum_of(sizes, count);
    pos_id result = naming ? name_validate(naming->name) : POS_OK;
    if (!result && fits_a_slab(size) && store_try_enter(store))
        result = store_leave_at_once(store, put_small(store, parts, sizes, size, naming, true));
    return result ? result : POS_SLOW;
}

pos_id pos_put(pos_store *store, const char *head, uint64_t head_size, const char *body, uint64_t body_size,
               const pos_naming *naming) {
    return pos_put_parts(store, (char *[]){(char *)head, (char *)body}, (uint64_t[]){head_size, body_size}, 2,
                         naming);
}
