// The shape of a block's work, and its layout in shared memory.
//
// A block multiplies 128 rows by 32 to 256 columns. It walks K in steps of 128 bytes: eight vectors, one for each
// lane of a load group, which is the eight threads that fetch one row. A stage of the pipeline holds one step of A and
// then one of the weights, as rows of 128 bytes with the swizzle that both ldmatrix and wgmma read without bank
// conflicts.
#pragma once

#include "kernels/gemm/instructions.cuh"
#include "kernels/integer.cuh"

namespace trtconv::gemm {

constexpr int kThreads = 256;
constexpr int kTileRows = 128;
constexpr int kLoadGroupLanes = 8;
constexpr int kLoadGroups = kThreads / kLoadGroupLanes;
constexpr int kRowsPerThread = kTileRows / kLoadGroups;
constexpr int kStepBytes = kLoadGroupLanes * kVectorBytes;
constexpr int kRowTileBytes = kTileRows * kStepBytes;

__device__ inline int load_group() { return threadIdx.x % kThreads / kLoadGroupLanes; }
__device__ inline int load_lane() { return threadIdx.x % kLoadGroupLanes; }
// The i-th of the rows that this thread loads.
__device__ inline int thread_row(int i) { return load_group() + i * kLoadGroups; }

__device__ inline uint32_t swizzled(int row, int vector) {
  return row * kStepBytes + ((vector ^ (row % 8)) * kVectorBytes);
}

// Writes this thread's vector of each of its rows.
template <bool kRoundsToTf32 = false>
class StageWriter {
 public:
  __device__ explicit StageWriter(uint32_t tile) : address_(tile + swizzled(load_group(), load_lane())) {}

  template <class T>
  __device__ void store(int i, Vector<T> vector) const {
    if constexpr (kRoundsToTf32) {
#pragma unroll
      for (uint32_t& word : vector.words) round_to_tf32(word);
    }
    store_shared(address(i), vector.words);
  }
  // A loader with `kOverlaps` calls this for each batch of the thread's rows, when their loads are on their way.
  __device__ void meanwhile(int /*first_row*/, int /*rows*/) const {}
  // Copies `bytes` bytes, from 0 to 16, and fills up with zeros.
  template <Cache kCache>
  __device__ void copy(int i, const void* source, int bytes) const {
    copy_async<kCache>(address(i), source, bytes);
  }
  // Copies the first `channels` of a vector of `map` to each row that is `wanted`, and zeros to the rest.
  template <Cache kCache, class Map>
  __device__ void copy_rows(const Map& map, const uint32_t (&vectors)[kRowsPerThread],
                            const bool (&wanted)[kRowsPerThread], int channels) const {
    const int bytes = channels * sizeof(*map.address(0));
    if (__builtin_expect(bytes == kVectorBytes, true)) {
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i)
        copy_async_if<kCache>(wanted[i], address(i), map.address(wanted[i] ? vectors[i] : 0));
    } else {
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i)
        copy<kCache>(i, map.address(wanted[i] ? vectors[i] : 0), wanted[i] ? bytes : 0);
    }
  }

  __device__ uint32_t address(int i) const { return address_ + i * kLoadGroups * kStepBytes; }

 private:
  uint32_t address_;
};

// The part of K that one thread loads in one step.
struct KSlice {
  int tap;
  int channel;   // The vector's first, within the group.
  int channels;  // How many of the vector's are real. Zero in padding and past the end of K.
  int vector;    // `channel` in vectors.
};

// The order of K. Where the channels fill whole steps, all taps of one step's channels come before the next channels,
// so that neighbouring taps find their pixels in L1. Otherwise a step runs on from one tap into the next.
class KOrder {
 public:
  KOrder() = default;
  KOrder(int taps, int channels, int padded_channels, int vector_size)
      : channels_(channels), vector_size_(vector_size), taps_(taps) {
    const int tap_vectors = padded_channels / vector_size;
    vectors_ = taps * tap_vectors;
    run_ = Divisor(tap_vectors % kLoadGroupLanes == 0 ? kLoadGroupLanes : tap_vectors);
    pass_ = Divisor(int64_t{run_.value()} * taps);
  }

  // Each `span` channels take whole steps of their own for each tap, and what they leave of the last one is empty.
  static KOrder by_spans(int taps, int channels, int span, int vector_size) {
    KOrder order(taps, span, vector_size, vector_size);
    order.run_ = Divisor(ceil_div(span, kLoadGroupLanes * vector_size));
    order.vectors_ = channels / span * order.run_.value() * taps * kLoadGroupLanes;
    return order;
  }

  __device__ KSlice slice_of_span(int step) const {
    const auto [pass, tap] = taps_.divide(min(step, steps() - 1));
    const auto [span, part] = run_.divide(pass);
    const int in_span = (part * kLoadGroupLanes + load_lane()) * vector_size_;
    const int channels = max(0, min(vector_size_, channels_ - in_span));
    const int channel = span * channels_ + (channels ? in_span : 0);
    return {tap, channel, channels, channel >> (__ffs(vector_size_) - 1)};
  }

  // Of the taps in a mask alone, where the channels fill whole steps. For the whole warp.
  __device__ KSlice slice_among(uint32_t taps, int step) const {
    const int count = __popc(taps), passes = taps_.divide(steps()).quotient;
    step = min(step, passes * count - 1);
    const int pass = __fdividef(step + 0.5f, count), rank = step - pass * count;  // Exact for such small ones.
    const int tap = __popc(__ballot_sync(~0u, __popc(taps << (31 - threadIdx.x % 32)) <= rank));
    const int in_tap = pass * kLoadGroupLanes + load_lane();
    return {tap, in_tap * vector_size_, vector_size_, in_tap};
  }
  __device__ int steps_among(uint32_t taps) const { return taps_.divide(steps()).quotient * __popc(taps); }

  __host__ __device__ int steps() const { return ceil_div<unsigned>(vectors_, kLoadGroupLanes); }

  // With `kWholeSteps` the caller knows that the channels fill whole steps, and a warp works most of it out as one.
  template <bool kWholeSteps>
  __device__ KSlice slice(int step) const {
    if constexpr (kWholeSteps) {
      const auto [pass, tap] = taps_.divide(min(step, steps() - 1));
      const int in_tap = pass * kLoadGroupLanes + load_lane();
      return {tap, in_tap * vector_size_, vector_size_, in_tap};
    }
    const int vector = step * kLoadGroupLanes + load_lane();
    const auto [pass, in_pass] = pass_.divide(min(vector, vectors_ - 1));
    const auto [tap, in_run] = run_.divide(in_pass);
    const int in_tap = pass * run_.value() + in_run, channel = in_tap * vector_size_;
    return {tap, channel, vector < vectors_ ? max(0, min(vector_size_, channels_ - channel)) : 0, in_tap};
  }

 private:
  int channels_ = 0, vector_size_ = 0, vectors_ = 0;
  Divisor taps_, run_, pass_;
};

}  // namespace trtconv::gemm
