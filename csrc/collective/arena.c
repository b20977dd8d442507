/* Membership and waiting. A rank spins only while that can help, and otherwise sleeps on a futex. */
#define _GNU_SOURCE
#include "arena.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Several times the cost of sleeping and being woken on an idle core. */
#define SPIN_NS 100000
#define SPINS_PER_CHECK 32
#define SLOW_YIELD_NS 500000
#define STEPS_WITHOUT_YIELD 512
#define STEPS_PER_SLEEP 64
#define SLEEP_NS 50000000

static arena_member *member_of(const group_rank *self, uint32_t rank) {
    return (arena_member *)(self->arena + ARENA_LINE * (1 + rank));
}

size_t group_arena_bytes(uint32_t size) { return ARENA_LINE * (1 + size) + 2 * size * arena_stride(size); }

void group_attach(group_rank *self, void *arena, uint32_t rank, uint32_t size) {
    *self = (group_rank){.arena = arena, .rank = rank, .size = size};
}

bool group_claim_rank(group_rank *self, uint64_t session, uint64_t pid) {
    arena_member *member = member_of(self, self->rank);
    uint64_t vacant = 0;
    if (!atomic_compare_exchange_strong(&member->claim, &vacant, session + 1)) return false;
    member->pid = pid;
    return true;
}

void group_leave(group_rank *self, group_presence reason) {
    uint32_t staying = 0;
    atomic_compare_exchange_strong(&member_of(self, self->rank)->departure, &staying, reason);
}

group_member_info group_member_of(const group_rank *self, uint32_t rank) {
    arena_member *member = member_of(self, rank);
    uint64_t claim = member->claim;
    if (!claim) return (group_member_info){.presence = GROUP_ABSENT};
    uint32_t departure = member->departure;
    return (group_member_info){departure ? (group_presence)departure : GROUP_PRESENT, claim - 1, member->pid};
}

bool group_has_arrived(const group_rank *self, uint32_t rank) {
    return arena_mailbox_of(self, self->step, rank)->step == self->step;
}

void arena_post(group_rank *self) {
    arena_mailbox *mailbox = arena_mailbox_of(self, ++self->step, self->rank);
    mailbox->signature = self->plan.signature;
    atomic_store_explicit(&mailbox->cpu, sched_getcpu(), memory_order_relaxed);
    mailbox->step = self->step;
}

static uint32_t first_missing(const group_rank *self, uint32_t rank) {
    while (rank < self->size && group_has_arrived(self, rank)) rank++;
    return rank;
}

/* Whether a rank that has not arrived last ran on this CPU. Spinning here would then keep it from running. */
static bool missing_rank_needs_this_cpu(const group_rank *self, uint32_t rank) {
    int cpu = sched_getcpu();
    for (; rank < self->size; rank++) {
        arena_mailbox *previous = arena_mailbox_of(self, self->step - 1, rank);
        if (!group_has_arrived(self, rank) && atomic_load_explicit(&previous->cpu, memory_order_relaxed) == cpu)
            return true;
    }
    return false;
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Yielding to another rank is several times cheaper than sleeping. But a yield that goes to some other
 * program loses a whole time slice, so after a slow one this rank sleeps instead for a while.
 * It also sleeps now and then, as a wake-up is when the kernel moves a process to an idle core. */
static bool yield(group_rank *self) {
    if (self->step < self->no_yield_until || self->step % STEPS_PER_SLEEP == 0) return false;
    int64_t start = now_ns();
    sched_yield();
    if (now_ns() - start > SLOW_YIELD_NS) self->no_yield_until = self->step + STEPS_WITHOUT_YIELD;
    return true;
}

static bool spin(group_rank *self) {
    uint32_t missing = 0;
    int64_t deadline = 0;
    while ((missing = first_missing(self, missing)) < self->size) {
        int64_t now = now_ns();
        if (!deadline) deadline = now + SPIN_NS;
        if (now > deadline) return false;
        if (missing_rank_needs_this_cpu(self, missing)) {
            if (!yield(self)) return false;
        } else {
            for (int i = 0; i < SPINS_PER_CHECK && !group_has_arrived(self, missing); i++) relax();
        }
    }
    return true;
}

/* No wake-up is lost: a sleeper raises the flag and then looks at the mailboxes, the last rank posts
 * and then looks at the flag, and all four accesses are sequentially consistent. */
static bool sleep_once(const group_rank *self, _Atomic uint32_t *asleep) {
    *asleep = 1;
    if (first_missing(self, 0) == self->size) return true;
    struct timespec limit = {.tv_nsec = SLEEP_NS};
    syscall(SYS_futex, asleep, FUTEX_WAIT, 1, &limit, NULL, 0);
    return first_missing(self, 0) == self->size;
}

group_status arena_wait(group_rank *self) {
    _Atomic uint32_t *asleep = &((arena_header *)self->arena)->asleep[self->step & 1];
    if (!spin(self) && !sleep_once(self, asleep)) return GROUP_PENDING;
    if (*asleep && atomic_exchange(asleep, 0)) syscall(SYS_futex, asleep, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    for (uint32_t rank = 0; rank < self->size; rank++)
        if (arena_mailbox_of(self, self->step, rank)->signature != self->plan.signature) return GROUP_MISMATCH;
    return GROUP_DONE;
}
