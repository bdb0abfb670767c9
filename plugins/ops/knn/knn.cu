// Exact nearest neighbours. A warp takes one point, and walks its whole cloud 32 candidates at a time.
#include "core/convolution.h"
#include "kernels/launching.cuh"

namespace trtconv {
namespace {

constexpr int kThreads = 128;
constexpr uint64_t kNone = ~uint64_t{0};

// A candidate's key orders by distance and then by index. The point itself comes first, and NaN last.
__device__ uint64_t key_of(const float* cloud, int axes, int size, int point, int candidate) {
  if (candidate >= size) return kNone;
  float distance = 0.f;
  for (int axis = 0; axis < axes; ++axis, cloud += size) {
    const float step = __ldg(cloud + candidate) - __ldg(cloud + point);
    distance = __fadd_rn(distance, __fmul_rn(step, step));  // As the reference rounds, so that ties are the same.
  }
  const uint32_t rank = candidate == point ? 0 : isnan(distance) ? 0x7fffffffu : __float_as_uint(distance) + 1;
  return uint64_t{rank} << 32 | candidate;
}

// The lanes hold the 32 best keys in order. For a larger k, each further walk finds the 32 after those.
__global__ __launch_bounds__(kThreads) void nearest(const float* positions, int* neighbours, int rows, Divisor points,
                                                    int axes, int k) {
  pdl_wait();
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32;
  if (row >= rows) return;
  const auto [cloud, point] = points.divide(static_cast<int>(row));
  const int lane = threadIdx.x % 32, size = points.value();
  uint64_t least = 0;
  for (int done = 0; done < k; done += 32) {
    const int wanted = min(k - done, 32);
    uint64_t held = kNone, worst = kNone;
    for (int first = 0; first < size; first += 32) {
      const uint64_t key = key_of(positions + int64_t{cloud} * axes * size, axes, size, point, first + lane);
      for (unsigned better = __ballot_sync(~0u, key >= least && key < worst); better; better &= better - 1) {
        const uint64_t entering = __shfl_sync(~0u, key, __ffs(better) - 1), before = __shfl_up_sync(~0u, held, 1);
        if (entering < held) held = lane > 0 && entering < before ? before : entering;
        worst = __shfl_sync(~0u, held, wanted - 1);
      }
    }
    if (lane < wanted)
      neighbours[(int64_t{cloud} * k + done + lane) * size + point] = static_cast<int>(held);  // kNone is -1.
    least = worst == kNone ? kNone : worst + 1;
  }
}

class Knn final : public Operator {
 public:
  explicit Knn(const Attributes& attributes) : k_(attributes.integer("k", 1)) {}

  std::vector<Shape> output_shapes(const Tensors& in) const override {
    in[0].require_rank(3);
    require_countable_pixels(in[0].shape);
    return {in[0].shape.with(1, k_)};
  }

  void launch(const Call& call) const override {
    const Tensor& positions = call.inputs[0];
    const int64_t rows = positions.size(0) * positions.size(2);
    launch_kernel(nearest, {block_count(rows, kThreads / 32), kThreads}, call.stream, positions.as<const float>(),
                  call.outputs[0].as<int>(), static_cast<int>(rows), Divisor(positions.size(2)),
                  static_cast<int>(positions.size(1)), k_);
  }

 private:
  int k_;
};

}  // namespace

OperatorSpec knn_spec() {
  return {
      "TrtconvKnn", /*version=*/1,     /*types=*/{}, {{"positions", Role::kFloats}}, {{"neighbours", Role::kIndices}},
      {{"k", 1}},   make_operator<Knn>};
}

}  // namespace trtconv
