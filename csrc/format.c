/* The label at the start of a store file, and the plan of the file that follows from it. */
#include <errno.h>

#include "store.h"

#define SLOT_LIMIT_MIN (1u << 14)

uint64_t hash_bytes(const void *bytes, size_t size) {
    uint64_t hash = UINT64_C(0xcbf29ce484222325); /* FNV-1a */
    for (size_t i = 0; i < size; i++) hash = (hash ^ ((const uint8_t *)bytes)[i]) * UINT64_C(0x100000001b3);
    return hash ^ hash >> 32;
}

static uint64_t checksum_of(const shared_label *label) {
    return hash_bytes(&label->version, offsetof(shared_label, checksum) - offsetof(shared_label, version));
}

static uint64_t plan_region(store_plan *plan, uint64_t size, uint64_t alignment) {
    uint64_t offset = ROUND_UP(plan->file_size, alignment);
    plan->file_size = offset + size;
    return offset;
}

static void plan_table(store_plan *plan, unsigned kind, uint32_t entry_size, uint64_t limit) {
    plan->tables[kind].offset = plan_region(plan, entry_size * limit, HEADER_BYTES);
    plan->tables[kind].entry_size = entry_size;
    plan->tables[kind].limit = (uint32_t)limit;
}

/* The file is sparse, so each region gets all the room that it could ever need. */
static void plan_file(const shared_label *label, store_plan *plan) {
    *plan = (store_plan){.file_size = HEADER_BYTES};
    plan->heaps[HEAP_SLABS].unit_shift = SLAB_SHIFT;
    plan->heaps[HEAP_PAGES].unit_shift = (unsigned)__builtin_ctz(label->page_size);
    /* Twice the capacity, so that gaps between objects cost addresses rather than room. */
    uint64_t wanted[HEAP_COUNT] = {label->identity.capacity, 2 * label->identity.capacity},
             groups[HEAP_COUNT];
    for (unsigned heap = 0; heap < HEAP_COUNT; heap++) {
        groups[heap] = (wanted[heap] >> plan->heaps[heap].unit_shift) / GROUP_UNITS + 1;
        plan_table(plan, TABLE_GROUPS + heap, sizeof(shared_group), groups[heap]);
        plan_table(plan, TABLE_REFUSALS + heap, sizeof(uint16_t), groups[heap]);
    }
    plan_table(plan, TABLE_PROCESSES, sizeof(shared_process), PROCESS_LIMIT);
    plan_table(plan, TABLE_RECORDS, sizeof(shared_record), label->slot_limit);
    plan_table(plan, TABLE_LINKS, sizeof(shared_link), label->slot_limit);
    plan_table(plan, TABLE_NAMES, sizeof(shared_name), label->slot_limit);
    plan_table(plan, TABLE_BUCKETS, sizeof(uint32_t), label->slot_limit);
    plan_table(plan, TABLE_SLABS, sizeof(shared_slab), groups[HEAP_SLABS] * GROUP_UNITS + 1);
    plan->marks_stride = ROUND_UP(label->slot_limit / 64 * sizeof(shared_marks), label->page_size);
    plan->marks_offset = plan_region(plan, plan->marks_stride * PROCESS_LIMIT, HEADER_BYTES);
    for (unsigned heap = 0; heap < HEAP_COUNT; heap++)
        plan->heaps[heap].offset =
            plan_region(plan, groups[heap] * GROUP_UNITS << plan->heaps[heap].unit_shift, HUGE_PAGE);
}

pos_status label_parse(const shared_label *label, uint64_t file_size, store_plan *plan) {
    if (!label->magic) return fail(POS_NOT_FOUND, "the file is not a store yet");
    if (label->magic != FORMAT_MAGIC)
        return fail(POS_BROKEN, "the file is not a pyobjstore store; remove it");
    if (file_size < sizeof *label)
        return fail(POS_BROKEN, "the file is truncated inside its header; remove it");
    if (!label->version || label->version > FORMAT_VERSION)
        return fail(POS_BROKEN,
                    "the store has format version %u and this pyobjstore reads up to %d: upgrade pyobjstore",
                    label->version, FORMAT_VERSION);
    uint32_t slots = label->slot_limit;
    if (label->checksum != checksum_of(label) || label->page_size != os_page_size() ||
        slots < SLOT_LIMIT_MIN || slots > SLOT_MASK + 1 || slots & (slots - 1) ||
        label->identity.capacity > CAPACITY_MAX || !memchr(label->identity.spill_path, 0, POS_PATH_MAX))
        return fail(POS_BROKEN, "the file's header is damaged; remove it");
    plan_file(label, plan);
    if (file_size < plan->file_size)
        return fail(POS_BROKEN, "the file is truncated to %lu of its %lu bytes; remove it", file_size,
                    plan->file_size);
    return POS_OK;
}

pos_status label_read(int fd, shared_label *label, store_plan *plan, os_file *file) {
    memset(label, 0, sizeof *label);
    /* The magic alone comes first: once it is there, the rest and the size are final. */
    int error = os_read(fd, &label->magic, sizeof label->magic, 0);
    if (!error && label->magic) error = os_read(fd, label, sizeof *label, 0);
    if (!error || error == ENODATA) error = os_describe(fd, file);
    return error ? fail_system(error, "read the store's header") : label_parse(label, file->size, plan);
}

int pos_memory_file(const char *name) {
    int fd = os_memory_file(name);
    return fd < 0 ? fail_system(-fd, "make a file in memory") : fd;
}

int pos_set_aside(int fd) {
    int copy = os_set_aside(fd);
    return copy < 0 ? fail_system(-copy, "keep a file open") : copy;
}

pos_status pos_identify(int fd, pos_identity *identity) {
    shared_label label;
    store_plan plan;
    os_file file;
    pos_status status = label_read(fd, &label, &plan, &file);
    if (!status) *identity = label.identity;
    return status;
}

static pos_status write_label(int fd, const pos_identity *identity) {
    shared_label label;
    memset(&label, 0, sizeof label);
    label.version = FORMAT_VERSION;
    label.page_size = (uint32_t)os_page_size();
    label.slot_limit = SLOT_MASK + 1;
    memcpy(&label.identity, identity, sizeof *identity);

    /* Under `ulimit -v` or `ulimit -f`, a smaller store that spills is better than none. */
    store_plan plan;
    for (uint64_t limit = os_store_size_limit(); plan_file(&label, &plan), plan.file_size > limit;) {
        bool mostly_tables = plan.heaps[0].offset > plan.file_size / 2;
        if (mostly_tables && label.slot_limit > SLOT_LIMIT_MIN) label.slot_limit /= 2;
        else if (label.identity.capacity > MIB) label.identity.capacity /= 2;
        else
            return fail(POS_SYSTEM, "a store needs %.0f MiB of addresses: raise `ulimit -v` and `ulimit -f`",
                        in_mib(plan.file_size));
    }
    label.checksum = checksum_of(&label);

    uint64_t magic = FORMAT_MAGIC;
    int error = os_fix_size(fd, plan.file_size);
    /* The header fits one page, so writing the label also gives all of it memory. */
    if (!error) error = os_write(fd, &label, sizeof label, 0);
    if (!error) error = os_write(fd, &magic, sizeof magic, 0);
    return error ? fail_system(error, "set up the store's file") : POS_OK;
}

pos_status pos_format(int fd, const pos_identity *identity) {
    if (identity->capacity > CAPACITY_MAX || !memchr(identity->spill_path, 0, POS_PATH_MAX))
        return fail(POS_INVALID, "the capacity or the spill folder's path is past its limit");
    /* Forked processes share `fd`'s description, and would share a lock on it. */
    int own = os_reopen(fd), error;
    if (own < 0) return fail_system(-own, "open the store's file");
    uint32_t never_woken = 0;
    for (int waits = 0; (error = os_lock_file(own)) == EWOULDBLOCK && waits < 50; waits++)
        os_futex_wait(&never_woken, 0, 0.001);

    pos_identity existing;
    pos_status status = error == EWOULDBLOCK
                            ? fail(POS_BUSY, "another process of this job is setting up the store")
                        : error ? fail_system(error, "lock the store's file")
                                : pos_identify(own, &existing);
    if (status == POS_NOT_FOUND) status = write_label(own, identity);
    os_unlock_file(own);
    os_close(own);
    return status;
}
