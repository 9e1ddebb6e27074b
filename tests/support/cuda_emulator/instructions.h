// What gradkiln's kernels call in place of PTX. A name's variants, after `__`, become template arguments.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "machine.h"

#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __expf expf
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN

enum Format { bfloat16, float16, tf32, float32, uint32 };
enum Order { plain, turned };
enum Step { first, next, weighted };

typedef unsigned long long Stamp;
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { uint x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) uint2 { uint x, y; };
// Sizes count halves and strides bytes, with the innermost axis first.
struct CUtensorMap { const char* start; long shape[5], strides[5], box[5]; };

template <class T> T aligned(void* given) {
  if ((size_t)given % alignof(decltype(*T()))) fail("an operand is not aligned");
  return (T)given;
}

inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint4 make_uint4(uint x, uint y, uint z, uint w) { return {x, y, z, w}; }
inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
inline uint2 make_uint2(uint x, uint y) { return {x, y}; }
template <class T> T min(T a, T b) { return a < b || b != b ? a : b; }
template <class T> T max(T a, T b) { return a > b || b != b ? a : b; }

inline float __uint_as_float(uint bits) { float x; memcpy(&x, &bits, 4); return x; }
inline uint __float_as_uint(float x) { uint bits; memcpy(&bits, &x, 4); return bits; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float exp2_or_zero(float x) { return x < -126 ? 0 : exp2f(x); }
inline float ptx_fast_reciprocal(float x) { return 1 / x; }
inline float ptx_fast_exp2(float x) { return exp2_or_zero(x); }

uint narrow(Format format, float x);
float widen(Format format, uint bits);
inline uint narrow_bfloat16(float x) { return narrow(bfloat16, x); }
inline uint narrow_float16(float x) { return narrow(float16, x); }
inline float widen_bfloat16(uint bits) { return widen(bfloat16, bits); }
inline float widen_float16(uint bits) { return widen(float16, bits); }
template <Format F> uint ptx_pack(float low, float high) { return narrow(F, low) | narrow(F, high) << 16; }

// These only order or speed up a real card.
inline void await_inputs(Stamp*, bool) {}
inline void stamp_end(Stamp*) {}
inline void ptx_release_dependents() {}
inline void ptx_publish_tiles() {}
inline void ptx_publish_barriers() {}
inline void ptx_begin_products() {}
inline void ptx_prefetch_map(unsigned long long) {}
inline void ptx_prefetch_line(const void*) {}
inline void ptx_pin(float*) {}
template <Format, int> void ptx_settle(void*) {}

inline int ptx_warp_number() { return threadIdx.x / 32; }
inline void ptx_sync_warp() { sync_warp(); }
inline int ptx_is_elected() { sync_warp(); return threadIdx.x % 32 == 0; }
template <class T> T __shfl_xor_sync(uint, T x, int flip) {
  T all[32];
  gather_lanes((uint*)&x, 1, (uint*)all);
  return all[threadIdx.x % 32 ^ flip];
}
inline float ptx_level_of_lane(float own, int code) {
  float all[32];
  gather_lanes((uint*)&own, 1, (uint*)all);
  return all[threadIdx.x & 16 | code & 15];
}
inline float ptx_int8_level(int word, int byte) { return (word >> 8 * byte & 255) - 128; }
inline float ptx_from_lane(float x, int flip) { return __shfl_xor_sync(~0u, x, flip); }

inline uint ptx_shared_start() { return SHARED_START; }
inline void ptx_store_single(uint to, float x) { *(float*)shared(to, 4) = x; }
inline void ptx_store_pair(uint to, float a, float b) { float x[] = {a, b}; memcpy(shared(to, 8), x, 8); }
inline void ptx_store_chunk(uint to, uint a, uint b, uint c, uint d) {
  *(uint4*)shared(to, 16) = {a, b, c, d};
}
inline void ptx_load_quad(float* to, uint from) { memcpy(to, shared(from, 16), 16); }
template <int N> void ptx_load_words(uint* to, uint from) { memcpy(to, shared(from, 4 * N), 4 * N); }
inline uint ptx_count_up(uint counter, uint last) {
  uint &count = *(uint*)shared(counter, 4), before = count;
  count = before >= last ? 0 : before + 1;
  return before;
}

void load_matrices(Order order, uint* to, uint from);
template <Order O> void ptx_load_matrices(uint* to, uint from) { load_matrices(O, to, from); }
void ptx_store_matrices(uint to, uint a, uint b, uint c, uint d);

void start_copy(uint to, int size, const void* from, int bytes);
void await_copies(int pending);
void ptx_commit_copies();
inline void ptx_copy_async(uint to, const void* from, int bytes) { start_copy(to, 16, from, bytes); }
inline void ptx_copy_cached(uint to, const void* from, int bytes) { start_copy(to, 16, from, bytes); }
inline void ptx_copy_half_chunk(uint to, const void* from) { start_copy(to, 8, from, 8); }
template <int N> void ptx_await_copies() { await_copies(N); }

void ptx_init_barrier(uint barrier, int count);
void ptx_expect_bytes(uint barrier, int bytes);
void ptx_await_phase(uint barrier, int parity);
inline void ptx_arrive(uint barrier) { ptx_expect_bytes(barrier, 0); }
struct Corner { int at[5]; };
void start_box(uint to, const CUtensorMap& map, uint barrier, Corner corner);
template <int, class... At> void ptx_copy_box(uint to, unsigned long long map, uint barrier, At... at) {
  start_box(to, *(const CUtensorMap*)map, barrier, {{at...}});
}

void mma(Format format, float* sums, const uint* operands);
template <Format F> void ptx_mma(float* sums, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) {
  uint operands[] = {a0, a1, a2, a3, b0, b1};
  mma(F, sums, operands);
}

// An operand of wgmma: in shared memory, or else in four `registers` of each lane.
struct Operand { uint descriptor; bool is_turned; const uint* registers; };
void start_product(Format format, int width, float* sums, Operand a, Operand b, bool adds);
void await_products(int pending);
void ptx_commit_products();
template <int N> void ptx_await_products() { await_products(N); }
template <Format F, int N, bool A, bool B> void ptx_wgmma(float* sums, uint a, uint b, int adds = 1) {
  start_product(F, N, sums, {a, A}, {b, B}, adds);
}
template <Format F, int N, Step S> void ptx_group_product(float* sums, uint b, uint a) {
  start_product(F, N, sums, {a}, {b}, S == next);
}
template <Format F, int N, Step>
void ptx_group_product(float* sums, uint b, uint a0, uint a1, uint a2, uint a3) {
  uint registers[] = {a0, a1, a2, a3};
  start_product(F, N, sums, {0, false, registers}, {b, true}, true);
}
