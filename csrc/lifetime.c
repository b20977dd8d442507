/* The public calls that keep objects alive and end them. */
#include "store.h"

static pos_id redeem(pos_store *store, pos_id id, pos_id ticket) {
    uint32_t slot = record_find_bytes(store, id), index = slot_of(ticket);
    pos_status status = slot ? mark_take(store, slot, USE_HOLD) : fail_stale();
    if (!status && index && index < COUNT(store, TABLE_LINKS)) {
        const shared_link *link = LINK(store, index);
        if (link->target == id && !link->parent && make_id(link->generation, index) == ticket) {
            link_remove(store, index);
            record_settle(store, slot);
        }
    }
    return status ? status : id;
}

pos_id pos_redeem(pos_store *store, pos_id id, pos_id ticket) {
    pos_id result = store_enter(store);
    if (result) return result;
    result = redeem(store, id, ticket);
    store_leave(store);
    return result;
}

pos_id pos_try_redeem(pos_store *store, pos_id id, pos_id ticket) {
    return store_try_enter(store) ? store_leave_at_once(store, redeem(store, id, ticket)) : POS_SLOW;
}

pos_id pos_hold(pos_store *store, pos_id id) { return pos_redeem(store, id, 0); }

static bool could_be_held(pos_store *store, pos_id id) {
    return id > 0 && slot_of(id) < store->label.slot_limit;
}

void pos_release(pos_store *store, pos_id id) {
    if (!could_be_held(store, id)) return;
    store_drop_mark(store, slot_of(id), USE_HOLD);
    store_release(store);
}

pos_status pos_try_release(pos_store *store, pos_id id) {
    if (!could_be_held(store, id)) return POS_OK;
    /* The last reference leaves the store. */
    if (store->references == 1 || !store_try_drop_hold(store, slot_of(id))) return POS_SLOW;
    store_release(store);
    return POS_OK;
}

static pos_id add_ticket(pos_store *store, pos_id id, uint32_t pipe) {
    uint32_t slot = record_find(store, id), index;
    pos_status status = slot ? link_add(store, id, 0, pipe, &index) : fail_stale();
    if (!slot || status) return status;
    record_settle(store, slot);
    return make_id(LINK(store, index)->generation, index);
}

pos_id pos_ticket_for_pipe(pos_store *store, pos_id id, uint32_t inode) {
    pos_id result = store_enter(store);
    if (result) return result;
    result = add_ticket(store, id, inode);
    store_leave(store);
    return result;
}

pos_id pos_ticket(pos_store *store, pos_id id) { return pos_ticket_for_pipe(store, id, 0); }

pos_id pos_try_ticket(pos_store *store, pos_id id) {
    return store_try_enter(store) ? store_leave_at_once(store, add_ticket(store, id, 0)) : POS_SLOW;
}

pos_status pos_delete(pos_store *store, pos_id id) {
    pos_status status = store_enter(store);
    if (status) return status;
    uint32_t slot = record_find(store, id);
    if (slot) record_end(store, slot);
    store_leave(store);
    return slot ? POS_OK : fail_stale();
}

static pos_status change_named(pos_store *store, const char *name,
                               void (*change)(pos_store *, uint32_t slot)) {
    pos_status status = name_validate(name);
    if (status || (status = store_enter(store))) return status;
    uint32_t slot = name_slot(store, name_find(store, name));
    if (slot) change(store, slot);
    store_leave(store);
    return slot ? POS_OK : fail_unnamed(name);
}

pos_status pos_delete_named(pos_store *store, const char *name) {
    return change_named(store, name, record_end);
}

static void remove_name(pos_store *store, uint32_t slot) {
    name_unbind(store, RECORD(store, slot)->name);
    record_settle(store, slot);
}

pos_status pos_remove_name(pos_store *store, const char *name) {
    return change_named(store, name, remove_name);
}

int pos_is_destroyed(pos_store *store) { return store->header->destroyed != 0; }

pos_status pos_destroy(pos_store *store) {
    pos_status status = store_enter_to_tidy(store, PATIENCE_SECONDS);
    if (status) return status;
    COMMIT(store->header->destroyed, true);
    process_reap_some(store, PROCESS_LIMIT);
    for (uint32_t slot = 1; slot < COUNT(store, TABLE_RECORDS); slot++)
        if (RECORD(store, slot)->state == STATE_SEALED) record_end(store, slot);
    store_leave(store);
    return POS_OK;
}
