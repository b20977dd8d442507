#include "reduce.h"

#include <string.h>

/* The loader picks the widest vectors that the processor has. That takes glibc's indirect functions. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("default", "avx2", "avx512f")))
#else
#define VECTORIZED
#endif

/* A loop that may be vectorized although its output is one of its inputs: element i depends on no other. */
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"
#define EACH(i, count) _Pragma("clang loop vectorize(assume_safety)") for (size_t i = 0; i < count; i++)
#else
#define EACH(i, count) _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++)
#endif

/* Elements whose partial results are kept at a time, in the first-level cache. */
#define BLOCK 512

static inline float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* A choice without a branch, which would stop the compiler from vectorizing. */
static inline uint32_t choose(bool first, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -(uint32_t)first); }

/* Drops the low bits of a number, rounding to nearest and ties to even. */
static inline uint32_t round_off(uint32_t bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static inline float from_bfloat16(uint16_t half) { return float_of_bits((uint32_t)half << 16); }

static inline uint16_t to_bfloat16(float value) {
    uint32_t bits = bits_of_float(value);
    return (uint16_t)choose((bits & 0x7fffffff) > 0x7f800000, 0x7fc0, round_off(bits, 16));
}

/* float16 is converted here because compilers before GCC 12 have no type for it on x86. */
#define EXPONENT_GAP ((127u - 15u) << 23)

static inline float from_float16(uint16_t half) {
    uint32_t magnitude = half & 0x7fffu;
    uint32_t normal = (magnitude << 13) + choose(magnitude >= 0x7c00, 2 * EXPONENT_GAP, EXPONENT_GAP);
    uint32_t subnormal = bits_of_float((float)(int32_t)magnitude * 0x1p-24f);
    return float_of_bits((half & 0x8000u) << 16 | choose(magnitude < 0x400, subnormal, normal));
}

static inline uint16_t to_float16(float value) {
    uint32_t bits = bits_of_float(value), magnitude = bits & 0x7fffffff;
    /* Next to 0.5, a float's last place is worth one float16 subnormal, so the addition rounds. */
    uint32_t subnormal = bits_of_float(float_of_bits(magnitude) + 0.5f) - bits_of_float(0.5f);
    uint32_t half = choose(magnitude < bits_of_float(0x1p-14f), subnormal, round_off(magnitude - EXPONENT_GAP, 13));
    half = choose(magnitude >= bits_of_float(0x1p16f), 0x7c00, half);
    half = choose(magnitude > 0x7f800000, 0x7e00, half);
    return (uint16_t)((bits >> 16 & 0x8000) | half);
}

#define SAME(x) (x)
#define ADD(a, b) ((a) + (b))
#define DIVIDE(x) ((x) / divisor)
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
/* As in numpy, a NaN wins. */
#define LESSER_OR_NAN(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define GREATER_OR_NAN(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))

static inline const char *values_of(const reduction *job, uint32_t rank) {
    return rank == job->rank ? job->own : job->peers + rank * job->stride;
}

/* The last rank's values are combined in the loop that stores, so two ranks take a single pass. */
#define STORE_RESULTS(first, load, store, combine, finish)                                         \
    if (copy) {                                                                                    \
        EACH(i, count) copy[start + i] = own[i] = store(finish(combine(first, load(last[i]))));    \
    } else {                                                                                       \
        EACH(i, count) own[i] = store(finish(combine(first, load(last[i]))));                      \
    }

/* Defines one reducer of `Stored` elements, which computes in `Wide`. */
#define REDUCER(name, Stored, Wide, load, store, combine, finish)                                  \
    VECTORIZED static void name(const reduction *job) {                                            \
        typedef Stored element __attribute__((aligned(1)));                                        \
        const size_t total = job->nbytes / sizeof(Stored), block = job->size == 2 ? total : BLOCK; \
        const Wide divisor __attribute__((unused)) = (Wide)job->size;                              \
        element *copy = (element *)job->copy;                                                      \
        for (size_t start = 0; start < total; start += block) {                                    \
            const size_t count = LESSER(block, total - start);                                     \
            const element *first = (const element *)values_of(job, 0) + start;                     \
            const element *last = (const element *)values_of(job, job->size - 1) + start;          \
            element *own = (element *)job->own + start;                                            \
            if (job->size == 2) {                                                                  \
                STORE_RESULTS(load(first[i]), load, store, combine, finish)                        \
                continue;                                                                          \
            }                                                                                      \
            Wide partial[BLOCK];                                                                   \
            EACH(i, count) partial[i] = load(first[i]);                                            \
            for (uint32_t rank = 1; rank < job->size - 1; rank++) {                                \
                const element *next = (const element *)values_of(job, rank) + start;               \
                EACH(i, count) partial[i] = combine(partial[i], load(next[i]));                    \
            }                                                                                      \
            STORE_RESULTS(partial[i], load, store, combine, finish)                                \
        }                                                                                          \
    }

/* Signed sums are done unsigned: the bits are the same, and overflow wraps. */
#define INTEGER_REDUCERS(bits)                                                                     \
    REDUCER(sum_##bits, uint##bits##_t, uint##bits##_t, SAME, SAME, ADD, SAME)                     \
    REDUCER(min_int##bits, int##bits##_t, int##bits##_t, SAME, SAME, LESSER, SAME)                 \
    REDUCER(max_int##bits, int##bits##_t, int##bits##_t, SAME, SAME, GREATER, SAME)                \
    REDUCER(min_uint##bits, uint##bits##_t, uint##bits##_t, SAME, SAME, LESSER, SAME)              \
    REDUCER(max_uint##bits, uint##bits##_t, uint##bits##_t, SAME, SAME, GREATER, SAME)

#define FLOAT_REDUCERS(name, Stored, Wide, load, store)                                            \
    REDUCER(sum_##name, Stored, Wide, load, store, ADD, SAME)                                      \
    REDUCER(mean_##name, Stored, Wide, load, store, ADD, DIVIDE)                                   \
    REDUCER(min_##name, Stored, Wide, load, store, LESSER_OR_NAN, SAME)                            \
    REDUCER(max_##name, Stored, Wide, load, store, GREATER_OR_NAN, SAME)

INTEGER_REDUCERS(8)
INTEGER_REDUCERS(16)
INTEGER_REDUCERS(32)
INTEGER_REDUCERS(64)
FLOAT_REDUCERS(float16, uint16_t, float, from_float16, to_float16)
FLOAT_REDUCERS(bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)
FLOAT_REDUCERS(float32, float, float, SAME, SAME)
FLOAT_REDUCERS(float64, double, double, SAME, SAME)

#define INTEGER_ROW(sign, bits) {sum_##bits, NULL, min_##sign##bits, max_##sign##bits}
#define FLOAT_ROW(name) {sum_##name, mean_##name, min_##name, max_##name}

void reduce(const reduction *job, group_op op, group_dtype dtype) {
    static void (*const reducers[][4])(const reduction *) = {
        [GROUP_INT8] = INTEGER_ROW(int, 8),     [GROUP_UINT8] = INTEGER_ROW(uint, 8),
        [GROUP_INT16] = INTEGER_ROW(int, 16),   [GROUP_UINT16] = INTEGER_ROW(uint, 16),
        [GROUP_INT32] = INTEGER_ROW(int, 32),   [GROUP_UINT32] = INTEGER_ROW(uint, 32),
        [GROUP_INT64] = INTEGER_ROW(int, 64),   [GROUP_UINT64] = INTEGER_ROW(uint, 64),
        [GROUP_FLOAT16] = FLOAT_ROW(float16),   [GROUP_BFLOAT16] = FLOAT_ROW(bfloat16),
        [GROUP_FLOAT32] = FLOAT_ROW(float32),   [GROUP_FLOAT64] = FLOAT_ROW(float64),
    };
    reducers[dtype][op](job);
}
