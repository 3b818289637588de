// Runs a grid on one core, a block at a time.
//
// Each thread is a fiber that runs alone until it must wait, and each warp runs alone up to the
// block's next barrier. The order keeps changing, so a missing barrier gives wrong results.

#include <ucontext.h>

#include <cfenv>
#include <cstring>
#include <utility>

#include "runtime.h"

Running running;

enum State { READY, WAITS_FOR_WARP, WAITS_FOR_BLOCK, ENDED };

using Place = void* [5];  // What __builtin_setjmp fills.

struct Thread {
  Place place;
  Dim index;
  State state;
  u32 barrier;  // If it waits for the block.
  u32 members;  // The lanes that it waits for. After the wait, the lanes that took part.
  u64 value;    // The value that it passed to either kind of wait.
};

constexpr size_t STACK_BYTES = (64 << 10) + 64;  // The odd size spreads stacks over the cache.
alignas(64) static char stacks[BLOCK_THREADS][STACK_BYTES];
static Thread threads[BLOCK_THREADS];
static u32 fiber_count;
static Place scheduler;

static const Kernel* kernel;
static Thread* current;
static std::vector<u8> local_memory;
static u64 exchanged[WARP];
static u32 block_votes;
static Error kernel_fault;

// Fibers. swapcontext makes a system call at each switch, so a context only starts a fiber, and
// switches use setjmp and longjmp.

[[gnu::noinline, noreturn]] static void jump_to(Place place) { __builtin_longjmp(place, 1); }

[[gnu::noinline]] static void switch_from(Place from, Place to) {
  if (!__builtin_setjmp(from)) jump_to(to);
}

static void pause_as(State state) {
  current->state = state;
  switch_from(current->place, scheduler);
}

static void fiber_main() {
  while (true) {
    pause_as(ENDED);
    kernel->run_thread();
  }
}

[[gnu::noinline]] static void start_fiber(u32 number) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[number], .ss_size = STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  current = &threads[number];
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// What a kernel's thread calls

void fault(Error failure) {
  kernel_fault = std::move(failure);
  jump_to(scheduler);
}

void trap() { fault({cudaErrorLaunchFailure, "the kernel trapped"}); }
void stop_endless_loop() { fault({cudaErrorLaunchTimeout, "the kernel is in an endless loop"}); }

u32 wait_for_block(u32 barrier, bool vote) {
  current->barrier = barrier;
  current->value = vote;
  pause_as(WAITS_FOR_BLOCK);
  return block_votes;
}

Exchange exchange(u64 value, u32 members) {
  if (!(members >> running.lane & 1))
    fault({cudaErrorIllegalInstruction, "a lane is missing from its own mask"});
  current->members = members;
  current->value = value;
  pause_as(WAITS_FOR_WARP);
  return {current->members, exchanged};
}

Rounding::Rounding(Direction direction) {
  constexpr int modes[] = {FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  fesetround(modes[direction]);
}

Rounding::~Rounding() { fesetround(FE_TONEAREST); }

// Scheduling

// Calls `visit` with each number below `count`. Successive rounds go forwards, backwards and
// scattered. 7919 is a prime, so that stride reaches every number.
template <class Visit>
static void in_order_of_round(u32 round, u32 count, Visit visit) {
  const u32 strides[] = {1, count - 1, 7919 % count}, stride = strides[round % 3];
  for (u32 turn = 0, number = round % count; turn < count; turn++) {
    visit(number);
    number += stride;
    if (number >= count) number -= count;
  }
}

static void resume(u32 number) {
  current = &threads[number];
  running.thread_index = current->index;
  running.warp = number / WARP;
  running.lane = number % WARP;
  open_window(LOCAL, local_memory.data() + number * kernel->local_bytes, kernel->local_bytes);
  switch_from(scheduler, current->place);
  if (kernel_fault.status) throw std::exchange(kernel_fault, {});
}

// Frees a group of lanes whose members have all arrived. False if no lane waits for the warp.
static bool release_lanes(Thread* lanes, u32 count) {
  u32 alive = 0, waiting = 0;
  for (u32 lane = 0; lane < count; lane++) {
    alive |= u32(lanes[lane].state != ENDED) << lane;
    waiting |= u32(lanes[lane].state == WAITS_FOR_WARP) << lane;
  }
  for (u32 first = 0; first < count; first++) {
    if (!(waiting >> first & 1)) continue;
    const u32 members = lanes[first].members;
    u32 arrived = 0;
    for (u32 lane = 0; lane < count; lane++)
      arrived |= u32(waiting >> lane & 1 && lanes[lane].members == members) << lane;
    if (arrived != (members & alive)) continue;
    for (u32 lane = 0; lane < count; lane++) {
      if (!(arrived >> lane & 1)) continue;
      exchanged[lane] = lanes[lane].value;
      lanes[lane].members = arrived;
      lanes[lane].state = READY;
    }
    return true;
  }
  require(!waiting, cudaErrorLaunchFailure, "lanes wait for others that never come");
  return false;
}

static void run_warp(u32 round, u32 first, u32 count) {
  do {
    in_order_of_round(round++, count, [&](u32 lane) {
      if (threads[first + lane].state == READY) resume(first + lane);
    });
  } while (release_lanes(threads + first, count));
}

// Frees the threads at the barrier. False if all have ended.
static bool release_block(u32 count) {
  const bool ended = threads[0].state == ENDED;
  block_votes = 0;
  for (Thread* thread = threads; thread < threads + count; thread++) {
    require((thread->state == ENDED) == ended, cudaErrorLaunchFailure,
            "some threads ended while others wait at a barrier");
    if (ended) continue;
    require(thread->barrier == threads[0].barrier, cudaErrorLaunchFailure,
            "threads met different barriers");
    block_votes += thread->value;
    thread->state = READY;
  }
  return !ended;
}

static void run_block(u32 round, u32 count) {
  const Dim size = running.block_size;
  for (u32 n = 0; n < count; n++) {
    threads[n].index = {n % size.x, n / size.x % size.y, n / size.x / size.y};
    threads[n].state = READY;
  }
  local_memory.assign(count * kernel->local_bytes + 1, u8(POISON));
  running.instruction_limit = running.instructions + block_instructions;
  do {
    in_order_of_round(++round, (count + WARP - 1) / WARP, [&](u32 warp) {
      run_warp(round, warp * WARP, std::min(WARP, count - warp * WARP));
    });
  } while (release_block(count));
}

void run_grid(Launch& launch) {
  const Dim grid = launch.grid_size, block = launch.block_size;
  const u32 thread_count = block.x * block.y * block.z;
  kernel = launch.kernel;
  running.gpu = launch.gpu;
  running.grid_size = grid;
  running.block_size = block;
  running.dynamic_shared_bytes = launch.dynamic_shared_bytes;
  const u32 shared_bytes = kernel->shared_bytes + launch.dynamic_shared_bytes;
  std::vector<u8> shared_memory(shared_bytes + 1);
  open_window(SHARED, shared_memory.data(), shared_bytes);
  open_window(PARAMETERS, launch.parameters.data(), kernel->parameter_bytes);
  open_window(CONSTANTS, kernel->constants, kernel->constant_bytes);
  while (fiber_count < thread_count) start_fiber(fiber_count++);
  try {
    // Backwards, because a kernel must not count on the order of its blocks.
    for (u64 n = u64(grid.x) * grid.y * grid.z; n-- > 0;) {
      running.block_index = {u32(n % grid.x), u32(n / grid.x % grid.y), u32(n / grid.x / grid.y)};
      memset(shared_memory.data(), u8(POISON), shared_bytes);
      run_block(n, thread_count);
    }
  } catch (const Error&) {
    fiber_count = 0;  // The fibers are in the middle of the kernel, so all must start afresh.
    throw;
  }
}
