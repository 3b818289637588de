// What a translated kernel and the runtime know of each other. It includes no standard header,
// because every kernel would pay to compile it.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using s8 = signed char;
using s16 = short;
using s32 = int;
using s64 = long long;
using s128 = __int128;
using f32 = float;
using f64 = double;
using pred = bool;

#define INLINE inline __attribute__((always_inline))

constexpr u64 POISON = 0xdbdbdbdbdbdbdbdb;
constexpr u32 WARP = 32;

struct Parameter { u32 offset, size; };

struct Kernel {
  void (*run_thread)();
  const Parameter* parameters;  // The list ends with one of size 0.
  u8* constants;
  u32 constant_bytes, parameter_bytes, shared_bytes, local_bytes, max_threads;
};

struct Dim { u32 x, y, z; };

// One thread of one kernel runs at a time.
struct Running {
  Dim thread_index, block_size, block_index, grid_size;
  u32 warp, lane, dynamic_shared_bytes;
  int gpu;
  u64 instructions;  // Counted over all kernels, since the process began.
  u64 instruction_limit;
};
extern Running running;

// The upper half of an address names a region, and the lower half is an offset. Each allocation is
// a region, and so is each of these windows. The host cannot read such an address.
enum Window : u32 { SHARED, LOCAL, PARAMETERS, CONSTANTS, WINDOW_COUNT };
constexpr u32 FIRST_REGION = 1 << 28;
INLINE u64 address_of(u32 region) { return u64(FIRST_REGION + region) << 32; }

// Where the host keeps `size` bytes. The kernel faults if they are out of bounds or misaligned.
u8* locate(u64 address, u32 size);
u8* locate_in(Window window, u32 offset, u32 size);

[[noreturn]] void trap();
[[noreturn]] void stop_endless_loop();

// Waits for every thread of the block, and counts their votes.
u32 wait_for_block(u32 barrier, bool vote);

struct Exchange {
  u32 lanes;          // Those that took part. A member that has ended does not.
  const u64* values;  // By lane.
};

// Waits for the lanes in `members`, and gives the value that each brought.
Exchange exchange(u64 value, u32 members);

enum Direction { TOWARD_ZERO, DOWNWARD, UPWARD };

// Sets how floats are rounded while it lives.
struct Rounding {
  explicit Rounding(Direction direction);
  ~Rounding();
};
