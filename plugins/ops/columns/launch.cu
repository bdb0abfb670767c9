#include "kernels/map_runs.cuh"
#include "kernels/pixel_order.cuh"
#include "ops/columns/columns.h"

namespace trtconv {

// A thread writes all taps of one channel of one window.
template <class T>
void unfold(const Tensor& volume, const Tensor& columns, const WindowGeometry& g, cudaStream_t stream) {
  const FeatureMap<T> source(volume);
  const RasterOrder windows(g.output);
  const int64_t length = columns.size(2), taps = g.taps();
  const RunOrder order(volume.size(0) * length, source.channels, false);
  T* destination = columns.as<T>();
  for_each(order.count(), stream, [=] __device__(int64_t index) {
    const RunOrder::Item item = order(index);
    const Pixel window = windows(item.pixel);
    T* column = destination + (int64_t{window.image} * source.channels + item.run) * taps * length +
                (item.pixel - window.image * length);
    const auto cell = [&](int axis, int tap) -> unsigned {
      return window.at[axis] * g.stride[axis] - g.pad[axis] + tap * g.dilation[axis];
    };
    for (int u = 0; u < g.kernel[0]; ++u) {
      for (int v = 0; v < g.kernel[1]; ++v) {
        for (int w = 0; w < g.kernel[2]; ++w, column += length) {
          const unsigned z = cell(0, u), y = cell(1, v), x = cell(2, w),
                         pixel = ((window.image * g.input[0] + z) * g.input[1] + y) * g.input[2] + x;
          const bool inside = z < g.input[0] && y < g.input[1] && x < g.input[2];
          *column = inside ? source.data[source.start_of(pixel) + int64_t{item.run} * source.channel_stride()] : T(0.f);
        }
      }
    }
  });
}

// A thread gathers what the windows hold of one pixel, so the order of the sum is fixed.
template <class T>
void fold(const Tensor& columns, const Tensor& volume, const WindowGeometry& g, cudaStream_t stream) {
  const FeatureMap<T> destination(volume);
  const RasterOrder pixels(g.input);
  const int64_t length = columns.size(2), taps = g.taps();
  const T* source = columns.as<T>();
  for_each_run(volume, stream, [=] __device__(int index, int channel, int count) {
    const Pixel pixel = pixels(index);
    const T* column = source + (int64_t{pixel.image} * destination.channels + channel) * taps * length;
    // The window that has the pixel under this tap, or -1.
    const auto window = [&](int axis, int tap) {
      const int reach = pixel.at[axis] + g.pad[axis] - tap * g.dilation[axis];
      return reach >= 0 && reach % g.stride[axis] == 0 && reach / g.stride[axis] < g.output[axis]
                 ? reach / g.stride[axis]
                 : -1;
    };
    float sums[kRunWidth] = {};
    for (int u = 0; u < g.kernel[0]; ++u) {
      for (int v = 0; v < g.kernel[1]; ++v) {
        const int z = window(0, u), y = window(1, v);
        for (int w = 0; w < g.kernel[2]; ++w, column += length) {
          const int x = window(2, w);
          if (z < 0 || y < 0 || x < 0) continue;
#pragma unroll
          for (int i = 0; i < kRunWidth; ++i) {
            if (i < count) sums[i] += float(column[i * taps * length + (z * g.output[1] + y) * g.output[2] + x]);
          }
        }
      }
    }
    destination.store(index, channel, count, sums);
  });
}

void launch_vol2col(const Tensor& volume, const Tensor& columns, const WindowGeometry& window, cudaStream_t stream) {
  dispatch_dtype(ColumnsTypes{}, volume.type,
                 [&](auto element) { unfold<decltype(element)>(volume, columns, window, stream); });
}

void launch_col2vol(const Tensor& columns, const Tensor& volume, const WindowGeometry& window, cudaStream_t stream) {
  dispatch_dtype(ColumnsTypes{}, volume.type,
                 [&](auto element) { fold<decltype(element)>(columns, volume, window, stream); });
}

}  // namespace trtconv
