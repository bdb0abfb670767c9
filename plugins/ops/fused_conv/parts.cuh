// The work around a fused layer, for its kernels and its passes. A thread holds runs of eight channels as an epilogue
// does: lane % 4 has the run among 32 channels, and lane / 4 the pixel.
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "ops/fused_conv/fused_conv.h"
#include "ops/group_norm/moments.cuh"

namespace trtconv {

// The norm that a source waits for.
struct PendingNorm {
  PendingNorm() = default;
  explicit PendingNorm(const Source& source)
      : table(source.table.as<float>()),
        channels(source.features ? static_cast<int>(source.features.size(1)) : 0),
        activation(source.activation) {}

  __device__ TableRun run(int image, int channel) const { return {table, channels, image, channel}; }

  // Rounds as a pass of its own would.
  template <class T, int kCount>
  __device__ void apply(const TableRun& run, Vector<T> (&vectors)[kCount]) const {
    float values[kCount * kRunWidth];
#pragma unroll
    for (int i = 0; i < kCount * kRunWidth; ++i) values[i] = run(i % kRunWidth, vectors[i / kRunWidth][i % kRunWidth]);
    activate(activation, values);
#pragma unroll
    for (int i = 0; i < kCount; ++i) vectors[i] = Vector<T>::from_floats(values + i * kRunWidth);
  }

  const float* table = nullptr;  // Null if there is none.
  int channels = 0;              // Of the source.
  Activation activation = {};
};

// A warp's sums for the moments of 32 channels. They are of the rounded values, which the table will be applied to, and
// of their distances from the warp's first pixel, so that a large mean costs no digits.
template <class T>
class WarpSums {
 public:
  // A negative pixel is skipped. If the warp's first is, all are.
  __device__ void add(bool is_first, const int (&pixels)[2], const gemm::AccumulatorRun (&values)[2]) {
    const typename FeatureMap<T>::template Runs<2> rounded(values);
    if (is_first) {
#pragma unroll
      for (int i = 0; i < 4; ++i) shift_.words[i] = __shfl_sync(~0u, rounded.vectors[0].words[i], threadIdx.x % 4);
    }
    rounded.for_each([&](int row, int i, float value) {
      const float distance = value - shift_[i];
      if (pixels[row] >= 0) sums_[i] += distance, squares_[i] += distance * distance;
    });
    count_ += (pixels[0] >= 0) + (pixels[1] >= 0);
  }

  // Of the channel `lane % 4 * 8 + lane / 4`. Each round halves the channels that a lane has.
  __device__ Moments of_lane() {
    gemm::AccumulatorRun shifts;
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) shifts[i] = shift_[i];
#pragma unroll
    for (int round = 0; round < 3; ++round) {
      const int half = 4 >> round;
      const bool upper = threadIdx.x & 4 * half;
      const auto fold = [&](float low, float high) {
        return (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, 4 * half);
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i >= half) continue;
        sums_[i] = fold(sums_[i], sums_[i + half]), squares_[i] = fold(squares_[i], squares_[i + half]);
        shifts[i] = upper ? shifts[i + half] : shifts[i];
      }
      count_ += __shfl_xor_sync(~0u, count_, 4 * half);
    }
    if (count_ == 0) return {};
    const float mean = __fdividef(sums_[0], count_);
    return {static_cast<float>(count_), shifts[0] + mean, squares_[0] - sums_[0] * mean};
  }

 private:
  Vector<T> shift_ = {};
  gemm::AccumulatorRun sums_ = {}, squares_ = {};
  int count_ = 0;
};

// Where a kernel writes moments, as [image, channel, slice].
struct MomentSlices {
  Moments* moments = nullptr;
  int count = 0, channels = 0;
};

// The block's first.
__device__ inline void synchronise_eight_warps() { asm volatile("bar.sync 1, 256;" ::: "memory"); }

// The moments of a block's columns in shared memory. The block's first eight warps call each function.
template <int kColumns>
class BlockMoments {
 public:
  static constexpr int kWarps = 8;

  __device__ explicit BlockMoments(void* memory) : held_(static_cast<Moments*>(memory)) {}

  __device__ void clear() const {
#pragma unroll
    for (int part = 0; part < kColumns / 32; ++part) own(part) = {};
  }

  __device__ void add(int part, const Moments& more) const {
    const Moments held = own(part);
    const float count = held.count + more.count, step = more.mean - held.mean;
    const float share = held.count > 0 ? __fdividef(more.count, count) : 1.f;
    own(part) = {count, held.mean + step * share, held.squares + more.squares + held.count * share * step * step};
  }

  __device__ void write(const MomentSlices& slices, int image, int first_column, int slice) const {
    synchronise_eight_warps();
    if (const int channel = first_column + threadIdx.x; threadIdx.x < kColumns && channel < slices.channels) {
      slices.moments[(int64_t{image} * slices.channels + channel) * slices.count + slice] = merge_moments(
          [&](auto visit) {
#pragma unroll
            for (int warp = 0; warp < kWarps; ++warp) visit(held_[warp * kColumns + threadIdx.x]);
          },
          [](float value) { return value; });
    }
    synchronise_eight_warps();
  }

 private:
  __device__ Moments& own(int part) const {
    return held_[threadIdx.x / 32 * kColumns + 32 * part + threadIdx.x % 4 * kRunWidth + threadIdx.x % 32 / 4];
  }

  Moments* held_;
};

constexpr int block_moment_bytes(int columns) { return BlockMoments<32>::kWarps * columns * sizeof(Moments); }

// What a channel norm multiplies a pixel by.
struct ChannelFactor {
  // Over the four lanes that share a pixel.
  __device__ static float add_lanes(float squares) {
    squares += __shfl_xor_sync(~0u, squares, 1);
    return squares + __shfl_xor_sync(~0u, squares, 2);
  }
  __device__ float operator()(float squares) const {
    const float length = sqrtf(squares + epsilon);
    return 1.f / (length < floor ? floor : length);  // NaN stays NaN.
  }

  float epsilon, floor;
};

}  // namespace trtconv
