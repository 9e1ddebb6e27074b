// Runs a grid one block at a time, with each thread as a coroutine.
//
// A warp runs for as long as it can before the next gets a turn, and every other block takes its warps and
// lanes backwards. So a missing barrier shows as a wrong number. Shared memory starts as NaNs.
#undef _FORTIFY_SOURCE  // which forbids jumping between stacks
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>

Coordinate threadIdx, blockIdx;
void forget_asynchronous_work(int threads);

namespace {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 18, MOST_WORDS = 8, MOST_ARRAYS = 64;
constexpr uint STATIC_BYTES = 48 * 1024, DYNAMIC_BYTES = 227 * 1024;

struct Thread { jmp_buf place; bool started, done; } threads[MOST_THREADS];
struct Meeting { int arrived; uint round; } block_meeting, warp_meetings[MOST_THREADS / 32];
uint offered[MOST_THREADS][MOST_WORDS];

alignas(64) char static_memory[STATIC_BYTES], dynamic_memory[DYNAMIC_BYTES];
void* arrays[MOST_ARRAYS];
uint static_used, static_room, dynamic_size;

jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;
int thread_count, running;
bool progressed;
const char* failure;

void meet(Meeting& meeting, int expected) {
  uint round = meeting.round;
  if (++meeting.arrived == expected) meeting = {0, round + 1};
  while (meeting.round == round) let_others_run();
  resumed();
}

void thread_main() {
  resumed();
  kernel(arguments);
  threads[threadIdx.x].done = true;
  running--;
  _longjmp(scheduler, 1);
}

void give_turn(int number) {
  static char* stacks = (char*)malloc((size_t)MOST_THREADS * STACK_BYTES);
  Thread& thread = threads[threadIdx.x = number];
  if (thread.done || failure) return;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.place, 1);
  thread.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + (size_t)number * STACK_BYTES;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, thread_main, 0);
  setcontext(&context);
}

// Whether any of its lanes got further.
bool run_warp(int warp, bool backwards) {
  for (bool any = false;; any = true) {
    progressed = false;
    for (int lane = 0; lane < 32; lane++) give_turn(32 * warp + (backwards ? 31 - lane : lane));
    if (!progressed) return any;
  }
}

void run_block(bool backwards) {
  memset(static_memory, 0xff, STATIC_BYTES);
  memset(dynamic_memory, 0xff, dynamic_size);
  memset(arrays, 0, sizeof arrays);
  memset(warp_meetings, 0, sizeof warp_meetings);
  for (int n = 0; n < thread_count; n++) threads[n].started = threads[n].done = false;
  forget_asynchronous_work(thread_count);
  block_meeting = {};
  static_used = 0;
  int warps = thread_count / 32;
  for (running = thread_count; running && !failure;) {
    bool any = false;
    for (int warp = 0; warp < warps; warp++) any |= run_warp(backwards ? warps - 1 - warp : warp, backwards);
    if (!any && !failure) failure = "its threads wait for one another for ever";
  }
}

}  // namespace

void fail(const char* problem) {
  failure = problem;
  _longjmp(scheduler, 1);
}

char* shared(uint address, uint bytes) {
  if (address % bytes) fail("an address in shared memory is not aligned");
  // A kernel reserves a kilobyte more than it may use, to align its start.
  if (address < SHARED_START || address + bytes > dynamic_size) fail("an address is outside shared memory");
  return dynamic_memory + address;
}

void* static_shared(uint number, uint bytes) {
  if (number >= MOST_ARRAYS) fail("it has too many shared arrays");
  if (!arrays[number]) {
    arrays[number] = static_memory + static_used;
    static_used += (bytes + 63) / 64 * 64;
    if (static_used > static_room) fail("its shared arrays are too large");
  }
  return arrays[number];
}

void let_others_run() {
  if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void resumed() { progressed = true; }
void __syncthreads() { meet(block_meeting, thread_count); }
void sync_warp() { meet(warp_meetings[threadIdx.x / 32], 32); }

void gather_lanes(const uint* own, int count, uint* all) {
  uint* words = offered[threadIdx.x / 32 * 32];
  memcpy(words + threadIdx.x % 32 * count, own, 4 * count);
  sync_warp();
  memcpy(all, words, 32 * 4 * count);
  sync_warp();
}

// What went wrong, or null. `limit` is the card's, for both kinds of shared memory together.
extern "C" const char* launch(
    void (*function)(void**), void** given, int blocks, int size, uint dynamic, uint limit) {
  if (size > MOST_THREADS || size % 32) return "no card has blocks of that size";
  if (dynamic > limit || dynamic > DYNAMIC_BYTES) return "it asks for too much shared memory";
  static_room = limit - dynamic < STATIC_BYTES ? limit - dynamic : STATIC_BYTES;
  kernel = function, arguments = given, thread_count = size, dynamic_size = dynamic, failure = nullptr;
  for (int block = 0; block < blocks && !failure; block++) run_block((blockIdx.x = block) % 2);
  return failure;
}
