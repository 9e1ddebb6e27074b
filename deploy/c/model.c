/* A library's functions, which do what Module does. A back end supplies memory and launches.
 *
 * model.h and tables.h are written for each library. PUBLIC and CONSTANT put its name in front of theirs.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

/* A block is one allocation. A model has those of the lasting slots, and each plan its ports and arenas. */
typedef struct { int64_t block, offset; } Place;
typedef struct { Place place; int64_t from, bytes; } Constant;
typedef struct { int64_t kernel, blocks, first_operand; } Dispatch;
/* A formula is a place in `tokens`, from which it runs in postfix order up to END. */
typedef enum { END, NUMBER, SIZE, ADD, MULTIPLY, DIVIDE, MINIMUM } Operation;
typedef struct { Operation operation; int64_t number; } Token;
typedef int64_t Formula;
/* outer x rows x inner elements, of `bytes` each in the caller's array and of a word or more in a plan. */
typedef struct { Formula outer, inner; int batched, bytes, is_signed; } Extent;
typedef struct { int64_t input; Formula low, high; int ignores; int64_t ignore; } IdRange;
/* It holds where the margin is not negative. */
typedef struct { Formula margin; const char *need; } Condition;
/* `count` is of words. One that is `packed` is not float32. */
typedef struct { const char *name; int64_t from, count; int state, packed, read_by_runs; } Weight;
/* A Generator may not choose the token until so many new ones have come. */
typedef struct { int32_t token, count; } Ban;
/* `run_time` has the numbers of the sizes that are only bounds. The block after the ports holds their values. */
typedef struct {
  const int64_t *sizes, *run_time, *block_bytes;
  const Condition *conditions;
  const Extent *ports;
  const IdRange *ids;
  const Constant *constants;
  const Dispatch *dispatches;
  const Place *operands;
  int64_t run_time_count, block_count, condition_count, id_count, constant_count, dispatch_count, operand_count;
} Plan;

#include "tables.h"

#define QUOTED(x) #x
#define TEXT(x) QUOTED(x)
__asm__(".pushsection .rodata\n.balign " TEXT(ALIGNMENT) "\n.globl embedded\n.hidden embedded\nembedded:\n"
        ".incbin \"data.bin\"\n.byte 0\n.popsection");
extern const char embedded[] __attribute__((visibility("hidden")));

typedef PUBLIC(status) Status;
typedef PUBLIC(model) Model;
enum { INPUTS = CONSTANT(INPUTS), OUTPUTS = CONSTANT(OUTPUTS), SIZES = CONSTANT(SIZES), FOLDING = VARIANTS };

#define TRY(call) do { Status tried = (call); if (tried) return tried; } while (0)

/* What a back end defines, besides ON_HOST, which says whether its kernels read the host's memory. */
typedef struct Device Device;
typedef struct Recording Recording;
/* Whether or not `start` succeeds, `stop` frees the device that it made. Other calls need it entered. */
static Status start(Device **device, int threads);
static void stop(Device *device);
static Status enter(Device *device);
static void leave(Device *device);
static Status new_zeros(Device *device, char **block, int64_t bytes);
static void release(Device *device, char *block);
static Status store(Device *device, char *to, const void *from, int64_t bytes);
static Status fetch(Device *device, void *to, const char *from, int64_t bytes);
/* `blocks` starts with the plan's ports. Whether or not it succeeds, `forget` frees what it made. */
static Status record(Device *device, Recording **recording, int number, char **blocks, char **operands);
static void forget(Recording *recording);
/* Where the host puts an input before `launch`, and finds an output after it. */
static char *host_side(Recording *recording, int port);
static Status launch(Device *device, Recording *recording);
/* For a plan with no ports. It need not wait for the device, as `store` and `fetch` do. */
static Status enqueue(Device *device, Recording *recording);

#include BACK_END

/* A plan on its memory. */
typedef struct { char **blocks, **operands; Recording *recording; } Bound;

/* `changed` has the new values of the weights that stay on the host. */
struct PUBLIC(model) {
  Device *device;
  pthread_mutex_t lock;
  Model *next;
  int folded, abandoned;
  char *lasting[LASTING], *changed[WEIGHTS + 1];
  Bound bound[PLANS];
};

/* The open models. The child of a fork abandons those that another thread was half-way through using. */
static pthread_mutex_t models_lock = PTHREAD_MUTEX_INITIALIZER;
static Model *models;

static void lock_models(void) { pthread_mutex_lock(&models_lock); }
static void unlock_models(void) { pthread_mutex_unlock(&models_lock); }

static void abandon_busy_models(void) {
  for (Model *model = models; model; model = model->next)
    if (pthread_mutex_trylock(&model->lock)) model->abandoned = 1;
    else pthread_mutex_unlock(&model->lock);
  unlock_models();
}

__attribute__((constructor)) static void watch_models(void) {
  pthread_atfork(lock_models, unlock_models, abandon_busy_models);
}

static Status take_turn(Model *model) {
  if (model->abandoned) return CONSTANT(FORKED);
  return pthread_mutex_lock(&model->lock), CONSTANT(OK);
}

static Status end_turn(Model *model, Status status) {
  return pthread_mutex_unlock(&model->lock), status;
}

/* Such a weight is read where it lies in the library. A GPU holds it only while folding reads it. */
static int stays_on_host(int block) {
  int n = block - FIRST_WEIGHT;
  return n >= 0 && n < WEIGHTS && !weights[n].state && (ON_HOST || !weights[n].read_by_runs);
}

static const char *host_values(const Model *model, int n) {
  return model->changed[n] ? model->changed[n] : embedded + weights[n].from;
}

static Status place_weight(Model *model, int n) {
  char **block = &model->lasting[FIRST_WEIGHT + n];
  if (ON_HOST && stays_on_host(FIRST_WEIGHT + n)) return *block = (char *)host_values(model, n), CONSTANT(OK);
  TRY(new_zeros(model->device, block, 4 * weights[n].count));
  return store(model->device, *block, host_values(model, n), 4 * weights[n].count);
}

static void unbind(Model *model, int number) {
  Bound *bound = &model->bound[number];
  if (bound->recording) forget(bound->recording);
  for (int64_t n = 0; bound->blocks && n < plans[number].block_count; n++)
    release(model->device, bound->blocks[n]);
  free(bound->blocks), free(bound->operands);
  *bound = (Bound){0};
}

static char *address(const Model *model, const Bound *bound, Place at) {
  return (at.block < LASTING ? model->lasting[at.block] : bound->blocks[at.block - LASTING]) + at.offset;
}

static Status bind_anew(Model *model, int number) {
  const Plan *plan = &plans[number];
  Bound *bound = &model->bound[number];
  bound->blocks = calloc(plan->block_count + 1, sizeof(char *));
  bound->operands = calloc(plan->operand_count + 1, sizeof(char *));
  if (!bound->blocks || !bound->operands) return CONSTANT(NO_MEMORY);
  for (int64_t n = 0; n < plan->block_count; n++)
    TRY(new_zeros(model->device, &bound->blocks[n], plan->block_bytes[n]));
  for (const Constant *each = plan->constants; each < plan->constants + plan->constant_count; each++)
    TRY(store(model->device, address(model, bound, each->place), embedded + each->from, each->bytes));
  for (int64_t n = 0; n < plan->operand_count; n++)
    bound->operands[n] = address(model, bound, plan->operands[n]);
  return record(model->device, &bound->recording, number, bound->blocks, bound->operands);
}

static Status bind_plan(Model *model, int number) {
  Status status = model->bound[number].recording ? CONSTANT(OK) : bind_anew(model, number);
  if (status) unbind(model, number);
  return status;
}

static Status fold(Model *model) {
  if (model->folded || !plans[FOLDING].dispatch_count) return CONSTANT(OK);
  Status status = CONSTANT(OK);
  for (int n = 0; !ON_HOST && !status && n < WEIGHTS; n++)
    if (stays_on_host(FIRST_WEIGHT + n)) status = place_weight(model, n);
  if (!status) status = bind_plan(model, FOLDING);
  if (!status) status = launch(model->device, model->bound[FOLDING].recording);
  unbind(model, FOLDING);
  for (int block = 0; !ON_HOST && block < LASTING; block++)
    if (stays_on_host(block)) release(model->device, model->lasting[block]), model->lasting[block] = NULL;
  model->folded = !status;
  return status;
}

static Status fill(Model *model) {
  for (int block = 0; block < LASTING; block++) {
    int n = block - FIRST_WEIGHT;
    if (n < 0 || n >= WEIGHTS) TRY(new_zeros(model->device, &model->lasting[block], lasting_bytes[block]));
    else if (ON_HOST || !stays_on_host(block)) TRY(place_weight(model, n));
  }
  TRY(store(model->device, model->lasting[SEED], &(int32_t){FIRST_SEED}, 4));
  TRY(store(model->device, model->lasting[DRAWS], &(int32_t){FIRST_DRAWS}, 4));
  return fold(model);
}

Status PUBLIC(open)(Model **result, int threads) {
  if (result) *result = NULL;
  if (!result || threads < 1 || threads > MOST_THREADS) return CONSTANT(BAD_ARGUMENT);
  Model *model = calloc(1, sizeof *model);
  if (!model) return CONSTANT(NO_MEMORY);
  pthread_mutex_init(&model->lock, NULL);
  lock_models();
  model->next = models, models = model;
  unlock_models();
  Status status = start(&model->device, threads);
  if (!status && !(status = enter(model->device))) status = fill(model), leave(model->device);
  if (status) PUBLIC(close)(model);
  else *result = model;
  return status;
}

void PUBLIC(close)(Model *model) {
  if (!model || model->abandoned) return;
  lock_models();
  Model **link = &models;
  while (*link != model) link = &(*link)->next;
  *link = model->next;
  unlock_models();
  pthread_mutex_destroy(&model->lock);
  if (model->device) {
    Status failed = enter(model->device);
    for (int number = 0; number < PLANS; number++) unbind(model, number);
    for (int block = 0; block < LASTING; block++)
      if (!stays_on_host(block)) release(model->device, model->lasting[block]);
    if (!failed) leave(model->device);
    stop(model->device);
  }
  for (int n = 0; n < WEIGHTS; n++) free(model->changed[n]);
  free(model);
}

static Status change_weight(Model *model, int n, const float *values) {
  int64_t bytes = 4 * weights[n].count;
  model->folded = 0;
  if (!stays_on_host(FIRST_WEIGHT + n)) {
    TRY(enter(model->device));
    Status status = store(model->device, model->lasting[FIRST_WEIGHT + n], values, bytes);
    return leave(model->device), status;
  }
  if (!model->changed[n]) {
    void *copy;
    if (posix_memalign(&copy, ALIGNMENT, bytes)) return CONSTANT(NO_MEMORY);
    model->changed[n] = copy;
    for (int number = 0; ON_HOST && number < PLANS; number++) unbind(model, number);
  }
  memcpy(model->changed[n], values, bytes);
  return ON_HOST ? place_weight(model, n) : CONSTANT(OK);
}

Status PUBLIC(set_weight)(Model *model, const char *name, const float *values, int64_t count) {
  if (!model || !name || !values) return CONSTANT(BAD_ARGUMENT);
  for (int n = 0; n < WEIGHTS; n++)
    if (!strcmp(name, weights[n].name)) {
      if (weights[n].packed) return CONSTANT(NOT_FLOAT32);
      if (count != weights[n].count) return CONSTANT(WRONG_COUNT);
      TRY(take_turn(model));
      return end_turn(model, change_weight(model, n, values));
    }
  return CONSTANT(UNKNOWN_WEIGHT);
}

static int64_t rows_of(const int64_t *sizes) {
  int batch = BATCH;
  return batch < 0 ? 1 : sizes[batch];
}

/* INT64_MIN where it divides by zero, or passes 64 bits. */
static int64_t value_of(Formula formula, const int64_t *sizes) {
  int64_t stack[MOST_DEPTH] = {0}, depth = 0;
  for (const Token *token = tokens + formula; token->operation != END; token++) {
    if (token->operation == NUMBER || token->operation == SIZE) {
      stack[depth++] = token->operation == SIZE ? sizes[token->number] : token->number;
      continue;
    }
    int64_t b = stack[--depth], *result = &stack[depth - 1], a = *result;
    int failed = 0;
    if (token->operation == ADD) failed = __builtin_add_overflow(a, b, result);
    else if (token->operation == MULTIPLY) failed = __builtin_mul_overflow(a, b, result);
    else if (token->operation == MINIMUM) *result = a < b ? a : b;
    else if (!(failed = !b)) *result = a / b - (a % b && (a < 0) != (b < 0));
    if (failed || *result == INT64_MIN) return INT64_MIN;
  }
  return stack[0];
}

static int takes(const Plan *plan, int n, int64_t size) {
  if (n == BATCH) return size >= 1 && size <= INT32_MAX;
  for (int64_t each = 0; each < plan->run_time_count; each++)
    if (plan->run_time[each] == n) return size >= 1 && size <= plan->sizes[n];
  return size == plan->sizes[n];
}

static int takes_all(const Plan *plan, const int64_t *sizes) {
  int n = 0;
  while (n < SIZES && takes(plan, n, sizes[n])) n++;
  return n == SIZES;
}

/* The first condition that sizes within the plan's bounds break, or NULL. */
static const char *unmet_need(const Plan *plan, const int64_t *sizes) {
  for (const Condition *each = plan->conditions; each < plan->conditions + plan->condition_count; each++)
    if (value_of(each->margin, sizes) < 0) return each->need;
  return NULL;
}

/* The first plan that serves these sizes with fewer rows than plan `after`, or VARIANTS. */
static int next_plan(int after, const int64_t *sizes) {
  if (SIZES && !sizes) return VARIANTS;
  int number = after + 1;
  for (; number < VARIANTS; number++) {
    const Plan *plan = &plans[number];
    if (after >= 0 && rows_of(plan->sizes) == rows_of(plans[after].sizes)) continue;
    if (takes_all(plan, sizes) && !unmet_need(plan, sizes)) break;
  }
  return number;
}

static int first_plan(const int64_t *sizes) { return next_plan(-1, sizes); }

/* Whole runs are made from the largest plan down. This is the plan that takes all the rest, with padding. */
static int last_plan(const int64_t *sizes) {
  int64_t rows = rows_of(sizes), spent = 0, least = INT64_MAX;
  int best = VARIANTS;
  for (int n = first_plan(sizes); n < VARIANTS; n = next_plan(n, sizes)) {
    int64_t size = rows_of(plans[n].sizes);
    spent += rows / size * (size + RUN_COST), rows %= size;
    int64_t cost = spent + (rows ? size + RUN_COST : 0);
    if (cost < least) least = cost, best = n;
  }
  return best;
}

static int64_t elements(int port, const int64_t *sizes) {
  int number = first_plan(sizes);
  if (number == VARIANTS) return -1;
  Extent extent = plans[number].ports[port];
  return value_of(extent.outer, sizes) * value_of(extent.inner, sizes) * (extent.batched ? rows_of(sizes) : 1);
}

/* An integer of a word or less. */
static int32_t element(const Extent *extent, const void *array, int64_t n) {
  if (extent->bytes == 1) return extent->is_signed ? ((const int8_t *)array)[n] : ((const uint8_t *)array)[n];
  if (extent->bytes == 2) return extent->is_signed ? ((const int16_t *)array)[n] : ((const uint16_t *)array)[n];
  return ((const int32_t *)array)[n];
}

static void copy_in(const Extent *extent, void *ours, const char *theirs, int64_t count) {
  if (extent->bytes >= 4) memcpy(ours, theirs, count * extent->bytes);
  else for (int64_t n = 0; n < count; n++) ((int32_t *)ours)[n] = element(extent, theirs, n);
}

static void copy_out(const Extent *extent, void *theirs, const void *ours, int64_t count) {
  const int32_t *words = ours;
  if (extent->bytes >= 4) memcpy(theirs, ours, count * extent->bytes);
  else if (extent->bytes == 2) for (int64_t n = 0; n < count; n++) ((uint16_t *)theirs)[n] = (uint16_t)words[n];
  else for (int64_t n = 0; n < count; n++) ((uint8_t *)theirs)[n] = (uint8_t)words[n];
}

static Status set_sizes(Model *model, int number, const int64_t *sizes) {
  const Plan *plan = &plans[number];
  int32_t words[SIZES + 1] = {0};
  if (!plan->run_time_count) return CONSTANT(OK);
  for (int64_t n = 0; n < plan->run_time_count; n++) words[n] = (int32_t)sizes[plan->run_time[n]];
  return store(model->device, model->bound[number].blocks[INPUTS + OUTPUTS], words, 4 * plan->run_time_count);
}

/* Runs the rows from `start` on. Padding repeats the last one. A port's true elements come first. */
static Status run_piece(Model *model, int number, int64_t start, const int64_t *sizes,
                        const void *const *inputs, void *const *outputs) {
  TRY(bind_plan(model, number));
  TRY(set_sizes(model, number, sizes));
  const Plan *plan = &plans[number];
  Recording *recording = model->bound[number].recording;
  for (int port = 0; port <= INPUTS + OUTPUTS; port++) {
    if (port == INPUTS) TRY(launch(model->device, recording));
    if (port == INPUTS + OUTPUTS) break;
    Extent extent = plan->ports[port];
    int64_t outers = value_of(extent.outer, sizes), inner = value_of(extent.inner, sizes);
    int64_t row = (extent.bytes < 4 ? 4 : extent.bytes) * inner;
    int64_t size = extent.batched ? rows_of(plan->sizes) : 1;
    int64_t first = extent.batched ? start : 0, all = extent.batched ? rows_of(sizes) : 1;
    int64_t real = all - first < size ? all - first : size;
    for (int64_t outer = 0; outer < outers; outer++) {
      char *ours = host_side(recording, port) + outer * size * row;
      int64_t theirs = (outer * all + first) * inner * extent.bytes;
      if (port >= INPUTS) {
        copy_out(&extent, (char *)outputs[port - INPUTS] + theirs, ours, real * inner);
        continue;
      }
      copy_in(&extent, ours, (const char *)inputs[port] + theirs, real * inner);
      for (int64_t n = real; n < size; n++) memcpy(ours + n * row, ours + (real - 1) * row, row);
    }
  }
  return CONSTANT(OK);
}

static Status run_pieces(Model *model, int last, const int64_t *sizes, const void *const *inputs,
                         void *const *outputs) {
  int32_t fault = 0;
  int64_t rows = rows_of(sizes), start = 0;
  TRY(fold(model));
  if (MAY_FAULT) TRY(store(model->device, model->lasting[FAULT], &fault, 4));
  for (int n = first_plan(sizes); n <= last; n = next_plan(n, sizes))
    for (int64_t size = rows_of(plans[n].sizes); rows - start >= (n == last ? 1 : size); start += size)
      TRY(run_piece(model, n, start, sizes, inputs, outputs));
  if (MAY_FAULT) TRY(fetch(model->device, &fault, model->lasting[FAULT], 4));
  return fault ? CONSTANT(OUT_OF_RANGE) : CONSTANT(OK);
}

/* Finds the plan that takes the last rows. */
static Status check_inputs(const int64_t *sizes, const void *const *inputs, int *last) {
  if ((SIZES && !sizes) || (INPUTS && !inputs)) return CONSTANT(BAD_ARGUMENT);
  for (int port = 0; port < INPUTS; port++)
    if (!inputs[port]) return CONSTANT(BAD_ARGUMENT);
  if ((*last = last_plan(sizes)) == VARIANTS) return CONSTANT(SIZES_NOT_BUILT);
  const Plan *plan = &plans[*last];
  for (const IdRange *range = plan->ids; range < plan->ids + plan->id_count; range++) {
    int64_t low = value_of(range->low, sizes), high = value_of(range->high, sizes);
    for (int64_t n = elements(range->input, sizes); n--;) {
      int32_t id = element(&plan->ports[range->input], inputs[range->input], n);
      if ((id < low || id >= high) && !(range->ignores && id == range->ignore))
        return CONSTANT(OUT_OF_RANGE);
    }
  }
  return CONSTANT(OK);
}

#if GENERATES
#include "generate.c"
#else
Status PUBLIC(run)(Model *model, const int64_t *sizes, const void *const *inputs,
                   void *const *outputs) {
  int last;
  if (!model || !outputs) return CONSTANT(BAD_ARGUMENT);
  for (int port = 0; port < OUTPUTS; port++)
    if (!outputs[port]) return CONSTANT(BAD_ARGUMENT);
  TRY(check_inputs(sizes, inputs, &last));
  TRY(take_turn(model));
  Status status = enter(model->device);
  if (!status) status = run_pieces(model, last, sizes, inputs, outputs), leave(model->device);
  return end_turn(model, status);
}
#endif

int64_t PUBLIC(input_elements)(int index, const int64_t *sizes) {
  return index >= 0 && index < INPUTS ? elements(index, sizes) : -1;
}

int64_t PUBLIC(output_elements)(int index, const int64_t *sizes) {
  return index >= 0 && index < OUTPUTS ? elements(INPUTS + index, sizes) : -1;
}

const char *PUBLIC(size_problem)(const int64_t *sizes) {
  if (SIZES && !sizes) return PUBLIC(message)(CONSTANT(BAD_ARGUMENT));
  if (first_plan(sizes) < VARIANTS) return NULL;
  for (int n = 0; n < SIZES; n++) {
    int number = 0;
    while (number < VARIANTS && !takes(&plans[number], n, sizes[n])) number++;
    if (number == VARIANTS) return size_refusals[n];
  }
  for (int number = VARIANTS; number--;)
    if (takes_all(&plans[number], sizes)) return unmet_need(&plans[number], sizes);
  return "each size is served, but no plan was built for them together";
}

const char *PUBLIC(size_name)(int n) { return n >= 0 && n < SIZES ? size_names[n] : NULL; }
const char *PUBLIC(input_name)(int n) { return n >= 0 && n < INPUTS ? input_names[n] : NULL; }
const char *PUBLIC(output_name)(int n) { return n >= 0 && n < OUTPUTS ? output_names[n] : NULL; }

const char *PUBLIC(message)(Status status) {
  switch (status) {
    case CONSTANT(OK): return "no error";
    case CONSTANT(BAD_ARGUMENT): return "a pointer is NULL, or a count or a setting is out of range";
    case CONSTANT(NO_MEMORY): return "the system or the GPU gave no more memory or threads";
    case CONSTANT(WRONG_PROCESSOR): return "the library is for " ARCH ", which no processor here runs";
    case CONSTANT(SIZES_NOT_BUILT): return "these sizes are not served; the header lists those that are";
    case CONSTANT(OUT_OF_RANGE): return "an id or index is out of range";
    case CONSTANT(UNKNOWN_WEIGHT): return "the model has no weight of that name";
    case CONSTANT(WRONG_COUNT): return "the weight has another number of elements";
    case CONSTANT(NO_DRIVER): return "there is no NVIDIA driver of version 580 or later, or it sees no GPU";
    case CONSTANT(DEVICE_FAILED): return "the GPU or its driver failed";
    case CONSTANT(FORKED): return "the process was forked while another thread was using the model";
    case CONSTANT(NOT_FLOAT32): return "the weight is stored in fewer bits, and only a new export can replace it";
    case CONSTANT(TOO_LONG): return "a prompt and its new tokens do not fit in the capacity";
    case CONSTANT(NOT_FINITE): return "the model's logits are not finite";
  }
  return "unknown status";
}
