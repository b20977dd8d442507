/* First-fit allocation of extents, from bitmaps that lie apart from the data.
 *
 * Taking the lowest addresses and trimming the highest keeps reuse on warm memory. A search skips
 * groups by their *refusal*: the smallest request known not to fit from a start in that group. */
#include "store.h"

#define GROUPS(store, kind) TABLE(store, TABLE_GROUPS + (kind), shared_group)
#define REFUSALS(store, kind) TABLE(store, TABLE_REFUSALS + (kind), uint16_t)
#define TRIM_STEP_BYTES (8 * MIB) /* trimming holds the lock */

typedef enum { USED, FREE, UNBACKED, NOT_WARM, WARM } unit_test;

typedef struct {
    uint64_t first, end;
} unit_range;

/* Visits each bitmap word that a range overlaps, with the mask of its bits there. */
#define FOR_EACH_WORD(store, kind, range, group, word, mask)                                                 \
    for (uint64_t at_ = (range).first, word, mask; at_ < (range).end; at_ = (at_ | 63) + 1)                  \
        for (shared_group *group = (word = at_ / 64 % GROUP_WORDS, mask = mask_from(at_, (range).end),       \
                                   GROUPS(store, kind) + at_ / GROUP_UNITS);                                 \
             group; group = NULL)

static uint64_t mask_from(uint64_t unit, uint64_t end) {
    uint64_t mask = UINT64_MAX << unit % 64;
    return end > (unit | 63) ? mask : mask & ((UINT64_C(1) << end % 64) - 1);
}

static uint64_t count_bits(uint64_t bits) {
    return !bits ? 0 : bits == UINT64_MAX ? 64 : (uint64_t)__builtin_popcountll(bits);
}

static unit_range units_of(pos_store *store, heap_kind kind, uint64_t offset, uint64_t size) {
    unsigned shift = store->plan.heaps[kind].unit_shift;
    uint64_t start = offset - store->plan.heaps[kind].offset;
    return (unit_range){start >> shift, ((start + size - 1) >> shift) + 1};
}

static uint64_t known_units(pos_store *store, heap_kind kind) {
    return (uint64_t)COUNT(store, TABLE_GROUPS + kind) * GROUP_UNITS;
}

/* The first unit in [unit, end) that passes the test, or `end`. */
static inline uint64_t next_unit(const shared_group *groups, unit_test test, uint64_t unit, uint64_t end) {
    for (; unit < end; unit = (unit | 63) + 1) {
        const shared_group *group = groups + unit / GROUP_UNITS;
        uint64_t word = unit / 64 % GROUP_WORDS, used = group->used[word],
                 warm = group->touched[word] & ~used;
        uint64_t bits = test == USED       ? used
                        : test == FREE     ? ~used
                        : test == WARM     ? warm
                        : test == NOT_WARM ? ~warm
                                           : ~group->backed[word];
        if ((bits &= UINT64_MAX << unit % 64))
            return MIN(end, (unit & ~UINT64_C(63)) + (unsigned)__builtin_ctzll(bits));
    }
    return end;
}

/* The lowest start of `count` free units, counting those past the known groups as free. */
static uint64_t first_fit(pos_store *store, heap_kind kind, uint64_t count) {
    shared_heap *heap = &DERIVED(store)->heaps[kind];
    const shared_group *groups = GROUPS(store, kind);
    uint16_t *refusals = REFUSALS(store, kind);
    uint64_t known = known_units(store, kind), searched = 0;
    for (uint64_t group = heap->first_open_group; group * GROUP_UNITS < known; group++) {
        uint64_t end = (group + 1) * GROUP_UNITS, longest = 0;
        if (!refusals[group] || count < refusals[group]) {
            bool whole = searched <= group * GROUP_UNITS;
            for (uint64_t start = MAX(searched, group * GROUP_UNITS);
                 (start = next_unit(groups, FREE, start, end)) < end; start = searched) {
                searched = next_unit(groups, USED, start, MIN(start + count, known));
                if (searched == start + count || searched == known) return start;
                longest = MAX(longest, searched - start);
            }
            /* Longer runs are not noted, so that a free need only clear the refusal of one group before it.
             */
            if (whole && longest < GROUP_UNITS) refusals[group] = (uint16_t)(longest + 1);
        }
        if (refusals[group] == 1 && group == heap->first_open_group) heap->first_open_group++;
    }
    return known;
}

static bool mark_used(pos_store *store, heap_kind kind, unit_range range) {
    shared_heap *heap = &DERIVED(store)->heaps[kind];
    bool was_free = true;
    FOR_EACH_WORD(store, kind, range, group, word, mask) {
        was_free &= !(group->used[word] & mask);
        heap->warm_units -= count_bits(group->touched[word] & mask);
        group->used[word] |= mask;
        group->touched[word] |= mask;
    }
    heap->used_units += range.end - range.first;
    return was_free;
}

static bool is_clear(const uint64_t words[GROUP_WORDS]) {
    uint64_t bits = 0;
    for (unsigned word = 0; word < GROUP_WORDS; word++) bits |= words[word];
    return !bits;
}

bool heap_take(pos_store *store, heap_kind kind, uint64_t size, heap_extent *extent) {
    unsigned shift = store->plan.heaps[kind].unit_shift;
    uint64_t count = ((size - 1) >> shift) + 1, first = first_fit(store, kind, count);
    unit_range range = {first, first + count};
    uint64_t last_group = (range.end - 1) / GROUP_UNITS, dirty_end = first;
    if (table_grow(store, TABLE_REFUSALS + kind, last_group + 1) ||
        table_grow(store, TABLE_GROUPS + kind, last_group + 1))
        return false;

    const shared_group *groups = GROUPS(store, kind);
    FOR_EACH_WORD(store, kind, range, group, word, mask) {
        if (group->touched[word] & mask)
            dirty_end = (at_ | 63) + 1 - (unsigned)__builtin_clzll(group->touched[word] & mask);
    }
    *extent = (heap_extent){
        .offset = store->plan.heaps[kind].offset + (first << shift),
        .backed_size = (next_unit(groups, UNBACKED, first, range.end) - first) << shift,
        .dirty_size = (dirty_end - first) << shift,
        .starts_fresh = is_clear(groups[first / GROUP_UNITS].touched),
        .ends_fresh = is_clear(groups[last_group].touched),
    };
    return mark_used(store, kind, range);
}

static bool is_known(pos_store *store, heap_kind kind, uint64_t offset, uint64_t size) {
    uint64_t start = offset - store->plan.heaps[kind].offset;
    uint64_t known = known_units(store, kind) << store->plan.heaps[kind].unit_shift;
    return size && start < known && size <= known - start &&
           start % (UINT64_C(1) << store->plan.heaps[kind].unit_shift) == 0;
}

bool heap_retake(pos_store *store, heap_kind kind, uint64_t offset, uint64_t size) {
    return is_known(store, kind, offset, size) && mark_used(store, kind, units_of(store, kind, offset, size));
}

static void note_warm(shared_heap *heap, uint64_t count, unit_range range) {
    heap->warm_units += count;
    heap->warm_group_end = MAX(heap->warm_group_end, (uint32_t)((range.end - 1) / GROUP_UNITS + 1));
}

void heap_give(pos_store *store, heap_kind kind, uint64_t offset, uint64_t size) {
    shared_heap *heap = &DERIVED(store)->heaps[kind];
    unit_range range = units_of(store, kind, offset, size);
    FOR_EACH_WORD(store, kind, range, group, word, mask) group->used[word] &= ~mask;
    heap->used_units -= range.end - range.first;
    note_warm(heap, range.end - range.first, range);

    uint32_t first_group = (uint32_t)(range.first / GROUP_UNITS);
    heap->first_open_group = MIN(heap->first_open_group, first_group);
    for (uint64_t group = first_group ? first_group - 1 : 0; group * GROUP_UNITS < range.end; group++)
        REFUSALS(store, kind)[group] = 0;
}

void heap_note_touched(pos_store *store, heap_kind kind, uint64_t offset, uint64_t size) {
    unit_range range = units_of(store, kind, offset, size);
    uint64_t added = 0;
    FOR_EACH_WORD(store, kind, range, group, word, mask) {
        added += count_bits(mask & ~group->touched[word]);
        group->touched[word] |= mask;
    }
    note_warm(&DERIVED(store)->heaps[kind], added, range);
}

void heap_note_backed(pos_store *store, heap_kind kind, uint64_t offset, uint64_t size) {
    unit_range range = units_of(store, kind, offset, size);
    FOR_EACH_WORD(store, kind, range, group, word, mask) group->backed[word] |= mask;
}

static bool release_units(pos_store *store, heap_kind kind, int fd, unit_range range) {
    unsigned shift = store->plan.heaps[kind].unit_shift;
    uint64_t offset = store->plan.heaps[kind].offset + (range.first << shift),
             count = range.end - range.first;
    store->header->trims++;
    FOR_EACH_WORD(store, kind, range, group, word, mask) group->backed[word] &= ~mask;
    if (os_punch(fd, BYTES_AT(store, offset), offset, count << shift)) return false;
    FOR_EACH_WORD(store, kind, range, group, word, mask) group->touched[word] &= ~mask;
    DERIVED(store)->heaps[kind].warm_units -= count;
    return true;
}

/* When the kernel cannot split a huge page, punching part of it only clears that part, and reports
 * success. So the last piece to go takes the whole page with it. */
static void widen_to_huge_pages(pos_store *store, uint64_t first_group, uint64_t end_group) {
    for (uint64_t index = first_group; index < end_group; index++) {
        const shared_group *group = GROUPS(store, HEAP_PAGES) + index;
        if (is_clear(group->used) && !is_clear(group->touched))
            heap_note_touched(store, HEAP_PAGES, store->plan.heaps[HEAP_PAGES].offset + index * HUGE_PAGE,
                              HUGE_PAGE);
    }
}

bool heap_trim_step(pos_store *store, heap_kind kind) {
    shared_heap *heap = &DERIVED(store)->heaps[kind];
    const shared_group *groups = GROUPS(store, kind);
    uint64_t step_groups = MAX(1u, (TRIM_STEP_BYTES >> store->plan.heaps[kind].unit_shift) / GROUP_UNITS);
    for (uint64_t before = heap->warm_units; heap->warm_units == before;) {
        if (!before || !heap->warm_group_end) return false;
        uint64_t first_group = heap->warm_group_end - MIN(heap->warm_group_end, step_groups);
        uint64_t end = (uint64_t)heap->warm_group_end * GROUP_UNITS;
        if (kind == HEAP_PAGES && backing_uses_huge_pages(store))
            widen_to_huge_pages(store, first_group, heap->warm_group_end);
        for (unit_range run = {0, first_group * GROUP_UNITS};
             (run.first = next_unit(groups, WARM, run.end, end)) < end;) {
            run.end = next_unit(groups, NOT_WARM, run.first, end);
            if (!release_units(store, kind, backing_descriptor(store), run)) return false;
        }
        heap->warm_group_end = (uint32_t)first_group;
    }
    return true;
}

void heap_reset(pos_store *store, heap_kind kind) {
    shared_heap *heap = &DERIVED(store)->heaps[kind];
    *heap = (shared_heap){.warm_group_end = COUNT(store, TABLE_GROUPS + kind)};
    unit_range all = {0, known_units(store, kind)};
    FOR_EACH_WORD(store, kind, all, group, word, mask) {
        group->used[word] = 0;
        heap->warm_units += count_bits(group->touched[word] & mask);
    }
    memset(REFUSALS(store, kind), 0, heap->warm_group_end * sizeof(uint16_t));
}

bool heap_is_used(pos_store *store, heap_kind kind, uint64_t offset, uint64_t size, bool and_backed) {
    if (!is_known(store, kind, offset, size)) return false;
    unit_range range = units_of(store, kind, offset, size);
    return next_unit(GROUPS(store, kind), FREE, range.first, range.end) == range.end &&
           (!and_backed || next_unit(GROUPS(store, kind), UNBACKED, range.first, range.end) == range.end);
}

bool heap_counts_agree(pos_store *store, heap_kind kind) {
    const shared_heap *heap = &DERIVED(store)->heaps[kind];
    unit_range all = {0, known_units(store, kind)};
    uint64_t used = 0, warm = 0;
    FOR_EACH_WORD(store, kind, all, group, word, mask) {
        uint64_t index = at_ / GROUP_UNITS, warm_bits = group->touched[word] & ~group->used[word];
        bool said_full = index < heap->first_open_group || REFUSALS(store, kind)[index] == 1;
        if ((group->used[word] | group->backed[word]) & ~group->touched[word] ||
            (warm_bits && index >= heap->warm_group_end) || (said_full && group->used[word] != mask))
            return false;
        used += count_bits(group->used[word]);
        warm += count_bits(warm_bits);
    }
    return used == heap->used_units && warm == heap->warm_units;
}

uint64_t heap_used_bytes(pos_store *store) {
    const shared_heap *heaps = DERIVED(store)->heaps;
    return (heaps[HEAP_SLABS].used_units << SLAB_SHIFT) +
           heaps[HEAP_PAGES].used_units * store->label.page_size;
}

uint64_t heap_warm_bytes(pos_store *store) {
    const shared_heap *heaps = DERIVED(store)->heaps;
    return (heaps[HEAP_SLABS].warm_units << SLAB_SHIFT) +
           heaps[HEAP_PAGES].warm_units * store->label.page_size;
}
