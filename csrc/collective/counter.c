#include "group.h"

bool counter_add_within(uint64_t *counter, int64_t amount, uint64_t limit) {
    uint64_t seen = __atomic_load_n(counter, __ATOMIC_RELAXED), sum;
    do {
        sum = amount < 0 && (uint64_t)-amount > seen ? 0 : seen + (uint64_t)amount;
        if (amount > 0 && sum > limit) return false;
    } while (!__atomic_compare_exchange_n(counter, &seen, sum, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return true;
}
