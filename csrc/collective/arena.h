/* The arena's layout, and the exchange: the one way in which ranks synchronize.
 *
 * In exchange number `step`, a rank stores that number in its mailbox and waits until all have.
 * Data moves in chunks, through buffers. A chunk takes one or two exchanges.
 *
 * Every rank has two mailboxes, for even and odd steps, and two buffers, for even and odd chunks.
 * So readers never have to say that they are done. Before a rank overwrites one of a pair, it has been
 * through an exchange on the other, and its peers enter that only after they have read the first. */
#ifndef POS_ARENA_H
#define POS_ARENA_H

#include <stdatomic.h>

#include "group.h"

/* Processors fetch cache lines in pairs, so things with different writers lie this far apart. */
#define ARENA_LINE 128

typedef struct {
    _Atomic uint32_t asleep[2]; /* futexes: 1 while a rank may be asleep in an even, or odd, step */
} arena_header;

typedef struct {
    _Atomic uint64_t claim; /* the session plus one, or 0 while no process has this rank */
    _Atomic uint64_t pid;
    _Atomic uint32_t departure; /* a group_presence, or 0 */
} arena_member;

typedef struct {
    _Atomic uint64_t step;
    uint64_t signature;
    _Atomic int32_t cpu; /* where the rank last ran */
} arena_mailbox;

/* Small enough to stay in the processor's cache, and large enough to make exchanges rare. */
static inline size_t arena_chunk_bytes(uint32_t size) { return size <= 32 ? 512 << 10 : 128 << 10; }

/* From one rank's mailbox and buffer to the next rank's. */
static inline size_t arena_stride(uint32_t size) { return ARENA_LINE + arena_chunk_bytes(size); }

static inline arena_mailbox *arena_mailbox_of(const group_rank *self, uint64_t step, uint32_t rank) {
    size_t index = (step & 1) * self->size + rank;
    return (arena_mailbox *)(self->arena + ARENA_LINE * (1 + self->size) + index * arena_stride(self->size));
}

/* A rank's buffer for the current chunk. */
static inline char *arena_buffer_of(const group_rank *self, uint32_t rank) {
    return (char *)arena_mailbox_of(self, self->chunk, rank) + ARENA_LINE;
}

/* Enters the next exchange. */
void arena_post(group_rank *self);

/* Waits, for a short while at most, until every rank has entered the exchange. */
group_status arena_wait(group_rank *self);

#endif
