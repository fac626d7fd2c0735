/* Runs a kernel's blocks one after another, and the threads of each as coroutines that take turns at every barrier.
   Every other block runs its threads in reverse, so that a missing barrier shows whichever way the data flows. */

#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, STACK = 1 << 18 };

struct { unsigned x, y; } threadIdx, blockIdx, blockDim;
unsigned shuffled[MOST_THREADS];

static jmp_buf scheduler, paused[MOST_THREADS];
static char is_started[MOST_THREADS], is_done[MOST_THREADS];
static unsigned current;
static void (*kernel)(const void *);
static const void *arguments;

void __syncthreads(void) {
    if (!_setjmp(paused[current])) _longjmp(scheduler, 1);
}

static void serve(void) {
    for (;;) {
        kernel(arguments);
        is_done[current] = 1;
        __syncthreads();
    }
}

static void resume(void) {
    if (_setjmp(scheduler)) return;
    if (is_started[current]) _longjmp(paused[current], 1);
    is_started[current] = 1;
    ucontext_t *context = malloc(sizeof *context);
    getcontext(context);
    context->uc_stack = (stack_t){.ss_sp = malloc(STACK), .ss_size = STACK};
    makecontext(context, serve, 0);
    setcontext(context);
}

/* Returns 1 if some threads of a block ended while others waited at a barrier, which is undefined on a GPU. */
int launch(void (*function)(const void *), const void *given, unsigned blocks, unsigned x, unsigned y) {
    const unsigned count = x * y;
    int has_diverged = 0;
    kernel = function, arguments = given, blockDim.x = x, blockDim.y = y;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (unsigned thread = 0; thread < count; thread++) is_done[thread] = 0;
        for (unsigned done = 0; done < count;) {
            for (unsigned turn = 0; turn < count; turn++) {
                current = blockIdx.x % 2 ? count - 1 - turn : turn;
                threadIdx.x = current % x, threadIdx.y = current / x;
                if (!is_done[current]) resume(), done += is_done[current];
            }
            has_diverged |= done && done < count;
        }
    }
    return has_diverged;
}
