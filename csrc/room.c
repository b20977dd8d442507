/* Finds a place for a new object: in free memory, else in memory that idle objects give up by
 * spilling, else on disk. */
#include <errno.h>

#include "store.h"

#define MEASURE_EVERY_MS 50
#define MEASURE_ALWAYS_FROM (64 * MIB)
#define NOTICE_EVERY_MS 60000
#define REAP_EVERY_MS 10
#define FILE_COST (64 * KIB)   /* making a file takes as long as writing this much */
#define TABLE_MARGIN (2 * MIB) /* left on the store's file system for the index to grow into */

/* How much more memory can be taken without harm; negative if some should be given back. */
static int64_t headroom(pos_store *store, int fd) {
    int64_t room =
        (int64_t)MIN(fd < 0 ? UINT64_MAX : os_free_space(fd), CAPACITY_MAX) - (int64_t)TABLE_MARGIN;
    uint64_t available, usage, limit = store->limits.memory_limit;
    if (os_read_number("/proc/meminfo", "MemAvailable:", &available))
        room = MIN(room, (int64_t)(available * KIB) - (int64_t)MIN(os_memory_size() / 16, 4096 * MIB));
    if (limit && os_read_number(store->limits.memory_usage_path, "", &usage)) {
        /* The page cache counts as usage, but the kernel drops it on demand. cgroup v1 says "total_". */
        static const char *const keys[] = {"total_inactive_file ", "total_active_file ", "inactive_file ",
                                           "active_file "};
        for (int i = 0; i < 2; i++) {
            uint64_t cache = 0;
            if (!os_read_number(store->limits.memory_stat_path, keys[i], &cache))
                os_read_number(store->limits.memory_stat_path, keys[i + 2], &cache);
            usage -= MIN(usage, cache);
        }
        room = MIN(room, (int64_t)(limit - MIN(limit / 8, 4096 * MIB)) - (int64_t)usage);
    }
    return room;
}

/* Unlocked. What drafts have taken but not yet filled is in `accounted`, but not yet in the file. */
static void measure_ceiling(pos_store *store, uint64_t accounted) {
    int fd = backing_descriptor(store);
    os_file file;
    uint64_t resident = fd >= 0 && !os_describe(fd, &file) ? MIN(file.allocated, accounted) : accounted;
    int64_t ceiling = (int64_t)resident + headroom(store, fd);
    store->ceiling = MIN((uint64_t)MAX(ceiling, 0), store->label.identity.capacity);
}

static bool is_small(uint64_t size, unsigned flags) {
    return size <= POS_SMALL_MAX && !(flags & POS_MUTABLE);
}

static uint64_t growth_for(pos_store *store, uint64_t size, unsigned flags) {
    if (!is_small(size, flags)) return ROUND_UP(size, store->label.page_size);
    return slab_has_room(store, size) ? 0 : UINT64_C(1) << SLAB_SHIFT;
}

static bool must_measure(pos_store *store, uint64_t growth) {
    return growth >= MEASURE_ALWAYS_FROM ||
           (growth && os_now_ms() - store->ceiling_measured_ms >= MEASURE_EVERY_MS);
}

static pos_status take_memory(pos_store *store, uint64_t size, unsigned flags, uint32_t *slot,
                              heap_extent *extent) {
    uint64_t growth = growth_for(store, size, flags);
    pos_status status = record_spare(store, slot);
    bool placed = !status && (!growth || heap_used_bytes(store) + growth <= store->ceiling);
    if (placed && is_small(size, flags)) {
        *extent = (heap_extent){.offset = slab_take(store, size), .backed_size = size, .dirty_size = size};
        placed = extent->offset;
    } else if (placed) {
        placed = heap_take(store, HEAP_PAGES, size, extent);
    }
    if (placed) record_begin(store, *slot, size, extent->offset, flags);
    else *slot = 0;
    return status;
}

pos_status room_try(pos_store *store, uint64_t size, unsigned flags, uint32_t *slot, heap_extent *extent) {
    *slot = 0;
    return must_measure(store, growth_for(store, size, flags))
               ? POS_OK
               : take_memory(store, size, flags, slot, extent);
}

pos_status room_spill_and_leave(pos_store *store, uint32_t slot, bool *spilled) {
    shared_record *record = RECORD(store, slot);
    pos_id id = id_of(store, slot);
    uint64_t size = record->size, place = record->place;
    pos_status status = mark_take(store, slot, USE_CALL_PIN);
    if (!status) {
        record->pinned_again = false;
        COMMIT(record->may_have_file, true);
    }
    store_leave(store);
    *spilled = !status && !spill_write(store, id, BYTES_AT(store, place), size, size);
    if (status) return POS_OK;

    bool moved = false;
    if (*spilled && !(status = store_enter_to_tidy(store, LONG_PATIENCE_SECONDS))) {
        /* Whoever pinned it meanwhile needs it in place, or may have written to it. */
        moved = !record->pinned_again && record->pinners == 1 && !store->header->has_outsiders;
        if (moved) {
            record_move(store, slot, PLACE_DISK);
            mark_drop(store, slot, USE_CALL_PIN);
        }
        store_leave(store);
    }
    if (!moved) {
        spill_remove(store, id);
        store_drop_mark(store, slot, USE_CALL_PIN);
    }
    return status;
}

/* Spilling must be able to make the room, at a cost in proportion: else the new object goes to disk. */
static uint32_t choose_victim(pos_store *store, uint64_t growth, uint64_t budget) {
    const shared_derived *derived = DERIVED(store);
    uint64_t used = heap_used_bytes(store), ceiling = store->ceiling,
             large = derived->tallies[TALLY_IDLE_LARGE].bytes;
    bool machine_is_short = used > ceiling;
    if (!budget) return 0;
    if (machine_is_short || used + growth <= ceiling + large) return record_next_to_spill(store);
    uint64_t slabs_needed = ((used + growth - ceiling - large - 1) >> SLAB_SHIFT) + 1,
             slabs = derived->heaps[HEAP_SLABS].used_units;
    if (slabs_needed > slabs) return 0;
    uint64_t files = slabs_needed * (derived->tallies[TALLY_IDLE_SMALL].objects / slabs);
    return files * FILE_COST <= budget ? record_next_to_spill(store) : 0;
}

static pos_status notice_stranded(pos_store *store, uint32_t victim) {
    if (!(RECORD(store, victim)->tallies >> TALLY_STRANDED & 1) ||
        !is_due(&store->header->last_notice_ms, os_now_ms(), NOTICE_EVERY_MS))
        return POS_OK;
    return fail(POS_NOTICE,
                "spilling to disk: %lu objects (%.1f MiB) are kept only by pickled Refs that no process has "
                "loaded. If those pickles will never be loaded, delete() their objects",
                DERIVED(store)->tallies[TALLY_STRANDED].objects,
                in_mib(DERIVED(store)->tallies[TALLY_STRANDED].bytes));
}

pos_status room_make(pos_store *store, uint64_t size, unsigned flags, uint32_t *slot, heap_extent *extent) {
    bool measured = false, reaped = false, disk_has_room = true;
    /* Bounds the work when others keep taking the room that we make. */
    uint64_t spill_budget = 4 * size + 64 * MIB;
    for (;;) {
        pos_status status = store_enter(store);
        if (status) return status;
        uint64_t growth = growth_for(store, size, flags);
        if (!measured && must_measure(store, growth)) {
            uint64_t accounted = heap_used_bytes(store) + heap_warm_bytes(store);
            store->ceiling_measured_ms = os_now_ms();
            store_leave(store);
            measure_ceiling(store, accounted);
            measured = true;
            continue;
        }
        status = take_memory(store, size, flags, slot, extent);
        if (*slot) return POS_OK;
        /* What the dead held is better freed than spilled. */
        if (!status && !reaped && os_now_ms() >= store->next_reap_ms) {
            process_reap_some(store, PROCESS_LIMIT);
            store->next_reap_ms = os_now_ms() + REAP_EVERY_MS;
            reaped = true;
            store_leave(store);
            continue;
        }
        if (!status && flags & ROOM_IF_FREE) {
            store_leave(store);
            return fail(POS_FULL, "the store has no free memory for %lu bytes", size);
        }
        uint32_t victim = !status && disk_has_room ? choose_victim(store, growth, spill_budget) : 0;
        if (!status && store->is_outsider) {
            store_leave(store);
            if (folder_is_in_sight(store)) continue;
            return spill_fail(store, OUT_OF_SIGHT, size);
        }
        if (!victim && !status && !(status = record_spare(store, slot))) {
            *extent = (heap_extent){.offset = PLACE_DISK};
            record_begin(store, *slot, size, PLACE_DISK, flags);
            return POS_OK;
        }
        if (status || (status = notice_stranded(store, victim))) {
            store_leave(store);
            return status;
        }
        spill_budget -= MIN(spill_budget, MAX(RECORD(store, victim)->size, FILE_COST));
        if ((status = room_spill_and_leave(store, victim, &disk_has_room))) return status;
    }
}
