/* Holds that outlive processes: tickets, and objects' holds on the objects inside them.
 * A ticket is listed by its target, and any other link by its parent. */
#include "store.h"

static uint32_t *list_of(pos_store *store, const shared_link *link) {
    return link->parent ? &RECORD(store, slot_of(link->parent))->first_child
                        : &RECORD(store, slot_of(link->target))->first_ticket;
}

/* Calls keep the last tick close to the present, and reading it is cheaper than reading the clock. */
static uint16_t present_second(pos_store *store) { return (uint16_t)(store->header->last_tick_ms / 1000); }

void link_index(pos_store *store, uint32_t index) {
    shared_link *link = LINK(store, index);
    uint32_t *first = list_of(store, link), target = record_find_bytes(store, link->target);
    link->previous = 0;
    link->next = *first;
    if (*first) LINK(store, *first)->previous = index;
    *first = index;
    if (!link->parent) {
        RECORD(store, target)->tickets++;
        DERIVED(store)->tickets++;
    } else if (target && link->target & POS_BYTES) {
        RECORD(store, target)->borrowers++;
    } else if (target) {
        RECORD(store, target)->parents++;
    }
}

void link_free(pos_store *store, uint32_t index) {
    COMMIT(LINK(store, index)->target, 0);
    LINK(store, index)->next = DERIVED(store)->free_link;
    DERIVED(store)->free_link = index;
}

/* The caller settles the target. */
pos_status link_add(pos_store *store, pos_id target, pos_id parent, uint32_t position, uint32_t *index) {
    if ((*index = DERIVED(store)->free_link)) {
        DERIVED(store)->free_link = LINK(store, *index)->next;
    } else {
        *index = MAX(COUNT(store, TABLE_LINKS), 1u);
        pos_status status = table_grow(store, TABLE_LINKS, *index + 1);
        if (status) return status;
    }
    shared_link *link = LINK(store, *index);
    link->generation = link->generation % GENERATION_MAX + 1;
    link->parent = parent;
    link->position = position;
    link->made_at = present_second(store);
    link->misses = 0;
    COMMIT(link->target, target);
    link_index(store, *index);
    return POS_OK;
}

/* The caller settles the record that lists the link, and with that any child that this orphans. */
void link_remove(pos_store *store, uint32_t index) {
    shared_link *link = LINK(store, index);
    *(link->previous ? &LINK(store, link->previous)->next : list_of(store, link)) = link->next;
    if (link->next) LINK(store, link->next)->previous = link->previous;
    if (!link->parent) {
        RECORD(store, slot_of(link->target))->tickets--;
        DERIVED(store)->tickets--;
    } else {
        uint32_t child = record_find_bytes(store, link->target);
        shared_record *record = RECORD(store, child);
        if (child && !(link->target & POS_BYTES ? --record->borrowers : --record->parents))
            record_unsettle(store, child);
    }
    link_free(store, index);
}

int64_t link_age_ms(pos_store *store, const shared_link *link) {
    return (uint16_t)(present_second(store) - link->made_at) * INT64_C(1000);
}
