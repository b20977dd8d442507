/* For fuzz.c: each byte of an input is a call on one of two queues, and a plain array says what must come of it. */
#include "store.h"
#include "support.h"

#define CALLS_MAX 200

typedef struct {
    pos_id id;
    uint32_t maxsize, first, end;
    bool is_shut_down;
    struct {
        uint64_t seed; /* 0 once it is deleted */
        pos_id id;     /* 0 if nobody ever held it */
    } messages[CALLS_MAX];
} expected_queue;

static pos_store *store;

static void put(expected_queue *queue, uint64_t seed, uint64_t size, bool quickly) {
    bool is_full = queue->maxsize && queue->end - queue->first == queue->maxsize;
    pos_status due = queue->is_shut_down ? POS_SHUT_DOWN : is_full ? POS_TIMEOUT : POS_OK;
    uint64_t bytes[POS_SMALL_MAX / 8];
    pos_id id = 0;
    payload_fill(bytes, MIN(size, sizeof bytes), seed);
    if (quickly && !pos_try_queue_put_parts(store, queue->id, (char *[]){(char *)bytes}, &size, 1)) {
        REQUIRE(!due);
    } else {
        id = MUST(payload_put(store, size, seed, NULL));
        REQUIRE(pos_queue_put(store, queue->id, id) == due);
        REQUIRE(due || pos_queue_put(store, queue->id, id) == POS_INVALID);
        pos_release(store, id);
    }
    if (due) return;
    queue->messages[queue->end].seed = seed;
    queue->messages[queue->end++].id = id;
}

static void get(expected_queue *queue, bool quickly) {
    uint64_t bytes[POS_SMALL_MAX / 8], size, seed = 0;
    while (!seed && queue->first < queue->end) seed = queue->messages[queue->first++].seed;
    if (quickly && !pos_try_queue_read(store, queue->id, bytes, &size)) {
        REQUIRE(payload_seed(bytes, size) == seed);
        return;
    }
    pos_id id = pos_queue_get(store, queue->id, &size);
    REQUIRE(seed ? payload_get(store, id) == (int64_t)seed : id == (queue->is_shut_down ? POS_SHUT_DOWN : POS_TIMEOUT));
    pos_release(store, id);
}

/* Only the oldest, since a recovery moves a deleted message to that end. */
static void delete_oldest(expected_queue *queue) {
    if (queue->first == queue->end || !queue->messages[queue->first].id || !queue->messages[queue->first].seed) return;
    MUST(pos_delete(store, queue->messages[queue->first].id));
    queue->messages[queue->first].seed = 0;
}

static void shut_down(expected_queue *queue, bool immediate) {
    MUST(pos_queue_shutdown(store, queue->id, immediate));
    queue->is_shut_down = true;
    if (immediate) queue->first = queue->end;
}

static void recover_now(void) {
    MUST(store_enter(store));
    recover(store);
    store_leave(store);
}

static void compare(const expected_queue *queue) {
    pos_queue_info info;
    MUST(pos_queue_describe(store, queue->id, &info));
    REQUIRE(info.length == queue->end - queue->first && info.maxsize == queue->maxsize && info.is_shut_down == queue->is_shut_down);
    REQUIRE(!pos_queue_wait(store, queue->id, false, 0) == (info.length || info.is_shut_down));
}

void fuzz_queues(const uint8_t *data, size_t size) {
    if (!store) {
        int fd = store_file();
        MUST(store_format(fd, 32 * MB));
        MUST(store_open(fd, &store));
    }
    expected_queue queues[2] = {{.maxsize = 0}, {.maxsize = data[0] % 8}};
    for (int i = 0; i < 2; i++) queues[i].id = MUST(pos_queue_create(store, queues[i].maxsize));
    for (size_t i = 1; i < MIN(size, CALLS_MAX); i++) {
        expected_queue *queue = &queues[data[i] & 1];
        bool variant = data[i] & 2;
        unsigned call = data[i] >> 2;
        if (call < 32) put(queue, i, call == 31 ? 20 * KB : 8 + call * 40, variant);
        else if (call < 54) get(queue, variant);
        else if (call < 58) compare(queue);
        else if (call < 60) delete_oldest(queue);
        else if (call < 63) recover_now();
        else shut_down(queue, variant);
    }
    MUST(pos_check(store));
    while (queues[1].first < queues[1].end) get(&queues[1], true);
    for (int i = 0; i < 2; i++) pos_release(store, queues[i].id);
    REQUIRE(!heap_used_bytes(store));
}
