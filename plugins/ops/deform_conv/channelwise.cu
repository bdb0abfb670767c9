// 2D deformable layers in 16 bits that have a few channels, each with offsets of its own.
//
// K is in the order in which the offsets are stored, so a lane loads those of eight samples at once, and blends them
// into one vector of A. The weights stay in shared memory, beside a window in which each channel is an image.
#include "kernels/gemm/warp_tile.cuh"
#include "ops/deform_conv/offset_runs.cuh"

namespace trtconv {
namespace {

constexpr int kThreads = 256, kBlocks = 2, kSide = 16, kColumns = 64, kMargin = 7,
              kStepSamples = gemm::kQuadLanes * kRunWidth;

constexpr int kAtOnce = 2;  // How many of a lane's samples wait for the input together.

template <class T>
struct Layer {
  DeformSampler<T, 2> sampler;
  const T* weights;
  gemm::ResidentWeights resident;
  RasterOrder tiles;
  Divisor taps, width;  // The latter is the window's.
  int height, tile_count, columns, samples, steps;
};

// Where a sample lies in the window without its offset, for a tile's first pixel.
struct Origin {
  int y, x, channel;
  uint32_t image;  // The address of its channel.
};

// A cell holds a pixel and the one to its right.
template <class T>
__device__ void fill_window(const Layer<T>& layer, int image, int top, int left, uint32_t* window) {
  const SampledMap<T, 2>& map = layer.sampler.input;
  const int cells = layer.height * layer.width.value(), channels = layer.sampler.group_channels;
#pragma unroll 1
  for (int first = 0; first < channels; first += kRunWidth) {
#pragma unroll 2
    for (int cell = threadIdx.x; cell < cells; cell += kThreads) {
      const auto [row, column] = layer.width.divide(cell);
      Vector<T> pixels[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t y = top + row, x = left + column + i, pixel = (image * map.sizes[0] + y) * map.sizes[1] + x;
        pixels[i] = Vector<T>::load_if(y < map.sizes[0] && x < map.sizes[1],
                                       map.corners[0].address(pixel * map.corners[0].pitch + first / kRunWidth));
      }
#pragma unroll
      for (int i = 0; i < kRunWidth; ++i) {
        if (first + i < channels)
          window[(first + i) * cells + cell] =
              __byte_perm(pixels[0].words[i / 2], pixels[1].words[i / 2], i % 2 ? 0x7632 : 0x5410);
      }
    }
  }
}

// For the samples that leave the window. It takes no branch, so that those of several samples are on their way at once.
template <class T>
__device__ void read_corners(const SampledMap<T, 2>& map, int image, int channel, uint32_t y, uint32_t x, bool wanted,
                             uint16_t (&corners)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t row = y + i / 2, column = x + i % 2, pixel = (image * map.sizes[0] + row) * map.sizes[1] + column;
    corners[i] = 0;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.b16 %0, [%2]; }"
                 : "+h"(corners[i])
                 : "r"(int{wanted && row < map.sizes[0] && column < map.sizes[1]}),
                   "l"(map.corners[0].address(pixel * map.corners[0].pitch) + channel));
  }
}

// Eight samples of one pixel, as they are stored.
template <class T>
struct StoredSamples {
  __device__ void load(const Layer<T>& layer, int pixel, int first) {
    const DeformSampler<T, 2>& sampler = layer.sampler;
    const T* pairs =
        reinterpret_cast<const T*>(sampler.offset.data) + int64_t{pixel} * sampler.offset.pitch + 2 * first;
    const T* factors = reinterpret_cast<const T*>(sampler.mask.data) + int64_t{pixel} * sampler.mask.pitch +
                       sampler.first_mask_channel + first;
#pragma unroll
    for (int i = 0; i < 2; ++i) offsets[i] = Vector<T>::load_if(first + 4 * i < layer.samples, pairs + 8 * i);
    if (sampler.first_mask_channel % kRunWidth == 0) {
      masks = Vector<T>::load_if(sampler.mask.data && first < layer.samples, factors);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        masks.words[i] = first + 2 * i < layer.samples ? __ldg(reinterpret_cast<const uint32_t*>(factors) + i) : 0;
    }
  }

  Vector<T> offsets[2], masks;
};

template <class T>
__global__ __launch_bounds__(kThreads,
                             kBlocks) void channelwise(const __grid_constant__ Layer<T> layer,
                                                       const __grid_constant__ gemm::FusedEpilogue<T> epilogue) {
  pdl_wait();
  extern __shared__ uint4 resident_memory[];
  const DeformSampler<T, 2>& sampler = layer.sampler;
  const WindowGeometry& g = sampler.window;
  const uint32_t memory = gemm::shared_address(resident_memory), width = layer.width.value();
  auto* origins = reinterpret_cast<Origin*>(resident_memory + layer.resident.bytes() / kVectorBytes);
  auto* window = reinterpret_cast<uint32_t*>(origins + layer.steps * kStepSamples);
  const int first_column = blockIdx.y * kColumns, pitch = sampler.input.corners[0].pitch * kRunWidth;
  // By step, by sample of a vector, and then by lane.
  for (int sample = threadIdx.x; sample < layer.steps * kStepSamples; sample += kThreads) {
    const auto [channel, tap] = layer.taps.divide(min(sample, layer.samples - 1));
    const TapOrder::Tap place = sampler.tap_order(tap);
    origins[sample / kStepSamples * kStepSamples + sample % kRunWidth * gemm::kQuadLanes +
            sample / kRunWidth % gemm::kQuadLanes] = {kMargin + place.at[1] * g.dilation[1],
                                                      kMargin + place.at[2] * g.dilation[2], channel,
                                                      gemm::shared_address(window + channel * layer.height * width)};
  }
  layer.resident.fill(memory, [&](int column, int vector) {
    float values[kRunWidth];
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) {
      const Divisor::Result place = layer.taps.divide(vector * kRunWidth + i);
      const bool real = first_column + column < layer.columns && place.quotient < sampler.group_channels;
      values[i] =
          real ? float(
                     layer.weights[((first_column + column) * sampler.taps + place.remainder) * pitch + place.quotient])
               : 0.f;
    }
    return Vector<T>::from_floats(values);
  });

  for (int index = blockIdx.x; index < layer.tile_count; index += gridDim.x) {
    const Pixel tile = layer.tiles(index);
    const int top = kSide * tile.at[1] * g.stride[1] - g.pad[1] - kMargin,
              left = kSide * tile.at[2] * g.stride[2] - g.pad[2] - kMargin;
    __syncthreads();
    fill_window(layer, tile.image, top, left, window);
    __syncthreads();
#pragma unroll 1
    for (int line = threadIdx.x / 32; line < min(kSide, g.output[1] - kSide * tile.at[1]); line += kThreads / 32) {
      int pixels[2];
      StoredSamples<T> next[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int x = kSide * tile.at[2] + gemm::quad_row(i);
        pixels[i] = x < g.output[2] ? (tile.image * g.output[1] + kSide * tile.at[1] + line) * g.output[2] + x : -1;
        next[i].load(layer, max(pixels[i], 0), gemm::quad_lane() * kRunWidth);
      }
      gemm::WarpTile<T, 2, kColumns> sums;
#pragma unroll 1
      for (int step = 0; step < layer.steps; ++step) {
        const int first = step * kStepSamples + gemm::quad_lane() * kRunWidth;
        const StoredSamples<T> stored[2] = {next[0], next[1]};
        float values[2][kRunWidth];
#pragma unroll
        for (int i = 0; i < 2; ++i) next[i].load(layer, max(pixels[i], 0), first + kStepSamples);
#pragma unroll
        for (int i = 0; i < 2 * kRunWidth; ++i)
          values[i % 2][i / 2] = sampler.mask.data ? stored[i % 2].masks[i / 2] : 1.f;
        if (sampler.mask.data) sampler.modulate(reinterpret_cast<float (&)[2 * kRunWidth]>(values));
#pragma unroll
        for (int batch = 0; batch < 2 * kRunWidth; batch += kAtOnce) {
          uint32_t rows[kAtOnce], columns[kAtOnce], channels[kAtOnce];
          float down[kAtOnce], right[kAtOnce];
          uint2 corners[kAtOnce];
          bool inside[kAtOnce], all_inside = true;
#pragma unroll
          for (int j = 0; j < kAtOnce; ++j) {
            const int i = j % 2, k = (batch + j) / 2;
            const uint4 words = *reinterpret_cast<const uint4*>(origins + step * kStepSamples + k * gemm::kQuadLanes +
                                                                gemm::quad_lane());
            const Origin& origin = reinterpret_cast<const Origin&>(words);
            const Vector<T>& offsets = stored[i].offsets[k / 4];
            rows[j] = split_offset(origin.y + line * g.stride[1], offsets[k % 4 * 2], down[j]);
            columns[j] = split_offset(origin.x + gemm::quad_row(i) * g.stride[2], offsets[k % 4 * 2 + 1], right[j]);
            channels[j] = origin.channel;
            all_inside &= inside[j] = rows[j] < layer.height - 1 && columns[j] < width;
            const uint32_t cell = origin.image + (inside[j] ? rows[j] * width + columns[j] : 0) * sizeof(uint32_t);
            corners[j] = {gemm::load_shared_word(cell), gemm::load_shared_word(cell + width * sizeof(uint32_t))};
          }
          if (__builtin_expect(!all_inside, false)) {
            uint16_t far[kAtOnce][4];
#pragma unroll
            for (int j = 0; j < kAtOnce; ++j)
              read_corners(sampler.input, tile.image, channels[j], top + rows[j], left + columns[j], !inside[j],
                           far[j]);
#pragma unroll
            for (int j = 0; j < kAtOnce; ++j) {
              if (!inside[j])
                corners[j] = {far[j][0] | uint32_t{far[j][1]} << 16, far[j][2] | uint32_t{far[j][3]} << 16};
            }
          }
#pragma unroll
          for (int j = 0; j < kAtOnce; ++j) {
            const Vector<T> v = {{corners[j].x, corners[j].y}};
            const float upper = fmaf(right[j], v[1] - v[0], v[0]), lower = fmaf(right[j], v[3] - v[2], v[2]);
            values[j % 2][(batch + j) / 2] *= fmaf(down[j], lower - upper, upper);
          }
        }
        Vector<T> a[2] = {Vector<T>::from_floats(values[0]), Vector<T>::from_floats(values[1])};
#pragma unroll
        for (Vector<T>& vector : a) vector.keep_first(layer.samples - first);
        sums.add(a, layer.resident, memory, step * gemm::kQuadLanes);
      }
      sums.deliver(epilogue, first_column, min(first_column + kColumns, layer.columns), pixels);
    }
  }
}

}  // namespace

bool try_channelwise_kernel(const DeformConvLaunch& launch) {
  const WindowGeometry& g = launch.window;
  const Device device = current_device();
  const int channels = launch.channels(), columns = static_cast<int>(launch.weight.size(0));
  const auto side = [&](int axis) {
    return (kSide - 1) * int64_t{g.stride[axis]} + (g.kernel[axis] - 1) * int64_t{g.dilation[axis]} + 1 + 2 * kMargin;
  };
  if (!suits_registers(launch, device) || launch.groups > 1 || launch.offset_groups != channels || channels == 1 ||
      channels > 32 || std::max(side(1), side(2)) > 128 || columns > 2 * kColumns)
    return false;
  const int samples = channels * g.taps(), steps = ceil_div(samples, kStepSamples);
  const int height = static_cast<int>(side(1)), width = static_cast<int>(side(2));
  const gemm::ResidentWeights resident(kColumns, steps * gemm::kQuadLanes);
  const size_t bytes =
      resident.bytes() + steps * kStepSamples * sizeof(Origin) + sizeof(uint32_t) * channels * height * width;
  const int tiles[3] = {1, ceil_div(g.output[1], kSide), ceil_div(g.output[2], kSide)};
  const int count = static_cast<int>(launch.input.size(0) * tiles[1] * tiles[2]), across = ceil_div(columns, kColumns);
  bool launched = false;
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    const Layer<T> layer = {DeformSampler<T, 2>(launch),
                            launch.weight.as<T>(),
                            resident,
                            RasterOrder(tiles),
                            Divisor(g.taps()),
                            Divisor(width),
                            height,
                            count,
                            columns,
                            samples,
                            steps};
    launched = bytes <= device.shared_bytes && PackedRun<T>::suits(layer.sampler);
    if (!launched) return;
    const int resident_blocks = std::min(kBlocks, device.blocks_that_fit(bytes)) * device.sm_count;
    launch_kernel(channelwise<T>,
                  {dim3(std::min(count, std::max(resident_blocks / across, 1)), across), kThreads, bytes},
                  launch.call.stream, layer, gemm::FusedEpilogue<T>(launch.fusion, launch.call.outputs[0]));
  });
  return launched;
}

}  // namespace trtconv
