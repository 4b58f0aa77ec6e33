// What printed kernels expect of CUDA, for the host's compiler.
#include <fenv.h>
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

#define UNARY(n) inline float n(float x) { return __builtin_##n##f(x); } inline float n##f(float x) { return n(x); } \
    inline double n(double x) { return __builtin_##n(x); }
#define BINARY(n) inline float n(float x, float y) { return __builtin_##n##f(x, y); } \
    inline float n##f(float x, float y) { return n(x, y); } inline double n(double x, double y) { return __builtin_##n(x, y); }
namespace maths {
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(round) UNARY(nearbyint) UNARY(sqrt) UNARY(exp) UNARY(exp2) UNARY(expm1)
UNARY(log) UNARY(log2) UNARY(log1p) UNARY(erf) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(sinh) UNARY(cosh) UNARY(tanh)
BINARY(fmod) BINARY(pow) BINARY(atan2) BINARY(copysign)
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmaf(float a, float b, float c) { return fma(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float rsqrtf(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
template <class T> T least(T a, T b) { return b != b || a < b || (a == b && __builtin_signbit((double)a)) ? a : b; }
template <class T> T greatest(T a, T b) { return b != b || a > b || (a == b && __builtin_signbit((double)b)) ? a : b; }
template <class T> T fmin(T a, T b) { return least(a, b); }
template <class T> T fmax(T a, T b) { return greatest(a, b); }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
}
using namespace maths;

template <class T, class S> T as(S x) {
    T y{};
    __builtin_memcpy(&y, &x, min(sizeof x, sizeof y));
    return y;
}
#define __float_as_uint as<unsigned>
#define __uint_as_float as<float>
#define __double_as_longlong as<long long>
#define __longlong_as_double as<double>
#define __fmaf_rn fmaf
#define __fmul_rn(a, b) ((a) * (b))
#define fmaxf fmax<float>
#define __umulhi(a, b) ((unsigned long long)(a) * (b) >> 32)
#define __umul64hi(a, b) ((unsigned __int128)(a) * (b) >> 64)

inline unsigned __byte_perm(unsigned a, unsigned long long b, unsigned selector) {
    unsigned result = 0;
    for (int k = 0; k < 4; k++) result |= ((a | b << 32) >> 8 * (selector >> 4 * k & 7) & 255) << 8 * k;
    return result;
}

template <class T, class... R> void ld(unsigned long long at, R&... to) { ((to = as<R>(*(T*)at), at += sizeof(T)), ...); }
template <class T, class... R> void st(unsigned long long at, R... from) { ((*(T*)at = as<T>(from), at += sizeof(T)), ...); }

typedef _Float16 Halves __attribute__((vector_size(4)));
struct Rounded {
    Rounded(int mode) { fesetround(mode); }
    ~Rounded() { fesetround(FE_TONEAREST); }
};
inline float ftz(float x) { return fabs(x) < 0x1p-126f ? copysign(0.0f, x) : x; }
inline float __double2float_rz(volatile double x) {
    Rounded mode(FE_TOWARDZERO);
    volatile float y = x;
    return y;
}
template <class T> T saturated(long double x) {
    const T low = T(-1) < 0 ? T(1) << (8 * sizeof(T) - 1) : 0, high = ~low;
    return x != x ? 0 : x <= low ? low : x >= high ? high : (T)x;
}
