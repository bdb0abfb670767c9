// The GEMM's rows are the active pixels, and a second kernel fills the others.
#pragma once

#include "kernels/window_loader.cuh"
#include "ops/masked_conv/listed_pixels.cuh"

namespace trtconv {

template <class T>
class MaskedEpilogue : public gemm::FusedEpilogue<T> {
 public:
  explicit MaskedEpilogue(const MaskedConvLaunch& launch)
      : gemm::FusedEpilogue<T>(launch.fusion, launch.call.outputs[0]),
        mean_(launch.norm.mean.as<float>()),
        rstd_(launch.norm.rstd.as<float>()),
        gamma_(launch.norm.gamma.as<float>()),
        beta_(launch.norm.beta.as<float>()),
        norm_groups_(mean_ ? static_cast<int>(launch.norm.mean.size(1)) : 1),
        group_channels_(launch.call.outputs[0].size(1) / norm_groups_) {}

  bool has_whole_runs() const {
    return gemm::FusedEpilogue<T>::has_whole_runs() && group_channels_.value() % kRunWidth == 0;
  }

  template <int kRuns>
  __device__ void store_all(const gemm::Target (&targets)[kRuns], gemm::AccumulatorRun (&values)[kRuns][2]) const {
    gemm::scale_and_shift(this->scale_, this->bias_, targets, values);
    if (mean_) {
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i) {
        const gemm::Target& target = targets[i / 2];
        const int group = first_group(target.pixels[i % 2]) + group_channels_.divide(target.channel).quotient;
#pragma unroll
        for (float& value : values[i / 2][i % 2]) value = (value - mean_[group]) * rstd_[group];
      }
      gemm::scale_and_shift(gamma_, beta_, targets, values);
    }
    this->finish_all(targets, values);
  }

  template <int kRows>
  __device__ void store_whole(int channel, const int (&pixels)[kRows], gemm::AccumulatorRun (&values)[kRows]) const {
    const gemm::WholeAffine affine(gamma_, beta_, channel);
    float means[kRows], rstds[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int group = first_group(pixels[row]) + group_channels_.divide(channel).quotient;
      means[row] = mean_ ? mean_[group] : 0.f, rstds[row] = mean_ ? rstd_[group] : 1.f;
    }
    gemm::FusedEpilogue<T>::store_whole(channel, pixels, values, [&](int row, gemm::AccumulatorRun& accumulators) {
#pragma unroll
      for (float& sum : accumulators) sum = (sum - means[row]) * rstds[row];
      affine(accumulators);
    });
  }

  template <int kRows>
  __device__ void store(int channel, int count, const int (&pixels)[kRows],
                        gemm::AccumulatorRun (&values)[kRows]) const {
    gemm::scale_and_shift(this->scale_, this->bias_, channel, count, values);
    if (mean_) {
      normalise(channel, count, pixels, values);
      gemm::scale_and_shift(gamma_, beta_, channel, count, values);
    }
    this->finish(channel, count, pixels, values);
  }

 private:
  __device__ int first_group(int pixel) const {
    return this->output_.image_pixels.divide(max(pixel, 0)).quotient * norm_groups_;
  }

  template <int kRows>
  __device__ void normalise(int channel, int count, const int (&pixels)[kRows],
                            gemm::AccumulatorRun (&values)[kRows]) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int first = first_group(pixels[row]);
#pragma unroll
      for (int i = 0; i < kRunWidth; ++i) {
        const int group = first + group_channels_.divide(channel + min(i, count - 1)).quotient;
        values[row][i] = (values[row][i] - mean_[group]) * rstd_[group];
      }
    }
  }

  const float *mean_, *rstd_, *gamma_, *beta_;
  int norm_groups_;
  Divisor group_channels_;
};

// Calls `visit(loader, epilogue, request)`.
template <class T, class Pixels, class Visit>
void describe_masked(const MaskedConvLaunch& launch, Visit visit) {
  const Tensor& output = launch.call.outputs[0];
  const int rows = static_cast<int>(output.size(0) * output.volume(2));
  visit(WindowLoader<T, Pixels>(launch.input, launch.groups, launch.window, Pixels(launch)), MaskedEpilogue<T>(launch),
        gemm::Request{launch.call, launch.weight, launch.groups, launch.group_channels, rows, launch.scratch, true,
                      [&launch] {
                        if (launch.fills) fill_inactive_pixels(launch);
                      }});
}

}  // namespace trtconv
