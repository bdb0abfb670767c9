// The flex loader: A(point, tap) is the sum of its neighbours' features, each times its distance along the tap's axis,
// or times one for the last tap.
#include "kernels/gemm/launch.cuh"
#include "kernels/sorting.h"
#include "ops/flex_conv/flex_conv.h"

namespace trtconv {

// Who adds to each point. Forwards that is its neighbours. Transposed it is the points that list it, in a fixed order.
struct FlexSources {
  const int* entries;  // Points within their cloud.
  const int* starts;   // Of each point's entries. Null forwards, where they are a column of [cloud, neighbour, point].
  int neighbours;
  Divisor points;
};

template <class T>
struct FlexLoader : gemm::LoaderDefaults {
  using Element = T;
  static constexpr bool kCopies = false;
  static constexpr int kStepCycles = 1500;
  static constexpr int kNarrowestTile = 64;
  static constexpr int kWidestTile = 128;

  FlexLoader(const Tensor& features, const Tensor& positions, const FlexSources& sources)
      : input(features),
        positions(positions.as<float>()),
        axes(static_cast<int>(positions.size(1))),
        sources(sources),
        row_count(static_cast<int>(features.size(0) * features.size(2))) {}

  __device__ int rows() const { return row_count; }
  __device__ int output_pixel(int row) const { return row; }

  // A team's lanes look up eight sources at a time, one each, and exchange them. A source that does not exist is the
  // point itself with a factor of zero. Where the channels do not fill whole steps, the lanes differ in their tap, and
  // each works out its own factors.
  template <bool kSameTap, int kTaps>
  __device__ void gather(int row, int vector, const int (&taps)[kTaps], Vector<T> (&results)[kTaps]) const {
    const uint32_t size = sources.points.value(), cloud = sources.points.divide(row).quotient,
                   point = row - cloud * size;
    const int first = sources.starts ? sources.starts[row] : cloud * sources.neighbours * size + point;
    const int count = sources.starts ? sources.starts[row + 1] - first : sources.neighbours,
              stride = sources.starts ? 1 : size;
    const auto factor_of = [&](uint32_t source, int tap) {
      const float* axis = positions + (cloud * axes + min(tap, axes - 1)) * size;
      const float distance = __ldg(axis + (source < size ? source : point)) - __ldg(axis + point);
      return source >= size ? 0.f : tap == axes ? 1.f : sources.starts ? -distance : distance;
    };
    const auto from_lane = [](auto value, int lane) { return __shfl_sync(~0u, value, lane, gemm::kTeamLanes); };
    float sums[kTaps][Vector<T>::kSize] = {};
#pragma unroll 1
    for (int entry = gemm::team_lane(); __any_sync(~0u, entry < count); entry += gemm::kTeamLanes) {
      const uint32_t own = entry < count ? __ldg(sources.entries + first + entry * stride) : ~0u;
      const uint32_t own_vector = (cloud * size + (own < size ? own : point)) * input.pitch;
      float own_factors[kTaps];
#pragma unroll
      for (int t = 0; t < kTaps; ++t) own_factors[t] = factor_of(own, taps[t]);
#pragma unroll
      for (int k = 0; k < gemm::kTeamLanes; ++k) {
        const Vector<T> features = input.load(from_lane(own_vector, k) + vector);
#pragma unroll
        for (int t = 0; t < kTaps; ++t) {
          const float factor = kSameTap ? from_lane(own_factors[t], k) : factor_of(from_lane(own, k), taps[t]);
#pragma unroll
          for (int i = 0; i < Vector<T>::kSize; ++i) sums[t][i] = fmaf(factor, features[i], sums[t][i]);
        }
      }
    }
#pragma unroll
    for (int t = 0; t < kTaps; ++t) results[t] = Vector<T>::from_floats(sums[t]);
  }

  // Where the next step has the same channels, one gather serves both, and its half waits in registers.
  class Cursor {
   public:
    __device__ Cursor(const FlexLoader& loader, const gemm::Work& work, const gemm::Slot&)
        : loader_(loader), first_row_(work.first_row) {}

    template <int, class Writer>
    __device__ void fetch(const gemm::Slot& slot, const gemm::Slot& next, const Writer& writer) {
      constexpr int kRows = gemm::kRowsPerThread;
      const auto store = [&](int i, Vector<T> vector) {
        if (slot.channels < Vector<T>::kSize) vector.keep_first(slot.channels);
        writer.store(i, vector);
      };
      if (has_held_) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) store(i, held_[i]);
        has_held_ = false;
        return;
      }
      const bool same_tap = loader_.input.pitch % gemm::kTeamLanes == 0;
      has_held_ = same_tap && next.tap > slot.tap && next.vector == slot.vector;
#pragma unroll 1
      for (int i = 0; i < kRows; ++i) {
        const int row = min(first_row_ + gemm::thread_row(i), loader_.row_count - 1);
        Vector<T> both[2] = {};
        if (same_tap) {
          loader_.template gather<true, 2>(row, slot.vector, {slot.tap, next.tap}, both);
        } else {
          loader_.template gather<false, 1>(row, slot.vector, {slot.tap}, reinterpret_cast<Vector<T>(&)[1]>(both));
        }
        store(i, both[0]);
#pragma unroll
        for (int j = 0; j < kRows; ++j) held_[j] = j + 1 < kRows ? held_[(j + 1) % kRows] : both[1];
      }
    }

   private:
    const FlexLoader& loader_;
    int first_row_;
    bool has_held_ = false;
    Vector<T> held_[gemm::kRowsPerThread] = {};
  };

  VectorMap<T> input;
  const float* positions;
  int axes;
  FlexSources sources;
  int row_count;
};

struct ReversedEdges {
  ReversedEdges(Scratch& scratch, const Tensor& neighbours)
      : sorter(scratch, neighbours.volume()), starts(scratch.take<int>(neighbours.size(0) * neighbours.size(2) + 1)) {}

  PairSorter sorter;
  int* starts;
};

FlexSources reverse_edges(const Tensor& neighbours, Scratch& scratch, cudaStream_t stream) {
  ReversedEdges reversed(scratch, neighbours);
  const int* targets = neighbours.as<int>();
  const int edges = static_cast<int>(neighbours.volume());
  const uint32_t rows = neighbours.size(0) * neighbours.size(2);
  const Divisor points(neighbours.size(2)), per_point(neighbours.size(1));
  for_each(edges, stream, [=, keys = reversed.sorter.keys, sources = reversed.sorter.values] __device__(int edge) {
    const Divisor::Result place = points.divide(edge);
    const uint32_t target = targets[edge];
    keys[edge] = target < points.value() ? per_point.divide(place.quotient).quotient * points.value() + target : rows;
    sources[edge] = place.remainder;
  });
  reversed.sorter.sort(rows, stream);
  for_each(rows + 1, stream, [=, keys = reversed.sorter.keys, starts = reversed.starts] __device__(uint32_t row) {
    int low = 0;
    for (int high = edges; low < high;) {
      const int middle = low + (high - low) / 2;
      keys[middle] < row ? low = middle + 1 : high = middle;
    }
    starts[row] = low;
  });
  return {reversed.sorter.values, reversed.starts, 0, points};
}

size_t flex_workspace_bytes(const Call& call, bool transposed) {
  Scratch scratch;
  if (transposed) ReversedEdges(scratch, call.inputs[kFlexNeighbours]);
  return scratch.used() + convolution_workspace_bytes(call.inputs[kFlexFeatures], call.outputs[0]);
}

void launch_flex_conv(const Call& call, const Fusion& fusion, bool transposed) {
  const Tensor& neighbours = call.inputs[kFlexNeighbours];
  Scratch scratch(call);
  const FlexSources sources = transposed
                                  ? reverse_edges(neighbours, scratch, call.stream)
                                  : FlexSources{neighbours.as<int>(), nullptr, static_cast<int>(neighbours.size(1)),
                                                Divisor(neighbours.size(2))};
  const Tensor features = stage_input(call.inputs[kFlexFeatures], scratch, call.stream);
  with_element(features.type, [&](auto element) {
    using T = decltype(element);
    const FlexLoader<T> loader(features, call.inputs[kFlexPositions], sources);
    gemm::launch(loader, gemm::FusedEpilogue<T>(fusion, call.outputs[0]),
                 {call, call.inputs[kFlexWeight], 1, static_cast<int>(features.size(1)), loader.row_count, scratch});
  });
}

}  // namespace trtconv
