/* The table of processes, and their marks: one bit for each record that a process holds or pins.
 * How many Refs and views stand behind a bit is the process's own business, so fork copies it. */
#include "store.h"

shared_marks *process_marks(pos_store *store, uint32_t process) {
    return (shared_marks *)BYTES_AT(store, store->plan.marks_offset + process * store->plan.marks_stride);
}

uint16_t *mark_count(shared_record *record, mark_kind kind) {
    return kind == MARK_HOLD ? &record->holders : &record->pinners;
}

pos_status mark_reserve(pos_store *store, uint32_t process, uint32_t slot) {
    uint32_t *backed = &PROCESS(store, process)->mark_bytes,
             needed = (slot / 64 + 1) * (uint32_t)sizeof(shared_marks);
    if (needed <= *backed) return POS_OK;
    needed = ROUND_UP(needed, store->label.page_size);
    if (!backing_reserve(store, store->plan.marks_offset + process * store->plan.marks_stride + *backed,
                         needed - *backed))
        return fail_no_table_memory(store);
    *backed = needed;
    return POS_OK;
}

static void set_mark(pos_store *store, uint32_t process, uint32_t slot, mark_kind kind, bool set) {
    _Atomic uint64_t *word = &process_marks(store, process)[slot / 64].bits[kind];
    uint64_t bit = UINT64_C(1) << slot % 64;
    COMMIT(*word, set ? *word | bit : *word & ~bit);
    *mark_count(RECORD(store, slot), kind) += set ? 1 : UINT16_MAX;
    record_settle(store, slot);
}

static mark_kind mark_for(use_kind use) { return use == USE_HOLD ? MARK_HOLD : MARK_PIN; }

bool mark_is_used(pos_store *store, uint32_t slot, mark_kind kind) {
    return store->uses[slot][kind] || (kind == MARK_PIN && store->uses[slot][USE_CALL_PIN]);
}

pos_status mark_take(pos_store *store, uint32_t slot, use_kind use) {
    pos_status status = mark_reserve(store, store->session.process, slot);
    if (status) return status;
    folder_note_use(store);
    if (use == USE_HOLD) store_retain(store);
    else RECORD(store, slot)->pinned_again = true;
    store->used_slot_end = MAX(store->used_slot_end, slot + 1);
    if (!mark_is_used(store, slot, mark_for(use)))
        set_mark(store, store->session.process, slot, mark_for(use), true);
    store->uses[slot][use]++;
    return POS_OK;
}

void mark_drop(pos_store *store, uint32_t slot, use_kind use) {
    if (store->uses[slot][use] && !--store->uses[slot][use] && !mark_is_used(store, slot, mark_for(use)))
        set_mark(store, store->session.process, slot, mark_for(use), false);
}

static uint32_t first_free_entry(pos_store *store) {
    uint32_t process = 1;
    while (process < COUNT(store, TABLE_PROCESSES) && PROCESS(store, process)->session) process++;
    return process;
}

pos_status process_add(pos_store *store, store_session *session, int pid) {
    uint32_t process = first_free_entry(store);
    if (process == PROCESS_LIMIT) {
        process_reap_some(store, PROCESS_LIMIT);
        process = first_free_entry(store);
    }
    pos_status status = table_grow(store, TABLE_PROCESSES, process + 1);
    if (status ||
        (status = mark_reserve(store, process, store->used_slot_end ? store->used_slot_end - 1 : 0)))
        return status;

    PROCESS(store, process)->has_claimed = false;
    COMMIT(PROCESS(store, process)->pid, pid);
    COMMIT(PROCESS(store, process)->session, session->number);
    DERIVED(store)->processes++;
    session->process = process;
    for (uint32_t slot = 1; slot < store->used_slot_end; slot++)
        for (mark_kind kind = 0; kind < MARK_KINDS; kind++)
            if (store->uses[slot][kind]) set_mark(store, process, slot, kind, true);
    return POS_OK;
}

void process_remove(pos_store *store, uint32_t process) {
    for (mark_kind kind = 0; kind < MARK_KINDS; kind++)
        FOR_EACH_MARK(store, process, kind, slot) set_mark(store, process, (uint32_t)slot, kind, false);
    if (PROCESS(store, process)->has_claimed)
        for (uint32_t name = 1; name < COUNT(store, TABLE_NAMES); name++)
            if (NAME(store, name)->claimant == process) name_unclaim(store, name);
    COMMIT(PROCESS(store, process)->session, 0);
    DERIVED(store)->processes--;
}

bool process_reap(pos_store *store, uint32_t process) {
    const shared_process *entry = PROCESS(store, process);
    uint32_t session = entry->session;
    if (!session || session == store->session.number || !session_is_dead(store, session, entry->pid))
        return false;
    process_remove(store, process);
    return true;
}

void process_reap_some(pos_store *store, uint32_t most) {
    uint32_t count = COUNT(store, TABLE_PROCESSES), *cursor = &store->header->reap_cursor;
    for (uint32_t visited = 0; visited < count && most; visited++) {
        *cursor = (*cursor + 1) % count;
        /* Only the living count against `most`: the dead are checked just once. */
        if (PROCESS(store, *cursor)->session && !process_reap(store, *cursor)) most--;
    }
}
