// What every kernel shares. The host code in silvic_ray/devices/cuda prepends this file to each
// kernel, builds the kernels' tables, and defines the macros that these files use but do not
// define. No kernel checks bounds.
//
// The kernels that read trees take rows as *codes*, which encode.cu writes. A *strip* holds the
// codes of WARP rows, in lines. Each *line* has one word of each row, so that every thread of a
// warp has a memory bank to itself. A code's *place* is the byte offset in a strip at which the
// strip's first row has that code.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define FUNCTION __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

[[maybe_unused]] constexpr u32 WARP = 32;

struct alignas(16) Quad { u32 words[4]; };

extern __shared__ Quad shared[];

FUNCTION i64 global_thread() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// CuPy always appends -ftz=true, which flushes subnormal numbers in every float32 operation that
// the compiler writes. Inline assembly is exempt, so these three use it.
FUNCTION float add_float32(float a, float b) {
  float sum;
  asm("add.rn.f32 %0, %1, %2;" : "=f"(sum) : "f"(a), "f"(b));
  return sum;
}

FUNCTION double widen(float narrow) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(narrow));
  return wide;
}

FUNCTION float narrow(double wide) {
  float narrow;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(narrow) : "d"(wide));
  return narrow;
}

// Makes the compiler compute the value here, and not inside a branch on the condition that uses it.
FUNCTION u32 eager(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The address of `pointer` within shared memory. Every thread of the warp must call this. The
// shuffle changes nothing, but the assembler would otherwise compute the address again at each use.
FUNCTION u32 shared_address(const void* pointer) {
  return __shfl_sync(~0u, u32(__cvta_generic_to_shared(pointer)), threadIdx.x);
}

template <typename T>
FUNCTION T* shared_pointer(u32 address) { return (T*)__cvta_shared_to_generic(address); }

// `start + scale * (byte number `byte` of word)`, in one instruction. `scale` must fit a byte.
FUNCTION u32 index_by_byte(u32 word, int byte, u32 scale, u32 start) {
  return __dp4a(word, scale << 8 * byte, start);
}
