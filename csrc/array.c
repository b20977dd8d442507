/* Array frames, for ops. pyobjstore/_frames.py defines the format; this is the part of msgpack that
 * an array's header uses: [dtype, [length, ...], is Fortran order]. */
#include <stdlib.h>

#include "store.h"

#define PREFIX_SIZE 8
#define HEAD_MAX 704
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

/* Sets array->size from its dtype and shape. Returns false for anything but a plain numpy dtype. */
static bool measure(const pos_array *array, uint64_t *size) {
    const char *dtype = array->dtype;
    if (!memchr(dtype, 0, sizeof array->dtype) || strlen(dtype) < 3 || !strchr("<>|=", dtype[0]) ||
        !strchr("biufcSUMm", dtype[1]) || dtype[2] < '0' || dtype[2] > '9' || array->dimensions < 0 ||
        array->dimensions > POS_DIMENSIONS_MAX ||
        __builtin_mul_overflow(strtoull(dtype + 2, NULL, 10), dtype[1] == 'U' ? 4 : 1, size))
        return false;
    for (int axis = 0; axis < array->dimensions; axis++)
        if (array->shape[axis] > INT64_MAX || __builtin_mul_overflow(*size, array->shape[axis], size))
            return false;
    return true;
}

static uint8_t *pack_big_endian(uint8_t *at, uint64_t value, int bytes) {
    while (bytes--) *at++ = (uint8_t)(value >> 8 * bytes);
    return at;
}

static uint64_t pack_head(const pos_array *array, uint8_t head[HEAD_MAX]) {
    size_t length = strlen(array->dtype);
    uint8_t *at = head + PREFIX_SIZE;
    *at++ = FIXARRAY | 3;
    *at++ = (uint8_t)(FIXSTR | length);
    at = (uint8_t *)memcpy(at, array->dtype, length) + length;
    *at++ = ARRAY16;
    at = pack_big_endian(at, (uint64_t)array->dimensions, 2);
    for (int axis = 0; axis < array->dimensions; axis++) {
        *at++ = UINT64;
        at = pack_big_endian(at, array->shape[axis], 8);
    }
    *at++ = array->fortran_order ? PACKED_TRUE : PACKED_FALSE;
    uint32_t header_size = (uint32_t)(at - head - PREFIX_SIZE);
    memcpy(head, FRAME_START, sizeof FRAME_START);
    memcpy(head + sizeof FRAME_START, &header_size, sizeof header_size);
    return ROUND_UP((uint64_t)(at - head), 64);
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
    memset(array, 0, sizeof *array);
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

static bool worth_retrying(pos_id result, double deadline) {
    return result == POS_NOTICE || (result == POS_BUSY && os_now_seconds() < deadline);
}

pos_id pos_array_put(pos_store *store, const pos_array *array, const pos_naming *naming) {
    uint64_t size;
    if (!measure(array, &size) || size != array->size)
        return fail(POS_INVALID, "the array's dtype and shape do not describe its %lu bytes", array->size);
    uint8_t head[HEAD_MAX] = {0};
    uint64_t head_size = pack_head(array, head);
    double deadline = os_now_seconds() + RETRY_SECONDS;
    pos_id result;
    do result = pos_put(store, (const char *)head, head_size, array->data, size, naming);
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
        pos_release(store, id);
        if (!status && (status = pos_array_parse((*view)->data, (*view)->size, array))) {
            pos_view_close(*view);
            *view = NULL;
        }
        if (status == POS_TIMEOUT)
            return fail(status, "no object was named '%s' within %g s", name, timeout_seconds);
        bool deleted_meanwhile = id > 0 && status == POS_NOT_FOUND;
        if (!deleted_meanwhile &&
            !worth_retrying(status, timeout_seconds < 0 ? os_now_seconds() + 1 : deadline))
            return status;
    }
}
