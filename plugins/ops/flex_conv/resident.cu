// Flex-Convolution in 16 bits for layers whose weights fit into shared memory. No warp waits for another's gathers, and
// the sums over the neighbours are products on the tensor cores too.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/warp_tile.cuh"
#include "kernels/launching.cuh"
#include "ops/flex_conv/sources.cuh"

namespace trtconv {
namespace {

constexpr int kRows = 2, kColumns = 64, kMostAxes = 3, kNeighbours = 2 * gemm::kQuadLanes;
constexpr int kPassVectors = 8;  // 64 channels at a time.
constexpr int kRowBytes = kPassVectors * kVectorBytes, kWarpBytes = 8 * kNeighbours * kRowBytes;
constexpr uint32_t kNone = ~0u;

// The accumulators of several passes need more registers.
constexpr int most_warps(bool one_pass) { return one_pass ? 16 : 12; }

template <class T>
struct Layer {
  VectorMap<T> input;
  const T* weights;
  const float* positions;
  const int* neighbours;
  gemm::ResidentWeights resident;
  Divisor points;
  int rows, columns, axes, count, passes;
};

// The sums of each quad's point: by each axis's distance, and last the plain one. A lane has one pair of each vector.
//
// K is eight neighbours each of two points. A holds those points' factors in their own rows, and zeros in the others.
// B holds the features, which pass through the warp's `buffer`.
template <class T>
__device__ void gather(const Layer<T>& layer, int row, int first_vector, uint32_t buffer,
                       Vector<T> (&results)[kMostAxes + 1][2]) {
  const auto [cloud, point] = layer.points.divide(row);
  const uint32_t size = layer.points.value(), vector = first_vector + threadIdx.x % 8;
  const float* positions = layer.positions + cloud * layer.axes * size;
  float sums[2][kRunWidth][4] = {};
#pragma unroll 1
  for (int first = 0; first < layer.count; first += kNeighbours) {
    uint32_t own[2], starts[2], lane = threadIdx.x % 32;
    asm volatile("" : "+r"(lane));  // Or all that follows from it is hoisted, and then spilled.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int entry = first + 2 * gemm::quad_lane() + i;
      own[i] = entry < layer.count ? __ldg(layer.neighbours + ((cloud * layer.count + entry) * size + point)) : kNone;
      starts[i] = own[i] < size ? (cloud * size + own[i]) * layer.input.pitch : kNone;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t start = __shfl_sync(~0u, starts[i % 2], i / 2 * gemm::kQuadLanes + lane / 8),
                     entry = lane / 8 * 2 + i % 2;
      gemm::copy_async_if<gemm::Cache::kL1>(
          start != kNone && vector < layer.input.pitch,
          buffer + (i / 2 * kNeighbours + entry) * kRowBytes + (lane % 8 ^ entry) * kVectorBytes,
          layer.input.address(start + vector));
    }
    gemm::commit_copies();
    float distances[2 * (kMostAxes + 1)] = {0.f, 0.f, 0.f, 0.f, 0.f, 0.f, 1.f, 1.f};
#pragma unroll
    for (int i = 0; i < 2 * kMostAxes; ++i) {
      const float* axis = positions + i / 2 * size;
      if (i / 2 < layer.axes && own[i % 2] < size) distances[i] = __ldg(axis + own[i % 2]) - __ldg(axis + point);
    }
    const Vector<T> factors = Vector<T>::from_floats(distances);
    gemm::wait_for_copies<0>();
    __syncwarp();
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      uint32_t a[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        a[i / 4][i % 4] = gemm::quad_row(0) == 2 * pair + i % 4 / 2 ? factors.words[i / 4 * 2 + i % 2] : 0;
#pragma unroll
      for (int n = 0; n < kPassVectors; n += 2) {
        uint32_t b[4];
        gemm::load_transposed_matrices(
            b, buffer + (16 * pair + lane % 16) * kRowBytes + (n + lane / 16 ^ lane % 8) * kVectorBytes);
#pragma unroll
        for (int i = 0; i < 4; ++i) gemm::mma<T>(sums[i % 2][n + i / 2], a[i % 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * (kMostAxes + 1); ++i) {
    gemm::AccumulatorRun run;
#pragma unroll
    for (int j = 0; j < kRunWidth; ++j) run[j] = sums[i / 4][i % 2 * 4 + j / 2][i / 2 % 2 * 2 + j % 2];
    results[i / 2][i % 2] = Vector<T>::from_floats(run);
  }
}

template <class T, bool kOnePass>
__global__ __launch_bounds__(32 * most_warps(kOnePass),
                             1) void resident_flex(const __grid_constant__ Layer<T> layer,
                                                   const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  pdl_wait();
  extern __shared__ uint4 resident_memory[];
  const uint32_t memory = gemm::shared_address(resident_memory);
  const int taps = layer.axes + 1;
  const uint32_t buffer = memory + layer.resident.bytes() + threadIdx.x / 32 * kWarpBytes;
  // By pass and tap. Each lane of a quad has its own pair of each of four vectors.
  layer.resident.fill(memory, [&](int column, int index) {
    const int pass = index / kPassVectors / taps, tap = index / kPassVectors % taps;
    const auto* words =
        reinterpret_cast<const uint32_t*>(layer.weights) + (column * taps + tap) * layer.input.pitch * 4 + index % 4;
    Vector<T> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t vector = pass * kPassVectors + (index & 4) + i;
      pairs.words[i] = column < layer.columns && vector < layer.input.pitch ? __ldg(words + 4 * vector) : 0;
    }
    return pairs;
  });

  const int block_rows = blockDim.x / 32 * 8 * kRows;
  for (int64_t top = blockIdx.x * block_rows + threadIdx.x / 32 * 8 * kRows; top < layer.rows;
       top += gridDim.x * block_rows) {
    const int upper = static_cast<int>(top) + gemm::quad_row(0), lower = upper + 8;
    gemm::WarpTile<T, kRows, kColumns> tile;
#pragma unroll 1
    for (int pass = 0; pass < (kOnePass ? 1 : layer.passes); ++pass) {
      Vector<T> sums[kRows][kMostAxes + 1][2];
      gather(layer, min(upper, layer.rows - 1), pass * kPassVectors, buffer, sums[0]);
      gather(layer, min(lower, layer.rows - 1), pass * kPassVectors, buffer, sums[1]);
#pragma unroll
      for (int i = 0; i < 2 * (kMostAxes + 1); ++i) {
        const int t = i / 2, first = (pass * taps + min(t, layer.axes)) * kPassVectors + i % 2 * gemm::kQuadLanes;
        if (t < layer.axes || t == kMostAxes)
          tile.add({sums[0][t][i % 2], sums[1][t][i % 2]}, layer.resident, memory, first);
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
  const int passes = ceil_div<int>(weight.size(2), kRunWidth * kPassVectors);
  const gemm::ResidentWeights resident(kColumns, (axes + 1) * passes * kPassVectors);
  if (resident.bytes() + 6 * kWarpBytes > device.shared_bytes) return false;
  const int warps = std::min<int>(most_warps(passes == 1), (device.shared_bytes - resident.bytes()) / kWarpBytes);
  const int rows = static_cast<int>(features.size(0) * features.size(2));
  // It is slow to start, and takes as long for a few channels as for 64.
  if (features.size(1) <= 16 || rows < (device.hopper && !call.tactic.portable ? 1400 : 200) * device.sm_count)
    return false;
  dispatch_dtype(HalfTypes{}, features.type, [&](auto element) {
    using T = decltype(element);
    const Layer<T> layer = {VectorMap<T>(features),
                            weight.as<T>(),
                            call.inputs[kFlexPositions].as<float>(),
                            neighbours.as<int>(),
                            resident,
                            Divisor(features.size(2)),
                            rows,
                            static_cast<int>(weight.size(0)),
                            axes,
                            static_cast<int>(neighbours.size(1)),
                            passes};
    const unsigned blocks = std::min(ceil_div(rows, warps * 8 * kRows), device.sm_count);
    launch_kernel(passes == 1 ? resident_flex<T, true> : resident_flex<T, false>,
                  {blocks, 32u * warps, resident.bytes() + warps * kWarpBytes}, call.stream, layer,
                  gemm::FusedEpilogue<T>(fusion, call.outputs[0]));
  });
  return true;
}

}  // namespace trtconv
