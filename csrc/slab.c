/* Small objects share slabs of equal chunks. They have a heap of their own, so that a long-lived
 * small object never splits the room that large ones reuse. */
#include "store.h"

#define SLAB_BYTES (UINT64_C(1) << SLAB_SHIFT)

/* Eight sizes to each doubling, so a chunk wastes at most an eighth. */
uint32_t slab_chunk_size(uint64_t size) {
    if (size <= SLAB_BYTES / GROUP_UNITS) return SLAB_BYTES / GROUP_UNITS;
    uint32_t step = MAX(CHUNK_STEP, 1 << (60 - __builtin_clzll(size - 1)));
    return ((uint32_t)size + step - 1) & -step;
}

static uint32_t index_of(pos_store *store, uint64_t offset) {
    return (uint32_t)((offset - store->plan.heaps[HEAP_SLABS].offset) >> SLAB_SHIFT) + 1;
}

static uint64_t offset_of(pos_store *store, uint32_t index) {
    return store->plan.heaps[HEAP_SLABS].offset + ((uint64_t)(index - 1) << SLAB_SHIFT);
}

static uint32_t chunk_of(const shared_slab *slab, uint64_t offset) {
    return (uint32_t)(offset % SLAB_BYTES) / (slab->chunk_steps * (uint32_t)CHUNK_STEP);
}

static bool is_full(const shared_slab *slab) {
    return (slab->taken_count + UINT64_C(1)) * slab->chunk_steps * CHUNK_STEP > SLAB_BYTES;
}

static void list_open(pos_store *store, uint32_t index) {
    shared_slab *slab = SLAB(store, index);
    uint32_t *first = &DERIVED(store)->open_slabs[slab->chunk_steps];
    slab->previous = 0;
    slab->next = *first;
    if (*first) SLAB(store, *first)->previous = index;
    *first = index;
}

static void unlist(pos_store *store, const shared_slab *slab) {
    *(slab->previous ? &SLAB(store, slab->previous)->next : &DERIVED(store)->open_slabs[slab->chunk_steps]) =
        slab->next;
    if (slab->next) SLAB(store, slab->next)->previous = slab->previous;
}

static void start_slab(pos_store *store, uint32_t index, uint64_t size) {
    *SLAB(store, index) = (shared_slab){.chunk_steps = (uint16_t)(slab_chunk_size(size) / CHUNK_STEP)};
    list_open(store, index);
}

static void take_chunk(pos_store *store, shared_slab *slab, uint32_t chunk) {
    slab->taken[chunk / 64] |= UINT64_C(1) << chunk % 64;
    slab->taken_count++;
    if (is_full(slab)) unlist(store, slab);
}

static uint32_t open_slab_for(pos_store *store, uint64_t size) {
    return DERIVED(store)->open_slabs[slab_chunk_size(size) / CHUNK_STEP];
}

bool slab_has_room(pos_store *store, uint64_t size) { return open_slab_for(store, size); }

static uint32_t add_slab(pos_store *store, uint64_t size) {
    heap_extent extent;
    if (!heap_take(store, HEAP_SLABS, SLAB_BYTES, &extent)) return 0;
    uint32_t index = index_of(store, extent.offset);
    if (table_grow(store, TABLE_SLABS, index + 1) ||
        (!extent.backed_size && !backing_reserve(store, extent.offset, SLAB_BYTES))) {
        heap_give(store, HEAP_SLABS, extent.offset, SLAB_BYTES);
        return 0;
    }
    if (!extent.backed_size) heap_note_backed(store, HEAP_SLABS, extent.offset, SLAB_BYTES);
    start_slab(store, index, size);
    return index;
}

uint64_t slab_take(pos_store *store, uint64_t size) {
    uint32_t index = open_slab_for(store, size), word = 0;
    if (!index && !(index = add_slab(store, size))) return 0;
    shared_slab *slab = SLAB(store, index);
    while (slab->taken[word] == UINT64_MAX) word++;
    uint32_t chunk = word * 64 + (uint32_t)__builtin_ctzll(~slab->taken[word]);
    take_chunk(store, slab, chunk);
    return offset_of(store, index) + (uint64_t)chunk * slab->chunk_steps * CHUNK_STEP;
}

static bool is_chunk(pos_store *store, uint64_t offset, uint64_t size) {
    return size <= POS_SMALL_MAX && offset >= offset_of(store, 1) &&
           index_of(store, offset) < COUNT(store, TABLE_SLABS) &&
           offset % SLAB_BYTES % slab_chunk_size(size) == 0 &&
           offset % SLAB_BYTES + slab_chunk_size(size) <= SLAB_BYTES;
}

bool slab_is_taken(pos_store *store, uint64_t offset, uint64_t size) {
    if (!is_chunk(store, offset, size)) return false;
    const shared_slab *slab = SLAB(store, index_of(store, offset));
    return slab->chunk_steps * (uint32_t)CHUNK_STEP == slab_chunk_size(size) &&
           slab->taken[chunk_of(slab, offset) / 64] >> chunk_of(slab, offset) % 64 & 1;
}

bool slab_retake(pos_store *store, uint64_t offset, uint64_t size) {
    if (!is_chunk(store, offset, size) || slab_is_taken(store, offset, size)) return false;
    uint32_t index = index_of(store, offset);
    shared_slab *slab = SLAB(store, index);
    if (!slab->taken_count) {
        if (!heap_retake(store, HEAP_SLABS, offset_of(store, index), SLAB_BYTES)) return false;
        start_slab(store, index, size);
    }
    take_chunk(store, slab, chunk_of(slab, offset));
    return slab_is_taken(store, offset, size);
}

void slab_give(pos_store *store, uint64_t offset) {
    uint32_t index = index_of(store, offset);
    shared_slab *slab = SLAB(store, index);
    uint32_t chunk = chunk_of(slab, offset);
    if (is_full(slab)) list_open(store, index);
    slab->taken[chunk / 64] &= ~(UINT64_C(1) << chunk % 64);
    if (--slab->taken_count) return;
    unlist(store, slab);
    heap_give(store, HEAP_SLABS, offset_of(store, index), SLAB_BYTES);
}
