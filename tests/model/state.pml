/* What store.pml's processes work on. Index 0 and id 0 mean "none", as in csrc/layout.h. */

#define WHEN(condition) if :: !(condition) :: else ->
#define END fi

#define PROCESSES 3
#define SLOTS 2
#define LINKS 2
#define EXTENTS 2
#define IDS 3

#define FREE 0
#define DRAFT 1
#define SEALED 2
#define ENDED 3

#define NOWHERE 0
#define DISK 1
#define FIRST_EXTENT 2
#define in_memory(place) ((place) >= FIRST_EXTENT)

#define HOLD 0
#define PIN 1
#define MARK(kind, slot) (1 << (2 * (slot) + (kind)))

/* The store file: the truth... */

typedef Record { byte id, state, place; bool may_have_file, pinned_again, kind, word }; /* a queue; shut down */
typedef Link { byte target, parent; bool borrows }; /* `borrows` is the bit POS_BYTES of `target` */
typedef Name { byte object, claimant };
typedef Entry { bool session; byte word }; /* `word` has the process's marks */

Record record[SLOTS + 1];
Link link[LINKS + 1];
Name name;
Entry entry[PROCESSES + 1];
bool destroyed, has_outsiders;

/* ...and what is derived from it, which a death inside the lock wipes out. */

typedef Counts { byte marks[2], tickets, parents, borrowers; bool named };

Counts counts[SLOTS + 1];
byte used;      /* a bit for each extent */
byte unsettled; /* the slot that has just lost its last parent */

bool abandoned; /* the lock's owner is dead */

/* The objects' bytes. */

#define NO_FILE 0
#define PARTIAL 1
#define WHOLE 2
#define OUTDATED 3
#define REMOVED 4 /* by another program: readers are told so */

byte memory[FIRST_EXTENT + EXTENTS]; /* the id whose bytes an extent has */
byte file[IDS + 1];
#define has_bytes(id, place) \
    (in_memory(place) -> memory[place] == id : place == DISK && (file[id] == WHOLE || file[id] == REMOVED))

/* What each process knows. The last one stands for all who come after the three are dead. */

#define NEWCOMER (PROCESSES + 1)

mtype = {
    IDLE, DEAD, UNBORN,
    VIEWING,                                        /* it has an object's bytes mapped */
    FILLING, FILLED,                                /* it has a draft */
    OPENING_FILE, WRITING_FILE, FILE_WRITTEN,       /* it spills, or writes a draft to disk */
    REMOVING_OWN_FILE, UNPINNING,                   /* it gives that up */
    REMOVING_TRASH, TRASH_REMOVED
};

typedef Process {
    mtype doing = UNBORN;
    byte id, place; /* of the object that it is doing that to */
    byte refs       /* a bit for each id */
};

Process own[NEWCOMER + 1];

#define me (_pid + 1)
#define my own[me]
#define lives(p) (own[p].doing != DEAD)
#define has_ref(p, id) (own[p].refs >> (id) & 1)

/* What callers have been promised. Only invariants.pml reads it. */

byte pickled[LINKS + 1];  /* the id in a pickle that is not loaded yet */
byte contains[SLOTS + 1]; /* the id of a Ref inside this object, or of a message in it */
byte home[SLOTS + 1];     /* the id whose bytes this object borrows */
bool deleted[SLOTS + 1];
bool name_was_put;
byte delivered; /* a bit for each message that a get has returned */

#define is_at(slot, wanted) (record[slot].state != FREE && record[slot].id == (wanted))
#define find_any(id) (is_at(1, id) -> 1 : (is_at(2, id) -> 2 : 0))
#define is_sealed_at(slot, wanted) (record[slot].state == SEALED && record[slot].id == (wanted))
#define find(id) (is_sealed_at(1, id) -> 1 : (is_sealed_at(2, id) -> 2 : 0))

#define listed_by(l) find_any((link[l].parent -> link[l].parent : link[l].target))
#define lists(s, l) (link[l].target && link[l].parent == record[s].id)
#define oldest_link(s) (lists(s, 1) -> 1 : (lists(s, 2) -> 2 : 0))
#define has_owner(l) (listed_by(l) && record[listed_by(l)].state != ENDED)

#define mark_of(p, kind, slot) ((entry[p].word & MARK(kind, slot)) != 0)
#define marks_on(kind, slot) (mark_of(1, kind, slot) + mark_of(2, kind, slot) + mark_of(3, kind, slot))
#define holders(slot) counts[slot].marks[HOLD]
#define pinners(slot) counts[slot].marks[PIN]
#define is_wanted(slot) (holders(slot) || counts[slot].tickets || counts[slot].parents || counts[slot].named)
#define has_readers_to_come(slot) (record[slot].state == SEALED || counts[slot].borrowers)
#define has_spent_bytes(slot) (record[slot].state == ENDED && !pinners(slot) && !counts[slot].borrowers)
#define can_spill(slot) \
    (has_readers_to_come(slot) && !pinners(slot) && in_memory(record[slot].place) && !has_outsiders)
#define is_trash(slot) (has_spent_bytes(slot) && record[slot].may_have_file)
