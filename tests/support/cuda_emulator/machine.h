// One multiprocessor, as the instructions see it.
#pragma once

typedef unsigned int uint;
typedef unsigned short ushort;

struct Coordinate { uint x; };
extern Coordinate threadIdx, blockIdx;

// Ends the launch, which reports this.
[[noreturn]] void fail(const char* problem);

// The bytes behind an address in dynamic shared memory, once they are known to be aligned and in bounds.
constexpr uint SHARED_START = 1024;
char* shared(uint address, uint bytes);
void* static_shared(uint number, uint bytes);

// Lets the block's other threads run. A thread calls `resumed` once what it waited for has come.
void let_others_run();
void resumed();

void __syncthreads();
void sync_warp();

// Every lane gives `count` words and gets those of all 32, lane after lane.
void gather_lanes(const uint* own, int count, uint* all);
