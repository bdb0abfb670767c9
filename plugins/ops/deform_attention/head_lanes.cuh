#pragma once

namespace trtconv {

// Eight lanes hold 128 bytes of one query's channels, so that their loads meet in no bank of L1.
constexpr int kQueryLanes = 8;

// A thread's place in its warp. Each lane of a head holds a run of its channels, and the first `kTurn` each locate a
// point. A head has `kTurn` lanes and may share a query's eight with others. A wide one has `wide_lanes`, which are no
// power of two.
template <int kTurn, bool kWide>
struct HeadLanes {
  __device__ explicit HeadLanes(int wide_lanes) {
    const int in_warp = threadIdx.x % 32, query_lanes = kWide ? wide_lanes : kQueryLanes;
    warp_queries = 32 / query_lanes;
    is_spare = in_warp / query_lanes == warp_queries;
    query = in_warp / query_lanes - is_spare;
    head = kWide ? 0 : in_warp % kQueryLanes / kTurn;
    lane = in_warp % (kWide ? wide_lanes : kTurn);
    first_ = query * query_lanes;
  }

  // What the head's lane `source` has.
  template <class Value>
  __device__ Value from(int source, Value value) const {
    return kWide ? __shfl_sync(~0u, value, first_ + source) : __shfl_sync(~0u, value, source, kTurn);
  }

  // Over the lanes that locate.
  template <class Combine>
  __device__ float reduce(float value, Combine combine) const {
    float result = kWide ? from(0, value) : value;
#pragma unroll
    for (int i = 1; i < kTurn; i += kWide ? 1 : i)
      result = combine(result, kWide ? from(i, value) : __shfl_xor_sync(~0u, result, i));
    return result;
  }

  int warp_queries;
  int query, head, lane;  // In the warp, in that query's lanes, and in that head's.
  bool is_spare;          // It repeats a lane of the warp's last query.

 private:
  int first_;
};

}  // namespace trtconv
