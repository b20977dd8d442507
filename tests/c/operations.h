/* Every operation of the store, in a form that a sweep can interrupt. */
#ifndef TESTS_OPERATIONS_H
#define TESTS_OPERATIONS_H

#include "support.h"

#define TARGET "target"
enum { ABSENT, OLD, NEW }; /* the seed of the object named TARGET */

#define SMALL 1000
#define MEDIUM (40 * KB) /* has pages of its own, and is read by copying */
#define LARGE (264 * KB) /* is read by mapping */
#define HUGE (5 * MB)    /* is written by several threads */

/* In shared memory, so that the survivor learns what the victim had done. */
typedef struct {
    pos_store *store;
    int fd, blank_fd;
    uint64_t size;
    pos_id id, ticket;
    pos_view *view;
    uint64_t tickets_asked;
    pos_id must_survive; /* an object with the seed OLD that only a ticket keeps */
    pos_id lost;         /* an object whose spill file was removed: it counts as absent */
    pos_id queue;        /* which a ticket keeps */
    struct {
        int64_t first, end; /* its messages have these seeds, and those between */
    } before, after;
} scene;

typedef struct {
    const char *name;
    uint64_t capacity, size;
    void (*prepare)(scene *);
    int64_t (*run)(scene *); /* gives up whatever it took, whether it fails or not */
    int before, after;
    enum { PLAIN, SPILLS, REOPENS, MAPS, JOINS, FORKS, FORMATS, DESTROYS } kind;
} operation;

extern const operation OPERATIONS[];
extern const size_t OPERATION_COUNT;

#endif
