// The gradient of a sparse convolution's features is the forward kernel on the inverse map.
#include "gradients/gradients.h"
#include "gradients/neighbour_map.cuh"
#include "kernels/element.cuh"
#include "kernels/launching.cuh"

namespace trtconv {

void invert_sparse_map(const Attributes&, const Tensors& t, cudaStream_t stream) {
  const NeighbourMap map(t[0], t[1], t[2].size(1));
  int* inverse = t[2].as<int>();
  fill_ints(inverse, t[2].volume(), -1, stream);
  for_each(t[0].volume(), stream, [=] __device__(int64_t index) {
    const auto [tap, row] = map.outputs.divide(index);
    if (const int source = map.source(tap, row); source >= 0) inverse[tap * map.inputs + source] = row;
  });
}

template <class T>
void launch_repeated(const Tensors& t, cudaStream_t stream) {
  const NeighbourMap map(t[0], t[1], t[2].size(1));
  const int* inverse = t[2].as<int>();
  const T *gradient = t[3].as<T>(), *weight = t[4].as<T>();
  float* sums = t[5].as<float>();
  const int64_t columns = t[4].size(0), taps = t[4].size(1), channels = t[4].size(2);
  for_each(t[0].volume(), stream, [=] __device__(int64_t index) {
    const auto [tap, row] = map.outputs.divide(index);
    const int source = map.source(tap, row);
    if (source < 0 || inverse[tap * map.inputs + source] == row) return;
    for (int channel = 0; channel < channels; ++channel) {
      float sum = 0.f;
      for (int column = 0; column < columns; ++column)
        sum += float(gradient[row * columns + column]) * float(weight[(column * taps + tap) * channels + channel]);
      atomicAdd(sums + source * channels + channel, sum);
    }
  });
}

void repeated_site_gradients(const Attributes&, const Tensors& t, cudaStream_t stream) {
  dispatch_dtype(HalfTypes{}, t[3].type, [&](auto element) { launch_repeated<decltype(element)>(t, stream); });
}

}  // namespace trtconv
