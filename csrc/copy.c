/* The copy engine. A fill is cut into chunks, and each thread takes the next one, gives it memory if
 * it is cold, and copies into it. Threads live for one call, so an idle process has none. */
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "store.h"

#define THREADS_MAX 32
#define WARM_BYTES_PER_THREAD (3 * MIB) /* less does not repay starting a thread */
#define COLD_BYTES_PER_THREAD (2 * MIB)
#define CHUNK_MAX (8 * MIB)
#define STREAM_FROM (24 * MIB) /* smaller copies are better left in the cache */
#define POPULATE_FROM (256 * KIB)

/* Offsets here are in the file. */
typedef struct {
    pos_store *store;
    const copy_pieces *pieces;
    uint64_t base;                   /* of the object */
    uint64_t start, end, chunk_size; /* all that is visited */
    uint64_t cold_start;             /* from here on it needs backing */
    uint64_t huge_start, huge_end;   /* what may be collapsed */
    uint64_t zero_start, zero_end;   /* where gaps between pieces must be cleared */
    bool stream, populate;
    _Atomic uint64_t next;
    _Atomic bool failed, all_collapsed;
} fill_job;

#if defined(__x86_64__)
/* Stores that bypass the cache spare reading each line before it is overwritten. The C library
 * uses them only for single calls far larger than a chunk. */
__attribute__((target("avx2"))) static void stream_avx2(char *to, const char *from, uint64_t size) {
    uint64_t done = -(uintptr_t)to % 64;
    memcpy(to, from, done);
    for (; done + 128 <= size; done += 128)
        for (int lane = 0; lane < 4; lane++)
            _mm256_stream_si256((__m256i *)(to + done) + lane,
                                _mm256_loadu_si256((const __m256i *)(from + done) + lane));
    _mm_sfence();
    memcpy(to + done, from + done, size - done);
}
#endif

static void copy_bytes(char *to, const char *from, uint64_t size, bool stream) {
#if defined(__x86_64__)
    if (stream && size >= 16 * KIB && __builtin_cpu_supports("avx2")) {
        stream_avx2(to, from, size);
        return;
    }
#endif
    (void)stream;
    memcpy(to, from, size);
}

static bool reserve(pos_store *store, uint64_t start, uint64_t end) {
    return start >= end || backing_reserve(store, start, end - start);
}

static bool back_chunk(fill_job *job, uint64_t start, uint64_t end) {
    uint64_t huge_start = MAX(ROUND_DOWN(start, HUGE_PAGE), job->huge_start);
    uint64_t huge_end = MIN(ROUND_UP(end, HUGE_PAGE), job->huge_end);
    if (huge_start < huge_end) {
        if (backing_collapse(job->store, huge_start, huge_end - huge_start))
            return reserve(job->store, start, huge_start) && reserve(job->store, huge_end, end);
        job->all_collapsed = false;
    }
    return reserve(job->store, start, end);
}

static void clear_gap(const fill_job *job, uint64_t start, uint64_t end) {
    start = MAX(start, job->zero_start);
    end = MIN(end, job->zero_end);
    if (start < end) memset(BYTES_AT(job->store, start), 0, end - start);
}

static size_t first_piece_ending_after(const copy_pieces *pieces, uint64_t offset) {
    size_t low = 0, high = pieces->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (pieces->offsets[middle] + pieces->sizes[middle] <= offset) low = middle + 1;
        else high = middle;
    }
    return low;
}

static bool fill_chunk(fill_job *job, uint64_t start, uint64_t end) {
    bool cold = end > job->cold_start;
    if (cold && !back_chunk(job, MAX(start, job->cold_start), end)) return false;
    if (!cold && job->populate) reserve(job->store, start, end);

    const copy_pieces *pieces = job->pieces;
    for (size_t i = first_piece_ending_after(pieces, start - job->base); i < pieces->count; i++) {
        uint64_t piece = job->base + pieces->offsets[i], from = MAX(piece, start),
                 to = MIN(piece + pieces->sizes[i], end);
        if (piece >= end) break;
        clear_gap(job, start, from);
        if (from < to)
            copy_bytes(BYTES_AT(job->store, from), pieces->sources[i] + (from - piece), to - from,
                       job->stream);
        start = to;
    }
    clear_gap(job, start, end);
    return true;
}

static void fill_chunks(fill_job *job) {
    for (uint64_t start; !job->failed && (start = atomic_fetch_add(&job->next, job->chunk_size)) < job->end;)
        if (!fill_chunk(job, MAX(start, job->start), MIN(start + job->chunk_size, job->end)))
            job->failed = true;
}

enum { HELPER_QUEUED, HELPER_RUNNING, HELPER_BEING_MOVED, HELPER_DISMISSED };

typedef struct {
    fill_job *job;
    pthread_t thread;
    _Atomic int state;
} helper;

static void *help(void *argument) {
    helper *self = argument;
    if (atomic_compare_exchange_strong(&self->state, &(int){HELPER_QUEUED}, HELPER_RUNNING))
        fill_chunks(self->job);
    /* Moving a thread that has ended would move its creator instead. */
    while (self->state == HELPER_BEING_MOVED) os_yield();
    return NULL;
}

static void dismiss(helper *self) {
    /* One that never got a CPU would keep us waiting for someone else's whole time slice. */
    if (atomic_compare_exchange_strong(&self->state, &(int){HELPER_QUEUED}, HELPER_BEING_MOVED)) {
        os_thread_pull(self->thread);
        self->state = HELPER_DISMISSED;
    }
    pthread_join(self->thread, NULL);
}

static void run(fill_job *job) {
    bool cold = job->end > job->cold_start;
    uint64_t size = job->end - job->start,
             worth = size / (cold ? COLD_BYTES_PER_THREAD : WARM_BYTES_PER_THREAD);
    uint64_t wanted = MAX(MIN(MIN(worth, job->store->limits.cpus), THREADS_MAX), 1u), started = 0;
    /* Several chunks for each thread, so that one that starts late does not hold up the end. */
    uint64_t step = cold ? HUGE_PAGE : 256 * KIB;
    job->chunk_size = MIN(ROUND_UP(size / wanted / 8 + 1, step), CHUNK_MAX);
    job->next = wanted > 1 || cold ? ROUND_DOWN(job->start, step) : job->start;
    if (wanted == 1 && !cold) job->chunk_size = size;

    helper helpers[THREADS_MAX];
    for (; started + 1 < wanted; started++) {
        helpers[started] = (helper){.job = job};
        if (os_thread_start(&helpers[started].thread, help, &helpers[started])) break;
    }
    fill_chunks(job);
    while (started) dismiss(&helpers[--started]);
}

/* Warm small pages may be new to this process, and then one call beats a fault for each. If they are
 * not, that call takes as long as the copy. */
static bool should_populate(pos_store *store, uint64_t start, uint64_t end, uint64_t trims) {
    if (!store->huge_pages_refused || end < start + POPULATE_FROM) return false;
    uint64_t known_start = store->populated.start, known_end = store->populated.end;
    if (store->populated.trims != trims || start > known_end + HUGE_PAGE || end + HUGE_PAGE < known_start)
        known_start = known_end = start;
    store->populated.start = MIN(start, known_start);
    store->populated.end = MAX(end, known_end);
    store->populated.trims = trims;
    return start < known_start || end > known_end;
}

bool copy_fill(pos_store *store, copy_target *target, const copy_pieces *pieces, uint64_t end) {
    heap_extent *extent = &target->extent;
    uint64_t base = extent->offset, object_end = base + target->size;
    fill_job job = {
        .store = store,
        .pieces = pieces,
        .base = base,
        .start = base + MIN(target->written, pieces->count ? pieces->offsets[0] : end),
        .end = base + end,
        .cold_start = base + extent->backed_size,
        .zero_start = base + target->written,
        .zero_end = base + MIN(end, extent->dirty_size),
        .stream = target->size >= STREAM_FROM,
        .all_collapsed = true,
    };
    if (job.end > job.cold_start) {
        job.end = MIN(ROUND_UP(job.end, HUGE_PAGE), object_end);
        /* A huge page that others already use has been collapsed by the first of them. */
        if (backing_uses_huge_pages(store)) {
            bool with_start = extent->starts_fresh && !extent->backed_size;
            job.huge_start = with_start ? ROUND_DOWN(base, HUGE_PAGE) : ROUND_UP(job.cold_start, HUGE_PAGE);
            job.huge_end =
                extent->ends_fresh ? ROUND_UP(object_end, HUGE_PAGE) : ROUND_DOWN(object_end, HUGE_PAGE);
        }
    }
    job.populate = should_populate(store, job.start, job.end, target->trims_at_start);
    if (job.start < job.end) run(&job);
    if (job.failed) return false;
    target->collapsed_end |=
        job.all_collapsed && job.end == object_end && job.huge_end > MAX(object_end, job.huge_start);
    extent->backed_size = MAX(extent->backed_size, job.end - base);
    target->written = MAX(target->written, end);
    return true;
}
