// Half types, matrix instructions and asynchronous copies.
//
// Asynchronous work takes effect as late as it may, when it is awaited, and a copy spoils its target as soon
// as it starts. So a missing wait shows as a wrong number.
#include "instructions.h"

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <vector>

namespace {

using Jobs = std::vector<std::function<void()>>;

struct Groups {
  Jobs open;
  std::deque<Jobs> committed;

  void commit() { committed.emplace_back().swap(open); }

  void finish(size_t pending) {
    for (; committed.size() > pending; committed.pop_front())
      for (auto& job : committed.front()) job();
  }
};

struct Barrier {
  int count, missing, bytes, parity;
  Jobs boxes;

  void advance() {
    if (!missing && !bytes) missing = count, parity ^= 1;
  }
};

std::vector<Groups> copies, products;
std::map<uint, Barrier> barriers;

Barrier& barrier_at(uint address) {
  if (!barriers.count(address)) fail("a barrier is used before it is set up");
  return barriers[address];
}

uint swizzled(uint address) { return address ^ (address >> 7 & 7) << 4; }
int terms_of(Format format) { return format == tf32 ? 8 : 16; }

const std::vector<float> FLOAT16 = [] {
  std::vector<float> values;
  for (int bits = 0; bits < 1 << 16; bits++) {
    int exponent = bits >> 10 & 31, digits = bits & 1023;
    float size = ldexpf(exponent ? digits + 1024 : 2 * digits, exponent - 25);
    values.push_back((bits >> 15 ? -1 : 1) * (exponent < 31 ? size : digits ? NAN : INFINITY));
  }
  return values;
}();

using Terms = std::array<float, 16>;

// A row of mma's left operand, or a column of its right one. Four lanes hold it, in two words each.
Terms from_lanes(Format format, const uint* lanes, int count, int word, int gap) {
  Terms terms = {};
  for (int k = 0; k < 8; k++) {
    uint bits = lanes[k % 4 * count + word + k / 4 * gap];
    if (format == tf32) terms[k] = widen(tf32, bits);
    else terms[2 * k] = widen(format, bits & 0xffff), terms[2 * k + 1] = widen(format, bits >> 16);
  }
  return terms;
}

Terms from_shared(Format format, Operand operand, int row) {
  uint start = (operand.descriptor & 0x3fff) << 4, between = (operand.descriptor >> 16 & 0x3fff) << 4;
  uint size = format == tf32 ? 4 : 2, step = operand.is_turned ? 128 : size;
  start += operand.is_turned ? row / 64 * between + row % 64 * size : row * 128;
  Terms terms = {};
  for (int k = 0; k < terms_of(format); k++) {
    const char* at = shared(swizzled(start + k * step), size);
    terms[k] = widen(format, format == tf32 ? *(const uint*)at : *(const ushort*)at);
  }
  return terms;
}

float dot(const Terms& a, const Terms& b) {
  float sum = 0;
  for (int k = 0; k < 16; k++) sum += a[k] * b[k];
  return sum;
}

}  // namespace

void forget_asynchronous_work(int threads) {
  copies.assign(threads, {});
  products.assign(threads, {});
  barriers.clear();
}

float widen(Format format, uint bits) {
  if (format == float16) return FLOAT16[bits & 0xffff];
  return __uint_as_float(format == tf32 ? bits & ~0x1fff : bits << 16);
}

uint narrow(Format format, float x) {
  uint bits = __float_as_uint(x), sign = bits >> 16 & 0x8000;
  if (x != x) return 0x7fff;
  if (format == bfloat16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (fabsf(x) >= 65520) return sign | 0x7c00;
  int exponent = max((int)(bits >> 23 & 255) - 127, -14);
  return sign | (((exponent + 14) << 10) + (uint)nearbyintf(ldexpf(fabsf(x), 10 - exponent)));
}

void load_matrices(Order order, uint* to, uint from) {
  uint rows[32], group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  gather_lanes(&from, 1, rows);
  for (int matrix = 0; matrix < 4; matrix++) {
    auto half = [&](int i) -> uint {
      uint row = order == turned ? pair + i : group, column = order == turned ? group : pair + i;
      return ((const ushort*)shared(rows[8 * matrix + row], 16))[column];
    };
    to[matrix] = half(0) | half(1) << 16;
  }
  sync_warp();
}

void ptx_store_matrices(uint to, uint a, uint b, uint c, uint d) {
  uint rows[32], words[] = {a, b, c, d}, lane = threadIdx.x % 32;
  gather_lanes(&to, 1, rows);
  for (int matrix = 0; matrix < 4; matrix++)
    ((uint*)shared(rows[8 * matrix + lane / 4], 16))[lane % 4] = words[matrix];
}

void start_copy(uint to, int size, const void* from, int bytes) {
  if (bytes && (size_t)from % size) fail("a copy's source is not aligned");
  char* target = shared(to, size);
  memset(target, 0xff, size);
  copies[threadIdx.x].open.push_back([=] { memcpy(memset(target, 0, size), from, bytes); });
}

void ptx_commit_copies() { copies[threadIdx.x].commit(); }
void await_copies(int pending) { copies[threadIdx.x].finish(pending); }

void ptx_init_barrier(uint address, int count) {
  shared(address, 8);
  barriers[address] = {count, count};
}

void ptx_expect_bytes(uint address, int bytes) {
  Barrier& barrier = barrier_at(address);
  if (!barrier.missing--) fail("too many threads arrive at a barrier");
  barrier.bytes += bytes;
  barrier.advance();
}

void ptx_await_phase(uint address, int parity) {
  for (Barrier& barrier = barrier_at(address); barrier.parity == parity;) {
    for (auto& box : barrier.boxes) box();
    barrier.boxes.clear();
    if (barrier.parity == parity) let_others_run();
  }
  resumed();
}

void start_box(uint to, const CUtensorMap& map, uint address, Corner corner) {
  if (to % 128 || (size_t)map.start % 16) fail("a box is not aligned");
  int count = map.box[0] * map.box[1] * map.box[2] * map.box[3] * map.box[4];
  for (int n = 0; n < count; n++) memset(shared(swizzled(to + 2 * n), 2), 0xff, 2);
  Barrier& barrier = barrier_at(address);
  barrier.boxes.push_back([=, &barrier] {
    for (int n = 0; n < count; n++) {
      const char* from = map.start;
      bool is_inside = true;
      for (long axis = 0, rest = n; axis < 5; rest /= map.box[axis++]) {
        long at = corner.at[axis] + rest % map.box[axis];
        is_inside &= 0 <= at && at < map.shape[axis];
        from += at * map.strides[axis];
      }
      *(ushort*)shared(swizzled(to + 2 * n), 2) = is_inside ? *(const ushort*)from : 0;
    }
    barrier.bytes -= 2 * count;
    barrier.advance();
  });
}

void mma(Format format, float* sums, const uint* operands) {
  uint all[32 * 6], lane = threadIdx.x % 32;
  gather_lanes(operands, 6, all);
  Terms rows[2], columns[2];
  for (int i = 0; i < 2; i++) {
    rows[i] = from_lanes(format, all + lane / 4 * 4 * 6, 6, i, 2);
    columns[i] = from_lanes(format, all + (lane % 4 * 2 + i) * 4 * 6, 6, 4, 1);
  }
  for (int i = 0; i < 4; i++) sums[i] += dot(rows[i / 2], columns[i % 2]);
}

void start_product(Format format, int width, float* sums, Operand a, Operand b, bool adds) {
  uint all[32 * 4], lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
  std::array<Terms, 2> rows = {};
  if (a.registers) {
    gather_lanes(a.registers, 4, all);
    for (int i = 0; i < 2; i++) rows[i] = from_lanes(format, all + lane / 4 * 4 * 4, 4, i, 2);
  }
  products[threadIdx.x].open.push_back([=]() mutable {
    for (int i = 0; i < 2 && !a.registers; i++) rows[i] = from_shared(format, a, row + 8 * i);
    for (int n = 0; n < width / 4; n++) {
      Terms column = from_shared(format, b, n / 2 * 8 + lane % 4 * 2 + n % 2);
      for (int i = 0; i < 2; i++) {
        float& sum = sums[n / 2 * 4 + 2 * i + n % 2];
        sum = (adds ? sum : 0) + dot(rows[i], column);
      }
    }
  });
}

void ptx_commit_products() { products[threadIdx.x].commit(); }

void await_products(int pending) {
  products[threadIdx.x].finish(pending);
  sync_warp();
}
