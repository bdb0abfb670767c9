// The lanes of one head share out its points: each locates one, and passes its corners and weights to the others.
// A head that starts or ends inside a run of 16 bytes takes that whole run, and stores only its own channels.
#include <cfloat>
#include <numeric>

#include "core/kernel_table.h"
#include "kernels/feature_map.cuh"
#include "kernels/launching.cuh"
#include "ops/deform_attention/channel_run.cuh"
#include "ops/deform_attention/head_lanes.cuh"
#include "ops/deform_attention/levels.cuh"

namespace trtconv {

constexpr int kStripHeight = 12;

// A block takes a chunk of one image's queries, and the share of their channels that a query's lanes hold.
template <class T>
struct AttentionProblem {
  AttentionOptions options;
  const void* value;
  const int *shapes, *starts;
  Positions<T> locations, weights;
  const float2* reference;
  void* output;
  int tokens, queries, heads, head_channels, wide_lanes;
  int reference_images, reference_pitch, reference_level_pitch;
  bool boxes;
  bool whole_turns;  // The points that a head's lanes take at a time are always of one level.
  int chunk_queries;
  Divisor chunks, shares, slices;  // A head of more than eight runs has several slices.

  __device__ int level_of(int point) const {
    int level = 0;
    while (point >= options.first_point[level + 1]) ++level;
    return level;
  }
  __device__ int reference_of(int point) const {
    const int level = level_of(point);
    return level * reference_level_pitch + (point - options.first_point[level]) % options.anchors;
  }
};

// One point's inputs. Loading and converting are apart, so that the loads can be issued a turn early.
template <class T>
struct PointInputs {
  __device__ PointInputs(const AttentionProblem<T>& p, uint32_t point, uint32_t pair) : pair(pair) {
    if (p.locations.is_16_bit()) {
      location.x = __ldg(reinterpret_cast<const uint32_t*>(p.locations.data) + point);
    } else {
      location = __ldg(reinterpret_cast<const uint2*>(p.locations.data) + point);
    }
    weight = p.weights.is_16_bit() ? __ldg(reinterpret_cast<const uint16_t*>(p.weights.data) + point)
                                   : __ldg(reinterpret_cast<const uint32_t*>(p.weights.data) + point);
    if (p.reference) reference = __ldg(p.reference + pair);
  }

  // Gives the upper left of the four tokens that it reads, and their weights times `factor`.
  __device__ int locate(const AttentionProblem<T>& p, const PointGeometry& g, float factor,
                        float (&corners)[2][2]) const {
    float2 base = {__uint_as_float(location.x), __uint_as_float(location.y)}, shift = {};
    if (p.locations.is_16_bit()) base = {Vector<T>{{location.x}}[0], Vector<T>{{location.x}}[1]};
    if (p.reference) shift = base, base = reference;
    if (p.boxes) {
      const float2 box = __ldg(p.reference + pair + 1);
      const float scale = __fdividef(p.options.offset_scale, g.level_points);
      shift.x *= box.x * scale * g.width, shift.y *= box.y * scale * g.height;
    }
    const AxisSample x(base.x, shift.x, g.width), y(base.y, shift.y, g.height);
#pragma unroll
    for (int i = 0; i < 4; ++i) corners[i / 2][i % 2] = factor * y.weight[i / 2] * x.weight[i % 2];
    return g.start + y.cell * __float2int_rz(g.width) + x.cell;
  }

  uint2 location = {};
  uint32_t weight, pair;
  float2 reference = {};
};

// Weights are taken relative to the largest so far, as in an online softmax, so that half precision holds them whatever
// their scale.
struct RunningWeights {
  __device__ explicit RunningWeights(bool softmax) : softmax(softmax), largest(softmax ? -FLT_MAX : 0x1p-100f) {}

  // Gives the weight's factor, and sets `rescale` to that of the sums so far.
  template <class Lanes>
  __device__ float take(const Lanes& lanes, float weight, bool real) {
    const float before = largest;
    largest =
        lanes.reduce(fmaxf(before, softmax ? weight : fabsf(weight)), [](float a, float b) { return fmaxf(a, b); });
    const auto relative = [&](float value) { return softmax ? __expf(value - largest) : __fdividef(value, largest); };
    const float factor = real ? relative(weight) : 0.f;
    rescale = relative(before);
    total = fmaf(total, rescale, factor);
    return factor;
  }
  template <class Lanes>
  __device__ float final_scale(const Lanes& lanes) const {
    return softmax ? __fdividef(1.f, lanes.reduce(total, [](float a, float b) { return a + b; })) : largest;
  }

  bool softmax;
  float largest, total = 0.f, rescale;
};

// Fills the block's tables. If the queries may be the tokens, they are taken in strips, whose samples share L1.
template <int kLanes, class T>
__device__ void fill_tables(const AttentionProblem<T>& p, int first_query, int count, PointGeometry* points,
                            int* queries) {
  __shared__ Level levels[AttentionOptions::kMostLevels];
  const AttentionOptions& options = p.options;
  for (int point = threadIdx.x; point < options.points; point += blockDim.x) {
    const int index = p.level_of(point), first = options.first_point[index];
    const Level level(p.shapes, p.starts, index, p.tokens);
    if (point == first) levels[index] = level;
    points[point] = {level.height ? level.width : NAN, level.height ? level.height : NAN, level.start,
                     static_cast<int16_t>(options.first_point[index + 1] - first),
                     static_cast<uint16_t>(p.reference_of(min(point + kLanes, options.points - 1)))};
  }
  bool are_tokens = p.queries == p.tokens;
  if (are_tokens) __syncthreads();
  for (int index = 0, end = 0; are_tokens && index <= options.levels; ++index) {
    are_tokens = (index < options.levels ? levels[index].start : p.tokens) == end;
    if (index < options.levels) end = levels[index].end();
  }
  for (int place = threadIdx.x; place < count; place += blockDim.x) {
    int query = first_query + place;
    if (are_tokens) {
      const Level* level = levels;
      while (query >= level->end()) ++level;
      query = level->token_in_strips(query, kStripHeight);
    }
    queries[place] = query;
  }
  __syncthreads();
}

// Keeps the compiler from folding a pointer's offset into every address that is made from it.
template <class Data>
__device__ const Data* opaque(const Data* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

template <class T, bool kVector, int kLanes, bool kWide, int kThreads>
__global__ __launch_bounds__(kThreads, 1) void attend(const __grid_constant__ AttentionProblem<T> p) {
  using Run = ChannelRun<T, kVector>;
  using Data = typename Run::Data;
  extern __shared__ PointGeometry geometries[];
  int* queries = reinterpret_cast<int*>(geometries + p.options.points);

  const auto [outer, chunk] = p.chunks.divide(blockIdx.x);
  const Divisor::Result group = p.shares.divide(outer);
  const int image = group.quotient;
  const HeadLanes<kLanes, kWide> lanes(p.wide_lanes);
  const auto unit = p.slices.divide(group.remainder * (kWide ? 1 : kQueryLanes / kLanes) + lanes.head);
  // A warp's lanes stay together for the shuffles. Those with nothing to do repeat others' work, and store nothing.
  const int lane = lanes.lane % kLanes, head = min(unit.quotient, p.heads - 1);
  const int begin = head * p.head_channels, end = begin + p.head_channels, last_run = (end - 1) / Run::kSize;
  const int run = begin / Run::kSize + unit.remainder * kLanes + lanes.lane, column = min(run, last_run);
  const bool stores = unit.quotient < p.heads && run <= last_run && !lanes.is_spare;
  const uint32_t own_channels = stores ? Run::between(begin - run * Run::kSize, end - run * Run::kSize) : 0;
  const int points = p.options.points, count = min(p.chunk_queries, p.queries - chunk * p.chunk_queries);
  const uint32_t pitch = p.heads * p.head_channels / Run::kSize;
  const Data* left = opaque(static_cast<const Data*>(p.value) + int64_t{image} * p.tokens * pitch + column);
  const Data* right = opaque(left + (p.tokens > 1 ? pitch : 0));
  const auto load = [&](int query, int point, int pair) {
    const int row = image * p.queries + query;
    return PointInputs<T>(p, (row * p.heads + head) * points + min(point, points - 1),
                          (p.reference_images > 1 ? row : query) * p.reference_pitch + pair);
  };
  const int first_pair = p.reference_of(min(lane, points - 1));

  pdl_wait();
  const int block_queries = blockDim.x / 32 * lanes.warp_queries;
  int place = threadIdx.x / 32 * lanes.warp_queries + lanes.query,
      query = chunk * p.chunk_queries + min(place, count - 1);
  PointInputs<T> next = load(query, lane, first_pair);
  fill_tables<kLanes>(p, chunk * p.chunk_queries, count, geometries, queries);
  if (p.queries == p.tokens) next = load(query = queries[min(place, count - 1)], lane, first_pair);

  for (; place - lanes.query < count; place += block_queries) {
    const int next_query = queries[min(place + block_queries, count - 1)];
    RunningWeights running(p.options.softmax);
    Run sums;
#pragma unroll 1
    for (int first = 0; first < points; first += kLanes) {
      const bool real = first + lane < points, last = first + kLanes >= points;
      const PointGeometry g = geometries[min(first + lane, points - 1)];
      float corner_weights[2][2];
      int top = next.locate(p, g, running.take(lanes, p.weights.to_float(next.weight), real), corner_weights);
      next = load(last ? next_query : query, last ? lane : first + kLanes + lane, last ? first_pair : g.next_reference);

      int bottom = top + (g.height > 1.f ? __float2int_rz(g.width) : 0);
      // In a level that is one cell wide, the value's last token has no right neighbour to read.
      const bool at_the_end = bottom + 1 == p.tokens && bottom > 0;
      if (at_the_end) {
        if (top == bottom) --top, corner_weights[0][1] = corner_weights[0][0], corner_weights[0][0] = 0.f;
        --bottom, corner_weights[1][1] = corner_weights[1][0], corner_weights[1][0] = 0.f;
      }
      const typename Run::Weights own_weights = Run::pack(corner_weights);
      const uint32_t own_top = top * pitch, own_step = (bottom - top) * pitch;
      const bool same_steps = p.whole_turns && !__any_sync(~0u, at_the_end);
      uint32_t steps[kLanes];
#pragma unroll
      for (uint32_t& step : steps) step = own_step;
      if (!same_steps) {
#pragma unroll
        for (int from = 0; from < kLanes; ++from) steps[from] = lanes.from(from, own_step);
      }
#pragma unroll
      for (int from = 0; from < kLanes; ++from) {
        const uint32_t upper = lanes.from(from, own_top);
        const uint32_t lower = upper + steps[from];
        const Data corners[4] = {__ldg(left + upper), __ldg(right + upper), __ldg(left + lower), __ldg(right + lower)};
        typename Run::Weights weights = own_weights;
#pragma unroll
        for (uint32_t& word : weights.words) word = lanes.from(from, word);
        sums.add(corners, weights, from == 0 ? running.rescale : 1.f);
      }
    }
    const float scale = running.final_scale(lanes);
    Data* destination = static_cast<Data*>(p.output) + ((image * p.queries + query) * pitch + column);
    if (own_channels && place < count) sums.store(scale, destination, own_channels);
    query = next_query;
  }
}

struct AttentionLaunch {
  int64_t heads() const { return call.inputs[AttentionOptions::kValue].size(2); }
  int64_t head_channels() const { return call.inputs[AttentionOptions::kValue].size(3); }
  // The most runs of this size that one head touches.
  int head_runs(int size) const {
    const int latest_start = heads() > 1 ? size - std::gcd<int64_t>(head_channels(), size) : 0;
    return ceil_div<int64_t>(latest_start + head_channels(), size);
  }

  const Call& call;
  const AttentionOptions& options;
};

template <class T, bool kVector, int kLanes, bool kWide = false>
void launch_attention(const AttentionLaunch& launch) {
  const Call& call = launch.call;
  const AttentionOptions& options = launch.options;
  using In = AttentionOptions;
  const Tensors& in = call.inputs;
  const Tensor &value = in[In::kValue], &reference = in[In::kReference];
  AttentionProblem<T> p = {options,
                           value.data,
                           in[In::kSpatialShapes].as<int>(),
                           in[In::kLevelStarts].as<int>(),
                           Positions<T>(in[In::kLocations]),
                           Positions<T>(in[In::kWeights]),
                           reference.as<float2>(),
                           call.outputs[0].data};
  p.tokens = value.size(1), p.queries = call.outputs[0].size(1);
  p.heads = launch.heads(), p.head_channels = launch.head_channels();
  const int head_runs = launch.head_runs(ChannelRun<T, kVector>::kSize);
  p.wide_lanes = head_runs;
  if (reference) {
    p.reference_images = reference.size(0), p.reference_pitch = reference.volume(2) / 2;
    p.reference_level_pitch = reference.size(2) > 1 ? reference.size(3) / 2 : 0;
    p.boxes = options.anchors == 1 && reference.size(3) == 4;
  }
  p.whole_turns = std::all_of(options.first_point, options.first_point + options.levels,
                              [](int point) { return point % kLanes == 0; });
  p.slices = Divisor(kWide ? 1 : ceil_div(head_runs, kLanes));
  p.shares = Divisor(ceil_div(p.heads * p.slices.value(), kWide ? 1 : kQueryLanes / kLanes));

  // A decoder's few queries wait for their loads, and with fewer threads each has the registers for more of them.
  constexpr int kFewThreads = kVector && sizeof(T) == 2 && !kWide ? 640 : 768;
  const bool few = p.queries != p.tokens;
  const auto kernel = few ? attend<T, kVector, kLanes, kWide, kFewThreads> : attend<T, kVector, kLanes, kWide, 768>;
  const int most_threads = few ? kFewThreads : 768;

  // Whole waves of one block an SM. Long chunks of tokens reuse L1. Other queries get short chunks, so that few images
  // are in L2 at a time.
  const int64_t groups = value.size(0) * p.shares.value(), sms = current_device().sm_count;
  const int64_t longest = p.queries == p.tokens ? 1280 : 320;
  const int64_t blocks = ceil_div(groups * p.queries, sms * longest) * sms;
  p.chunk_queries = ceil_div<int64_t>(p.queries, std::max<int64_t>(blocks / groups, 1));
  p.chunks = Divisor(ceil_div(p.queries, p.chunk_queries));
  // As many warps as take the chunk in equal turns.
  const int warps = ceil_div(p.chunk_queries, 32 / (kWide ? head_runs : kQueryLanes));
  const unsigned threads = 32 * ceil_div(warps, ceil_div(warps, most_threads / 32));
  const size_t shared_bytes = options.points * sizeof(PointGeometry) + p.chunk_queries * sizeof(int);
  launch_kernel(kernel, {block_count(groups * p.chunks.value(), 1), threads, shared_bytes}, call.stream, p);
}

template <class T>
void fill_zeros(const Call& call) {
  T* output = call.outputs[0].as<T>();
  for_each(call.outputs[0].volume(), call.stream, [=] __device__(int64_t index) { output[index] = T(0.f); });
}

template <class T>
bool has_whole_vectors(const AttentionLaunch& launch) {
  return launch.heads() * launch.head_channels() % Vector<T>::kSize == 0;
}

template <class T>
void launch_vectors(const AttentionLaunch& launch) {
  const int runs = launch.head_runs(Vector<T>::kSize);
  // Whether a warp then holds more heads than it would with slices of eight lanes.
  if (runs > 4 && 32 / runs * ceil_div(runs, kQueryLanes) > 32 / kQueryLanes)
    return launch_attention<T, true, 4, true>(launch);
  if (runs == 1) return launch_attention<T, true, 1>(launch);
  if (runs == 2) return launch_attention<T, true, 2>(launch);
  runs <= 4 ? launch_attention<T, true, 4>(launch) : launch_attention<T, true, 8>(launch);
}

void launch_deform_attention(const Call& call, const AttentionOptions& options) {
  const Tensor& value = call.inputs[AttentionOptions::kValue];
  dispatch_dtype(DeformAttentionTypes{}, value.type, [&](auto element) {
    using T = decltype(element);
    if (value.size(1) == 0) return fill_zeros<T>(call);
    static constexpr Kernel<AttentionLaunch> kVectors = {"vectors", has_whole_vectors<T>, always_wins,
                                                         launch_vectors<T>};
    static constexpr Kernel<AttentionLaunch> kScalars = {"scalars", any_layer, always_wins,
                                                         launch_attention<T, false, 8>};
    launch_cheapest({&kVectors, &kScalars}, AttentionLaunch{call, options});
  });
}

}  // namespace trtconv
