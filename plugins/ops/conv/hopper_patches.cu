// Layers with strides of 1 or 2 on sm_90a, in 16 bits.
//
// With few outputs, the main loop is bound by fetching each input once for every tap. Here TMA brings a patch of the
// input once, and wgmma reads each tap's rows straight out of it: eight pixels of a line are eight rows of A, and the
// next eight lie one line further. With a stride along the line, its even and its odd pixels are two patches.
#include "ops/conv/hopper_patches.cuh"

namespace trtconv {
namespace hopper_patches {

// In cycles, on an H100. A stage takes the longer of its products and its copies, and then its norm.
TRTCONV_COST_CONSTANT(kPatchLaunchCycles, 3500);
TRTCONV_COST_CONSTANT(kPatchStageCycles, 200);
TRTCONV_COST_CONSTANT(kPatchCopyCyclesPerRow, 1.75);  // Of 16 channels, of a pixel or of the weights.
TRTCONV_COST_CONSTANT(kPatchCopyCyclesPerShortRow, 7);
TRTCONV_COST_CONSTANT(kPatchNormCycles, 250);
TRTCONV_COST_CONSTANT(kPatchNormCyclesPerPixel, 0.9);
TRTCONV_COST_CONSTANT(kPatchSlowNormCyclesPerPixel, 2.4);  // With an activation that is not cheap.
TRTCONV_COST_CONSTANT(kPatchTileCycles, 500);
TRTCONV_COST_CONSTANT(kPatchStoreCycles, 200);  // For 32 columns of a square.
// The same of its rivals: the main loop, and a pass.
TRTCONV_COST_CONSTANT(kRivalLaunchCycles, 10000);
TRTCONV_COST_CONSTANT(kRivalStepCycles, 400);
TRTCONV_COST_CONSTANT(kRivalStepCyclesPerColumn, 3.3);
// What the kernels for few inputs or outputs take of the main loop's time.
TRTCONV_COST_CONSTANT(kRivalThinShare, 0.22);
TRTCONV_COST_CONSTANT(kPassCycles, 4000);
TRTCONV_COST_CONSTANT(kPassBytesPerCycle, 1900);
// A plain layer's main loop wins with fewer taps.
TRTCONV_COST_CONSTANT(kHopperPatchesLeastTaps, 8);

double pass_cycles(double bytes) { return kPassCycles + bytes / kPassBytesPerCycle; }

bool has_whole_runs(const FusedLaunch& launch) {
  const Tensor& residual = launch.fusion.residual;
  return launch.columns() % kRunWidth == 0 && launch.output().channels_last() &&
         (!residual || residual.channels_last()) && launch.fusion.activation.kind <= Activation::kLastCheap;
}

double norm_pass_cycles(const FusedLaunch& launch) {
  const int passes = launch.norm.kind == Norm::kChannel ? 2 : 1;  // Applying a table is not counted.
  return launch.norm.kind == Norm::kNone ? 0 : pass_cycles(1. * passes * launch.output().bytes());
}

struct Tiling {
  // False if two stages do not fit.
  bool lay_out(const FusedLaunch& launch) {
    const WindowGeometry& g = launch.window;
    tile[1] = 2 * squares / tile[0] * kSide;
    stage_planes = tile[0] > 1 && g.stride[0] * g.stride[1] * g.stride[2] == 1 ? g.kernel[0] : 1;
    const auto reach = [&](int axis, int taps) { return int64_t{taps - 1} * g.dilation[axis]; };
    const int64_t sides[3] = {tile[0] + reach(0, stage_planes), (tile[1] - 1) * g.stride[1] + 1 + reach(1, g.kernel[1]),
                              kSide + reach(2, g.kernel[2]) / g.stride[2]};
    for (int axis = 0; axis < 3; ++axis) {
      if (sides[axis] > (axis == 1 ? 16 : 4) * kSide) return false;
      patch_bytes *= patch[axis] = static_cast<int>(sides[axis]);
      image_tiles *= counts[axis] = ceil_div(g.output[axis], tile[axis]);
    }
    stage_taps = stage_planes * g.kernel[1] * g.kernel[2];
    odd_at = ceil_div(patch_bytes, 1024) * 1024;
    across = ceil_div(launch.columns(), width);
    if (stage_taps > kMostStageTaps || across > UINT16_MAX) return false;
    if (launch.has_tables() && g.stride[2] * odd_at > kMostNormVectors * kConsumers * kVectorBytes) return false;
    tile_count = static_cast<int>(launch.input.size(0) * image_tiles);
    blocks = std::clamp(launch.device.sm_count / across, 1, tile_count);
    const NormLaunch& norm = launch.norm;
    if (has_whole_runs(launch)) {
      const int each = std::min(blocks, image_tiles);
      slices = norm.takes_moments(launch.output(), each) ? each : 0;
      has_channel_norm = norm.kind == Norm::kChannel && across == 1;
    }
    stage_bytes = g.stride[2] * odd_at + weight_bytes();
    stages = std::min<int>((launch.device.shared_bytes - other_bytes()) / stage_bytes, 4);
    return stages >= 2;
  }

  // A product reads both its operands from shared memory, through which the copies pass too.
  double cycles(const FusedLaunch& launch) const {
    const WindowGeometry& g = launch.window;
    const double pixels = g.stride[2] * patch_bytes / kPixelBytes, rows = pixels + stage_taps * width;
    const double products = stage_taps * 2 * squares;
    const double multiply = std::max(products * width / 2, products * (16 + width / 4) + rows * kPixelBytes / 128);
    const auto stage = [&](double row_cycles) { return kPatchStageCycles + std::max(multiply, row_cycles * rows); };
    double patch_cycles = launch.group_channels / kChannels * stage(kPatchCopyCyclesPerRow);
    if (launch.group_channels % kChannels) patch_cycles += stage(kPatchCopyCyclesPerShortRow);
    for (const Source& source : launch.sources) {
      if (!source.table) continue;
      const bool is_cheap = source.activation.kind <= Activation::kLastCheap;
      patch_cycles +=
          ceil_div<int64_t>(source.features.size(1), kChannels) *
          (kPatchNormCycles + pixels * (is_cheap ? kPatchNormCyclesPerPixel : kPatchSlowNormCyclesPerPixel));
    }
    const double tile_cycles = patch_cycles * (stage_planes > 1 ? 1 : real_planes(g)) + kPatchTileCycles +
                               kPatchStoreCycles * squares * width / 32;
    const double waves = 1. * ceil_div(tile_count, blocks) * ceil_div(across, launch.device.sm_count);
    return kPatchLaunchCycles + kPatchCopyCyclesPerRow * rows + waves * tile_cycles +
           (slices > 0 || has_channel_norm ? 0 : norm_pass_cycles(launch));
  }

  // How many of the kernel's planes meet more than padding, on average. Only a flat tile skips many.
  double real_planes(const WindowGeometry& g) const {
    const double padded = std::min(g.pad[0], g.kernel[0] - 1);
    return tile[0] > 1 ? g.kernel[0] : std::max(1., g.kernel[0] - padded * (padded + 1) / 2 / g.output[0]);
  }

  int weight_bytes() const { return stage_taps * width * kPixelBytes; }
  int other_bytes() const { return Stages::kBytes + (slices > 0 ? block_moment_bytes(width) : 0); }

  int width, squares, tile[3];
  int patch[3], counts[3], patch_bytes = kPixelBytes, image_tiles = 1;
  int stage_planes, stage_taps, odd_at, stage_bytes, stages;
  int across, tile_count, blocks;  // The blocks are those of each of the `across` tiles of columns.
  int slices = 0;
  bool has_channel_norm = false;
};

// A tactic that names this kernel may also give the width, and as its splits the squares of a warpgroup.
std::optional<Tiling> choose_tiling(const FusedLaunch& launch) {
  const Tactic tactic = launch.call.tactic.kernel ? launch.call.tactic : Tactic{};
  std::optional<Tiling> best;
  double least = kLoses;
  for (int width : {32, 64, 96}) {
    if (tactic.tile_columns ? width != tactic.tile_columns : width >= launch.columns() + 32) continue;
    for (int squares = most_squares(width); squares > 0; --squares) {
      if (tactic.splits && squares != tactic.splits) continue;
      // A warpgroup's first square is then its nearest to the origin on both axes, as `WarpSums` needs.
      for (int depth : {2 * squares, squares, 1}) {
        Tiling tiling = {width, squares, {depth, 0, kSide}};
        if (!tiling.lay_out(launch)) continue;
        if (const double cycles = tiling.cycles(launch); cycles < least) least = cycles, best = tiling;
      }
    }
  }
  return best;
}

bool supports(const FusedLaunch& launch) {
  const WindowGeometry& g = launch.window;
  if (!launch.is_ungrouped_16_bit() || !launch.device.hopper || launch.call.tactic.portable) return false;
  for (int axis = 0; axis < 3; ++axis) {
    if (g.stride[axis] > 2 || g.input[axis] < g.stride[axis]) return false;
  }
  return launch.joins_between_steps() && (!launch.sources[1].features || g.stride[2] == 1) && choose_tiling(launch);
}

double main_loop_cycles(const FusedLaunch& launch, double share) {
  int width = 32;
  while (width < std::min(launch.columns(), 256)) width *= 2;
  const double tiles = ceil_div(launch.rows(), 128) * 1. * ceil_div(launch.columns(), width);
  const double steps = 4 + launch.window.taps() * padded_channels(launch.group_channels) / 64.;  // With the epilogue.
  return kRivalLaunchCycles +
         share * tiles * steps * (kRivalStepCycles + kRivalStepCyclesPerColumn * width) / launch.device.sm_count;
}

// Against separate passes around the plain layer's best kernel, which may be this one.
double fused_cost(const FusedLaunch& launch) {
  const bool is_thin = launch.group_channels <= 4 || launch.columns() <= 8;
  double rival = main_loop_cycles(launch, is_thin ? kRivalThinShare : 1.);
  const FusedLaunch plain(static_cast<const ConvLaunch&>(launch));
  if (const auto tiling = choose_tiling(plain)) rival = std::min(rival, tiling->cycles(plain));
  rival += norm_pass_cycles(launch) + (launch.joins() ? pass_cycles(2. * launch.input.bytes()) : 0);
  return launch.wins_if(choose_tiling(launch)->cycles(launch) <= rival);
}

Params make_params(const FusedLaunch& launch, const Tiling& tiling) {
  const WindowGeometry& g = launch.window;
  Params params = {g, RasterOrder(tiling.counts), RasterOrder(tiling.patch), tiling.tile_count, tiling.image_tiles};
  std::copy_n(tiling.tile, 3, params.tile), std::copy_n(tiling.patch, 3, params.patch);
  params.channels = launch.group_channels, params.columns = launch.columns();
  params.stages = tiling.stages, params.stage_planes = tiling.stage_planes, params.stage_taps = tiling.stage_taps;
  params.odd_at = tiling.odd_at, params.weights_at = g.stride[2] * tiling.odd_at;
  params.stage_bytes = tiling.stage_bytes;
  params.copied_bytes = g.stride[2] * tiling.patch_bytes + tiling.weight_bytes();
  params.squares = tiling.squares;
  const auto vector = [&](int z, int y, int x) {
    return ((z * params.patch[1] + y) * params.patch[2] + x) * kPixelBytes / kVectorBytes;
  };
  const auto step_to = [&](int square) -> Step {
    const int z = square % tiling.tile[0], y = square / tiling.tile[0] * kSide;
    return {z, y, vector(z, y * g.stride[1], 0)};
  };
  params.next_square = step_to(1), params.next_group = step_to(tiling.squares);
  for (int tap = 0; tap < params.stage_taps; ++tap) {
    const int z = tap / g.kernel[2] / g.kernel[1] * g.dilation[0], y = tap / g.kernel[2] % g.kernel[1] * g.dilation[1];
    const int x = tap % g.kernel[2] * g.dilation[2];
    params.tap_vectors[tap] = vector(z, y, x / g.stride[2]) + x % g.stride[2] * params.odd_at / kVectorBytes;
  }
  for (int source = 0; source < 2; ++source) params.sources[source] = PendingNorm(launch.sources[source]);
  return params;
}

template <class T>
Epilogues<T> make_epilogues(const FusedLaunch& launch, const Tiling& tiling) {
  const NormLaunch& norm = launch.norm;
  const Fusion& fusion = launch.fusion;

  return {{fusion, launch.output()},
          {norm.fusion(), tiling.has_channel_norm ? norm.output : launch.output()},
          {tiling.slices > 0 ? norm.moments : nullptr, tiling.slices, launch.columns()},
          {norm.epsilon, norm.floor},
          has_whole_runs(launch),
          tiling.has_channel_norm,
          tiling.has_channel_norm && !launch.keeps_output && !fusion.residual};  // Skipped pixels get no residual.
}

// Of every `stride`-th pixel of a line, from `first` on.
CUtensorMap map_of(Tensor source, const Params& params, int first) {
  const WindowGeometry& g = params.g;
  const int64_t pitch = padded_channels(source.size(1)), line = pitch * g.input[2], plane = line * g.input[1];
  source.data = source.as<char>() + first * pitch * size_of(source.type);
  return hopper::make_tensor_map(source,
                                 {{source.size(1), 1, kChannels},
                                  {ceil_div(g.input[2] - first, g.stride[2]), pitch * g.stride[2], params.patch[2]},
                                  {g.input[1], line, params.patch[1]},
                                  {g.input[0], plane, params.patch[0], g.stride[0]},
                                  {source.size(0), plane * g.input[0], 1}});
}

void report_tiling(const Call& call, const Tiling& tiling) {
  if (!choices_are_watched()) return;
  std::ostringstream text;
  text << tiling.tile[0] << 'x' << tiling.tile[1] << 'x' << tiling.tile[2] << " pixels by " << tiling.width
       << " columns";
  if (tiling.slices > 0 || tiling.has_channel_norm) text << (tiling.slices > 0 ? ", with moments" : ", with its norm");
  report_choice(call, "tile", text.str());
}

void run(const FusedLaunch& launch) {
  const Tiling tiling = *choose_tiling(launch);
  report_tiling(launch.call, tiling);
  const Params params = make_params(launch, tiling);
  const Tensor &first = launch.sources[0].features, &second = launch.sources[1].features;
  const CUtensorMap input = map_of(first, params, 0);
  const CUtensorMap other = second                   ? map_of(second, params, 0)
                            : params.g.stride[2] > 1 ? map_of(first, params, 1)
                                                     : input;
  const auto [pair, runs, pairs] = hopper::ColumnOrder(params.columns).axes(launch.weight, tiling.width);
  const CUtensorMap weights =
      hopper::make_tensor_map(launch.weight, {{params.channels, 1, kChannels},
                                              pair,
                                              runs,
                                              pairs,
                                              {params.g.taps(), padded_channels(params.channels), params.stage_taps}});
  const Grid grid = {dim3(tiling.blocks, tiling.across), kThreads,
                     static_cast<size_t>(tiling.stages * tiling.stage_bytes + tiling.other_bytes())};
  dispatch_dtype(HalfTypes{}, launch.input.type, [&](auto element) {
    using T = decltype(element);
    const auto kernel = tiling.width == 32 ? convolve<T, 32> : tiling.width == 64 ? convolve<T, 64> : convolve<T, 96>;
    launch_kernel(kernel, grid, launch.call.stream, params, make_epilogues<T>(launch, tiling), input, other, weights);
  });
  if (!tiling.has_channel_norm) finish_in_passes(launch, tiling.slices);
}

// A single output channel is quicker without the tensor cores. The costs were not fitted to images.
double plain_cost(const ConvLaunch& launch) {
  const bool suits =
      launch.input.shape.rank() == 5 && launch.columns() > 1 && launch.window.taps() >= kHopperPatchesLeastTaps;
  if (!suits) return kLoses;
  const FusedLaunch plain(launch);
  return launch.wins_if(choose_tiling(plain)->cycles(plain) < main_loop_cycles(plain, 1));
}

}  // namespace hopper_patches

const ConvKernel kHopperPatchesKernel = {
    "hopper_patches", [](const ConvLaunch& launch) { return hopper_patches::supports(FusedLaunch(launch)); },
    hopper_patches::plain_cost, [](const ConvLaunch& launch) { hopper_patches::run(FusedLaunch(launch)); }};
const FusedKernel kFusedHopperPatchesKernel = {"hopper_patches", hopper_patches::supports, hopper_patches::fused_cost,
                                               hopper_patches::run};

}  // namespace trtconv
