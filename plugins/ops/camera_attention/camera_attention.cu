// Deformable attention over several cameras, as in BEVFormer and Sparse4D. A camera costs only where it sees a point.
//
// A thread sums 16 bytes of one query's channels over all cameras, so with 256 channels a warp skips a camera as one.
#include "core/operator.h"
#include "kernels/feature_map.cuh"
#include "kernels/launching.cuh"
#include "ops/deform_attention/channel_run.cuh"
#include "ops/deform_attention/levels.cuh"

namespace trtconv {

enum CameraInput {
  kCameraValue,
  kCameraShapes,
  kCameraStarts,
  kCameraReference,
  kCameraWeights,
  kCameraOffsets,
  kCameraVisible
};

constexpr int kCameraThreads = 256;

template <class T>
struct CameraProblem {
  __device__ float2 offset(int point) const {
    if (!offsets.is_16_bit()) return __ldg(reinterpret_cast<const float2*>(offsets.data) + point);
    const Vector<T> pair = {{__ldg(reinterpret_cast<const uint32_t*>(offsets.data) + point)}};
    return {pair[0], pair[1]};
  }

  Positions<T> weights, offsets;
  const void* value;
  const int *shapes, *starts, *visible;
  const float2* reference;
  void* output;
  int tokens, heads, cameras, weighted_cameras, levels, points, anchors;
  int runs;  // Of all queries and heads.
  Divisor queries, query_runs, head_runs;
};

template <class T, bool kVector>
__global__ __launch_bounds__(kCameraThreads, 3) void attend_cameras(const __grid_constant__ CameraProblem<T> p) {
  using Run = ChannelRun<T, kVector>;
  using Data = typename Run::Data;
  __shared__ PointGeometry geometries[AttentionOptions::kMostLevels];
  pdl_wait();
  if (threadIdx.x < p.cameras * p.levels) {
    const Level level(p.shapes, p.starts, threadIdx.x, p.tokens);
    geometries[threadIdx.x] = {level.height ? level.width : NAN, level.height ? level.height : NAN, level.start};
  }
  __syncthreads();
  const uint32_t index = blockIdx.x * kCameraThreads + threadIdx.x, pitch = p.query_runs.value();
  if (index >= p.runs) return;
  const auto [query, column] = p.query_runs.divide(index);
  const int head = query * p.heads + p.head_runs.divide(column).quotient, camera_points = p.levels * p.points;
  const Data* value =
      static_cast<const Data*>(p.value) + int64_t{p.queries.divide(query).quotient} * p.tokens * pitch + column;

  Run sums;
  for (int camera = 0; camera < p.cameras; ++camera) {
    if (p.visible && !p.visible[query * p.cameras + camera]) continue;
    const int first_weight = (head * p.weighted_cameras + min(camera, p.weighted_cameras - 1)) * camera_points;
    for (int point = 0, anchor = 0; point < p.points; ++point, anchor = anchor + 1 < p.anchors ? anchor + 1 : 0) {
      const float2 base = __ldg(p.reference + (query * p.anchors + anchor) * p.cameras + camera);
      if (!p.visible && !(base.x > 0.f && base.x < 1.f && base.y > 0.f && base.y < 1.f)) continue;
#pragma unroll 4
      for (int level = 0; level < p.levels; ++level) {
        const PointGeometry g = geometries[camera * p.levels + level];
        const int place = level * p.points + point;
        const float2 shift = p.offsets.data ? p.offset(head * camera_points + place) : float2{};
        const AxisSample x(base.x, shift.x, g.width), y(base.y, shift.y, g.height);
        const uint32_t width = g.height > 0.f ? __float2int_rz(g.width) : 0;
        const uint32_t top = (g.start + y.cell * width + x.cell) * pitch;
        const uint32_t right = width > 1 ? pitch : 0, bottom = top + (g.height > 1.f ? width * pitch : 0);
        const Data corners[4] = {__ldg(value + top), __ldg(value + (top + right)), __ldg(value + bottom),
                                 __ldg(value + (bottom + right))};
        const float shares[2][2] = {{y.weight[0] * x.weight[0], y.weight[0] * x.weight[1]},
                                    {y.weight[1] * x.weight[0], y.weight[1] * x.weight[1]}};
        Run sample;
        sample.add(corners, Run::pack(shares), 0.f);
        const float weight = p.weights[first_weight + place];
#pragma unroll
        for (int i = 0; i < Run::kSize; ++i)
          sums.accumulators[i] = fmaf(weight, sample.accumulators[i], sums.accumulators[i]);
      }
    }
  }
  sums.store(1.f, static_cast<Data*>(p.output) + index);
}

template <class T, bool kVector>
void launch_cameras(const Call& call) {
  const Tensors& in = call.inputs;
  const Tensor &value = in[kCameraValue], &reference = in[kCameraReference], &weights = in[kCameraWeights];
  CameraProblem<T> p = {Positions<T>(weights),
                        Positions<T>(in[kCameraOffsets] ? in[kCameraOffsets] : Tensor{{}, DataType::kFloat}),
                        value.data,
                        in[kCameraShapes].as<int>(),
                        in[kCameraStarts].as<int>(),
                        in[kCameraVisible].as<int>(),
                        reference.as<float2>(),
                        call.outputs[0].data};
  p.tokens = value.size(1), p.heads = value.size(2);
  p.cameras = p.tokens ? reference.size(3) : 0;  // Even a level that does not fit reads the first token.
  p.weighted_cameras = weights.size(3), p.levels = weights.size(4), p.points = weights.size(5);
  p.anchors = reference.size(2), p.runs = call.outputs[0].volume() / ChannelRun<T, kVector>::kSize;
  p.queries = Divisor(reference.size(1)), p.head_runs = Divisor(value.size(3) / ChannelRun<T, kVector>::kSize);
  p.query_runs = Divisor(p.heads * p.head_runs.value());
  launch_kernel(attend_cameras<T, kVector>, {block_count(p.runs, kCameraThreads), kCameraThreads}, call.stream, p);
}

namespace {

class CameraAttention final : public Operator {
 public:
  explicit CameraAttention(const Attributes&) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    const Tensor &value = in[kCameraValue], &reference = in[kCameraReference], &weights = in[kCameraWeights];
    value.require_rank(4), reference.require_rank(5), weights.require_rank(6);
    const Dim batch = value.shape[0], queries = reference.shape[1];
    const int64_t heads = value.size(2), anchors = reference.size(2), cameras = reference.size(3);
    const int64_t levels = weights.size(4), points = weights.size(5);
    require(anchors > 0 && points > 0 && cameras * levels > 0 && cameras * levels <= AttentionOptions::kMostLevels,
            "there must be an anchor, a point, and 1 to ", AttentionOptions::kMostLevels, " levels of all cameras");
    in[kCameraShapes].require_shape({cameras, levels, 2});
    in[kCameraStarts].require_shape({cameras, levels});
    reference.require_shape({batch, queries, anchors, cameras, 2});
    weights.require_shape({batch, queries, heads, weights.size(3) == 1 ? 1 : cameras, levels, points});
    in[kCameraOffsets].require_shape({batch, queries, heads, levels, points, 2});
    in[kCameraVisible].require_shape({batch, queries, cameras});
    const Shape output = {batch, queries, heads * value.size(3)};
    for (const Dim& count :
         {value.shape.volume(1), output.volume(), weights.shape.volume(), reference.shape.volume()}) {
      require(!count.known() || count.value() <= INT32_MAX,
              "one sample's value, the weights, the reference and the output must each have fewer than 2^31 elements");
    }
    return {output};
  }

  void launch(const Call& call) const override {
    const Tensor& value = call.inputs[kCameraValue];
    dispatch_dtype(DeformAttentionTypes{}, value.type, [&](auto element) {
      using T = decltype(element);
      value.size(3) % Vector<T>::kSize ? launch_cameras<T, false>(call) : launch_cameras<T, true>(call);
    });
  }
};

}  // namespace

OperatorSpec camera_attention_spec() {
  return {"TrtconvCameraAttention",
          /*version=*/1,
          DeformAttentionTypes::all(),
          {{"value", Role::kFeatures, false, false},
           {"spatial_shapes", Role::kIndices},
           {"level_start_index", Role::kIndices},
           {"reference", Role::kFloats},
           {"weights", Role::kPositions, false, false},
           {"offset", Role::kPositions, true, false},
           {"visible", Role::kIndices, true}},
          {{"output", Role::kFeatures, false, false}},
          {},
          make_operator<CameraAttention>};
}

}  // namespace trtconv
