// The gathering kernel of sparse convolutions. docs/kernels.md explains its design.
//
// Each consumer warp loads its rows' neighbours through L1 straight into the registers that an mma reads, so an absent
// neighbour moves no bytes. Only the weights pass through shared memory, where a whole tile of rows shares them.
#pragma once

#include "kernels/sparse/schedule.cuh"
#include "kernels/sparse/wgmma.cuh"

namespace trtconv::sparse {

template <int kColumnsOfTile, int kConsumerWarps, int kRowsOfWarp, int kSlicesOfStep, bool kUsesWgmma>
struct Tile {
  static constexpr int kColumns = kColumnsOfTile, kWarps = kConsumerWarps, kWarpRows = kRowsOfWarp,
                       kSlices = kSlicesOfStep;
  static constexpr bool kWgmma = kUsesWgmma;
  static_assert(!kWgmma || kWarpRows == 16);
  // Two more warps list the steps and fetch the weights. With wgmma they are a warpgroup, which gives up registers.
  static constexpr int kThreads = 32 * (kWarps + (kWgmma ? 4 : 2));
  static constexpr int kRegisters = 65536 / kThreads / 8 * 8, kHelperRegisters = 40;
  static constexpr int kConsumerRegisters = kRegisters + (kRegisters - kHelperRegisters) * 4 / kWarps / 8 * 8;
  static constexpr int kSliceStride = kColumns * kSliceBytes, kStageBytes = kSlices * kSliceStride;
  static constexpr int kGroupRows = kWgmma ? 64 : kMaskRows;
};

constexpr int kStages = 4;

// A block's shared memory.
struct Shared {
  static constexpr int kStepsAt = StageRing<kSteps>::kBytes + StageRing<kStages>::kBytes;
  static constexpr int kStagesAt = ceil_div<int>(kStepsAt + kSteps * sizeof(Step), 128) * 128;

  __device__ explicit Shared(uint8_t* memory)
      : listed(gemm::shared_address(memory)),
        fetched(gemm::shared_address(memory) + StageRing<kSteps>::kBytes),
        steps(reinterpret_cast<Step*>(memory + kStepsAt)),
        stages(gemm::shared_address(memory) + kStagesAt) {}

  __device__ const Step& step(uint32_t number) const { return steps[number % kSteps]; }

  StageRing<kSteps> listed;
  StageRing<kStages> fetched;
  Step* steps;
  uint32_t stages;
};

template <class Shape>
__device__ void fetch_weights(const Problem& p, const Shared& shared) {
  for (uint32_t number = 0;; ++number) {
    shared.listed.wait_until_full(number);
    if (shared.step(number).rows.end == 0) break;
    const uint4 four = *reinterpret_cast<const uint4*>(shared.step(number).weights);
    const uint32_t slices[kMostSlices] = {four.x, four.y, four.z, four.w};
    const uint32_t stage = shared.stages + number % kStages * Shape::kStageBytes, lane = threadIdx.x % 32;
    shared.fetched.wait_until_free(number);
    if constexpr (Shape::kWgmma) {
      if (lane == 0) {
        shared.fetched.expect(number, Shape::kStageBytes);
#pragma unroll
        for (int slot = 0; slot < Shape::kSlices; ++slot)
          shared.fetched.copy_bulk(number, stage + slot * Shape::kSliceStride, p.weights + slices[slot],
                                   Shape::kSliceStride);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Shape::kStageBytes / gemm::kOctetBytes; ++i) {
        constexpr int kOctets = Shape::kColumns / 8;
        gemm::copy_async_if<gemm::Cache::kL2Only>(true, stage + i * gemm::kOctetBytes + lane * kVectorBytes,
                                                  p.weights + (slices[i / kOctets] + lane) + i % kOctets * 32);
      }
      shared.fetched.mark_full_after_copies(number);
    }
    shared.listed.mark_free(number);
  }
  if constexpr (!Shape::kWgmma) gemm::commit_copies(), gemm::wait_for_copies<0>();
}

template <class T, class Shape>
class Consumer {
 public:
  __device__ Consumer(const Problem& problem, const Shared& shared) : p_(problem), shared_(shared) {}

  // While a step is multiplied, the rows of the next and the map's entries of the one after it are under way.
  template <class Epilogue>
  __device__ void run(const Epilogue& epilogue) {
    look_up(0), gather(0), look_up(1);
    for (uint32_t number = 0; shared_.step(number).rows.end > 0;) {
#pragma unroll
      for (int i = 0; i < kRows / 2 * kColumns / 2; ++i) sums_[i / (kColumns / 2)][i % (kColumns / 2)] = 0;
      Step::Rows rows;
      do {
        Operands a;
        arrange(a);
        multiply(a, number, [&] { gather(number + 1), look_up(number + 2); });
        rows = shared_.step(number).rows;
        shared_.fetched.mark_free(number), shared_.listed.mark_free(number++);
      } while (rows.first_column < 0);
      deliver(epilogue, rows);
    }
  }

 private:
  static constexpr int kColumns = Shape::kColumns, kSlices = Shape::kSlices, kRows = Shape::kWarpRows / 8;
  static constexpr int kParts = kColumns / 32;
  using Sum = Accumulator<T>;
  using Operands = uint32_t[kSlices][kRows / 2][2][4];

  // The compiler would otherwise work out a lane's constants anew in each step.
  __device__ static int opaque(int value) { return __shfl_sync(~0u, value, threadIdx.x); }

  // The rows that a warp has past the end repeat the last one.
  __device__ void look_up(uint32_t number) {
    shared_.listed.wait_until_full(number);
    const Step& step = shared_.step(number);
    const uint4 four = reinterpret_cast<const uint4*>(step.map_offsets)[quad_lane_];
    const uint32_t offsets[kMostSlices] = {four.x, four.y, four.z, four.w};
    const int first = step.rows.first + own_row_, end = step.rows.end;
    const bool has_rows = (first & ~7) < end;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const uint32_t row = has_rows ? min(first + 8 * i, end - 1) : kAbsent;
#pragma unroll
      for (int slot = 0; slot < kSlices; ++slot) p_.read_entry(has_rows, row + offsets[slot], entries_[slot][i] = row);
    }
  }

  // The loads are plain ones, since the compiler would move read-only ones behind the next lookups.
  __device__ void gather(uint32_t number) {
    const Step& step = shared_.step(number);
    Source from[kSlices];
#pragma unroll
    for (int slot = 0; slot < kSlices; ++slot) from[slot] = step.sources[slot][quad_lane_];
    if (p_.lines) {
#pragma unroll
      for (int slot = 0; slot < kSlices; ++slot) {
        const uint32_t bit = from[slot].row_bytes % kVectorBytes;
        from[slot].row_bytes -= bit;
#pragma unroll
        for (uint32_t& entry : entries_[slot]) entry = row_in_line(entry, bit);
      }
    }
    uint32_t busy = 0;
#pragma unroll
    for (int slot = 0; slot < kSlices; ++slot) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const bool exists = entries_[slot][i] < from[slot].rows;
        uint32_t (&words)[4] = (loaded_[slot][i] = {}).words;
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%5]; }"
                     : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                     : "r"(int{exists}), "l"(from[slot].first + uint64_t{entries_[slot][i]} * from[slot].row_bytes)
                     : "memory");
        if (exists) busy |= 1u << slot;
      }
    }
    if constexpr (!Shape::kWgmma) busy_ = any_lane(busy);
  }

  // An mma takes words of two rows in neighbouring registers. Unless an operation that the compiler cannot see through
  // puts them there, it moves them there anew for each mma.
  __device__ void arrange(Operands& a) const {
#pragma unroll
    for (int i = 0; i < kSlices * 4 * kRows; ++i) {
      const int slot = i / (4 * kRows), m = i / 8 % (kRows / 2), k = i % 8 / 4, word = i % 4;
      a[slot][m][k][word] = loaded_[slot][2 * m + word % 2].words[2 * k + word / 2] | p_.zero;
      asm volatile("" : "+r"(a[slot][m][k][word]));
    }
  }

  template <class LookAhead>
  __device__ void multiply(const Operands& a, uint32_t number, LookAhead look_ahead) {
    const uint32_t stage = shared_.stages + number % kStages * Shape::kStageBytes;
    if constexpr (Shape::kWgmma) {
      const uint64_t weights = hopper::plain_descriptor(stage, gemm::kOctetBytes);
      const bool is_busy = __any_sync(~0u, shared_.step(number).busy & own_masks_);
      look_ahead();
      shared_.fetched.wait_until_full(number);
      if (is_busy) {
        hopper::pin(sums_[0]);
        hopper::wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * kSlices; ++i) {
          const int offset = i / 2 * Shape::kSliceStride + i % 2 * gemm::kOctetBytes / 2;
          wgmma<T>(sums_[0], a[i / 2][0][i % 2], weights + offset / kVectorBytes);
        }
        hopper::wgmma_commit();
        hopper::wgmma_wait<0>();
        hopper::pin(sums_[0]);
      }
    } else {
      const uint32_t busy = busy_;
      look_ahead();
      shared_.fetched.wait_until_full(number);
#pragma unroll
      for (int slot = 0; slot < kSlices; ++slot) {
        if (!(busy >> slot & 1)) continue;
#pragma unroll
        for (int octet = 0; octet < kColumns / 8; ++octet) {
          uint32_t b[4];
          gemm::load_matrices(
              b, stage + slot * Shape::kSliceStride + octet * gemm::kOctetBytes + threadIdx.x % 32 * kVectorBytes);
#pragma unroll
          for (int i = 0; i < kRows; ++i) {
            const int m = i % (kRows / 2), k = i / (kRows / 2);
            gemm::mma<T>(reinterpret_cast<Sum(&)[4]>(sums_[m][4 * octet]), a[slot][m][k], b[2 * k], b[2 * k + 1]);
          }
        }
      }
    }
  }

  __device__ Sum sum_at(int row, int part, int column) const {
    return sums_[row / 2][16 * part + column / 2 * 4 + row % 2 * 2 + column % 2];
  }

  template <class Epilogue>
  __device__ void deliver(const Epilogue& epilogue, const Step::Rows& tile) {
    int rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int place = tile.first + own_row_ + 8 * i;
      rows[i] = place >= tile.end ? -1 : p_.output_row(place);
    }
    if constexpr (kColumns % 32 != 0) store_last_16(epilogue, rows, tile.first_column + 32 * kParts);
    if constexpr (kParts > 0) {
      const int column = tile.first_column + gemm::quad_lane() * kRunWidth;
      if (epilogue.has_whole_runs() && epilogue.has_cheap_activation()) {
        store_whole(epilogue, rows, column);
      } else {
        store_any(epilogue, rows, column);
      }
    }
  }

  template <class Epilogue>
  __device__ void store_whole(const Epilogue& epilogue, const int (&rows)[kRows], int column) const {
#pragma unroll
    for (int m = 0; m < kRows; m += 2) {
      gemm::Target targets[kParts];
      gemm::AccumulatorRun runs[kParts][2];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const bool real = column + 32 * part < p_.columns;
        targets[part] = {real ? column + 32 * part : 0, {real ? rows[m] : -1, real ? rows[m + 1] : -1}};
#pragma unroll
        for (int i = 0; i < 2 * kRunWidth; ++i) runs[part][i / 8][i % 8] = sum_at(m + i / 8, part, i % 8);
      }
      epilogue.store_all(targets, runs);
    }
  }

  // The epilogue's general form is long, so it stands once, and the sums move to it.
  template <class Epilogue>
  __device__ void store_any(const Epilogue& epilogue, const int (&rows)[kRows], int column) {
#pragma unroll 1
    for (int part = 0; part < kParts; ++part, column += 32) {
      gemm::AccumulatorRun runs[kRows];
#pragma unroll
      for (int i = 0; i < kRows * kRunWidth; ++i) runs[i / 8][i % 8] = sum_at(i / 8, 0, i % 8);
      if (column < p_.columns) epilogue.store(column, min(kRunWidth, p_.columns - column), rows, runs);
#pragma unroll
      for (auto& sums : sums_) {
#pragma unroll
        for (int i = 16; i < 16 * kParts; ++i) sums[i - 16] = sums[i];
      }
    }
  }

  // Two lanes swap four columns of a row, so that each has a whole run of one of their two rows.
  template <class Epilogue>
  __device__ void store_last_16(const Epilogue& epilogue, const int (&rows)[kRows], int first_column) const {
    const bool odd = threadIdx.x % 2;
    const int column = first_column + gemm::quad_lane() / 2 * kRunWidth;
    int own[kRows / 2];
    gemm::AccumulatorRun runs[kRows / 2];
#pragma unroll
    for (int i = 0; i < kRows / 2 * 4; ++i) {
      const int m = i / 4;
      const float upper = sum_at(2 * m, kParts, i % 4), lower = sum_at(2 * m + 1, kParts, i % 4);
      const float other = __shfl_xor_sync(~0u, odd ? upper : lower, 1);
      runs[m][i % 4] = odd ? other : upper, runs[m][4 + i % 4] = odd ? lower : other;
      own[m] = odd ? rows[2 * m + 1] : rows[2 * m];
    }
    if (column < p_.columns) epilogue.store(column, min(kRunWidth, p_.columns - column), own, runs);
  }

  const Problem& p_;
  const Shared& shared_;
  const int own_row_ = opaque(threadIdx.x / 32 * Shape::kWarpRows + gemm::quad_row(0));
  const int quad_lane_ = opaque(gemm::quad_lane());
  const uint32_t own_masks_ = opaque(3 << threadIdx.x / 128 * 2);  // Its warpgroup's bits in a step's `busy`.
  uint32_t entries_[kSlices][kRows];
  Vector<T> loaded_[kSlices][kRows];
  uint32_t busy_;  // For mma.sync, a bit for each of those slices in which the warp has a neighbour.
  Sum sums_[kRows / 2][kColumns / 2];
};

template <class T, class Shape, class Epilogue>
__global__ __launch_bounds__(Shape::kThreads, 1) void gather_gemm(const __grid_constant__ Problem problem,
                                                                  const __grid_constant__ Epilogue epilogue) {
  extern __shared__ __align__(128) uint8_t gather_memory[];
  const Shared shared(gather_memory);
  if (threadIdx.x == 0) {
    shared.listed.initialise(1, Shape::kWarps + 1);
    shared.fetched.initialise(Shape::kWgmma ? 1 : 32, Shape::kWarps);
  }
  __syncthreads();
  pdl_wait();
  const int helper = hopper::warp_number() - Shape::kWarps;
  if (helper < 0) {
    if constexpr (Shape::kWgmma) hopper::set_registers<Shape::kRegisters, Shape::kConsumerRegisters>();
    Consumer<T, Shape>(problem, shared).run(epilogue);
  } else {
    if constexpr (Shape::kWgmma) hopper::set_registers<Shape::kRegisters, Shape::kHelperRegisters>();
    if (helper == 0) Scheduler<Shape::kColumns, Shape::kSlices>(problem, shared.listed, shared.steps).run();
    if (helper == 1) fetch_weights<Shape>(problem, shared);
  }
}

}  // namespace trtconv::sparse
