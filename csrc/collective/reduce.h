/* The arithmetic of an all-reduce. Values are combined in rank order, whoever combines them,
 * so every rank and every run gets the same bits. */
#ifndef POS_REDUCE_H
#define POS_REDUCE_H

#include "group.h"

typedef struct {
    char *own;         /* this rank's values, and then the result */
    char *copy;        /* gets the result as well, unless NULL; may be a peer's values */
    const char *peers; /* rank r's values are at peers + r * stride */
    size_t stride;
    size_t nbytes;
    uint32_t rank, size; /* size is 2 or more */
} reduction;

void reduce(const reduction *job, group_op op, group_dtype dtype);

#endif
