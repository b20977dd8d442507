/* The public calls that wait for names. All waiters sleep on one counter of name events. */
#include "store.h"

#define NAP_SECONDS 0.05 /* bounds the cost of a wake-up lost with a killed process */

/* Runs inside the lock. Returns the call's result, or sets how many events could change its answer. */
typedef pos_id (*attempt_function)(pos_store *store, void *request, uint32_t *events_needed);

static pos_id wait_for(pos_store *store, attempt_function attempt, void *request, double timeout) {
    shared_header *header = store->header;
    double deadline = timeout > 0 ? os_now_seconds() + timeout : 0;
    for (;;) {
        pos_status status = store_enter(store);
        if (status) return status;
        uint32_t needed = 0;
        pos_id result = attempt(store, request, &needed);
        double left = !needed || timeout == 0 ? 0 : timeout < 0 ? NAP_SECONDS : deadline - os_now_seconds();
        uint32_t start = header->name_events;
        if (left > 0) header->has_name_waiters = true;
        store_leave(store);
        if (!(left > 0)) return result;

        /* Only the first event wakes us; a wait for many names must not look them all up after each. */
        double nap_end = os_now_seconds() + MIN(left, NAP_SECONDS);
        for (uint32_t now;
             (now = header->name_events) - start < needed && (left = nap_end - os_now_seconds()) > 0;)
            os_futex_wait(&header->name_events, now, now == start ? left : MIN(left, 0.0005));
    }
}

typedef struct {
    const char *name;
    uint64_t version;
    uint64_t *size;
} name_request;

static pos_id hold_found(pos_store *store, uint32_t slot, uint64_t *size) {
    pos_status status = mark_take(store, slot, USE_HOLD);
    *size = RECORD(store, slot)->size;
    return status ? status : id_of(store, slot);
}

static pos_id attempt_find(pos_store *store, void *argument, uint32_t *events_needed) {
    const name_request *request = argument;
    uint32_t slot = name_slot(store, name_find(store, request->name));
    if (slot) return hold_found(store, slot, request->size);
    *events_needed = 1;
    return POS_TIMEOUT;
}

pos_id pos_find(pos_store *store, const char *name, double timeout_seconds, uint64_t *size) {
    pos_id result = name_validate(name);
    if (!result) result = wait_for(store, attempt_find, &(name_request){name, 0, size}, timeout_seconds);
    if (result != POS_TIMEOUT) return result;
    return timeout_seconds == 0
               ? fail_unnamed(name)
               : fail(POS_TIMEOUT, "no object was named '%s' within %g s", name, timeout_seconds);
}

pos_id pos_try_find(pos_store *store, const char *name, uint64_t *size) {
    pos_status status = name_validate(name);
    if (status || !store_try_enter(store)) return status ? status : POS_SLOW;
    uint32_t slot = name_slot(store, name_find(store, name));
    return store_leave_at_once(store, slot ? hold_found(store, slot, size) : fail_unnamed(name));
}

static pos_id attempt_claim(pos_store *store, void *argument, uint32_t *events_needed) {
    const name_request *request = argument;
    uint32_t name = name_find(store, request->name), slot = name_slot(store, name);
    if (slot && RECORD(store, slot)->version == request->version)
        return hold_found(store, slot, request->size);
    uint32_t claimant = name ? NAME(store, name)->claimant : 0;
    if (claimant && !process_reap(store, claimant)) {
        *events_needed = 1;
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
    pos_status status = name_validate(name);
    return status ? status
                  : wait_for(store, attempt_claim, &(name_request){name, version, size}, timeout_seconds);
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

static pos_id attempt_many(pos_store *store, void *argument, uint32_t *events_needed) {
    const many_request *request = argument;
    size_t found = 0;
    for (size_t i = 0; i < request->count; i++)
        found += (size_t)(request->present[i] = name_slot(store, name_find(store, request->names[i])) != 0);
    if (found >= request->wanted) return POS_OK;
    *events_needed = (uint32_t)MIN(request->wanted - found, INT32_MAX);
    return fail(POS_TIMEOUT, "only %zu of the %zu names wanted exist", found, request->wanted);
}

pos_status pos_wait(pos_store *store, char *const *names, size_t count, size_t wanted, double timeout_seconds,
                    char *present) {
    return (pos_status)wait_for(store, attempt_many, &(many_request){names, count, wanted, present},
                                timeout_seconds);
}
