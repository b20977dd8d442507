/* An object's life: FREE -> DRAFT -> SEALED -> ENDED -> FREE, or DRAFT -> ENDED.
 *
 * Callers change a count and call record_settle, which alone decides what follows from it. */
#include "store.h"

uint32_t record_find_any(pos_store *store, pos_id id) {
    uint32_t slot = slot_of(id);
    return slot < COUNT(store, TABLE_RECORDS) && id_of(store, slot) == id &&
                   RECORD(store, slot)->state != STATE_FREE
               ? slot
               : 0;
}

uint32_t record_find(pos_store *store, pos_id id) {
    uint32_t slot = record_find_any(store, id);
    return slot && RECORD(store, slot)->state == STATE_SEALED ? slot : 0;
}

uint32_t record_find_bytes(pos_store *store, pos_id id) {
    if (!(id & POS_BYTES)) return record_find(store, id);
    uint32_t slot = record_find_any(store, id & ~POS_BYTES);
    const shared_record *record = RECORD(store, slot);
    return slot && record->state != STATE_DRAFT && record->place != PLACE_NONE && !record->is_mutable ? slot
                                                                                                      : 0;
}

pos_status fail_stale(void) {
    return fail(
        POS_NOT_FOUND,
        "this Ref's object is gone: it was deleted, or freed when its last Ref was dropped. "
        "A pickle keeps an object only until it is first loaded; to keep it longer, keep a Ref or name it");
}

static void move_to_list(pos_store *store, uint32_t slot, record_list list) {
    shared_record *record = RECORD(store, slot);
    shared_derived *derived = DERIVED(store);
    if (record->list == list) return;
    if (record->list) {
        *(record->previous ? &RECORD(store, record->previous)->next : &derived->lists[record->list].first) =
            record->next;
        *(record->next ? &RECORD(store, record->next)->previous : &derived->lists[record->list].last) =
            record->previous;
    }
    record->list = (uint8_t)list;
    if (!list) return;
    record->next = 0;
    record->previous = derived->lists[list].last;
    *(record->previous ? &RECORD(store, record->previous)->next : &derived->lists[list].first) = slot;
    derived->lists[list].last = slot;
}

static bool has_readers_to_come(const shared_record *record) {
    return record->state == STATE_SEALED || record->borrowers;
}

static bool has_spent_bytes(const shared_record *record) {
    return record->state == STATE_ENDED && !record->pinners && !record->borrowers;
}

static bool is_idle(const shared_record *record) {
    return has_readers_to_come(record) && !record->pinners && in_memory(record->place);
}

bool record_is_held_or_named(const shared_record *record) {
    return record->holders || (record->name && (!record->name_is_weak || record->pinners));
}

bool record_is_wanted(const shared_record *record) {
    return record_is_held_or_named(record) || record->tickets || record->parents;
}

bool record_ends_quickly(pos_store *store, uint32_t slot) {
    const shared_record *record = RECORD(store, slot);
    return record->size <= POS_SMALL_MAX && !record->may_have_file && !record->first_child;
}

record_list record_due_list(pos_store *store, const shared_record *record) {
    /* A slot that has used up its generations retires, so that no id is ever given twice. */
    if (record->state == STATE_FREE) return record->generation < GENERATION_MAX ? LIST_FREE : LIST_NONE;
    if (is_idle(record)) return in_slab(store, record->place) ? LIST_IDLE_SMALL : LIST_IDLE_LARGE;
    return has_spent_bytes(record) && record->may_have_file ? LIST_TRASH : LIST_NONE;
}

unsigned record_due_tallies(pos_store *store, const shared_record *record) {
    if (!has_readers_to_come(record)) return 0;
    bool stranded = record->tickets && !record->parents && !record_is_held_or_named(record);
    return (unsigned)(record->state == STATE_SEALED) << TALLY_SEALED |
           (unsigned)(record->place == PLACE_DISK) << TALLY_SPILLED | (unsigned)stranded << TALLY_STRANDED |
           (unsigned)is_idle(record) << (in_slab(store, record->place) ? TALLY_IDLE_SMALL : TALLY_IDLE_LARGE);
}

static void file_record(pos_store *store, uint32_t slot) {
    shared_record *record = RECORD(store, slot);
    unsigned due = record_due_tallies(store, record);
    for (unsigned changed = due ^ record->tallies; changed; changed &= changed - 1) {
        int tally = __builtin_ctz(changed);
        uint64_t sign = due >> tally & 1 ? 1 : UINT64_MAX;
        DERIVED(store)->tallies[tally].objects += sign;
        DERIVED(store)->tallies[tally].bytes += sign * record->size;
    }
    record->tallies = (uint8_t)due;
    move_to_list(store, slot, record_due_list(store, record));
}

pos_status record_spare(pos_store *store, uint32_t *slot) {
    if (!(*slot = DERIVED(store)->lists[LIST_FREE].last)) {
        *slot = MAX(COUNT(store, TABLE_RECORDS), 1u);
        pos_status status = table_grow(store, TABLE_RECORDS, *slot + 1);
        if (status) return status;
        move_to_list(store, *slot, LIST_FREE);
    }
    return mark_reserve(store, store->session.process, *slot);
}

/* Its maker may give whole huge pages memory, so the free pages at both ends count as touched. */
static void touch_surroundings(pos_store *store, const shared_record *record) {
    uint64_t place = record->place;
    if (!in_memory(place) || in_slab(store, place) || !backing_uses_huge_pages(store)) return;
    heap_note_touched(store, HEAP_PAGES, ROUND_DOWN(place, HUGE_PAGE), HUGE_PAGE);
    heap_note_touched(store, HEAP_PAGES, ROUND_DOWN(place + record->size - 1, HUGE_PAGE), HUGE_PAGE);
}

void record_begin(pos_store *store, uint32_t slot, uint64_t size, uint64_t place, unsigned flags) {
    shared_record *record = RECORD(store, slot);
    record->generation++;
    record->size = size;
    record->version = 0;
    atomic_store_explicit(&record->child_count, 0, memory_order_relaxed);
    record->is_mutable = flags & POS_MUTABLE ? KIND_MUTABLE : KIND_FIXED;
    COMMIT(record->place, place);
    COMMIT(record->may_have_file, place == PLACE_DISK);
    COMMIT(record->state, STATE_DRAFT);
    move_to_list(store, slot, LIST_NONE);
    touch_surroundings(store, record);
}

void record_leave_draft(pos_store *store, uint32_t slot, record_state state) {
    /* Again, because a trim may have come between the start and the maker's last write. */
    touch_surroundings(store, RECORD(store, slot));
    COMMIT(RECORD(store, slot)->state, (uint8_t)state);
}

void record_move(pos_store *store, uint32_t slot, uint64_t place) {
    shared_record *record = RECORD(store, slot);
    uint64_t old = record->place;
    if (record->state != STATE_SEALED && record->pinners) touch_surroundings(store, record);
    COMMIT(record->place, place);
    if (!in_memory(old)) return;
    if (in_slab(store, old)) slab_give(store, old);
    else heap_give(store, HEAP_PAGES, old, record->size);
}

static void end_one(pos_store *store, uint32_t slot) {
    shared_record *record = RECORD(store, slot);
    if (record->state == STATE_DRAFT) record_leave_draft(store, slot, STATE_ENDED);
    else COMMIT(record->state, STATE_ENDED);
    if (record->name) name_unbind(store, record->name);
    while (record->first_ticket) link_remove(store, record->first_ticket);
    while (record->first_child) link_remove(store, record->first_child);
}

static void settle_one(pos_store *store, uint32_t slot) {
    shared_record *record = RECORD(store, slot);
    if ((record->state == STATE_SEALED && !record_is_wanted(record)) ||
        (record->state == STATE_DRAFT && !record->pinners))
        end_one(store, slot);
    if (has_spent_bytes(record)) {
        record_move(store, slot, PLACE_NONE);
        if (!record->holders && !record->may_have_file) {
            record->parents = 0; /* links to a deleted object stay, but name a generation that is past */
            COMMIT(record->state, STATE_FREE);
        }
    }
    file_record(store, slot);
}

uint32_t record_next_to_spill(pos_store *store) {
    if (store->is_outsider || store->header->has_outsiders) return 0;
    uint32_t large = DERIVED(store)->lists[LIST_IDLE_LARGE].first;
    return large ? large : DERIVED(store)->lists[LIST_IDLE_SMALL].first;
}

void record_unsettle(pos_store *store, uint32_t slot) { move_to_list(store, slot, LIST_UNSETTLED); }

void record_settle(pos_store *store, uint32_t slot) {
    /* A list instead of recursion: a chain of objects can be millions deep. */
    do settle_one(store, slot);
    while ((slot = DERIVED(store)->lists[LIST_UNSETTLED].first));
}

void record_end(pos_store *store, uint32_t slot) {
    end_one(store, slot);
    record_settle(store, slot);
}
