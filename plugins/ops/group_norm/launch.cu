// Three kernels: moments of each channel over slices of an image, their merging into each group's, and the result.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/map_runs.cuh"
#include "kernels/workspace.h"
#include "ops/group_norm/group_norm.h"

namespace trtconv {
namespace {

constexpr int kThreads = 256, kMostSlices = 512;

// A mean, and the sum of the squared distances from it. Merging these never subtracts large numbers.
struct Moments {
  float count, mean, squares;

  __device__ void merge(const Moments& other) {
    if (other.count == 0.f) return;
    const float distance = other.mean - mean, share = other.count / (count + other.count);
    squares += other.squares + distance * distance * count * share;
    mean += distance * share;
    count += other.count;
  }
  // Leaves in each lane the merged moments of the lanes that agree with it below `stride`.
  __device__ void merge_lanes(int stride) {
    for (int mask = 16; mask >= stride; mask /= 2) {
      merge({__shfl_xor_sync(~0u, count, mask), __shfl_xor_sync(~0u, mean, mask), __shfl_xor_sync(~0u, squares, mask)});
    }
  }
};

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
__global__ __launch_bounds__(kThreads) void slice_moments(const FeatureMap<T> input, Moments* results, int slices,
                                                          int lanes) {
  await_earlier_kernels();
  __shared__ Moments warps[kThreads / 32][32][kChannelAlignment];
  const int image = blockIdx.x / slices, slice = blockIdx.x % slices, size = input.image_pixels.value();
  const int first_channel = blockIdx.y * lanes * kChannelAlignment,
            channel = first_channel + threadIdx.x % lanes * kChannelAlignment;
  const int count = min(kChannelAlignment, input.channels - channel), stride = kThreads / lanes;
  const int first = int64_t{size} * slice / slices + threadIdx.x / lanes,
            end = count > 0 ? int64_t{size} * (slice + 1) / slices : 0;

  gemm::Sums shift = {}, sums = {}, squares = {};
  if (first < end) input.load(image * size + first, channel, count, shift);
#pragma unroll 4
  for (int pixel = first + stride; pixel < end; pixel += stride) {
    gemm::Sums values;
    input.load(image * size + pixel, channel, count, values);
#pragma unroll
    for (int i = 0; i < kChannelAlignment; ++i) {
      const float value = values[i] - shift[i];
      sums[i] += value, squares[i] += value * value;
    }
  }
  const float taken = first < end ? ceil_div(end - first, stride) : 0;
#pragma unroll
  for (int i = 0; i < kChannelAlignment; ++i) {
    const float mean = sums[i] / max(taken, 1.f);
    Moments moments = {taken, shift[i] + mean, squares[i] - sums[i] * mean};
    moments.merge_lanes(lanes);
    warps[threadIdx.x / 32][threadIdx.x % 32][i] = moments;
  }
  __syncthreads();
  if (threadIdx.x < lanes * kChannelAlignment && first_channel + threadIdx.x < input.channels) {
    Moments total = {};
    for (const auto& warp : warps) total.merge(warp[threadIdx.x / kChannelAlignment][threadIdx.x % kChannelAlignment]);
    results[(int64_t{image} * input.channels + first_channel + threadIdx.x) * slices + slice] = total;
  }
}

// A warp takes one group of one image, and calls `finish(image and group, mean, rstd)` in every lane.
template <class Finish>
__global__ void merge_groups(const Moments* slices, int per_group, float epsilon, float correction,
                             const Finish finish) {
  await_earlier_kernels();
  Moments total = {};
#pragma unroll 8
  for (int i = threadIdx.x; i < per_group; i += 32) total.merge(slices[int64_t{blockIdx.x} * per_group + i]);
  total.merge_lanes(1);
  const float rstd = 1.f / sqrtf(fabsf(total.squares) / (total.count - correction) + epsilon);
  finish(blockIdx.x, __shfl_sync(~0u, total.mean, 0), __shfl_sync(~0u, rstd, 0));
}

template <class T, class Finish>
void find_statistics(const Call& call, const Buffers& buffers, int groups, float epsilon, bool unbiased,
                     const Finish& finish) {
  const Tensor& tensor = call.inputs[kNormInput];
  const FeatureMap<T> input(tensor);
  const int runs = input.pitch / kChannelAlignment;
  int lanes = 1;
  while (input.channels_last && lanes < std::min(runs, 32)) lanes *= 2;
  const int64_t blocks = tensor.size(0) * ceil_div(runs, lanes), turns = tensor.volume(2) * lanes / kThreads;
  const int64_t most =
      std::min(kMostSlices, ceil_div(4 * kMostSlices * groups, input.channels));  // For one warp to merge.
  const int slices = static_cast<int>(
      std::clamp<int64_t>(std::min(turns / 8, 4 * current_device().multiprocessors / blocks), 1, most));
  launch_kernel(slice_moments<T>, {dim3(block_count(tensor.size(0) * slices, 1), ceil_div(runs, lanes)), kThreads},
                call.stream, input, buffers.slices, slices, lanes);
  launch_kernel(merge_groups<Finish>, {block_count(tensor.size(0) * groups, 1), 32}, call.stream, buffers.slices,
                input.channels / groups * slices, epsilon, unbiased ? 1.f : 0.f, finish);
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
    for (int channel = first + threadIdx.x; channel < first + size; channel += 32) {
      const int64_t index = int64_t{group / groups} * input.pitch + channel;
      means[index] = mean, factors[index] = scale ? rstd * scale[channel] : rstd;
    }
  });

  const gemm::FusedEpilogue<T> epilogue(fusion, call.outputs[0]);
  for_each_run(call.outputs[0], call.stream, [=] __device__(int pixel, int channel, int count) {
    const int64_t first = int64_t{input.image_pixels.divide(pixel).quotient} * input.pitch;
    gemm::Sums values[1];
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
  with_element(call.inputs[kNormInput].type,
               [&](auto element) { write_statistics<decltype(element)>(call, groups, epsilon, unbiased); });
}

void launch_group_norm(const Call& call, const Fusion& fusion, int groups, float epsilon) {
  with_element(call.inputs[kNormInput].type,
               [&](auto element) { normalise<decltype(element)>(call, fusion, groups, epsilon); });
}

}  // namespace trtconv
