/* The public calls that only look. */
#include "store.h"

static void describe(pos_store *store, uint32_t slot, pos_object_info *info) {
    const shared_record *record = RECORD(store, slot);
    *info = (pos_object_info){
        .id = id_of(store, slot),
        .size = record->size,
        .holders = record->holders,
        .viewers = record->pinners,
        .tickets = record->tickets,
        .parents = (record->state == STATE_ENDED ? 0 : record->parents) + record->borrowers,
        .children = record->child_count,
        .is_draft = record->state == STATE_DRAFT,
        .is_ended = record->state == STATE_ENDED,
        .is_spilled = record->place == PLACE_DISK,
        .is_mutable = record->kind != KIND_FIXED,
    };
    if (record->name) memcpy(info->name, NAME(store, record->name)->text, POS_NAME_MAX);
}

pos_status inspect_spill_file(pos_store *store, pos_id id, uint64_t size) {
    if (!spill_verify(store, id, size)) return POS_OK;
    /* A delete may have removed it meanwhile. */
    pos_status status = store_enter(store);
    if (status) return status;
    bool is_there = record_find_bytes(store, id);
    store_leave(store);
    return is_there ? spill_verify(store, id, size) : fail_stale();
}

pos_status pos_describe(pos_store *store, pos_id id, pos_object_info *info) {
    pos_status status = store_enter(store);
    if (status) return status;
    uint32_t slot = record_find_bytes(store, id);
    if (slot) describe(store, slot, info);
    store_leave(store);
    if (!slot) return fail_stale();
    status = info->is_spilled ? inspect_spill_file(store, id, info->size) : POS_OK;
    return status == POS_BROKEN ? POS_NOT_FOUND : status;
}

int pos_list(pos_store *store, uint32_t *cursor, pos_object_info *infos, int capacity) {
    pos_status status = store_enter(store);
    if (status) return status;
    if (!*cursor) process_reap_some(store, PROCESS_LIMIT);
    int count = 0;
    for (; *cursor < COUNT(store, TABLE_RECORDS) && count < capacity; ++*cursor)
        if (RECORD(store, *cursor)->state != STATE_FREE && RECORD(store, *cursor)->place != PLACE_NONE)
            describe(store, *cursor, &infos[count++]);
    store_leave(store);
    return count;
}

int pos_list_names(pos_store *store, uint32_t *cursor, char *buffer, int buffer_size) {
    pos_status status = store_enter(store);
    if (status) return status;
    int length = 0;
    for (; *cursor < COUNT(store, TABLE_NAMES) && length + POS_NAME_MAX < buffer_size; ++*cursor) {
        const shared_name *name = NAME(store, *cursor);
        if (!name->object) continue;
        size_t size = strnlen(name->text, POS_NAME_MAX) + 1;
        memcpy(buffer + length, name->text, size);
        length += (int)size;
    }
    store_leave(store);
    return length;
}

int pos_children(pos_store *store, pos_id id, pos_id *children, int capacity) {
    pos_status status = store_enter(store);
    if (status) return status;
    uint32_t slot = record_find(store, id);
    const shared_record *record = RECORD(store, slot);
    int count = !slot ? fail_stale() : record->kind == KIND_QUEUE ? 0 : (int)record->child_count;
    if (count > 0 && count <= capacity)
        for (uint32_t index = record->first_child; index; index = LINK(store, index)->next)
            children[LINK(store, index)->position] = LINK(store, index)->target;
    store_leave(store);
    return count;
}

int pos_holder_pids(pos_store *store, pos_id id, int32_t *pids, int capacity) {
    pos_status status = store_enter(store);
    if (status) return status;
    uint32_t slot = record_find_any(store, id);
    int count = slot ? 0 : fail_stale();
    for (uint32_t process = 1; slot && process < COUNT(store, TABLE_PROCESSES) && count < capacity;
         process++) {
        if (slot / 64 >= PROCESS(store, process)->mark_bytes / sizeof(shared_marks)) continue;
        const shared_marks *marks = &process_marks(store, process)[slot / 64];
        if ((marks->bits[MARK_HOLD] | marks->bits[MARK_PIN]) >> slot % 64 & 1)
            pids[count++] = PROCESS(store, process)->pid;
    }
    store_leave(store);
    return count;
}

pos_status pos_get_stats(pos_store *store, pos_stats *stats) {
    pos_status status = store_enter(store);
    if (status) return status;
    /* The figures should not count the dead, nor memory that their end is about to release. */
    process_reap_some(store, PROCESS_LIMIT);
    store_leave(store);
    if ((status = store_enter(store))) return status;
    const shared_derived *derived = DERIVED(store);
    *stats = (pos_stats){
        .objects = derived->tallies[TALLY_SEALED].objects,
        .names = derived->names,
        .processes = derived->processes,
        .used_bytes = heap_used_bytes(store),
        .warm_bytes = heap_warm_bytes(store),
        .warm_limit = store_warm_limit(store),
        .capacity = store->label.identity.capacity,
        .spilled_objects = derived->tallies[TALLY_SPILLED].objects,
        .spilled_bytes = derived->tallies[TALLY_SPILLED].bytes,
        .tickets = derived->tickets,
        .stranded_objects = derived->tallies[TALLY_STRANDED].objects,
        .stranded_bytes = derived->tallies[TALLY_STRANDED].bytes,
        .recoveries = store->header->recoveries,
    };
    store_leave(store);
    return POS_OK;
}

int64_t pos_session(pos_store *store) {
    pos_status status = store_enter(store);
    if (status) return status;
    int64_t session = (int64_t)store->pid << 32 | store->session.number;
    store_leave(store);
    return session;
}

int pos_session_alive(pos_store *store, int64_t session) {
    return !session_is_dead(store, (uint32_t)session, (int)(session >> 32));
}
