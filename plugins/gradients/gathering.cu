// Gradients of operators that gather rows by their numbers.
#include "gradients/channels.cuh"
#include "gradients/gradients.h"
#include "kernels/launching.cuh"

namespace trtconv {

template <class Run>
void launch_sparse_gradients(int first_row, const Tensors& t, cudaStream_t stream) {
  using T = typename Run::Element;
  const T* features = t[0].as<T>();
  const int *map = t[1].as<int>(), *count = t[2].as<int>();
  T* columns = t[3].as<T>();
  float* sums = t[4].as<float>();
  const int64_t inputs = t[0].size(0), channels = t[0].size(1), outputs = t[1].size(1);
  const Divisor runs(channels / Run::kSize), taps(t[1].size(0));
  require(t[3].volume() <= INT32_MAX, "the chunk is too large for one launch");
  for_each(t[3].volume() / Run::kSize, stream, [=] __device__(int64_t index) {
    const Divisor::Result run = runs.divide(index), tap = taps.divide(run.quotient);
    const int row = first_row + tap.quotient;
    const int source = count && row >= *count ? -1 : map[tap.remainder * outputs + row];
    T* column = columns + index * Run::kSize;
    if (source < 0 || source >= inputs) return Run().store(column);
    const int64_t at = source * channels + run.remainder * Run::kSize;
    if (sums) Run(column).add_to(sums + at);
    Run(features + at).store(column);
  });
}

void sparse_conv_gradients(const Attributes& attributes, const Tensors& t, cudaStream_t stream) {
  dispatch_channels(t[0].type, t[0].size(1), [&](auto run) {
    launch_sparse_gradients<decltype(run)>(attributes.integer("first_row", 0, INT32_MAX), t, stream);
  });
}

template <class Run>
void launch_flex_gradients(int first_row, const Tensors& t, cudaStream_t stream) {
  using T = typename Run::Element;
  const T* features = t[0].as<T>();
  const float* positions = t[1].as<float>();
  const int* neighbours = t[2].as<int>();
  T* columns = t[3].as<T>();
  float *sums = t[4].as<float>(), *of_positions = t[5].as<float>();
  const int size = t[0].size(1), axes = t[1].size(1), edges = t[2].size(1);
  const int64_t channels = t[0].size(2);
  const Divisor runs(channels / Run::kSize), points(size);
  require(t[3].volume() <= INT32_MAX, "the chunk is too large for one launch");
  for_each(t[3].size(1) * runs.value(), stream, [=] __device__(int64_t index) {
    const Divisor::Result run = runs.divide(index), point = points.divide(first_row + run.quotient);
    const int cloud = point.quotient, own = point.remainder;  // The positions and the neighbours have 32-bit indices.
    const int64_t start = cloud * size * channels + run.remainder * Run::kSize;
    T* column = columns + run.quotient * (axes + 1) * channels + run.remainder * Run::kSize;
    const auto place = [&](int axis, int of) { return (cloud * axes + axis) * size + of; };
    const auto factor = [&](int axis, int other) {
      return axis < axes ? __ldg(positions + place(axis, other)) - __ldg(positions + place(axis, own)) : 1.f;
    };
    // The usual three axes and the plain sum take one turn.
    constexpr int kAtOnce = 4;
    for (int first = 0; first <= axes; first += kAtOnce) {
      Run gradients[kAtOnce], totals[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce && first + i <= axes; ++i) gradients[i] = Run(column + (first + i) * channels);
      for (int edge = 0; edge < edges; ++edge) {
        const int other = neighbours[(cloud * edges + edge) * size + own];
        if (other < 0 || other >= size) continue;
        const Run feature(features + start + other * channels);
        Run total;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const float distance = factor(first + i, other);
          total.add(distance, gradients[i]), totals[i].add(distance, feature);
          if (of_positions && first + i < axes && other != own) {
            const float product = gradients[i].dot(feature);
            atomicAdd(of_positions + place(first + i, other), product);
            atomicAdd(of_positions + place(first + i, own), -product);
          }
        }
        if (sums) total.add_to(sums + start + other * channels);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce && first + i <= axes; ++i) totals[i].store(column + (first + i) * channels);
    }
  });
}

void flex_conv_gradients(const Attributes& attributes, const Tensors& t, cudaStream_t stream) {
  dispatch_channels(t[0].type, t[0].size(2), [&](auto run) {
    launch_flex_gradients<decltype(run)>(attributes.integer("first_row", 0, INT32_MAX), t, stream);
  });
}

template <class T>
void launch_max_pool_gradients(bool argmax_rows, const Tensors& t, cudaStream_t stream) {
  const T* gradient = t[0].as<T>();
  const int* argmax = t[1].as<int>();
  float* sums = t[2].as<float>();
  const int64_t channels = t[0].size(1), size = t[2].volume();
  for_each(t[0].volume(), stream, [=] __device__(int64_t index) {
    const int64_t target = argmax_rows ? argmax[index] * channels + index % channels : argmax[index];
    if (target >= 0 && target < size) atomicAdd(sums + target, float(gradient[index]));
  });
}

void max_pool_gradients(const Attributes& attributes, const Tensors& t, cudaStream_t stream) {
  dispatch_dtype(FloatTypes{}, t[0].type, [&](auto element) {
    launch_max_pool_gradients<decltype(element)>(attributes.flag("argmax_rows"), t, stream);
  });
}

}  // namespace trtconv
