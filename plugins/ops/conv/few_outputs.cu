// Layers in 16 bits with so few output channels that all taps of a plane fit among an mma's columns.
//
// Each input pixel is then multiplied once, by the weights of every tap, and an output adds up the products of the
// pixels under its window. Only depth and the channels are in K.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/warp_tile.cuh"
#include "kernels/launching.cuh"
#include "kernels/pixel_order.cuh"
#include "ops/conv/conv.h"

namespace trtconv {
namespace {

// A block takes a patch of the input, and each warp a line of it.
constexpr int kLines = 16, kWidth = 32, kThreads = kLines * kWidth, kProductPitch = kThreads + 1;

template <class T>
struct Layer {
  VectorMap<T> input;
  const T* weights;
  WindowGeometry g;
  gemm::ResidentWeights resident;
  RasterOrder tiles;  // Depth runs fastest, so that the planes which a tile shares with the next are still in L2.
  Divisor pixel_vectors, outputs;
  int channels, height, width, count;  // A tile's outputs, and the number of tiles.

  __host__ __device__ int columns() const { return g.kernel[1] * g.kernel[2] * outputs.value(); }
};

template <class T, int kColumns>
__device__ void multiply_line(const Layer<T>& layer, uint32_t memory, int image, const int (&origin)[3],
                              float* products) {
  constexpr int kRows = 4, kSteps = kColumns == 32 ? 3 : 2;
  const WindowGeometry& g = layer.g;
  const unsigned y = origin[1] + threadIdx.x / kWidth;
  const int vectors = y < g.input[1] ? g.kernel[0] * layer.pixel_vectors.value() : 0;
  gemm::WarpTile<T, kRows, kColumns> tile;
#pragma unroll 1
  for (int first = 0; first < vectors; first += kSteps * gemm::kQuadLanes) {
    Vector<T> a[kSteps][kRows] = {};
    int channels[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto [plane, vector] = layer.pixel_vectors.divide(first + step * gemm::kQuadLanes + gemm::quad_lane());
      const unsigned z = origin[0] + plane * g.dilation[0];
      const uint32_t line = ((image * g.input[0] + z) * g.input[1] + y) * g.input[2];
      channels[step] = layer.channels - vector * kRunWidth;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const unsigned x = origin[2] + gemm::quad_row(i);
        if (plane < g.kernel[0] && z < g.input[0] && x < g.input[2])
          a[step][i] = layer.input.load((line + x) * layer.input.pitch + vector);
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (first + step * gemm::kQuadLanes >= vectors) break;
      if (layer.channels % kRunWidth != 0) {
#pragma unroll
        for (Vector<T>& vector : a[step]) vector.keep_first(channels[step]);
      }
      tile.add(a[step], layer.resident, memory, first + step * gemm::kQuadLanes);
    }
  }
  __syncthreads();  // The tile before may still be read.
  tile.for_each_run([&](int column, gemm::AccumulatorRun(&runs)[kRows]) {
#pragma unroll
    for (int i = 0; i < kRows * kRunWidth; ++i) {
      const int own = column + i / kRows, pixel = threadIdx.x / kWidth * kWidth + gemm::quad_row(i % kRows);
      if (own < layer.columns()) products[own * kProductPitch + pixel] = runs[i % kRows][i / kRows];
    }
  });
  __syncthreads();
}

template <class T, int kColumns>
__global__ __launch_bounds__(kThreads, 1) void few_outputs(const __grid_constant__ Layer<T> layer,
                                                           const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  pdl_wait();
  extern __shared__ uint4 resident_memory[];
  const uint32_t memory = gemm::shared_address(resident_memory);
  float* products = reinterpret_cast<float*>(resident_memory + layer.resident.bytes() / kVectorBytes);
  const WindowGeometry& g = layer.g;
  const int plane_taps = g.kernel[1] * g.kernel[2], outputs = layer.outputs.value();
  layer.resident.fill(memory, [&](int column, int index) {
    const Divisor::Result tap = layer.outputs.divide(column), plane = layer.pixel_vectors.divide(index);
    const int entry = (tap.remainder * g.kernel[0] + plane.quotient) * plane_taps + tap.quotient;
    const T* source = layer.weights + (entry * layer.pixel_vectors.value() + plane.remainder) * kRunWidth;
    return tap.quotient < plane_taps && plane.quotient < g.kernel[0] ? source : nullptr;
  });

  for (int index = blockIdx.x; index < layer.count; index += gridDim.x) {
    const Pixel tile = layer.tiles(index);
    const int z = tile.at[2], top = tile.at[0] * layer.height, left = tile.at[1] * layer.width;
    multiply_line<T, kColumns>(layer, memory, tile.image, {z * g.stride[0] - g.pad[0], top - g.pad[1], left - g.pad[2]},
                               products);
    const int y = threadIdx.x / kWidth, x = threadIdx.x % kWidth;
    if (y >= min(layer.height, g.output[1] - top) || x >= min(layer.width, g.output[2] - left)) continue;
    gemm::AccumulatorRun sums[1] = {};
    const float* column = products + threadIdx.x;
    for (int v = 0; v < g.kernel[1]; ++v) {
      for (int w = 0; w < g.kernel[2]; ++w, column += outputs * kProductPitch) {
#pragma unroll
        for (int i = 0; i < kRunWidth; ++i) {
          if (i < outputs) sums[0][i] += column[i * kProductPitch + v * g.dilation[1] * kWidth + w * g.dilation[2]];
        }
      }
    }
    const int pixel[1] = {((tile.image * g.output[0] + z) * g.output[1] + top + y) * g.output[2] + left + x};
    epilogue.store(0, outputs, pixel, sums);
  }
}

}  // namespace

bool try_few_outputs(const ConvLaunch& launch) {
  const WindowGeometry& g = launch.window;
  const Device device = current_device();
  const int64_t outputs = launch.output().size(1), columns = outputs * g.kernel[1] * g.kernel[2];
  const int64_t height = kLines - (g.kernel[1] - 1) * int64_t{g.dilation[1]},
                width = kWidth - (g.kernel[2] - 1) * int64_t{g.dilation[2]};
  const int vectors = ceil_div(launch.group_channels, kRunWidth);
  if (!HalfTypes::contains(launch.input.type) || device.compute_capability < launch.call.precision.compute_capability ||
      outputs > kRunWidth || columns > 64 || g.stride[1] != 1 || g.stride[2] != 1 || height < kLines / 2 ||
      width < kWidth / 2 || int64_t{vectors} * g.kernel[0] > 1 << 10)
    return false;
  const gemm::ResidentWeights resident(columns <= 32 ? 32 : 64, g.kernel[0] * vectors);
  const size_t bytes = resident.bytes() + columns * kProductPitch * sizeof(float);
  const int sizes[3] = {ceil_div<int>(g.output[1], height), ceil_div<int>(g.output[2], width), g.output[0]};
  const int count = static_cast<int>(launch.input.size(0)) * sizes[0] * sizes[1] * sizes[2];
  // A long sum for few pixels needs the main loop's split-K.
  if (bytes > device.shared_bytes || (launch.group_channels > 128 && 4 * count < device.sm_count)) return false;
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    const Layer<T> layer = {VectorMap<T>(launch.input),
                            launch.weight.as<T>(),
                            g,
                            resident,
                            RasterOrder(sizes),
                            Divisor(vectors),
                            Divisor(outputs),
                            launch.group_channels,
                            static_cast<int>(height),
                            static_cast<int>(width),
                            count};
    launch_kernel(columns <= 32 ? few_outputs<T, 32> : few_outputs<T, 64>,
                  {static_cast<unsigned>(std::min(count, device.sm_count)), kThreads, bytes}, launch.call.stream, layer,
                  gemm::FusedEpilogue<T>(launch.fusion, launch.output()));
  });
  return true;
}

}  // namespace trtconv
