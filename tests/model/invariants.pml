/* What must hold whenever a process leaves the lock. A failure shows the name of the broken promise. */

bool nothing_lost = true, no_wrong_bytes = true, nothing_leaked = true, counts_agree = true;
bool no_wait_for_the_dead = true, delivered_once = true;

#define REQUIRE(promise, condition) promise = (condition); assert(promise)

/* An object is there, unless someone asked to delete it. */
#define is_kept(id) (find(id) || (find_any(id) && deleted[find_any(id)]))
#define is_pinning(p) (own[p].doing != IDLE && own[p].id && own[p].doing != REMOVING_TRASH && \
                       own[p].doing != TRASH_REMOVED)
#define is_ticket(l, s) (link[l].target && !link[l].parent && link[l].target == record[s].id)
#define is_child(l, s) (link[l].target && link[l].parent && !link[l].borrows && link[l].target == record[s].id)
#define is_borrower(l, s) (link[l].target && link[l].borrows && link[l].target == record[s].id)
#define extent_bit(s) (record[s].state != FREE && in_memory(record[s].place) -> 1 << record[s].place : 0)
#define marks_due(p, s) \
    ((has_ref(p, record[s].id) -> MARK(HOLD, s) : 0) | \
     (is_pinning(p) && is_at(s, own[p].id) -> MARK(PIN, s) : 0))

inline check_processes() {
    for (each_process : 1 .. PROCESSES) {
        for (index : 1 .. IDS) { REQUIRE(nothing_lost, !has_ref(each_process, index) || is_kept(index)) };
        REQUIRE(no_wrong_bytes,
                own[each_process].doing != VIEWING && own[each_process].doing != FILLED ||
                has_bytes(own[each_process].id, own[each_process].place));
        for (slot : 1 .. SLOTS) { /* an outsider can still read what it has */
            REQUIRE(nothing_lost, !(calls[each_process] & OUTSIDER) || record[slot].place != DISK ||
                                  !has_ref(each_process, record[slot].id))
        };
        /* A living process marks exactly what it uses, and reaping can find a dead one's marks. */
        REQUIRE(nothing_leaked,
                (lives(each_process)
                 -> entry[each_process].word == (marks_due(each_process, 1) | marks_due(each_process, 2))
                 : entry[each_process].session || !entry[each_process].word))
    }
}

inline check_records() {
    for (slot : 1 .. SLOTS) {
        REQUIRE(no_wrong_bytes,
                record[slot].state != SEALED || has_bytes(record[slot].id, record[slot].place));
        REQUIRE(nothing_lost, record[slot].state != SEALED || !contains[slot] || is_kept(contains[slot]));
        REQUIRE(nothing_lost, record[slot].state != SEALED || !contains[slot] || oldest_link(slot));
        REQUIRE(nothing_lost, record[slot].state != SEALED || !home[slot] ||
                              has_bytes(home[slot], record[find_any(home[slot])].place));
        REQUIRE(counts_agree, counts[slot].borrowers == is_borrower(1, slot) + is_borrower(2, slot));
        REQUIRE(counts_agree, holders(slot) == marks_on(HOLD, slot) && pinners(slot) == marks_on(PIN, slot));
        if
        :: record[slot].state == DRAFT -> REQUIRE(nothing_leaked, pinners(slot) > 0)
        :: record[slot].state == SEALED ->
           REQUIRE(nothing_leaked, is_wanted(slot));
           REQUIRE(counts_agree,
                   counts[slot].tickets == is_ticket(1, slot) + is_ticket(2, slot) &&
                   counts[slot].parents == is_child(1, slot) + is_child(2, slot) &&
                   counts[slot].named == (name.object == record[slot].id))
        :: record[slot].state == ENDED ->
           REQUIRE(nothing_leaked,
                   pinners(slot) || counts[slot].borrowers ||
                   !record[slot].place && (holders(slot) || record[slot].may_have_file))
        :: else -> REQUIRE(nothing_leaked, !holders(slot) && !pinners(slot))
        fi
    };
    REQUIRE(nothing_leaked, used == (extent_bit(1) | extent_bit(2)))
}

inline check_invariants() {
    check_processes();
    check_records();
    for (index : 1 .. LINKS) {
        REQUIRE(nothing_lost, !pickled[index] || find(pickled[index]));
        REQUIRE(nothing_leaked, !link[index].target || has_owner(index))
    };
    /* Every file belongs to a record that will have it removed. */
    for (index : 1 .. IDS) { REQUIRE(nothing_leaked, !file[index] || record[find_any(index)].may_have_file) };
    REQUIRE(nothing_lost, !name_was_put || find(name.object));
    REQUIRE(nothing_leaked, !name.object || find(name.object));
    REQUIRE(nothing_leaked, !destroyed || record[1].state != SEALED && record[2].state != SEALED)
}
