// Three kernels: moments of each channel over slices of an image, their merging into each group's, and the result.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/map_runs.cuh"
#include "kernels/workspace.h"
#include "ops/group_norm/group_norm.h"

namespace trtconv {
namespace {

constexpr int kThreads = 256, kMostSlices = 512, kBatch = 8, kMergeThreads = 128;

// A mean, and the sum of the squared distances from it. Merging these never subtracts large numbers.
struct Moments {
  float count, mean, squares;
};

// Merges what a group of threads holds. `each(visit)` visits a thread's own, and `add(value)` sums over the group.
template <class Each, class Add>
__device__ Moments merge(Each each, Add add) {
  float count = 0.f, sum = 0.f, squares = 0.f;
  each([&](const Moments& part) { count += part.count, sum += part.count * part.mean; });
  count = add(count);
  const float mean = add(sum) / max(count, 1.f);
  each([&](const Moments& part) { squares += part.squares + part.count * (part.mean - mean) * (part.mean - mean); });
  return {count, mean, add(squares)};
}

// Over each `lanes` neighbouring lanes.
__device__ float add_lanes(float value, int lanes) {
  for (int mask = 1; mask < lanes; mask *= 2) value += __shfl_xor_sync(~0u, value, mask);
  return value;
}

struct Buffers {
  Buffers(const Tensor& input, Scratch& scratch)
      : slices(scratch.take<Moments>(input.size(0) * input.size(1) * kMostSlices)),
        means(scratch.take<float>(input.size(0) * padded_channels(input.size(1)))),
        factors(scratch.take<float>(input.size(0) * padded_channels(input.size(1)))) {}

  Moments* slices;  // [image, channel, slice]
  float *means, *factors;
};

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
  const Moments total = merge(
      [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kThreads / 32; ++i)
          visit(held[own % kRunWidth][32 * i + group_lane * lanes + own / kRunWidth]);
      },
      [&](float value) { return add_lanes(value, team_lanes); });
  if (group_lane == 0 && first_channel + own < input.channels)
    results[(int64_t{image} * input.channels + first_channel + own) * slices + slice] = total;
}

// A block takes one group of one image, and calls `finish(image and group, mean, rstd)` in every thread.
template <class Finish>
__global__ __launch_bounds__(kMergeThreads) void merge_groups(const Moments* slices, int per_group, float epsilon,
                                                              float correction, const Finish finish) {
  pdl_wait();
  __shared__ float warps[kMergeThreads / 32];
  const Moments total = merge(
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

template <class T, class Finish>
void find_statistics(const Call& call, const Buffers& buffers, int groups, float epsilon, bool unbiased,
                     const Finish& finish) {
  const Tensor& tensor = call.inputs[kNormInput];
  const FeatureMap<T> input(tensor);
  const int runs = input.pitch / kRunWidth;
  int lanes = 1;
  while (input.channels_last && lanes < std::min(runs, 32)) lanes *= 2;
  const int64_t blocks = tensor.size(0) * ceil_div(runs, lanes), turns = tensor.volume(2) * lanes / kThreads;
  const int64_t most =
      std::min(kMostSlices, ceil_div(4 * kMostSlices * groups, input.channels));  // For one block to merge.
  const int slices = static_cast<int>(
      std::clamp<int64_t>(std::min(turns / kBatch + 1, 2 * current_device().sm_count / blocks), 1, most));
  launch_kernel(slice_moments<T>, {dim3(block_count(tensor.size(0) * slices, 1), ceil_div(runs, lanes)), kThreads},
                call.stream, input, buffers.slices, slices, lanes);
  launch_kernel(merge_groups<Finish>, {block_count(tensor.size(0) * groups, 1), kMergeThreads}, call.stream,
                buffers.slices, input.channels / groups * slices, epsilon, unbiased ? 1.f : 0.f, finish);
}

}  // namespace

template <class T>
void write_statistics(const Call& call, int groups, float epsilon, bool unbiased) {
  Scratch scratch(call);
  float *means = call.outputs[0].as<float>(), *rstds = call.outputs[1].as<float>();
  find_statistics<T>(call, Buffers(call.inputs[kNormInput], scratch), groups, epsilon, unbiased,
                     [=] __device__(int group, float mean, float rstd) {
                       if (threadIdx.x == 0) means[group] = mean, rstds[group] = rstd;
                     });
}

template <class T>
void normalise(const Call& call, const Fusion& fusion, int groups, float epsilon) {
  const FeatureMap<T> input(call.inputs[kNormInput]);
  Scratch scratch(call);
  const Buffers buffers(call.inputs[kNormInput], scratch);
  float *means = buffers.means, *factors = buffers.factors;
  const float *scale = fusion.scale.as<float>(), *bias = fusion.bias.as<float>();
  find_statistics<T>(call, buffers, groups, epsilon, false, [=] __device__(int group, float mean, float rstd) {
    const int size = input.channels / groups, first = group % groups * size;
    for (int channel = first + threadIdx.x; channel < first + size; channel += kMergeThreads) {
      const int64_t index = int64_t{group / groups} * input.pitch + channel;
      means[index] = mean, factors[index] = scale ? rstd * scale[channel] : rstd;
    }
  });

  const gemm::FusedEpilogue<T> epilogue(fusion, call.outputs[0]);
  for_each_run(call.outputs[0], call.stream, [=] __device__(int pixel, int channel, int count) {
    const int64_t first = int64_t{input.image_pixels.divide(pixel).quotient} * input.pitch;
    gemm::AccumulatorRun values[1];
    input.load(pixel, channel, count, values[0]);
    gemm::per_channel(means + first, channel, count, values, [](float& value, float mean) { value -= mean; });
    gemm::scale_and_shift(factors + first, bias, channel, count, values);
    epilogue.finish(channel, count, {pixel}, values);
  });
}

size_t group_norm_workspace_bytes(const Tensor& input) {
  Scratch scratch;
  Buffers(input, scratch);
  return scratch.used();
}

void launch_group_statistics(const Call& call, int groups, float epsilon, bool unbiased) {
  dispatch_dtype(GroupNormTypes{}, call.inputs[kNormInput].type,
                 [&](auto element) { write_statistics<decltype(element)>(call, groups, epsilon, unbiased); });
}

void launch_group_norm(const Call& call, const Fusion& fusion, int groups, float epsilon) {
  dispatch_dtype(GroupNormTypes{}, call.inputs[kNormInput].type,
                 [&](auto element) { normalise<decltype(element)>(call, fusion, groups, epsilon); });
}

}  // namespace trtconv
