// Layers of stride 1 with mma.sync, in 16 bits. As in hopper_patches.cu, a block fetches a patch of the input once for
// all taps. Each warp has one plane of a cube of outputs, and 32 columns.
#include "kernels/gemm/warp_tile.cuh"
#include "kernels/launching.cuh"
#include "kernels/pixel_order.cuh"
#include "ops/fused_conv/parts.cuh"

namespace trtconv {
namespace portable_patches {

constexpr int kSide = 8, kThreads = 32 * kSide, kColumns = 32, kChannels = 2 * kRunWidth;
constexpr int kMostNormCells = 32 * kThreads / 2;  // A bit of a mask for each of a thread's.
constexpr int kTapBytes = 2 * kColumns * kVectorBytes;

template <class T>
struct Params {
  VectorMap<T> inputs[2];
  PendingNorm sources[2];
  MomentSlices slices;
  const T* weights;
  WindowGeometry g;
  RasterOrder cubes, cells;
  int weight_pitch, channels, columns, taps;
  int line, plane, cell_count;  // Of the patch, in cells.
  int half_bytes;               // A stage's two vectors of channels lie apart, so that ldmatrix reads without gaps.
};

template <class T, bool kFused>
__device__ void fetch(const Params<T>& params, const Pixel& cube, int first_channel, uint32_t memory) {
  const WindowGeometry& g = params.g;
  const int half = threadIdx.x % 2, channel = first_channel + half * kRunWidth;
  const int bytes = max(0, min(kRunWidth, params.channels - channel)) * sizeof(T);
  const bool is_second = kFused && first_channel >= params.sources[0].channels;
  const int within = channel - is_second * params.sources[0].channels;
  const VectorMap<T>& input = params.inputs[is_second];
  uint32_t real_cells = 0, bit = 1;
#pragma unroll 2
  for (int cell = threadIdx.x / 2; cell < params.cell_count; cell += kThreads / 2, bit *= 2) {
    const Pixel place = params.cells(cell);
    uint32_t pixel = cube.image;
    bool real = bytes > 0;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const uint32_t at = kSide * cube.at[axis] - g.pad[axis] + place.at[axis];
      pixel = pixel * g.input[axis] + at, real &= at < g.input[axis];
    }
    gemm::copy_async<gemm::Cache::kL2Only>(memory + half * params.half_bytes + cell * kVectorBytes,
                                           input.address(real ? pixel * input.pitch + within / kRunWidth : 0),
                                           real ? bytes : 0);
    if (real) real_cells |= bit;
  }
  const int place = threadIdx.x / 2 % kColumns, column = blockIdx.y * kColumns + gemm::dealt_column(place);
  for (int tap = threadIdx.x / (2 * kColumns); tap < params.taps; tap += kThreads / (2 * kColumns)) {
    gemm::copy_async_if<gemm::Cache::kL2Only>(
        bytes > 0 && column < params.columns,
        memory + 2 * params.half_bytes + tap * kTapBytes + (half * kColumns + (place ^ 4 * half)) * kVectorBytes,
        params.weights + ((column * params.taps + tap) * params.weight_pitch + channel));
  }
  gemm::commit_copies();
  const PendingNorm& norm = params.sources[is_second];
  if (!kFused || !norm.table || !real_cells) return gemm::wait_for_copies<0>();
  // Each thread normalises what it has copied. Padding stays zero.
  const TableRun run = norm.run(cube.image, within);
  gemm::wait_for_copies<0>();
  uint32_t address = memory + half * params.half_bytes + threadIdx.x / 2 * kVectorBytes;
#pragma unroll 1
  for (; real_cells; real_cells /= 2, address += kThreads / 2 * kVectorBytes) {
    if (real_cells % 2 == 0) continue;
    Vector<T> vectors[1] = {gemm::load_shared<T>(address)};
    norm.apply(run, vectors);
    gemm::store_shared(address, vectors[0].words);
  }
}

// The code for a second source, tables and moments would slow the plain layer by a seventh.
template <class T, bool kFused>
__global__ __launch_bounds__(kThreads, 2) void convolve(const __grid_constant__ Params<T> params,
                                                        const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  pdl_wait();
  extern __shared__ uint4 patch_memory[];
  const uint32_t memory = gemm::shared_address(patch_memory);
  const WindowGeometry& g = params.g;
  const Pixel cube = params.cubes(blockIdx.x);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, half = lane / 8 % 2;
  const uint32_t patch =
      memory + lane / 16 * params.half_bytes + (warp * params.plane + half * params.line + lane % 8) * kVectorBytes;
  gemm::WarpTile<T, 2, kColumns> tiles[kSide / 2];
#pragma unroll 1
  for (int channel = 0; channel < params.channels; channel += kChannels) {
    __syncthreads();
    fetch<T, kFused>(params, cube, channel, memory);
    __syncthreads();
    uint32_t weights =
        memory + 2 * params.half_bytes + (half * kColumns + lane / 16 * 8 + (lane % 8 ^ 4 * half)) * kVectorBytes;
#pragma unroll 1
    for (int u = 0; u < g.kernel[0]; ++u) {
#pragma unroll 1
      for (int v = 0; v < g.kernel[1]; ++v) {
        uint32_t rows = patch + (u * g.dilation[0] * params.plane + v * g.dilation[1] * params.line) * kVectorBytes;
#pragma unroll 1
        for (int w = 0; w < g.kernel[2]; ++w, weights += kTapBytes, rows += g.dilation[2] * kVectorBytes) {
          uint32_t a[kSide / 2][4], b[2][4];
#pragma unroll
          for (int i = 0; i < 2; ++i) gemm::load_matrices(b[i], weights + 16 * i * kVectorBytes);
#pragma unroll
          for (int m = 0; m < kSide / 2; ++m) gemm::load_matrices(a[m], rows + 2 * m * params.line * kVectorBytes);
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
  WarpSums<T> sums;
  // The lines move up through the registers, so that the epilogue's code exists once.
#pragma unroll 1
  for (int y = kSide * cube.at[1]; y < kSide * (cube.at[1] + 1); y += 2) {
    const int pixels[2] = {pixel(y), pixel(y + 1)};
    tiles[0].for_each_run([&](int column, gemm::AccumulatorRun(&values)[2]) {
      const int count = min(kRunWidth, params.columns - first - column);
      if (count > 0) epilogue.store(first + column, count, pixels, values);
      if (kFused && params.slices.moments) sums.add(y == kSide * cube.at[1], pixels, values);
    });
#pragma unroll
    for (int m = 1; m < kSide / 2; ++m) tiles[m - 1] = tiles[m];
  }
  if (!kFused || !params.slices.moments) return;
  __syncthreads();  // The moments take the patch's place.
  const BlockMoments<kColumns> moments(patch_memory);
  moments.clear();
  moments.add(0, sums.of_lane());
  moments.write(params.slices, cube.image, first, blockIdx.x % params.slices.count);
}

// The main loop wins beyond these. This kernel is about twice as quick, so half of its cubes' cells may be empty.
TRTCONV_COST_CONSTANT(kPortablePatchesMostOutputs, 96);
TRTCONV_COST_CONSTANT(kPortablePatchesLeastChannels, 9);
TRTCONV_COST_CONSTANT(kPortablePatchesLeastTaps, 8);
TRTCONV_COST_CONSTANT(kPortablePatchesSpeedUp, 2);

int64_t patch_side(const WindowGeometry& g, int axis) { return kSide + int64_t{g.kernel[axis] - 1} * g.dilation[axis]; }

struct Plan {
  explicit Plan(const ConvLaunch& launch) : blocks(launch.input.size(0)), across(ceil_div(launch.columns(), kColumns)) {
    for (int axis = 0; axis < 3; ++axis) {
      cells *= sides[axis] = static_cast<int>(patch_side(launch.window, axis));
      blocks *= cubes[axis] = ceil_div(launch.window.output[axis], kSide);
    }
    half_bytes = (ceil_div(cells, 8) * 8 + 4) * kVectorBytes;
    shared_bytes = 2 * half_bytes + size_t{kTapBytes} * launch.window.taps();
  }

  int64_t blocks;  // For each of the `across` tiles of columns.
  int across, cubes[3], sides[3], cells = 1, half_bytes;
  size_t shared_bytes;
};

bool supports(const ConvLaunch& launch) {
  for (int axis = 0; axis < 3; ++axis) {
    if (launch.window.stride[axis] != 1 || patch_side(launch.window, axis) > 4 * kSide) return false;
  }
  const Plan plan(launch);
  return launch.is_ungrouped_16_bit() && plan.shared_bytes <= launch.device.shared_bytes && plan.across <= UINT16_MAX;
}

bool supports_fused(const FusedLaunch& launch) {
  return supports(launch) && launch.joins_between_steps() &&
         (!launch.has_tables() || Plan(launch).cells <= kMostNormCells);
}

// Hopper's main loop wins too.
double cost(const ConvLaunch& launch) {
  const Plan plan(launch);
  const int sm_count = launch.device.sm_count;
  const int64_t cells = ceil_div<int64_t>(plan.blocks * plan.across, sm_count) * sm_count * kSide * kSide * kSide;
  return launch.wins_if(
      (!launch.device.hopper || launch.call.tactic.portable) && launch.columns() <= kPortablePatchesMostOutputs &&
      launch.group_channels >= kPortablePatchesLeastChannels && launch.window.taps() >= kPortablePatchesLeastTaps &&
      cells <= kPortablePatchesSpeedUp * plan.across * launch.rows());
}

// Kernels for few outputs come before this one in the plain layer's table.
double fused_cost(const FusedLaunch& launch) { return launch.columns() > kRunWidth ? cost(launch) : kLoses; }

void run(const FusedLaunch& launch) {
  const Plan plan(launch);
  const int cubes = plan.cubes[0] * plan.cubes[1] * plan.cubes[2];
  const int slices = launch.norm.takes_moments(launch.output(), cubes) ? cubes : 0;
  const Source &first = launch.sources[0], &second = launch.sources[1];
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    const Params<T> params = {
        {VectorMap<T>(first.features), second.features ? VectorMap<T>(second.features) : VectorMap<T>()},
        {PendingNorm(first), PendingNorm(second)},
        {slices > 0 ? launch.norm.moments : nullptr, slices, launch.columns()},
        launch.weight.as<T>(),
        launch.window,
        RasterOrder(plan.cubes),
        RasterOrder(plan.sides),
        static_cast<int>(padded_channels(launch.group_channels)),
        launch.group_channels,
        launch.columns(),
        launch.window.taps(),
        plan.sides[2],
        plan.sides[1] * plan.sides[2],
        plan.cells,
        plan.half_bytes};
    launch_kernel(launch.joins() || slices > 0 ? convolve<T, true> : convolve<T, false>,
                  {dim3(block_count(plan.blocks, 1), plan.across), kThreads, plan.shared_bytes}, launch.call.stream,
                  params, gemm::FusedEpilogue<T>(launch.fusion, launch.output()));
  });
  finish_in_passes(launch, slices);
}

}  // namespace portable_patches

const ConvKernel kPortablePatchesKernel = {
    "portable_patches", portable_patches::supports, portable_patches::cost,
    [](const ConvLaunch& launch) { portable_patches::run(FusedLaunch(launch)); }};
const FusedKernel kFusedPortablePatchesKernel = {"portable_patches", portable_patches::supports_fused,
                                                 portable_patches::fused_cost, portable_patches::run};

}  // namespace trtconv
