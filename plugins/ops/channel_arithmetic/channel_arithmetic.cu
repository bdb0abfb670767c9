// Element-wise arithmetic in FP32, in one pass, where each output channel has a program of its own.
//
// A program is a list of steps on one number, which starts as zero. A step's operand is a constant, or one channel of
// a source at the same pixel. `steps` is [step, channel, (operation, source, source's channel)], where source -1 stands
// for `constants`, which is [step, channel]. Tensors are [batch, channel, pixel...], or with three axes
// [batch, pixel, channel].
#include "core/operator.h"
#include "kernels/element.cuh"
#include "kernels/launching.cuh"

namespace trtconv {
namespace {

using ChannelArithmeticTypes = FloatTypes;

constexpr int kSources = 4;
enum Input { kSteps, kConstants, kFirstSource };
// Engines store these numbers.
enum Operation { kKeep, kLoad, kAdd, kSub, kSubFrom, kMul, kDiv, kDivInto, kMax, kMin, kTanh, kSigmoid, kExp, kAbs };

// A block has a tile of channels and pixels, and a thread some pixels of one channel.
constexpr int kTileChannels = 32, kTilePixels = 128, kTileThreads = 256;
constexpr int kChannelThreads = kTileThreads / kTileChannels, kThreadPixels = kTilePixels / kChannelThreads;

#if __CUDA_ARCH__ == 750
constexpr int kBlocksPerSm = 4;  // It runs at most 1,024 threads.
#else
constexpr int kBlocksPerSm = 5;  // More would spill registers.
#endif

int channel_axis(const Tensor& tensor) { return tensor.shape.rank() == 3 ? 2 : 1; }

struct StridedMap {
  StridedMap() = default;
  explicit StridedMap(const Tensor& tensor) {
    if (!tensor) return;
    const bool rows = channel_axis(tensor) == 2;
    require(!rows || tensor.layout == Layout::kLinear, tensor.name, " has a layout that the operator does not take");
    data = tensor.data, is_fp32 = tensor.type == DataType::kFloat;
    channels = static_cast<int>(tensor.size(channel_axis(tensor)));
    pixels = rows ? tensor.size(1) : tensor.volume(2);
    pixel_stride = rows ? channels : tensor.channels_last() ? static_cast<int>(padded_channels(channels)) : 1;
    channel_stride = rows || tensor.channels_last() ? 1 : pixels;
    image_stride = pixels * std::max(channels, pixel_stride);
  }

  __device__ int64_t index(int image, int channel, int64_t pixel) const {
    return image * image_stride + channel * channel_stride + pixel * pixel_stride;
  }

  void* data = nullptr;
  int64_t pixels = 0, image_stride = 0, channel_stride = 0;
  int channels = 0, pixel_stride = 0;
  bool is_fp32 = false;
};

struct Programs {
  StridedMap sources[kSources], output;
  const int* steps;
  const float* constants;
  int step_count;
  Divisor channel_tiles, pixel_tiles;
};

using Values = float[kThreadPixels];

template <class T>
__device__ void load_pixels(const T* first, int64_t stride, int count, Values& values) {
  T stored[kThreadPixels] = {};
#pragma unroll
  for (int i = 0; i < kThreadPixels; ++i, first += stride) {
    if (i < count) stored[i] = __ldg(first);
  }
#pragma unroll
  for (int i = 0; i < kThreadPixels; ++i) values[i] = float(stored[i]);
}

__device__ void apply(int operation, Values& values, const Values& operands) {
  const auto each = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kThreadPixels; ++i) values[i] = function(values[i], operands[i]);
  };
  switch (operation) {
    case kLoad: return each([](float, float y) { return y; });
    case kAdd: return each([](float x, float y) { return x + y; });
    case kSub: return each([](float x, float y) { return x - y; });
    case kSubFrom: return each([](float x, float y) { return y - x; });
    case kMul: return each([](float x, float y) { return x * y; });
    case kDiv: return each([](float x, float y) { return x / y; });
    case kDivInto: return each([](float x, float y) { return y / x; });
    case kMax: return each([](float x, float y) { return x < y || isnan(y) ? y : x; });
    case kMin: return each([](float x, float y) { return x > y || isnan(y) ? y : x; });
    case kTanh: return each([](float x, float) { return tanhf(x); });
    case kSigmoid: return each([](float x, float) { return 1.f / (1.f + expf(-x)); });
    case kExp: return each([](float x, float) { return expf(x); });
    case kAbs: return each([](float x, float) { return fabsf(x); });
  }
}

// Neighbouring lanes read neighbours of the first source. The tile then goes through shared memory, so that they also
// write neighbours of the output.
template <class T>
__global__ __launch_bounds__(kTileThreads, kBlocksPerSm) void run_programs(const __grid_constant__ Programs programs) {
  __shared__ float tile[kTileChannels][kTilePixels + 1];
  const StridedMap& output = programs.output;
  // From the last tile to the first: L2 still holds the end of the source, and the next layer starts at the beginning.
  const Divisor::Result across = programs.channel_tiles.divide(gridDim.x - 1 - blockIdx.x);
  const Divisor::Result along = programs.pixel_tiles.divide(across.quotient);
  const int image = along.quotient, first_channel = across.remainder * kTileChannels;
  const int64_t first_pixel = int64_t{along.remainder} * kTilePixels;
  const int channels = min(kTileChannels, output.channels - first_channel);
  const int pixels = static_cast<int>(min(output.pixels - first_pixel, int64_t{kTilePixels}));

  const bool lanes_are_channels = programs.sources[0].channel_stride == 1;
  const int channel = lanes_are_channels ? threadIdx.x % kTileChannels : threadIdx.x / kChannelThreads;
  const int pixel = lanes_are_channels ? threadIdx.x / kTileChannels : threadIdx.x % kChannelThreads;
  const int count = ceil_div(pixels - pixel, kChannelThreads);
  pdl_wait();
  Values values = {};
#pragma unroll 1
  for (int step = 0; step < programs.step_count && channel < channels; ++step) {
    const int64_t entry = int64_t{step} * output.channels + first_channel + channel;
    const int operation = programs.steps[3 * entry];
    const unsigned number = programs.steps[3 * entry + 1], picked = programs.steps[3 * entry + 2];
    const float constant = programs.constants[entry];
    Values operands;
    if (number < kSources && picked < programs.sources[number].channels) {
      const StridedMap& source = programs.sources[number];
      const int64_t first = source.index(image, picked, first_pixel + pixel);
      const int64_t stride = int64_t{kChannelThreads} * source.pixel_stride;
      source.is_fp32 ? load_pixels(static_cast<const float*>(source.data) + first, stride, count, operands)
                     : load_pixels(static_cast<const T*>(source.data) + first, stride, count, operands);
    } else {
#pragma unroll
      for (float& operand : operands) operand = constant;
    }
    apply(operation, values, operands);
  }
#pragma unroll
  for (int i = 0; i < kThreadPixels; ++i) tile[channel][pixel + i * kChannelThreads] = values[i];
  __syncthreads();

  float* const corner = static_cast<float*>(output.data) + output.index(image, first_channel, first_pixel);
  if (output.channel_stride == 1) {
    const int own = threadIdx.x % kTileChannels;
#pragma unroll 8
    for (int i = threadIdx.x / kTileChannels; i < pixels && own < channels; i += kChannelThreads)
      corner[int64_t{i} * output.pixel_stride + own] = tile[own][i];
  } else {
    const int own = threadIdx.x % kTilePixels;
#pragma unroll 8
    for (int i = threadIdx.x / kTilePixels; i < channels && own < pixels; i += kTileThreads / kTilePixels)
      corner[i * output.channel_stride + own] = tile[i][own];
  }
}

class ChannelArithmetic final : public Operator {
 public:
  explicit ChannelArithmetic(const Attributes&) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    const Tensor& first = in[kFirstSource];
    require(first.shape.rank() >= 3 && first.shape.rank() <= 5, first.name, " has shape ", first.shape,
            ", but must have 3 to 5 axes");
    const int axis = channel_axis(first);
    for (int i = kFirstSource + 1; i < kFirstSource + kSources && in[i]; ++i) {
      in[i].require_rank(first.shape.rank());
      in[i].require_shape(first.shape.with(axis, in[i].shape[axis]));
    }
    in[kConstants].require_rank(2);
    in[kSteps].require_shape({in[kConstants].shape[0], in[kConstants].shape[1], 3});
    return {first.shape.with(axis, in[kConstants].size(1))};
  }

  void launch(const Call& call) const override {
    Programs programs;
    for (int i = 0; i < kSources && call.inputs[kFirstSource + i]; ++i)
      programs.sources[i] = StridedMap(call.inputs[kFirstSource + i]);
    programs.output = StridedMap(call.outputs[0]);
    programs.steps = call.inputs[kSteps].as<int>(), programs.constants = call.inputs[kConstants].as<float>();
    programs.step_count = static_cast<int>(call.inputs[kSteps].size(0));
    const int64_t channel_tiles = ceil_div(programs.output.channels, kTileChannels);
    const int64_t pixel_tiles = ceil_div<int64_t>(programs.output.pixels, kTilePixels);
    const unsigned blocks = block_count(call.outputs[0].size(0) * pixel_tiles * channel_tiles, 1);
    programs.channel_tiles = Divisor(channel_tiles), programs.pixel_tiles = Divisor(pixel_tiles);
    dispatch_dtype(ChannelArithmeticTypes{}, call.precision.type, [&](auto element) {
      launch_kernel(run_programs<decltype(element)>, {blocks, kTileThreads}, call.stream, programs);
    });
  }
};

}  // namespace

OperatorSpec channel_arithmetic_spec() {
  return {"TrtconvChannelArithmetic",
          /*version=*/1,
          ChannelArithmeticTypes::all(),
          {{"steps", Role::kIndices},
           {"constants", Role::kFloats},
           {"source0", Role::kPositions},
           {"source1", Role::kPositions, true},
           {"source2", Role::kPositions, true},
           {"source3", Role::kPositions, true}},
          {{"output", Role::kFloats}},
          {},
          make_operator<ChannelArithmetic>};
}

}  // namespace trtconv
