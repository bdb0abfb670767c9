// 2D deformable layers in 16 bits in which at most eight channels share a position.
//
// Through L1, each corner of each such sample would take a cycle. So a block keeps a window of eight channels in shared
// memory, and goes to the input only where an offset leads out of that. Its lanes take the samples in the order in
// which their offsets are stored, and each warp then multiplies its own 32 pixels.
#include "kernels/gemm/warp_tile.cuh"
#include "ops/deform_conv/sampler.cuh"

namespace trtconv {
namespace {

constexpr int kThreads = 256, kSide = 16, kColumns = 64;
constexpr int kTaps = 9;  // At a time. An odd pitch keeps ldmatrix free of bank conflicts.
constexpr int kRowBytes = kTaps * kVectorBytes;
constexpr int kWeightsAt = kThreads * kRowBytes, kWindowAt = kWeightsAt + kColumns * kRowBytes;
constexpr int kMargin = 7, kWidestWindow = 48;

template <class T>
struct Layer {
  DeformSampler<T, 2> sampler;
  const T* weights;
  RasterOrder tiles;
  Divisor column_tiles;
  int columns, pitch;  // Of a group's weights.
  Divisor window;      // Its side.
  int before[2];       // How far it starts before a tile's first tap.
};

// The words of a vector that hold `kWidth` channels.
template <class T, int kWidth>
__device__ Vector<T> load_piece(const char* address) {
  if constexpr (kWidth == 8) {
    return *reinterpret_cast<const Vector<T>*>(address);
  } else if constexpr (kWidth == 4) {
    const uint2 words = *reinterpret_cast<const uint2*>(address);
    return {{words.x, words.y}};
  } else {
    return {{*reinterpret_cast<const uint32_t*>(address)}};
  }
}

template <class T, int kWidth>
__device__ void store_piece(char* vector, int channel, const Vector<T>& piece) {
  char* address = vector + channel * sizeof(T);
  if constexpr (kWidth == 8) {
    *reinterpret_cast<Vector<T>*>(address) = piece;
  } else if constexpr (kWidth == 4) {
    *reinterpret_cast<uint2*>(address) = {piece.words[0], piece.words[1]};
  } else if constexpr (kWidth == 2) {
    *reinterpret_cast<uint32_t*>(address) = piece.words[0];
  } else {
    *reinterpret_cast<uint16_t*>(address) = piece.words[0] >> (channel % 2 * 16);
  }
}

template <class T, int kWidth>
class Block {
 public:
  __device__ Block(const Layer<T>& layer, char* memory)
      : layer_(layer), memory_(memory), tile_(layer.tiles(blockIdx.x)) {
    const WindowGeometry& g = layer.sampler.window;
#pragma unroll
    for (int axis = 1; axis < 3; ++axis) {
      tile_.at[axis] *= kSide;
      corner_[axis - 1] = tile_.at[axis] * g.stride[axis] - g.pad[axis] - layer.before[axis - 1];
    }
  }

  // A pixel of this warp's two lines. Those beyond the map repeat its edge.
  __device__ Pixel pixel(int row, bool& real) const {
    const WindowGeometry& g = layer_.sampler.window;
    const int y = tile_.at[1] + threadIdx.x / 32 * 2 + row / kSide, x = tile_.at[2] + row % kSide;
    real = y < g.output[1] && x < g.output[2];
    Pixel found = {0, tile_.image, {0, min(y, g.output[1] - 1), min(x, g.output[2] - 1)}};
    found.index = (found.image * g.output[1] + found.at[1]) * g.output[2] + found.at[2];
    return found;
  }

  __device__ void fill_window(int channel) const {
    const SampledMap<T, 2>& map = layer_.sampler.input;
    for (int cell = threadIdx.x; cell < layer_.window.value() * layer_.window.value(); cell += kThreads) {
      const auto [row, column] = layer_.window.divide(cell);
      const unsigned y = corner_[0] + row, x = corner_[1] + column;
      const bool real = y < map.sizes[0] && x < map.sizes[1];
      const uint32_t pixel = real ? (tile_.image * map.sizes[0] + y) * map.sizes[1] + x : 0;
      gemm::copy_async_if<gemm::Cache::kL1>(real, gemm::shared_address(memory_ + kWindowAt) + cell * kVectorBytes,
                                            map.corners[0].address(pixel * map.corners[0].pitch + channel / kRunWidth));
    }
  }

  // `weights` points at the first of the taps, in the first of the columns.
  __device__ void fill_weights(const T* weights, int columns, int taps) const {
    for (int i = threadIdx.x; i < kColumns * kTaps; i += kThreads) {
      const int column = gemm::dealt_column(i / kTaps), tap = i % kTaps;
      const bool real = column < columns && tap < taps;
      gemm::copy_async_if<gemm::Cache::kL2Only>(
          real, gemm::shared_address(memory_ + kWeightsAt) + i * kVectorBytes,
          weights + (real ? (column * layer_.sampler.taps + tap) * layer_.pitch : 0));
    }
  }

  // A lane works out a sample's tap and channels once for several pixels, whose loads are then under way together.
  __device__ void sample(int first_channel, int channels, int first_tap, int taps) const {
    constexpr int kAcross = kWidth == 8 ? 16 : 8, kPixels = 32 / kAcross;
    const DeformSampler<T, 2>& sampler = layer_.sampler;
    const int entries = ceil_div(channels, kWidth) * taps;
#pragma unroll 1
    for (int item = threadIdx.x % 32; item < kAcross * entries; item += 32) {
      const int row = __fdividef(item + 0.5f, entries), entry = item - row * entries;  // Exact for such small ones.
      const int piece = __fdividef(entry + 0.5f, taps), tap = entry - piece * taps;
      Pixel pixels[kPixels];
      typename DeformSampler<T, 2>::Stored stored[kPixels];
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        bool real;
        pixels[i] = pixel(row + i * kAcross, real);
        stored[i] = sampler.load_offsets(pixels[i], first_tap + tap, first_channel + piece * kWidth);
      }
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        store_piece<T, kWidth>(rows() + (row + i * kAcross) * kRowBytes + tap * kVectorBytes, piece * kWidth,
                               blend(pixels[i], first_tap + tap, stored[i], first_channel, piece * kWidth));
      }
    }
  }

  __device__ void multiply(gemm::WarpTile<T, 4, kColumns>& tile, int columns, int taps) const {
    const int lane = threadIdx.x % 32;
    const uint32_t a_rows = gemm::shared_address(rows()) + lane % 16 * kRowBytes;
    const uint32_t b_rows = gemm::shared_address(memory_ + kWeightsAt) + (lane / 16 * 8 + lane % 8) * kRowBytes;
#pragma unroll 1
    for (int tap = 0; tap < taps; tap += 2) {
      const bool pair = tap + 1 < taps;
      uint32_t a[2][4];
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        gemm::load_matrices(a[m], a_rows + 16 * m * kRowBytes + (tap + (pair && lane >= 16)) * kVectorBytes);
        if (!pair) a[m][2] = a[m][3] = 0;
      }
#pragma unroll
      for (int n = 0; n < kColumns / 8; n += 2) {
        if (n == 4 && columns <= 32) break;
        uint32_t b[4];
        gemm::load_matrices(b, b_rows + 8 * n * kRowBytes + (tap + (pair && lane / 8 % 2)) * kVectorBytes);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          gemm::mma<T>(tile.accumulators[i % 2][n + i / 2], a[i % 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
      }
    }
  }

  __device__ char* rows() const { return memory_ + threadIdx.x / 32 * 32 * kRowBytes; }

 private:
  // `within` counts from `first_channel`, where the window's vector starts.
  __device__ Vector<T> blend(const Pixel& pixel, int tap, const typename DeformSampler<T, 2>::Stored& stored,
                             int first_channel, int within) const {
    constexpr float kShift = 12582912.f;  // Adding it leaves the floor in the low bits. NaN gives a far-off cell.
    const DeformSampler<T, 2>& sampler = layer_.sampler;
    const WindowGeometry& g = sampler.window;
    const TapOrder::Tap place = sampler.tap_order(tap);
    const int side = layer_.window.value(), word_bytes = within / 2 * 4;
    uint32_t cell[2];
    float fraction[2];
#pragma unroll
    for (int axis = 0; axis < 2; ++axis) {
      const float offset = sampler.offset.to_float(stored.offsets[axis]), shifted = __fadd_rd(offset, kShift);
      const int base =
          pixel.at[axis + 1] * g.stride[axis + 1] - g.pad[axis + 1] + place.at[axis + 1] * g.dilation[axis + 1];
      fraction[axis] = offset - (shifted - kShift);
      cell[axis] = __float_as_uint(shifted) - __float_as_uint(kShift) + (base - corner_[axis]);
    }
    Vector<T> corners[4];
    if (max(cell[0], cell[1]) >= static_cast<uint32_t>(side - 1)) {
      const Sample<T, 2> point = sampler.locate(pixel, {tap}, stored);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const T* vector = point.corner(sampler.input, i, first_channel / kRunWidth);
        corners[i] = load_piece<T, kWidth>(reinterpret_cast<const char*>(vector) + word_bytes);
      }
      return point.blend(corners);
    }
    const char* first = memory_ + kWindowAt + (cell[0] * side + cell[1]) * kVectorBytes + word_bytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) corners[i] = load_piece<T, kWidth>(first + (i / 2 * side + i % 2) * kVectorBytes);
    return blend_bilinear(corners, fraction[0], fraction[1], sampler.factor(stored.mask));
  }

  const Layer<T>& layer_;
  char* memory_;
  Pixel tile_;
  int corner_[2];
};

template <class T, int kWidth>
__global__ __launch_bounds__(kThreads, 2) void narrow(const __grid_constant__ Layer<T> layer,
                                                      const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  pdl_wait();
  extern __shared__ __align__(16) char narrow_memory[];
  const Block<T, kWidth> block(layer, narrow_memory);
  const auto [group, column_tile] = layer.column_tiles.divide(blockIdx.y);
  const int first_column = group * layer.columns + column_tile * kColumns;
  const int columns = min(kColumns, layer.columns - column_tile * kColumns);
  const int all_taps = layer.sampler.taps, channels = layer.sampler.group_channels;
  // The padding channels are never sampled.
  for (int i = 0; i < kTaps; ++i) reinterpret_cast<uint4*>(narrow_memory)[threadIdx.x * kTaps + i] = {};

  gemm::WarpTile<T, 4, kColumns> tile;
#pragma unroll 1
  for (int channel = 0; channel < channels; channel += kRunWidth) {
#pragma unroll 1
    for (int tap = 0; tap < all_taps; tap += kTaps) {
      const int taps = min(kTaps, all_taps - tap);
      __syncthreads();
      if (tap == 0) block.fill_window(group * channels + channel);
      block.fill_weights(layer.weights + (first_column * all_taps + tap) * layer.pitch + channel, columns, taps);
      gemm::commit_copies();
      gemm::wait_for_copies<0>();
      __syncthreads();
      block.sample(group * channels + channel, min(kRunWidth, channels - channel), tap, taps);
      __syncwarp();
      block.multiply(tile, columns, taps);
    }
  }
  int pixels[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    bool real;
    const int index = block.pixel(gemm::quad_row(i), real).index;
    pixels[i] = real ? index : -1;
  }
  tile.deliver(epilogue, first_column, first_column + columns, pixels);
}

}  // namespace

bool try_narrow_kernel(const DeformConvLaunch& launch) {
  const WindowGeometry& g = launch.window;
  const Device device = current_device();
  const int channels = launch.channels() / launch.groups,
            columns = static_cast<int>(launch.weight.size(0)) / launch.groups;
  const int sizes[3] = {1, ceil_div(g.output[1], kSide), ceil_div(g.output[2], kSide)};
  const int64_t tiles = launch.input.size(0) * sizes[1] * sizes[2];
  const int64_t across = int64_t{ceil_div(columns, kColumns)} * launch.groups;
  const auto reach = [&](int axis) {
    return (kSide - 1) * int64_t{g.stride[axis]} + (g.kernel[axis] - 1) * int64_t{g.dilation[axis]} + 1;
  };
  // A long sum for few pixels needs the main loop's split-K.
  if (!launch.allows_own_kernel() || launch.rank() != 2 || !HalfTypes::contains(launch.input.type) ||
      device.compute_capability < launch.call.precision.compute_capability ||
      (launch.groups > 1 && channels % kRunWidth != 0) || (channels > 32 && 4 * tiles * across < device.sm_count) ||
      across > UINT16_MAX || std::max(reach(1), reach(2)) > 1 << 20)
    return false;
  const auto bytes = [](int side) { return size_t{kWindowAt} + side * side * kVectorBytes; };
  int side = static_cast<int>(std::min<int64_t>(std::max(reach(1), reach(2)) + 2 * kMargin, kWidestWindow));
  while (bytes(side) > device.shared_bytes) --side;
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    const Layer<T> layer = {DeformSampler<T, 2>(launch),
                            launch.weight.as<T>(),
                            RasterOrder(sizes),
                            Divisor(ceil_div(columns, kColumns)),
                            columns,
                            static_cast<int>(padded_channels(channels)),
                            Divisor(side),
                            {static_cast<int>(side - reach(1)) / 2, static_cast<int>(side - reach(2)) / 2}};
    const int width = launch.offset_groups == 1 ? 8 : std::gcd(launch.channels() / launch.offset_groups, 8);
    // A piece that reached into the padding would bring whatever that holds into the sum.
    const int whole = std::gcd(width, channels);
    const auto kernel = whole == 8   ? narrow<T, 8>
                        : whole == 4 ? narrow<T, 4>
                        : whole == 2 ? narrow<T, 2>
                                     : narrow<T, 1>;
    launch_kernel(kernel, {dim3(block_count(tiles, 1), static_cast<unsigned>(across)), kThreads, bytes(side)},
                  launch.call.stream, layer, gemm::FusedEpilogue<T>(launch.fusion, launch.call.outputs[0]));
  });
  return true;
}

}  // namespace trtconv
