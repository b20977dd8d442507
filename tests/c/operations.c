#include "operations.h"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "steps.h"
#include "store.h" /* to make time pass, and to find spill files */

#define TRY(call)                        \
    do {                                 \
        int64_t tried = CALL(call);      \
        if (tried < 0) return tried;     \
    } while (0)

static const pos_naming AS_TARGET = {TARGET, true, NEW};

static int64_t released(scene *at, pos_id id) {
    pos_release(at->store, id);
    return id;
}

static pos_id ask_ticket(scene *at) {
    at->tickets_asked++;
    return pos_ticket(at->store, at->id);
}

/* ---- Preparations ---- */

static void hold_one(scene *at) { at->id = MUST(payload_put(at->store, at->size, OLD, NULL)); }

static void name_one(scene *at) { at->id = released(at, MUST(payload_put(at->store, at->size, OLD, TARGET))); }

static void ticket_one(scene *at) {
    hold_one(at);
    at->ticket = MUST(ask_ticket(at));
    released(at, at->id);
}

static void view_one(scene *at) {
    name_one(at);
    MUST(pos_map(at->store, at->id, 0, &at->view));
}

static void view_one_with_a_weak_name(scene *at) {
    at->id = MUST(payload_put(at->store, at->size, OLD, ".pyobjstore/weak/copy"));
    MUST(pos_map(at->store, at->id, 0, &at->view));
    released(at, at->id);
}

static void leave_warm_memory(scene *at) {
    released(at, MUST(payload_put(at->store, at->size, OLD, NULL)));
    released(at, MUST(payload_put(at->store, 9000, OLD, NULL)));
}

/* Seals a draft that was filled in place. Closes it either way. */
static int64_t fill_and_seal(pos_view *draft, uint64_t seed, const pos_naming *naming) {
    int64_t result = CALL(pos_expose(draft));
    if (!result) {
        for (uint64_t i = 0; i < draft->size; i += 8) REQUIRE(!*(uint64_t *)((char *)draft->data + i));
        payload_fill(draft->data, draft->size, seed);
        result = CALL(pos_seal(draft, naming));
    }
    if (result > 0) memset(draft->data, 0xee, draft->size); /* must never reach the object */
    pos_view_close(draft);
    return result;
}

/* A chain of three, each of which alone keeps the next. */
static void hold_chain(scene *at) {
    hold_one(at);
    for (int depth = 0; depth < 2; depth++) {
        pos_view *draft;
        MUST(pos_create(at->store, SMALL, 0, (pos_id[]){at->id, at->id}, 2, &draft));
        released(at, at->id);
        at->id = MUST(fill_and_seal(draft, OLD, NULL));
    }
}

static void name_chain_with_tickets(scene *at) {
    hold_chain(at);
    pos_view *draft;
    MUST(pos_create(at->store, SMALL, 0, &at->id, 1, &draft));
    released(at, at->id);
    at->id = MUST(fill_and_seal(draft, OLD, &(pos_naming){TARGET, false, OLD}));
    for (int i = 0; i < 2; i++) MUST(ask_ticket(at));
}

static void name_one_with_a_ticket(scene *at) {
    name_one(at);
    MUST(ask_ticket(at));
    at->must_survive = at->id;
}

static void open_draft(scene *at) {
    MUST(pos_create(at->store, at->size, 0, NULL, 0, &at->view));
    MUST(pos_expose(at->view));
}

static void await_success(int pid) {
    int status;
    REQUIRE(pid > 0 && waitpid(pid, &status, 0) == pid && !status);
}

static void leave_a_dead_process(scene *at) {
    int pid = fork();
    if (pid) return await_success(pid);
    hold_chain(at);
    MUST(pos_map(at->store, MUST(payload_put(at->store, LARGE, OLD, NULL)), 0, &at->view));
    open_draft(at);
    REQUIRE(!MUST(pos_claim(at->store, TARGET, NEW, 0, &(uint64_t){0})));
    _exit(0);
}

static void hold_much(scene *at) {
    view_one(at);
    hold_chain(at);
}

static void name_one_and_close_descriptors(scene *at) {
    name_one(at);
    close(pos_descriptor(at->store));
}

static pos_id ask_ticket_for_pipe(scene *at, pos_id id, bool is_open) {
    int ends[2];
    struct stat status;
    REQUIRE(!pipe(ends) && !fstat(ends[0], &status) && !close(ends[1]) && (is_open || !close(ends[0])));
    at->tickets_asked++;
    return MUST(pos_ticket_for_pipe(at->store, id, (uint32_t)status.st_ino));
}

static void ticket_for_two_pipes(scene *at) {
    hold_one(at);
    ask_ticket_for_pipe(at, at->id, true);
    at->must_survive = released(at, at->id);
    hold_chain(at);
    ask_ticket_for_pipe(at, at->id, false);
    released(at, at->id);
}

static void ticket_a_chain(scene *at) {
    hold_chain(at);
    MUST(ask_ticket(at));
    at->must_survive = released(at, at->id);
}

/* ---- Operations ---- */

static int64_t put(scene *at) { return released(at, payload_put(at->store, at->size, NEW, NULL)); }

static int64_t put_named(scene *at) { return released(at, payload_put(at->store, at->size, NEW, TARGET)); }

static int64_t create_with(scene *at, unsigned flags, const pos_id *children, size_t count) {
    pos_view *draft;
    TRY(pos_create(at->store, at->size, flags, children, count, &draft));
    return released(at, fill_and_seal(draft, NEW, &AS_TARGET));
}

static int64_t create(scene *at) { return create_with(at, 0, NULL, 0); }

static int64_t create_mutable(scene *at) { return create_with(at, POS_MUTABLE, NULL, 0); }

static int64_t create_parent(scene *at) { return create_with(at, 0, (pos_id[]){at->id, at->id, at->id}, 3); }

static int64_t write_in_halves(scene *at) {
    pos_view *draft;
    TRY(pos_create(at->store, at->size, 0, NULL, 0, &draft));
    char *bytes = malloc(at->size);
    payload_fill(bytes, at->size, NEW);
    int64_t result = 0;
    for (uint64_t half = at->size / 2, offset = 0; !result && offset < at->size; offset += half)
        result = CALL(pos_write(draft, &offset, (char *[]){bytes + offset}, &half, 1));
    if (!result) result = CALL(pos_seal(draft, &AS_TARGET));
    pos_view_close(draft);
    free(bytes);
    return released(at, result);
}

static int64_t fill_lent(scene *at) {
    pos_view *draft;
    TRY(pos_create(at->store, at->size, 0, NULL, 0, &draft));
    int64_t result = CALL(pos_lend(draft));
    if (!result) {
        payload_fill(draft->data, draft->size, NEW);
        result = CALL(pos_seal(draft, &AS_TARGET));
    }
    pos_view_close(draft);
    return released(at, result);
}

static int64_t put_in_parts(scene *at) {
    char *bytes = malloc(at->size);
    payload_fill(bytes, at->size, NEW);
    uint64_t sizes[] = {3, 0, at->size - 103, 100};
    char *parts[] = {bytes, bytes + 3, bytes + 3, bytes + at->size - 100};
    int64_t result = CALL(pos_put_parts(at->store, parts, sizes, LENGTH(parts), &AS_TARGET));
    free(bytes);
    return released(at, result);
}

static int64_t discard(scene *at) {
    pos_view *draft;
    TRY(pos_create(at->store, at->size, 0, &at->id, 1, &draft));
    int64_t result = CALL(pos_expose(draft));
    pos_discard(draft);
    if (!result) memset(draft->data, 0xee, draft->size);
    pos_view_close(draft);
    return result;
}

static int64_t get(scene *at) {
    pos_id id = CALL(pos_find(at->store, TARGET, 0, &(uint64_t){0}));
    int64_t seed = id < 0 ? id : payload_get(at->store, id);
    released(at, id);
    REQUIRE(seed < 0 || seed == OLD);
    return seed;
}

/* The second view may reuse the first one's mapping, and the third must not show the second's writes. */
static int64_t get_thrice(scene *at) {
    for (int turn = 0; turn < 3; turn++) {
        pos_view *view;
        TRY(pos_map(at->store, at->id, 0, &view));
        REQUIRE(payload_seed(view->data, view->size) == OLD);
        if (turn == 1) ((char *)view->data)[view->size - 1] ^= 1;
        pos_view_close(view);
    }
    return 0;
}

static int64_t get_shared(scene *at) {
    pos_view *view;
    TRY(pos_map(at->store, at->id, POS_MAP_SHARED, &view));
    REQUIRE(payload_seed(view->data, view->size) == OLD);
    pos_view_close(view);
    return 0;
}

static int64_t copy_out(scene *at) {
    char *buffer = malloc(at->size);
    int64_t result = CALL(pos_read_into(at->store, at->id, buffer, at->size));
    REQUIRE(result || payload_seed(buffer, at->size) == OLD);
    free(buffer);
    return result;
}

static int64_t copy_out_by_name(scene *at) {
    uint64_t buffer[POS_SMALL_MAX / 8], size;
    TRY(QUICKLY(at->store, pos_try_read_named(at->store, TARGET, buffer, &size)));
    REQUIRE(size == SMALL && payload_seed(buffer, SMALL) == OLD);
    return 0;
}

static int64_t replace_without_waiting(scene *at) {
    uint64_t bytes[SMALL / 8], size = SMALL;
    payload_fill(bytes, size, NEW);
    pos_id id = pos_try_put_parts(at->store, (char *[]){(char *)bytes}, &size, 1, &AS_TARGET);
    if (id == POS_SLOW) return put_named(at);
    if (pos_try_release(at->store, id)) pos_release(at->store, id);
    return id;
}

static int64_t wait_in_vain(scene *at) {
    char present[2];
    int64_t result = CALL(pos_wait(at->store, (char *[]){TARGET, "never"}, 2, 2, 1e-4, present));
    REQUIRE(result < 0 && (result != POS_TIMEOUT || (present[0] && !present[1])));
    return result == POS_TIMEOUT ? 0 : result;
}

static int64_t release(scene *at) { return released(at, at->id); }

static int64_t ticket(scene *at) {
    TRY(ask_ticket(at));
    at->must_survive = at->id;
    return release(at);
}

static int64_t redeem(scene *at) {
    TRY(pos_redeem(at->store, at->id, at->ticket));
    return release(at);
}

static int64_t delete(scene *at) { return CALL(pos_delete(at->store, at->id)); }

static int64_t delete_by_name(scene *at) { return CALL(pos_delete_named(at->store, TARGET)); }

static int64_t remove_name(scene *at) { return CALL(pos_remove_name(at->store, TARGET)); }

static int64_t delete_under_view(scene *at) {
    TRY(delete(at));
    REQUIRE(payload_seed(at->view->data, at->view->size) == OLD);
    pos_view_close(at->view);
    return 0;
}

static int64_t close_last_view(scene *at) {
    pos_view_close(at->view);
    REQUIRE(CALL(pos_hold(at->store, at->id)) == POS_NOT_FOUND);
    return 0;
}

static int64_t claim(scene *at) {
    pos_id found = CALL(pos_claim(at->store, TARGET, NEW, 0, &(uint64_t){0}));
    if (found < 0) return found;
    REQUIRE(!found);
    int64_t result = put_named(at);
    MUST(pos_unclaim(at->store, TARGET));
    return result;
}

/* Makes a call that finds every ticket that much older, and the chores due. */
static int64_t call_later(scene *at, int seconds, pos_stats *stats) {
    shared_header *header = at->store->header;
    for (uint32_t link = 1; link < COUNT(at->store, TABLE_LINKS); link++) LINK(at->store, link)->made_at -= seconds;
    header->last_tick_ms = header->last_pipe_look_ms = header->last_survey_ms = 0;
    return CALL(pos_get_stats(at->store, stats));
}

/* A chore that fails is left for a later call. */
static int64_t outwait_closed_pipe(scene *at) {
    for (int looks = 0; looks < 8 && CALL(pos_describe(at->store, at->id, &(pos_object_info){0})) != POS_NOT_FOUND; looks++)
        TRY(call_later(at, 6, &(pos_stats){0}));
    REQUIRE(steps_upset_happened() || steps_refused || CALL(pos_hold(at->store, at->id)) == POS_NOT_FOUND);
    return 0;
}

static int64_t outwait_old_tickets(scene *at) {
    pos_stats stats = {0};
    /* The chain's last object, and a bystander's. */
    for (int looks = 0; looks < 8 && stats.spilled_objects < 2; looks++) TRY(call_later(at, 61, &stats));
    REQUIRE(steps_upset_happened() || stats.spilled_objects == 2);
    return 0;
}

static void name_one_and_lose_its_file(scene *at) {
    char path[POS_PATH_MAX + 32];
    at->id = released(at, MUST(payload_put(at->store, at->size, NEW, TARGET)));
    snprintf(path, sizeof path, "%s/%lx", at->store->label.identity.spill_path, (unsigned long)at->id);
    REQUIRE(!unlink(path));
    at->lost = at->id;
}

static int64_t claim_what_was_lost(scene *at) {
    pos_id found = released(at, CALL(pos_claim(at->store, TARGET, NEW, 0, &(uint64_t){0})));
    /* In doubt, the file is there. */
    REQUIRE(found <= 0 || steps_upset_happened());
    int64_t result = found < 0 ? found : put_named(at);
    MUST(pos_unclaim(at->store, TARGET));
    return result;
}

static int64_t wake_waiters(scene *at) {
    char present[2];
    int64_t result = CALL(pos_wait(at->store, (char *[]){TARGET, "never"}, 2, 1, 1e-4, present));
    return result == POS_TIMEOUT ? put_named(at) : result;
}

static int64_t trim(scene *at) { return CALL(pos_trim(at->store)); }

static int64_t reap(scene *at) { return CALL(pos_get_stats(at->store, &(pos_stats){0})); }

static int64_t check(scene *at) { return CALL(pos_check(at->store)); }

/* The parent drops everything, and reuses the memory, before the child looks at what it inherited. */
static int64_t fork_and_drop(scene *at) {
    int dropped[2], status;
    REQUIRE(!pipe(dropped));
    int pid = fork();
    close(dropped[!pid]);
    if (!pid) {
        REQUIRE(!read(dropped[0], &status, 1));
        REQUIRE(payload_seed(at->view->data, at->view->size) == OLD);
        int64_t seed = payload_get(at->store, at->id);
        REQUIRE(seed == OLD || seed == POS_SYSTEM || seed == POS_FULL);
        _exit(0);
    }
    pos_view_close(at->view);
    release(at);
    put(at);
    close(dropped[1]);
    REQUIRE(waitpid(pid, &status, 0) == pid && (!status || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)));
    return 0;
}

static void view_unnamed_and_hold_chain(scene *at) {
    hold_one(at);
    MUST(pos_map(at->store, at->id, 0, &at->view));
    hold_chain(at);
}

static int64_t fork_with_draft(scene *at) {
    payload_fill(at->view->data, at->size, NEW);
    int pid = fork(), status;
    if (!pid) {
        /* This must never reach the parent's draft. A child that can map nothing may crash instead. */
        prctl(PR_SET_DUMPABLE, 0);
        memset(at->view->data, 0xee, at->size);
        _exit(0);
    }
    REQUIRE(waitpid(pid, &status, 0) == pid && !WEXITSTATUS(status));
    TRY(released(at, CALL(pos_seal(at->view, &AS_TARGET))));
    pos_view_close(at->view);
    return 0;
}

static int64_t join_and_leave(scene *at) {
    pos_store *again;
    TRY(store_open(at->fd, &again));
    int64_t result = CALL(pos_find(again, TARGET, 0, &(uint64_t){0}));
    pos_close(again);
    if (result > 0) pos_release(again, result);
    return result;
}

/* A newcomer's marks need memory, which it must get by spilling inside the lock. */
static int64_t join_when_full(scene *at) {
    TRY(pos_trim(at->store));
    steps_memory_is_full = true;
    int64_t result = join_and_leave(at);
    REQUIRE(!atomic_exchange(&steps_memory_is_full, false) || result < 0);
    return result;
}

static int64_t format(scene *at) { return store_format(at->blank_fd, MB); }

static int64_t destroy(scene *at) { return CALL(pos_destroy(at->store)); }

/* The survivor's own objects take about 500 KiB. */
#define ROOMY (8 * MB)
#define WITH_HUGE_PAGES (64 * MB)
#define TIGHT (700 * KB)

/* ---- Shared bytes. trial.c reads every borrower's home, whatever has happened to it. ---- */

/* Puts the target on this memory, if it is sure to be unwritten. A sweep may take away what makes it sure. */
static int64_t put_borrower(scene *at, const void *data, uint64_t seed) {
    pos_range range;
    pos_view *draft;
    bool borrows = data && pos_locate(at->store, data, at->size, &range) && pos_may_borrow(at->store, data, at->size);
    REQUIRE(borrows || steps_upset_happened() || steps_refused & ~NO_PAGEMAP_SCAN);
    TRY(pos_create(at->store, SMALL, 0, &range.home, borrows, &draft));
    return released(at, fill_and_seal(draft, seed, &(pos_naming){TARGET, true, seed}));
}

static int64_t borrow_from_a_view(scene *at) {
    pos_view *view;
    TRY(pos_map(at->store, at->id, 0, &view));
    int64_t result = put_borrower(at, view->data, NEW);
    ((char *)view->data)[at->size / 2] ^= 1;
    REQUIRE(!pos_may_borrow(at->store, view->data, at->size));
    pos_view_close(view);
    return result;
}

static int64_t put_an_allocation(scene *at, uint64_t seed) {
    char *data = pos_allocate(at->store, at->size, true);
    for (uint64_t i = 0; data && i < at->size; i++) REQUIRE(!data[i]);
    if (data) payload_fill(data, at->size, seed);
    int64_t result = put_borrower(at, data, seed);
    if (data && result > 0) memset(data, 0xee, at->size); /* must never reach the home */
    REQUIRE(!data || pos_free(at->store, data));
    return result;
}

static int64_t borrow_from_an_allocation(scene *at) { return put_an_allocation(at, NEW); }

static void name_a_borrower(scene *at) { at->id = MUST(put_an_allocation(at, OLD)); }

static void borrow_from_one(scene *at) {
    hold_one(at);
    MUST(borrow_from_a_view(at));
}

static int64_t spill_a_home(scene *at) { return released(at, payload_put(at->store, at->size, NEW, NULL)); }

/* ---- Queues. trial.c takes what is left in them. ---- */

static int64_t put_message(scene *at, pos_id queue, uint64_t size, int64_t seed) {
    pos_id id = payload_put(at->store, size, (uint64_t)seed, NULL);
    int64_t result = id < 0 ? id : CALL(pos_queue_put(at->store, queue, id));
    released(at, id);
    return result;
}

/* Links are used again, so the order of their indexes is not that of the messages. */
static void hold_a_queue(scene *at) {
    at->id = MUST(pos_queue_create(at->store, 4));
    for (int seed = 1; seed <= 5; seed++) {
        if (seed == 4)
            for (int i = 0; i < 2; i++) released(at, MUST(pos_queue_get(at->store, at->id, &(uint64_t){0})));
        MUST(put_message(at, at->id, seed == 3 ? at->size : 64, seed));
    }
    REQUIRE(CALL(pos_queue_wait(at->store, at->id, true, 0)) == POS_OK);
}

static void keep_a_queue(scene *at, int taken, int added) {
    hold_a_queue(at);
    MUST(ask_ticket(at));
    at->queue = at->id;
    at->after.first = (at->before.first = 3) + taken;
    at->after.end = (at->before.end = 6) + added;
    /* As if both sides were asleep. */
    RECORD(at->store, slot_of(at->id))->queue.word |= QUEUE_AWAITS_MESSAGE | QUEUE_AWAITS_ROOM;
}

static void queue_to_keep(scene *at) { keep_a_queue(at, 0, 0); }

static void queue_to_put_to(scene *at) { keep_a_queue(at, 0, 1); }

static void queue_to_get_from(scene *at) { keep_a_queue(at, 1, 0); }

static void queue_out_of_order(scene *at) {
    queue_to_keep(at);
    MUST(store_enter(at->store));
    recover(at->store);
    store_leave(at->store);
}

static int64_t make_queue(scene *at) { return released(at, CALL(pos_queue_create(at->store, 0))); }

static int64_t enqueue(scene *at) { return put_message(at, at->queue, at->size, 6); }

static int64_t enqueue_without_waiting(scene *at) {
    uint64_t bytes[SMALL / 8], size = SMALL;
    payload_fill(bytes, size, 6);
    return pos_try_queue_put_parts(at->store, at->queue, (char *[]){(char *)bytes}, &size, 1) ? enqueue(at) : 0;
}

static int64_t dequeue(scene *at) {
    uint64_t size;
    pos_id id = CALL(pos_queue_get(at->store, at->queue, &size));
    if (id < 0) return id;
    int64_t seed = payload_get(at->store, id);
    REQUIRE(size == at->size && (seed == 3 || (seed < 0 && steps_upset_happened())));
    return released(at, id);
}

static int64_t dequeue_without_waiting(scene *at) {
    uint64_t buffer[POS_SMALL_MAX / 8], size;
    TRY(QUICKLY(at->store, pos_try_queue_read(at->store, at->queue, buffer, &size)));
    REQUIRE(payload_seed(buffer, size) == 3);
    return 0;
}

static int64_t describe_queue(scene *at) {
    pos_queue_info info;
    TRY(pos_queue_describe(at->store, at->queue, &info));
    REQUIRE(info.length == 3);
    return 0;
}

static int64_t shut_down(scene *at) { return CALL(pos_queue_shutdown(at->store, at->id, !at->queue)); }

static void hold_an_empty_queue(scene *at) { at->id = MUST(pos_queue_create(at->store, 0)); }

static int64_t await_a_message(scene *at) {
    int64_t result = CALL(pos_queue_wait(at->store, at->id, false, 1e-4));
    REQUIRE(result < 0 || steps_upset_happened());
    return result == POS_TIMEOUT ? 0 : result;
}

const operation OPERATIONS[] = {
    {"put small", ROOMY, 200, NULL, put, ABSENT, ABSENT, PLAIN},
    {"put large", ROOMY, LARGE, NULL, put, ABSENT, ABSENT, PLAIN},
    {"put named", ROOMY, SMALL, NULL, put_named, ABSENT, NEW, PLAIN},
    {"put into warm memory", ROOMY, LARGE, leave_warm_memory, put_named, ABSENT, NEW, PLAIN},
    {"put into a huge page", WITH_HUGE_PAGES, LARGE, NULL, put_named, ABSENT, NEW, PLAIN},
    {"put with threads", WITH_HUGE_PAGES, HUGE, NULL, put_named, ABSENT, NEW, PLAIN},
    {"replace small", ROOMY, SMALL, name_one, put_named, OLD, NEW, PLAIN},
    {"replace without waiting", ROOMY, SMALL, name_one, replace_without_waiting, OLD, NEW, PLAIN},
    {"replace large", ROOMY, LARGE, name_one, put_named, OLD, NEW, PLAIN},
    {"create small", ROOMY, SMALL, leave_warm_memory, create, ABSENT, NEW, PLAIN},
    {"create large", ROOMY, LARGE, leave_warm_memory, create, ABSENT, NEW, PLAIN},
    {"create mutable", ROOMY, SMALL, NULL, create_mutable, ABSENT, NEW, PLAIN},
    {"create with children", ROOMY, SMALL, hold_one, create_parent, ABSENT, NEW, PLAIN},
    {"write in halves", ROOMY, LARGE, NULL, write_in_halves, ABSENT, NEW, PLAIN},
    {"put small parts", ROOMY, SMALL, NULL, put_in_parts, ABSENT, NEW, PLAIN},
    {"put large parts", ROOMY, LARGE, NULL, put_in_parts, ABSENT, NEW, PLAIN},
    {"fill a lent draft", ROOMY, LARGE, leave_warm_memory, fill_lent, ABSENT, NEW, PLAIN},
    {"discard", ROOMY, MEDIUM, hold_one, discard, ABSENT, ABSENT, PLAIN},
    {"get a copy", ROOMY, MEDIUM, name_one, get, OLD, OLD, PLAIN},
    {"get a mapping", ROOMY, LARGE, name_one, get, OLD, OLD, MAPS},
    {"get a spare mapping", WITH_HUGE_PAGES, LARGE, name_one, get_thrice, OLD, OLD, MAPS},
    {"get shared", ROOMY, MEDIUM, name_one, get_shared, OLD, OLD, PLAIN},
    {"get with descriptors closed", ROOMY, LARGE, name_one_and_close_descriptors, get, OLD, OLD, REOPENS},
    {"read", ROOMY, MEDIUM, name_one, copy_out, OLD, OLD, PLAIN},
    {"read by name", ROOMY, SMALL, name_one, copy_out_by_name, OLD, OLD, PLAIN},
    {"wait", ROOMY, SMALL, name_one, wait_in_vain, OLD, OLD, PLAIN},
    {"release", ROOMY, MEDIUM, hold_one, release, ABSENT, ABSENT, PLAIN},
    {"release a chain", ROOMY, MEDIUM, hold_chain, release, ABSENT, ABSENT, PLAIN},
    {"ticket", ROOMY, SMALL, hold_one, ticket, ABSENT, ABSENT, PLAIN},
    {"redeem", ROOMY, SMALL, ticket_one, redeem, ABSENT, ABSENT, PLAIN},
    {"delete a chain", ROOMY, MEDIUM, name_chain_with_tickets, delete, OLD, ABSENT, PLAIN},
    {"delete by name", ROOMY, MEDIUM, name_one, delete_by_name, OLD, ABSENT, PLAIN},
    {"remove the name that keeps an object", ROOMY, MEDIUM, name_one, remove_name, OLD, ABSENT, PLAIN},
    {"remove the name of a kept object", ROOMY, MEDIUM, name_one_with_a_ticket, remove_name, OLD, ABSENT, PLAIN},
    {"delete under a view", ROOMY, LARGE, view_one, delete_under_view, OLD, ABSENT, PLAIN},
    {"lose a weak name", ROOMY, LARGE, view_one_with_a_weak_name, close_last_view, ABSENT, ABSENT, PLAIN},
    {"claim", ROOMY, SMALL, NULL, claim, ABSENT, NEW, PLAIN},
    {"claim a newer version", ROOMY, SMALL, name_one, claim, OLD, NEW, PLAIN},
    {"claim from the dead", ROOMY, MEDIUM, leave_a_dead_process, claim, ABSENT, NEW, PLAIN},
    {"borrow from a view", ROOMY, LARGE, name_one, borrow_from_a_view, OLD, NEW, MAPS},
    {"borrow from disk", TIGHT, MB, name_one, borrow_from_a_view, OLD, NEW, MAPS},
    {"borrow from an allocation", ROOMY, LARGE, leave_warm_memory, borrow_from_an_allocation, ABSENT, NEW, MAPS},
    {"delete a home that another borrows from", ROOMY, LARGE, borrow_from_one, delete, NEW, NEW, PLAIN},
    {"delete the last borrower", ROOMY, LARGE, name_a_borrower, delete, OLD, ABSENT, PLAIN},
    {"spill what only a borrower keeps", 760 * KB, LARGE, name_a_borrower, spill_a_home, OLD, OLD, SPILLS},
    {"make a queue", ROOMY, SMALL, NULL, make_queue, ABSENT, ABSENT, PLAIN},
    {"put in a queue", ROOMY, MEDIUM, queue_to_put_to, enqueue, ABSENT, ABSENT, PLAIN},
    {"put in a queue without waiting", ROOMY, SMALL, queue_to_put_to, enqueue_without_waiting, ABSENT, ABSENT, PLAIN},
    {"get from a queue", ROOMY, MEDIUM, queue_to_get_from, dequeue, ABSENT, ABSENT, PLAIN},
    {"get from a queue without waiting", ROOMY, SMALL, queue_to_get_from, dequeue_without_waiting, ABSENT, ABSENT, PLAIN},
    {"get from a queue on disk", TIGHT, MB, queue_to_get_from, dequeue, ABSENT, ABSENT, PLAIN},
    {"wait on a queue", ROOMY, SMALL, hold_an_empty_queue, await_a_message, ABSENT, ABSENT, PLAIN},
    {"put a queue back in order", ROOMY, SMALL, queue_out_of_order, describe_queue, ABSENT, ABSENT, PLAIN},
    {"shut a queue down", ROOMY, SMALL, queue_to_keep, shut_down, ABSENT, ABSENT, PLAIN},
    {"shut a queue down and empty it", ROOMY, SMALL, hold_a_queue, shut_down, ABSENT, ABSENT, PLAIN},
    {"release a queue", ROOMY, MEDIUM, hold_a_queue, release, ABSENT, ABSENT, PLAIN},
    {"spill to make room", TIGHT, LARGE, NULL, put_named, ABSENT, NEW, SPILLS},
    {"put on disk", TIGHT, MB, NULL, put_named, ABSENT, NEW, SPILLS},
    {"create on disk", TIGHT, MB, NULL, create, ABSENT, NEW, SPILLS},
    {"fill a lent draft on disk", TIGHT, MB, NULL, fill_lent, ABSENT, NEW, SPILLS},
    {"get from disk", TIGHT, MB, name_one, get, OLD, OLD, SPILLS},
    {"get shared from disk", TIGHT, MB, name_one, get_shared, OLD, OLD, SPILLS},
    {"read from disk", TIGHT, MB, name_one, copy_out, OLD, OLD, SPILLS},
    {"delete from disk", TIGHT, MB, name_one, delete, OLD, ABSENT, PLAIN},
    {"claim what has lost its file", TIGHT, MB, name_one_and_lose_its_file, claim_what_was_lost, ABSENT, NEW, SPILLS},
    {"spill what old tickets keep", ROOMY, MEDIUM, ticket_a_chain, outwait_old_tickets, ABSENT, ABSENT, PLAIN},
    {"end the ticket of a closed pipe", ROOMY, SMALL, ticket_for_two_pipes, outwait_closed_pipe, ABSENT, ABSENT, PLAIN},
    {"put an awaited name", ROOMY, SMALL, NULL, wake_waiters, ABSENT, NEW, PLAIN},
    {"trim", ROOMY, LARGE, leave_warm_memory, trim, ABSENT, ABSENT, PLAIN},
    {"trim huge pages", WITH_HUGE_PAGES, LARGE, leave_warm_memory, trim, ABSENT, ABSENT, PLAIN},
    {"reap", ROOMY, MEDIUM, leave_a_dead_process, reap, ABSENT, ABSENT, PLAIN},
    {"check", ROOMY, LARGE, hold_much, check, OLD, OLD, PLAIN},
    {"fork", ROOMY, LARGE, view_unnamed_and_hold_chain, fork_and_drop, ABSENT, ABSENT, FORKS},
    {"fork with a draft", ROOMY, MEDIUM, open_draft, fork_with_draft, ABSENT, NEW, FORKS},
    {"join and leave", ROOMY, SMALL, name_one, join_and_leave, OLD, OLD, JOINS},
    {"join on a full file system", ROOMY, SMALL, name_one, join_when_full, OLD, OLD, JOINS},
    {"format", ROOMY, SMALL, NULL, format, ABSENT, ABSENT, FORMATS},
    {"destroy", TIGHT, MB, name_chain_with_tickets, destroy, OLD, ABSENT, DESTROYS},
};
const size_t OPERATION_COUNT = LENGTH(OPERATIONS);
