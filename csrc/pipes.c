/* Ends the tickets whose pipe no process has open any more: their pickles can never be delivered.
 *
 * Only /proc knows who has a pipe open, and one look there proves nothing, since descriptors move while
 * it runs. So several looks in a row must miss the pipe. In doubt it is open. */
#include <errno.h>
#include <stdlib.h>

#include "store.h"

#define MISSES_TO_END 3

typedef struct {
    uint32_t inode;
    bool is_open;
} pipe_entry;

typedef struct {
    pos_store *store;
    pipe_entry *pipes; /* sorted, once all are there */
    size_t count, room, unseen;
    bool in_doubt;
    int members[PROCESS_LIMIT];
} pipe_search;

static int by_inode(const void *left, const void *right) {
    uint32_t a = ((const pipe_entry *)left)->inode, b = ((const pipe_entry *)right)->inode;
    return (a > b) - (a < b);
}

static pipe_entry *entry_for(pipe_search *search, uint32_t inode) {
    return bsearch(&(pipe_entry){.inode = inode}, search->pipes, search->count, sizeof(pipe_entry), by_inode);
}

/* Most pickles are loaded at once, and never cause a look. */
static bool is_overdue(pos_store *store, const shared_link *link) {
    return !link->parent && link->pipe && link_age_ms(store, link) >= LOOK_EVERY_MS;
}

static pos_status note_pipe(pos_store *store, uint32_t index, void *argument) {
    pipe_search *search = argument;
    const shared_link *link = LINK(store, index);
    if (!is_overdue(store, link) || (search->count && search->pipes[search->count - 1].inode == link->pipe))
        return POS_OK;
    if (search->count == search->room) {
        pipe_entry *grown = realloc(search->pipes, (2 * search->room + 16) * sizeof *grown);
        if (!grown) return POS_OK;
        search->pipes = grown;
        search->room = 2 * search->room + 16;
    }
    search->pipes[search->count++] = (pipe_entry){.inode = link->pipe};
    return POS_OK;
}

static void sort_pipes(pipe_search *search) {
    qsort(search->pipes, search->count, sizeof(pipe_entry), by_inode);
    for (size_t i = 0; i < search->count; i++)
        if (!i || search->pipes[i].inode != search->pipes[i - 1].inode)
            search->pipes[search->unseen++] = search->pipes[i];
    search->count = search->unseen;
}

static bool note_open(uint64_t inode, void *argument) {
    pipe_search *search = argument;
    pipe_entry *entry = inode <= UINT32_MAX ? entry_for(search, (uint32_t)inode) : NULL;
    if (entry && !entry->is_open) {
        entry->is_open = true;
        search->unseen--;
    }
    return search->unseen;
}

static bool is_member(const pipe_search *search, int pid) {
    for (const int *member = search->members; *member; member++)
        if (*member == pid) return true;
    return false;
}

static bool is_unsettled(const pipe_search *search) { return search->unseen && !search->in_doubt; }

/* A process that we may not look into matters only if it is a member, or may have inherited from one. */
static bool look_into(int pid, void *argument) {
    pipe_search *search = argument;
    size_t unseen = search->unseen;
    int parent = 0, error = os_each_pipe(pid, note_open, search);
    bool is_hidden = error;
    if (error == EACCES || error == EPERM) error = os_parent_of(pid, &parent);
    if (error && error != ENOENT && error != ESRCH && error != EPERM) search->in_doubt = true;
    if (is_hidden && (is_member(search, pid) || is_member(search, parent)) && !os_pid_is_gone(pid))
        search->in_doubt = true;
    if (search->unseen < unseen) search->store->last_pipe_owner = pid;
    return is_unsettled(search);
}

/* The likely owners come first, since a machine may have very many descriptors. */
static void look(pipe_search *search) {
    int last_owner = search->store->last_pipe_owner;
    if (last_owner) look_into(last_owner, search);
    for (const int *member = search->members; *member && is_unsettled(search); member++)
        look_into(*member, search);
    if (is_unsettled(search) && os_each_process(look_into, search)) search->in_doubt = true;
}

static pos_status judge_ticket(pos_store *store, uint32_t index, void *argument) {
    pipe_search *search = argument;
    shared_link *link = LINK(store, index);
    const pipe_entry *entry = is_overdue(store, link) ? entry_for(search, link->pipe) : NULL;
    if (!entry) return POS_OK;
    link->misses = entry->is_open || search->in_doubt ? 0 : link->misses + 1;
    if (link->misses < MISSES_TO_END) return POS_OK;
    uint32_t slot = slot_of(link->target);
    link_remove(store, index);
    record_settle(store, slot);
    return POS_OK;
}

static pos_status search_and_judge(pos_store *store, pipe_search *search) {
    pos_status status = store_visit_links(store, note_pipe, search);
    if (status || !search->count) return status;
    for (uint32_t process = 1, count = 0; process < COUNT(store, TABLE_PROCESSES); process++)
        if (PROCESS(store, process)->session && PROCESS(store, process)->pid)
            search->members[count++] = PROCESS(store, process)->pid;
    store_leave(store);
    sort_pipes(search);
    look(search);
    if ((status = store_enter_to_tidy(store, PATIENCE_SECONDS))) return status;
    return store_visit_links(store, judge_ticket, search);
}

pos_status pipes_end_tickets(pos_store *store, int64_t now_ms) {
    /* Another PID namespace has processes that our /proc does not show. */
    if (!DERIVED(store)->tickets || store->header->spans_namespaces ||
        !is_due(&store->header->last_pipe_look_ms, now_ms, LOOK_EVERY_MS))
        return POS_OK;
    pipe_search *search = calloc(1, sizeof *search);
    if (!search) return POS_OK;
    search->store = store;
    pos_status status = search_and_judge(store, search);
    free(search->pipes);
    free(search);
    return status;
}
