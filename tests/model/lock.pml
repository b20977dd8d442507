/* The store's lock (csrc/lock.c), one atomic operation at a time. store.pml relies on what this shows:
 * one living process is inside at most, it recovers first if the last one died inside, and nobody waits
 * for ever. Each process enters ENTRIES times, and may die before any step. */

#define PROCESSES 3
#define ENTRIES 2

#define HAS_WAITERS 4
#define OWNER(word) ((word) & 3)
#define me (_pid + 1)

byte lock;                          /* the owner's session number, and HAS_WAITERS */
bool session_lives[PROCESSES + 1];  /* the kernel holds this session's lock on the store file */
bool asleep[PROCESSES + 1];         /* in the futex's queue */

byte inside;                        /* the living process that uses the index */
bool half_changed;                  /* the index needs recovery */
bool mutual_exclusion = true, recovery_comes_first = true;

#define STEP(effect) atomic { if :: effect :: goto killed fi }
#define REQUIRE(promise, condition) promise = (condition); assert(promise)

inline try_take(expected, extra) {
    STEP(taken = lock == expected; lock = (taken -> me | extra : lock))
}

inline use_index() {
    REQUIRE(mutual_exclusion, !inside);
    inside = me
}

inline recover() {
    STEP(use_index(); half_changed = true);
    STEP(half_changed = false; inside = 0)
}

inline os_futex_wait() {
    STEP(asleep[me] = lock == (word | HAS_WAITERS));
    /* Not STEPs: if a sleeper could always go on by dying, Spin would never see it as stuck. */
    if
    :: atomic { !asleep[me] -> woken = true }
    :: atomic { asleep[me] = false; woken = false } /* the nap is over */
    fi
}

inline os_futex_wake() {
    STEP(if
         :: asleep[1] -> asleep[1] = false
         :: asleep[2] -> asleep[2] = false
         :: asleep[3] -> asleep[3] = false
         :: else
         fi)
}

inline wait_for_lock() {
    woken = true;
    do
    :: STEP(word = lock);
       if
       :: !word -> try_take(0, HAS_WAITERS)
       :: word && !woken && !session_lives[OWNER(word)] ->
          try_take(word, HAS_WAITERS);
          if :: taken -> recover() :: else fi
       :: else ->
          if
          :: word & HAS_WAITERS -> os_futex_wait()
          :: else ->
             STEP(flagged = lock == word; lock = (flagged -> word | HAS_WAITERS : lock));
             if :: flagged -> flagged = false; os_futex_wait() :: else fi
          fi
       fi;
       word = 0;
       if :: taken -> woken = false; break :: else fi
    od
}

inline lock_acquire() {
    try_take(0, 0);
    if :: !taken -> wait_for_lock() :: else fi
}

inline lock_release() {
    STEP(flagged = (lock & HAS_WAITERS) != 0; lock = 0; taken = false);
    if :: flagged -> flagged = false; os_futex_wake() :: else fi
}

inline session_begin() {
    if :: !session_lives[me] -> STEP(session_lives[me] = true) :: else fi
}

active [PROCESSES] proctype process() {
    byte word, entries;
    bool taken, woken, flagged;

    do
    :: entries < ENTRIES ->
       session_begin();
       lock_acquire();
       STEP(use_index(); REQUIRE(recovery_comes_first, !half_changed); half_changed = true);
       STEP(half_changed = false; inside = 0);
       lock_release();
       entries++
    :: else -> goto end
    od;
    atomic {
        skip;
killed: inside = (inside == me -> 0 : inside);
        session_lives[me] = false; asleep[me] = false;
        word = 0; entries = 0; taken = false; woken = false; flagged = false
    }
end: false
}
