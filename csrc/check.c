/* The invariants, as code. Everything derived is counted again from the truth and compared. */
#include <errno.h>
#include <stdlib.h>

#include "store.h"

#define REQUIRE(condition, what, index)                                                                      \
    if (!(condition))                                                                                        \
    return fail(POS_BROKEN, "the store's check failed at entry %u: %s", (unsigned)(index), what)

typedef struct {
    uint32_t marks[MARK_KINDS], tickets, parents, borrowers, children, name;
} recount;

static pos_status check_marks(pos_store *store, recount *counts) {
    uint32_t processes = 0;
    for (uint32_t process = 1; process < COUNT(store, TABLE_PROCESSES); process++) {
        REQUIRE(PROCESS(store, process)->mark_bytes <= store->plan.marks_stride,
                "a process's marks are too long", process);
        processes += PROCESS(store, process)->session != 0;
        for (mark_kind kind = 0; kind < MARK_KINDS; kind++)
            FOR_EACH_MARK(store, process, kind, slot) {
                REQUIRE(PROCESS(store, process)->session, "a process that has left still has marks", process);
                REQUIRE(slot < COUNT(store, TABLE_RECORDS) && RECORD(store, slot)->state != STATE_FREE,
                        "a free record is marked", slot);
                REQUIRE(process != store->session.process || mark_is_used(store, (uint32_t)slot, kind),
                        "this process has a mark that it does not use", slot);
                counts[slot].marks[kind]++;
            }
    }
    REQUIRE(processes == DERIVED(store)->processes, "the count of processes is wrong", 0);
    return POS_OK;
}

/* The length of a list of links, or UINT32_MAX if it runs wild. */
static uint32_t links_from(pos_store *store, uint32_t index) {
    uint32_t length = 0, limit = COUNT(store, TABLE_LINKS);
    for (; index; index = LINK(store, index)->next)
        if (index >= limit || ++length > limit) return UINT32_MAX;
    return length;
}

static pos_status check_links(pos_store *store, recount *counts) {
    uint32_t tickets = 0, unused = 0;
    for (uint32_t index = 1; index < COUNT(store, TABLE_LINKS); index++) {
        const shared_link *link = LINK(store, index);
        uint32_t target = record_find_bytes(store, link->target),
                 parent = record_find_any(store, link->parent);
        if (!link->target) {
            unused++;
        } else if (link->parent) {
            REQUIRE(parent && RECORD(store, parent)->state != STATE_ENDED, "a link has outlived its parent",
                    index);
            counts[parent].children++;
            REQUIRE(target || !(link->target & POS_BYTES), "borrowed bytes are gone", index);
            ++*(link->target & POS_BYTES ? &counts[target].borrowers : &counts[target].parents);
        } else {
            REQUIRE(target, "a ticket has outlived its object", index);
            counts[target].tickets++;
            tickets++;
        }
    }
    REQUIRE(tickets == DERIVED(store)->tickets, "the count of tickets is wrong", 0);
    REQUIRE(unused == links_from(store, DERIVED(store)->free_link), "a free link is lost", 0);
    return POS_OK;
}

static pos_status check_names(pos_store *store, recount *counts) {
    uint32_t bound = 0, unused = 0, limit = COUNT(store, TABLE_NAMES);
    for (uint32_t index = 1; index < limit; index++) {
        const shared_name *name = NAME(store, index);
        if (!name->object && !name->claimant) {
            unused++;
            continue;
        }
        REQUIRE(!name->text[POS_NAME_MAX] && name_find(store, name->text) == index, "the index misses a name",
                index);
        REQUIRE(!name->claimant || (name->claimant < COUNT(store, TABLE_PROCESSES) &&
                                    PROCESS(store, name->claimant)->session),
                "a claim has outlived its process", index);
        if (!name->object) continue;
        uint32_t slot = record_find(store, name->object);
        REQUIRE(slot && !counts[slot].name, "a name has no object of its own", index);
        counts[slot].name = index;
        bound++;
    }
    for (uint32_t index = DERIVED(store)->free_name; index; index = NAME(store, index)->next)
        REQUIRE(index < limit && unused--, "the list of free names is too long", index);
    REQUIRE(!unused && bound == DERIVED(store)->names, "the count of names is wrong", 0);
    return POS_OK;
}

/* Its links are known to form a list of the right length. */
static pos_status check_queue(pos_store *store, uint32_t slot, uint32_t links) {
    const shared_record *queue = RECORD(store, slot);
    uint32_t maxsize = queue->queue.word >> QUEUE_MAXSIZE_SHIFT, last = 0;
    REQUIRE(!maxsize || links <= maxsize, "a queue has more messages than its maxsize", slot);
    REQUIRE(queue->is_ordered ? queue->child_count == links : queue->child_count >= links,
            "messages are miscounted", slot);
    uint64_t limit = store->header->last_arrival;
    for (uint32_t index = queue->first_child; index; last = index, index = LINK(store, index)->next) {
        uint32_t message = record_find(store, LINK(store, index)->target);
        REQUIRE(LINK(store, index)->previous == last, "a queue's list is broken", slot);
        if (!message) continue;
        uint64_t arrival = RECORD(store, message)->arrival;
        REQUIRE(arrival && arrival <= limit, "a queue's messages are out of order", slot);
        if (queue->is_ordered) limit = arrival - 1;
    }
    REQUIRE(!queue->is_ordered || queue->queue.oldest == last, "a queue has lost its oldest message", slot);
    return POS_OK;
}

static pos_status check_record(pos_store *store, uint32_t slot, const recount *count) {
    const shared_record *record = RECORD(store, slot);
    REQUIRE(record->holders == count->marks[MARK_HOLD] && record->pinners == count->marks[MARK_PIN],
            "holds or pins are miscounted", slot);
    REQUIRE(record->borrowers == count->borrowers, "borrowers are miscounted", slot);
    REQUIRE(record->name == count->name, "a record has the wrong name", slot);
    REQUIRE(record->tickets == count->tickets && links_from(store, record->first_ticket) == count->tickets,
            "tickets are miscounted", slot);
    REQUIRE(links_from(store, record->first_child) == count->children, "children are miscounted", slot);
    REQUIRE(record->list == record_due_list(store, record) &&
                record->tallies == record_due_tallies(store, record),
            "a record is misfiled", slot);
    switch (atomic_load(&record->state)) {
    case STATE_FREE: return POS_OK;
    case STATE_DRAFT: REQUIRE(record->pinners, "a draft has no maker", slot); break;
    case STATE_SEALED:
        REQUIRE(record->parents == count->parents &&
                    (record->kind == KIND_QUEUE || record->child_count == count->children),
                "links are miscounted", slot);
        REQUIRE(record_is_wanted(record), "nothing keeps a sealed object", slot);
        REQUIRE(record->place != PLACE_NONE, "a sealed object has no bytes", slot);
        break;
    default:
        REQUIRE(record->state == STATE_ENDED, "a record's state is unknown", slot);
        REQUIRE(record->pinners || record->borrowers ||
                    (record->place == PLACE_NONE && (record->holders || record->may_have_file)),
                "an ended object lingers", slot);
    }
    REQUIRE(record->place != PLACE_DISK || record->may_have_file, "a spill file would be left behind", slot);
    if (in_memory(record->place))
        REQUIRE(in_slab(store, record->place)
                    ? slab_is_taken(store, record->place, record->size)
                    : heap_is_used(store, HEAP_PAGES, record->place, record->size,
                                   record->state == STATE_SEALED || record->borrowers),
                "an object lies in free or unreserved memory", slot);
    return POS_OK;
}

static pos_status check_records(pos_store *store, recount *counts) {
    shared_derived again = {0};
    uint32_t listed[LIST_COUNT] = {0}, limit = COUNT(store, TABLE_RECORDS);
    for (uint32_t slot = 1; slot < limit; slot++) {
        const shared_record *record = RECORD(store, slot);
        pos_status status = check_record(store, slot, &counts[slot]);
        if (!status && record->state == STATE_SEALED && record->kind == KIND_QUEUE)
            status = check_queue(store, slot, counts[slot].children);
        if (status) return status;
        listed[record->list]++;
        for (tally_kind tally = 0; tally < TALLY_COUNT; tally++)
            if (record->tallies >> tally & 1) {
                again.tallies[tally].objects++;
                again.tallies[tally].bytes += record->size;
            }
    }
    REQUIRE(!memcmp(again.tallies, DERIVED(store)->tallies, sizeof again.tallies), "the totals are wrong", 0);
    for (record_list list = LIST_NONE + 1; list < LIST_COUNT; list++) {
        uint32_t previous = 0;
        for (uint32_t slot = DERIVED(store)->lists[list].first; slot;
             previous = slot, slot = RECORD(store, slot)->next)
            REQUIRE(slot < limit && listed[list]-- && RECORD(store, slot)->list == list &&
                        RECORD(store, slot)->previous == previous,
                    "a list of records is broken", slot);
        REQUIRE(!listed[list] && DERIVED(store)->lists[list].last == previous,
                "a list of records is incomplete", list);
    }
    return POS_OK;
}

/* Every object lies in used memory. If the sums agree too, none overlap and nothing has leaked. */
static pos_status check_memory(pos_store *store) {
    uint64_t chunks = 0, slabs = 0, pages = 0;
    for (uint32_t index = 1; index < COUNT(store, TABLE_SLABS); index++) {
        chunks += SLAB(store, index)->taken_count;
        slabs += SLAB(store, index)->taken_count != 0;
    }
    for (uint32_t slot = 1; slot < COUNT(store, TABLE_RECORDS); slot++) {
        const shared_record *record = RECORD(store, slot);
        if (record->state == STATE_FREE || !in_memory(record->place)) continue;
        if (in_slab(store, record->place)) chunks--;
        else pages += ROUND_UP(record->size, store->label.page_size) / store->label.page_size;
    }
    const shared_heap *heaps = DERIVED(store)->heaps;
    REQUIRE(!chunks && slabs == heaps[HEAP_SLABS].used_units && pages == heaps[HEAP_PAGES].used_units,
            "memory has leaked or is used twice", 0);
    for (heap_kind heap = 0; heap < HEAP_COUNT; heap++)
        REQUIRE(heap_counts_agree(store, heap), "a heap's bitmaps and counts differ", heap);
    return POS_OK;
}

/* Unlocked, since a disk may be slow. */
static pos_status check_spill_files(pos_store *store) {
    pos_object_info infos[32];
    int count;
    for (uint32_t cursor = 0; (count = pos_list(store, &cursor, infos, sizeof infos / sizeof *infos)) > 0;)
        for (const pos_object_info *info = infos; info < infos + count; info++) {
            if (!info->is_spilled || info->is_draft || (info->is_ended && !info->parents)) continue;
            pos_status status =
                inspect_spill_file(store, info->id | (info->is_ended ? POS_BYTES : 0), info->size);
            if (status == POS_BROKEN)
                return fail(
                    status,
                    "the store's check failed: the spill file of object %lx%s%s%s in %s was removed or "
                    "truncated by another program. Delete that object; the rest of the store works",
                    (unsigned long)info->id, *info->name ? " ('" : "", info->name, *info->name ? "')" : "",
                    store->label.identity.spill_path);
            if (status && status != POS_NOT_FOUND) return status;
        }
    return (pos_status)count;
}

pos_status pos_check(pos_store *store) {
    pos_status status = store_enter(store);
    if (status) return status;
    recount *counts = calloc(COUNT(store, TABLE_RECORDS) + 1, sizeof *counts);
    status = counts ? check_marks(store, counts) : fail_system(ENOMEM, "check the store");
    if (!status) status = check_links(store, counts);
    if (!status) status = check_names(store, counts);
    if (!status) status = check_records(store, counts);
    if (!status) status = check_memory(store);
    bool has_files = DERIVED(store)->tallies[TALLY_SPILLED].objects;
    store_leave(store);
    free(counts);
    return status || !has_files ? status : check_spill_files(store);
}
