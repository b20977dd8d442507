/* What the C tests share: a runner, stores to test, and payloads that prove their own integrity. */
#ifndef TESTS_SUPPORT_H
#define TESTS_SUPPORT_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "pyobjstore.h"

#define KB 1024ul
#define MB (1024 * KB)
#define LENGTH(array) (sizeof(array) / sizeof *(array))

#define REQUIRE(condition) ((condition) ? (void)0 : fail_test(__FILE__, __LINE__, #condition))

/* Makes a call again for as long as it asks for that. */
#define CALL(call)                                          \
    ({                                                      \
        int64_t result_;                                    \
        do result_ = (call);                                \
        while (result_ == POS_BUSY || result_ == POS_NOTICE); \
        result_;                                            \
    })

/* Repeats a pos_try_* call, with an ordinary call in between for the chores that it leaves. */
#define QUICKLY(store, call)                                                                   \
    ({                                                                                         \
        int64_t quick_;                                                                        \
        while ((quick_ = (call)) == POS_SLOW && (quick_ = CALL(pos_session(store))) >= 0) {} \
        quick_;                                                                                \
    })

#define MUST(call)                                           \
    ({                                                       \
        int64_t must_ = CALL(call);                          \
        if (must_ < 0) fail_test(__FILE__, __LINE__, #call); \
        must_;                                               \
    })

/* Printed with a failure: which trial of a test it was. */
extern char test_context[256];
_Noreturn void fail_test(const char *file, int line, const char *what);

/* Runs a test in a process of its own, and prints "ok" or "FAIL" with its name. The test returns its
 * number of trials. If the environment sets ONLY, tests whose names lack that text are left out. */
void run_test(const char *group, const char *name, long (*test)(const void *), const void *argument);
int tests_exit_status(void);

double now_seconds(void);
void *shared_zeros(size_t size); /* shared with every later child */

int store_file(void);
pos_status store_format(int fd, uint64_t capacity); /* it spills into the running test's folder */
pos_status store_open(int fd, pos_store **store);
void store_delete_all(pos_store *store);

/* What a kernel that refuses to take things back may leave. */
enum { MAY_KEEP_MEMORY = 1, MAY_KEEP_FILES = 2 };
/* Requires that no record, link, name, spill file or page of object memory is left. */
void require_nothing_left(pos_store *store, int fd, unsigned excuses);

/* A payload follows from its size and its seed, which is its first word. Sizes are multiples of 8. */
void payload_fill(void *bytes, uint64_t size, uint64_t seed);
uint64_t payload_seed(const void *bytes, uint64_t size); /* requires that every byte is right */
pos_id payload_put(pos_store *store, uint64_t size, uint64_t seed, const char *name); /* replaces */
int64_t payload_get(pos_store *store, pos_id id); /* its seed, or a pos_status */

#endif
