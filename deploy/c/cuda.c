/* Runs the tables on a CUDA card, as backends/cuda does. A part of model.c.
 *
 * It opens the driver at run time and declares what it uses of it, so it needs no toolkit to build or to run.
 */
#include <dlfcn.h>

enum { ON_HOST = 0 };

typedef struct {
  int parameter, rank;
  uint64_t offset, shape[MOST_MAP_AXES], strides[MOST_MAP_AXES];
  uint32_t box[MOST_MAP_AXES];
} TensorMap;
typedef struct {
  const char *name;
  int binary, threads, shared_bytes, parameter_count, map_count;
  const TensorMap *maps;
} Kernel;
typedef struct { int64_t from, to; } Edge;
typedef struct { const Edge *edges; int64_t count; } Order;

#include "device_tables.h"

typedef void *Handle;
typedef struct { _Alignas(128) uint64_t words[16]; } EncodedMap;
typedef struct {
  Handle function;
  unsigned grid[3], block[3], shared_bytes;
  void **parameters, **extra;
  Handle kernel, context;
} KernelNode;
typedef struct { unsigned char from_port, to_port, type, reserved[5]; } EdgeKind;
enum { OUT_OF_MEMORY = 2, NON_BLOCKING = 1, MAJOR = 75, MINOR = 76, MOST_DYNAMIC_SHARED = 8 };
enum { OF_UINT16 = 1, NOT_INTERLEAVED = 0, SWIZZLE_128 = 3, PROMOTE_128 = 2, FILL_ZEROS = 0 };

/* The driver's functions, by the symbols of their present versions. A device's address is a `char *`. */
#define DRIVER(F) \
  F(cuInit, unsigned) \
  F(cuDriverGetVersion, int *) \
  F(cuDeviceGetCount, int *) \
  F(cuDeviceGet, int *, int) \
  F(cuDeviceGetAttribute, int *, int, int) \
  F(cuDevicePrimaryCtxRetain, Handle *, int) \
  F(cuDevicePrimaryCtxRelease_v2, int) \
  F(cuCtxPushCurrent_v2, Handle) \
  F(cuCtxPopCurrent_v2, Handle *) \
  F(cuStreamCreate, Handle *, unsigned) \
  F(cuStreamSynchronize, Handle) \
  F(cuStreamDestroy_v2, Handle) \
  F(cuMemAlloc_v2, char **, size_t) \
  F(cuMemFree_v2, char *) \
  F(cuMemAllocHost_v2, char **, size_t) \
  F(cuMemFreeHost, char *) \
  F(cuMemsetD8Async, char *, unsigned char, size_t, Handle) \
  F(cuMemcpyHtoDAsync_v2, char *, const void *, size_t, Handle) \
  F(cuMemcpyDtoHAsync_v2, void *, const char *, size_t, Handle) \
  F(cuModuleLoadData, Handle *, const void *) \
  F(cuModuleUnload, Handle) \
  F(cuModuleGetFunction, Handle *, Handle, const char *) \
  F(cuFuncSetAttribute, Handle, int, int) \
  F(cuTensorMapEncodeTiled, EncodedMap *, int, uint32_t, char *, const uint64_t *, const uint64_t *, const \
    uint32_t *, const uint32_t *, int, int, int, int) \
  F(cuGraphCreate, Handle *, unsigned) \
  F(cuGraphDestroy, Handle) \
  F(cuGraphAddKernelNode_v2, Handle *, Handle, const Handle *, size_t, const KernelNode *) \
  F(cuGraphAddDependencies_v2, Handle, const Handle *, const Handle *, const EdgeKind *, size_t) \
  F(cuGraphInstantiateWithFlags, Handle *, Handle, unsigned long long) \
  F(cuGraphLaunch, Handle, Handle) \
  F(cuGraphExecDestroy, Handle)
#define DECLARED(symbol, ...) static int (*symbol)(__VA_ARGS__);
#define FOUND(symbol, ...) && (*(void **)&symbol = dlsym(driver, #symbol))
DRIVER(DECLARED)

static pthread_once_t driver_once = PTHREAD_ONCE_INIT;
static int has_driver;

static void open_driver(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  int version = 0;
  has_driver = driver DRIVER(FOUND) && !cuDriverGetVersion(&version) && version >= 13000;
}

static Status cuda(int result) {
  return !result ? CONSTANT(OK) : result == OUT_OF_MEMORY ? CONSTANT(NO_MEMORY) : CONSTANT(DEVICE_FAILED);
}

struct Device { int card; Handle context, stream, modules[BINARIES + 1], functions[KERNELS + 1]; };

/* `pinned` has a page-locked copy of each port. */
struct Recording { int number; Handle graph; char **blocks, *pinned[INPUTS + OUTPUTS + 1]; };

/* The first of the library's architecture. */
static Status find_card(int *card) {
  int count = 0, major, minor;
  pthread_once(&driver_once, open_driver);
  if (!has_driver) return CONSTANT(NO_DRIVER);
  int result = cuInit(0);
  if (result == OUT_OF_MEMORY) return CONSTANT(NO_MEMORY);
  if (result || cuDeviceGetCount(&count) || !count) return CONSTANT(NO_DRIVER);
  for (int n = 0; n < count; n++) {
    TRY(cuda(cuDeviceGet(card, n)));
    TRY(cuda(cuDeviceGetAttribute(&major, MAJOR, *card)));
    TRY(cuda(cuDeviceGetAttribute(&minor, MINOR, *card)));
    if (10 * major + minor == LEVEL) return CONSTANT(OK);
  }
  return CONSTANT(WRONG_PROCESSOR);
}

static Status enter(Device *device) { return cuda(cuCtxPushCurrent_v2(device->context)); }
static void leave(Device *device) { (void)device, cuCtxPopCurrent_v2(&(Handle){0}); }

static Status load_kernels(Device *device) {
  TRY(cuda(cuStreamCreate(&device->stream, NON_BLOCKING)));
  for (int n = 0; n < BINARIES; n++) TRY(cuda(cuModuleLoadData(&device->modules[n], embedded + binaries[n])));
  for (int n = 0; n < KERNELS; n++) {
    Handle module = device->modules[kernels[n].binary];
    TRY(cuda(cuModuleGetFunction(&device->functions[n], module, kernels[n].name)));
    if (kernels[n].shared_bytes)
      TRY(cuda(cuFuncSetAttribute(device->functions[n], MOST_DYNAMIC_SHARED, kernels[n].shared_bytes)));
  }
  return CONSTANT(OK);
}

static Status start(Device **result, int threads) {
  int card;
  Handle context;
  (void)threads;
  TRY(find_card(&card));
  TRY(cuda(cuDevicePrimaryCtxRetain(&context, card)));
  Device *device = *result = calloc(1, sizeof *device);
  if (!device) return cuDevicePrimaryCtxRelease_v2(card), CONSTANT(NO_MEMORY);
  device->card = card, device->context = context;
  TRY(enter(device));
  Status status = load_kernels(device);
  return leave(device), status;
}

static void stop(Device *device) {
  if (!enter(device)) {
    for (int n = 0; n < BINARIES; n++)
      if (device->modules[n]) cuModuleUnload(device->modules[n]);
    if (device->stream) cuStreamDestroy_v2(device->stream);
    leave(device);
  }
  cuDevicePrimaryCtxRelease_v2(device->card);
  free(device);
}

static Status new_zeros(Device *device, char **block, int64_t bytes) {
  char *memory;
  TRY(cuda(cuMemAlloc_v2(&memory, bytes + 1)));
  return cuda(cuMemsetD8Async(*block = memory, 0, bytes, device->stream));
}

static void release(Device *device, char *block) {
  if (block) cuStreamSynchronize(device->stream), cuMemFree_v2(block);
}

static Status store(Device *device, char *to, const void *from, int64_t bytes) {
  TRY(cuda(cuMemcpyHtoDAsync_v2(to, from, bytes, device->stream)));
  return cuda(cuStreamSynchronize(device->stream));
}

static Status fetch(Device *device, void *to, const char *from, int64_t bytes) {
  TRY(cuda(cuMemcpyDtoHAsync_v2(to, from, bytes, device->stream)));
  return cuda(cuStreamSynchronize(device->stream));
}

/* A kernel takes its operands, some of them as tensor maps, and last where to stamp its times. */
static Status add_kernel(Device *device, Handle graph, Handle *node, Dispatch dispatch, char **operands) {
  static const uint32_t steps[] = {[0 ... MOST_MAP_AXES - 1] = 1};
  const Kernel *kernel = &kernels[dispatch.kernel];
  EncodedMap encoded[kernel->map_count + 1];
  void *parameters[kernel->parameter_count + 1], *no_stamps = NULL;
  for (int n = 0; n < kernel->parameter_count; n++) parameters[n] = &operands[n];
  parameters[kernel->parameter_count] = &no_stamps;
  for (int n = 0; n < kernel->map_count; n++) {
    const TensorMap *map = &kernel->maps[n];
    parameters[map->parameter] = &encoded[n];
    TRY(cuda(cuTensorMapEncodeTiled(&encoded[n], OF_UINT16, map->rank, operands[map->parameter] + map->offset,
                                    map->shape, map->strides, map->box, steps, NOT_INTERLEAVED, SWIZZLE_128,
                                    PROMOTE_128, FILL_ZEROS)));
  }
  KernelNode shape = {device->functions[dispatch.kernel], {dispatch.blocks, 1, 1}, {kernel->threads, 1, 1},
                      kernel->shared_bytes, parameters, NULL, NULL, NULL};
  return cuda(cuGraphAddKernelNode_v2(node, graph, NULL, 0, &shape));
}

static Status fill_graph(Device *device, Handle graph, Handle *nodes, int number, char **operands) {
  const Plan *plan = &plans[number];
  /* The programmatic port and type are both 1. */
  const EdgeKind kind = {OVERLAPS, 0, OVERLAPS, {0}};
  for (const Dispatch *each = plan->dispatches; each < plan->dispatches + plan->dispatch_count; each++)
    TRY(add_kernel(device, graph, &nodes[each - plan->dispatches], *each, operands + each->first_operand));
  for (const Edge *edge = orders[number].edges; edge < orders[number].edges + orders[number].count; edge++)
    TRY(cuda(cuGraphAddDependencies_v2(graph, &nodes[edge->from], &nodes[edge->to], &kind, 1)));
  return CONSTANT(OK);
}

static int port_count(int number) { return number >= FOLDING ? 0 : INPUTS + OUTPUTS; }

static Status record(Device *device, Recording **result, int number, char **blocks, char **operands) {
  Recording *recording = *result = calloc(1, sizeof *recording);
  if (!recording) return CONSTANT(NO_MEMORY);
  recording->number = number, recording->blocks = blocks;
  for (int port = 0; port < port_count(number); port++)
    TRY(cuda(cuMemAllocHost_v2(&recording->pinned[port], plans[number].block_bytes[port])));
  Handle graph, *nodes;
  TRY(cuda(cuGraphCreate(&graph, 0)));
  nodes = calloc(plans[number].dispatch_count + 1, sizeof *nodes);
  Status status = nodes ? fill_graph(device, graph, nodes, number, operands) : CONSTANT(NO_MEMORY);
  if (!status) status = cuda(cuGraphInstantiateWithFlags(&recording->graph, graph, 0));
  cuGraphDestroy(graph), free(nodes);
  return status;
}

static void forget(Recording *recording) {
  if (recording->graph) cuGraphExecDestroy(recording->graph);
  for (int port = 0; port < INPUTS + OUTPUTS; port++)
    if (recording->pinned[port]) cuMemFreeHost(recording->pinned[port]);
  free(recording);
}

static char *host_side(Recording *recording, int port) { return recording->pinned[port]; }

static Status launch(Device *device, Recording *recording) {
  const int64_t *bytes = plans[recording->number].block_bytes;
  int ports = port_count(recording->number), result = 0;
  for (int n = 0; !result && n < ports && n < INPUTS; n++)
    result = cuMemcpyHtoDAsync_v2(recording->blocks[n], recording->pinned[n], bytes[n], device->stream);
  if (!result) result = cuGraphLaunch(recording->graph, device->stream);
  for (int n = INPUTS; !result && n < ports; n++)
    result = cuMemcpyDtoHAsync_v2(recording->pinned[n], recording->blocks[n], bytes[n], device->stream);
  int finished = cuStreamSynchronize(device->stream);
  return cuda(result ? result : finished);
}

static Status enqueue(Device *device, Recording *recording) {
  return cuda(cuGraphLaunch(recording->graph, device->stream));
}
