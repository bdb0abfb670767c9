// Device views of [batch, channel, pixel...] tensors in either layout.
#pragma once

#include "core/tensor.h"
#include "kernels/integer.cuh"
#include "kernels/vector.cuh"

namespace trtconv {

// Pixels are numbered through the whole batch.
struct MapStrides {
  MapStrides() = default;
  explicit MapStrides(const Tensor& tensor) {
    if (!tensor) return;
    channels = static_cast<int>(tensor.size(1));
    channels_last = tensor.channels_last();
    pitch = static_cast<int>(padded_channels(channels));
    image_pixels = Divisor(tensor.volume(2));
  }

  __device__ int channel_stride() const { return channels_last ? 1 : image_pixels.value(); }
  // The element that holds channel 0 of a pixel.
  __device__ int64_t start_of(int pixel) const {
    if (channels_last) return int64_t{pixel} * pitch;
    const auto [image, within] = image_pixels.divide(pixel);
    return int64_t{image} * channels * image_pixels.value() + within;
  }

  int channels = 0;
  int pitch = 0;
  bool channels_last = false;
  Divisor image_pixels;
};

// Read and written in runs of up to eight channels of one pixel.
template <class T>
struct FeatureMap : MapStrides {
  static constexpr int kRun = kChannelAlignment;

  FeatureMap() = default;
  explicit FeatureMap(const Tensor& tensor) : MapStrides(tensor), data(tensor.as<T>()) {}

  // Values from `count` on are zero.
  __device__ void load(int pixel, int channel, int count, float (&values)[kRun]) const {
    const T* source = data + start_of(pixel) + int64_t{channel} * channel_stride();
    if (channels_last && channel % kRun == 0) {
#pragma unroll
      for (int i = 0; i < kRun; i += Vector<T>::kSize) {
        const auto vector = Vector<T>::load(source + i);
#pragma unroll
        for (int j = 0; j < Vector<T>::kSize; ++j) values[i + j] = i + j < count ? vector[j] : 0.f;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = i < count ? float(source[int64_t{i} * channel_stride()]) : 0.f;
    }
  }

  // The run that holds the last channel also zeroes the padding.
  __device__ void store(int pixel, int channel, int count, const float (&values)[kRun]) const {
    T* destination = data + start_of(pixel) + int64_t{channel} * channel_stride();
    const bool last = channel + count == channels;
    if (channels_last && channel % kRun == 0 && (count == kRun || last)) {
#pragma unroll
      for (int i = 0; i < kRun; i += Vector<T>::kSize) {
        auto vector = Vector<T>::from_floats(values + i);
        if (count < kRun) vector.keep_first(count - i);
        vector.store(destination + i);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) destination[int64_t{i} * channel_stride()] = T(values[i]);
    }
    if (channels_last && last) {
#pragma unroll 1
      for (int i = count; channel + i < pitch; ++i) destination[i] = T(0.f);
    }
  }

  T* data = nullptr;
};

// FP16 or FP32, chosen at run time. Loading and converting are apart, so that a load can be issued early.
struct PositionMap : MapStrides {
  PositionMap() = default;
  explicit PositionMap(const Tensor& tensor)
      : MapStrides(tensor), data(tensor.data), half(tensor.type == DataType::kHalf) {}

  __device__ uint32_t load(int64_t start, int channel) const {
    const int64_t element = start + int64_t{channel} * channel_stride();
    return half ? __ldg(static_cast<const uint16_t*>(data) + element)
                : __ldg(static_cast<const uint32_t*>(data) + element);
  }
  __device__ float to_float(uint32_t bits) const {
    return half ? __half2float(__ushort_as_half(static_cast<uint16_t>(bits))) : __uint_as_float(bits);
  }

  const void* data = nullptr;
  bool half = false;
};

}  // namespace trtconv
