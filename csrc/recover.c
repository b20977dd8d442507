/* Rebuilds everything derived after a process died inside the lock. It starts from nothing each
 * time and changes the truth only by ordinary commits, so dying in here is just one more death. */
#include "store.h"

static bool retake_memory(pos_store *store, const shared_record *record) {
    if (record->state > STATE_ENDED) return false;
    if (record->state == STATE_FREE || !in_memory(record->place)) return true;
    return in_slab(store, record->place) ? slab_retake(store, record->place, record->size)
                                         : heap_retake(store, HEAP_PAGES, record->place, record->size);
}

static bool rebuild_records(pos_store *store) {
    for (heap_kind heap = 0; heap < HEAP_COUNT; heap++) heap_reset(store, heap);
    memset(SLAB(store, 0), 0, COUNT(store, TABLE_SLABS) * sizeof(shared_slab));
    for (uint32_t slot = 1; slot < COUNT(store, TABLE_RECORDS); slot++) {
        shared_record *record = RECORD(store, slot);
        size_t kept = offsetof(shared_record, holders);
        memset((char *)record + kept, 0, sizeof *record - kept);
        if (!retake_memory(store, record)) return false;
    }
    return true;
}

static bool recount_marks(pos_store *store) {
    for (uint32_t process = 1; process < COUNT(store, TABLE_PROCESSES); process++) {
        if (PROCESS(store, process)->mark_bytes > store->plan.marks_stride) return false;
        DERIVED(store)->processes += PROCESS(store, process)->session != 0;
        for (mark_kind kind = 0; kind < MARK_KINDS; kind++)
            FOR_EACH_MARK(store, process, kind, slot) {
                if (slot >= COUNT(store, TABLE_RECORDS)) return false;
                ++*mark_count(RECORD(store, slot), kind);
            }
    }
    return true;
}

static void rebuild_links(pos_store *store) {
    for (uint32_t index = 1; index < COUNT(store, TABLE_LINKS); index++) {
        const shared_link *link = LINK(store, index);
        uint32_t owner = record_find_any(store, link->parent ? link->parent : link->target);
        if (link->target && owner && RECORD(store, owner)->state != STATE_ENDED) link_index(store, index);
        else link_free(store, index);
    }
}

static void rebuild_names(pos_store *store) {
    for (uint32_t index = 1; index < COUNT(store, TABLE_NAMES); index++) {
        shared_name *name = NAME(store, index);
        uint32_t slot = record_find(store, name->object);
        if (slot) name_note_on_record(store, index, slot);
        else COMMIT(name->object, 0);
        DERIVED(store)->names += slot != 0;
    }
    name_reindex(store);
}

void recover(pos_store *store) {
    memset(DERIVED(store), 0, sizeof(shared_derived));
    /* No death leaves the truth at odds with itself; a stray write or a damaged file can. */
    if (!tables_fit(store) || !rebuild_records(store) || !recount_marks(store)) {
        COMMIT(store->header->damaged, true);
        return;
    }
    rebuild_links(store);
    rebuild_names(store);
    for (uint32_t slot = 1; slot < COUNT(store, TABLE_RECORDS); slot++) {
        /* Finishes a pos_destroy that was cut short. */
        if (store->header->destroyed && RECORD(store, slot)->state == STATE_SEALED) record_end(store, slot);
        record_settle(store, slot);
    }
    process_reap_some(store, PROCESS_LIMIT);
}
