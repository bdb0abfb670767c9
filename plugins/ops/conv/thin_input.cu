// Layers with one to four input channels, in 16 bits. The main loop would multiply their padding too. Here K holds
// only real channels, and each lane gathers its part of an mma fragment straight from the input.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/instructions.cuh"
#include "kernels/launching.cuh"
#include "ops/conv/thin_window.cuh"

namespace trtconv {
namespace {

using namespace thin;

constexpr int kThreads = 256, kWarps = kThreads / 32, kColumns = 32;

struct Layer {
  const uint16_t *input, *weights;
  WindowGeometry g;
  RasterOrder pixels;
  TapOrder taps;
  Divisor channels;
  int rows, columns, steps;  // A step is 16 of K.

  size_t shared_bytes() const { return size_t{16} * steps * (sizeof(Element) + 2 * kColumns); }
};

// Weights are stored as lanes read them: [step, pair of 8-column blocks, lane, 8]. The columns are dealt so that a
// lane's accumulators are eight neighbouring channels.
__device__ void prepare(const Layer& layer, Element* elements, uint16_t* fragments) {
  const WindowGeometry& g = layer.g;
  const int taps = g.kernel[0] * g.kernel[1] * g.kernel[2];
  for (int k = threadIdx.x; k < 16 * layer.steps; k += kThreads) {
    const auto [tap, channel] = layer.channels.divide(k);
    elements[k] = Element::at(g, layer.taps, tap, channel);
  }
  for (int i = threadIdx.x; i < 16 * layer.steps * kColumns; i += kThreads) {
    const int lane = i / 8 % 32, block = i / 256 % 2 * 2 + i % 8 / 4;
    const auto [tap, channel] = layer.channels.divide(i / 512 * 16 + lane % 4 * 4 + i % 4);
    const int column = blockIdx.y * kColumns + lane / 8 * 8 + block * 2 + lane / 4 % 2;
    fragments[i] =
        tap < taps && column < layer.columns ? layer.weights[(column * taps + tap) * kChannelAlignment + channel] : 0;
  }
}

// A warp takes 32 pixels at a time.
template <class T>
__global__ __launch_bounds__(kThreads, 2) void thin_input(const __grid_constant__ Layer layer,
                                                          const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  pdl_wait();
  extern __shared__ uint4 tables[];
  uint4 *elements = tables, *fragments = tables + 8 * layer.steps;
  prepare(layer, reinterpret_cast<Element*>(elements), reinterpret_cast<uint16_t*>(fragments));
  __syncthreads();

  const int lane = threadIdx.x % 32, channel = blockIdx.y * kColumns + lane % 4 * kRunWidth;
  const int count = min(kRunWidth, layer.columns - channel);
  for (int64_t first = (blockIdx.x * kWarps + threadIdx.x / 32) * 32; first < layer.rows;
       first += gridDim.x * kThreads) {
    const thin::Window own(layer.g, layer.pixels(min(static_cast<int>(first) + lane, layer.rows - 1)));
    const thin::Window windows[4] = {own.from_lane(lane / 4), own.from_lane(lane / 4 + 8), own.from_lane(lane / 4 + 16),
                                     own.from_lane(lane / 4 + 24)};
    float accumulators[2][4][4] = {};
#pragma unroll 2
    for (int step = 0; step < layer.steps; ++step) {
      const uint4 low = elements[8 * step + lane % 4 * 2], high = elements[8 * step + lane % 4 * 2 + 1];
      const uint4 left = fragments[64 * step + lane], right = fragments[64 * step + 32 + lane];
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const uint32_t a[4] = {
            windows[2 * m].read_pair(layer.input, low), windows[2 * m + 1].read_pair(layer.input, low),
            windows[2 * m].read_pair(layer.input, high), windows[2 * m + 1].read_pair(layer.input, high)};
        gemm::mma<T>(accumulators[m][0], a, left.x, left.y);
        gemm::mma<T>(accumulators[m][1], a, left.z, left.w);
        gemm::mma<T>(accumulators[m][2], a, right.x, right.y);
        gemm::mma<T>(accumulators[m][3], a, right.z, right.w);
      }
    }
    gemm::AccumulatorRun values[4];
    int pixels[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < kRunWidth; ++j) values[i][j] = accumulators[i / 2][j / 2][i % 2 * 2 + j % 2];
      const int row = static_cast<int>(first) + 8 * i + lane / 4;
      pixels[i] = row < layer.rows ? row : -1;
    }
    if (count > 0) epilogue.store(channel, count, pixels, values);
  }
}

}  // namespace

bool try_thin_input(const ConvLaunch& launch) {
  const WindowGeometry& g = launch.window;
  const Tensor& output = launch.output();
  const Device device = current_device();
  if (!suits(launch)) return false;
  const Layer layer = {launch.input.as<uint16_t>(),
                       launch.weight.as<uint16_t>(),
                       g,
                       RasterOrder(g.output),
                       TapOrder(g.kernel),
                       Divisor(launch.group_channels),
                       static_cast<int>(output.size(0) * output.volume(2)),
                       static_cast<int>(output.size(1)),
                       ceil_div(g.taps() * launch.group_channels, 16)};
  // Each 32 columns gather the input again, so a wide or deep layer is better off on the main loop.
  const int column_tiles = ceil_div(layer.columns, kColumns);
  if (column_tiles * launch.group_channels > 2 * kMostInputs || layer.shared_bytes() > 48 * 1024) return false;
  const dim3 blocks(std::min<unsigned>(block_count(layer.rows, kThreads), ceil_div(2 * device.sm_count, column_tiles)),
                    column_tiles);
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    launch_kernel(thin_input<T>, {blocks, kThreads, layer.shared_bytes()}, launch.call.stream, layer,
                  gemm::FusedEpilogue<T>(launch.fusion, output));
  });
  return true;
}

}  // namespace trtconv
