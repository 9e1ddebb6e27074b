"""The C that runs a module's tables on the CPU, on the same thread pool as backends/cpu."""

import string

from ...backends.cpu.binary import POOL_RUN, POOL_SERVE, SCRATCH_BYTES
from ...backends.cpu.host import MAX_THREADS
from ...backends.cpu.runtime import pool
from .tables import Tables

# What `__builtin_cpu_supports` must find. The others need only what their machine always has.
_FEATURES = {
    "x86-64-v3": ("avx2", "fma", "bmi2"),
    "x86-64-v4": ("avx2", "fma", "bmi2", "avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd"),
}

_SOURCE = r"""
#include <pthread.h>

enum { ON_HOST = 1 };

typedef void Kernel(void);
$declarations
static Kernel *const kernels[] = {$kernels};

typedef struct { Kernel *kernel; char **operands; int64_t tasks; } Call;
typedef struct { void *state; int64_t number; void *scratch; } Worker;
void $pool_run(void *state, int64_t threads, void *scratch, const Call *table, void *stamps);
void *$pool_serve(void *worker);

struct Device { int threads; char *scratch; };
struct Recording { char **blocks; Call calls[]; };

/* The workers serve every model of this library, one run at a time, and last as long as the process. */
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
static char pool_state[$ranges + $most_threads * $line] __attribute__((aligned($line)));
static Worker workers[$most_threads];
static int pool_threads;

static char *allocate(int64_t bytes) {
  void *memory;
  return posix_memalign(&memory, $line, bytes + 1) ? NULL : memory;
}

static void lock_pool(void) { pthread_mutex_lock(&pool_lock); }
static void unlock_pool(void) { pthread_mutex_unlock(&pool_lock); }

static void forget_workers(void) {
  memset(pool_state, 0, sizeof pool_state);
  pool_threads = 0;
  unlock_pool();
}

/* A fork waits for the run in progress. The child starts workers of its own when it next runs. */
__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(lock_pool, unlock_pool, forget_workers);
}

/* The caller holds the lock. */
static int grow_pool(int threads) {
  if (!pool_threads) {
    pthread_mutex_init((void *)(pool_state + $mutex), NULL);
    pthread_cond_init((void *)(pool_state + $condition), NULL);
    pool_threads = 1;
  }
  for (; pool_threads < threads; pool_threads++) {
    Worker *worker = &workers[pool_threads];
    pthread_t thread;
    *worker = (Worker){pool_state, pool_threads, worker->scratch ? worker->scratch : allocate($scratch)};
    if (!worker->scratch || pthread_create(&thread, NULL, $pool_serve, worker)) break;
  }
  return pool_threads >= threads;
}

static int has_workers(int threads) {
  if (threads == 1) return 1;
  lock_pool();
  int grown = grow_pool(threads);
  unlock_pool();
  return grown;
}

static Status start(Device **result, int threads) {
  if (!($supported)) return $${NAME}_WRONG_PROCESSOR;
  Device *device = *result = calloc(1, sizeof *device);
  if (!device || !(device->scratch = allocate($scratch)) || !has_workers(threads)) return $${NAME}_NO_MEMORY;
  device->threads = threads;
  return $${NAME}_OK;
}

static void stop(Device *device) { free(device->scratch), free(device); }
static Status enter(Device *device) { return (void)device, $${NAME}_OK; }
static void leave(Device *device) { (void)device; }

static Status new_zeros(Device *device, char **block, int64_t bytes) {
  if (!(*block = allocate(bytes))) return $${NAME}_NO_MEMORY;
  return (void)device, memset(*block, 0, bytes), $${NAME}_OK;
}

static void release(Device *device, char *block) { (void)device, free(block); }

static Status store(Device *device, char *to, const void *from, int64_t bytes) {
  return (void)device, memcpy(to, from, bytes), $${NAME}_OK;
}

static Status fetch(Device *device, void *to, const char *from, int64_t bytes) {
  return store(device, to, from, bytes);
}

static Status record(Device *device, Recording **result, int number, char **blocks, char **operands) {
  const Plan *plan = &plans[number];
  Recording *recording = *result = calloc(1, sizeof *recording + (plan->dispatch_count + 1) * sizeof(Call));
  if (!recording) return $${NAME}_NO_MEMORY;
  recording->blocks = blocks;
  for (int64_t n = 0; n < plan->dispatch_count; n++) {
    Dispatch each = plan->dispatches[n];
    recording->calls[n] = (Call){kernels[each.kernel], operands + each.first_operand, each.blocks};
  }
  return (void)device, $${NAME}_OK;
}

static void forget(Recording *recording) { free(recording); }
static char *host_side(Recording *recording, int port) { return recording->blocks[port]; }

/* The tasks of a worker that could not be started again are taken by the others. */
static Status launch(Device *device, Recording *recording) {
  if (device->threads > 1) lock_pool(), grow_pool(device->threads);
  $pool_run(pool_state, device->threads, device->scratch, recording->calls, NULL);
  if (device->threads > 1) unlock_pool();
  return $${NAME}_OK;
}
"""


def back_end(tables: Tables, arch: str) -> str:
    return string.Template(_SOURCE).substitute(
        pool.LAYOUT,
        # Under names of our own, since a kernel's could be one that C or this file has a use for.
        declarations="\n".join(
            f'Kernel kernel_{n} __asm__("{symbol}");' for n, symbol in enumerate(tables.kernels)
        ),
        kernels=", ".join([*(f"kernel_{n}" for n in range(len(tables.kernels))), "0"]),
        supported=" && ".join(f'__builtin_cpu_supports("{each}")' for each in _FEATURES.get(arch, ())) or "1",
        pool_run=POOL_RUN,
        pool_serve=POOL_SERVE,
        scratch=SCRATCH_BYTES,
        most_threads=MAX_THREADS,
    )
