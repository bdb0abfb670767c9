// Flex-Convolution in 16 bits for layers whose weights fit into shared memory. No warp waits for another's gathers, and
// the sums over the neighbours are products on the tensor cores too.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/warp_tile.cuh"
#include "kernels/launching.cuh"
#include "ops/flex_conv/sources.cuh"

namespace trtconv {
namespace {

constexpr int kThreads = 384, kRows = 2, kColumns = 64, kMostAxes = 3, kNeighbours = 2 * gemm::kQuadLanes;
constexpr int kPassVectors = 8;  // 64 channels at a time.
constexpr uint32_t kNone = ~0u;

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

// The sums of each quad's point: by each axis's distance, and last the plain one. A lane gets two neighbouring vectors.
//
// K is eight neighbours each of two points. A holds those points' factors in their own rows, and zeros in the others.
// B holds the features: each quad loads one vector of them, and has a column for each of its channels.
template <class T>
__device__ void gather(const Layer<T>& layer, int row, int first_vector, Vector<T> (&results)[kMostAxes + 1][2]) {
  const auto [cloud, point] = layer.points.divide(row);
  const uint32_t size = layer.points.value(), vector = first_vector + gemm::quad_row(0);
  const float* positions = layer.positions + cloud * layer.axes * size;
  float sums[2][kRunWidth][4] = {};
#pragma unroll 1
  for (int first = 0; first < layer.count; first += kNeighbours) {
    uint32_t own[2], starts[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int entry = first + 2 * gemm::quad_lane() + i;
      own[i] = entry < layer.count ? __ldg(layer.neighbours + ((cloud * layer.count + entry) * size + point)) : kNone;
      starts[i] = own[i] < size ? (cloud * size + own[i]) * layer.input.pitch : kNone;
    }
    float distances[2 * (kMostAxes + 1)] = {0.f, 0.f, 0.f, 0.f, 0.f, 0.f, 1.f, 1.f};
#pragma unroll
    for (int i = 0; i < 2 * kMostAxes; ++i) {
      const float* axis = positions + i / 2 * size;
      if (i / 2 < layer.axes && own[i % 2] < size) distances[i] = __ldg(axis + own[i % 2]) - __ldg(axis + point);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector<T> features[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t start = __shfl_sync(~0u, starts[i % 2], (4 * half + i / 2) * gemm::kQuadLanes + gemm::quad_lane());
        features[i / 4][i % 4] =
            Vector<T>::load_if(start != kNone && vector < layer.input.pitch, layer.input.address(start + vector));
      }
      const Vector<T> factors = Vector<T>::from_floats(distances);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        uint32_t a[2][4];
#pragma unroll
        for (int i = 0; i < 8; ++i)
          a[i / 4][i % 4] = gemm::quad_row(0) == 4 * half + 2 * pair + i % 4 / 2 ? factors.words[i / 4 * 2 + i % 2] : 0;
#pragma unroll
        for (int n = 0; n < kRunWidth; ++n) {
          const auto b = [&](int i) {
            return __byte_perm(features[pair][i].words[n / 2], features[pair][i + 1].words[n / 2], n % 2 ? 0x7632 : 0x5410);
          };
#pragma unroll
          for (int m = 0; m < 2; ++m) gemm::mma<T>(sums[m][n], a[m], b(0), b(2));
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * (kMostAxes + 1); ++i) {
    gemm::AccumulatorRun run;
#pragma unroll
    for (int n = 0; n < kRunWidth; ++n) run[n] = sums[i / 4][n][i % 4];
    results[i / 2][i % 2] = Vector<T>::from_floats(run);
  }
}

template <class T, bool kOnePass>
__global__ __launch_bounds__(kOnePass ? kThreads : 256, 1) void resident_flex(const __grid_constant__ Layer<T> layer,
                                                             const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  pdl_wait();
  extern __shared__ uint4 resident_memory[];
  const uint32_t memory = gemm::shared_address(resident_memory);
  const int taps = layer.axes + 1;
  // By pass and tap, and there the even vectors before the odd ones.
  layer.resident.fill(memory, [&](int column, int index) {
    const int pass = index / kPassVectors / taps, tap = index / kPassVectors % taps;
    const uint32_t vector = pass * kPassVectors + index % 4 * 2 + index / 4 % 2;
    const bool real = column < layer.columns && vector < layer.input.pitch;
    return real ? layer.weights + ((column * taps + tap) * layer.input.pitch + vector) * kRunWidth : nullptr;
  });

  const int block_rows = blockDim.x / 32 * 8 * kRows;
  for (int64_t top = blockIdx.x * block_rows + threadIdx.x / 32 * 8 * kRows; top < layer.rows;
       top += gridDim.x * block_rows) {
    const int upper = static_cast<int>(top) + gemm::quad_row(0), lower = upper + 8;
    gemm::WarpTile<T, kRows, kColumns> tile;
#pragma unroll 1
    for (int pass = 0; pass < (kOnePass ? 1 : layer.passes); ++pass) {
      Vector<T> sums[kRows][kMostAxes + 1][2];
      gather(layer, min(upper, layer.rows - 1), pass * kPassVectors, sums[0]);
      gather(layer, min(lower, layer.rows - 1), pass * kPassVectors, sums[1]);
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
                            rows,
                            static_cast<int>(weight.size(0)),
                            axes,
                            static_cast<int>(neighbours.size(1)), passes};
    // The accumulators of several passes need more registers.
    const unsigned threads = passes == 1 ? kThreads : 256, blocks = std::min(ceil_div<int>(rows, threads / 2), device.sm_count);
    launch_kernel(passes == 1 ? resident_flex<T, true> : resident_flex<T, false>, {blocks, threads, resident.bytes()}, call.stream, layer,
                  gemm::FusedEpilogue<T>(fusion, call.outputs[0]));
  });
  return true;
}

}  // namespace trtconv
