// The thread team that team.h describes.
#include "team.h"

#include <time.h>

// How long to spin. A longer wait means that another thread has lost its core, so the waiting thread sleeps
// to offer its own.
#define SPIN_NANOSECONDS 200000
#define SLEEP_NANOSECONDS 20000

int omp_get_thread_num(void); // Apple's compiler has OpenMP's directives, but not its header.

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void wait_until_done(const struct counter *done, int64_t tasks) {
    int64_t since = 0;
    for (int spins = 1; __atomic_load_n(&done->tasks, __ATOMIC_ACQUIRE) < tasks; spins++) {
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

// Claims the next of a share's `size` tasks. Returns its index within the share, or -1 if none is left.
static int64_t claim_from(struct counter *claimed, int64_t phase_start, int64_t size) {
    int64_t seen = __atomic_load_n(&claimed->tasks, __ATOMIC_RELAXED);
    // An atomic add would be cheaper, but a late thread could take a task of the next phase and then never
    // run it.
    for (int64_t next; (next = MAX(seen, phase_start)) < phase_start + size;)
        if (__atomic_compare_exchange_n(&claimed->tasks, &seen, next + 1, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            return next - phase_start;
    return -1;
}

int64_t claim_task(struct member *me, int64_t count) {
    for (; me->shares_exhausted < me->threads; me->shares_exhausted++) {
        int64_t owner = (me->number + me->shares_exhausted) % me->threads;
        int64_t first = CEIL_DIV(count * owner, me->threads), end = CEIL_DIV(count * (owner + 1), me->threads);
        int64_t within = first < end ? claim_from(me->claimed + owner, me->phase_start, end - first) : -1;
        if (within < 0) continue;
        me->finished++;
        return first + within;
    }
    if (me->finished) __atomic_fetch_add(&me->done->tasks, me->finished, __ATOMIC_RELEASE);
    me->phase_start += count;
    me->finished = me->shares_exhausted = 0;
    wait_until_done(me->done, me->phase_start);
    return -1;
}

void run_team(void (*work)(struct member *, const void *), const void *context, int64_t threads) {
    struct counter done = {0}, claimed[threads];
    memset(claimed, 0, sizeof claimed);
#pragma omp parallel num_threads(threads) if (threads > 1)
    {
        work(&(struct member){&done, claimed, omp_get_thread_num(), threads}, context);
        release_tiles();
    }
}
