/* Finds out whether memory that is about to be stored is in the store already, so that the new object can
 * borrow it. A wrong yes would store other bytes than the caller has, so every doubt is a no. */
#include "store.h"

/* Below the count's limit by more than can race past this test, which is made outside the lock. */
#define BORROWERS_MAX (UINT16_MAX - 2 * PROCESS_LIMIT)
#define COMPARE_STEP 4096

int pos_locate(pos_store *store, const void *data, uint64_t size, pos_range *range) {
    pthread_mutex_lock(&store->gate);
    const store_view *view = view_around(store, data, size);
    if (view)
        *range = (pos_range){view->public.id | POS_BYTES, view->public.size,
                             (uint64_t)((const char *)data - (const char *)view->public.data)};
    pthread_mutex_unlock(&store->gate);
    return view != NULL;
}

static bool equals_home(store_view *view, const char *start, const char *end) {
    char stored[COMPARE_STEP];
    for (uint64_t size; start < end; start += size) {
        size = MIN((uint64_t)(end - start), sizeof stored);
        if (view_read(view, (uint64_t)(start - (char *)view->public.data), stored, size) ||
            memcmp(stored, start, size))
            return false;
    }
    return true;
}

static bool has_room_for_a_borrower(store_view *view) {
    pos_store *store = view->store;
    if (store_enter(store)) return false;
    bool has_room = RECORD(store, slot_of(view->public.id))->borrowers < BORROWERS_MAX;
    store_leave(store);
    return has_room;
}

int pos_may_borrow(pos_store *store, const void *data, uint64_t size) {
    if (!format_allows_borrowing(store)) return false;
    uint64_t page = store->label.page_size;
    const char *start = data, *end = start + size;
    const char *outer_start = (char *)ROUND_DOWN((uintptr_t)start, page),
               *outer_end = (char *)ROUND_UP((uintptr_t)end, page);
    const char *inner_start = (char *)ROUND_UP((uintptr_t)start, page),
               *inner_end = (char *)ROUND_DOWN((uintptr_t)end, page);
    pthread_mutex_lock(&store->gate);
    store_view *view = view_around(store, data, size);
    /* An allocation that still writes to its home has no other bytes than the home's. */
    bool is_whole =
        view && (view->writes_through
                     ? draft_detach(view)
                     : pagemap_is_unwritten(store, outer_start, (uint64_t)(outer_end - outer_start)));
    /* The pages at both ends are shared with its neighbours, which may be all that was written. */
    bool is_whole_inside = !is_whole && view && !view->writes_through && inner_start < inner_end &&
                           pagemap_is_unwritten(store, inner_start, (uint64_t)(inner_end - inner_start));
    pthread_mutex_unlock(&store->gate);
    if (is_whole_inside)
        is_whole = equals_home(view, start, inner_start) && equals_home(view, inner_end, end);
    /* A mapping outlives its spill file, which another program may have removed. */
    if (is_whole && !in_memory(view->place))
        is_whole = !spill_verify(store, view->public.id, view->public.size);
    return is_whole && has_room_for_a_borrower(view);
}
