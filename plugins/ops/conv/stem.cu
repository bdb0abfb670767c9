// Layers with up to four input channels and a large kernel, as video networks start with. A vector of K is two taps.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/warp_tile.cuh"
#include "kernels/launching.cuh"
#include "ops/conv/thin_window.cuh"

namespace trtconv {
namespace {

constexpr int kThreads = 512, kRows = 4;

template <class T>
struct Layer {
  const T *input, *weights;
  WindowGeometry g;
  gemm::ResidentWeights resident;
  StripOrder pixels;
  TapOrder tap_order;
  int rows, columns, channels, taps, vectors;
};

template <class T, int kColumns>
__global__ __launch_bounds__(kThreads, 1) void stem(const __grid_constant__ Layer<T> layer,
                                                    const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  pdl_wait();
  extern __shared__ uint4 resident_memory[];
  const uint32_t memory = gemm::shared_address(resident_memory);
  uint4* pairs = resident_memory + layer.resident.bytes() / kVectorBytes;
  const int first_column = blockIdx.y * kColumns;
  const auto four = [](const T* source, bool wanted) {
    return wanted ? __ldg(reinterpret_cast<const uint2*>(source)) : uint2{};
  };
  layer.resident.fill(memory, [&](int column, int vector) {
    const bool real = first_column + column < layer.columns;
    const T* source = layer.weights + ((first_column + column) * layer.taps + 2 * vector) * kChannelAlignment;
    const uint2 low = four(source, real && 2 * vector < layer.taps);
    const uint2 high = four(source + kChannelAlignment, real && 2 * vector + 1 < layer.taps);
    return Vector<T>{{low.x, low.y, high.x, high.y}};
  });
  for (int tap = threadIdx.x; tap < 2 * layer.vectors; tap += kThreads)
    reinterpret_cast<thin::Element*>(pairs)[tap] = thin::Element::at(layer.g, layer.tap_order, tap, 0);
  __syncthreads();

  Vector<T> kept = {{~0u, ~0u}};  // The input's padding may hold anything.
  kept.keep_first(layer.channels);
  for (int64_t top = blockIdx.x * kThreads + threadIdx.x / 32 * 32; top < layer.rows; top += gridDim.x * kThreads) {
    const int row = static_cast<int>(top) + threadIdx.x % 32;
    const Pixel pixel = layer.pixels(min(row, layer.rows - 1));
    const thin::Window own(layer.g, pixel);
    const thin::Window windows[kRows] = {own.from_lane(gemm::quad_row(0)), own.from_lane(gemm::quad_row(1)),
                                         own.from_lane(gemm::quad_row(2)), own.from_lane(gemm::quad_row(3))};
    gemm::WarpTile<T, kRows, kColumns> tile;
#pragma unroll 2
    for (int first = 0; first < layer.vectors; first += gemm::kQuadLanes) {
      const uint4 pair = pairs[first + gemm::quad_lane()];
      Vector<T> a[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const uint2 low = four(layer.input + (windows[i].start + pair.x), (pair.y & ~windows[i].inside) == 0);
        const uint2 high = four(layer.input + (windows[i].start + pair.z), (pair.w & ~windows[i].inside) == 0);
        a[i] = {{low.x & kept.words[0], low.y & kept.words[1], high.x & kept.words[0], high.y & kept.words[1]}};
      }
      tile.add(a, layer.resident, memory, first);
    }
    int pixels[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      pixels[i] = __shfl_sync(~0u, row < layer.rows ? pixel.index : -1, gemm::quad_row(i));
    tile.deliver(epilogue, first_column, layer.columns, pixels);
  }
}

}  // namespace

bool try_stem(const ConvLaunch& launch) {
  if (!thin::suits(launch)) return false;
  const Device device = current_device();
  const Tensor& output = launch.output();
  const int taps = launch.window.taps(), vectors = ceil_div(taps, 2 * gemm::kQuadLanes) * gemm::kQuadLanes;
  const int rows = static_cast<int>(output.size(0) * output.volume(2)), columns = static_cast<int>(output.size(1));
  const auto bytes = [&](int width) { return gemm::ResidentWeights(width, vectors).bytes() + vectors * kVectorBytes; };
  const int width = columns > 32 && bytes(64) <= device.shared_bytes ? 64 : 32, across = ceil_div(columns, width);
  // Every block reads all its weights, which few pixels would not repay.
  if (bytes(width) > device.shared_bytes || across > 2 || rows < device.sm_count * kThreads / 4) return false;
  const dim3 blocks(std::min(ceil_div(rows, kThreads), ceil_div(device.sm_count, across)), across);
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    const Layer<T> layer = {launch.input.as<T>(),
                            launch.weight.as<T>(),
                            launch.window,
                            gemm::ResidentWeights(width, vectors),
                            StripOrder(launch.window),
                            TapOrder(launch.window.kernel),
                            rows,
                            columns,
                            launch.group_channels,
                            taps,
                            vectors};
    launch_kernel(width == 32 ? stem<T, 32> : stem<T, 64>, {blocks, kThreads, bytes(width)}, launch.call.stream, layer,
                  gemm::FusedEpilogue<T>(launch.fusion, output));
  });
  return true;
}

}  // namespace trtconv
