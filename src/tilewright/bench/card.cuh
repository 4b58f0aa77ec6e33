// The microbenchmarks of card.py. Each repeats one thing `n` times. `data` is 2 GiB of zeros, but for
// 8 MiB of normally distributed bfloat16 at OPERANDS.

typedef unsigned u32;
typedef unsigned long long u64;

extern __shared__ __align__(1024) char shared[];

#define OPERANDS (7 << 28)
#define REPEAT(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define LOOP _Pragma("unroll 1") for (int i = 0; i < n; i++)
#define KEEP(value) if ((value) == 12345) *data = 1  // so that the work is not optimised away

__device__ u32 shared_address(int offset) { return (u32)__cvta_generic_to_shared(shared) + offset; }
__device__ u64 grid_thread() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }

// Two numbers of about 1 with random signs and fractions. Tensor cores draw more power for these than for zeros.
__device__ u32 noise(u32 seed) {
    seed = (seed + 1) * 2654435761u;
    return ((seed ^ seed >> 15) * 2246822519u & 0x81ff81ff) | 0x3e003e00;
}

// ---- Arithmetic: 32 evaluations an iteration, in 8 independent chains

#define ARITHMETIC(type, formula) { \
    type xs[8], y = 3 + data[0], sum = 0; \
    REPEAT(j, 8) xs[j] = threadIdx.x + j + 1; \
    LOOP REPEAT(j, 32) { type x = xs[j % 8]; xs[j % 8] = formula; } \
    REPEAT(j, 8) sum += xs[j]; \
    KEEP(sum); }

__device__ float exp2_approx(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
__device__ float larger(float x, float y) { asm volatile("max.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
__device__ float narrowed(float x) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(x));
    return __uint_as_float(pair);
}

// ---- Latencies within a multiprocessor

__device__ void shuffles(char* data, int n) {
    float x = threadIdx.x;
    LOOP REPEAT(j, 32) x += __shfl_xor_sync(~0u, x, 1);
    KEEP(x);
}

__device__ void exchanges(char* data, int n) {
    volatile float* words = (float*)shared;
    float x = threadIdx.x;
    LOOP REPEAT(j, 32) {
        words[j % 2 * 1024 + threadIdx.x] = x;
        __syncthreads();
        x += words[j % 2 * 1024 + (threadIdx.x ^ 32)];
    }
    KEEP(x);
}

__device__ void shared_loads(char* data, int n) {
    u32 a, b, c, d, sum = 0;
    LOOP REPEAT(j, 32) {
        asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(shared_address(threadIdx.x * 16 + j * 512)));
        sum ^= a ^ b ^ c ^ d;
    }
    KEEP(sum);
}

// ---- Tensor cores

// 8 independent instructions an iteration.
#define MMA(instruction, type, letter, operand, a, b, constraint) { \
    type sums[8][4] = {}, sum = 0; \
    operand x[6]; \
    REPEAT(j, 6) x[j] = noise(threadIdx.x * 6 + j); \
    LOOP REPEAT(j, 8) asm volatile(instruction " {%0, %1, %2, %3}, " a ", " b ", {%0, %1, %2, %3};" \
        : "+" letter(sums[j][0]), "+" letter(sums[j][1]), "+" letter(sums[j][2]), "+" letter(sums[j][3]) \
        : constraint(x[0]), constraint(x[1]), constraint(x[2]), constraint(x[3]), constraint(x[4]), constraint(x[5])); \
    REPEAT(j, 8) sum += sums[j][0]; \
    KEEP(sum); }

// 4 steps along K an iteration, over tiles of 128-byte rows. `step` issues one on `sums`, `a` and `b`.
// A ninth warp, if there is one, loads 48 KiB of operands for each iteration, as a matmul does.
#define WGMMA(columns, pending, step) { \
    for (int i = threadIdx.x; i < 32768; i += blockDim.x) ((u32*)shared)[i] = noise(i); \
    asm volatile("fence.proxy.async;" ::: "memory"); \
    __syncthreads(); \
    if (threadIdx.x == 256) bulk_loads(data + OPERANDS, 3 * n, 8, 16384, 4, 1 << 23); \
    if (threadIdx.x >= 256) return; \
    float sums[columns / 2] = {}, sum = 0; \
    u64 swizzled = 1ull << 62 | 64ull << 32 | 1 << 16; \
    u32 warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0); \
    __builtin_assume(n > 0); \
    LOOP { \
        u64 stage = swizzled | shared_address(i % 2 * 65536) >> 4; \
        asm volatile("wgmma.fence.sync.aligned;"); \
        REPEAT(k, 4) { u64 a = stage + 2048 + warpgroup * 512 + k * 2, b = stage + k * 2; step; } \
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned " #pending ";"); \
    } \
    asm volatile("wgmma.wait_group.sync.aligned 0;"); \
    REPEAT(j, columns / 2) { asm volatile("" : "+f"(sums[j])); sum += sums[j]; } \
    KEEP(sum); }

// ---- Global memory

// A block reads 8 KiB, and may write them elsewhere.
__device__ void stream(char* data, bool writes) {
    uint4 *source = (uint4*)data + blockIdx.x * 512 + threadIdx.x, words[4];
    REPEAT(j, 4) words[j] = source[j * 128];
    REPEAT(j, 4) if (writes || words[j].x + words[j].y + words[j].z + words[j].w) source[(1 << 26) + j * 128] = words[j];
}

// A block writes 16 bytes of each of 512 sectors, and the next block the rest.
__device__ void partial_stores(char* data) {
    REPEAT(j, 4) ((uint4*)data)[(blockIdx.x / 2 * 512 + j * 128 + threadIdx.x) * 2 + blockIdx.x % 2] = uint4{};
}

// One thread's loads, each of which depends on the last, 4 KiB apart within `span` bytes.
__device__ void chase(char* data, int n, u32 span) {
    u32 at = 0;
    LOOP at = (at + 4224 + __ldcg((u32*)(data + at))) & (span - 1);
    KEEP(at);
}

// A warp's loads hit L1, with lanes that are `apart` bytes apart. There are 32 an iteration.
__device__ void cached_loads(char* data, int n, int apart) {
    u32 sum = 0, word;
    LOOP REPEAT(j, 32) {
        char* at = data + threadIdx.x % 32 * apart + j * 4096 % 32768 + j / 8 * 4 + (i & 1) * 32768;
        asm volatile("ld.global.ca.u32 %0, [%1];" : "=r"(word) : "l"(at));
        sum += word;
    }
    KEEP(sum);
}

// Each thread writes or adds to 8 MiB, which stay in L2.
__device__ float* in_l2(char* data, int i, int width) {
    return (float*)data + (grid_thread() + (u64)i * gridDim.x * blockDim.x) * width % (1 << 21);
}

__device__ void add_vector(float* at) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %1, %1, %1};" :: "l"(at), "f"(0.0f));
}

// One thread keeps `stages` bulk copies of `size` bytes under way. Runs of `sharing` blocks copy the same bytes.
__device__ void bulk_loads(char* data, int n, int stages, u32 size, int sharing, u64 span) {
    u32 barriers = shared_address(196608);
    for (int stage = 0; stage < stages; stage++)
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(barriers + 8 * stage));
    asm volatile("fence.proxy.async;" ::: "memory");
    for (int i = 0; i < n + stages; i++) {
        u32 barrier = barriers + i % stages * 8;
        if (i >= stages)
            asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                         "@!done bra AGAIN; }" :: "r"(barrier), "r"((i / stages - 1) & 1));
        if (i >= n) continue;
        char* source = data + (((u64)i * (gridDim.x / sharing + 1) + blockIdx.x / sharing) * size & (span - 1));
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(barrier), "r"(size));
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     :: "r"(shared_address(i % stages * size)), "l"(source), "r"(size), "r"(barrier));
    }
}
