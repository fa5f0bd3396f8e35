// A team is the threads that work on one call. They all run the same phases, and claim each phase's tasks.
//
// Each thread has a run of neighbouring tasks as its share, so that it reads weights in one long
// stream. When it has finished those, it takes what is left of the others' shares.
//
// A phase ends when its tasks are done, and not when every thread has arrived, as OpenMP's barrier
// would have it. So a thread that has lost its core to another program is hardly waited for.
#pragma once
#include "vector.h"

// A count of tasks, on a cache line of its own. It is never reset: each phase counts on from `phase_start`.
struct counter {
    int64_t tasks ALIGNED;
};

// One thread's view of its team.
struct member {
    struct counter *done, *claimed; // `claimed` has one counter for each thread's share.
    int64_t number, threads;
    int64_t phase_start;      // the number of tasks in all earlier phases
    int64_t finished;         // the number of tasks that this thread has taken in this phase
    int64_t shares_exhausted; // the number of shares that this thread has found empty, starting with its own
};

// Runs `work(member, context)` on up to `threads` of the threads that torch has already started.
void run_team(void (*work)(struct member *, const void *), const void *context, int64_t threads);

// Claims one of this phase's `count` tasks, and returns its number. When none is left, it waits until they
// are all done and returns -1.
int64_t claim_task(struct member *me, int64_t count);

#define EACH_TASK(me, task, count) for (int64_t task; (task = claim_task(me, count)) >= 0;)
