/* Control over the core from outside, with no hook in its source.
 *
 * A step is one system call, one allocation or one write to the store's memory. Nothing else that a
 * process does can be seen by another, so a kill before each step covers every instant. */
#ifndef TESTS_STEPS_H
#define TESTS_STEPS_H

#include <stdatomic.h>

#include "support.h"

typedef enum {
    UPSET_NONE,
    UPSET_KILL,         /* the only kind that counts writes as steps */
    UPSET_SHORTAGE,     /* one call fails for want of memory, room or descriptors */
    UPSET_ERROR,        /* one call is refused, or meets an I/O error */
    UPSET_LASTING,      /* every call from this one on meets a shortage */
    UPSET_INTERRUPTION, /* EINTR, in the calls that can return it */
    UPSET_SHORT_COUNT,  /* a read or write does only half */
} upset_kind;

typedef struct {
    upset_kind kind;
    long step; /* from 1 */
    /* Results, so the upset must lie in shared memory. */
    _Atomic bool happened, hit_a_removal;
    char call[24];
} upset;

/* Counts this process's steps from now on. NULL ends that. */
void steps_arm(upset *planned);
bool steps_upset_happened(void);
/* Descriptors, allocations and views' mappings that the core has taken and not given back. */
long steps_resources_held(void);

/* Set this, and the next attempt to give the store memory fails as on a full file system. */
extern _Atomic bool steps_memory_is_full;

/* What an old kernel, or a sandbox, always refuses. */
enum {
    NO_COLLAPSE = 1,
    NO_POPULATE = 2,
    NO_FALLOCATE = 4,
    NO_PUNCH = 8,
    NO_REMOVE = 16,
    NO_OFD_LOCKS = 32,
    NO_THREADS = 64,
    NO_PROC_FIGURES = 128,
    NO_PIDFD = 256,
    NO_PAGEMAP_SCAN = 512,
};
extern unsigned steps_refused;
extern _Atomic long *steps_refusals; /* counts them, if set */

#endif
