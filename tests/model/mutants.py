"""Wrong versions of the protocol. Each must fail, or the model would prove little."""

from typing import NamedTuple


class Moved(NamedTuple):
    """The first `statement` that follows `before` is moved in front of it."""

    statement: str
    before: str

    def apply(self, text):
        start, end = _split(text, self.before)
        assert self.statement in end, f"{self.statement!r} does not follow {self.before!r}"
        return f"{start}{self.statement}; {self.before}{end.replace(self.statement, 'skip', 1)}"


class Replaced(NamedTuple):
    old: str
    new: str

    def apply(self, text):
        return self.new.join(_split(text, self.old))


def _split(text, part):
    assert text.count(part) == 1, f"{part!r} occurs {text.count(part)} times, not once"
    return text.split(part)


class Mutant(NamedTuple):
    mistake: str
    file: str
    change: Moved | Replaced
    scenario: str | None  # where to look; None for the lock
    failure: str  # a pattern for what Spin must report


MUTANTS = [
    Mutant(
        "an object's end frees bytes that another has borrowed",
        "state.pml",
        Replaced("!pinners(slot) && !counts[slot].borrowers)", "!pinners(slot))"),
        "BORROWING",
        "nothing_lost",
    ),
    Mutant(
        "a home is not settled when it loses its last borrower",
        "commits.pml",
        Replaced("unsettled = find_any(link[l].target)\n", "skip\n"),
        "BORROWING",
        "nothing_leaked",
    ),
    Mutant(
        "a ticket is dropped before the hold is taken",
        "commits.pml",
        Moved("WHEN(l) link_remove(l); record_settle(s) END", before="mark_take(s, HOLD);\n    pickled"),
        "TICKETS",
        "nothing_lost",
    ),
    Mutant(
        "a name is bound before its object is sealed",
        "commits.pml",
        Moved("WHEN(with_name) name_bind(s) END", before="record_leave_draft(s, SEALED)"),
        "NAMES",
        "nothing_lost",
    ),
    Mutant(
        "an object lets go of its children before it ends",
        "commits.pml",
        Moved(
            "for (each_link : 1 .. LINKS) {\n"
            "        WHEN(link[each_link].target && listed_by(each_link) == s) link_remove(each_link) END\n"
            "    }",
            before="if\n    :: record[s].state == DRAFT",
        ),
        "NESTING",
        "nothing_lost",
    ),
    Mutant(
        "place = DISK comes before the file is whole",
        "store.pml",
        Moved("record_move(slot, DISK)", before="begin(OPENING_FILE)"),
        "SPILLS",
        "no_wrong_bytes",
    ),
    Mutant(
        "a file is written before may_have_file is set",
        "commits.pml",
        Replaced(
            "COMMIT(record[s].may_have_file, true);\n    spill_write(s)",
            "spill_write(s); COMMIT(record[s].may_have_file, true)",
        ),
        "EVERYTHING",
        "nothing_leaked",
    ),
    Mutant(
        "may_have_file is cleared before the file is removed",
        "store.pml",
        Moved("WHEN(slot) leave_tidy(slot) END", before="begin(REMOVING_TRASH)"),
        "REUSE",
        "nothing_leaked",
    ),
    Mutant(
        "a dead process's entry is freed before its marks",
        "commits.pml",
        Moved("COMMIT(entry[p].session, false)", before="for (each_mark"),
        "TICKETS",
        "nothing_leaked",
    ),
    Mutant(
        "a spill overlooks a pin that came and went",
        "store.pml",
        Replaced("!record[slot].pinned_again && ", ""),
        "EVERYTHING",
        "no_wrong_bytes",
    ),
    Mutant(
        "a spill overlooks an outsider that came meanwhile",
        "store.pml",
        Replaced(" && !has_outsiders", ""),
        "CONTAINERS",
        "nothing_lost",
    ),
    Mutant(
        "a waiter does not reap the claimant",
        "commits.pml",
        Replaced("WHEN(each_process) process_reap(each_process) END", "skip"),
        "CLAIMS",
        "no_wait_for_the_dead",
    ),
    Mutant(
        "a message leaves its queue before the hold is taken",
        "commits.pml",
        Moved("queue_drop_oldest(s)", before="mark_take(message, HOLD)"),
        "QUEUES",
        "nothing_lost",
    ),
    Mutant(
        "a message is linked before it is sealed",
        "commits.pml",
        Moved("queue_append(s, message)", before="record_leave_draft(message, SEALED)"),
        "QUEUES",
        "no_wrong_bytes",
    ),
    Mutant(
        "the lock is taken before the session begins",
        "lock.pml",
        Moved("lock_acquire()", before="session_begin();"),
        None,
        "mutual_exclusion|recovery_comes_first",
    ),
    Mutant(
        "recovery starts before the lock is taken over",
        "lock.pml",
        Moved("recover()", before="try_take(word, HAS_WAITERS)"),
        None,
        "mutual_exclusion",
    ),
    Mutant(
        "a waiter sleeps until it is woken",
        "lock.pml",
        Replaced("atomic { asleep[me] = false; woken = false }", "false"),
        None,
        "invalid end state",
    ),
    Mutant(
        "a waiter never asks whether the owner lives",
        "lock.pml",
        Replaced("!session_lives[OWNER(word)]", "false"),
        None,
        "non-progress cycle",
    ),
]
