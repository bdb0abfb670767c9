// The kernel of hopper_patches.cu.
//
// A tile is 2 to 8 squares of 8 x 8 output pixels, one behind or below the other, by 32 to 96 columns. Each of two
// warpgroups multiplies half of the squares. A stage holds 16 channels of the patch and of the weights.
#pragma once

#include "kernels/hopper/column_order.cuh"
#include "kernels/hopper/pipeline.cuh"
#include "kernels/launching.cuh"
#include "kernels/pixel_order.cuh"
#include "ops/fused_conv/parts.cuh"

namespace trtconv::hopper {

#define TRTCONV_REGISTERS_48 \
  TRTCONV_REGISTERS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define TRTCONV_ACCUMULATORS_48(c, i) TRTCONV_ACCUMULATORS_32(c, i), TRTCONV_ACCUMULATORS_16(c, i + 32)
TRTCONV_DEFINE_WGMMA(48, "m64n96", "%48, %49")

}  // namespace trtconv::hopper

namespace trtconv::hopper_patches {

constexpr int kSide = 8;
constexpr int kChannels = 16, kPixelBytes = 32;  // Of a stage.
constexpr int kConsumerWarps = 8, kConsumers = 32 * kConsumerWarps;
constexpr int kThreads = kConsumers + 128;  // One of the last copies.
constexpr int kMostNormVectors = 12;        // Of a stage, for each thread.
constexpr int kMostStageTaps = 112;         // The weights of more leave no room for two stages.

// Of one warpgroup, by its registers.
__host__ __device__ constexpr int most_squares(int columns) { return columns <= 64 ? 4 : 3; }

// From one square to another: in the tile, and in the patch.
struct Step {
  int z, y, vectors;
};

struct Params {
  WindowGeometry g;
  RasterOrder tiles, cells;  // The cells are those of a patch.
  int tile_count, image_tiles, tile[3], patch[3];
  int channels, columns, stages;
  int stage_planes;  // How many of the kernel's planes a stage serves: all or one.
  int odd_at, weights_at, stage_bytes, copied_bytes;
  int squares;  // Of one warpgroup.
  Step next_square, next_group;
  int stage_taps;
  int tap_vectors[kMostStageTaps];  // Where each one's first pixel lies in the stage.
  PendingNorm sources[2];
};

template <class T>
struct Epilogues {
  gemm::FusedEpilogue<T> plain, normalised;
  MomentSlices slices;
  ChannelFactor factor_of;
  bool has_whole_runs;  // And a cheap activation. Moments and a channel norm need that.
  bool has_channel_norm, skips_output;
};

// One tile of a block, whose columns are always the same.
struct Tile {
  __device__ Tile(const Params& params, int index) : place(params.tiles(index)) {
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      first[axis] = place.at[axis] * params.tile[axis];
      origin[axis] = first[axis] * params.g.stride[axis] - params.g.pad[axis];
    }
  }

  // Calls `visit(u, z)` with the kernel's and the input's first plane of each patch that is more than padding.
  template <class Visit>
  __device__ void for_each_patch(const Params& params, Visit visit) const {
#pragma unroll 1
    for (int u = 0; u < params.g.kernel[0]; u += params.stage_planes) {
      const int z = origin[0] + u * params.g.dilation[0];
      if (z < params.g.input[0] && z + (params.patch[0] - 1) * params.g.stride[0] >= 0) visit(u, z);
    }
  }

  // This thread's two output pixels in one of its warpgroup's squares, or -1.
  __device__ gemm::Target target(const Params& params, int square, int channel) const {
    const int* sizes = params.g.output;
    const int group = threadIdx.x / 128, x = first[2] + threadIdx.x % 32 / 4;
    const int z = first[0] + group * params.next_group.z + square * params.next_square.z;
    const int y = first[1] + group * params.next_group.y + square * params.next_square.y + threadIdx.x / 32 % 4 * 2;
    const int pixel = ((place.image * sizes[0] + z) * sizes[1] + y) * sizes[2] + x;
    const bool real = square < params.squares && channel < params.columns && z < sizes[0] && x < sizes[2];
    return {channel < params.columns ? channel : 0,
            {real && y < sizes[1] ? pixel : -1, real && y + 1 < sizes[1] ? pixel + sizes[2] : -1}};
  }

  Pixel place;
  int first[3], origin[3];  // In the output, and in the input.
};

struct Stages : hopper::MbarrierPipeline {
  __device__ Stages(const Params& params, uint32_t memory)
      : MbarrierPipeline(memory + params.stages * params.stage_bytes, params.stages),
        memory(memory),
        bytes(params.stage_bytes) {}

  __device__ uint32_t address() const { return memory + stage() * bytes; }

  uint32_t memory;
  int bytes;
};

// With a stride along the line, `input` has its even pixels and `other` the odd ones. Else that is the second source.
__device__ inline void copy_stages(const Params& params, Stages stages, const CUtensorMap& input,
                                   const CUtensorMap& other, const CUtensorMap& weights, int first_column) {
  const int halves = params.g.stride[2] - 1, column = hopper::ColumnOrder(params.columns).coordinate(first_column);
  for (int index = blockIdx.x; index < params.tile_count; index += gridDim.x) {
    const Tile tile(params, index);
    tile.for_each_patch(params, [&](int u, int z) {
#pragma unroll 1
      for (int channel = 0; channel < params.channels; channel += kChannels, stages.advance()) {
        const bool is_second = channel >= params.sources[0].channels;
        stages.wait_until_free();
        stages.expect(params.copied_bytes);
#pragma unroll 1
        for (int half = 0; half <= halves; ++half) {
          const int x = tile.origin[2] + half;
          stages.copy(stages.address() + half * params.odd_at, is_second || (x & halves) ? other : input,
                      channel - is_second * params.sources[0].channels, x >> halves, tile.origin[1], z,
                      tile.place.image);
        }
        stages.copy(stages.address() + params.weights_at, weights, channel, 0, column, 0,
                    u * params.g.kernel[1] * params.g.kernel[2]);
      }
    });
  }
}

// The vectors of a stage that one thread normalises: its own number, and then every `kConsumers`-th.
class OwnVectors {
 public:
  __device__ explicit OwnVectors(const Params& params) {
#pragma unroll
    for (int i = 0; i < kMostNormVectors; ++i) {
      const int at = (threadIdx.x + i * kConsumers) * kVectorBytes, half = at >= params.odd_at;
      const Pixel cell = params.cells((at - half * params.odd_at) / kPixelBytes);
      const bool is_cell = at < params.weights_at && cell.image == 0;
      places_[i] =
          pack(cell.at[0] * params.g.stride[0], cell.at[1], is_cell ? half + cell.at[2] * params.g.stride[2] : kBeyond);
    }
  }

  // A bit for each that is of a real pixel, in the patch that starts at the plane `z`.
  __device__ uint32_t real(const Params& params, const Tile& tile, int z) const {
    const auto clamp = [](int place) { return min(max(place, 0), kBeyond); };
    const int *sizes = params.g.input, y = tile.origin[1], x = tile.origin[2];
    const uint32_t guards = pack(kGuard, kGuard, kGuard), first = pack(clamp(-z), clamp(-y), clamp(-x));
    const uint32_t last = pack(clamp(sizes[0] - z), clamp(sizes[1] - y), clamp(sizes[2] - x)) - pack(1, 1, 1);
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kMostNormVectors; ++i) {
      if (((guards + places_[i] - first) & (guards + last - places_[i]) & guards) == guards) bits |= 1 << i;
    }
    return bits;
  }

 private:
  // A place has ten bits for each axis. The highest of them survives a subtraction whose result is not negative.
  static constexpr int kGuard = 512, kBeyond = 256;
  __device__ static uint32_t pack(int z, int y, int x) { return z << 20 | y << 10 | x; }

  uint32_t places_[kMostNormVectors];
};

// In place, by both warpgroups. `real` leaves out the padding, which must stay zero.
template <class T>
__device__ void normalise_stage(const PendingNorm& norm, const Stages& stages, int image, int first_channel,
                                uint32_t real) {
  constexpr int kBatch = 2, kStep = kConsumers * kVectorBytes;
  const int channel = first_channel + (threadIdx.x ^ threadIdx.x / 8) % 2 * kRunWidth;  // By the swizzle.
  const TableRun run = norm.run(image, min(channel, norm.channels - kRunWidth));
  uint32_t left = channel < norm.channels ? real : 0, address = stages.address() + threadIdx.x * kVectorBytes;
  Vector<T> next[kBatch] = {};
  const auto load = [&](uint32_t from, uint32_t bits) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (bits >> i & 1) next[i] = gemm::load_shared<T>(from + i * kStep);
    }
  };
  stages.wait_until_full();
  load(address, left);
#pragma unroll 1
  for (; left; left >>= kBatch, address += kBatch * kStep) {
    Vector<T> vectors[kBatch] = {next[0], next[1]};
    load(address + kBatch * kStep, left >> kBatch);
    norm.apply(run, vectors);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (left >> i & 1) gemm::store_shared(address + i * kStep, vectors[i].words);
    }
  }
  hopper::fence_async_proxy();
  __syncwarp();
  synchronise_eight_warps();
}

template <int kColumns>
using Accumulators = float[most_squares(kColumns)][kColumns / 2];

template <class T, int kColumns, int kSquares = most_squares(kColumns)>
__device__ void multiply_patch(const Params& params, uint32_t stage, int group, Accumulators<kColumns>& accumulators) {
  if constexpr (kSquares > 1) {
    if (params.squares < kSquares) return multiply_patch<T, kColumns, kSquares - 1>(params, stage, group, accumulators);
  }
  const uint64_t patch =
      hopper::matrix_descriptor<kPixelBytes>(stage, params.g.stride[1] * params.patch[2] * kPixelBytes) +
      static_cast<uint32_t>(group * params.next_group.vectors);
  uint64_t weights = hopper::matrix_descriptor<kPixelBytes>(stage + params.weights_at);
  const uint32_t step = params.next_square.vectors;
#pragma unroll 1
  for (int tap = 0; tap < params.stage_taps; ++tap, weights += kColumns * kPixelBytes / kVectorBytes) {
    const uint64_t a = patch + static_cast<uint32_t>(params.tap_vectors[tap]);
    hopper::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSquares; ++i) hopper::wgmma<T>(accumulators[i], a + i * step, weights);
    hopper::wgmma_commit();
  }
  hopper::wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < kSquares; ++i) hopper::pin(accumulators[i]);
}

__device__ inline int own_channel(int columns, int part) {
  return blockIdx.y * columns + 32 * part + threadIdx.x % 4 * kRunWidth;
}

// `values` has all the channels of each square's pixels. The squares move up through it, so that the code exists once.
template <class T, int kParts, int kRuns>
__device__ void store_normalised(const Params& params, const Epilogues<T>& epilogues, const Tile& tile,
                                 gemm::AccumulatorRun (&values)[kRuns][2]) {
#pragma unroll 1
  for (int square = 0; square < params.squares; ++square) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float squares = 0.f;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        float own = 0.f;
#pragma unroll
        for (float value : values[part][row]) own += value * value;
        if (own_channel(32 * kParts, part) < params.columns) squares += own;
      }
      const float factor = epilogues.factor_of(ChannelFactor::add_lanes(squares));
#pragma unroll
      for (int i = 0; i < kParts * kRunWidth; ++i) values[i / kRunWidth][row][i % kRunWidth] *= factor;
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const gemm::Target target = tile.target(params, square, own_channel(32 * kParts, part));
      epilogues.normalised.store_whole(target.channel, target.pixels, values[part]);
    }
#pragma unroll
    for (int i = 0; i < (kRuns - kParts) * 2 * kRunWidth; ++i)
      values[i / 16][i / 8 % 2][i % 8] = values[i / 16 + kParts][i / 8 % 2][i % 8];
  }
}

template <class T, int kColumns>
__device__ void store_whole_runs(const Params& params, const Epilogues<T>& epilogues, const Tile& tile,
                                 const BlockMoments<kColumns>& moments, const Accumulators<kColumns>& accumulators) {
  constexpr int kParts = kColumns / 32, kRuns = most_squares(kColumns) * kParts;
  gemm::Target targets[kRuns];
  gemm::AccumulatorRun values[kRuns][2];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    targets[run] = tile.target(params, run / kParts, own_channel(kColumns, run % kParts));
    if (epilogues.skips_output) targets[run].pixels[0] = targets[run].pixels[1] = -1;
    hopper::ColumnOrder::take_dealt(accumulators[run / kParts], run % kParts, values[run]);
  }
  epilogues.plain.store_all(targets, values);
  if (epilogues.slices.moments) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      WarpSums<T> sums;
#pragma unroll
      for (int run = part; run < kRuns; run += kParts) {
        if (run / kParts < params.squares) sums.add(run == part, targets[run].pixels, values[run]);
      }
      moments.add(part, sums.of_lane());
    }
  } else if (epilogues.has_channel_norm) {
    store_normalised<T, kParts>(params, epilogues, tile, values);
  }
}

template <class T, int kColumns>
__device__ void store_any(const Params& params, const gemm::FusedEpilogue<T>& epilogue, const Tile& tile,
                          const Accumulators<kColumns>& accumulators) {
  constexpr int kParts = kColumns / 32;
#pragma unroll 1
  for (int run = 0; run < kParts * params.squares; ++run) {
    const int channel = own_channel(kColumns, run % kParts), count = min(kRunWidth, params.columns - channel);
    gemm::AccumulatorRun values[2];
    hopper::ColumnOrder(params.columns).take(accumulators, run, values);
    if (count > 0) epilogue.store(channel, count, tile.target(params, run / kParts, channel).pixels, values);
  }
}

template <class T, int kColumns>
__global__ __launch_bounds__(kThreads, 1) void convolve(const __grid_constant__ Params params,
                                                        const __grid_constant__ Epilogues<T> epilogues,
                                                        const __grid_constant__ CUtensorMap input,
                                                        const __grid_constant__ CUtensorMap other,
                                                        const __grid_constant__ CUtensorMap weights) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char memory[];
  Stages stages(params, gemm::shared_address(memory));
  if (threadIdx.x == 0) stages.initialise(1, kConsumerWarps);
  if (threadIdx.x == 32) {
    for (const CUtensorMap* map : {&input, &other, &weights}) hopper::prefetch_tensor_map(*map);
  }
  __syncthreads();
  const int warp = hopper::warp_number(), first_column = blockIdx.y * kColumns;
  if (warp >= kConsumerWarps) {
    hopper::set_registers<168, 40>();
    pdl_wait();
    if (threadIdx.x == kConsumers) copy_stages(params, stages, input, other, weights, first_column);
    return;
  }
  hopper::set_registers<168, 232>();
  const OwnVectors own(params);
  const BlockMoments<kColumns> moments(memory + params.stages * params.stage_bytes + Stages::kBytes);
  const bool sums_up = epilogues.slices.moments, normalises = params.sources[0].table || params.sources[1].table;
  if (sums_up) moments.clear();
  pdl_wait();
  for (int index = blockIdx.x; index < params.tile_count; index += gridDim.x) {
    const Tile tile(params, index);
    Accumulators<kColumns> accumulators = {};
    tile.for_each_patch(params, [&](int, int z) {
      const uint32_t real = normalises ? own.real(params, tile, z) : 0;
#pragma unroll 1
      for (int channel = 0; channel < params.channels; channel += kChannels, stages.advance()) {
        const bool is_second = channel >= params.sources[0].channels;
        if (const PendingNorm norm = is_second ? params.sources[1] : params.sources[0]; norm.table) {
          normalise_stage<T>(norm, stages, tile.place.image, channel - is_second * params.sources[0].channels, real);
        } else {
          stages.wait_until_full();
        }
        multiply_patch<T, kColumns>(params, stages.address(), warp / 4, accumulators);
        stages.mark_free(stages.stage());
      }
    });
    epilogues.has_whole_runs ? store_whole_runs<T, kColumns>(params, epilogues, tile, moments, accumulators)
                             : store_any<T, kColumns>(params, epilogues.plain, tile, accumulators);
    // A block's tiles of one image are one slice.
    if (const uint32_t within = index - tile.place.image * params.image_tiles;
        sums_up && within + gridDim.x >= params.image_tiles) {
      moments.write(epilogues.slices, tile.place.image, first_column, within % gridDim.x);
      moments.clear();
    }
  }
#endif
}

}  // namespace trtconv::hopper_patches
