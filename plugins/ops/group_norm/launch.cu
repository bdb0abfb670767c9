#include "kernels/gemm/epilogue.cuh"
#include "kernels/map_runs.cuh"
#include "kernels/workspace.h"
#include "ops/group_norm/moments.cuh"

namespace trtconv {
namespace {

constexpr int kThreads = 256, kBatch = 8, kMergeThreads = 128;

// Over each `lanes` neighbouring lanes.
__device__ float add_lanes(float value, int lanes) {
  for (int mask = 1; mask < lanes; mask *= 2) value += __shfl_xor_sync(~0u, value, mask);
  return value;
}

// A block takes one slice of `lanes` runs of channels. Neighbouring threads take those runs, and then the next pixel.
template <class T>
__global__ __launch_bounds__(kThreads, 2) void slice_moments(const FeatureMap<T> input, Moments* results, int slices,
                                                             int lanes) {
  pdl_wait();
  __shared__ Moments held[kRunWidth][kThreads + 1];
  const int image = blockIdx.x / slices, slice = blockIdx.x % slices, size = input.image_pixels.value();
  const int first_channel = blockIdx.y * lanes * kRunWidth, channel = first_channel + threadIdx.x % lanes * kRunWidth;
  const int count = min(kRunWidth, input.channels - channel), stride = kThreads / lanes;
  const int first = int64_t{size} * slice / slices + threadIdx.x / lanes,
            end = count > 0 ? int64_t{size} * (slice + 1) / slices : 0;

  gemm::AccumulatorRun shift = {}, sums = {}, squares = {};
#pragma unroll 1
  for (int64_t pixel = first; pixel < end; pixel += kBatch * stride) {
    int pixels[kBatch];
#pragma unroll
    for (int row = 0; row < kBatch; ++row)  // The first pixel stands in for those past the end, since it adds nothing.
      pixels[row] = image * size + (row * stride < end - pixel ? static_cast<int>(pixel) + row * stride : first);
    gemm::AccumulatorRun values[kBatch];
    input.load(pixels, channel, count, values);
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) {
      if (pixel == first) shift[i] = values[0][i];
#pragma unroll
      for (const gemm::AccumulatorRun& row : values) {
        const float value = row[i] - shift[i];
        sums[i] += value, squares[i] += value * value;
      }
    }
  }
  const float taken = first < end ? (end - first - 1) / stride + 1 : 0, share = 1.f / max(taken, 1.f);
#pragma unroll
  for (int i = 0; i < kRunWidth; ++i)
    held[i][threadIdx.x] = {taken, shift[i] + sums[i] * share, squares[i] - sums[i] * sums[i] * share};
  __syncthreads();

  // Each channel gets a group of threads, which take eight of its moments each.
  const int team_lanes = 32 / lanes, own = threadIdx.x / team_lanes, group_lane = threadIdx.x % team_lanes;
  const Moments total = merge_moments(
      [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kThreads / 32; ++i)
          visit(held[own % kRunWidth][32 * i + group_lane * lanes + own / kRunWidth]);
      },
      [&](float value) { return add_lanes(value, team_lanes); });
  if (group_lane == 0 && first_channel + own < input.channels)
    results[(int64_t{image} * input.channels + first_channel + own) * slices + slice] = total;
}

// A block takes one group of one image, and calls `finish(image and group, mean, rstd)` in every thread. What
// `finish.begin(image and group)` loads arrives meanwhile.
template <class Finish>
__global__ __launch_bounds__(kMergeThreads) void merge_groups(const Moments* slices, int per_group, float epsilon,
                                                              float correction, Finish finish) {
  pdl_wait();
  finish.begin(blockIdx.x);
  __shared__ float warps[kMergeThreads / 32];
  const Moments total = merge_moments(
      [&](auto visit) {
#pragma unroll 4
        for (int i = threadIdx.x; i < per_group; i += kMergeThreads) visit(slices[int64_t{blockIdx.x} * per_group + i]);
      },
      [&](float value) {
        value = add_lanes(value, 32);
        __syncthreads();
        if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
        __syncthreads();
        return add_lanes(warps[threadIdx.x % (kMergeThreads / 32)], kMergeThreads / 32);
      });
  finish(blockIdx.x, total.mean, 1.f / sqrtf(fabsf(total.squares) / (total.count - correction) + epsilon));
}

struct StatisticsWriter {
  __device__ void begin(int) {}
  __device__ void operator()(int group, float mean, float rstd) const {
    if (threadIdx.x == 0) means[group] = mean, rstds[group] = rstd;
  }

  float *means, *rstds;
};

// The last group also zeroes the padding.
struct TableWriter {
  __device__ void begin(int group) { own = affine(group % groups * size + threadIdx.x); }
  __device__ void operator()(int group, float mean, float rstd) const {
    float* rows = table + int64_t{group / groups} * kTableRowCount * pitch;
    const int first = group % groups * size, end = first + size == groups * size ? pitch : first + size;
    for (int channel = first + threadIdx.x; channel < end; channel += kMergeThreads) {
      const bool real = channel < groups * size;
      const float2 given = channel < first + kMergeThreads ? own : affine(channel);
      rows[kMeanRow * pitch + channel] = real ? mean : 0.f;
      rows[kFactorRow * pitch + channel] = real ? rstd * given.x : 0.f;
      rows[kBiasRow * pitch + channel] = real ? given.y : 0.f;
    }
  }
  __device__ float2 affine(int channel) const {
    channel = min(channel, groups * size - 1);
    return {scale ? scale[channel] : 1.f, bias ? bias[channel] : 0.f};
  }

  float* table;
  const float *scale, *bias;
  int groups, size, pitch;
  float2 own;
};

template <class Finish>
void merge_slices(const Shape& input, const Moments* moments, int slices, int groups, float epsilon, bool unbiased,
                  cudaStream_t stream, const Finish& finish) {
  launch_kernel(merge_groups<Finish>, {block_count(input[0].value() * groups, 1), kMergeThreads}, stream, moments,
                static_cast<int>(input[1].value() / groups * slices), epsilon, unbiased ? 1.f : 0.f, finish);
}

Moments* take_moments(const Tensor& input, Scratch& scratch) {
  return scratch.take<Moments>(input.size(0) * input.size(1) * kMostSlices);
}

}  // namespace

int find_moments(const Tensor& input, int groups, Moments* moments, cudaStream_t stream) {
  const MapStrides map(input);
  const int runs = map.pitch / kRunWidth;
  int lanes = 1;
  while (map.channels_last && lanes < std::min(runs, 32)) lanes *= 2;
  const int64_t blocks = input.size(0) * ceil_div(runs, lanes), turns = input.volume(2) * lanes / kThreads;
  const int64_t most =
      std::min(kMostSlices, ceil_div(4 * kMostSlices, map.channels / groups));  // For a block to merge.
  const int slices = static_cast<int>(
      std::clamp<int64_t>(std::min(turns / kBatch + 1, 2 * current_device().sm_count / blocks), 1, most));
  dispatch_dtype(GroupNormTypes{}, input.type, [&](auto element) {
    using T = decltype(element);
    launch_kernel(slice_moments<T>, {dim3(block_count(input.size(0) * slices, 1), ceil_div(runs, lanes)), kThreads},
                  stream, FeatureMap<T>(input), moments, slices, lanes);
  });
  return slices;
}

void write_table(const Shape& input, const Moments* moments, int slices, int groups, float epsilon,
                 const Fusion& fusion, float* table, cudaStream_t stream) {
  const int channels = static_cast<int>(input[1].value()), pitch = static_cast<int>(padded_channels(channels));
  merge_slices(input, moments, slices, groups, epsilon, false, stream,
               TableWriter{table, fusion.scale.as<float>(), fusion.bias.as<float>(), groups, channels / groups, pitch});
}

template <class T>
void apply_table_to(const FeatureMap<T>& input, const float* table, const Fusion& fusion, const Tensor& output,
                    cudaStream_t stream) {
  const gemm::FusedEpilogue<T> epilogue(fusion, output);
  for_each_run(output, stream, [=] __device__(int pixel, int channel, int count) {
    const TableRun norm(table, input.pitch, input.image_pixels.divide(pixel).quotient, channel);
    gemm::AccumulatorRun values[1];
    input.load(pixel, channel, count, values[0]);
#pragma unroll
    for (int i = 0; i < kRunWidth; ++i) values[0][i] = norm(i, values[0][i]);
    epilogue.finish(channel, count, {pixel}, values);
  });
}

void apply_table(const Tensor& input, const float* table, const Fusion& fusion, const Tensor& output,
                 cudaStream_t stream) {
  dispatch_dtype(GroupNormTypes{}, input.type, [&](auto element) {
    apply_table_to(FeatureMap<decltype(element)>(input), table, fusion, output, stream);
  });
}

// What engines hold for every version so far. `kMostSlices` leaves room for a table in it.
size_t group_norm_workspace_bytes(const Tensor& input) {
  Scratch scratch;
  scratch.take<Moments>(input.size(0) * input.size(1) * 512);
  for (int row = 0; row < 2; ++row) scratch.take<float>(input.size(0) * padded_channels(input.size(1)));
  return scratch.used();
}

void launch_group_statistics(const Call& call, int groups, float epsilon, bool unbiased) {
  const Tensor& input = call.inputs[kNormInput];
  Scratch scratch(call);
  Moments* moments = take_moments(input, scratch);
  merge_slices(input.shape, moments, find_moments(input, groups, moments, call.stream), groups, epsilon, unbiased,
               call.stream, StatisticsWriter{call.outputs[0].as<float>(), call.outputs[1].as<float>()});
}

void launch_group_norm(const Call& call, const Fusion& fusion, int groups, float epsilon) {
  const Tensor& input = call.inputs[kNormInput];
  Scratch scratch(call);
  Moments* moments = take_moments(input, scratch);
  float* table = scratch.take<float>(table_shape(input.shape).volume().value());
  const int slices = find_moments(input, groups, moments, call.stream);
  write_table(input.shape, moments, slices, groups, epsilon, fusion, table, call.stream);
  apply_table(input, table, fusion, call.outputs[0], call.stream);
}

}  // namespace trtconv
