// The deformable loader: A(row, tap) is the input interpolated at the tap's position plus its offset.
#pragma once

#include "kernels/gemm/launch.cuh"
#include "kernels/interpolation.cuh"
#include "kernels/pixel_order.cuh"
#include "ops/deform_conv/deform_conv.h"

namespace trtconv {

// How many channels are sampled at one position, which the two kinds of groups decide.
enum class Span {
  kStep,     // A team's eight vectors. Each lane works out one row's sample, and they exchange them.
  kVector,   // A thread's vector.
  kChannel,  // A group ends inside a vector, so each channel is sampled by itself.
};

template <class T, int kRank, Span kSpan>
class DeformLoader {
 public:
  using Element = T;
  static constexpr bool kCopies = false;
  static constexpr bool kRowsOnDevice = false;
  static constexpr int kNarrowestTile = 64;
  static constexpr int kWidestTile = kSpan == Span::kChannel || kRank == 3 ? 64 : kSpan == Span::kStep ? 256 : 128;

  explicit DeformLoader(const DeformConvLaunch& launch)
      : input_(launch.staged.input),
        offset_(launch.offset),
        mask_(launch.mask),
        modulation_(launch.modulation),
        window_(launch.window),
        pixels_(launch.window),
        tap_order_(launch.window),
        taps_(launch.window.taps()),
        rows_(static_cast<int>(launch.offset.size(0) * launch.offset.volume(2))),
        group_channels_(input_.channels / launch.groups),
        first_mask_channel_(launch.modulation.joint ? kRank * launch.offset_groups * taps_ : 0),
        offset_group_channels_(input_.channels / launch.offset_groups) {}

  __host__ __device__ int rows() const { return rows_; }
  __device__ int output_pixel(int row) const { return pixels_(row).index; }

  class Cursor;

 private:
  static constexpr int kFirstAxis = 3 - kRank;

  // A sample's offsets and mask, as they are stored.
  struct Stored {
    uint32_t offsets[kRank];
    uint32_t mask;
  };

  __device__ const int* sizes() const { return window_.input + kFirstAxis; }

  __device__ Stored load_offsets(const Pixel& pixel, int tap, int channel) const {
    const int sample = offset_group_channels_.divide(channel).quotient * taps_ + tap;
    const int64_t start = offset_.start_of(pixel.index);
    Stored stored = {};
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) stored.offsets[axis] = offset_.load(start, sample * kRank + axis);
    if (mask_.data) stored.mask = mask_.load(mask_.start_of(pixel.index), first_mask_channel_ + sample);
    return stored;
  }

  __device__ Sample<T, kRank> locate(const Pixel& pixel, const gemm::Slot& slot, const Stored& stored) const {
    const TapOrder::Tap tap = tap_order_(slot.tap);
    AxisSample axes[kRank];
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      const int i = kFirstAxis + axis;
      const int base = pixel.at[i] * window_.stride[i] - window_.pad[i] + tap.at[i] * window_.dilation[i];
      axes[axis] = AxisSample(base, offset_.to_float(stored.offsets[axis]), slot.channels ? window_.input[i] : 0);
    }
    float factor = 1.f;
    if (mask_.data) {
      factor = mask_.to_float(stored.mask);
      if (modulation_.sigmoid) factor = __fdividef(1.f, 1.f + __expf(-factor));
      factor *= modulation_.gain;
    }
    return {pixel.image, axes, sizes(), factor};
  }

  FeatureMap<T> input_;
  PositionMap offset_, mask_;
  Modulation modulation_;
  WindowGeometry window_;
  StripOrder pixels_;
  TapOrder tap_order_;
  int taps_, rows_, group_channels_, first_mask_channel_;
  Divisor offset_group_channels_;
};

template <class T, int kRank, Span kSpan>
class DeformLoader<T, kRank, kSpan>::Cursor {
 public:
  __device__ Cursor(const DeformLoader& loader, const gemm::Work& work, const gemm::Slot& first)
      : loader_(loader), first_channel_(work.group * loader.group_channels_) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int own = kSpan == Span::kStep ? gemm::team_lane() % kRows : i;
      pixels_[i] = loader.pixels_(min(work.first_row + gemm::thread_row(own), loader.rows_ - 1));
    }
    if constexpr (kSpan != Span::kChannel) prefetch(first);
  }

  __device__ void fetch(const gemm::Slot& slot, const gemm::Slot& next, const gemm::StageWriter& writer) {
    if constexpr (kSpan == Span::kChannel) {
      fetch_channels(slot, writer);
    } else {
      fetch_vectors(slot, next, writer);
    }
  }

 private:
  using Point = Sample<T, kRank>;

  static constexpr int kRows = gemm::kRowsPerThread;
  static constexpr int kOwnRows = kSpan == Span::kStep ? 1 : kRows;
  // Rows whose corners are all requested before the first is used, as far as the registers allow.
  static constexpr int kBatch = (kSpan == Span::kStep ? 16 : 8) / Point::kCorners;

  // Offsets are requested a step early, or each step would wait for memory twice.
  __device__ void prefetch(const gemm::Slot& slot) {
    const int channel = first_channel_ + (slot.channels ? slot.channel : 0);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) stored_[i] = loader_.load_offsets(pixels_[i], slot.tap, channel);
  }

  __device__ void fetch_vectors(const gemm::Slot& slot, const gemm::Slot& next, const gemm::StageWriter& writer) {
    Point own[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) own[i] = loader_.locate(pixels_[i], slot, stored_[i]);
    prefetch(next);

    const T* channels = loader_.input_.data + first_channel_ + slot.channel;
#pragma unroll
    for (int first = 0; first < kRows; first += kBatch) {
      Point points[kBatch];
      Vector<T> corners[kBatch][Point::kCorners];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        points[i] = kSpan == Span::kStep ? own[0].from_lane(first + i, gemm::kTeamLanes) : own[(first + i) % kOwnRows];
        points[i].load_corners(channels, loader_.input_.pitch, loader_.sizes(), corners[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        Vector<T> vector = points[i].blend(corners[i]);
        if (kSpan == Span::kVector && slot.channels < Vector<T>::kSize) vector.keep_first(slot.channels);
        writer.store(first + i, vector);
      }
    }
  }

  __device__ void fetch_channels(const gemm::Slot& slot, const gemm::StageWriter& writer) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float values[Vector<T>::kSize] = {};
#pragma unroll 1
      for (int j = 0; j < slot.channels; ++j) {
        const int channel = first_channel_ + slot.channel + j;
        const Point point = loader_.locate(pixels_[i], slot, loader_.load_offsets(pixels_[i], slot.tap, channel));
        const float value = point.read_channel(loader_.input_.data + channel, loader_.input_.pitch, loader_.sizes());
#pragma unroll
        for (int k = 0; k < Vector<T>::kSize; ++k) values[k] = k == j ? value : values[k];
      }
      writer.store(i, Vector<T>::from_floats(values));
    }
  }

  const DeformLoader& loader_;
  int first_channel_;
  Pixel pixels_[kOwnRows];
  Stored stored_[kOwnRows];
};

template <DataType kType, int kRank>
void launch_deform_conv(const DeformConvLaunch& launch) {
  using T = ElementOf<kType>;
  const int channels = static_cast<int>(launch.staged.input.size(1));
  const auto run = [&](const auto& loader) {
    gemm::launch(loader, gemm::FusedEpilogue<T>(launch.fusion, launch.call.outputs[0]),
                 {launch.call, launch.weight, launch.groups, channels / launch.groups, loader.rows(), launch.staged.rest});
  };
  const auto fills = [&](int groups, int span) { return channels / groups % span == 0; };
  const auto fills_vectors = [&](int groups) { return groups == 1 || fills(groups, Vector<T>::kSize); };

  constexpr int kStepChannels = gemm::kTeamLanes * Vector<T>::kSize;
  if (fills(launch.groups, kStepChannels) && fills(launch.offset_groups, kStepChannels)) {
    run(DeformLoader<T, kRank, Span::kStep>(launch));
  } else if (fills_vectors(launch.groups) && fills_vectors(launch.offset_groups)) {
    run(DeformLoader<T, kRank, Span::kVector>(launch));
  } else {
    run(DeformLoader<T, kRank, Span::kChannel>(launch));
  }
}

}  // namespace trtconv
