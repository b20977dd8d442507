/* The table of names and its chained hash index. */
#include "store.h"

#define BUCKETS_MIN 1024u

static uint32_t *bucket_of(pos_store *store, uint32_t hash) {
    return TABLE(store, TABLE_BUCKETS, uint32_t) + (hash & (COUNT(store, TABLE_BUCKETS) - 1));
}

uint32_t name_hash(const char *text) { return (uint32_t)hash_bytes(text, strnlen(text, POS_NAME_MAX)); }

static void push(uint32_t *first, shared_name *name, uint32_t index) {
    name->next = *first;
    *first = index;
}

pos_status name_validate(const char *text) {
    if (text && *text && strnlen(text, POS_NAME_MAX + 1) <= POS_NAME_MAX) return POS_OK;
    return fail(POS_INVALID, "a name must have 1 to %d bytes", POS_NAME_MAX);
}

uint32_t name_find(pos_store *store, const char *text) {
    if (!COUNT(store, TABLE_BUCKETS)) return 0;
    uint32_t hash = name_hash(text), index = *bucket_of(store, hash);
    while (index && (NAME(store, index)->hash != hash || strcmp(NAME(store, index)->text, text)))
        index = NAME(store, index)->next;
    return index;
}

uint32_t name_slot(pos_store *store, uint32_t index) {
    return index ? slot_of(NAME(store, index)->object) : 0;
}

void name_reindex(pos_store *store) {
    memset(TABLE(store, TABLE_BUCKETS, uint32_t), 0, COUNT(store, TABLE_BUCKETS) * sizeof(uint32_t));
    DERIVED(store)->free_name = 0;
    for (uint32_t index = 1; index < COUNT(store, TABLE_NAMES); index++) {
        shared_name *name = NAME(store, index);
        bool in_use = name->object || name->claimant;
        push(in_use ? bucket_of(store, name->hash = name_hash(name->text)) : &DERIVED(store)->free_name, name,
             index);
    }
}

static pos_status add_free_entry(pos_store *store) {
    uint32_t index = MAX(COUNT(store, TABLE_NAMES), 1u), buckets = COUNT(store, TABLE_BUCKETS);
    if (index >= buckets) {
        pos_status status = table_grow(store, TABLE_BUCKETS, MAX(2 * buckets, BUCKETS_MIN));
        if (status) return status;
        name_reindex(store);
    }
    pos_status status = table_grow(store, TABLE_NAMES, index + 1);
    if (!status) push(&DERIVED(store)->free_name, NAME(store, index), index);
    return status;
}

pos_status name_find_or_add(pos_store *store, const char *text, uint32_t *index) {
    if ((*index = name_find(store, text))) return POS_OK;
    pos_status status = DERIVED(store)->free_name ? POS_OK : add_free_entry(store);
    if (status) return status;
    shared_name *name = NAME(store, *index = DERIVED(store)->free_name);
    DERIVED(store)->free_name = name->next;
    strcpy(name->text, text);
    push(bucket_of(store, name->hash = name_hash(text)), name, *index);
    return POS_OK;
}

void name_settle(pos_store *store, uint32_t index) {
    shared_name *name = NAME(store, index);
    if (name->object || name->claimant) return;
    uint32_t *link = bucket_of(store, name->hash);
    while (*link != index) link = &NAME(store, *link)->next;
    *link = name->next;
    push(&DERIVED(store)->free_name, name, index);
}

void name_note_on_record(pos_store *store, uint32_t index, uint32_t slot) {
    RECORD(store, slot)->name = index;
    RECORD(store, slot)->name_is_weak =
        !strncmp(NAME(store, index)->text, WEAK_PREFIX, sizeof WEAK_PREFIX - 1);
}

void name_bind(pos_store *store, uint32_t index, uint32_t slot) {
    shared_name *name = NAME(store, index);
    uint32_t replaced = slot_of(name->object);
    COMMIT(name->object, id_of(store, slot));
    name_note_on_record(store, index, slot);
    if (replaced) {
        RECORD(store, replaced)->name = 0;
        record_settle(store, replaced);
    } else {
        DERIVED(store)->names++;
    }
    wake_announce(store, name->hash);
}

void name_unbind(pos_store *store, uint32_t index) {
    shared_name *name = NAME(store, index);
    RECORD(store, slot_of(name->object))->name = 0;
    COMMIT(name->object, 0);
    DERIVED(store)->names--;
    name_settle(store, index);
}

void name_unclaim(pos_store *store, uint32_t index) {
    COMMIT(NAME(store, index)->claimant, 0);
    wake_announce(store, NAME(store, index)->hash);
    name_settle(store, index);
}
