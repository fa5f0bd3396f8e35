#include "team.h"

#include <time.h>

// A wait longer than this means that the other thread has lost its core. Sleeping offers it this one.
#define SPIN_NANOSECONDS 200000
#define SLEEP_NANOSECONDS 20000

int omp_get_thread_num(void); // Apple's compiler has OpenMP's directives, but not its header.

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void wait_until_done(const struct team *team, int64_t tasks) {
    int64_t since = 0;
    for (int spins = 1; __atomic_load_n(&team->done, __ATOMIC_ACQUIRE) < tasks; spins++) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
        if (spins % 32) continue;
        if (!since) since = nanoseconds();
        if (nanoseconds() - since > SPIN_NANOSECONDS)
            nanosleep(&(struct timespec){.tv_nsec = SLEEP_NANOSECONDS}, 0);
    }
}

int64_t claim_task(struct member *me, int64_t count) {
    struct team *team = me->team;
    int64_t end = me->phase_start + count, next = __atomic_load_n(&team->claimed, __ATOMIC_RELAXED);
    // Adding would be cheaper, but could take a task of the next phase and then be kept from it.
    while (next < end)
        if (__atomic_compare_exchange_n(&team->claimed, &next, next + 1, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
            me->finished++;
            return next - me->phase_start;
        }
    if (me->finished) __atomic_fetch_add(&team->done, me->finished, __ATOMIC_RELEASE);
    wait_until_done(team, end);
    me->phase_start = end;
    me->finished = 0;
    return -1;
}

void run_team(void (*work)(struct member *, const void *), const void *context, int64_t threads) {
    struct team team = {0};
#pragma omp parallel num_threads(threads) if (threads > 1)
    {
        work(&(struct member){&team, omp_get_thread_num(), threads}, context);
        release_tiles();
    }
}
