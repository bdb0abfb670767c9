// Gradients of interpolated samples. A few lanes of a warp share out one sample's channels.
#include <numeric>

#include "gradients/channels.cuh"
#include "gradients/gradients.h"
#include "kernels/launching.cuh"

namespace trtconv {
namespace {

constexpr int kThreads = 256;

template <int kRank>
struct Sample {
  // A position that is huge or NaN lies outside.
  __device__ void place(int axis, int size, int base, float offset) {
    const bool usable = fabsf(offset) < 0x1p30f;
    const float whole = usable ? floorf(offset) : 0.f;
    sizes[axis] = usable ? size : 0, cells[axis] = base + static_cast<int>(whole);
    fractions[axis] = usable ? offset - whole : 0.f;
  }

  // Adds these channels' share to the gradients, and gives their interpolated values.
  template <class Run>
  __device__ Run pull_back(const Run& gradient, const typename Run::Element* source, float* sums, int64_t start,
                           int pitch) {
    Run blend;
#pragma unroll
    for (int corner = 0; corner < 1 << kRank; ++corner) {
      float shares[kRank], share = 1.f;
      int64_t index = 0;
      bool inside = true;
#pragma unroll
      for (int axis = 0; axis < kRank; ++axis) {
        const int side = corner >> axis & 1, cell = cells[axis] + side;
        share *= shares[axis] = side ? fractions[axis] : 1.f - fractions[axis];
        index = index * sizes[axis] + cell, inside &= cell >= 0 && cell < sizes[axis];
      }
      if (!inside) continue;
      const Run value(source + start + index * pitch);
      const float product = gradient.dot(value);
      blend.add(share, value);
      of_weight = fmaf(share, product, of_weight);
#pragma unroll
      for (int axis = 0; axis < kRank; ++axis) {
        float slope = corner >> axis & 1 ? weight : -weight;
#pragma unroll
        for (int other = 0; other < kRank; ++other) slope *= other == axis ? 1.f : shares[other];
        of_position[axis] = fmaf(slope, product, of_position[axis]);
      }
      if (sums && share != 0.f) gradient.add_to(sums + start + index * pitch, share * weight);
    }
    return blend;
  }

  __device__ void sum_over(int lanes) {
    for (int distance = 1; distance < lanes; distance *= 2) {
      of_weight += __shfl_xor_sync(~0u, of_weight, distance);
#pragma unroll
      for (float& sum : of_position) sum += __shfl_xor_sync(~0u, sum, distance);
    }
  }

  int sizes[kRank], cells[kRank];
  float fractions[kRank], weight, of_weight = 0.f, of_position[kRank] = {};
};

// Which sample a thread has. Those past the last one stay for the shuffles, and do nothing else.
struct Lanes {
  Lanes(int64_t samples, int runs) : samples(samples) {
    require(samples <= INT32_MAX, "the layer has too many samples for one launch");
    while (count < 32 && count < runs) count *= 2, ++shift;
  }
  Grid grid() const { return {block_count(samples, kThreads >> shift), kThreads}; }
  __device__ uint32_t number() const { return blockIdx.x * (kThreads >> shift) + (threadIdx.x >> shift); }
  __device__ bool real() const { return number() < samples; }
  __device__ int sample() const { return real() ? number() : 0; }
  __device__ int lane() const { return threadIdx.x & (count - 1); }

  int64_t samples;
  int count = 1, shift = 0;
};

// Offsets or a mask, and their gradient: FP32 or T, with the channels first or last.
template <class T>
struct Maps {
  Maps(const Tensor& values, const Tensor& gradient)
      : values(values.data), gradient(gradient.data), wide(values.type == DataType::kFloat) {
    if (!values) return;
    const bool last = values.layout == Layout::kChannelsLast;
    image = values.volume(1), channel = last ? 1 : values.volume(2), pixel = last ? values.size(1) : 1;
  }
  __device__ int64_t at(int n, int c, int p) const { return n * image + c * channel + p * pixel; }
  __device__ float load(int64_t index) const {
    return wide ? static_cast<const float*>(values)[index] : float(static_cast<const T*>(values)[index]);
  }
  __device__ void store(int64_t index, float value) const {
    if (gradient && wide) static_cast<float*>(gradient)[index] = value;
    if (gradient && !wide) static_cast<T*>(gradient)[index] = T(value);
  }

  const void* values;
  void* gradient;
  bool wide;
  int64_t image = 0, channel = 0, pixel = 0;
};

struct Axis {
  int size, stride, pad, dilation;
  Divisor outputs, taps;
};

template <class T, int kRank>
struct ConvProblem {
  Lanes lanes;
  Maps<T> offset, mask;
  const T* input;
  float* sums;
  T* columns;
  int first_row, channels, taps;
  int64_t cells;
  Divisor rows, pixels, offset_groups, group_channels;
  Axis axes[kRank];
};

template <class Run, int kRank>
__global__ __launch_bounds__(kThreads) void conv_gradients(
    const __grid_constant__ ConvProblem<typename Run::Element, kRank> p) {
  const auto [outer, group] = p.offset_groups.divide(p.lanes.sample());
  const auto [tap, row] = p.rows.divide(outer);
  const auto [image, pixel] = p.pixels.divide(p.first_row + row);
  const int point = group * p.taps + tap, width = p.channels / p.offset_groups.value();
  pdl_wait();
  Sample<kRank> sample;
  Divisor::Result output = {pixel}, step = {tap};
#pragma unroll
  for (int index = kRank - 1; index >= 0; --index) {
    const Axis& axis = p.axes[index];
    output = axis.outputs.divide(output.quotient), step = axis.taps.divide(step.quotient);
    sample.place(index, axis.size, output.remainder * axis.stride - axis.pad + step.remainder * axis.dilation,
                 p.offset.load(p.offset.at(image, point * kRank + index, pixel)));
  }
  sample.weight = p.mask.values ? p.mask.load(p.mask.at(image, point, pixel)) : 1.f;
  for (int c = p.lanes.lane() * Run::kSize; c < width && p.lanes.real(); c += p.lanes.count * Run::kSize) {
    const auto [part, channel] = p.group_channels.divide(group * width + c);
    auto* column =
        p.columns + ((int64_t{part} * p.rows.value() + row) * p.taps + tap) * p.group_channels.value() + channel;
    sample.pull_back(Run(column), p.input, p.sums, image * p.cells * p.channels + group * width + c, p.channels)
        .store(column, sample.weight);
  }
  sample.sum_over(p.lanes.count);
  if (p.lanes.lane() != 0 || !p.lanes.real()) return;
  p.mask.store(p.mask.at(image, point, pixel), sample.of_weight);
#pragma unroll
  for (int axis = 0; axis < kRank; ++axis)
    p.offset.store(p.offset.at(image, point * kRank + axis, pixel), sample.of_position[axis]);
}

template <class Run, int kRank>
void launch_conv(const Attributes& a, const Tensors& t, cudaStream_t stream) {
  using T = typename Run::Element;
  const Tensor &input = t[0], &offset = t[1], &columns = t[3];
  const int channels = input.size(kRank + 1), groups = a.integer("offset_group", 1);
  const int taps = offset.size(1) / (groups * kRank);
  ConvProblem<T, kRank> p = {Lanes(columns.size(1) * taps * groups, channels / groups / Run::kSize),
                             {offset, t[5]},
                             {t[2], t[6]},
                             input.as<T>(),
                             t[4].as<float>(),
                             columns.as<T>(),
                             a.integer("first_row", 0, INT32_MAX),
                             channels,
                             taps,
                             input.volume(1) / channels,
                             Divisor(columns.size(1)),
                             Divisor(offset.volume(2)),
                             Divisor(groups),
                             Divisor(channels / columns.size(0))};
  for (int axis = 0; axis < kRank; ++axis) {
    const auto of = [&](const char* name) { return a.integers(name, 0).at(axis); };
    p.axes[axis] = {static_cast<int>(input.size(axis + 1)),
                    of("strides"),
                    of("pads"),
                    of("dilations"),
                    Divisor(offset.size(axis + 2)),
                    Divisor(of("kernel_shape"))};
  }
  launch_kernel(conv_gradients<Run, kRank>, p.lanes.grid(), stream, p);
}

template <class T>
struct SumProblem {
  Lanes lanes;
  const T *value, *gradient;
  const int* levels;
  const float2* positions;
  const float* weights;
  float* sums;
  float2* of_positions;
  float* of_weights;
  int64_t tokens;
  int channels;
  Divisor points, heads, queries;
};

template <class Run>
__global__ __launch_bounds__(kThreads) void sum_gradients(const __grid_constant__ SumProblem<typename Run::Element> p) {
  const int index = p.lanes.sample();
  const auto [sum, point] = p.points.divide(index);
  const auto [query, head] = p.heads.divide(sum);
  pdl_wait();
  const int height = p.levels[3 * point], width = p.levels[3 * point + 1], first = p.levels[3 * point + 2];
  const bool fits = min(height, width) > 0 && max(height, width) <= (1 << 24) && first >= 0 &&
                    first + int64_t{height} * width <= p.tokens;
  const int pitch = p.heads.value() * p.channels;
  const int64_t start = (p.queries.divide(query).quotient * p.tokens + first) * pitch + head * p.channels;
  Sample<2> sample;
  sample.place(0, fits ? height : 0, 0, p.positions[index].y);
  sample.place(1, fits ? width : 0, 0, p.positions[index].x);
  sample.weight = p.weights[index];
  for (int c = p.lanes.lane() * Run::kSize; c < p.channels && p.lanes.real(); c += p.lanes.count * Run::kSize)
    sample.pull_back(Run(p.gradient + int64_t{sum} * p.channels + c), p.value, p.sums, start + c, pitch);
  sample.sum_over(p.lanes.count);
  if (p.lanes.lane() != 0 || !p.lanes.real()) return;
  p.of_positions[index] = {sample.of_position[1], sample.of_position[0]};
  p.of_weights[index] = sample.of_weight;
}

}  // namespace

void deform_conv_gradients(const Attributes& attributes, const Tensors& t, cudaStream_t stream) {
  const int rank = t[0].shape.rank() - 2;
  const int64_t channels = t[0].size(rank + 1);
  dispatch_channels(t[0].type, std::gcd(channels / t[3].size(0), channels / attributes.integer("offset_group", 1)),
                    [&](auto run) {
                      using Run = decltype(run);
                      (rank == 2 ? launch_conv<Run, 2> : launch_conv<Run, 3>)(attributes, t, stream);
                    });
}

void sampling_gradients(const Attributes&, const Tensors& t, cudaStream_t stream) {
  const Tensor &value = t[0], &weights = t[3];
  dispatch_channels(value.type, value.size(3), [&](auto run) {
    using Run = decltype(run);
    using T = typename Run::Element;
    const SumProblem<T> p = {Lanes(weights.volume(), value.size(3) / Run::kSize),
                             value.as<T>(),
                             t[4].as<T>(),
                             t[1].as<int>(),
                             t[2].as<float2>(),
                             weights.as<float>(),
                             t[5].as<float>(),
                             t[6].as<float2>(),
                             t[7].as<float>(),
                             value.size(1),
                             static_cast<int>(value.size(3)),
                             Divisor(weights.size(3)),
                             Divisor(weights.size(2)),
                             Divisor(weights.size(1))};
    launch_kernel(sum_gradients<Run>, p.lanes.grid(), stream, p);
  });
}

}  // namespace trtconv
