// Modules, their kernels, and the checks that the driver makes at a launch.

#include <cstring>
#include <map>

#include "runtime.h"

struct CUfunc_st {
  const Kernel* kernel;
  int gpu;
  u32 max_dynamic_shared_bytes;
};

struct CUmod_st {
  std::string ptx;
  int gpu;
  std::map<std::string, CUfunc_st> functions;
};

extern "C" {
// plug.py sets this to a function that translates, compiles and loads one kernel.
CUresult (*load_kernel)(const Kernel** kernel, const char* ptx, const char* name);
u64 launch_count;
}

CUresult cuModuleLoadData(CUmodule* module, const void* ptx) {
  return call<CUresult>([&] { *module = new CUmod_st{(const char*)ptx, current_gpu}; });
}

CUresult cuModuleUnload(CUmodule module) {
  return call<CUresult>([&] { delete module; });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  // Outside the lock, because a thread that holds Python's lock may be waiting for ours.
  const Kernel* kernel = nullptr;
  if (const CUresult status = load_kernel(&kernel, module->ptx.c_str(), name)) return status;
  return call<CUresult>([&] {
    require(kernel, cudaErrorUnknown, "loading the kernel was interrupted");
    require(kernel->shared_bytes <= DEFAULT_SHARED_BYTES, cudaErrorInvalidPtx,
            "the kernel has too much static shared memory");
    const CUfunc_st loaded = {kernel, module->gpu, DEFAULT_SHARED_BYTES - kernel->shared_bytes};
    *function = &module->functions.emplace(name, loaded).first->second;
  });
}

static int attribute_value(CUfunction function, CUfunction_attribute attribute) {
  const Kernel& kernel = *function->kernel;
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return kernel.max_threads;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return kernel.shared_bytes;
    case CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES: return kernel.constant_bytes;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: return kernel.local_bytes;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return function->max_dynamic_shared_bytes;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: return 32;  // PTX has no count. 32 never limit occupancy.
    case CU_FUNC_ATTRIBUTE_PTX_VERSION: case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return 90;
    default: return 0;
  }
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return call<CUresult>([&] { *value = attribute_value(function, attribute); });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return call<CUresult>([&] {
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return;
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, cudaErrorInvalidValue,
            "the attribute cannot be set");
    require(u32(value) <= block_shared_bytes - function->kernel->shared_bytes,
            cudaErrorInvalidValue, "the GPU has less shared memory");
    function->max_dynamic_shared_bytes = value;
  });
}

// 0 past the last parameter.
extern "C" u32 parameter_bytes(CUfunction function, u32 position) {
  return function->kernel->parameters[position].size;
}

static size_t rounded_up(size_t count, size_t step) { return (count + step - 1) / step * step; }

static u32 resident_blocks(CUfunction function, u32 threads, size_t dynamic_shared_bytes) {
  const Kernel& kernel = *function->kernel;
  require(threads, cudaErrorInvalidValue, "a block needs a thread");
  if (threads > kernel.max_threads || dynamic_shared_bytes > function->max_dynamic_shared_bytes)
    return 0;
  const size_t shared_bytes = kernel.shared_bytes + dynamic_shared_bytes + reserved_shared_bytes;
  const u32 by_memory = processor_shared_bytes / rounded_up(shared_bytes ? shared_bytes : 1, 128);
  const u32 by_threads = processor_threads / rounded_up(threads, WARP);
  return std::min(PROCESSOR_BLOCKS, std::min(by_memory, by_threads));
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     size_t shared_bytes) {
  return call<CUresult>([&] { *blocks = resident_blocks(function, threads, shared_bytes); });
}

CUresult cuOccupancyMaxPotentialBlockSize(int* grid_size, int* block_size, CUfunction function,
                                          CUoccupancyB2DSize bytes_for, size_t shared_bytes,
                                          int limit) {
  return call<CUresult>([&] {
    *grid_size = *block_size = 0;
    for (int threads = WARP; threads <= (limit ? limit : int(BLOCK_THREADS)); threads += WARP) {
      const size_t bytes = bytes_for ? bytes_for(threads) : shared_bytes;
      const int blocks = processors * resident_blocks(function, threads, bytes);
      if (blocks && blocks * threads >= *grid_size * *block_size)
        *grid_size = blocks, *block_size = threads;
    }
  });
}

static bool fits(Dim size, Dim most) {
  return size.x && size.y && size.z && size.x <= most.x && size.y <= most.y && size.z <= most.z;
}

CUresult cuLaunchKernel(CUfunction function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                        u32 block_y, u32 block_z, u32 shared_bytes, CUstream stream,
                        void** arguments, void**) {
  return call<CUresult>([&] {
    const Kernel& kernel = *function->kernel;
    const Dim grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
    require(function->gpu == current_gpu && gpu_of(stream) == current_gpu,
            cudaErrorInvalidResourceHandle, "the kernel or the stream is on another GPU");
    require(fits(grid, {0x7fffffff, 0xffff, 0xffff}), cudaErrorInvalidValue, "bad grid size");
    require(fits(block, {BLOCK_THREADS, BLOCK_THREADS, 64}) &&
                block.x * block.y * block.z <= kernel.max_threads,
            cudaErrorInvalidValue, "bad block size");
    require(shared_bytes <= function->max_dynamic_shared_bytes, cudaErrorInvalidValue,
            "the kernel is allowed less shared memory");

    Launch launch = {&kernel, current_gpu, grid, block, shared_bytes};
    launch.parameters.resize(kernel.parameter_bytes);
    for (const Parameter* parameter = kernel.parameters; parameter->size; parameter++)
      memcpy(&launch.parameters[parameter->offset], *arguments++, parameter->size);
    enqueue(stream, [launch]() mutable { run_grid(launch); });
    launch_count++;
  });
}
