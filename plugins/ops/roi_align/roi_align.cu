// The mean of bilinear samples in each bin of each box, for boxes with a count. Padding rows cost only their zeros.
#include "core/convolution.h"
#include "kernels/map_runs.cuh"
#include "kernels/sites.cuh"

namespace trtconv {
namespace roi_align {

enum Input { kInput, kBoxes, kImages, kCount };

struct Settings {
  int bins[2];  // Rows and columns.
  int sampling_ratio;
  float spatial_scale;
  bool aligned;
};

// The samples of one bin along one axis.
class Samples {
 public:
  struct Taps {
    int cells[2];
    float weights[2];
  };

  __device__ Samples(const Settings& settings, const float* box, int axis, int bin, int size) : size_(size) {
    const float shift = settings.aligned ? 0.5f : 0;
    const float low = __fmul_rn(box[1 - axis], settings.spatial_scale) - shift;
    const float extent = __fmul_rn(box[3 - axis], settings.spatial_scale) - shift - low;
    const float length = (settings.aligned ? extent : fmaxf(extent, 1)) / settings.bins[axis];
    total = settings.sampling_ratio ? settings.sampling_ratio : ceilf(length);
    start_ = low + bin * length, step_ = length / total;
    // Adaptive samples are more than half a cell apart, so only so many of a huge box's are on the map.
    first_ = settings.sampling_ratio ? 0 : fmaxf(floorf((-1 - start_) / step_) - 1, 0);
    count = settings.sampling_ratio ? settings.sampling_ratio : fminf(fmaxf(total - first_, 0), 2.f * size + 6);
  }

  // False for a sample that is more than a cell off the map.
  __device__ bool find(int sample, Taps& taps) const {
    const float position = start_ + (first_ + sample + 0.5f) * step_;
    if (!(position >= -1 && position <= size_)) return false;
    const int cell = min(static_cast<int>(position), size_ - 1);
    const float fraction = position < 0 || cell == size_ - 1 ? 0 : position - cell;
    taps = {{max(cell, 0), min(max(cell, 0) + 1, size_ - 1)}, {1 - fraction, fraction}};
    return true;
  }

  float total;  // With those that are off the map.
  int count;

 private:
  float start_, step_, first_;
  int size_;
};

template <class T>
void pool_boxes(const Call& call, const Settings& settings) {
  const Tensor& source = call.inputs[kInput];
  const FeatureMap<T> input(source), output(call.outputs[0]);
  const RowCount rows(call.inputs[kCount], call.inputs[kBoxes].size(0));
  const float* boxes = call.inputs[kBoxes].as<float>();
  const int* images = call.inputs[kImages].as<int>();
  const int batch = source.volume() ? source.size(0) : 0, height = source.size(2), width = source.size(3);
  for_each_run(call.outputs[0], call.stream, [=] __device__(int pixel, int channel, int count) {
    const auto [row, bin] = output.image_pixels.divide(pixel);
    const int image = row < rows() ? images[row] : -1;
    float means[kRunWidth] = {};
    if (image >= 0 && image < batch) {
      const float* box = boxes + 4 * int64_t{row};
      const Samples down(settings, box, 0, bin / settings.bins[1], height);
      const Samples across(settings, box, 1, bin % settings.bins[1], width);
      const float share = 1 / (down.total * across.total);
      Samples::Taps y, x;
      for (int i = 0; i < down.count; ++i) {
        if (!down.find(i, y)) continue;
        const int upper = (image * height + y.cells[0]) * width, lower = (image * height + y.cells[1]) * width;
        for (int j = 0; j < across.count; ++j) {
          if (!across.find(j, x)) continue;
          const int corners[4] = {upper + x.cells[0], upper + x.cells[1], lower + x.cells[0], lower + x.cells[1]};
          float values[4][kRunWidth];
          input.load(corners, channel, count, values);
#pragma unroll
          for (int k = 0; k < 4 * kRunWidth; ++k) {
            const int corner = k / kRunWidth;
            means[k % kRunWidth] +=
                share * y.weights[corner / 2] * x.weights[corner % 2] * values[corner][k % kRunWidth];
          }
        }
      }
    }
    output.store(pixel, channel, count, means);
  });
}

namespace {

class RoiAlign final : public Operator {
 public:
  explicit RoiAlign(const Attributes& attributes)
      : settings_{{attributes.integer("output_height", 1), attributes.integer("output_width", 1)},
                  attributes.integer("sampling_ratio", 0, 256),
                  attributes.real("spatial_scale"),
                  attributes.flag("aligned")} {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    in[kInput].require_rank(4);
    in[kBoxes].require_rank(2);
    const Dim rows = in[kBoxes].shape[0];
    in[kBoxes].require_shape({rows, 4});
    in[kImages].require_shape({rows});
    in[kCount].require_shape({1});
    const Shape output = {rows, in[kInput].shape[1], settings_.bins[0], settings_.bins[1]};
    require_countable_pixels(in[kInput].shape);
    require_countable_pixels(output);
    return {output};
  }

  void launch(const Call& call) const override {
    dispatch_dtype(FloatTypes{}, call.inputs[kInput].type,
                   [&](auto element) { pool_boxes<decltype(element)>(call, settings_); });
  }

 private:
  Settings settings_;
};

}  // namespace
}  // namespace roi_align

OperatorSpec roi_align_spec() {
  return {"TrtconvRoiAlign",
          /*version=*/1,
          FloatTypes::all(),
          {{"input", Role::kFeatures},
           {"boxes", Role::kFloats},
           {"images", Role::kIndices},
           {"count", Role::kIndices, true}},
          {{"output", Role::kFeatures}},
          {{"output_height", 1}, {"output_width", 1}, {"sampling_ratio", 0}, {"spatial_scale", 1.f}, {"aligned", 1}},
          make_operator<roi_align::RoiAlign>};
}

}  // namespace trtconv
