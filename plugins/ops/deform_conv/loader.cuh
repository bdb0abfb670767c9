// The deformable loader: A(row, tap) is the input interpolated at the tap's position plus its offset.
//
// It has three forms, by how many channels are sampled at one position, which the two kinds of groups decide.
#pragma once

#include "ops/deform_conv/sampler.cuh"

namespace trtconv {

// A team's eight vectors share a position. Each lane works out one row's sample, and they exchange them.
template <class T, int kRank>
struct StepwiseDeformLoader : DeformSampler<T, kRank> {
  using DeformSampler<T, kRank>::DeformSampler;
  static constexpr bool kWholeSteps = true;
  static constexpr int kStepCycles = 650 << (kRank - 1);
  static constexpr int kWidestTile = kRank == 2 ? 256 : 128;

  class Cursor {
   public:
    __device__ Cursor(const StepwiseDeformLoader& loader, const gemm::Work& work, const gemm::Slot& first)
        : loader_(loader),
          first_channel_(work.group * loader.group_channels),
          pixel_(loader.pixel_of(work, gemm::team_lane() % gemm::kRowsPerThread)),
          offset_start_(loader.offset.pixel(pixel_.index)),
          mask_start_(loader.mask.pixel(pixel_.index)),
          own_(loader.locate(pixel_, first, load_offsets(first))) {}

    // The next step's sample is worked out while this one's corners are on their way.
    template <int kLoads, class Writer>
    __device__ void fetch(const gemm::Slot& slot, const gemm::Slot& next, const Writer& writer) {
      constexpr int kBatch = kLoads / Point::kCorners;
      const auto stored = load_offsets(next);
      const Point own = own_;
      const int vector = first_channel_ / Vector<T>::kSize + slot.vector;
#pragma unroll
      for (int first = 0; first < gemm::kRowsPerThread; first += kBatch) {
        Point points[kBatch];
        Vector<T> corners[kBatch][Point::kCorners];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          points[i] = own.from_lane(first + i, gemm::kTeamLanes);
          points[i].load_corners(loader_.input, vector, corners[i]);
        }
        if (first + kBatch == gemm::kRowsPerThread) own_ = loader_.locate(pixel_, next, stored);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) writer.store(first + i, points[i].blend(corners[i]));
      }
    }

   private:
    using Point = Sample<T, kRank>;

    __device__ auto load_offsets(const gemm::Slot& slot) const {
      return loader_.load_offsets(offset_start_, mask_start_,
                                  loader_.sample_of(slot.tap, first_channel_ + slot.channel));
    }

    const StepwiseDeformLoader& loader_;
    int first_channel_;
    Pixel pixel_;
    const char *offset_start_, *mask_start_;
    Point own_;
  };
};

// A vector shares a position or, with `kByChannel`, a group ends inside a vector and each channel has its own.
template <class T, int kRank, bool kByChannel>
struct VectorwiseDeformLoader : DeformSampler<T, kRank> {
  using DeformSampler<T, kRank>::DeformSampler;
  static constexpr int kStepCycles = 1500 << (kRank - 1);
  static constexpr int kWidestTile = kByChannel || kRank == 3 ? 64 : 128;
  static constexpr bool kHopperLoop = false;

  class Cursor {
   public:
    __device__ Cursor(const VectorwiseDeformLoader& loader, const gemm::Work& work, const gemm::Slot&)
        : loader_(loader), first_channel_(work.group * loader.group_channels) {
#pragma unroll
      for (int i = 0; i < gemm::kRowsPerThread; ++i) pixels_[i] = loader.pixel_of(work, i);
    }

    template <int kLoads, class Writer>
    __device__ void fetch(const gemm::Slot& slot, const gemm::Slot&, const Writer& writer) const {
      const int channel = first_channel_ + (slot.channels ? slot.channel : 0);
      if constexpr (kByChannel) {
#pragma unroll
        for (int i = 0; i < gemm::kRowsPerThread; ++i) writer.store(i, sample_channels(pixels_[i], slot, channel));
      } else {
        typename DeformSampler<T, kRank>::Stored stored[gemm::kRowsPerThread];
#pragma unroll
        for (int i = 0; i < gemm::kRowsPerThread; ++i) stored[i] = loader_.load_offsets(pixels_[i], slot.tap, channel);
#pragma unroll
        for (int i = 0; i < gemm::kRowsPerThread; ++i) {
          Vector<T> vector =
              loader_.locate(pixels_[i], slot, stored[i]).read(loader_.input, channel / Vector<T>::kSize);
          vector.keep_first(slot.channels);
          writer.store(i, vector);
        }
      }
    }

   private:
    __device__ Vector<T> sample_channels(const Pixel& pixel, const gemm::Slot& slot, int first) const {
      float values[Vector<T>::kSize] = {};
#pragma unroll 1
      for (int j = 0; j < slot.channels; ++j) {
        const auto point = loader_.locate(pixel, slot, loader_.load_offsets(pixel, slot.tap, first + j));
        const float value = point.read_channel(loader_.input, first + j);
#pragma unroll
        for (int k = 0; k < Vector<T>::kSize; ++k) values[k] = k == j ? value : values[k];
      }
      return Vector<T>::from_floats(values);
    }

    const VectorwiseDeformLoader& loader_;
    int first_channel_;
    Pixel pixels_[gemm::kRowsPerThread];
  };
};

template <class T, int kRank>
void launch_deform_conv(const DeformConvLaunch& launch) {
  constexpr int kStepChannels = gemm::kTeamLanes * Vector<T>::kSize;
  const auto fills_vectors = [&](int groups) { return groups == 1 || fills(launch, groups, Vector<T>::kSize); };
  if (fills(launch, launch.groups, kStepChannels) && fills(launch, launch.offset_groups, kStepChannels)) {
    run_deform_loader(launch, StepwiseDeformLoader<T, kRank>(launch));
  } else if (fills_vectors(launch.groups) && fills_vectors(launch.offset_groups)) {
    run_deform_loader(launch, VectorwiseDeformLoader<T, kRank, false>(launch));
  } else {
    run_deform_loader(launch, VectorwiseDeformLoader<T, kRank, true>(launch));
  }
}

}  // namespace trtconv
