// The kernel between a deformable convolution's two GEMMs.
#include <numeric>

#include "gradients/gradients.h"
#include "gradients/sample.cuh"

namespace trtconv {
namespace {

using namespace gradients;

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

}  // namespace trtconv
