/* Threads make every call at random on a few names, while the main thread forks children that do the
 * same until they are killed. Built for the sanitizers. Usage: workload SECONDS */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "support.h"

#define THREADS 4

typedef struct {
    pos_store *store;
    unsigned random;
    uint64_t size_max;
    pos_id held, ticketed, ticket;
    pos_view *view;
    long calls;
} worker;

static char *NAMES[] = {"a", "b", "c", "d", "e", ".pyobjstore/weak/f"};
static _Atomic bool stopping;
static double seconds;
static pos_id queue;

static uint64_t below(worker *self, uint64_t limit) { return (uint64_t)rand_r(&self->random) % limit; }

static const char *some_name(worker *self) { return NAMES[below(self, LENGTH(NAMES))]; }

static uint64_t some_seed(worker *self) { return 1 + below(self, 1000); }

static uint64_t some_size(worker *self) {
    uint64_t limit = below(self, 40) ? below(self, 3) ? 20 * KB : 600 * KB : self->size_max;
    return 16 + below(self, limit / 8) * 8;
}

/* Anyone may delete any object at any time. */
static bool found(int64_t result) {
    REQUIRE(result >= 0 || result == POS_NOT_FOUND);
    return result >= 0;
}

static void hold_instead(worker *self, pos_id id) {
    pos_release(self->store, self->held);
    self->held = id;
}

static void put(worker *self) {
    hold_instead(self, MUST(payload_put(self->store, some_size(self), some_seed(self), below(self, 2) ? some_name(self) : NULL)));
}

static void create(worker *self) {
    pos_view *draft;
    MUST(pos_create(self->store, some_size(self), below(self, 8) ? 0 : POS_MUTABLE, &self->held, self->held > 0, &draft));
    MUST(pos_expose(draft));
    REQUIRE(!((char *)draft->data)[below(self, draft->size)]);
    payload_fill(draft->data, draft->size, some_seed(self));
    if (below(self, 4)) hold_instead(self, MUST(pos_seal(draft, &(pos_naming){some_name(self), true, 0})));
    else pos_discard(draft);
    memset(draft->data, 0xee, draft->size);
    pos_view_close(draft);
}

static void find(worker *self) {
    uint64_t size;
    pos_id id = CALL(pos_find(self->store, some_name(self), 0, &size));
    if (!found(id)) return;
    hold_instead(self, id);
    char *buffer = malloc(size);
    if (found(CALL(pos_read_into(self->store, id, buffer, size)))) payload_seed(buffer, size);
    free(buffer);
}

static bool found_at_once(int64_t result) { return result != POS_SLOW && found(result); }

static void never_wait(worker *self) {
    pos_store *store = self->store;
    uint64_t buffer[POS_SMALL_MAX / 8], size = 16 + below(self, 1000) * 8, seed = some_seed(self);
    payload_fill(buffer, size, seed);
    pos_id id = pos_try_put_parts(store, (char *[]){(char *)buffer}, &size, 1, &(pos_naming){some_name(self), true, seed});
    if (found_at_once(id)) hold_instead(self, id);
    if (found_at_once(pos_try_read_named(store, some_name(self), buffer, &size))) payload_seed(buffer, size);
    if (!found_at_once(id = pos_try_find(store, some_name(self), &size))) return;
    if (found_at_once(pos_try_read_into(store, id, buffer, size))) payload_seed(buffer, size);
    pos_id ticket = pos_try_ticket(store, id);
    if (found_at_once(ticket)) {
        pos_id again = pos_try_redeem(store, id, ticket);
        pos_release(store, again == POS_SLOW ? CALL(pos_redeem(store, id, ticket)) : again);
    }
    if (pos_try_release(store, id)) pos_release(store, id);
}

static void close_view(worker *self) {
    if (self->view) payload_seed(self->view->data, self->view->size);
    pos_view_close(self->view);
    self->view = NULL;
}

static void view(worker *self) {
    close_view(self);
    found(CALL(pos_map(self->store, self->held, below(self, 2) ? POS_MAP_SHARED : 0, &self->view)));
}

static void scribble(worker *self) {
    pos_view *own;
    if (!found(CALL(pos_map(self->store, self->held, 0, &own)))) return;
    payload_seed(own->data, own->size);
    ((char *)own->data)[below(self, own->size)] ^= 1;
    pos_view_close(own);
}

static void pass_ticket(worker *self) {
    pos_id ticket = CALL(pos_ticket(self->store, self->held)), ticketed = self->held;
    if (self->ticket > 0 && found(CALL(pos_redeem(self->store, self->ticketed, self->ticket)))) hold_instead(self, self->ticketed);
    self->ticket = found(ticket) ? ticket : 0;
    self->ticketed = ticketed;
}

static void delete(worker *self) {
    found(CALL(below(self, 2) ? pos_delete(self->store, self->held) : pos_delete_named(self->store, some_name(self))));
}

static void claim(worker *self) {
    const char *name = some_name(self);
    uint64_t version = 1 + below(self, 2);
    pos_id id = CALL(pos_claim(self->store, name, version, 0.002, &(uint64_t){0}));
    if (id == POS_TIMEOUT) return;
    if (!id) {
        id = MUST(payload_put(self->store, some_size(self), version, name));
        MUST(pos_unclaim(self->store, name));
    }
    REQUIRE(id > 0);
    hold_instead(self, id);
    int64_t seed = payload_get(self->store, id);
    REQUIRE(!found(seed) || seed == (int64_t)version);
}

static void pass_array(worker *self) {
    uint64_t items[24];
    payload_fill(items, sizeof items, some_seed(self));
    pos_array array = {.dtype = "<u8", .dimensions = 2, .shape = {4, 6}, .data = items, .size = sizeof items};
    pos_release(self->store, MUST(pos_array_put(self->store, &array, &(pos_naming){"array", true, 0})));
    pos_view *opened;
    MUST(pos_array_get(self->store, "array", -1, &array, &opened));
    REQUIRE(array.dimensions == 2 && array.shape[1] == 6 && array.size == sizeof items);
    payload_seed(array.data, array.size);
    pos_view_close(opened);
}

static bool went_through(int64_t result) {
    REQUIRE(result >= 0 || result == POS_TIMEOUT);
    return result >= 0;
}

static void send_message(worker *self) {
    uint64_t buffer[POS_SMALL_MAX / 8], size = 16 + below(self, 1000) * 8;
    payload_fill(buffer, size, some_seed(self));
    if (below(self, 2) && !pos_try_queue_put_parts(self->store, queue, (char *[]){(char *)buffer}, &size, 1)) return;
    if (!went_through(CALL(pos_queue_wait(self->store, queue, true, 0.001)))) return;
    pos_id id = MUST(payload_put(self->store, some_size(self), some_seed(self), NULL));
    went_through(CALL(pos_queue_put(self->store, queue, id)));
    pos_release(self->store, id);
}

static void receive_message(worker *self) {
    uint64_t buffer[POS_SMALL_MAX / 8], size;
    if (below(self, 2) && !pos_try_queue_read(self->store, queue, buffer, &size)) payload_seed(buffer, size);
    else if (went_through(CALL(pos_queue_wait(self->store, queue, false, 0.001)))) {
        pos_id id = CALL(pos_queue_get(self->store, queue, &size));
        if (went_through(id)) MUST(payload_get(self->store, id));
        pos_release(self->store, id);
    }
}

static void look(worker *self) {
    char text[1024];
    pos_object_info infos[8];
    pos_id child;
    MUST(pos_list(self->store, &(uint32_t){0}, infos, LENGTH(infos)));
    MUST(pos_list_names(self->store, &(uint32_t){0}, text, sizeof text));
    MUST(pos_get_stats(self->store, &(pos_stats){0}));
    REQUIRE(pos_session_alive(self->store, MUST(pos_session(self->store))));
    found(CALL(pos_describe(self->store, self->held, infos)));
    found(CALL(pos_holder_pids(self->store, self->held, (int32_t[4]){0}, 4)));
    if (CALL(pos_children(self->store, self->held, &child, 1)) == 1) found(payload_get(self->store, child));
    int64_t waited = CALL(pos_wait(self->store, NAMES, LENGTH(NAMES), LENGTH(NAMES) - 1, 0.001, text));
    REQUIRE(!waited || waited == POS_TIMEOUT);
}

static void tidy(worker *self) { MUST(below(self, 8) ? pos_check(self->store) : pos_trim(self->store)); }

static void (*const ACTIONS[])(worker *) = {put, put, create, find, find, never_wait, view, scribble,
                                            pass_ticket, delete, claim, pass_array, look, tidy, send_message, receive_message};

static void act(worker *self) {
    ACTIONS[below(self, LENGTH(ACTIONS))](self);
    self->calls++;
}

static void finish(worker *self) {
    close_view(self);
    hold_instead(self, 0);
}

static void *work(void *self) {
    while (!stopping) act(self);
    finish(self);
    return NULL;
}

/* Returns whether the child got to work. One may not: a sanitizer's own locks do not survive a fork. */
static bool fork_and_kill(worker *self, _Atomic long *child_calls) {
    put(self);
    view(self);
    *child_calls = 0;
    int pid = fork(), status;
    REQUIRE(pid >= 0);
    if (!pid) {
        self->size_max = MB; /* ThreadSanitizer allows no new thread here */
        for (close_view(self);; ++*child_calls) act(self);
    }
    finish(self);
    long wanted = 1 + (long)below(self, 30);
    for (double end = now_seconds() + 0.2; *child_calls < wanted && now_seconds() < end;) usleep(200);
    kill(pid, SIGKILL);
    REQUIRE(waitpid(pid, &status, 0) == pid && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    return *child_calls;
}

static long run_workload(const void *capacity) {
    int fd = store_file();
    pos_store *store;
    MUST(store_format(fd, *(const uint64_t *)capacity));
    MUST(store_open(fd, &store));
    queue = MUST(pos_queue_create(store, 3));
    worker workers[THREADS + 1];
    pthread_t threads[THREADS];
    for (unsigned i = 0; i <= THREADS; i++) workers[i] = (worker){.store = store, .random = i, .size_max = 20 * MB};
    for (int i = 0; i < THREADS; i++) REQUIRE(!pthread_create(&threads[i], NULL, work, &workers[i]));

    _Atomic long *child_calls = shared_zeros(sizeof *child_calls);
    long children = 0, calls = 0;
    for (double end = now_seconds() + seconds; children < 10 || now_seconds() < end;)
        children += fork_and_kill(&workers[THREADS], child_calls);
    stopping = true;
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        calls += workers[i].calls;
    }
    MUST(pos_check(store));
    pos_release(store, queue);
    store_delete_all(store);
    require_nothing_left(store, fd, 0);
    pos_close(store);
    return calls;
}

int main(int count, char **arguments) {
    REQUIRE(count == 2);
    seconds = atof(arguments[1]);
    run_test("threads, forks and kills", "in a store that spills", run_workload, &(uint64_t){2 * MB});
    run_test("threads, forks and kills", "in a store with huge pages", run_workload, &(uint64_t){128 * MB});
    return tests_exit_status();
}
