/* A libFuzzer target for the parsers of store headers and array frames.
 *
 * The first byte picks a parser. The rest is taken as it is, or XORed onto a valid input, so that the
 * search starts behind the magic numbers without a corpus. With FUZZ_QUEUES set, inputs go to fuzz_queues.c. */
#include "store.h"
#include "support.h"

void fuzz_queues(const uint8_t *data, size_t size);

static bool is_for_queues;
static shared_label valid_label;
static uint8_t valid_frame[256];

static void sign(shared_label *label) {
    label->checksum = hash_bytes(&label->version, offsetof(shared_label, checksum) - offsetof(shared_label, version));
}

static void blend(void *valid, size_t valid_size, const uint8_t *data, size_t size) {
    for (size_t i = 0; i < MIN(size, valid_size); i++) ((uint8_t *)valid)[i] ^= data[i];
}

/* An accepted label must give regions that lie in order, inside the file. */
static bool parse_label(const shared_label *label, uint64_t file_size) {
    store_plan plan;
    pos_status status = label_parse(label, file_size, &plan);
    REQUIRE(!status || ((status == POS_BROKEN || status == POS_NOT_FOUND) && *pos_error_message()));
    if (status) return false;
    for (table_kind kind = 0; kind < TABLE_COUNT; kind++) {
        uint64_t start = plan.tables[kind].offset, end = start + (uint64_t)plan.tables[kind].limit * plan.tables[kind].entry_size;
        REQUIRE(sizeof(shared_header) <= start && start < end && end <= plan.marks_offset);
        for (table_kind other = 0; other < TABLE_COUNT; other++)
            REQUIRE(other == kind || plan.tables[other].offset < start || plan.tables[other].offset >= end);
    }
    uint64_t end = plan.marks_offset + plan.marks_stride * PROCESS_LIMIT;
    for (heap_kind heap = 0; heap < HEAP_COUNT; heap++) {
        REQUIRE(plan.heaps[heap].offset >= end);
        end = plan.heaps[heap].offset + ((uint64_t)plan.tables[TABLE_GROUPS + heap].limit * GROUP_UNITS << plan.heaps[heap].unit_shift);
    }
    REQUIRE(end <= plan.file_size && plan.file_size <= file_size && strnlen(label->identity.spill_path, POS_PATH_MAX) < POS_PATH_MAX);
    return true;
}

/* An accepted frame must hold all the items of its shape. */
static bool parse_frame(const uint8_t *data, size_t size) {
    uint8_t *frame = memcpy(malloc(size), data, size); /* of exactly this size, so that any overrun is seen */
    pos_array array;
    pos_status status = pos_array_parse(frame, size, &array);
    REQUIRE(!status || status == POS_INVALID);
    if (!status) {
        size_t start = (size_t)((uint8_t *)array.data - frame);
        REQUIRE(start % 64 == 0 && start <= size && array.size <= size - start);
        REQUIRE(array.dimensions >= 0 && array.dimensions <= POS_DIMENSIONS_MAX && memchr(array.dtype, 0, sizeof array.dtype));
        long double bytes = (long double)strtoull(array.dtype + 2, NULL, 10) * (array.dtype[1] == 'U' ? 4 : 1);
        for (int axis = 0; axis < array.dimensions; axis++) bytes *= array.shape[axis];
        REQUIRE(bytes == array.size);

        /* Its head, written anew, describes the same array. */
        char head[POS_ARRAY_HEAD_MAX];
        pos_array again;
        uint64_t head_size = pos_array_head(&array, head);
        REQUIRE(head_size <= start && !pos_array_parse(head, head_size + array.size, &again));
        REQUIRE(!strcmp(again.dtype, array.dtype) && again.fortran_order == array.fortran_order && again.dimensions == array.dimensions);
        REQUIRE(!memcmp(again.shape, array.shape, (size_t)array.dimensions * sizeof *array.shape));
    }
    free(frame);
    return !status;
}

int LLVMFuzzerInitialize(int *count, char ***arguments) {
    (void)count, (void)arguments;
    is_for_queues = getenv("FUZZ_QUEUES");
    int fd = store_file();
    MUST(store_format(fd, 64 * MB));
    REQUIRE(pread(fd, &valid_label, sizeof valid_label, 0) == sizeof valid_label);
    sign(&valid_label);

    pos_store *store;
    pos_view *view;
    pos_array array = {.dtype = "<f4", .dimensions = 2, .shape = {6, 8}, .data = valid_frame, .size = 192};
    MUST(store_open(fd, &store));
    pos_id id = MUST(pos_array_put(store, &array, NULL));
    MUST(pos_map(store, id, 0, &view));
    memcpy(valid_frame, view->data, sizeof valid_frame);
    pos_view_close(view);
    pos_release(store, id);
    pos_close(store);
    close(fd);
    REQUIRE(parse_label(&valid_label, UINT64_MAX) && parse_frame(valid_frame, sizeof valid_frame));
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) return 0;
    uint8_t mode = data[0], amount = data[1];
    data += 2, size -= 2;
    if (is_for_queues) {
        fuzz_queues(data - 2, size + 2);
    } else if (mode % 4 == 0) {
        parse_frame(data, size);
    } else if (mode % 4 == 1) {
        uint8_t frame[sizeof valid_frame];
        blend(memcpy(frame, valid_frame, sizeof frame), sizeof frame, data, size);
        parse_frame(frame, sizeof frame - amount);
    } else {
        shared_label label = valid_label;
        blend(&label, sizeof label, data, size);
        if (mode % 4 == 2) sign(&label);
        parse_label(&label, UINT64_MAX >> amount % 64);
    }
    return 0;
}
