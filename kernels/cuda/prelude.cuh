// The vocabulary of score.cu, for NVRTC.

#define KERNEL extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS)
#define FUNCTION __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// Address spaces of pointers, which CUDA infers.
#define GLOBAL
#define SHARED
#define BUFFER(type, name) type* __restrict__ name
#define SHARED_ARRAY(type, name) extern __shared__ type name[]

#define THREAD_INDEX threadIdx.x
#define THREAD_COUNT blockDim.x
#define BLOCK_INDEX blockIdx.x
#define BLOCK_COUNT gridDim.x
#define BARRIER() __syncthreads()

// CuPy always appends -ftz=true, which flushes subnormal numbers in every float32 operation that
// the compiler writes. It leaves assembly alone, and these two are the kernel's only such steps.
FUNCTION float add_float32(float a, float b) {
  float sum;
  asm("add.rn.f32 %0, %1, %2;" : "=f"(sum) : "f"(a), "f"(b));
  return sum;
}

// The bits of a float32 to the bits of the equal float64.
FUNCTION long long widen_bits(int bits) {
  double wide;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(__int_as_float(bits)));
  return __double_as_longlong(wide);
}

FUNCTION float float_of_bits(unsigned bits) { return __uint_as_float(bits); }

// A value that is computed here, rather than moved under the condition that uses it.
FUNCTION unsigned eager(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// `start + 4 * (the second byte of word)`, in one instruction.
FUNCTION unsigned index_by_second_byte(unsigned word, unsigned start) {
  return __dp4a(word, 4u << 8, start);
}
