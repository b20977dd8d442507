/* Waking those who wait for a name, and nobody else.
 *
 * A name's hash picks one bit of the header. A waiter sets it and sleeps on that bit; whoever binds the
 * name clears it and wakes its sleepers. Nothing needs undoing when a waiter dies. Two names may share a
 * bit, which costs a look in vain. A *group* waits for several names, and sleeps on one word for all. */
#include "store.h"

static _Atomic uint32_t *word_of(pos_store *store, uint32_t hash) {
    return &store->header->awaited[hash / 32 % AWAITED_WORDS];
}

static uint32_t bit_of(uint32_t hash) { return 1u << hash % 32; }

void wake_watch(pos_store *store, const char *name, bool in_group, name_watch *watch) {
    uint32_t hash = name_hash(name);
    *word_of(store, hash) |= bit_of(hash);
    if (in_group) store->header->awaited_by_groups |= bit_of(hash);
    watch->word = in_group ? &store->header->group_wakes : word_of(store, hash);
    watch->seen = *watch->word;
    watch->bits |= bit_of(hash);
}

void wake_announce(pos_store *store, uint32_t hash) {
    shared_header *header = store->header;
    uint32_t bit = bit_of(hash);
    atomic_store_explicit(&header->name_events, header->name_events + 1, memory_order_relaxed);
    if (!(*word_of(store, hash) & bit)) return;
    *word_of(store, hash) &= ~bit;
    wake_later(store,
               (pending_wake){word_of(store, hash), bit, .groups_too = header->awaited_by_groups & bit});
    if (store->due_wake.groups_too) header->group_wakes++;
    header->awaited_by_groups &= ~bit;
}

void wake_later(pos_store *store, pending_wake wake) {
    wake_deliver(store, store->due_wake); /* few calls have two */
    store->due_wake = wake;
}

void wake_deliver(pos_store *store, pending_wake wake) {
    if (wake.word) os_futex_wake_bits(wake.word, wake.bit, wake.only_one ? 1 : INT32_MAX);
    if (wake.groups_too) os_futex_wake_bits(&store->header->group_wakes, wake.bit, INT32_MAX);
}
