/* Runs the tables on the CPU, on the same thread pool as backends/cpu. A part of model.c. */

enum { ON_HOST = 1 };

typedef void Kernel(void);
typedef Kernel *Entry;

#include "device_tables.h"

typedef struct { Kernel *kernel; char **operands; int64_t tasks; } Call;
typedef struct { void *state; int64_t number; void *scratch; } Worker;
void POOL_RUN(void *state, int64_t threads, void *scratch, const Call *table, void *stamps);
void *POOL_SERVE(void *worker);

struct Device { int threads; char *scratch; };
struct Recording { char **blocks; Call calls[]; };

/* The workers serve every model of this library, one run at a time, and last as long as the process. */
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
static char pool_state[POOL_RANGES + MOST_THREADS * POOL_LINE] __attribute__((aligned(POOL_LINE)));
static Worker workers[MOST_THREADS];
static int pool_threads;

static char *allocate(int64_t bytes) {
  void *memory;
  return posix_memalign(&memory, POOL_LINE, bytes + 1) ? NULL : memory;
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
    pthread_mutex_init((void *)(pool_state + POOL_MUTEX), NULL);
    pthread_cond_init((void *)(pool_state + POOL_CONDITION), NULL);
    pool_threads = 1;
  }
  for (; pool_threads < threads; pool_threads++) {
    Worker *worker = &workers[pool_threads];
    pthread_t thread;
    void *scratch = worker->scratch ? worker->scratch : allocate(SCRATCH_BYTES);
    *worker = (Worker){pool_state, pool_threads, scratch};
    if (!worker->scratch || pthread_create(&thread, NULL, POOL_SERVE, worker)) break;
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
  if (!(SUPPORTED)) return CONSTANT(WRONG_PROCESSOR);
  Device *device = *result = calloc(1, sizeof *device);
  if (!device || !(device->scratch = allocate(SCRATCH_BYTES)) || !has_workers(threads))
    return CONSTANT(NO_MEMORY);
  device->threads = threads;
  return CONSTANT(OK);
}

static void stop(Device *device) { free(device->scratch), free(device); }
static Status enter(Device *device) { return (void)device, CONSTANT(OK); }
static void leave(Device *device) { (void)device; }

static Status new_zeros(Device *device, char **block, int64_t bytes) {
  if (!(*block = allocate(bytes))) return CONSTANT(NO_MEMORY);
  return (void)device, memset(*block, 0, bytes), CONSTANT(OK);
}

static void release(Device *device, char *block) { (void)device, free(block); }

static Status store(Device *device, char *to, const void *from, int64_t bytes) {
  return (void)device, memcpy(to, from, bytes), CONSTANT(OK);
}

static Status fetch(Device *device, void *to, const char *from, int64_t bytes) {
  return store(device, to, from, bytes);
}

static Status record(Device *device, Recording **result, int number, char **blocks, char **operands) {
  const Plan *plan = &plans[number];
  Recording *recording = *result = calloc(1, sizeof *recording + (plan->dispatch_count + 1) * sizeof(Call));
  if (!recording) return CONSTANT(NO_MEMORY);
  recording->blocks = blocks;
  for (int64_t n = 0; n < plan->dispatch_count; n++) {
    Dispatch each = plan->dispatches[n];
    recording->calls[n] = (Call){kernels[each.kernel], operands + each.first_operand, each.blocks};
  }
  return (void)device, CONSTANT(OK);
}

static void forget(Recording *recording) { free(recording); }
static char *host_side(Recording *recording, int port) { return recording->blocks[port]; }

/* The tasks of a worker that could not be started again are taken by the others. */
static Status launch(Device *device, Recording *recording) {
  if (device->threads > 1) lock_pool(), grow_pool(device->threads);
  POOL_RUN(pool_state, device->threads, device->scratch, recording->calls, NULL);
  if (device->threads > 1) unlock_pool();
  return CONSTANT(OK);
}

static Status enqueue(Device *device, Recording *recording) { return launch(device, recording); }
