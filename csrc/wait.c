/* The public calls that wait for names. */
#include "store.h"

#define POLL_SECONDS 0.0005

/* Runs inside the lock, and returns the call's result. With a `watch`, POS_TIMEOUT fills that in. */
typedef pos_id (*attempt_function)(pos_store *store, void *request, name_watch *watch);

static pos_id wait_for(pos_store *store, attempt_function attempt, void *request, double timeout) {
    _Atomic uint32_t *events = &store->header->name_events;
    double now = timeout ? os_now_seconds() : 0, deadline = now + timeout;
    for (;; now = os_now_seconds()) {
        pos_status status = store_enter(store);
        if (status) return status;
        name_watch watch = {.needed = 1};
        pos_id result = attempt(store, request, timeout < 0 || now < deadline ? &watch : NULL);
        uint32_t start = *events;
        store_leave(store);
        if (!watch.word) return result;

        double nap_end = timeout < 0 ? now + NAP_SECONDS : MIN(now + NAP_SECONDS, deadline);
        bool woken = os_futex_wait_bits(watch.word, watch.seen, watch.bits, nap_end);
        /* Python waits in short slices, and a last look in each would double the visits to the lock. */
        if (!woken && timeout > 0 && os_now_seconds() >= deadline) return result;
        if (!woken || watch.needed == 1) continue;
        /* A wait for many names must not look them all up after each one. */
        for (uint32_t count; (count = *events) - start < watch.needed && (now = os_now_seconds()) < nap_end;)
            os_futex_wait(events, count, MIN(nap_end - now, POLL_SECONDS));
    }
}

typedef struct {
    const char *name;
    uint64_t version;
    uint64_t *size;
    pos_id after;    /* an object that does not count */
    pos_id lost;     /* an object whose spill file is gone */
    bool is_spilled; /* the one found */
} name_request;

static pos_id hold_found(pos_store *store, uint32_t slot, uint64_t *size) {
    pos_status status = mark_take(store, slot, USE_HOLD);
    *size = RECORD(store, slot)->size;
    return status ? status : id_of(store, slot);
}

static pos_id attempt_find(pos_store *store, void *argument, name_watch *watch) {
    const name_request *request = argument;
    uint32_t slot = name_slot(store, name_find(store, request->name));
    if (slot && id_of(store, slot) != request->after) return hold_found(store, slot, request->size);
    if (watch) wake_watch(store, request->name, false, watch);
    return POS_TIMEOUT;
}

pos_id pos_find_after(pos_store *store, const char *name, pos_id after, double timeout_seconds,
                      uint64_t *size) {
    name_request request = {.name = name, .size = size, .after = after};
    pos_id result = name_validate(name);
    if (!result) result = wait_for(store, attempt_find, &request, timeout_seconds);
    if (result != POS_TIMEOUT) return result;
    if (after) return fail(POS_TIMEOUT, "no other object was named '%s' within %g s", name, timeout_seconds);
    return timeout_seconds == 0
               ? fail_unnamed(name)
               : fail(POS_TIMEOUT, "no object was named '%s' within %g s", name, timeout_seconds);
}

pos_id pos_find(pos_store *store, const char *name, double timeout_seconds, uint64_t *size) {
    return pos_find_after(store, name, 0, timeout_seconds, size);
}

pos_id pos_try_find(pos_store *store, const char *name, uint64_t *size) {
    pos_status status = name_validate(name);
    if (status || !store_try_enter(store)) return status ? status : POS_SLOW;
    uint32_t slot = name_slot(store, name_find(store, name));
    return store_leave_at_once(store, slot ? hold_found(store, slot, size) : fail_unnamed(name));
}

static pos_id attempt_claim(pos_store *store, void *argument, name_watch *watch) {
    name_request *request = argument;
    uint32_t lost = record_find(store, request->lost);
    if (lost) record_end(store, lost);
    uint32_t name = name_find(store, request->name), slot = name_slot(store, name);
    if (slot && RECORD(store, slot)->version == request->version) {
        request->is_spilled = RECORD(store, slot)->place == PLACE_DISK;
        return hold_found(store, slot, request->size);
    }
    uint32_t claimant = name ? NAME(store, name)->claimant : 0;
    if (claimant && !process_reap(store, claimant)) {
        if (watch) wake_watch(store, request->name, false, watch);
        return fail(POS_TIMEOUT, "process %d is still loading '%s'", PROCESS(store, claimant)->pid,
                    request->name);
    }
    pos_status status = name_find_or_add(store, request->name, &name);
    if (status) return status;
    PROCESS(store, store->session.process)->has_claimed = true;
    COMMIT(NAME(store, name)->claimant, store->session.process);
    return 0;
}

pos_id pos_claim(pos_store *store, const char *name, uint64_t version, double timeout_seconds,
                 uint64_t *size) {
    name_request request = {.name = name, .version = version, .size = size};
    pos_id result = name_validate(name);
    if (result) return result;
    while ((result = wait_for(store, attempt_claim, &request, timeout_seconds)) > 0 && request.is_spilled &&
           spill_verify(store, result, *size))
        pos_release(store, request.lost = result);
    return result;
}

pos_status pos_unclaim(pos_store *store, const char *text) {
    pos_status status = name_validate(text);
    if (status || (status = store_enter_to_tidy(store, PATIENCE_SECONDS))) return status;
    uint32_t name = name_find(store, text);
    if (name && NAME(store, name)->claimant == store->session.process) name_unclaim(store, name);
    store_leave(store);
    return POS_OK;
}

typedef struct {
    char *const *names;
    size_t count, wanted;
    char *present;
} many_request;

static pos_id attempt_many(pos_store *store, void *argument, name_watch *watch) {
    const many_request *request = argument;
    size_t found = 0;
    for (size_t i = 0; i < request->count; i++)
        found += (size_t)(request->present[i] = name_slot(store, name_find(store, request->names[i])) != 0);
    if (found >= request->wanted) return POS_OK;
    for (size_t i = 0; watch && i < request->count; i++)
        if (!request->present[i]) wake_watch(store, request->names[i], request->count > 1, watch);
    if (watch) watch->needed = (uint32_t)MIN(request->wanted - found, INT32_MAX);
    return fail(POS_TIMEOUT, "only %zu of the %zu names wanted exist", found, request->wanted);
}

pos_status pos_wait(pos_store *store, char *const *names, size_t count, size_t wanted, double timeout_seconds,
                    char *present) {
    return (pos_status)wait_for(store, attempt_many, &(many_request){names, count, wanted, present},
                                timeout_seconds);
}
