// Flex-Convolution in 16 bits for layers whose weights fit into shared memory. No warp waits for another's gathers.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/warp_tile.cuh"
#include "kernels/launching.cuh"
#include "ops/flex_conv/sources.cuh"

namespace trtconv {
namespace {

constexpr int kThreads = 384, kRows = 2, kColumns = 64, kMostAxes = 3, kNeighbours = 2 * gemm::kQuadLanes;
constexpr uint32_t kNone = ~0u;

template <class T>
struct Layer {
  VectorMap<T> input;
  const T* weights;
  const float* positions;
  const int* neighbours;
  gemm::ResidentWeights resident;
  Divisor points, tap_vectors;  // The latter rounded up to whole quads.
  int rows, columns, axes, count;
};

// A point's four sums for one vector of channels: by each axis's distance, and last the plain one. A quad's lanes look
// up two neighbours each, and exchange them.
template <class T>
__device__ void gather(const Layer<T>& layer, int row, int vector, Vector<T> (&results)[kMostAxes + 1]) {
  const auto [cloud, point] = layer.points.divide(row);
  const uint32_t size = layer.points.value();
  const float* positions = layer.positions + cloud * layer.axes * size;
  const auto from_lane = [](auto value, int lane) { return __shfl_sync(~0u, value, lane, gemm::kQuadLanes); };
  float sums[kMostAxes + 1][kRunWidth] = {};
#pragma unroll 1
  for (int first = 0; first < layer.count; first += kNeighbours) {
    uint32_t own[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int entry = first + 2 * gemm::quad_lane() + i;
      own[i] = entry < layer.count ? __ldg(layer.neighbours + ((cloud * layer.count + entry) * size + point)) : kNone;
    }
    Vector<T> features[kNeighbours] = {};
#pragma unroll
    for (int k = 0; k < kNeighbours; ++k) {
      const uint32_t source = from_lane(own[k % 2], k / 2);
      if (source < size && vector < layer.input.pitch)
        features[k] = layer.input.load((cloud * size + source) * layer.input.pitch + vector);
    }
    float distances[2][kMostAxes] = {};
#pragma unroll
    for (int i = 0; i < 2 * kMostAxes; ++i) {
      const float* axis = positions + i / 2 * size;
      if (i / 2 < layer.axes && own[i % 2] < size)
        distances[i % 2][i / 2] = __ldg(axis + own[i % 2]) - __ldg(axis + point);
    }
#pragma unroll
    for (int k = 0; k < kNeighbours; ++k) {
#pragma unroll
      for (int t = 0; t <= kMostAxes; ++t) {
        const float factor = t < kMostAxes ? from_lane(distances[k % 2][t % kMostAxes], k / 2) : 1.f;
#pragma unroll
        for (int i = 0; i < kRunWidth; ++i) sums[t][i] = fmaf(factor, features[k][i], sums[t][i]);
      }
    }
  }
#pragma unroll
  for (int t = 0; t <= kMostAxes; ++t) results[t] = Vector<T>::from_floats(sums[t]);
}

template <class T>
__global__ __launch_bounds__(kThreads, 1) void resident_flex(const __grid_constant__ Layer<T> layer,
                                                             const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  pdl_wait();
  extern __shared__ uint4 resident_memory[];
  const uint32_t memory = gemm::shared_address(resident_memory);
  const int tap_vectors = layer.tap_vectors.value();
  layer.resident.fill(memory, [&](int column, int index) {
    const Divisor::Result place = layer.tap_vectors.divide(index);
    const bool real = column < layer.columns && place.quotient <= layer.axes && place.remainder < layer.input.pitch;
    const int vector = (column * (layer.axes + 1) + place.quotient) * layer.input.pitch + place.remainder;
    return real ? Vector<T>::load(layer.weights + vector * kRunWidth) : Vector<T>{};
  });
  __syncthreads();

  constexpr int kBlockRows = kThreads / 32 * 8 * kRows;
  for (int64_t top = blockIdx.x * kBlockRows + threadIdx.x / 32 * 8 * kRows; top < layer.rows;
       top += gridDim.x * kBlockRows) {
    const int upper = static_cast<int>(top) + gemm::quad_row(0), lower = upper + 8;
    gemm::WarpTile<T, kRows, kColumns> tile;
#pragma unroll 1
    for (int first = 0; first < tap_vectors; first += gemm::kQuadLanes) {
      Vector<T> sums[kRows][kMostAxes + 1];
      gather(layer, min(upper, layer.rows - 1), first + gemm::quad_lane(), sums[0]);
      gather(layer, min(lower, layer.rows - 1), first + gemm::quad_lane(), sums[1]);
#pragma unroll
      for (int t = 0; t <= kMostAxes; ++t) {
        if (t < layer.axes || t == kMostAxes)
          tile.add({sums[0][t], sums[1][t]}, layer.resident, memory, min(t, layer.axes) * tap_vectors + first);
      }
    }
    tile.deliver(epilogue, 0, layer.columns, {upper < layer.rows ? upper : -1, lower < layer.rows ? lower : -1});
  }
}

}  // namespace

bool try_resident_flex(const Call& call, const Tensor& features, const Fusion& fusion) {
  const Tensor &weight = call.inputs[kFlexWeight], &neighbours = call.inputs[kFlexNeighbours];
  const Device device = current_device();
  const int axes = static_cast<int>(weight.size(1)) - 1;
  // Only a staged copy is known to have zeros in its padding.
  const bool is_clean = features.size(1) % kRunWidth == 0 || features.data != call.inputs[kFlexFeatures].data;
  if (!HalfTypes::contains(features.type) || device.compute_capability < call.precision.compute_capability ||
      call.tactic.tile_columns != 0 || call.tactic.splits != 0 || axes > kMostAxes || weight.size(0) > kColumns ||
      weight.size(2) > 1 << 10 || !is_clean)
    return false;
  const int tap_vectors = ceil_div<int>(weight.size(2), kRunWidth * gemm::kQuadLanes) * gemm::kQuadLanes;
  const gemm::ResidentWeights resident(kColumns, (axes + 1) * tap_vectors);
  if (resident.bytes() > device.shared_bytes) return false;
  const int rows = static_cast<int>(features.size(0) * features.size(2));
  dispatch_dtype(HalfTypes{}, features.type, [&](auto element) {
    using T = decltype(element);
    const Layer<T> layer = {VectorMap<T>(features),
                            weight.as<T>(),
                            call.inputs[kFlexPositions].as<float>(),
                            neighbours.as<int>(),
                            resident,
                            Divisor(features.size(2)),
                            Divisor(tap_vectors),
                            rows,
                            static_cast<int>(weight.size(0)),
                            axes,
                            static_cast<int>(neighbours.size(1))};
    const unsigned blocks = std::min(ceil_div(rows, kThreads / 2), device.sm_count);
    launch_kernel(resident_flex<T>, {blocks, kThreads, resident.bytes()}, call.stream, layer,
                  gemm::FusedEpilogue<T>(fusion, call.outputs[0]));
  });
  return true;
}

}  // namespace trtconv
