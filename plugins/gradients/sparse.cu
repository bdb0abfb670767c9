// A sparse convolution's gradients without columns. The features' is the forward kernel on the inverse map, and the
// weight's a GEMM over the rows.
#include <mma.h>

#include "gradients/gradients.h"
#include "kernels/element.cuh"
#include "kernels/launching.cuh"

namespace trtconv {

struct NeighbourMap {
  NeighbourMap(const Tensor& map, const Tensor& count, int64_t inputs)
      : sources(map.as<int>()), count(count.as<int>()), outputs(map.size(1)), inputs(inputs) {
    require(std::max(map.volume(), map.size(0) * inputs) <= INT32_MAX, "the map is too large for one launch");
  }
  __device__ int rows() const { return count ? min(*count, outputs.value()) : outputs.value(); }
  // Or -1.
  __device__ int source(int tap, int row) const {
    const int found = row < rows() ? sources[tap * outputs.value() + row] : -1;
    return found >= 0 && found < inputs ? found : -1;
  }

  const int *sources, *count;
  Divisor outputs;
  int inputs;
};

void invert_sparse_map(const Attributes&, const Tensors& t, cudaStream_t stream) {
  const NeighbourMap map(t[0], t[1], t[2].size(1));
  int* inverse = t[2].as<int>();
  fill_ints(inverse, t[2].volume(), -1, stream);
  for_each(t[0].volume(), stream, [=] __device__(int64_t index) {
    const auto [tap, row] = map.outputs.divide(index);
    if (const int source = map.source(tap, row); source >= 0) inverse[tap * map.inputs + source] = row;
  });
}

template <class T>
void launch_repeated(const Tensors& t, cudaStream_t stream) {
  const NeighbourMap map(t[0], t[1], t[2].size(1));
  const int* inverse = t[2].as<int>();
  const T *gradient = t[3].as<T>(), *weight = t[4].as<T>();
  float* sums = t[5].as<float>();
  const int64_t columns = t[4].size(0), taps = t[4].size(1), channels = t[4].size(2);
  for_each(t[0].volume(), stream, [=] __device__(int64_t index) {
    const auto [tap, row] = map.outputs.divide(index);
    const int source = map.source(tap, row);
    if (source < 0 || inverse[tap * map.inputs + source] == row) return;
    for (int channel = 0; channel < channels; ++channel) {
      float sum = 0.f;
      for (int column = 0; column < columns; ++column)
        sum += float(gradient[row * columns + column]) * float(weight[(column * taps + tap) * channels + channel]);
      atomicAdd(sums + source * channels + channel, sum);
    }
  });
}

void repeated_site_gradients(const Attributes&, const Tensors& t, cudaStream_t stream) {
  dispatch_dtype(HalfTypes{}, t[3].type, [&](auto element) { launch_repeated<decltype(element)>(t, stream); });
}

// A block sums a tile of 64 output channels by 128 pairs of a tap and an input channel, over its share of the rows.
constexpr int kRows = 64, kColumns = 64, kPairs = 128, kRun = 8, kGemmThreads = 256;

template <class T>
__global__ __launch_bounds__(kGemmThreads) void weight_gradient(NeighbourMap map, const T* features, const T* gradient,
                                                                float* sums, int columns, int channels, int pairs) {
  pdl_wait();
#if __CUDA_ARCH__ < 800
  if constexpr (std::is_same_v<T, __half>)
#endif
  {
    using namespace nvcuda;
    constexpr int kLeftPitch = kColumns + kRun, kRightPitch = kPairs + kRun;
    __shared__ __align__(32) T left[kRows * kLeftPitch], right[kRows * kRightPitch];
    const int warp = threadIdx.x / 32, first_column = blockIdx.y * kColumns, first_pair = blockIdx.x * kPairs;
    const int left_row = threadIdx.x / 8, left_at = threadIdx.x % 8 * kRun;
    const int right_row = threadIdx.x / 16, right_at = threadIdx.x % 16 * kRun;
    const int tap = (first_pair + right_at) / channels, channel = (first_pair + right_at) % channels, rows = map.rows();
    const int step = gridDim.z * kRows, warp_column = warp / 4 * 32, warp_pair = warp % 4 * 32;

    // A step's rows are loaded while the one before is multiplied, and their numbers a step before that.
    uint4 lefts[2], rights[4];
    int sources[4];
    const auto find = [&](int64_t first) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t row = first + right_row + 16 * i;
        sources[i] = first_pair + right_at < pairs && row < rows ? map.source(tap, row) : -1;
      }
    };
    const auto load = [&](int64_t first) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int64_t row = first + left_row + 32 * i, at = row * columns + first_column + left_at;
        lefts[i] =
            row < rows && first_column + left_at < columns ? *reinterpret_cast<const uint4*>(gradient + at) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t at = int64_t{sources[i]} * channels + channel;
        rights[i] = sources[i] >= 0 ? *reinterpret_cast<const uint4*>(features + at) : uint4{};
      }
      find(first + step);
    };

    wmma::fragment<wmma::accumulator, 16, 16, 16, float> tiles[4];
#pragma unroll
    for (auto& tile : tiles) wmma::fill_fragment(tile, 0.f);
    find(blockIdx.z * kRows);
    load(blockIdx.z * kRows);
    for (int64_t first = blockIdx.z * kRows; first < rows; first += step) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        *reinterpret_cast<uint4*>(left + (left_row + 32 * i) * kLeftPitch + left_at) = lefts[i];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        *reinterpret_cast<uint4*>(right + (right_row + 16 * i) * kRightPitch + right_at) = rights[i];
      __syncthreads();
      load(first + step);
#pragma unroll
      for (int row = 0; row < kRows && first_column + warp_column < columns; row += 16) {
        wmma::fragment<wmma::matrix_a, 16, 16, 16, T, wmma::col_major> a[2];
        wmma::fragment<wmma::matrix_b, 16, 16, 16, T, wmma::row_major> b[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          wmma::load_matrix_sync(a[i], left + row * kLeftPitch + warp_column + 16 * i, kLeftPitch);
          wmma::load_matrix_sync(b[i], right + row * kRightPitch + warp_pair + 16 * i, kRightPitch);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) wmma::mma_sync(tiles[i], a[i / 2], b[i % 2], tiles[i]);
      }
      __syncthreads();
    }

    float* staged = reinterpret_cast<float*>(right) + warp * 256;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wmma::store_matrix_sync(staged, tiles[i], 16, wmma::mem_row_major);
      __syncwarp();
      for (int place = threadIdx.x % 32; place < 256; place += 32) {
        const int column = first_column + warp_column + i / 2 * 16 + place / 16;
        const int pair = first_pair + warp_pair + i % 2 * 16 + place % 16;
        if (column < columns && pair < pairs) atomicAdd(sums + int64_t{column} * pairs + pair, staged[place]);
      }
      __syncwarp();
    }
  }
}

void sparse_weight_gradient(const Attributes&, const Tensors& t, cudaStream_t stream) {
  const NeighbourMap map(t[1], t[2], t[0].size(0));
  const int columns = t[3].size(1), channels = t[0].size(1), pairs = t[4].volume(1);
  require(columns % kRun == 0 && channels % kRun == 0, "the channels must be multiples of 8");
  dim3 blocks(ceil_div(pairs, kPairs), ceil_div(columns, kColumns));
  blocks.z = std::clamp<int64_t>(6 * current_device().sm_count / (blocks.x * blocks.y), 1,
                                 ceil_div<int64_t>(t[3].size(0), 4 * kRows));
  dispatch_dtype(HalfTypes{}, t[0].type, [&](auto element) {
    using T = decltype(element);
    launch_kernel(weight_gradient<T>, {blocks, kGemmThreads}, stream, map, t[0].as<T>(), t[3].as<T>(), t[4].as<float>(),
                  columns, channels, pairs);
  });
}

}  // namespace trtconv
