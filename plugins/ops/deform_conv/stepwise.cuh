// The deformable loader for layers in which enough channels share a position to take a step of K by themselves. It is
// slow to compile, so each rank has a file of its own.
#pragma once

#include "ops/deform_conv/sampler.cuh"

namespace trtconv {

// A load group's eight vectors share a position. Each lane works out one row's sample, and they exchange them.
// With `kPartial`, some steps end in empty vectors.
template <class T, int kRank, bool kPartial>
struct StepwiseDeformLoader : DeformSampler<T, kRank> {
  using DeformSampler<T, kRank>::DeformSampler;
  static constexpr bool kWholeSteps = !kPartial, kHasSpans = kPartial, kOverlaps = true;
  static constexpr int kStepCycles = 650 << (kRank - 1);
  static constexpr int kWidestTile = kRank == 2 && !kPartial ? 256 : 128;

  class Cursor {
   public:
    __device__ Cursor(const StepwiseDeformLoader& loader, const gemm::WorkTile& work, const gemm::KSlice& first)
        : loader_(loader),
          first_channel_(work.group * loader.group_channels),
          pixel_(loader.pixel_of(work, gemm::load_lane() % gemm::kRowsPerThread)),
          offset_start_(loader.offset.pixel(pixel_.index)),
          mask_start_(loader.mask.pixel(pixel_.index)),
          own_(loader.locate(pixel_, first, load_offsets(first))) {}

    // The next step's sample is worked out while this one's corners are on their way.
    template <int kLoads, class Writer>
    __device__ void fetch(const gemm::KSlice& slice, const gemm::KSlice& next, const Writer& writer) {
      constexpr int kBatch = kLoads / Point::kCorners;
      const auto stored = load_offsets(next);
      const Point own = own_;
      const int vector = first_channel_ / Vector<T>::kSize + slice.vector;
#pragma unroll
      for (int first = 0; first < gemm::kRowsPerThread; first += kBatch) {
        Point points[kBatch];
        Vector<T> corners[kBatch][Point::kCorners];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          points[i] = own.from_lane(first + i, gemm::kLoadGroupLanes);
          points[i].load_corners(loader_.input, vector, corners[i]);
        }
        writer.meanwhile(first, kBatch);
        if (first + kBatch == gemm::kRowsPerThread) own_ = loader_.locate(pixel_, next, stored);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          Vector<T> blended = points[i].blend(corners[i]);
          if constexpr (kPartial) blended.keep_first(slice.channels);
          writer.store(first + i, blended);
        }
      }
    }

   private:
    using Point = Sample<T, kRank>;

    __device__ auto load_offsets(const gemm::KSlice& slice) const {
      return loader_.load_offsets(offset_start_, mask_start_,
                                  loader_.sample_of(slice.tap, first_channel_ + slice.channel));
    }

    const StepwiseDeformLoader& loader_;
    int first_channel_;
    Pixel pixel_;
    const char *offset_start_, *mask_start_;
    Point own_;
  };
};

template <int kRank>
bool try_stepwise_loader(const DeformConvLaunch& launch) {
  if (launch.span() * size_of(launch.input.type) % gemm::kStepBytes != 0) return false;
  dispatch_dtype(DeformConvTypes{}, launch.input.type, [&](auto element) {
    run_deform_loader(launch, StepwiseDeformLoader<decltype(element), kRank, false>(launch));
  });
  return true;
}

}  // namespace trtconv
