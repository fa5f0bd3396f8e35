// The threads that share a call. They go through the same phases, and claim each phase's tasks.
//
// A phase ends when its tasks are done, and not when every thread has arrived, as OpenMP's barrier
// would have it. So a thread that has lost its core to another program is hardly waited for.
#pragma once
#include "vector.h"

struct team {
    int64_t claimed ALIGNED, done ALIGNED; // tasks, counted over all phases so far
};

struct member {
    struct team *team;
    int64_t number, threads;
    int64_t phase_start; // the tasks of all earlier phases
    int64_t finished;    // by this thread in this phase
};

// Runs `work(member, context)` on up to `threads` of the threads that torch has already started.
void run_team(void (*work)(struct member *, const void *), const void *context, int64_t threads);

// The next of this phase's `count` tasks, or -1 once they are all done.
int64_t claim_task(struct member *me, int64_t count);

#define EACH_TASK(me, task, count) for (int64_t task; (task = claim_task(me, count)) >= 0;)
