/* Which calls each process may make. All calls together have too many states to visit, so each scenario
 * takes those that bear on each other. Anyone may release, reap, recover, and die. */

#define PUT 1       /* a small object, in one visit */
#define CREATE 2    /* a draft, which is then sealed or discarded */
#define NAME 4      /* ...perhaps under the name, in place of its object */
#define NEST 8      /* ...perhaps with a Ref inside */
#define PICKLE 16
#define LOAD 32     /* a pickle, for the first time */
#define HOLD_ANY 64 /* load a pickle again, or find a name */
#define DELETE 128
#define MAP 256
#define WRITE 512   /* to a mapped, mutable object */
#define SPILL 1024
#define RELIEVE 2048 /* spill inside the lock */
#define TIDY 4096    /* remove the files of ended objects */
#define FORK 8192
#define EXPIRE 16384 /* end a ticket whose pipe has closed */
#define CLAIM 32768
#define DESTROY 65536
#define OUTSIDER 131072 /* not a call: this process does not see the spill folder */
#define CLEANER 262144   /* not a call: another program removes spill files */
#define SEND 524288      /* make a queue, put a message in it, or shut it down */
#define RECEIVE 1048576
#define BORROW 2097152   /* allocate, or put an object that borrows mapped bytes */

#define MAY(call) (calls[me] & (call))

int calls[NEWCOMER + 1];
byte ids;     /* how many objects may be made */
byte made;
byte extents; /* how many fit in memory */
bool ready;

#define EVERYTHING 1
#define TICKETS 2
#define SPILLS 3
#define REUSE 4
#define NAMES 5
#define CLAIMS 6
#define NESTING 7
#define CONTAINERS 8
#define LOST_FILES 9
#define QUEUES 10
#define BORROWING 11

/* -DONLY=TICKETS checks one scenario. */
#ifndef ONLY
#define ONLY 0
#endif

#define SCENARIO(which, objects, fitting, first, second, third) \
    !ONLY || ONLY == which -> ids = objects; extents = fitting; \
    calls[1] = first; calls[2] = second; calls[3] = third

#define ALL (CLAIM - 1)

inline choose_scenario() {
    if
    :: SCENARIO(EVERYTHING, 1, 1, ALL, ALL, ALL)
    :: SCENARIO(TICKETS, 3, 2, PUT | PICKLE | LOAD | FORK, PICKLE | LOAD | FORK, LOAD | DELETE | EXPIRE)
    :: SCENARIO(SPILLS, 2, 1, CREATE | SPILL | TIDY, CREATE | SPILL | TIDY, MAP | DELETE)
    :: SCENARIO(REUSE, 3, 1, CREATE | SPILL, TIDY, TIDY)
    :: SCENARIO(NAMES, 3, 2, PUT | NAME, PUT | NAME, HOLD_ANY | DELETE)
    :: SCENARIO(CLAIMS, 2, 2, PUT | NAME | CLAIM, PUT | NAME | CLAIM, CLAIM | HOLD_ANY | DELETE)
    :: SCENARIO(NESTING, 3, 2, PUT | CREATE | NEST | NAME, HOLD_ANY | DELETE, DESTROY)
    :: SCENARIO(CONTAINERS, 2, 2, PUT | SPILL | TIDY, RELIEVE | DELETE, OUTSIDER | PUT | HOLD_ANY)
    :: SCENARIO(LOST_FILES, 2, 1, PUT | NAME | SPILL | CLAIM, CLAIM | TIDY, CLEANER | DELETE)
    :: SCENARIO(QUEUES, 3, 2, PUT | SEND | FORK, RECEIVE | SEND, RECEIVE | DELETE)
    :: SCENARIO(BORROWING, 2, 2, CREATE | MAP | BORROW, SPILL | TIDY, MAP | DELETE)
    fi
}
