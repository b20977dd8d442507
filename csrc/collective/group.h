/* Collectives over one block of shared memory, the arena. Python finds the peers and watches them.
 *
 * cffi reads this file too (see build.py), so it holds nothing but plain declarations. */
#ifndef POS_GROUP_H
#define POS_GROUP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { GROUP_DONE, GROUP_PENDING, GROUP_MISMATCH } group_status;

/* The first four are the reductions. */
typedef enum { GROUP_SUM, GROUP_MEAN, GROUP_MIN, GROUP_MAX, GROUP_BROADCAST } group_op;

typedef enum {
    GROUP_INT8, GROUP_INT16, GROUP_INT32, GROUP_INT64,
    GROUP_UINT8, GROUP_UINT16, GROUP_UINT32, GROUP_UINT64,
    GROUP_FLOAT16, GROUP_BFLOAT16, GROUP_FLOAT32, GROUP_FLOAT64
} group_dtype;

typedef enum { GROUP_ABSENT, GROUP_PRESENT, GROUP_LEFT, GROUP_TIMED_OUT, GROUP_GAVE_UP } group_presence;

/* One collective. Ranks whose signatures differ all get GROUP_MISMATCH, with their data untouched. */
typedef struct {
    uint64_t signature;
    uint64_t nbytes;
    group_op op;
    group_dtype dtype;
    uint32_t root;
} group_plan;

/* One array of a list. A list is treated as one stream of bytes, in which this array ends at `end`. */
typedef struct {
    uintptr_t address;
    uint64_t end;
} group_segment;

typedef struct {
    group_presence presence;
    uint64_t session;
    uint64_t pid;
} group_member_info;

/* One rank's private state. Start it zeroed. */
typedef struct {
    char *arena;
    uint32_t rank, size;
    uint64_t step;           /* the exchanges that this rank has entered */
    uint64_t chunk;          /* the chunks that it has begun */
    uint64_t no_yield_until; /* the step before which it sleeps rather than yields */
    group_plan plan;         /* the collective in progress */
    const group_segment *segments;
    size_t segment_count;
    group_segment only_segment;
    uint64_t offset, length; /* the chunk in progress */
    bool gathering;          /* in the second exchange of a large all-reduce */
} group_rank;

size_t group_arena_bytes(uint32_t size);

/* `arena` is 64-byte aligned, and began as zeros. */
void group_attach(group_rank *self, void *arena, uint32_t rank, uint32_t size);

/* Makes this process the owner of its rank. False if another process is. */
bool group_claim_rank(group_rank *self, uint64_t session, uint64_t pid);

/* Tells the others that this rank will enter no more exchanges. The first reason given stays. */
void group_leave(group_rank *self, group_presence reason);

group_member_info group_member_of(const group_rank *self, uint32_t rank);

/* Whether `rank` has entered the exchange that this rank is in. */
bool group_has_arrived(const group_rank *self, uint32_t rank);

/* These start a collective. They return GROUP_PENDING after 50 ms of waiting for a rank.
 * The caller then keeps the data alive and calls group_resume. */
group_status group_run(group_rank *self, const group_plan *plan, void *data);
group_status group_run_list(group_rank *self, const group_plan *plan, const group_segment *segments, size_t count);
group_status group_resume(group_rank *self);

/* Needs no group. Adds to a shared counter in one step, unless it would pass `limit`. It stops at 0. */
bool counter_add_within(uint64_t *counter, int64_t amount, uint64_t limit);

#endif
