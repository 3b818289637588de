// Allocations, copies, and the check of each access that a kernel makes.

#include <cstdlib>
#include <cstring>
#include <map>

#include "runtime.h"

struct Region {
  u8* bytes;
  u32 size;
  int gpu;
};

constexpr u32 REGION_COUNT = 1 << 16;
static Region regions[REGION_COUNT];
static size_t used_bytes[MAX_GPUS];
static std::map<u64, size_t, std::greater<>> pinned_sizes;  // By address.

static u8* poisoned(size_t size) {
  void* bytes;
  require(!posix_memalign(&bytes, 256, size), cudaErrorMemoryAllocation, "out of memory");
  return (u8*)memset(bytes, u8(POISON), size);
}

// Null for an address of the host.
static Region* region_at(u64 address) {
  const u32 number = u32(address >> 32) - FIRST_REGION;
  return number < REGION_COUNT ? &regions[number] : nullptr;
}

static bool holds(const Region& region, u32 offset, size_t size) {
  return offset + size <= region.size;
}

static bool is_pinned(u64 address, size_t size) {
  const auto below = pinned_sizes.lower_bound(address);
  return below != pinned_sizes.end() && address - below->first < below->second &&
         address - below->first + size <= below->second;
}

// A kernel's accesses

void open_window(Window window, u8* bytes, u32 size) {
  regions[window] = {bytes, size, running.gpu};
}

[[noreturn, gnu::noinline]] static void refuse(u64 address, u32 size) {
  const char* names[] = {"shared memory", "local memory", "parameters", "constants", "allocation"};
  const Region* region = region_at(address);
  if (!region || !region->bytes)
    fault(error(cudaErrorIllegalAddress, "nothing is allocated at %#llx", address));
  if (region->gpu != running.gpu)
    fault(error(cudaErrorIllegalAddress, "GPU %d used memory of GPU %d", running.gpu, region->gpu));
  const bool inside = holds(*region, address, size);
  fault(error(inside ? cudaErrorMisalignedAddress : cudaErrorIllegalAddress,
              "%s access to %u bytes at offset %u of the %s of %u bytes",
              inside ? "misaligned" : "out-of-bounds", size, u32(address),
              names[std::min<size_t>(region - regions, WINDOW_COUNT)], region->size));
}

u8* locate_in(Window window, u32 offset, u32 size) {
  const Region& region = regions[window];
  if (!holds(region, offset, size) || offset & (size - 1))
    refuse(address_of(window) + offset, size);
  return region.bytes + offset;
}

u8* locate(u64 address, u32 size) {
  const Region* region = region_at(address);
  const bool allowed = region ? region->gpu == running.gpu && holds(*region, address, size)
                              : is_pinned(address, size);
  if (!allowed || address & (size - 1)) refuse(address, size);
  return region ? region->bytes + u32(address) : (u8*)address;
}

// Allocations

static void* allocate(size_t size, int gpu) {
  // Numbers are reused as late as possible, so that a use after a free finds nothing.
  static u32 number = 0;
  if (used_bytes[gpu] + size > gpu_bytes) finish_gpu(gpu);  // Frees may be queued.
  require(used_bytes[gpu] + size <= gpu_bytes, cudaErrorMemoryAllocation, "out of memory");
  for (u32 tries = 0; number < WINDOW_COUNT || regions[number].bytes; tries++) {
    require(tries < REGION_COUNT, cudaErrorMemoryAllocation, "too many allocations");
    number = (number + 1) % REGION_COUNT;
  }
  regions[number] = {poisoned(size), u32(size), gpu};
  used_bytes[gpu] += size;
  void* const pointer = (void*)address_of(number);
  number = (number + 1) % REGION_COUNT;
  return pointer;
}

static Region& allocation_at(const void* pointer) {
  Region* region = region_at(u64(pointer));
  require(region && region->bytes, cudaErrorInvalidValue, "the pointer is to no GPU's memory");
  return *region;
}

static void release(Region& region) {
  used_bytes[region.gpu] -= region.size;
  free(region.bytes);
  region = {};
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return call([&] { *pointer = allocate(size, current_gpu); });
}

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t stream) {
  return call([&] { *pointer = allocate(size, gpu_of(stream)); });
}

cudaError_t cudaFree(void* pointer) {
  return call([&] {
    if (!pointer) return;
    finish_gpu(allocation_at(pointer).gpu);
    release(allocation_at(pointer));
  });
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  // When CuPy frees on the null stream, it means the null stream of the GPU that holds the memory,
  // even if another GPU is current.
  const int callers_gpu = current_gpu;
  const cudaError_t status = call([&] {
    current_gpu = allocation_at(pointer).gpu;
    enqueue(stream, [pointer] { release(allocation_at(pointer)); });
  });
  current_gpu = callers_gpu;
  return status;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return call([&] {
    *pointer = poisoned(size);
    pinned_sizes[u64(*pointer)] = size;
  });
}

cudaError_t cudaFreeHost(void* pointer) {
  return call([&] {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++) finish_gpu(gpu);
    require(pinned_sizes.erase(u64(pointer)), cudaErrorInvalidValue, "the memory is not pinned");
    free(pointer);
  });
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return call([&] {
    *free_bytes = gpu_bytes - std::min<u64>(used_bytes[current_gpu], gpu_bytes);
    *total_bytes = gpu_bytes;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return call([&] {
    *attributes = {};
    if (region_at(u64(pointer))) {
      attributes->type = cudaMemoryTypeDevice;
      attributes->device = allocation_at(pointer).gpu;
      attributes->devicePointer = (void*)pointer;
    } else if (is_pinned(u64(pointer), 1)) {
      attributes->type = cudaMemoryTypeHost;
      attributes->devicePointer = attributes->hostPointer = (void*)pointer;
    }
  });
}

// Copies. As in CUDA, they may cross GPUs that have no peer access.

static u8* host_view(const void* pointer, size_t size) {
  if (!region_at(u64(pointer))) return (u8*)pointer;
  const Region& region = allocation_at(pointer);
  require(holds(region, u64(pointer), size), cudaErrorInvalidValue, "a copy passes an allocation");
  return region.bytes + u32(u64(pointer));
}

static bool is_pageable(const void* pointer, size_t size) {
  return !region_at(u64(pointer)) && !is_pinned(u64(pointer), size);
}

// CUDA is done with pageable memory when the call returns, and with other memory only later.
static void copy(void* target, const void* source, size_t size, cudaStream_t stream) {
  if (!size) return;
  host_view(target, size);
  const u8* const bytes = host_view(source, size);
  if (is_pageable(source, size)) {
    enqueue(stream, [=, staged = std::vector(bytes, bytes + size)] {
      memcpy(host_view(target, size), staged.data(), size);
    });
  } else {
    enqueue(stream, [=] { memmove(host_view(target, size), host_view(source, size), size); });
  }
  if (is_pageable(target, size)) wait_for(stream);
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return call([&] { copy(target, source, size, stream); });
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind) {
  return call([&] {
    copy(target, source, size, nullptr);
    wait_for(nullptr);
  });
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpyPeer(void* target, int, const void* source, int, size_t size) {
  return cudaMemcpy(target, source, size, cudaMemcpyDefault);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  return call([&] {
    if (size) enqueue(stream, [=] { memset(host_view(target, size), value, size); });
  });
}

cudaError_t cudaMemset(void* target, int value, size_t size) {
  return cudaMemsetAsync(target, value, size, nullptr);
}
