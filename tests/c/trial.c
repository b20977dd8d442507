#include "trial.h"

#include <sys/wait.h>

#include "store.h"

enum { SEED_NAMED = 10, SEED_VIEWED, SEED_TICKETED, SEED_CHILD, SEED_PARENT, SEED_LATER };

/* In shared memory. */
typedef struct {
    scene scene;
    upset upset, rescuer_upset;
    bool finished;
} trial_state;

/* The survivor's objects: one for each way to keep an object alive. */
typedef struct {
    pos_id ticketed, parent;
    pos_view *view;
} bystanders;

static trial_state *state;

static bystanders add_bystanders(pos_store *store) {
    bystanders made;
    pos_release(store, MUST(payload_put(store, SMALL, SEED_NAMED, "named")));
    pos_id viewed = MUST(payload_put(store, LARGE, SEED_VIEWED, NULL));
    MUST(pos_map(store, viewed, 0, &made.view));
    pos_release(store, viewed);
    made.ticketed = MUST(payload_put(store, 100 * KB, SEED_TICKETED, NULL));
    MUST(pos_ticket(store, made.ticketed));
    pos_release(store, made.ticketed);

    pos_id child = MUST(payload_put(store, MEDIUM, SEED_CHILD, NULL));
    pos_view *draft;
    MUST(pos_create(store, SMALL, 0, &child, 1, &draft));
    MUST(pos_expose(draft));
    payload_fill(draft->data, SMALL, SEED_PARENT);
    made.parent = MUST(pos_seal(draft, NULL));
    pos_view_close(draft);
    pos_release(store, child);
    return made;
}

static int64_t seed_named(pos_store *store, const char *name) {
    pos_id id = CALL(pos_find(store, name, 0, &(uint64_t){0}));
    if (id == POS_NOT_FOUND) return ABSENT;
    int64_t seed = id == state->scene.lost ? ABSENT : MUST(payload_get(store, id));
    pos_release(store, id);
    return seed;
}

static void require_bystanders(pos_store *store, const bystanders *kept) {
    pos_id child;
    REQUIRE(seed_named(store, "named") == SEED_NAMED);
    REQUIRE(payload_get(store, kept->ticketed) == SEED_TICKETED);
    REQUIRE(payload_get(store, kept->parent) == SEED_PARENT);
    REQUIRE(MUST(pos_children(store, kept->parent, &child, 1)) == 1 && payload_get(store, child) == SEED_CHILD);
}

/* ---- The victim ---- */

static void name_the_call(void) {
    size_t length = strlen(test_context);
    snprintf(test_context + length, sizeof test_context - length, " (%s)", state->upset.call);
}

static _Noreturn void be_victim(const operation *operation) {
    scene *at = &state->scene;
    if (operation->prepare) operation->prepare(at);
    pos_release(at->store, MUST(payload_put(at->store, 64, OLD, NULL))); /* sets up what a process keeps for good */
    long held = steps_resources_held();
    steps_arm(&state->upset);
    int64_t result = operation->run(at);
    steps_arm(NULL);
    name_the_call();

    if (result < 0) {
        upset_kind kind = state->upset.kind;
        REQUIRE(state->upset.happened && (kind == UPSET_SHORTAGE || kind == UPSET_ERROR || kind == UPSET_LASTING));
        REQUIRE(result == POS_SYSTEM || result == POS_FULL || result == POS_TIMEOUT);
        REQUIRE(*pos_error_message() && seed_named(at->store, TARGET) == operation->before);
        MUST(operation->run(at));
    }
    spare_release_all(at->store);
    /* The core never closes a descriptor that fstat cannot prove to be still its own. */
    bool fstat_failed = state->upset.happened && (state->upset.kind == UPSET_LASTING || !strcmp(state->upset.call, "fstat"));
    bool opens_one = operation->kind == JOINS || operation->kind == MAPS || operation->kind == REOPENS;
    REQUIRE(steps_resources_held() <= held + (operation->kind == REOPENS) + (opens_one && fstat_failed));
    if (operation->kind != DESTROYS) MUST(pos_check(at->store));
    state->finished = true;
    _exit(0);
}

static void await_all(void) {
    for (int status; wait(&status) > 0;) REQUIRE(!status || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
}

static _Noreturn void be_rescuer(const operation *operation) {
    if (!fork()) be_victim(operation);
    await_all();
    steps_arm(&state->rescuer_upset);
    pos_get_stats(state->scene.store, &(pos_stats){0});
    _exit(0);
}

/* ---- The survivor ---- */

static void require_all_whole(pos_store *store) {
    pos_object_info info;
    for (uint32_t cursor = 0; MUST(pos_list(store, &cursor, &info, 1));) {
        REQUIRE(!info.is_draft);
        if (info.is_ended || info.id == state->scene.queue) continue;
        MUST(payload_get(store, info.id));
        pos_id children[4];
        int64_t count = MUST(pos_children(store, info.id, children, LENGTH(children)));
        while (count--) MUST(payload_get(store, children[count]));
    }
}

static void require_usable(pos_store *store) {
    REQUIRE(!MUST(pos_claim(store, TARGET, SEED_LATER, 0, &(uint64_t){0})));
    pos_id small = MUST(payload_put(store, SMALL, SEED_LATER, TARGET)), medium = MUST(payload_put(store, MEDIUM, SEED_LATER, NULL));
    MUST(pos_unclaim(store, TARGET));
    require_all_whole(store);
    MUST(pos_check(store));
    pos_release(store, small);
    pos_release(store, medium);
}

static void require_messages(const scene *at) {
    pos_queue_info info;
    MUST(pos_queue_describe(at->store, at->queue, &info));
    bool is_done = info.length == at->after.end - at->after.first;
    REQUIRE(is_done || (!state->finished && info.length == at->before.end - at->before.first));
    MUST(pos_check(at->store));
    int64_t seed = is_done ? at->after.first : at->before.first;
    for (uint32_t taken = 0; taken < info.length; taken++) {
        pos_id id = MUST(pos_queue_get(at->store, at->queue, &(uint64_t){0}));
        REQUIRE(payload_get(at->store, id) == seed++);
        pos_release(at->store, id);
    }
    REQUIRE(CALL(pos_queue_get(at->store, at->queue, &(uint64_t){0})) == (info.is_shut_down ? POS_SHUT_DOWN : POS_TIMEOUT));
}

static void require_formattable(int fd) {
    pos_store *store;
    pos_status status = pos_identify(fd, &(pos_identity){0});
    REQUIRE(!status || (status == POS_NOT_FOUND && !state->finished));
    MUST(store_format(fd, MB));
    MUST(store_open(fd, &store));
    require_usable(store);
    pos_close(store);
}

static uint64_t inspect(const operation *operation, const bystanders *kept) {
    pos_store *store = state->scene.store;
    pos_stats stats;
    /* An emulator may not pass orphans to us, and then await_all cannot wait for them. */
    for (double end = now_seconds() + 10; MUST(pos_get_stats(store, &stats)), stats.processes > 1; usleep(1000))
        REQUIRE(now_seconds() < end);
    if (state->scene.lost) REQUIRE(CALL(pos_delete(store, state->scene.lost)) == POS_NOT_FOUND || !state->finished);
    MUST(pos_check(store));
    int64_t seed = seed_named(store, TARGET);
    REQUIRE(seed == operation->after || (seed == operation->before && !state->finished));
    REQUIRE(stats.tickets <= 1 + state->scene.tickets_asked); /* one is a bystander's */
    REQUIRE(!state->scene.must_survive || payload_get(store, state->scene.must_survive) == OLD);
    REQUIRE(operation->kind != SPILLS || !state->finished || stats.spilled_objects);
    if (state->scene.queue) require_messages(&state->scene);
    require_usable(store);
    require_bystanders(store, kept);
    store_delete_all(store);
    return stats.recoveries;
}

trial_result run_trial(const operation *operation, upset_kind kind, long step, long rescuer_step) {
    if (!state) state = shared_zeros(sizeof *state);
    *state = (trial_state){
        .scene = {.fd = store_file(), .blank_fd = store_file(), .size = operation->size},
        .upset = {.kind = kind, .step = step},
        .rescuer_upset = {.kind = UPSET_KILL, .step = rescuer_step},
    };
    snprintf(test_context, sizeof test_context, "%s, upset %d at step %ld, rescuer's step %ld", operation->name, kind, step, rescuer_step);
    scene *at = &state->scene;
    MUST(store_format(at->fd, operation->capacity));
    MUST(store_open(at->fd, &at->store));
    bystanders kept = add_bystanders(at->store);

    int pid = fork();
    REQUIRE(pid >= 0);
    if (!pid) rescuer_step ? be_rescuer(operation) : be_victim(operation);
    await_all();
    name_the_call();
    REQUIRE(state->finished || (kind == UPSET_KILL && state->upset.happened));

    trial_result result = {state->upset.happened, state->rescuer_upset.happened, true};
    if (operation->kind == DESTROYS && CALL(pos_session(at->store)) == POS_BROKEN) REQUIRE(strstr(pos_error_message(), "destroyed"));
    else result.recovered = inspect(operation, &kept);
    REQUIRE(payload_seed(kept.view->data, LARGE) == SEED_VIEWED);
    pos_view_close(kept.view);
    pos_release(at->store, kept.parent);

    bool cannot_free = steps_refused & NO_PUNCH && steps_refused & NO_REMOVE;
    require_nothing_left(at->store, at->fd, (cannot_free ? MAY_KEEP_MEMORY : 0) | (state->upset.hit_a_removal ? MAY_KEEP_FILES : 0));
    pos_close(at->store);
    if (operation->kind == FORMATS) require_formattable(at->blank_fd);
    close(at->fd);
    close(at->blank_fd);
    return result;
}
