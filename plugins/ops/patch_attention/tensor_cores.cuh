// Attention on patches in FP16 on tensor cores, with an online softmax. A warp has 16 queries.
#pragma once

#include "kernels/gemm/instructions.cuh"
#include "ops/patch_attention/patches.cuh"

namespace trtconv::patch_attention::tensor_cores {

constexpr int kThreads = 256, kQueries = kThreads / 2, kStepKeys = 64;

__device__ inline float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

__device__ inline uint32_t pack(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

// What a lane holds of two queries: `half` 0 is query lane / 4 of its warp, and 1 is eight further on.
template <int kWidth>
struct Softmax {
  // In shared memory. The 16 more keep ldmatrix's rows in different banks.
  static constexpr int kRowBytes = 2 * kWidth + 16;

  // Takes kStepKeys keys, of which `count` are real. `scale` is positive, and includes log2(e).
  __device__ void add(const uint32_t (&query)[kWidth / 16][4], uint32_t keys, uint32_t values, int count, float scale) {
    const int lane = threadIdx.x % 32;
    float scores[kStepKeys / 8][4] = {};
#pragma unroll
    for (int tile = 0; tile < kStepKeys / 8; tile += 2) {
#pragma unroll
      for (int k = 0; k < kWidth / 16; ++k) {
        uint32_t b[4];
        gemm::load_matrices(b, keys + (8 * tile + lane % 8 + lane / 16 * 8) * kRowBytes + 32 * k + lane / 8 % 2 * 16);
        gemm::mma_fp16(scores[tile], query[k], b[0], b[1]);
        gemm::mma_fp16(scores[tile + 1], query[k], b[2], b[3]);
      }
    }
    if (count < kStepKeys) {
#pragma unroll
      for (int i = 0; i < kStepKeys / 2; ++i) {
        if (i / 4 * 8 + lane % 4 * 2 + i % 2 >= count) scores[i / 4][i % 4] = -INFINITY;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float most = -INFINITY;
#pragma unroll
      for (auto& tile : scores) most = fmaxf(most, fmaxf(tile[2 * half], tile[2 * half + 1]));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
      most = fmaxf(largest[half], fmaxf(most, __shfl_xor_sync(~0u, most, 2)) * scale);
      const float fading = power_of_two(largest[half] - most);
      largest[half] = most;
#pragma unroll
      for (auto& tile : sums) tile[2 * half] *= fading, tile[2 * half + 1] *= fading;
#pragma unroll
      for (auto& tile : scores) {
        tile[2 * half] = power_of_two(tile[2 * half] * scale - most);
        tile[2 * half + 1] = power_of_two(tile[2 * half + 1] * scale - most);
      }
    }
#pragma unroll
    for (int k = 0; k < kStepKeys / 16; ++k) {
      const float (&left)[4] = scores[2 * k], (&right)[4] = scores[2 * k + 1];
      const uint32_t weights[4] = {pack(left[0], left[1]), pack(left[2], left[3]), pack(right[0], right[1]),
                                   pack(right[2], right[3])};
#pragma unroll
      for (int tile = 0; tile < kWidth / 8; tile += 2) {
        uint32_t b[4];
        gemm::load_transposed_matrices(b, values + (16 * k + lane % 16) * kRowBytes + 16 * (tile + lane / 16));
        gemm::mma_fp16(sums[tile], weights, b[0], b[1]);
        gemm::mma_fp16(sums[tile + 1], weights, b[2], b[3]);
      }
      gemm::mma_fp16(sums[kWidth / 8], weights, pack(1, 1), pack(1, 1));
    }
  }

  float largest[2] = {-3e38f, -3e38f};
  float sums[kWidth / 8 + 1][4] = {};  // The last tile sums the weights.
};

// A block takes one head of consecutive places, one patch after the other, so that no key reaches another patch.
template <int kWidth>
__global__ __launch_bounds__(kThreads) void attend(const __grid_constant__ Problem<__half> p) {
  constexpr int kStaged = 4096 / kWidth, kRowBytes = Softmax<kWidth>::kRowBytes, kVectors = kWidth / 8;
  __shared__ __align__(16) char memory[2 * kStaged * kRowBytes];
  pdl_wait();
  const int first = blockIdx.x * kQueries, end = min(first + kQueries, p.patches.rows()), lane = threadIdx.x % 32;
  if (first >= end) return;
  const uint32_t keys = gemm::shared_address(memory), values = keys + kStaged * kRowBytes;
  const int of_warp = first + threadIdx.x / 32 * 16, place = of_warp + lane / 4;
  const int rows[2] = {p.patches.row(min(place, end - 1)), p.patches.row(min(place + 8, end - 1))};
  uint32_t query[kWidth / 16][4];
#pragma unroll
  for (int i = 0; i < kWidth / 4; ++i)
    query[i / 4][i % 4] = reinterpret_cast<const uint32_t*>(p.at(rows[i % 2], p.kQuery))[i / 2 * 4 + lane % 4];

  for (int next = first; next < end;) {
    const Patch patch = p.patches.of(next);
    Softmax<kWidth> softmax;
    for (int start = patch.first; start < patch.end; start += kStaged) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kStaged * kVectors; i += kThreads) {
        const int key = (i + threadIdx.x) / kVectors, vector = threadIdx.x % kVectors;
        const int source = p.patches.row(min(start + key, patch.end - 1)), offset = key * kRowBytes + 16 * vector;
        const bool real = start + key < patch.end;
        gemm::copy_async_if<gemm::Cache::kL2Only>(real, keys + offset, p.at(source, p.kKey) + 8 * vector);
        gemm::copy_async_if<gemm::Cache::kL2Only>(real, values + offset, p.at(source, p.kValue) + 8 * vector);
      }
      gemm::commit_copies();
      gemm::wait_for_copies<0>();
      __syncthreads();
      if (of_warp + 16 <= next || of_warp >= patch.end) continue;
#pragma unroll 1
      for (int key = 0; key < min(kStaged, patch.end - start); key += kStepKeys)
        softmax.add(query, keys + key * kRowBytes, values + key * kRowBytes, patch.end - start - key, p.scale * kLog2E);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (place + 8 * half < next || place + 8 * half >= patch.end) continue;
      const float share = 1 / softmax.sums[kVectors][2 * half];
#pragma unroll
      for (int tile = 0; tile < kVectors; ++tile) {
        reinterpret_cast<uint32_t*>(p.result(rows[half]))[4 * tile + lane % 4] =
            pack(softmax.sums[tile][2 * half] * share, softmax.sums[tile][2 * half + 1] * share);
      }
    }
    next = patch.end;
  }
}

inline bool supports(const Problem<__half>& p) { return (p.width == 16 || p.width == 32) && !p.table && p.scale > 0; }

inline void launch(const Problem<__half>& p, cudaStream_t stream) {
  launch_kernel(p.width == 16 ? attend<16> : attend<32>,
                {dim3(block_count(p.patches.rows.capacity, kQueries), p.heads), kThreads}, stream, p);
}

}  // namespace trtconv::patch_attention::tensor_cores
