// 2D deformable layers in 16 bits, blended straight into the A registers of mma.sync or wgmma.
//
// A piece is those channels of a vector that share an offset group. A warp has a line of 16 pixels, and the four lanes
// of a quad have four pieces, or four taps of fewer pieces. Through L1 each corner of each piece would take a cycle.
// So a block keeps a window of its four pieces in shared memory, around where its offsets point on average, and goes
// to the input for the samples that lie outside it.
#pragma once

#include "kernels/gemm/warp_tile.cuh"
#include "ops/deform_conv/offset_runs.cuh"

namespace trtconv::pieces {

constexpr int kLinePixels = 16, kCellBytes = gemm::kQuadLanes * kVectorBytes;

struct Plan {
  int columns, lines;  // Of a block.
  int slots;           // How many pieces a quad has at a time: 1, 2 or 4. They are a chunk.
  int lane_taps;       // How many of a chunk's taps each lane has.
  int steps;           // How many of those a round has. A turn is one round of one chunk.
  int rounds, turns, splits;
  int window[2] = {1, 0};  // Its width is even. Where no window pays, it has one line, in which no sample lies.
  int before[2];           // How far it starts before a tile's first tap.

  __host__ __device__ int weight_bytes() const { return steps * columns * kCellBytes; }
  size_t shared_bytes() const { return weight_bytes() + size_t{kCellBytes} * window[0] * window[1]; }
};

template <class T>
struct Layer {
  DeformSampler<T, 2> sampler;
  const T* weights;
  Plan plan;
  RasterOrder tiles;
  Divisor column_tiles, rounds;
  int columns, pitch;  // Of a group's weights.
  float* partials;     // With split-K: [split, pixel, column tile, column]
};

struct Piece {
  // The one that starts at `first`, in a group that ends at `last`. From there on they are empty.
  __device__ Piece(const Divisor& span, int first, int last) : begin(min(first, last - 1)) {
    const Divisor::Result place = span.divide(begin);
    offset_group = place.quotient;
    end = min(min((begin | 7) + 1, begin - place.remainder + span.value()), last);
    is_real = first < last;
  }

  __device__ uint32_t mask(int word) const {
    const uint32_t bits = is_real ? (1u << (end - begin)) - 1 << (begin & 7) >> 2 * word : 0;
    return ((bits & 1) | (bits & 2) << 15) * 0xffffu;
  }

  int begin, end, offset_group;
  bool is_real;
};

// A cell holds each lane's vector of one pixel.
template <class T>
class Window {
 public:
  __device__ Window(const Layer<T>& layer, uint32_t memory)
      : layer_(layer), address_(memory + layer.plan.weight_bytes() + gemm::quad_lane() * kVectorBytes) {}

  __device__ void fill(int image, int vector, int top, int left) {
    const SampledMap<T, 2>& map = layer_.sampler.input;
    top_ = top, left_ = left, first_vector_ = image * map.sizes[0] * map.sizes[1] * map.corners[0].pitch + vector;
    const int height = layer_.plan.window[0], width = layer_.plan.window[1];
#pragma unroll 1
    for (uint32_t column = gemm::quad_row(0); column < width; column += 8) {
      const uint32_t lines = layer_.plan.lines, line_vectors = map.sizes[1] * map.corners[0].pitch,
                     row = threadIdx.x / 32;
      const uint32_t rows = column + left_ < map.sizes[1] ? map.sizes[0] : 0;
      uint32_t vector = vector_at(row, column), place = address_ + (row * width + column) * kCellBytes;
#pragma unroll 1
      for (int first = row; first < height; first += 3 * lines) {
#pragma unroll
        for (int i = 0; i < 3; ++i, vector += lines * line_vectors, place += lines * width * kCellBytes) {
          const uint32_t own = first + i * lines;
          if (own < height)
            gemm::copy_async_if<gemm::Cache::kL2Only>(own + top_ < rows, place, map.corners[0].address(vector));
        }
      }
    }
  }

  // `y` and `x` are in the image. Two neighbouring quads read cells of opposite parity, which are other banks.
  __device__ Vector<T> sample(int y, int x, const Displacement& by) const {
    float down, right;
    const uint32_t row = split_offset(y - top_, by.dy, down), column = split_offset(x - left_, by.dx, right);
    const uint32_t swapped = (column ^ threadIdx.x / gemm::kQuadLanes) & 1;
    const uint32_t columns[2] = {column + swapped, column + (swapped ^ 1)}, width = layer_.plan.window[1];
    Vector<T> corners[4];
    if (row < layer_.plan.window[0] - 1 && column < width - 1) {
      const uint32_t first = address_ + (row * width + columns[0]) * kCellBytes;
      const uint32_t sides[2] = {first, first + kCellBytes - 2 * kCellBytes * swapped};
#pragma unroll
      for (int i = 0; i < 4; ++i) corners[i] = gemm::load_shared<T>(sides[i % 2] + i / 2 * width * kCellBytes);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        corners[i] =
            Vector<T>::load_if(is_in_image(row + i / 2, columns[i % 2]),
                               layer_.sampler.input.corners[0].address(vector_at(row + i / 2, columns[i % 2])));
      }
    }
    return blend_bilinear(corners, down, swapped ? 1.f - right : right, by.factor);
  }

 private:
  __device__ bool is_in_image(uint32_t row, uint32_t column) const {
    return row + top_ < layer_.sampler.input.sizes[0] && column + left_ < layer_.sampler.input.sizes[1];
  }
  __device__ uint32_t vector_at(uint32_t row, uint32_t column) const {
    const SampledMap<T, 2>& map = layer_.sampler.input;
    return first_vector_ + ((row + top_) * map.sizes[1] + column + left_) * map.corners[0].pitch;
  }

  const Layer<T>& layer_;
  uint32_t address_, first_vector_ = 0;
  int top_ = 0, left_ = 0;
};

// Every warp gets the same from the same offsets.
__device__ inline int mean_cell(float offset) {
  offset = fmaxf(fminf(offset, 65536.f), -65536.f);
#pragma unroll
  for (int lanes = 1; lanes < 32; lanes *= 2) offset += __shfl_xor_sync(~0u, offset, lanes);
  return __float2int_rz(offset / 32);
}

// What the registers allow, with two blocks of 64 columns on an SM.
constexpr int lines_of(int columns) { return columns == 64 ? 8 : 12; }

template <class T, int kColumns, class Run, bool kWgmma>
__global__ __launch_bounds__(32 * lines_of(kColumns), kColumns == 64 ? 2 : 1) void convolve(
    const __grid_constant__ Layer<T> layer, const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (!kWgmma)
#endif
  {
    extern __shared__ __align__(128) char piece_memory[];
    const uint32_t memory = gemm::shared_address(piece_memory);
    const DeformSampler<T, 2>& sampler = layer.sampler;
    const WindowGeometry& g = sampler.window;
    const Plan& plan = layer.plan;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const Pixel tile = layer.tiles(blockIdx.x);
    const int top = tile.at[1] * plan.lines, left = tile.at[2] * kLinePixels;
    const auto pixel_at = [&](int line, int x) {  // Those beyond the map repeat its edge.
      return (tile.image * g.output[1] + min(top + line, g.output[1] - 1)) * g.output[2] +
             min(left + x, g.output[2] - 1);
    };
    const Divisor::Result across = layer.column_tiles.divide(blockIdx.y);
    const int first_column = across.quotient * layer.columns + across.remainder * kColumns;
    const int columns = min(kColumns, layer.columns - across.remainder * kColumns);
    const int first_channel = across.quotient * sampler.group_channels;
    const auto after = [&](Piece piece, int count) {
#pragma unroll 1
      for (; count > 0; --count)
        piece = Piece(sampler.offset_group_channels, piece.end, first_channel + sampler.group_channels);
      return piece;
    };
    const auto probe = [&](const Piece& piece) {
      const int pixel = pixel_at(lane / 4 * plan.lines / 8, lane * 7 % kLinePixels);
      const int sample = piece.offset_group * sampler.taps + (lane < sampler.taps ? lane : sampler.taps / 2);
      const char* start = sampler.offset.pixel(pixel);
      return uint2{sampler.offset.load(start, 2 * sample), sampler.offset.load(start, 2 * sample + 1)};
    };

    const int first_turn = blockIdx.z * plan.turns / plan.splits, turns = (blockIdx.z + 1) * plan.turns / plan.splits;
    int round = layer.rounds.divide(first_turn).remainder;
    Piece piece = after(Piece(sampler.offset_group_channels, first_channel, first_channel + sampler.group_channels),
                        layer.rounds.divide(first_turn).quotient * plan.slots + (lane & (plan.slots - 1)));
    pdl_wait();
    auto probed = probe(piece);
    Window<T> window(layer, memory);
    gemm::WarpTile<T, 2, kColumns> sums;
#pragma unroll 1
    for (int turn = first_turn; turn < turns; ++turn) {
      const int done = round * plan.steps, steps = min(plan.steps, plan.lane_taps - done);
      const int first_tap = (gemm::quad_lane() >> plan.slots / 2) * plan.lane_taps + done;
      const int taps = piece.is_real ? min(steps, sampler.taps - first_tap) : 0;
      const int first_sample = piece.offset_group * sampler.taps + first_tap;
      Run runs[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) runs[i].load(sampler, pixel_at(warp, gemm::quad_row(i)), first_sample, taps);
      __syncthreads();
      const T* weights =
          layer.weights + (first_column * sampler.taps + first_tap) * layer.pitch + (piece.begin - first_channel & -8);
      gemm::fill_steps<kColumns, kLongestRun>(memory, steps, weights, taps, layer.pitch, columns,
                                              sampler.taps * layer.pitch);
      if (round == 0 || turn == first_turn) {
        const auto origin = [&](int axis, int first) {
          return first * g.stride[axis + 1] - g.pad[axis + 1] - plan.before[axis] +
                 mean_cell(sampler.offset.to_float(axis ? probed.y : probed.x));
        };
        window.fill(tile.image, piece.begin / kRunWidth, origin(0, top), origin(1, left));
      }
      gemm::commit_copies();
#pragma unroll
      for (Run& run : runs) run.align(sampler, first_sample);
      gemm::wait_for_copies<0>();
      if constexpr (kWgmma) gemm::turn_steps<kColumns, kLongestRun>(memory, steps);
      __syncthreads();

      const uint32_t kept[4] = {piece.mask(0), piece.mask(1), piece.mask(2), piece.mask(3)};
      if (++round == plan.rounds && turn + 1 < turns)
        round = 0, piece = after(piece, plan.slots), probed = probe(piece);
      const TapOrder::Tap tap = sampler.tap_order(min(first_tap, sampler.taps - 1));
      const int line_x = (left + gemm::quad_row(0)) * g.stride[2] - g.pad[2];
      int y = (top + warp) * g.stride[1] - g.pad[1] + tap.at[1] * g.dilation[1], across_taps = tap.at[2];
      Run::for_each_step(steps, [&](int step) {
        Vector<T> a[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          a[i] =
              window.sample(y, line_x + across_taps * g.dilation[2] + 8 * i * g.stride[2], runs[i].take(sampler, step));
#pragma unroll
          for (int word = 0; word < 4; ++word) a[i].words[word] &= kept[word] & (step < taps ? ~0u : 0);
        }
        sums.template add_step<kWgmma>(a, memory + step * kColumns * kCellBytes, columns);
        if (++across_taps == g.kernel[2]) across_taps = 0, y += g.dilation[1];
      });
    }

    int pixels[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool real = top + warp < g.output[1] && left + gemm::quad_row(i) < g.output[2];
      pixels[i] = real ? pixel_at(warp, gemm::quad_row(i)) : -1;
    }
    if (plan.splits == 1) return sums.deliver(epilogue, first_column, first_column + columns, pixels);
    sums.for_each_run([&](int column, const gemm::AccumulatorRun(&runs)[2]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = (blockIdx.z * sampler.row_count + pixels[i / 2]) * gridDim.y + blockIdx.y;
        if (pixels[i / 2] >= 0 && column < columns)
          Vector<float>::from_floats(runs[i / 2] + i % 2 * 4)
              .store(layer.partials + row * kColumns + column + i % 2 * 4);
      }
    });
  }
}

// Adds the splits in a fixed order.
template <class T>
void add_splits(const Layer<T>& layer, const gemm::FusedEpilogue<T>& epilogue, int groups, cudaStream_t stream) {
  const Divisor runs(layer.plan.columns / kRunWidth), tiles(layer.column_tiles.value() * groups);
  const int count = layer.sampler.row_count * tiles.value() * runs.value();
  for_each(count, stream, [=] __device__(int index) {
    const Divisor::Result run = runs.divide(index), tile = tiles.divide(run.quotient);
    const Divisor::Result across = layer.column_tiles.divide(tile.remainder);
    const int column = across.remainder * layer.plan.columns + run.remainder * kRunWidth;
    if (column >= layer.columns) return;
    gemm::AccumulatorRun total[1] = {};
#pragma unroll 4
    for (int split = 0; split < layer.plan.splits; ++split) {
      gemm::AccumulatorRun part;
      gemm::load_run(layer.partials + (split * count + index) * kRunWidth, part);
#pragma unroll
      for (int i = 0; i < kRunWidth; ++i) total[0][i] += part[i];
    }
    epilogue.store(across.quotient * layer.columns + column, min(kRunWidth, layer.columns - column), {tile.quotient},
                   total);
  });
}

template <class T>
void launch(const DeformConvLaunch& launch, const Plan& plan) {
  const WindowGeometry& g = launch.window;
  const int columns = static_cast<int>(launch.weight.size(0)) / launch.groups;
  const int tiles[3] = {1, ceil_div(g.output[1], plan.lines), ceil_div(g.output[2], kLinePixels)};
  const Layer<T> layer = {DeformSampler<T, 2>(launch),
                          launch.weight.as<T>(),
                          plan,
                          RasterOrder(tiles),
                          Divisor(ceil_div(columns, plan.columns)),
                          Divisor(plan.rounds),
                          columns,
                          static_cast<int>(padded_channels(launch.channels() / launch.groups)),
                          Scratch(launch.scratch).take<float>(0)};
  const auto kernel_for = [&](auto run) {
    using Run = decltype(run);
    if (gemm::uses_hopper_loop(launch.call, false))
      return plan.columns == 64 ? convolve<T, 64, Run, true> : convolve<T, 128, Run, true>;
    return plan.columns == 64 ? convolve<T, 64, Run, false> : convolve<T, 128, Run, false>;
  };
  const dim3 blocks(block_count(launch.input.size(0) * tiles[1] * tiles[2], 1),
                    layer.column_tiles.value() * launch.groups, plan.splits);
  const gemm::FusedEpilogue<T> epilogue(launch.fusion, launch.call.outputs[0]);
  launch_kernel(PackedRun<T>::suits(layer.sampler) ? kernel_for(PackedRun<T>()) : kernel_for(ScalarRun<T>()),
                {blocks, 32u * plan.lines, plan.shared_bytes()}, launch.call.stream, layer, epilogue);
  if (plan.splits > 1) add_splits(layer, epilogue, launch.groups, launch.call.stream);
}

extern template void launch<__half>(const DeformConvLaunch&, const Plan&);
extern template void launch<__nv_bfloat16>(const DeformConvLaunch&, const Plan&);

}  // namespace trtconv::pieces
