// The transposed form gathers too: the edges are sorted by the point that they add to.
#include "kernels/launching.cuh"
#include "kernels/sorting.h"
#include "ops/flex_conv/sources.cuh"

namespace trtconv {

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

}  // namespace trtconv
