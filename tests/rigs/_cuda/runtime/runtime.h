// What the runtime's files share. They define CUDA's own functions, so NVIDIA's headers check
// their signatures.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "kernel.h"

// errors.cpp

// The runtime and the driver give the same numbers to the statuses used here.
struct Error {
  cudaError_t status = cudaSuccess;
  std::string reason;
};

[[gnu::format(printf, 2, 3)]] Error error(cudaError_t status, const char* format, ...);
void require(bool condition, cudaError_t status, const char* reason);

// Keeps the reason for the message of this status, and returns the status.
extern "C" int explain(int status, const char* reason);

inline std::mutex one_call_at_a_time;

// Runs the body of a CUDA call, and turns an Error that it throws into a status.
template <class Status = cudaError_t, class Body>
Status call(Body body) {
  const std::lock_guard lock(one_call_at_a_time);
  try {
    body();
    return Status(cudaSuccess);
  } catch (const Error& failure) {
    return Status(explain(failure.status, failure.reason.c_str()));
  }
}

// devices.cpp

constexpr int MAX_GPUS = 16;
constexpr u32 BLOCK_THREADS = 1024, PROCESSOR_BLOCKS = 32, DEFAULT_SHARED_BYTES = 48 << 10;

// What a test may change, by these names. The first four are an H100's.
extern "C" {
inline u64 processor_threads = 2048;
inline u64 processor_shared_bytes = 228 << 10;
inline u64 block_shared_bytes = 227 << 10;
inline u64 reserved_shared_bytes = 1 << 10;
inline u64 processors = 2;
inline u64 gpu_bytes = u64(2) << 30;
// A block that runs more is taken to be in an endless loop, which no Python timeout could stop.
inline u64 block_instructions = u64(1) << 32;
}

inline thread_local int current_gpu = 0;

// memory.cpp

void open_window(Window window, u8* bytes, u32 size);

// streams.cpp

// The work runs when something waits for it. It may throw an Error, which that wait reports.
void enqueue(cudaStream_t stream, std::function<void()> work);
void wait_for(cudaStream_t stream);
void finish_gpu(int gpu);
int gpu_of(cudaStream_t stream);

// scheduler.cpp

struct Launch {
  const Kernel* kernel;
  int gpu;
  Dim grid_size, block_size;
  u32 dynamic_shared_bytes;
  std::vector<u8> parameters;
};

// Throws an Error if the kernel faults.
void run_grid(Launch& launch);

// Ends the running kernel, from within one of its threads.
[[noreturn]] void fault(Error failure);
