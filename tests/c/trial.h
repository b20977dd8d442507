/* One trial: in a new store, a victim is upset in an operation, and a survivor inspects what is left. */
#ifndef TESTS_TRIAL_H
#define TESTS_TRIAL_H

#include "operations.h"
#include "steps.h"

typedef struct {
    bool upset_happened, rescuer_died;
    bool recovered; /* assumed of a destroyed store, which has no figures */
} trial_result;

/* With a `rescuer_step`, the first process to come by after the victim is killed at that step. */
trial_result run_trial(const operation *operation, upset_kind kind, long step, long rescuer_step);

#endif
