/* Queues. A message is an ordinary object, and a link from the queue's record is all that puts it in the
 * queue. So one commit adds or removes it, it spills like any other object, and it ends with the queue. All
 * of a queue's state is in its record, since its bytes may be on disk.
 *
 * A waiter sets its side's bit in the queue's word, and sleeps on that. Whoever helps that side clears the
 * bit and wakes one sleeper, who sets it again for the others. If that one dies, their naps end soon. */
#include "store.h"

/* About what sleeping and being woken would cost. A longer spin takes the CPU from the one that is awaited.
 */
#define SPIN_SECONDS 40e-6
#define REST_MAX 63u
#define PAUSES_PER_LOOK 16 /* each look takes the record's cache line from the other side */
#define MAXSIZE_MAX (UINT32_MAX >> QUEUE_MAXSIZE_SHIFT) /* more than a store has objects */

static uint32_t maxsize_of(const shared_record *queue) { return queue->queue.word >> QUEUE_MAXSIZE_SHIFT; }

static bool is_shut_down(const shared_record *queue) { return queue->queue.word & QUEUE_SHUT_DOWN; }

static uint32_t room_in(const shared_record *queue) {
    return maxsize_of(queue) ? maxsize_of(queue) - queue->child_count : UINT32_MAX;
}

static void change_length(shared_record *queue, int change) {
    atomic_store_explicit(&queue->child_count, queue->child_count + (uint32_t)change, memory_order_relaxed);
}

/* The slot of a queue, or 0. */
static uint32_t find_queue(pos_store *store, pos_id id) {
    uint32_t slot = record_find(store, id);
    if (!slot || RECORD(store, slot)->kind != KIND_QUEUE) return 0;
    if (!RECORD(store, slot)->is_ordered) order_restore(store, slot);
    return slot;
}

/* Unlocked. On success it returns inside the lock. */
static pos_status enter_queue(pos_store *store, pos_id id, uint32_t *slot) {
    pos_status status = store_enter(store);
    if (status || (*slot = find_queue(store, id))) return status;
    bool exists = record_find(store, id);
    store_leave(store);
    return exists ? fail(POS_INVALID, "this is no queue, or only a copy of one: a queue works in the store "
                                      "and on the machine where it was made")
                  : fail(POS_NOT_FOUND, "this queue is gone: it was deleted, or freed when its last handle "
                                        "was dropped. A pickle keeps it only until it is first loaded");
}

static pos_status fail_shut_down(void) { return fail(POS_SHUT_DOWN, "the queue is shut down"); }

static void wake_one(pos_store *store, shared_record *queue, uint32_t side) {
    if (!(queue->queue.word & side)) return;
    queue->queue.word &= ~side;
    wake_later(store, (pending_wake){&queue->queue.word, side, .only_one = true});
}

/* ---- Making one ---- */

static void queue_begin(shared_record *queue, uint64_t maxsize) {
    queue->queue.word = (uint32_t)MIN(maxsize, MAXSIZE_MAX) << QUEUE_MAXSIZE_SHIFT;
    queue->is_ordered = false;
    COMMIT(queue->kind, KIND_QUEUE);
}

pos_id pos_queue_create(pos_store *store, uint64_t maxsize) {
    /* Tools read the bytes of every object, so a queue's are those of an empty array. */
    char frame[POS_ARRAY_HEAD_MAX];
    uint64_t size = pos_array_head(&(pos_array){.dtype = "|u1", .dimensions = 1}, frame);
    pos_id id = pos_put(store, frame, size, frame, 0, NULL);
    pos_status status = id < 0 ? (pos_status)id : store_enter(store);
    if (status) {
        pos_release(store, id);
        return status;
    }
    uint32_t slot = record_find(store, id);
    if (slot) queue_begin(RECORD(store, slot), maxsize);
    store_leave(store);
    return id;
}

/* ---- Putting ---- */

static pos_status queue_append(pos_store *store, uint32_t slot, uint32_t message) {
    shared_record *queue = RECORD(store, slot);
    uint32_t index;
    RECORD(store, message)->arrival = ++store->header->last_arrival;
    change_length(queue, +1);
    pos_status status = link_add(store, id_of(store, message), id_of(store, slot), 0, &index);
    if (status) change_length(queue, -1);
    else if (!queue->queue.oldest) queue->queue.oldest = index;
    record_settle(store, message);
    wake_one(store, queue, QUEUE_AWAITS_MESSAGE);
    return status;
}

pos_status pos_queue_put(pos_store *store, pos_id id, pos_id message_id) {
    uint32_t slot;
    pos_status status = enter_queue(store, id, &slot);
    if (status) return status;
    uint32_t message = record_find(store, message_id);
    const shared_record *record = RECORD(store, message);
    if (!message) status = fail_stale();
    else if (record->name || record->parents || record->kind == KIND_QUEUE)
        status = fail(POS_INVALID, "a message cannot be a queue, have a name, or lie in another object");
    else if (is_shut_down(RECORD(store, slot))) status = fail_shut_down();
    else if (!room_in(RECORD(store, slot))) status = fail(POS_TIMEOUT, "the queue is full");
    else status = queue_append(store, slot, message);
    store_leave(store);
    return status;
}

static pos_status queue_put_small(pos_store *store, uint32_t slot, char *const *parts, const uint64_t *sizes,
                                  uint64_t size) {
    uint32_t message;
    heap_extent extent;
    if (room_try(store, size, 0, &message, &extent) || !message) return POS_SLOW;
    for (uint64_t done = 0; done < size; done += *sizes++, parts++)
        if (*sizes) memcpy(BYTES_AT(store, extent.offset + done), *parts, *sizes);
    record_leave_draft(store, message, STATE_SEALED);
    folder_note_use(store);
    return queue_append(store, slot, message) ? POS_SLOW : POS_OK;
}

pos_status pos_try_queue_put_parts(pos_store *store, pos_id id, char *const *parts, const uint64_t *sizes,
                                   size_t count) {
    uint64_t size = 0;
    while (count) size += sizes[--count];
    if (!size || size > POS_SMALL_MAX || !store_try_enter(store)) return POS_SLOW;
    uint32_t slot = find_queue(store, id);
    bool is_open = slot && !is_shut_down(RECORD(store, slot)) && room_in(RECORD(store, slot));
    return (pos_status)store_leave_at_once(store, is_open ? queue_put_small(store, slot, parts, sizes, size)
                                                          : POS_SLOW);
}

/* ---- Getting ---- */

/* Its slot; 0 if there is none, or if it was deleted. */
static uint32_t oldest_message(pos_store *store, const shared_record *queue) {
    return queue->queue.oldest ? record_find(store, LINK(store, queue->queue.oldest)->target) : 0;
}

static void queue_drop_oldest(pos_store *store, uint32_t slot) {
    shared_record *queue = RECORD(store, slot);
    uint32_t index = queue->queue.oldest;
    queue->queue.oldest = LINK(store, index)->previous;
    link_remove(store, index);
    change_length(queue, -1);
    record_settle(store, slot);
    wake_one(store, queue, QUEUE_AWAITS_ROOM);
}

static pos_id queue_take(pos_store *store, uint32_t slot, uint64_t *size) {
    const shared_record *queue = RECORD(store, slot);
    uint32_t message;
    while (!(message = oldest_message(store, queue)) && queue->child_count) queue_drop_oldest(store, slot);
    if (!message) return is_shut_down(queue) ? fail_shut_down() : fail(POS_TIMEOUT, "the queue is empty");
    pos_status status = mark_take(store, message, USE_HOLD);
    if (status) return status;
    queue_drop_oldest(store, slot);
    *size = RECORD(store, message)->size;
    return id_of(store, message);
}

pos_id pos_queue_get(pos_store *store, pos_id id, uint64_t *size) {
    uint32_t slot;
    pos_id result = enter_queue(store, id, &slot);
    if (result) return result;
    result = queue_take(store, slot, size);
    store_leave(store);
    return result;
}

pos_status pos_try_queue_read(pos_store *store, pos_id id, void *buffer, uint64_t *size) {
    if (!store_try_enter(store)) return POS_SLOW;
    uint32_t slot = find_queue(store, id), message = slot ? oldest_message(store, RECORD(store, slot)) : 0;
    /* One that ends quickly is small, has no children, and is in memory. */
    if (!message || !record_ends_quickly(store, message))
        return (pos_status)store_leave_at_once(store, POS_SLOW);
    folder_note_use(store);
    *size = RECORD(store, message)->size;
    memcpy(buffer, BYTES_AT(store, RECORD(store, message)->place), *size);
    queue_drop_oldest(store, slot);
    return (pos_status)store_leave_at_once(store, POS_OK);
}

/* ---- Waiting ---- */

/* How many puts, or gets, would not have to wait. */
static uint32_t turns_for(const shared_record *queue, uint32_t side) {
    return is_shut_down(queue) ? UINT32_MAX : side == QUEUE_AWAITS_ROOM ? room_in(queue) : queue->child_count;
}

/* Unlocked. Returns whether the other side has acted. A producer holds out for a half-empty queue, since
 * taking turns at each message slows both sides. */
static bool spin(const shared_record *queue, uint32_t side, uint32_t maxsize) {
    for (double end = os_now_seconds() + SPIN_SECONDS;;) {
        uint32_t length = atomic_load_explicit(&queue->child_count, memory_order_relaxed);
        if (side == QUEUE_AWAITS_ROOM ? length <= maxsize / 2 : length) return true;
        if (os_now_seconds() >= end) return side == QUEUE_AWAITS_ROOM && length < maxsize;
        for (int pause = 0; pause < PAUSES_PER_LOOK; pause++) os_relax();
    }
}

/* A spin is in vain if the other side is slow, or is waiting for our CPU. Then this thread spins ever less.
 */
static void spin_if_it_helps(const shared_record *queue, uint32_t side, uint32_t maxsize) {
    static _Thread_local struct {
        unsigned waits, left; /* without a spin */
    } rests[2];
    bool for_room = side == QUEUE_AWAITS_ROOM;
    if (rests[for_room].left) rests[for_room].left--;
    else if (spin(queue, side, maxsize)) rests[for_room].waits = 0;
    else rests[for_room].left = rests[for_room].waits = MIN(2 * rests[for_room].waits + 1, REST_MAX);
}

static pos_status fail_still_waiting(void) { return fail(POS_TIMEOUT, "the queue has not changed"); }

static pos_status sleep_on(pos_store *store, pos_id id, uint32_t side, double seconds) {
    uint32_t slot;
    pos_status status = enter_queue(store, id, &slot);
    if (status) return status;
    shared_record *queue = RECORD(store, slot);
    bool must_sleep = !turns_for(queue, side);
    if (must_sleep) queue->queue.word |= side;
    uint32_t seen = queue->queue.word;
    store_leave(store);
    if (!must_sleep) return POS_OK;
    if (!os_futex_wait_bits(&queue->queue.word, seen, side, os_now_seconds() + seconds))
        return fail_still_waiting();

    if ((status = enter_queue(store, id, &slot))) return status;
    queue->queue.word |= side;
    if (turns_for(queue, side) > 1) wake_one(store, queue, side);
    store_leave(store);
    return POS_OK;
}

pos_status pos_queue_wait(pos_store *store, pos_id id, int for_room, double timeout_seconds) {
    uint32_t slot, side = for_room ? QUEUE_AWAITS_ROOM : QUEUE_AWAITS_MESSAGE;
    pos_status status = enter_queue(store, id, &slot);
    if (status) return status;
    const shared_record *queue = RECORD(store, slot);
    uint32_t turns = turns_for(queue, side), maxsize = maxsize_of(queue);
    store_leave(store);
    if (turns) return POS_OK;
    if (timeout_seconds == 0) return fail_still_waiting();
    spin_if_it_helps(queue, side, maxsize);
    return sleep_on(store, id, side, timeout_seconds > 0 ? MIN(timeout_seconds, NAP_SECONDS) : NAP_SECONDS);
}

/* ---- Shutting down, and looking ---- */

pos_status pos_queue_shutdown(pos_store *store, pos_id id, int immediate) {
    uint32_t slot, sides = QUEUE_AWAITS_MESSAGE | QUEUE_AWAITS_ROOM;
    pos_status status = enter_queue(store, id, &slot);
    if (status) return status;
    shared_record *queue = RECORD(store, slot);
    COMMIT(queue->queue.word, (queue->queue.word & ~sides) | QUEUE_SHUT_DOWN);
    while (immediate && queue->child_count) queue_drop_oldest(store, slot);
    wake_later(store, (pending_wake){.word = &queue->queue.word, .bit = sides});
    store_leave(store);
    return POS_OK;
}

pos_status pos_queue_describe(pos_store *store, pos_id id, pos_queue_info *info) {
    uint32_t slot;
    pos_status status = enter_queue(store, id, &slot);
    if (status) return status;
    const shared_record *queue = RECORD(store, slot);
    *info = (pos_queue_info){queue->child_count, maxsize_of(queue), is_shut_down(queue)};
    store_leave(store);
    return POS_OK;
}
