/* Puts a queue's links back in order. The truth is each message's number of arrival, and recovery lists a
 * parent's links in any order.
 *
 * The queue's next call does this, rather than recover.c, because the process that recovers may be of a
 * release that knows no queues. Its recovery clears `is_ordered` too. */
#include "store.h"

static uint64_t arrival_of(pos_store *store, uint32_t index) {
    uint32_t message = record_find(store, LINK(store, index)->target);
    return message ? RECORD(store, message)->arrival : 0;
}

/* A merge sort, newest first, of the first `count` links of *rest. It needs no memory, so it cannot fail. */
static uint32_t take_sorted(pos_store *store, uint32_t *rest, uint32_t count) {
    uint32_t first = *rest, *end = &first;
    if (count == 1) {
        *rest = LINK(store, first)->next;
        LINK(store, first)->next = 0;
        return first;
    }
    uint32_t left = take_sorted(store, rest, count / 2), right = take_sorted(store, rest, count - count / 2);
    while (left && right) {
        uint32_t *newer = arrival_of(store, left) > arrival_of(store, right) ? &left : &right;
        *end = *newer;
        end = &LINK(store, *newer)->next;
        *newer = *end;
    }
    *end = left ? left : right;
    return first;
}

void order_restore(pos_store *store, uint32_t slot) {
    shared_record *queue = RECORD(store, slot);
    uint32_t rest = queue->first_child, count = 0, last = 0;
    for (uint32_t index = rest; index; index = LINK(store, index)->next) count++;
    queue->first_child = count ? take_sorted(store, &rest, count) : 0;
    for (uint32_t index = queue->first_child; index; last = index, index = LINK(store, index)->next)
        LINK(store, index)->previous = last;
    queue->queue.oldest = last;
    queue->child_count = count;
    queue->is_ordered = true;
}
