// The epilogue of an INT8 layer. Its residual and its output may each be INT8 rows, floats of any type, or both.
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/packed_rows.cuh"

namespace trtconv {

// The type is chosen at run time, so that one kernel serves all.
class FloatRows {
 public:
  explicit FloatRows(const Tensor& rows) {
    if (rows.type == DataType::kHalf) half_ = FeatureMap<__half>(rows);
    if (rows.type == DataType::kBFloat16) bfloat_ = FeatureMap<__nv_bfloat16>(rows);
    if (rows.type == DataType::kFloat) float_ = FeatureMap<float>(rows);
  }

  __device__ explicit operator bool() const { return half_.data || bfloat_.data || float_.data; }

  // Calls `visit(map)`, unless the tensor is absent.
  template <class Visit>
  __device__ void if_present(Visit visit) const {
    if (half_.data) return visit(half_);
    if (bfloat_.data) return visit(bfloat_);
    if (float_.data) visit(float_);
  }

 private:
  FeatureMap<__half> half_;
  FeatureMap<__nv_bfloat16> bfloat_;
  FeatureMap<float> float_;
};

class Int8Epilogue {
 public:
  using Output = int8_t;
  using Place = int;
  using Run = gemm::AccumulatorRun;

  Int8Epilogue(const Fusion& fusion, const PackedRows& packed_residual, const Tensor& output,
               const PackedRows& packed_output, int channels)
      : scale_(fusion.scale.as<float>()),
        bias_(fusion.bias.as<float>()),
        residual_(fusion.residual),
        output_(output),
        packed_residual_(packed_residual),
        packed_output_(packed_output),
        channels_(channels),
        activation_(fusion.activation) {}

  __device__ bool channels_last() const { return true; }
  __device__ Place place(int row) const { return row; }
  __host__ __device__ bool has_whole_runs() const { return channels_ % kVectorBytes == 0; }
  // `store_all` is for the layers between INT8 layers, so it has no code for floats.
  __device__ bool has_cheap_activation() const {
    return activation_.kind <= Activation::kLastCheap && !residual_ && !output_;
  }
  __device__ gemm::Target target(int channel, const int (&rows)[2]) const { return {channel, {rows[0], rows[1]}}; }

  template <int kRuns>
  __device__ void store_all(const gemm::Target (&targets)[kRuns], Run (&values)[kRuns][2]) const {
    gemm::scale_and_shift(scale_, bias_, targets, values);
    if (packed_residual_) {
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i)
        packed_residual_.add_to(targets[i / 2].pixels[i % 2], targets[i / 2].channel, values[i / 2][i % 2]);
    }
    activate<Activation::kLastCheap>(activation_, reinterpret_cast<float (&)[kRuns * 2 * kRunWidth]>(values));
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i)
      packed_output_.store(targets[i / 2].pixels[i % 2], targets[i / 2].channel, values[i / 2][i % 2]);
  }

  template <int kRows>
  __device__ void store_whole(int channel, const int (&rows)[kRows], Run (&values)[kRows]) const {
    const gemm::WholeAffine affine(scale_, bias_, channel);
#pragma unroll
    for (Run& run : values) affine(run);
    residual_.if_present([&](const auto& map) {
      map.load_whole(rows, channel).for_each([&](int row, int i, float value) { values[row][i] += value; });
    });
    add_and_activate(channel, rows, values);
    output_.if_present([&](const auto& map) { map.store_whole(rows, channel, {values}); });
    if (!packed_output_) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i) packed_output_.store(rows[i], channel, values[i]);
  }

  template <int kRows>
  __device__ void store(int channel, int count, const int (&rows)[kRows], Run (&values)[kRows]) const {
    gemm::scale_and_shift(scale_, bias_, channel, count, values);
    residual_.if_present([&](const auto& map) {
      Run residual[kRows];
      map.load(rows, channel, count, residual);
#pragma unroll
      for (int i = 0; i < kRows * kRunWidth; ++i)
        values[i / kRunWidth][i % kRunWidth] += residual[i / kRunWidth][i % kRunWidth];
    });
    add_and_activate(channel, rows, values);
    output_.if_present([&](const auto& map) { map.store(rows, channel, count, values); });
    if (!packed_output_) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      channel + count == channels_ ? packed_output_.store_last(rows[i], channel, count, values[i])
                                   : packed_output_.store(rows[i], channel, values[i]);
    }
  }

 private:
  template <int kRows>
  __device__ void add_and_activate(int channel, const int (&rows)[kRows], Run (&values)[kRows]) const {
    if (packed_residual_) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) packed_residual_.add_to(rows[i], channel, values[i]);
    }
    activate(activation_, reinterpret_cast<float (&)[kRows * kRunWidth]>(values));
  }

  const float* scale_;
  const float* bias_;
  FloatRows residual_, output_;
  PackedRows packed_residual_, packed_output_;
  int channels_;
  Activation activation_;
};

}  // namespace trtconv
