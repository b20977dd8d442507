/* The C functions that run inside the lock, each under its own name and with its own commits in order.
 * test_commits.py compares them with csrc/. A process may die after any commit. */

#define MAY_DIE if :: skip :: goto killed_inside fi
#define COMMIT(field, value) field = value; MAY_DIE

/* link.c */

inline link_index(l) {
    if
    :: !link[l].parent -> counts[find(link[l].target)].tickets++
    :: link[l].borrows -> counts[find_any(link[l].target)].borrowers++
    :: link[l].parent && !link[l].borrows && find(link[l].target) -> counts[find(link[l].target)].parents++
    :: else
    fi
}

inline link_free(l) {
    COMMIT(link[l].target, 0)
}

inline link_add(new_target, new_parent) {
    index = (link[1].target -> 2 : 1);
    link[index].parent = new_parent;
    link[index].borrows = borrowing;
    COMMIT(link[index].target, new_target);
    link_index(index)
}

inline link_remove(l) {
    d_step {
        if
        :: !link[l].parent -> counts[find_any(link[l].target)].tickets--
        :: link[l].borrows ->
           counts[find_any(link[l].target)].borrowers--;
           unsettled = find_any(link[l].target)
        :: link[l].parent && !link[l].borrows && find(link[l].target) ->
           counts[find(link[l].target)].parents--;
           unsettled = (counts[find(link[l].target)].parents -> unsettled : find(link[l].target))
        :: else
        fi
    };
    link_free(l)
}

/* name.c, but for name_bind */

inline name_unbind() {
    counts[find_any(name.object)].named = false;
    COMMIT(name.object, 0)
}

inline name_unclaim() {
    COMMIT(name.claimant, 0)
}

/* record.c */

inline record_begin(s, new_place) {
    made++;
    record[s].id = made;
    COMMIT(record[s].place, new_place);
    COMMIT(record[s].may_have_file, new_place == DISK);
    COMMIT(record[s].state, DRAFT)
}

inline record_leave_draft(s, new_state) {
    COMMIT(record[s].state, new_state)
}

inline record_move(s, new_place) {
    old_place = record[s].place;
    COMMIT(record[s].place, new_place);
    used = used & ~(1 << old_place);
    memory[old_place] = 0 /* a trim or another object may take it at once */
}

inline end_one(s) {
    if
    :: record[s].state == DRAFT -> record_leave_draft(s, ENDED)
    :: else -> COMMIT(record[s].state, ENDED)
    fi;
    WHEN(counts[s].named) name_unbind() END;
    for (each_link : 1 .. LINKS) {
        WHEN(link[each_link].target && listed_by(each_link) == s) link_remove(each_link) END
    }
}

inline settle_one(s) {
    WHEN((record[s].state == SEALED && !is_wanted(s)) || (record[s].state == DRAFT && !pinners(s)))
        end_one(s)
    END;
    WHEN(has_spent_bytes(s))
        record_move(s, NOWHERE);
        WHEN(!holders(s) && !record[s].may_have_file)
            counts[s].parents = 0;
            COMMIT(record[s].state, FREE)
        END
    END
}

inline record_settle(s) {
    settling = s;
    do
    :: settling -> settle_one(settling); settling = unsettled; unsettled = 0
    :: else -> break
    od
}

inline record_end(s) {
    end_one(s);
    record_settle(s)
}

inline name_bind(s) {
    replaced = find_any(name.object);
    COMMIT(name.object, record[s].id);
    counts[s].named = true;
    counts[replaced].named = false;
    record_settle(replaced)
}

/* process.c, and store.h */

inline folder_note_use() {
    WHEN(MAY(OUTSIDER)) COMMIT(has_outsiders, true) END
}

inline set_mark(p, s, kind, set) {
    COMMIT(entry[p].word, (set -> entry[p].word | MARK(kind, s) : entry[p].word & ~MARK(kind, s)));
    counts[s].marks[kind] = counts[s].marks[kind] + (set -> 1 : -1);
    record_settle(s)
}

inline mark_take(s, kind) {
    folder_note_use();
    record[s].pinned_again = record[s].pinned_again || kind == PIN;
    WHEN(!(entry[me].word & MARK(kind, s))) set_mark(me, s, kind, true) END
}

inline mark_drop(s, kind) {
    set_mark(me, s, kind, false)
}

inline process_add(p) {
    COMMIT(entry[p].session, true);
    for (each_slot : 1 .. SLOTS) {
        WHEN(has_ref(me, record[each_slot].id)) set_mark(p, each_slot, HOLD, true) END
    }
}

inline process_remove(p) {
    for (each_mark : 0 .. 2 * SLOTS - 1) {
        each_slot = each_mark % SLOTS + 1;
        WHEN(entry[p].word & MARK(each_mark / SLOTS, each_slot))
            set_mark(p, each_slot, each_mark / SLOTS, false)
        END
    };
    WHEN(name.claimant == p) name_unclaim() END;
    COMMIT(entry[p].session, false)
}

#define is_unreaped(p) (entry[p].session && !lives(p))

inline process_reap(p) {
    WHEN(is_unreaped(p)) process_remove(p) END
}

inline process_reap_some() {
    for (each_process : 1 .. PROCESSES) { process_reap(each_process) }
}

/* recover.c */

inline rebuild_records() {
    for (each_slot : 1 .. SLOTS) {
        WHEN(record[each_slot].state != FREE && in_memory(record[each_slot].place))
            REQUIRE(no_wrong_bytes, !(used >> record[each_slot].place & 1)); /* or `damaged` is set */
            used = used | 1 << record[each_slot].place
        END
    };
    for (old_place : FIRST_EXTENT .. FIRST_EXTENT + EXTENTS - 1) {
        memory[old_place] = (used >> old_place & 1 -> memory[old_place] : 0)
    }
}

inline recount_marks() {
    for (each_slot : 1 .. SLOTS) {
        holders(each_slot) = marks_on(HOLD, each_slot);
        pinners(each_slot) = marks_on(PIN, each_slot)
    }
}

inline rebuild_links() {
    for (index : 1 .. LINKS) {
        if
        :: link[index].target && has_owner(index) -> link_index(index)
        :: link[index].target && !has_owner(index) -> link_free(index)
        :: else
        fi
    }
}

inline rebuild_names() {
    if
    :: find(name.object) -> counts[find(name.object)].named = true
    :: else -> COMMIT(name.object, 0)
    fi
}

inline recover() {
    d_step { rebuild_records(); recount_marks(); skip };
    rebuild_links();
    rebuild_names();
    for (slot : 1 .. SLOTS) {
        WHEN(destroyed && record[slot].state == SEALED) record_end(slot) END;
        record_settle(slot)
    };
    process_reap_some()
}

/* draft.c */

inline publish(s, with_name) {
    record_leave_draft(s, SEALED);
    mark_take(s, HOLD);
    WHEN(with_name) name_bind(s) END
}

inline move_to_disk(s) {
    COMMIT(record[s].may_have_file, true)
}

/* lifetime.c */

inline redeem(s, l) {
    mark_take(s, HOLD);
    pickled[l] = 0;
    WHEN(l) link_remove(l); record_settle(s) END
}

inline add_ticket(s) {
    link_add(record[s].id, 0);
    record_settle(s)
}

inline pos_destroy() {
    COMMIT(destroyed, true);
    process_reap_some();
    for (slot : 1 .. SLOTS) { WHEN(record[slot].state == SEALED) record_end(slot) END }
}

/* queue.c. With two slots a queue has one message at a time, so the sweeps check their order. */

inline queue_begin(s) {
    COMMIT(record[s].kind, true)
}

inline queue_append(s, message) {
    link_add(record[message].id, record[s].id);
    record_settle(message)
}

inline queue_put_small(s, message) {
    record_leave_draft(message, SEALED);
    folder_note_use();
    queue_append(s, message)
}

inline queue_drop_oldest(s) {
    contains[s] = 0;
    index = oldest_link(s);
    link_remove(index);
    record_settle(s)
}

inline queue_take(s, message) {
    mark_take(message, HOLD);
    queue_drop_oldest(s)
}

inline pos_queue_shutdown(s, immediate) {
    COMMIT(record[s].word, true);
    WHEN(immediate && oldest_link(s)) queue_drop_oldest(s) END
}

/* pipes.c */

inline judge_ticket(l) {
    slot = find(link[l].target);
    link_remove(l);
    record_settle(slot)
}

/* wait.c */

inline attempt_claim(lost) {
    WHEN(lost) record_end(lost) END;
    each_process = name.claimant;
    WHEN(each_process) process_reap(each_process) END;
    WHEN(!name.claimant) COMMIT(name.claimant, me) END
}

/* room.c and access.c. store.pml has the steps that the first and the last take outside the lock. */

inline room_spill_and_leave(s) {
    mark_take(s, PIN);
    record[s].pinned_again = false;
    COMMIT(record[s].may_have_file, true)
}

inline spill_write(s) {
    file[record[s].id] = PARTIAL; MAY_DIE;
    file[record[s].id] = WHOLE; MAY_DIE
}

inline relieve_tables(s) {
    COMMIT(record[s].may_have_file, true);
    spill_write(s);
    record_move(s, DISK);
    record_settle(s)
}

inline leave_tidy(s) {
    COMMIT(record[s].may_have_file, false);
    record_settle(s)
}
