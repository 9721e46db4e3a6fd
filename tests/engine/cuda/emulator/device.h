// What CUDA gives a kernel, for a C++ compiler of the host. grid.cpp runs the threads.

struct Dim { unsigned x, y; };
extern Dim threadIdx, blockIdx, blockDim;
void __syncthreads();
unsigned long long shuffle_bits(unsigned long long bits, unsigned distance);

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // blocks run one after another
#define __align__(bytes) __attribute__((aligned(bytes)))
#define memcpy __builtin_memcpy
#define __popcll __builtin_popcountll

#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
extern "C" {
UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(erf) UNARY(erfc) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin)
UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(sqrt)
UNARY(floor) UNARY(rint) UNARY(fabs) BINARY(pow) BINARY(fmod) BINARY(hypot) BINARY(atan2) BINARY(copysign)
double fma(double, double, double);
float fmaf(float, float, float);
}

template <class T> T __shfl_xor_sync(unsigned mask, T x, unsigned distance) {
  static_assert(sizeof(T) >= 4, "CUDA shuffles nothing narrower");
  unsigned long long bits = 0;
  memcpy(&bits, &x, sizeof x);
  bits = shuffle_bits(bits, distance);
  memcpy(&x, &bits, sizeof x);
  return x;
}

// A thread is never interrupted, except at a barrier.
template <class T> void atomicAdd(T* total, T x) { *total += x; }
inline void atomicMin(unsigned long long* least, unsigned long long x) { if (x < *least) *least = x; }
