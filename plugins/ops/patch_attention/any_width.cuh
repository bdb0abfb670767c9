// Attention on patches in FP32 arithmetic, for heads of any width and with relative positions.
#pragma once

#include "ops/patch_attention/patches.cuh"

namespace trtconv::patch_attention::any_width {

// A query has a power of two of lanes, and each of those kLaneChannels channels.
constexpr int kThreads = 128, kLaneChannels = 16, kWidest = 256, kStagedFloats = 2048;

inline int lanes_for(int width) {
  int lanes = 1;
  while (lanes * kLaneChannels < width) lanes *= 2;
  return lanes;
}

// A block takes one head of consecutive places, one patch after the other, so that no key reaches another patch.
template <class T>
__global__ __launch_bounds__(kThreads) void attend(const __grid_constant__ Problem<T> p, int lanes) {
  __shared__ __align__(16) float keys[kStagedFloats], values[kStagedFloats];
  __shared__ int cells[kStagedFloats / kLaneChannels][3];
  pdl_wait();
  const int pitch = lanes * kLaneChannels, staged = kStagedFloats / pitch, own = threadIdx.x % lanes * kLaneChannels;
  const int first = blockIdx.x * (kThreads / lanes), end = min(first + kThreads / lanes, p.patches.rows());
  if (first >= end) return;
  const int place = first + threadIdx.x / lanes, row = p.patches.row(min(place, end - 1));
  float query[kLaneChannels];
  int cell[3];
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i)
    query[i] = own + i < p.width ? static_cast<float>(p.at(row, p.kQuery)[own + i]) * p.scale : 0;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) cell[axis] = p.table ? p.cells[3 * row + axis] : 0;

  for (int next = first; next < end;) {
    const Patch patch = p.patches.of(next);
    float largest = -INFINITY, total = 0, sums[kLaneChannels] = {};
    for (int start = patch.first; start < patch.end; start += staged) {
      const int count = min(staged, patch.end - start);
      __syncthreads();
      for (int i = threadIdx.x; i < count * pitch; i += kThreads) {
        const int channel = i % pitch, source = p.patches.row(start + i / pitch);
        keys[i] = channel < p.width ? static_cast<float>(p.at(source, p.kKey)[channel]) : 0;
        values[i] = channel < p.width ? static_cast<float>(p.at(source, p.kValue)[channel]) : 0;
        if (p.table && channel < 3) cells[i / pitch][channel] = p.cells[3 * source + channel];
      }
      __syncthreads();
#pragma unroll 1
      for (int key = 0; key < count; ++key) {
        float score = 0;
#pragma unroll
        for (int i = 0; i < kLaneChannels; ++i) score += query[i] * keys[key * pitch + own + i];
        for (int step = 1; step < lanes; step *= 2) score += __shfl_xor_sync(~0u, score, step);
        if (p.table) {
#pragma unroll
          for (int axis = 0; axis < 3; ++axis) {
            const int apart = static_cast<uint32_t>(cell[axis]) - cells[key][axis];
            const int64_t entry = axis * (2 * p.reach + 1) + p.reach + max(-p.reach, min(apart, p.reach));
            score += p.table[entry * p.heads + blockIdx.y];
          }
        }
        if (score > largest) {
          const float fading = exp2f((largest - score) * kLog2E);
          largest = score, total *= fading;
#pragma unroll
          for (float& sum : sums) sum *= fading;
        }
        const float weight = score == -INFINITY ? 0 : exp2f((score - largest) * kLog2E);
        total += weight;
#pragma unroll
        for (int i = 0; i < kLaneChannels; ++i) sums[i] += weight * values[key * pitch + own + i];
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      if (place >= next && place < patch.end && own + i < p.width) p.result(row)[own + i] = T(sums[i] / total);
    }
    next = patch.end;
  }
}

template <class T>
void launch(const Problem<T>& p, cudaStream_t stream) {
  const int lanes = lanes_for(p.width);
  launch_kernel(attend<T>, {dim3(block_count(p.patches.rows.capacity, kThreads / lanes), p.heads), kThreads}, stream, p,
                lanes);
}

}  // namespace trtconv::patch_attention::any_width
