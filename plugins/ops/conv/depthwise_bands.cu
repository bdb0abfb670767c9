// Depthwise layers with cubic kernels and stride 1 on the tensor cores, in 16 bits.
//
// Along a line, a convolution is a product with a banded matrix. Each warp has one channel, and holds its bands in
// registers. A block moves through the depth, turns each plane of its tile from channels-last into one image for each
// warp, and adds it to all the planes of the output that it reaches.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/warp_tile.cuh"
#include "kernels/knob.h"
#include "kernels/launching.cuh"
#include "kernels/pixel_order.cuh"
#include "ops/conv/conv.h"

namespace trtconv {
namespace {

constexpr int kSide = 16;  // Of a tile.
// With this many elements a line, neither the inputs nor the results meet bank conflicts.
constexpr int kPitch = kSide + 8;

template <class T>
struct Layer {
  VectorMap<T> input;
  const T* weights;
  WindowGeometry g;
  RasterOrder tiles;  // Their depth is `planes`.
  Divisor channel_blocks;
  int channels, planes, ahead;
};

template <int kKernel>
struct BandShape {
  static constexpr int kVectors = kKernel < 7 ? 2 : 1;  // The larger bands leave registers for eight warps only.
  static constexpr int kChannels = kVectors * kRunWidth, kThreads = 32 * kChannels;
  static constexpr int kLines = kSide + kKernel - 1, kPairs = kLines * kPitch / 2;

  struct Stage {
    uint32_t inputs[kVectors][kRunWidth * kPairs + 16];
    float results[kChannels][kSide * kPitch + 2];
  };
};

// B[k, n] is the weight k - n of a line of the kernel.
template <class T, int kKernel>
__device__ void load_bands(const Layer<T>& layer, int channel, uint32_t (&bands)[kKernel * kKernel][2]) {
  const auto* weights = reinterpret_cast<const uint16_t*>(layer.weights) + min(channel, layer.channels - 1);
  const int pitch = layer.input.pitch * kRunWidth, first = 2 * gemm::quad_lane() - gemm::quad_row(0);
#pragma unroll
  for (int line = 0; line < kKernel * kKernel; ++line) {
    // A band is at most eight wide, so a lane has weights in only one of its two registers for each half.
    bands[line][0] = bands[line][1] = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int tap = first + i & 7;
      const uint32_t weight = tap < kKernel ? __ldg(weights + (line * kKernel + tap) * pitch) << 16 * i : 0;
      bands[line][0] |= first + i >= 0 ? weight : 0, bands[line][1] |= first + i < 0 ? weight : 0;
    }
  }
}

template <class T, int kKernel>
__global__ __launch_bounds__(BandShape<kKernel>::kThreads, 1) void depthwise_bands(
    const __grid_constant__ Layer<T> layer, const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  using S = BandShape<kKernel>;
  pdl_wait();
  extern __shared__ uint4 band_memory[];
  auto* stages = reinterpret_cast<typename S::Stage*>(band_memory);
  const WindowGeometry& g = layer.g;
  const Divisor::Result block = layer.channel_blocks.divide(blockIdx.x);
  const Pixel tile = layer.tiles(block.quotient);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, vector = threadIdx.x % S::kVectors;
  const int item = threadIdx.x / S::kVectors, channel = block.remainder * S::kChannels + vector * kRunWidth;
  const int front = tile.at[0] * layer.planes, planes = min(layer.planes, g.output[0] - front);
  uint32_t bands[kKernel * kKernel][2];
  load_bands<T, kKernel>(layer, block.remainder * S::kChannels + warp, bands);

  // A thread brings two neighbouring pixels of each plane. The rest of a line stays zero.
  constexpr int kLinePairs = S::kLines / 2;
  static_assert(S::kLines * kLinePairs <= kSide * kSide);
  const uint32_t y = kSide * tile.at[1] - g.pad[1] + item / kLinePairs, x = kSide * tile.at[2] - g.pad[2] + item % kLinePairs * 2;
  const bool brings = item < S::kLines * kLinePairs, is_line = brings && y < g.input[1] && channel < layer.channels;
  const bool real[2] = {is_line && x < g.input[2], is_line && x + 1 < g.input[2]};
  const uint32_t first_pixel = (tile.image * g.input[0] * g.input[1] + y) * g.input[2] + x;
  for (int i = threadIdx.x; i < sizeof stages->inputs / 4; i += S::kThreads) (&stages[0].inputs[0][0])[i] = (&stages[1].inputs[0][0])[i] = 0;
  const int out_y = kSide * tile.at[1] + item / kSide, out_x = kSide * tile.at[2] + item % kSide;
  const bool finishes = out_y < g.output[1] && out_x < g.output[2] && channel < layer.channels;
  const int first_output = ((tile.image * g.output[0] + front) * g.output[1] + out_y) * g.output[2] + out_x;

  // In turn t, plane t + 1 is fetched, plane t is multiplied, and what plane t - 1 completed is stored.
  float sums[kKernel][2][4] = {};
#pragma unroll 1
  for (int turn = -1; turn < planes + kKernel; ++turn) {
    const uint32_t z = front - g.pad[0] + turn + 1;
    Vector<T> pixels[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t pixel = first_pixel + z * g.input[1] * g.input[2] + i;
      pixels[i] = Vector<T>::load_if(real[i] && z < g.input[0] && turn + 2 < planes + kKernel,
                                     layer.input.address(pixel * layer.input.pitch + channel / kRunWidth));
    }
    if (layer.ahead && z + layer.ahead < g.input[0] && turn + 2 + layer.ahead < planes + kKernel) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t pixel = first_pixel + (z + layer.ahead) * g.input[1] * g.input[2] + i;
        if (real[i]) asm volatile("prefetch.global.L2 [%0];" ::"l"(layer.input.address(pixel * layer.input.pitch + channel / kRunWidth)));
      }
    }
    __syncthreads();
    auto &stage = stages[turn & 1], &other = stages[~turn & 1];
    if (turn >= 0 && turn + 1 < planes + kKernel) {
      const uint32_t image = gemm::shared_address(&stage.inputs[warp / kRunWidth][warp % kRunWidth * S::kPairs]) + lane % 16 * kPitch * sizeof(T);
#pragma unroll
      for (int i = 0; i < 8 * kKernel; ++i) (&sums[0][0][0])[i] = i + 8 < 8 * kKernel ? (&sums[0][0][0])[i + 8] : 0.f;
#pragma unroll
      for (int v = 0; v < kKernel; ++v) {
        uint32_t left[4], right[2];
        gemm::load_matrices(left, image + v * kPitch * sizeof(T) + lane / 16 * kVectorBytes);
        gemm::load_matrices(right, image + v * kPitch * sizeof(T) + 2 * kVectorBytes);
#pragma unroll
        for (int j = 0; j < kKernel; ++j) {
          const auto& band = bands[(kKernel - 1 - j) * kKernel + v];
          gemm::mma<T>(sums[j][0], left, band[0], band[1]);
          gemm::mma<T>(sums[j][1], {left[2], left[3], right[0], right[1]}, band[0], band[1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* result = &stage.results[warp][gemm::quad_row(i % 2) * kPitch + i / 2 * 8 + 2 * gemm::quad_lane()];
        *reinterpret_cast<float2*>(result) = {sums[0][i / 2][i % 2 * 2], sums[0][i / 2][i % 2 * 2 + 1]};
      }
    }
    if (turn >= kKernel && finishes) {
      gemm::AccumulatorRun run[1];
#pragma unroll
      for (int i = 0; i < kRunWidth; ++i) run[0][i] = other.results[vector * kRunWidth + i][item / kSide * kPitch + item % kSide];
      epilogue.store(channel, min(kRunWidth, layer.channels - channel),
                     {first_output + (turn - kKernel) * g.output[1] * g.output[2]}, run);
    }
#pragma unroll
    for (int i = 0; i < kRunWidth && brings; ++i) {
      other.inputs[vector][i * S::kPairs + item / kLinePairs * (kPitch / 2) + item % kLinePairs] =
          __byte_perm(pixels[0].words[i / 2], pixels[1].words[i / 2], i % 2 ? 0x7632 : 0x5410);
    }
  }
}

template <class T, int kKernel>
bool try_bands(const ConvLaunch& launch, const Device& device) {
  using S = BandShape<kKernel>;
  const WindowGeometry& g = launch.window;
  constexpr size_t kBytes = 2 * sizeof(typename S::Stage);
  for (int axis = 0; axis < 3; ++axis) {
    if (g.kernel[axis] != kKernel || g.stride[axis] != 1 || g.dilation[axis] != 1) return false;
  }
  const int channel_blocks = ceil_div(launch.group_channels, S::kChannels);
  const int64_t columns = launch.input.size(0) * ceil_div(g.output[1], kSide) * ceil_div(g.output[2], kSide) * channel_blocks;
  // In cycles, as measured on an H200.
  constexpr int kStart = 3000, kTurn = kKernel == 3 ? 1700 : 2400;
  const auto cycles = [&](int planes) {
    return ceil_div<int64_t>(columns * ceil_div(g.output[0], planes), device.sm_count) * (kStart + int64_t{kTurn} * (planes + kKernel));
  };
  int planes = g.output[0];
  for (int parts = 2; parts <= 16; ++parts) {
    if (const int fewer = ceil_div(g.output[0], parts); cycles(fewer) < cycles(planes)) planes = fewer;
  }
  const int64_t strip_cycles = std::max<int64_t>(launch.output().volume() * (g.taps() + 25) / (66 * device.sm_count), 250 * g.taps()) + kStart;
  if (kBytes > device.shared_bytes || !knob("K_BANDS", cycles(planes) < strip_cycles)) return false;
  const Layer<T> layer = {VectorMap<T>(launch.input), launch.weight.as<T>(), g,
                          RasterOrder({ceil_div(g.output[0], planes), ceil_div(g.output[1], kSide), ceil_div(g.output[2], kSide)}),
                          Divisor(channel_blocks), launch.group_channels, planes, knob("K_AHEAD", 0)};
  launch_kernel(depthwise_bands<T, kKernel>, {block_count(columns * ceil_div(g.output[0], planes), 1), S::kThreads, kBytes},
                launch.call.stream, layer, gemm::FusedEpilogue<T>(launch.fusion, launch.output()));
  return true;
}

}  // namespace

bool try_depthwise_bands(const ConvLaunch& launch) {
  const Device device = current_device();
  if (!HalfTypes::contains(launch.input.type) || device.compute_capability < launch.call.precision.compute_capability)
    return false;
  bool launched = false;
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    launched = try_bands<T, 3>(launch, device) || try_bands<T, 5>(launch, device) || try_bands<T, 7>(launch, device);
  });
  return launched;
}

}  // namespace trtconv
