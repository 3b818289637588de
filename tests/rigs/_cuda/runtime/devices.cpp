// One GPU for each entry of CUDA_VISIBLE_DEVICES, or two if it is not set. None has peer access.

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "runtime.h"

static std::vector<std::string> visible_gpus() {
  const char* variable = getenv("CUDA_VISIBLE_DEVICES");
  std::vector<std::string> names;
  for (const char* rest = variable ? variable : "0,1"; *rest && names.size() < MAX_GPUS;) {
    names.emplace_back(rest, strcspn(rest, ","));
    rest += names.back().size();
    rest += strspn(rest, ",");
  }
  return names;
}

static std::string visible_name(int gpu) {
  const auto names = visible_gpus();
  require(!names.empty(), cudaErrorNoDevice, "no GPU is visible");
  require(size_t(gpu) < names.size(), cudaErrorInvalidDevice, "there is no such GPU");
  return names[gpu];
}

static int attribute_value(cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case cudaDevAttrMultiProcessorCount: return processors;
    case cudaDevAttrWarpSize: return WARP;
    case cudaDevAttrMaxThreadsPerBlock: return BLOCK_THREADS;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return processor_threads;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return PROCESSOR_BLOCKS;
    case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return BLOCK_THREADS;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 0xffff;
    case cudaDevAttrMaxRegistersPerBlock: return 64 << 10;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 64 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return DEFAULT_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return block_shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return processor_shared_bytes;
    case cudaDevAttrReservedSharedMemoryPerBlock: return reserved_shared_bytes;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrMemoryPoolsSupported: case cudaDevAttrUnifiedAddressing: return 1;
    default: return 0;
  }
}

cudaError_t cudaDriverGetVersion(int* version) {
  return call([&] { *version = CUDA_VERSION; });
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call([&] {
    *count = visible_gpus().size();
    require(*count, cudaErrorNoDevice, "no GPU is visible");
  });
}

cudaError_t cudaGetDevice(int* gpu) {
  *gpu = current_gpu;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  return call([&] {
    visible_name(gpu);
    current_gpu = gpu;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return call([&] { *value = attribute_value(attribute); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  return call([&] {
    *properties = {};
    const std::string name = "Stand-in GPU " + visible_name(gpu);
    snprintf(properties->name, sizeof properties->name, "%s", name.c_str());
    properties->major = attribute_value(cudaDevAttrComputeCapabilityMajor);
    properties->minor = attribute_value(cudaDevAttrComputeCapabilityMinor);
    properties->multiProcessorCount = processors;
    properties->warpSize = WARP;
    properties->totalGlobalMem = gpu_bytes;
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  return call([&] { *can = false; });
}

// CuPy asks only whether there is a context, so any handle but null will do.
CUresult cuCtxGetCurrent(CUcontext* context) {
  return call<CUresult>([&] { *context = CUcontext(size_t(current_gpu + 1)); });
}

CUresult cuCtxGetDevice(CUdevice* gpu) { return CUresult(cudaGetDevice(gpu)); }
