/* The store's one lock: a futex word that holds its owner's session number and pid.
 *
 * A waiter that finds the owner dead takes the lock over and recovers. A robust pthread mutex would
 * do the same, but is unsafe between C libraries and between PID namespaces, and hides its owner. */
#include "store.h"

#define HAS_WAITERS (UINT64_C(1) << 31)
#define SPINS 200
/* A nap bounds the cost of a death, or of a wake-up lost with one. Naps grow, or the polling of many
 * waiters would keep the CPU from an owner that has been preempted. */
#define FIRST_NAP_SECONDS 0.005
#define LONGEST_NAP_SECONDS 0.045

static bool try_take(pos_store *store, uint64_t expected, uint64_t extra) {
    uint64_t ours = (uint64_t)store->pid << 32 | store->session.number | extra;
    return atomic_compare_exchange_strong_explicit(&store->header->lock, &expected, ours,
                                                   memory_order_acquire, memory_order_relaxed);
}

static int pid_in(uint64_t word) { return (int)(word >> 32); }

static bool owner_is_dead(pos_store *store, uint64_t word) {
    /* A child may keep its dead parent's session alive (fork.c), but cannot finish its work. */
    return session_is_dead(store, (uint32_t)(word & ~HAS_WAITERS), pid_in(word)) ||
           session_pid_is_gone(store, pid_in(word));
}

static pos_status wait_for_lock(pos_store *store, double patience, bool keep_gate) {
    _Atomic uint64_t *lock = &store->header->lock;
    double deadline = os_now_seconds() + patience, nap = FIRST_NAP_SECONDS;
    for (bool woken = patience > 0;;) {
        uint64_t word = *lock;
        if (!word) {
            if (try_take(store, 0, HAS_WAITERS)) return POS_OK;
        } else if (!woken && owner_is_dead(store, word)) {
            if (!try_take(store, word, HAS_WAITERS)) continue;
            store->header->recoveries++;
            recover(store);
            return POS_OK;
        } else if (!woken && os_now_seconds() >= deadline) {
            return fail(POS_BUSY,
                        "process %d holds the store's lock. If it is stopped (Ctrl-Z, a debugger), "
                        "continue it or kill it; nothing stored is lost",
                        pid_in(word));
        } else if (word & HAS_WAITERS || atomic_compare_exchange_strong(lock, &word, word | HAS_WAITERS)) {
            if (!keep_gate) pthread_mutex_unlock(&store->gate);
            woken = os_futex_wait(lock, (uint32_t)(word | HAS_WAITERS), nap) && os_now_seconds() < deadline;
            if (!woken) nap = LONGEST_NAP_SECONDS;
            if (!keep_gate) pthread_mutex_lock(&store->gate);
        }
    }
}

bool lock_try(pos_store *store) {
    if (try_take(store, 0, 0)) return true;
    for (int spin = 0; spin < SPINS; spin++) {
        os_relax();
        if (!atomic_load_explicit(&store->header->lock, memory_order_relaxed) && try_take(store, 0, 0))
            return true;
    }
    return false;
}

pos_status lock_acquire(pos_store *store, double patience, bool keep_gate) {
    pos_status status = lock_try(store) ? POS_OK : wait_for_lock(store, patience, keep_gate);
    if (status || !store->header->damaged) return status;
    lock_release(store);
    return fail(POS_BROKEN,
                "the store's index is damaged, by a stray write or a change to its file; remove the store");
}

bool lock_release(pos_store *store) {
    bool contended = atomic_exchange_explicit(&store->header->lock, 0, memory_order_release) & HAS_WAITERS;
    if (contended) os_futex_wake(&store->header->lock, 1);
    return contended;
}
