// Helpers for printed kernels. A paragraph is printed if the kernel names what it defines, so it
// holds no blank line and uses only the paragraphs above it. The first is always printed.

using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned; using u64 = unsigned long long;
using i8 = signed char; using i16 = short; using i32 = int; using i64 = long long;
using f32 = float; using f64 = double;
#define DEVICE __device__ __forceinline__

#define UNROLLED(i, count) _Pragma("unroll") for (u32 i = 0; i < count; i++)

#define LOOP(i, count) _Pragma("unroll 1") for (u32 i = 0; i < count; i++)

struct __align__(64) TensorMap { u64 opaque[16]; };

extern __shared__ __align__(1024) char shared_memory[];

// ---- Bits

DEVICE u32 bits(f32 x) { return __float_as_uint(x); }
DEVICE u64 bits(f64 x) { return __double_as_longlong(x); }

DEVICE f32 as_f32(u32 x) { return __uint_as_float(x); }

DEVICE f64 as_f64(u64 x) { return __longlong_as_double(x); }

DEVICE u32 pack(u16 a, u16 b) { return a | (u32)b << 16; }
DEVICE u32 pack(u8 a, u8 b, u8 c, u8 d) { return a | b << 8 | c << 16 | (u32)d << 24; }

// One element of each word, by its place there.
DEVICE u32 gather(u32 a, u32 i, u32 b, u32 j) { return __byte_perm(a, b, 0x5410 + 0x22 * i + 0x2200 * j); }
DEVICE u32 gather(u32 a, u32 i, u32 b, u32 j, u32 c, u32 k, u32 d, u32 l) {
    return __byte_perm(__byte_perm(a, b, 0x40 + i + 16 * j), __byte_perm(c, d, 0x40 + k + 16 * l), 0x5410);
}

// N narrow elements in 32-bit registers. `put` fills them in order, and `set` replaces any.
template <class T, u32 N> struct Packed {
    static constexpr u32 PER = 4 / sizeof(T), BITS = 8 * sizeof(T);
    u32 word[(N + PER - 1) / PER];
    DEVICE T operator[](u32 i) const { return word[i / PER] >> i % PER * BITS; }
    DEVICE void put(u32 i, T x) { word[i / PER] = (i % PER ? word[i / PER] : 0) | (u32)x << i % PER * BITS; }
    DEVICE void set(u32 i, T x) { word[i / PER] ^= u32(x ^ (*this)[i]) << i % PER * BITS; }
};

// ---- Arithmetic

// ptxas makes one instruction of these too, but only where it gets a negated operand right.
DEVICE u32 min_i32(u32 a, u32 b) {
    asm("{.reg .pred p; setp.lt.s32 p, %0, %1; selp.b32 %0, %0, %1, p;}" : "+r"(a) : "r"(b));
    return a;
}
DEVICE u32 max_i32(u32 a, u32 b) {
    asm("{.reg .pred p; setp.gt.s32 p, %0, %1; selp.b32 %0, %0, %1, p;}" : "+r"(a) : "r"(b));
    return a;
}

// A loop that ptxas cannot remove. It goes round again only in the one cycle in which the clock wraps.
// Lanes need not agree on that: all leave it, so what follows is unconditional, and a `.sync` there waits for them.
DEVICE void end_basic_block() {
    asm volatile("{.reg .pred p; .reg .b32 now; AGAIN: mov.u32 now, %clock; setp.eq.u32 p, now, 0; @p bra AGAIN;}" ::: "memory");
}

// ptxas follows each float32 quotient with a branch for extreme operands, and overlaps nothing across a branch. These are
// its five multiply-adds, with one test for a whole group of quotients. They round correctly unless a step leaves the
// normal numbers: overflow ends in an infinity or a NaN, and underflow needs a divisor over 2^60 or a dividend under 2^-60.
struct QuickDivision {
    u32 least_dividend = ~0u;  // twice its bits less one, so that zero counts as large
    f32 greatest_divisor = 0, nan_unless_finite = 0;
    DEVICE f32 operator()(f32 a, f32 b) {
        f32 rough;
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(rough) : "f"(b));
        const f32 reciprocal = __fmaf_rn(rough, __fmaf_rn(-b, rough, 1), rough), guess = __fmul_rn(a, reciprocal);
        const f32 quotient = __fmaf_rn(reciprocal, __fmaf_rn(-b, guess, a), guess);
        least_dividend = min(least_dividend, 2 * bits(a) - 1);
        greatest_divisor = fmaxf(greatest_divisor, fabsf(b));
        nan_unless_finite = __fmaf_rn(quotient, 0, nan_unless_finite);
        return copysignf(quotient, guess);
    }
    DEVICE bool failed() const {
        return (least_dividend < 2 * bits(0x1p-60f) - 1) | !(greatest_divisor + nan_unless_finite <= 0x1p60f);
    }
};
struct PlainDivision {
    DEVICE f32 operator()(f32 a, f32 b) { return a / b; }
};
#define IN_GROUP(i, group, count) _Pragma("unroll") for (u32 i = group * count; i < group * count + count; i++)

template <class T> DEVICE T floor_divide(T a, T b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }

template <class T> DEVICE T ceil_divide(T a, T b) { return a / b + (a % b != 0 && (a < 0) == (b < 0)); }

template <class T> DEVICE T floor_modulo(T a, T b) {
    const T rest = a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> DEVICE T float_modulo(T a, T b) {
    const T rest = fmod(a, b);
    return rest == 0 ? copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

DEVICE f32 flushed(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0.0f, x) : x; }

// ---- Conversions that the hardware lacks

enum Rounding { RN, RZ, RM, RP, RA };

// Of an inexact number's two neighbours, the odd one rounds again as the number itself would.
template <class T> DEVICE T odd(T below, T above) { return bits(below) & 1 ? below : above; }

DEVICE f32 nearest_away(f64 x) {
    const f32 inner = __double2float_rz(x), outer = as_f32(bits(inner) + 1);
    return x - inner == outer - x ? outer : (f32)x;
}

DEVICE f32 nearest_tf32(f32 x) {
    return as_f32(x != x ? 0x7fc00000 : bits(x) + 0xfff + (bits(x) >> 13 & 1) & ~0x1fff);
}

// A float of FRACTION bits whose least normal exponent is LEAST. LARGEST is the code of its
// greatest finite number, INVALID that of a NaN, and SIGN is its sign bit or 0.
template <int FRACTION, int LEAST, u32 LARGEST, u32 INVALID, u32 SIGN> struct Format {
    template <Rounding MODE, bool SATURATES> static DEVICE u32 encode(f32 x) {
        const u32 magnitude = bits(x) & 0x7fffffff, sign = bits(x) >> 31 ? SIGN : 0;
        const int exponent = max(magnitude >> 23, 1u), excess = exponent - 127 - LEAST;
        const u32 significand = magnitude - (exponent - 1 << 23);
        const u32 shift = min(23 - FRACTION + max(-excess, 0), 25), half = 1 << shift - 1;
        const bool outwards = MODE == (sign ? RM : RP), inwards = MODE != RN && MODE != RA && !outwards;
        const u32 carry = inwards ? 0 : outwards ? 2 * half - 1 : half - (MODE == RN && !(significand >> shift & 1));
        const u32 code = (max(excess, 0) << FRACTION) + (significand + carry >> shift);
        const bool finite = SATURATES || (inwards && magnitude < 0x7f800000);
        return x != x ? INVALID : sign | min(code, LARGEST + !finite);
    }
    static DEVICE f32 decode(u32 code) {
        const u32 magnitude = code & ~SIGN;
        const f32 x = as_f32(magnitude << 23 - FRACTION) * as_f32(LEAST + 253 << 23);
        return magnitude > LARGEST ? as_f32(0x7fc00000) : code & SIGN ? -x : x;
    }
};

template <Rounding MODE> DEVICE u8 encode_e8m0(f32 x) {
    const int magnitude = bits(x) & 0x7fffffff;
    const u32 level = magnitude < 0x800000 ? 2 * max(magnitude - 0x400000, 0) : magnitude;
    const u32 carry = MODE == RP ? 0x7fffff : MODE == RN || MODE == RA ? 0x400000 : 0;
    return x != x ? 255 : min(level + carry >> 23, 254u);
}

DEVICE f32 decode_e8m0(u32 code) { return as_f32(code == 0 ? 0x400000 : code == 255 ? 0x7fc00000 : code << 23); }

// ---- Threads

DEVICE bool elect() {
    u32 chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
    return chosen;
}

// A cooperative launch comes with a counter of its own. The arrivals add up to its top bit.
DEVICE void grid_sync() {
    __syncthreads();
    if ((threadIdx.x | threadIdx.y | threadIdx.z) == 0) {
        u64 workspace;
        asm("{.reg .u32 a, b; mov.u32 a, %%envreg2; mov.u32 b, %%envreg1; mov.b64 %0, {a, b};}" : "=l"(workspace));
        if (!workspace) __trap();
        const u32 others = gridDim.x * gridDim.y * gridDim.z - 1;
        const u32 share = blockIdx.x | blockIdx.y | blockIdx.z ? 1 : 0x80000000 - others;
        u32 before, now;
        asm volatile("atom.release.gpu.add.u32 %0, [%1+4], %2;" : "=r"(before) : "l"(workspace), "r"(share) : "memory");
        do asm volatile("ld.acquire.gpu.u32 %0, [%1+4];" : "=r"(now) : "l"(workspace) : "memory");
        while ((i32)(before ^ now) >= 0);
    }
    __syncthreads();
}

// ---- Tensor maps that a block makes for itself

// For the maps of empty arrays. Loads read the first, which stays zero, and stores write the second.
__device__ TensorMap stand_ins[2];

// The search starts at another place on each multiprocessor, and its odd step visits every set.
DEVICE u32 claim_set(u32* users, u32 sets, u32 warps) {
    u32 set, found;
    asm("mov.u32 %0, %%smid;" : "=r"(set));
    for (;; set += 257) {
        asm volatile("atom.acquire.gpu.cas.b32 %0, [%1], 0, %2;" : "=r"(found) : "l"(users + set % sets), "r"(warps) : "memory");
        if (found == 0) return set % sets;
    }
}

// By a whole warp. Some versions of ptxas complete the acquire only at a wait for bulk copies.
DEVICE void publish_map(TensorMap& map, const TensorMap& draft) {
    asm volatile(
        "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
        "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
        :: "l"(&map), "r"((u32)__cvta_generic_to_shared(&draft)) : "memory");
}

DEVICE void leave_set(u32& users) {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    __syncwarp();
    if (threadIdx.x % 32 == 0) asm volatile("red.release.gpu.add.s32 [%0], -1;" :: "l"(&users) : "memory");
}
