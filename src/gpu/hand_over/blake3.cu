// BLAKE3 of each 512 KiB of GPU memory. scripts/build-ptx makes blake3.ptx from this.
//
// One thread block hashes one such block. Each thread takes one of BLAKE3's 1 KiB chunks,
// and half as many threads then take each level of the tree.

typedef unsigned int u32;

constexpr u32 CHUNKS = 512;
constexpr u32 CHUNK_START = 1, CHUNK_END = 2, PARENT = 4, ROOT = 8;

__device__ __forceinline__ void set_to_iv(u32 *words) {
    const u32 iv[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
#pragma unroll
    for (int i = 0; i < 8; i++) words[i] = iv[i];
}

__device__ __forceinline__ u32 rotate(u32 word, u32 bits) { return __funnelshift_r(word, word, bits); }

__device__ __forceinline__ void mix(u32 &a, u32 &b, u32 &c, u32 &d, u32 x, u32 y) {
    a += b + x, d = rotate(d ^ a, 16), c += d, b = rotate(b ^ c, 12);
    a += b + y, d = rotate(d ^ a, 8), c += d, b = rotate(b ^ c, 7);
}

// Takes 64 bytes into the chaining value, and spoils them.
__device__ __forceinline__ void compress(u32 *value, u32 *m, u32 counter, u32 flags) {
    const int permutation[16] = {2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8};
    u32 v[16], next[16];
    set_to_iv(v + 8);
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] = value[i];
    v[12] = counter, v[13] = 0, v[14] = 64, v[15] = flags;
#pragma unroll
    for (int round = 0; round < 7; round++) {
#pragma unroll
        for (int i = 0; i < 4; i++) mix(v[i], v[4 + i], v[8 + i], v[12 + i], m[2 * i], m[2 * i + 1]);
#pragma unroll
        for (int i = 0; i < 4; i++)
            mix(v[i], v[4 + (i + 1) % 4], v[8 + (i + 2) % 4], v[12 + (i + 3) % 4], m[8 + 2 * i], m[9 + 2 * i]);
#pragma unroll
        for (int i = 0; i < 16; i++) next[i] = m[permutation[i]];
#pragma unroll
        for (int i = 0; i < 16; i++) m[i] = next[i];
    }
#pragma unroll
    for (int i = 0; i < 8; i++) value[i] = v[i] ^ v[8 + i];
}

extern "C" __global__ void __launch_bounds__(CHUNKS) hash_blocks(const uint4 *input, u32 *hashes) {
    __shared__ u32 values[CHUNKS * 8];
    const u32 thread = threadIdx.x;
    const uint4 *chunk = input + ((size_t)blockIdx.x * CHUNKS + thread) * 64;
    u32 value[8], m[16];

    set_to_iv(value);
#pragma unroll 1
    for (int step = 0; step < 16; step++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint4 words = chunk[4 * step + i];
            m[4 * i] = words.x, m[4 * i + 1] = words.y, m[4 * i + 2] = words.z, m[4 * i + 3] = words.w;
        }
        compress(value, m, thread, (step == 0 ? CHUNK_START : 0) | (step == 15 ? CHUNK_END : 0));
    }

#pragma unroll 1
    for (u32 parents = CHUNKS / 2; parents > 0; parents /= 2) {
#pragma unroll
        for (int i = 0; i < 8; i++) values[8 * thread + i] = value[i];
        __syncthreads();
        if (thread < parents) {
#pragma unroll
            for (int i = 0; i < 16; i++) m[i] = values[16 * thread + i];
            set_to_iv(value);
            compress(value, m, 0, parents == 1 ? PARENT | ROOT : PARENT);
        }
        __syncthreads();
    }

    if (thread == 0) {
#pragma unroll
        for (int i = 0; i < 8; i++) hashes[8 * blockIdx.x + i] = value[i];
    }
}
