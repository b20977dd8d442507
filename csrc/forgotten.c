/* Moves to disk what only old tickets keep. Their pickles may still be loaded, but most never are.
 *
 * An object is *forgotten* if nobody holds or names it, its tickets are old, and its parents are forgotten.
 * Small objects stay, since a file takes more of the kernel's memory than they would give back. */
#include <stdlib.h>

#include "store.h"

#define OLD_MS 60000
#define PASSES_MAX 8 /* each pass over the links reaches at least one more level of children */
#define BUDGET_MS 50 /* the caller came for something else; later calls go on */

typedef struct {
    uint32_t idle_links; /* old tickets and forgotten parents, as counted in `pass` */
    uint8_t pass;
    bool is_forgotten;
} link_count;

typedef struct {
    int64_t began_ms;
    uint32_t slot_end;
    uint8_t pass;
    bool found_a_parent, has_stopped;
    link_count *counts; /* for each slot */
} survey;

static bool is_idle_link(pos_store *store, const survey *state, const shared_link *link) {
    if (!link->parent) return link_age_ms(store, link) >= OLD_MS;
    return slot_of(link->parent) < state->slot_end && state->counts[slot_of(link->parent)].is_forgotten;
}

static pos_status move_out(pos_store *store, uint32_t slot, survey *state) {
    uint64_t warm = heap_warm_bytes(store);
    bool spilled;
    pos_status status = room_spill_and_leave(store, slot, &spilled);
    if (status || (status = store_enter_to_tidy(store, PATIENCE_SECONDS))) return status;
    bool is_late = os_now_ms() - state->began_ms >= BUDGET_MS;
    /* The next survey then comes after a short pause. */
    if (spilled && is_late) store->header->last_survey_ms = os_now_ms() - LOOK_EVERY_MS + 2 * BUDGET_MS;
    state->has_stopped = !spilled || is_late;
    return store_tidy(store, warm);
}

static pos_status count_link(pos_store *store, uint32_t index, void *argument) {
    survey *state = argument;
    const shared_link *link = LINK(store, index);
    if (state->has_stopped || !is_idle_link(store, state, link)) return POS_OK;
    uint32_t slot = record_find_bytes(store, link->target);
    if (!slot || slot >= state->slot_end || state->counts[slot].is_forgotten) return POS_OK;

    link_count *own = &state->counts[slot];
    const shared_record *record = RECORD(store, slot);
    *own =
        (link_count){.idle_links = own->pass == state->pass ? own->idle_links + 1 : 1, .pass = state->pass};
    uint32_t links =
        record->borrowers + (record->state == STATE_SEALED ? record->tickets + record->parents : 0);
    if (own->idle_links < links || record_is_held_or_named(record)) return POS_OK;
    own->is_forgotten = true;
    state->found_a_parent |= record->child_count != 0;
    return record->list == LIST_IDLE_LARGE ? move_out(store, slot, state) : POS_OK;
}

pos_status forgotten_spill(pos_store *store, int64_t now_ms) {
    if (!DERIVED(store)->tallies[TALLY_STRANDED].objects || !record_next_to_spill(store) ||
        !is_due(&store->header->last_survey_ms, now_ms, LOOK_EVERY_MS))
        return POS_OK;
    survey state = {.began_ms = now_ms, .slot_end = COUNT(store, TABLE_RECORDS)};
    if (!(state.counts = calloc(state.slot_end, sizeof(link_count)))) return POS_OK;
    pos_status status;
    do {
        state.found_a_parent = false;
        status = store_visit_links(store, count_link, &state);
    } while (!status && state.found_a_parent && !state.has_stopped && ++state.pass < PASSES_MAX);
    free(state.counts);
    return status;
}
