#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

#include "store.h"

static _Thread_local char message[POS_PATH_MAX + 512];

const char *pos_error_message(void) { return message; }

pos_status fail(pos_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

/* A miss is an everyday answer, and formatting would take longer than the search. */
pos_status fail_unnamed(const char *name) {
    stpcpy(stpcpy(stpcpy(message, "no object is named '"), name), "'");
    return POS_NOT_FOUND;
}

pos_status fail_system(int error, const char *action) {
    uint64_t data_limit = error == ENOMEM ? os_data_limit() : UINT64_MAX;
    if (data_limit != UINT64_MAX)
        return fail(POS_SYSTEM,
                    "cannot %s: %s. `ulimit -d` allows this process %.0f MiB, and counts every value that it "
                    "has from the store, although those are shared. Raise it, or drop some values",
                    action, strerror(error), in_mib(data_limit));
    const char *advice = error == EMFILE   ? ". Close some files, or raise `ulimit -n`"
                         : error == ENOMEM ? ". Check free memory, `ulimit -v` and vm.max_map_count"
                         : error == EFBIG  ? ". Raise `ulimit -f`"
                                           : "";
    return fail(error == ENOSPC ? POS_FULL : POS_SYSTEM, "cannot %s: %s%s", action, strerror(error), advice);
}
