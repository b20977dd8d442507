/* Three processes that make a scenario's calls in any order, for ever, and may die at any step.
 * Each option of the loop below is one visit to the lock, or one step outside it. */

#include "state.pml"
#include "scenarios.pml"
#include "invariants.pml"
#include "commits.pml"

#define can_run (ready && (me != NEWCOMER || !lives(1) && !lives(2) && !lives(3)))

#define OUTSIDE(state) (can_run && my.doing == state)
#define VISIT(state) (OUTSIDE(state) && !abandoned)
#define CALL(call) (VISIT(IDLE) && MAY(call) && !destroyed)

#define free_slot (record[1].state == FREE -> 1 : (record[2].state == FREE -> 2 : 0))
#define is_open(extent) (extent < FIRST_EXTENT + extents && !(used >> extent & 1))
#define free_extent \
    (is_open(FIRST_EXTENT) -> FIRST_EXTENT : (is_open(FIRST_EXTENT + 1) -> FIRST_EXTENT + 1 : 0))
#define has_free_link (!link[1].target || !link[2].target)
#define is_held(s) has_ref(me, record[s].id)
#define is_sealed(s) (record[s].state == SEALED)
#define can_get(s) (is_sealed(s) && (in_memory(record[s].place) || !MAY(OUTSIDER)))
#define is_borrowed(s) (counts[s].borrowers > 0)
#define is_on_disk(s) (is_sealed(s) && record[s].place == DISK)
#define is_held_and_sealed(s) (is_held(s) && is_sealed(s))
#define may_become_queue(s) (is_held_and_sealed(s) && made == 1 && !record[s].kind)
#define is_queue(s) (is_held_and_sealed(s) && record[s].kind)
#define is_open_queue(s) (is_queue(s) && !record[s].word && !oldest_link(s))
#define has_message(s) (is_queue(s) && oldest_link(s))
#define is_unsent(s) (is_held_and_sealed(s) && !(delivered >> record[s].id & 1))
#define has_ticket(l) (link[l].target && !link[l].parent)
#define next_unborn \
    (own[1].doing == UNBORN -> 1 : (own[2].doing == UNBORN -> 2 : (own[3].doing == UNBORN -> 3 : 0)))

/* Both slots, or both links, are tried. */
#define ANY(test) (test(1) || test(2))
#define PICK(variable, test) if :: test(1) -> variable = 1 :: test(2) -> variable = 2 fi

inline take_room() {
    slot = free_slot;
    my.place = (free_extent -> free_extent : DISK);
    used = used | (free_extent -> 1 << free_extent : 0);
    record_begin(slot, my.place)
}

inline seal_and_keep() {
    if :: MAY(NAME) -> naming = true :: skip fi;
    publish(slot, naming);
    name_was_put = name_was_put || naming;
    my.refs = my.refs | 1 << record[slot].id
}

inline begin(state) {
    my.doing = state; my.id = record[slot].id; my.place = record[slot].place
}

inline finish() {
    my.doing = IDLE; my.id = 0; my.place = 0
}

/* From the moment that a caller asks for an object's deletion, nothing is promised about it. */
inline give_up(s) {
    deleted[s] = true;
    name_was_put = name_was_put && name.object != record[s].id;
    for (index : 1 .. LINKS) {
        pickled[index] = (pickled[index] == record[s].id -> 0 : pickled[index]);
        contains[index] = (contains[index] == record[s].id -> 0 : contains[index])
    }
}

inline deliver() {
    my.id = record[slot].id;
    REQUIRE(delivered_once, !(delivered >> my.id & 1));
    REQUIRE(no_wrong_bytes, has_bytes(my.id, record[slot].place))
}

inline visit() {
    if
    :: can_run && lives(me) && abandoned -> abandoned = false; recover()

    :: VISIT(UNBORN) && next_unborn == me -> process_add(me); my.doing = IDLE
    :: CALL(FORK) && next_unborn ->
       child = next_unborn;
       own[child].doing = DEAD; /* its session ends with us, until fork returns */
       process_add(child);
       own[child].doing = IDLE; own[child].refs = my.refs
    :: VISIT(IDLE) && (is_unreaped(1) || is_unreaped(2) || is_unreaped(3)) ->
       if
       :: is_unreaped(1) -> child = 1
       :: is_unreaped(2) -> child = 2
       :: is_unreaped(3) -> child = 3
       fi;
       process_reap(child)

    /* put_small */
    :: CALL(PUT) && made < ids && free_slot && free_extent ->
       take_room();
       memory[my.place] = made; MAY_DIE;
       seal_and_keep();
       finish()
    /* start_draft */
    :: CALL(CREATE) && made < ids && free_slot ->
       take_room();
       mark_take(slot, PIN);
       if
       :: MAY(NEST) && has_free_link && is_held_and_sealed(3 - slot) ->
          link_add(record[3 - slot].id, made);
          contains[slot] = (deleted[3 - slot] -> 0 : record[3 - slot].id)
       :: skip
       fi;
       begin((my.place == DISK -> OPENING_FILE : FILLING))
    :: VISIT(FILLING) && MAY(SPILL) -> slot = find_any(my.id); move_to_disk(slot); my.doing = OPENING_FILE
    :: VISIT(FILLED) && !destroyed -> slot = find_any(my.id); seal_and_keep(); mark_drop(slot, PIN); finish()
    /* turn_into_allocation */
    :: VISIT(FILLED) && MAY(BORROW) && in_memory(my.place) && !destroyed ->
       slot = find_any(my.id); record_end(slot); my.doing = VIEWING
    /* start_draft and seal, for an object that borrows what this process has mapped */
    :: VISIT(VIEWING) && MAY(BORROW) && !destroyed && made < ids && free_slot && free_extent && has_free_link ->
       take_room();
       memory[my.place] = made;
       my.place = record[find_any(my.id)].place;
       borrowing = true;
       link_add(my.id, made);
       home[slot] = my.id;
       seal_and_keep()
    /* view_unpin, which also discards a draft */
    :: VISIT(VIEWING) || VISIT(FILLED) || VISIT(UNPINNING) ->
       slot = find_any(my.id);
       mark_drop(slot, PIN);
       finish()

    /* Loading a pickle for the first time; loading it again, or finding a name */
    :: CALL(LOAD) && ANY(has_ticket) || CALL(HOLD_ANY) && ANY(can_get) ->
       if
       :: MAY(LOAD) && ANY(has_ticket) -> PICK(index, has_ticket); slot = find(link[index].target)
       :: MAY(HOLD_ANY) && ANY(can_get) -> PICK(slot, can_get)
       fi;
       redeem(slot, index);
       my.refs = my.refs | 1 << record[slot].id
    :: VISIT(IDLE) && ANY(is_held) ->
       PICK(slot, is_held);
       my.refs = my.refs & ~(1 << record[slot].id);
       mark_drop(slot, HOLD)
    :: CALL(PICKLE) && has_free_link && ANY(is_held_and_sealed) ->
       PICK(slot, is_held_and_sealed);
       add_ticket(slot);
       pickled[index] = (deleted[slot] -> 0 : record[slot].id)
    :: CALL(EXPIRE) && ANY(has_ticket) -> PICK(index, has_ticket); pickled[index] = 0; judge_ticket(index)
    :: CALL(DELETE) && ANY(is_sealed) -> PICK(slot, is_sealed); give_up(slot); record_end(slot)
    :: CALL(DESTROY) -> for (slot : 1 .. SLOTS) { give_up(slot) }; pos_destroy()
    :: CALL(MAP) && ANY(is_sealed) -> PICK(slot, is_sealed); mark_take(slot, PIN); begin(VIEWING)
    :: CALL(MAP) && ANY(is_borrowed) -> PICK(slot, is_borrowed); mark_take(slot, PIN); begin(VIEWING)

    :: CALL(SEND) && ANY(may_become_queue) -> PICK(slot, may_become_queue); queue_begin(slot)
    :: CALL(SEND) && (is_open_queue(1) && is_unsent(2) || is_open_queue(2) && is_unsent(1)) ->
       PICK(child, is_open_queue);
       slot = 3 - child;
       queue_append(child, slot);
       contains[child] = record[slot].id
    :: CALL(SEND) && ANY(is_open_queue) && made < ids && free_slot && free_extent ->
       PICK(child, is_open_queue);
       take_room();
       memory[my.place] = made; MAY_DIE;
       queue_put_small(child, slot);
       contains[child] = made;
       finish()
    :: CALL(SEND) && ANY(is_queue) ->
       PICK(slot, is_queue);
       if :: immediately = true :: skip fi;
       pos_queue_shutdown(slot, immediately)
    :: CALL(RECEIVE) && ANY(has_message) ->
       PICK(child, has_message);
       slot = find(link[oldest_link(child)].target);
       if
       :: slot -> deliver(); queue_take(child, slot); my.refs = my.refs | 1 << my.id
       :: slot -> deliver(); queue_drop_oldest(child) /* pos_try_queue_read */
       :: else -> queue_drop_oldest(child)
       fi;
       delivered = delivered | (my.id -> 1 << my.id : 0);
       finish()

    :: CALL(CLAIM) && name.claimant != me ->
       slot = (file[name.object] == REMOVED -> find(name.object) : 0);
       WHEN(slot) give_up(slot) END;
       attempt_claim(slot);
       REQUIRE(no_wait_for_the_dead, lives(name.claimant))
    :: VISIT(IDLE) && name.claimant == me -> name_unclaim()

    :: CALL(SPILL) && ANY(can_spill) ->
       PICK(slot, can_spill);
       room_spill_and_leave(slot);
       begin(OPENING_FILE)
    :: VISIT(FILE_WRITTEN) ->
       slot = find_any(my.id);
       if
       :: record[slot].state != DRAFT && !record[slot].pinned_again && pinners(slot) == 1 && !has_outsiders ->
          record_move(slot, DISK);
          mark_drop(slot, PIN);
          finish()
       :: record[slot].state == DRAFT -> record_move(slot, DISK); begin(FILLED)
       :: else -> my.doing = REMOVING_OWN_FILE
       fi
    :: CALL(RELIEVE) && ANY(can_spill) -> PICK(slot, can_spill); relieve_tables(slot)

    :: VISIT(IDLE) && MAY(TIDY) && ANY(is_trash) -> PICK(slot, is_trash); begin(REMOVING_TRASH)
    :: VISIT(TRASH_REMOVED) -> slot = find_any(my.id); WHEN(slot) leave_tidy(slot) END; finish()
    fi
}

inline step_outside() {
    if
    :: OUTSIDE(FILLING) -> memory[my.place] = my.id; my.doing = FILLED
    :: OUTSIDE(OPENING_FILE) -> file[my.id] = PARTIAL; my.doing = WRITING_FILE
    :: OUTSIDE(WRITING_FILE) ->
       REQUIRE(no_wrong_bytes, record[find_any(my.id)].state == DRAFT || has_bytes(my.id, my.place));
       file[my.id] = (file[my.id] == PARTIAL -> WHOLE : file[my.id]);
       my.doing = (my.place == DISK -> FILLED : FILE_WRITTEN)
    :: OUTSIDE(WRITING_FILE) -> my.doing = REMOVING_OWN_FILE /* the disk is full */
    :: OUTSIDE(REMOVING_OWN_FILE) -> file[my.id] = NO_FILE; my.doing = UNPINNING
    :: OUTSIDE(REMOVING_TRASH) -> file[my.id] = NO_FILE; my.doing = TRASH_REMOVED
    :: OUTSIDE(IDLE) && MAY(CLEANER) && ANY(is_on_disk) ->
       PICK(slot, is_on_disk); file[record[slot].id] = REMOVED; slot = 0
    /* A write to a mutable object in memory */
    :: OUTSIDE(VIEWING) && MAY(WRITE) && in_memory(my.place) && file[my.id] -> file[my.id] = OUTDATED
    fi
}

/* Clears what no later step reads, so that states which differ only in it count as one. */
inline forget() {
    for (slot : 1 .. SLOTS) {
        WHEN(record[slot].state == FREE)
            record[slot].id = 0; record[slot].pinned_again = false; deleted[slot] = false; contains[slot] = 0;
            record[slot].kind = false; record[slot].word = false; home[slot] = 0
        END;
        WHEN(!marks_on(PIN, slot)) record[slot].pinned_again = false END
    };
    for (index : 1 .. LINKS) { WHEN(!link[index].target) link[index].parent = 0; link[index].borrows = false END };
    slot = 0; index = 0; child = 0; naming = false; immediately = false; settling = 0; replaced = 0; old_place = 0;
    borrowing = false; each_slot = 0; each_link = 0; each_mark = 0; each_process = 0
}

inline wipe_derived() {
    for (slot : 1 .. SLOTS) {
        holders(slot) = 0; pinners(slot) = 0;
        counts[slot].tickets = 0; counts[slot].parents = 0; counts[slot].borrowers = 0;
        counts[slot].named = false
    };
    used = 0; unsettled = 0
}

active [NEWCOMER] proctype process() {
    byte slot, index, child, settling, replaced, old_place, each_slot, each_link, each_mark, each_process;
    bool naming, immediately, borrowing;

end: do
    :: atomic { visit(); d_step { check_invariants(); forget() } }
    :: atomic { step_outside() }
    :: atomic {
           can_run && lives(me) && (my.doing != UNBORN || next_unborn == me) ->
           if
           :: !abandoned ->
killed_inside: abandoned = true;
              d_step { wipe_derived() }
           :: skip
           fi;
           d_step {
               finish();
               my.refs = 0;
               my.doing = (me == NEWCOMER -> IDLE : DEAD);
               forget()
           }
       }
    od
}

init {
    atomic { choose_scenario(); calls[NEWCOMER] = TIDY; own[NEWCOMER].doing = IDLE; ready = true }
}
