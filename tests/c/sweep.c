/* Upsets each operation at its first step, then at its second, and so on until it gets through.
 * Usage: sweep kills|recovery|faults|kernels [stride between steps] */
#include "trial.h"

static long stride = 1;

static long sweep(const operation *operation, upset_kind kind) {
    long trials = 1;
    for (long step = 1; run_trial(operation, kind, step, 0).upset_happened; step += stride) trials++;
    return trials;
}

static long kill_at_each_step(const void *operation) {
    long trials = sweep(operation, UPSET_KILL);
    REQUIRE(trials > 1);
    return trials;
}

static long fail_each_call(const void *operation) {
    long trials = 0;
    for (upset_kind kind = UPSET_SHORTAGE; kind <= UPSET_SHORT_COUNT; kind++) trials += sweep(operation, kind);
    return trials;
}

/* The victim dies at another step in each trial, so that recovery starts from many states. */
static long kill_each_step_of_recovery(const void *operation) {
    long in_lock[1000], count = 0, trials = 0;
    for (long step = 1; count < (long)LENGTH(in_lock); step += count ? 3 * stride : 1) {
        trial_result result = run_trial(operation, UPSET_KILL, step, 0);
        if (!result.upset_happened) break;
        if (result.recovered) in_lock[count++] = step;
    }
    REQUIRE(count);
    for (long step = 1, survivals = 0; survivals < count; trials++) {
        trial_result result = run_trial(operation, UPSET_KILL, in_lock[trials % count], step);
        survivals = result.rescuer_died ? 0 : survivals + 1;
        if (result.rescuer_died) step += stride;
    }
    return trials;
}

typedef struct {
    const char *name;
    unsigned refused;
} kernel;

static const kernel KERNELS[] = {
    {"no huge pages", NO_COLLAPSE},
    {"no populate", NO_POPULATE},
    {"no fallocate", NO_FALLOCATE},
    {"neither populate nor fallocate", NO_POPULATE | NO_FALLOCATE},
    {"no hole punching", NO_PUNCH},
    {"no way to free pages", NO_PUNCH | NO_REMOVE},
    {"no OFD locks", NO_OFD_LOCKS},
    {"no scans of the page map", NO_PAGEMAP_SCAN},
    {"no threads", NO_THREADS},
    {"no figures in /proc", NO_PROC_FIGURES},
    {"none of these", ~0u},
};

/* Every operation must succeed there, and a sample of kills must do no harm. */
static long run_on_kernel(const void *argument) {
    steps_refused = ((const kernel *)argument)->refused;
    steps_refusals = shared_zeros(sizeof *steps_refusals);
    stride *= 11;
    long trials = 0;
    for (const operation *each = OPERATIONS; each < OPERATIONS + OPERATION_COUNT; each++) {
        /* A stated limit: with only pids to go by, a child that has no pid yet cannot be proved dead. */
        bool may_leak = steps_refused & NO_OFD_LOCKS && each->kind == FORKS;
        trials += sweep(each, may_leak ? UPSET_NONE : UPSET_KILL);
    }
    REQUIRE(*steps_refusals);
    return trials;
}

int main(int count, char **arguments) {
    REQUIRE(count > 1);
    const char *mode = arguments[1];
    if (count > 2) REQUIRE((stride = atol(arguments[2])) > 0);
    for (const operation *each = OPERATIONS; each < OPERATIONS + OPERATION_COUNT; each++) {
        if (!strcmp(mode, "kills")) run_test("killed at each step", each->name, kill_at_each_step, each);
        if (!strcmp(mode, "faults")) run_test("each call fails", each->name, fail_each_call, each);
        if (!strcmp(mode, "recovery") && each->kind != FORMATS)
            run_test("killed at each step of recovery", each->name, kill_each_step_of_recovery, each);
    }
    for (size_t i = 0; !strcmp(mode, "kernels") && i < LENGTH(KERNELS); i++)
        run_test("kernel", KERNELS[i].name, run_on_kernel, &KERNELS[i]);
    return tests_exit_status();
}
