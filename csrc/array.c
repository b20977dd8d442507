/* Array frames, for ops. docs/formats/values.md defines the format; this is the part of msgpack that
 * an array's header uses: [dtype, [length, ...], is Fortran order]. */
#include "store.h"

#define PREFIX_SIZE 8
#define RETRY_SECONDS 30.0

enum {
    FIXARRAY = 0x90,
    FIXSTR = 0xa0,
    PACKED_FALSE = 0xc2,
    PACKED_TRUE,
    UINT8 = 0xcc,
    UINT64 = 0xcf,
    ARRAY16 = 0xdc
};

static const uint8_t FRAME_START[] = {'P', 'O', 1, 1};

static bool is_among(char letter, const char *letters) {
    while (*letters && *letters != letter) letters++;
    return *letters;
}

/* The size of the array's data. Returns false for anything but a plain numpy dtype. */
static bool measure(const pos_array *array, uint64_t *size) {
    const char *dtype = array->dtype;
    if (!memchr(dtype, 0, sizeof array->dtype) || !is_among(dtype[0], "<>|=") ||
        !is_among(dtype[1], "fiubcSUMm") || dtype[2] < '0' || dtype[2] > '9' || array->dimensions < 0 ||
        array->dimensions > POS_DIMENSIONS_MAX)
        return false;
    *size = 0;
    for (const char *digit = dtype + 2; *digit >= '0' && *digit <= '9'; digit++)
        if ((*size = *size * 10 + (uint64_t)(*digit - '0')) > OBJECT_SIZE_MAX) return false;
    if (dtype[1] == 'U') *size *= 4;
    for (int axis = 0; axis < array->dimensions; axis++)
        if (array->shape[axis] > INT64_MAX || __builtin_mul_overflow(*size, array->shape[axis], size))
            return false;
    return true;
}

static uint8_t *pack_big_endian(uint8_t *at, uint64_t value, int bytes) {
    while (bytes--) *at++ = (uint8_t)(value >> 8 * bytes);
    return at;
}

/* In its shortest form, as msgpack writes it, so that equal arrays have equal frames. */
static uint8_t *pack_number(uint8_t *at, uint64_t value) {
    int width = value <= UINT8_MAX ? 0 : value <= UINT16_MAX ? 1 : value <= UINT32_MAX ? 2 : 3;
    if (value > INT8_MAX) *at++ = (uint8_t)(UINT8 + width);
    return pack_big_endian(at, value, 1 << width);
}

uint64_t pos_array_head(const pos_array *array, char head[POS_ARRAY_HEAD_MAX]) {
    uint8_t *start = (uint8_t *)head, *at = start + PREFIX_SIZE, *tag;
    *at++ = FIXARRAY | 3;
    *(tag = at++) = FIXSTR;
    for (const char *letter = array->dtype; *letter; ++*tag) *at++ = (uint8_t)*letter++;
    *at++ = (uint8_t)(array->dimensions < 16 ? FIXARRAY | array->dimensions : ARRAY16);
    if (array->dimensions >= 16) at = pack_big_endian(at, (uint64_t)array->dimensions, 2);
    for (int axis = 0; axis < array->dimensions; axis++) at = pack_number(at, array->shape[axis]);
    *at++ = array->fortran_order ? PACKED_TRUE : PACKED_FALSE;
    uint32_t size = (uint32_t)(at - start), header_size = size - PREFIX_SIZE;
    memcpy(head, FRAME_START, sizeof FRAME_START);
    memcpy(head + sizeof FRAME_START, &header_size, sizeof header_size);
    memset(at, 0, ROUND_UP(size, 64) - size);
    return ROUND_UP(size, 64);
}

typedef struct {
    const uint8_t *at, *end;
    bool failed;
} reader;

static uint64_t take(reader *from, int bytes) {
    uint64_t value = 0;
    from->failed |= from->end - from->at < bytes;
    while (!from->failed && bytes--) value = value << 8 | *from->at++;
    return value;
}

static bool unpack_header(reader *from, pos_array *array) {
    if (take(from, 1) != (FIXARRAY | 3)) return false;
    uint64_t tag = take(from, 1);
    if ((tag & 0xe0) != FIXSTR) return false;
    for (uint64_t i = 0; i < (tag & 0x1f); i++) array->dtype[i] = (char)take(from, 1);

    tag = take(from, 1);
    uint64_t dimensions = tag == ARRAY16 ? take(from, 2) : (tag & 0xf0) == FIXARRAY ? tag & 0x0f : UINT64_MAX;
    if (dimensions > POS_DIMENSIONS_MAX) return false;
    for (array->dimensions = 0; array->dimensions < (int)dimensions; array->dimensions++) {
        tag = take(from, 1);
        if (tag >= 0x80 && (tag < UINT8 || tag > UINT64)) return false;
        array->shape[array->dimensions] = tag < 0x80 ? tag : take(from, 1 << (tag - UINT8));
    }
    tag = take(from, 1);
    array->fortran_order = tag == PACKED_TRUE;
    return !from->failed && (tag == PACKED_TRUE || tag == PACKED_FALSE);
}

pos_status pos_array_parse(void *frame, uint64_t frame_size, pos_array *array) {
    uint8_t *bytes = frame;
    uint32_t header_size;
    memset(array->dtype, 0, sizeof array->dtype);
    if (frame_size >= PREFIX_SIZE && !memcmp(bytes, FRAME_START, sizeof FRAME_START)) {
        memcpy(&header_size, bytes + sizeof FRAME_START, sizeof header_size);
        uint64_t head_size = ROUND_UP((uint64_t)header_size + PREFIX_SIZE, 64);
        if (head_size <= frame_size &&
            unpack_header(&(reader){bytes + PREFIX_SIZE, bytes + PREFIX_SIZE + header_size, false}, array) &&
            measure(array, &array->size) && array->size <= frame_size - head_size) {
            array->data = bytes + head_size;
            return POS_OK;
        }
    }
    return fail(POS_INVALID, "the object is not a numpy array of a plain dtype");
}

/* A borrowing frame of two pieces: an array's head, which is its own, and the items in its one home. */
typedef struct {
    uint8_t start[8];
    uint64_t whole_size;
    struct {
        uint64_t home, offset, size;
    } head, items;
} borrowed_array;

static const uint8_t BORROWED_ARRAY_START[] = {'P', 'O', 2, 3, 2, 0, 0, 0};

static bool lies_within(uint64_t offset, uint64_t size, const pos_view *view) {
    return offset <= view->size && size <= view->size - offset;
}

/* If the items lie in another object, *view becomes a view of that. */
static pos_status find_array(pos_store *store, pos_array *array, pos_view **view) {
    pos_view *own = *view, *items;
    const borrowed_array *pieces = own->data;
    pos_id home = 0;
    if (own->size < sizeof *pieces || memcmp(pieces->start, BORROWED_ARRAY_START, sizeof pieces->start) ||
        !lies_within(pieces->head.offset, pieces->head.size, own) || pieces->head.size < PREFIX_SIZE)
        return pos_array_parse(own->data, own->size, array);
    /* Parsing reads only the head, so it may be told of the items as if they followed. */
    char head[POS_ARRAY_HEAD_MAX] = {0};
    memcpy(head, (char *)own->data + pieces->head.offset, MIN(pieces->head.size, sizeof head));
    uint32_t header_size;
    memcpy(&header_size, head + sizeof FRAME_START, sizeof header_size);
    pos_status status =
        pos_array_parse(head, header_size > sizeof head - PREFIX_SIZE ? 0 : pieces->whole_size, array);
    int count = status ? status : pos_children(store, own->id, &home, 1);
    if (count >= 0 && !(home & POS_BYTES)) return fail(POS_BROKEN, "the array has no home");
    if ((status = count < 0 ? count : pos_map(store, home, 0, &items))) return status;
    uint64_t offset = pieces->items.offset;
    pos_view_close(own);
    *view = items;
    if (!lies_within(offset, array->size, items)) return fail(POS_BROKEN, "the array lies outside its home");
    array->data = (char *)items->data + offset;
    return POS_OK;
}

static bool worth_retrying(pos_id result, double deadline) {
    return result == POS_NOTICE || (result == POS_BUSY && os_now_seconds() < deadline);
}

pos_id pos_array_put(pos_store *store, const pos_array *array, const pos_naming *naming) {
    uint64_t size;
    if (!measure(array, &size) || size != array->size)
        return fail(POS_INVALID, "the array's dtype and shape do not describe its %lu bytes", array->size);
    char head[POS_ARRAY_HEAD_MAX];
    uint64_t head_size = pos_array_head(array, head);
    double deadline = os_now_seconds() + RETRY_SECONDS;
    pos_id result;
    do result = pos_put(store, head, head_size, array->data, size, naming);
    while (worth_retrying(result, deadline));
    return result;
}

pos_status pos_array_get(pos_store *store, const char *name, double timeout_seconds, pos_array *array,
                         pos_view **view) {
    double deadline = os_now_seconds() + (timeout_seconds > 0 ? timeout_seconds : RETRY_SECONDS);
    for (;;) {
        uint64_t size;
        double left = timeout_seconds > 0 ? MAX(deadline - os_now_seconds(), 1e-9) : timeout_seconds;
        pos_id id = pos_find(store, name, left, &size);
        pos_status status = id < 0 ? (pos_status)id : pos_map(store, id, 0, view);
        if (!status && (status = find_array(store, array, view))) {
            pos_view_close(*view);
            *view = NULL;
        }
        pos_release(store, id);
        if (status == POS_TIMEOUT)
            return fail(status, "no object was named '%s' within %g s", name, timeout_seconds);
        bool deleted_meanwhile = id > 0 && status == POS_NOT_FOUND;
        if (!deleted_meanwhile &&
            !worth_retrying(status, timeout_seconds < 0 ? os_now_seconds() + 1 : deadline))
            return status;
    }
}
