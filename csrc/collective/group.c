/* The collectives, a chunk at a time, in terms of exchanges (arena.h).
 *
 * Broadcast:         the root posts a chunk, and the others copy it.
 * Small all-reduce:  all post the chunk, and each reduces the whole of it. One exchange.
 * Large all-reduce:  each rank owns a share of the chunk. All post the shares that they do not own;
 *                    each reduces its share and posts the result; all gather the results. Two exchanges,
 *                    and a rank's work does not grow with the number of ranks.
 * Barrier:           a broadcast of nothing. */
#include <string.h>

#include "arena.h"
#include "reduce.h"

/* Up to this many bytes read by each rank, a second exchange costs more than it saves. */
#define ONE_EXCHANGE_BYTES (32 << 10)

typedef enum { COPY_OUT, COPY_IN, REDUCE, REDUCE_AND_COPY_OUT } action;

/* Bytes of the current chunk. */
typedef struct {
    uint64_t start, end;
} range;

static uint64_t lesser(uint64_t a, uint64_t b) { return a < b ? a : b; }

static size_t segment_at(const group_rank *self, uint64_t offset) {
    size_t low = 0, high = self->segment_count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (self->segments[middle].end > offset) high = middle;
        else low = middle + 1;
    }
    return low;
}

/* Acts on the caller's arrays within `part`. `buffer` is the one to copy to or from. */
static void apply(const group_rank *self, action what, range part, char *buffer) {
    uint64_t at = part.start;
    if (at >= part.end) return;
    for (size_t index = segment_at(self, self->offset + at); at < part.end; index++) {
        const group_segment *segment = &self->segments[index];
        uint64_t nbytes = lesser(segment->end - self->offset, part.end) - at;
        if (!nbytes) continue;
        char *own = (char *)segment->address + (self->offset + at - (index ? segment[-1].end : 0));
        if (what == COPY_OUT) {
            memcpy(buffer + at, own, nbytes);
        } else if (what == COPY_IN) {
            memcpy(own, buffer + at, nbytes);
        } else {
            reduction job = {
                .own = own,
                .copy = what == REDUCE_AND_COPY_OUT ? buffer + at : NULL,
                .peers = arena_buffer_of(self, 0) + at,
                .stride = arena_stride(self->size),
                .nbytes = nbytes,
                .rank = self->rank,
                .size = self->size,
            };
            reduce(&job, self->plan.op, self->plan.dtype);
        }
        at += nbytes;
    }
}

static bool is_split_among_ranks(const group_rank *self) {
    return self->plan.op != GROUP_BROADCAST && self->length * self->size > ONE_EXCHANGE_BYTES;
}

/* The part of the chunk that `rank` reduces. It is a multiple of ARENA_LINE, so no element is split. */
static range share_of(const group_rank *self, uint32_t rank) {
    uint64_t line_each = (uint64_t)ARENA_LINE * self->size;
    uint64_t share = (self->length + line_each - 1) / line_each * ARENA_LINE;
    return (range){lesser(rank * share, self->length), lesser((rank + 1) * share, self->length)};
}

/* The result of a share overwrites one of its inputs. The reducing core has just fetched those cache
 * lines, which makes this 1.6 times as fast as writing to lines of its own that others have read. */
static char *results_of(const group_rank *self, uint32_t rank) {
    return arena_buffer_of(self, (rank + 1) % self->size);
}

static void post_chunk(group_rank *self) {
    self->length = lesser(self->plan.nbytes - self->offset, arena_chunk_bytes(self->size));
    self->gathering = false;
    self->chunk++;
    char *buffer = arena_buffer_of(self, self->rank);
    if (is_split_among_ranks(self)) {
        range own = share_of(self, self->rank);
        apply(self, COPY_OUT, (range){0, own.start}, buffer);
        apply(self, COPY_OUT, (range){own.end, self->length}, buffer);
    } else if (self->plan.op != GROUP_BROADCAST || self->rank == self->plan.root) {
        apply(self, COPY_OUT, (range){0, self->length}, buffer);
    }
    arena_post(self);
}

static void finish_chunk(group_rank *self) {
    range all = {0, self->length};
    if (self->gathering) {
        for (uint32_t rank = 0; rank < self->size; rank++)
            if (rank != self->rank) apply(self, COPY_IN, share_of(self, rank), results_of(self, rank));
    } else if (self->plan.op != GROUP_BROADCAST) {
        apply(self, REDUCE, all, NULL);
    } else if (self->rank != self->plan.root) {
        apply(self, COPY_IN, all, arena_buffer_of(self, self->plan.root));
    }
    self->offset += self->length;
}

group_status group_resume(group_rank *self) {
    group_status status;
    while ((status = arena_wait(self)) == GROUP_DONE) {
        if (is_split_among_ranks(self) && !self->gathering) {
            apply(self, REDUCE_AND_COPY_OUT, share_of(self, self->rank), results_of(self, self->rank));
            self->gathering = true;
            arena_post(self);
            continue;
        }
        finish_chunk(self);
        if (self->offset == self->plan.nbytes) break;
        post_chunk(self);
    }
    return status;
}

group_status group_run_list(group_rank *self, const group_plan *plan, const group_segment *segments, size_t count) {
    if (self->size == 1) return GROUP_DONE;
    self->plan = *plan;
    self->segments = segments;
    self->segment_count = count;
    self->offset = 0;
    post_chunk(self);
    return group_resume(self);
}

group_status group_run(group_rank *self, const group_plan *plan, void *data) {
    self->only_segment = (group_segment){(uintptr_t)data, plan->nbytes};
    return group_run_list(self, plan, &self->only_segment, 1);
}
