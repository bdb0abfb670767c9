// Narrow dense layers of stride 1 with mma.sync, in 16 bits. As in patches.cu, a block fetches a patch of the input
// once for all taps. Each warp has one plane of a cube of outputs, and 32 columns.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/warp_tile.cuh"
#include "kernels/launching.cuh"
#include "kernels/pixel_order.cuh"
#include "ops/conv/conv.h"

namespace trtconv {
namespace {

constexpr int kSide = 8, kThreads = 32 * kSide, kColumns = 32, kChannels = 2 * kRunWidth;
constexpr int kTapBytes = 2 * kColumns * kVectorBytes;

template <class T>
struct Layer {
  VectorMap<T> input;
  const T* weights;
  WindowGeometry g;
  RasterOrder cubes, cells;
  int channels, columns, taps;
  int line, plane, cell_count;  // Of the patch, in cells.
  int half_bytes;               // A stage's two vectors of channels lie apart, so that ldmatrix reads without gaps.
};

template <class T>
__device__ void fetch(const Layer<T>& layer, const Pixel& cube, int first_channel, uint32_t memory) {
  const WindowGeometry& g = layer.g;
  const int half = threadIdx.x % 2, channel = first_channel + half * kRunWidth;
  const int bytes = max(0, min(kRunWidth, layer.channels - channel)) * sizeof(T);
#pragma unroll 2
  for (int cell = threadIdx.x / 2; cell < layer.cell_count; cell += kThreads / 2) {
    const Pixel place = layer.cells(cell);
    uint32_t pixel = cube.image;
    bool real = bytes > 0;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const uint32_t at = kSide * cube.at[axis] - g.pad[axis] + place.at[axis];
      pixel = pixel * g.input[axis] + at, real &= at < g.input[axis];
    }
    gemm::copy_async<gemm::Cache::kL2Only>(
        memory + half * layer.half_bytes + cell * kVectorBytes,
        layer.input.address(real ? pixel * layer.input.pitch + channel / kRunWidth : 0), real ? bytes : 0);
  }
  const int place = threadIdx.x / 2 % kColumns, column = blockIdx.y * kColumns + gemm::dealt_column(place);
  for (int tap = threadIdx.x / (2 * kColumns); tap < layer.taps; tap += kThreads / (2 * kColumns)) {
    gemm::copy_async_if<gemm::Cache::kL2Only>(
        bytes > 0 && column < layer.columns,
        memory + 2 * layer.half_bytes + tap * kTapBytes + (half * kColumns + (place ^ 4 * half)) * kVectorBytes,
        layer.weights + ((column * layer.taps + tap) * layer.input.pitch * kRunWidth + channel));
  }
  gemm::commit_copies();
  gemm::wait_for_copies<0>();
}

template <class T>
__global__ __launch_bounds__(kThreads,
                             2) void portable_patch_conv(const __grid_constant__ Layer<T> layer,
                                                         const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  pdl_wait();
  extern __shared__ uint4 patch_memory[];
  const uint32_t memory = gemm::shared_address(patch_memory);
  const WindowGeometry& g = layer.g;
  const Pixel cube = layer.cubes(blockIdx.x);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, half = lane / 8 % 2;
  const uint32_t patch =
      memory + lane / 16 * layer.half_bytes + (warp * layer.plane + half * layer.line + lane % 8) * kVectorBytes;
  gemm::WarpTile<T, 2, kColumns> tiles[kSide / 2];
#pragma unroll 1
  for (int channel = 0; channel < layer.channels; channel += kChannels) {
    __syncthreads();
    fetch(layer, cube, channel, memory);
    __syncthreads();
    uint32_t weights =
        memory + 2 * layer.half_bytes + (half * kColumns + lane / 16 * 8 + (lane % 8 ^ 4 * half)) * kVectorBytes;
#pragma unroll 1
    for (int u = 0; u < g.kernel[0]; ++u) {
#pragma unroll 1
      for (int v = 0; v < g.kernel[1]; ++v) {
        uint32_t rows = patch + (u * g.dilation[0] * layer.plane + v * g.dilation[1] * layer.line) * kVectorBytes;
#pragma unroll 1
        for (int w = 0; w < g.kernel[2]; ++w, weights += kTapBytes, rows += g.dilation[2] * kVectorBytes) {
          uint32_t a[kSide / 2][4], b[2][4];
#pragma unroll
          for (int i = 0; i < 2; ++i) gemm::load_matrices(b[i], weights + 16 * i * kVectorBytes);
#pragma unroll
          for (int m = 0; m < kSide / 2; ++m) gemm::load_matrices(a[m], rows + 2 * m * layer.line * kVectorBytes);
#pragma unroll
          for (int i = 0; i < 2 * kSide; ++i)
            gemm::mma<T>(tiles[i / 4].accumulators[0][i % 4], a[i / 4], b[i % 4 / 2][i % 2 * 2],
                         b[i % 4 / 2][i % 2 * 2 + 1]);
        }
      }
    }
  }
  const int z = kSide * cube.at[0] + warp, x = kSide * cube.at[2] + gemm::quad_row(0), first = blockIdx.y * kColumns;
  const auto pixel = [&](int y) {
    const bool real = z < g.output[0] && y < g.output[1] && x < g.output[2];
    return real ? ((cube.image * g.output[0] + z) * g.output[1] + y) * g.output[2] + x : -1;
  };
  // The lines move up through the registers, so that the epilogue's code exists once.
#pragma unroll 1
  for (int y = kSide * cube.at[1]; y < kSide * (cube.at[1] + 1); y += 2) {
    tiles[0].deliver(epilogue, first, min(first + kColumns, layer.columns), {pixel(y), pixel(y + 1)});
#pragma unroll
    for (int m = 1; m < kSide / 2; ++m) tiles[m - 1] = tiles[m];
  }
}

}  // namespace

bool try_portable_patches(const ConvLaunch& launch) {
  const Device device = current_device();
  const WindowGeometry& g = launch.window;
  const int columns = static_cast<int>(launch.output().size(1));
  if ((device.hopper && !launch.call.tactic.portable) || !HalfTypes::contains(launch.input.type) ||
      device.compute_capability < launch.call.precision.compute_capability || columns > 96 || g.taps() < 8 ||
      launch.group_channels <= kRunWidth)
    return false;
  int cubes[3], sides[3];
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t side = kSide + int64_t{g.kernel[axis] - 1} * g.dilation[axis];
    if (g.stride[axis] != 1 || side > 4 * kSide) return false;
    sides[axis] = static_cast<int>(side), cubes[axis] = ceil_div(g.output[axis], kSide);
  }
  const int cells = sides[0] * sides[1] * sides[2], half_bytes = (ceil_div(cells, 8) * 8 + 4) * kVectorBytes;
  const size_t bytes = 2 * half_bytes + size_t{kTapBytes} * g.taps();
  const int64_t count = launch.input.size(0) * cubes[0] * cubes[1] * cubes[2], across = ceil_div(columns, kColumns);
  // It is about twice as quick as the main loop, so its waves of cubes may be up to half empty.
  const int64_t paid = ceil_div<int64_t>(count * across, device.sm_count) * device.sm_count * kSide * kSide * kSide;
  if (bytes > device.shared_bytes || paid > 2 * across * launch.output().size(0) * launch.output().volume(2))
    return false;
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    const Layer<T> layer = {VectorMap<T>(launch.input),
                            launch.weight.as<T>(),
                            g,
                            RasterOrder(cubes),
                            RasterOrder(sides),
                            launch.group_channels,
                            columns,
                            g.taps(),
                            sides[2],
                            sides[1] * sides[2],
                            cells,
                            half_bytes};
    launch_kernel(portable_patch_conv<T>, {dim3(block_count(count, 1), static_cast<unsigned>(across)), kThreads, bytes},
                  launch.call.stream, layer, gemm::FusedEpilogue<T>(launch.fusion, launch.output()));
  });
  return true;
}

}  // namespace trtconv
