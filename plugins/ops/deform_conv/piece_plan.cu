// Which layers are blended into registers, and with what blocks, windows and split-K.
#include "ops/deform_conv/pieces.cuh"

namespace trtconv {
namespace {

using pieces::kCellBytes;
using pieces::kLinePixels;
using pieces::Plan;

constexpr int kWidestMargin = 6;

// Of the group that has the most.
int count_pieces(const DeformConvLaunch& launch) {
  const int64_t channels = launch.channels() / launch.groups, span = launch.channels() / launch.offset_groups;
  int64_t most = 0;
  for (int64_t first = 0; first < launch.channels(); first += channels) {
    const auto inside = [&](int64_t step) { return (first + channels - 1) / step - first / step; };
    most = std::max(most, 1 + inside(kRunWidth) + inside(span) - inside(std::lcm<int64_t>(kRunWidth, span)));
  }
  return static_cast<int>(most);
}

void choose_turns(Plan& plan, int count, int taps, size_t shared_bytes) {
  constexpr int kStepsForAFill = 3;
  const auto lane_taps = [&](int slots) { return ceil_div(taps, gemm::kQuadLanes / slots); };
  const auto cost = [&](int slots) { return int64_t{ceil_div(count, slots)} * (lane_taps(slots) + kStepsForAFill); };
  plan.slots = std::min({4, 2, 1}, [&](int a, int b) { return cost(a) < cost(b); });
  plan.lane_taps = lane_taps(plan.slots);
  plan.rounds = ceil_div(plan.lane_taps, std::min<int>(kLongestRun, shared_bytes / 2 / (plan.columns * kCellBytes)));
  plan.steps = ceil_div(plan.lane_taps, plan.rounds);
  plan.turns = ceil_div(count, plan.slots) * plan.rounds;
}

// The widest margin that fits, unless filling it takes longer than reading the corners from the input.
void choose_window(Plan& plan, const WindowGeometry& g, size_t shared_bytes) {
  const auto reach = [&](int axis, int outputs) {
    return (std::min(outputs, g.output[axis]) - 1) * int64_t{g.stride[axis]} +
           (g.kernel[axis] - 1) * int64_t{g.dilation[axis]} + 1;
  };
  const int64_t most = std::min<int64_t>((shared_bytes - plan.weight_bytes()) / kCellBytes,
                                         int64_t{2} * plan.lines * kLinePixels * plan.lane_taps);
  for (int margin = kWidestMargin; margin >= 2; --margin) {
    const int64_t height = reach(1, plan.lines) + 2 * margin, width = (reach(2, kLinePixels) + 1 & -2) + 2 * margin;
    if (height > most / width) continue;
    plan.window[0] = static_cast<int>(height), plan.window[1] = static_cast<int>(width);
    plan.before[0] = plan.before[1] = margin;
    return;
  }
}

// The main loop works out a position once for 16, 32 or 64 channels. Other spans leave part of its steps empty.
bool beats_the_main_loop(const DeformConvLaunch& launch, bool is_tiny) {
  const WindowGeometry& g = launch.window;
  const int span = launch.span();
  if (!launch.has_wide_spans() || span < 16) return true;
  if (!gemm::uses_hopper_loop(launch.call, false)) {
    if (span == 16 || g.taps() == 1) return span == 16;
    return span % 64 == 0 ? is_tiny : span % 32 != 0 || launch.columns() <= 96;
  }
  if (span % 16 == 0) return span <= 32 && launch.columns() <= 32 && launch.weight.volume(1) <= 400;
  return g.taps() > 1 && span < 128 && (g.stride[1] * g.stride[2] == 1 || g.taps() > kLongestRun);
}

}  // namespace

bool try_pieces(const DeformConvLaunch& launch) {
  const WindowGeometry& g = launch.window;
  const Device device = current_device();
  const int columns = launch.columns();
  const int64_t across = int64_t{ceil_div(columns, 64)} * launch.groups;
  if (!suits_registers(launch, device) || (launch.groups > 1 && launch.channels() / launch.groups % kRunWidth != 0) ||
      across > UINT16_MAX || launch.weight.volume(1) > 1 << 22)
    return false;

  const int count = count_pieces(launch);
  const int64_t pixels = launch.input.size(0) * g.output[1] * g.output[2];
  const double turns_per_sm =
      1. * pixels / (8 * kLinePixels) * across * ceil_div(count * g.taps(), 4 * kLongestRun) / device.sm_count;
  if (!beats_the_main_loop(launch, turns_per_sm <= 1)) return false;
  // Wide blocks sample half as often, unless there are too few to fill the GPU.
  Plan plan = {columns > 64 && turns_per_sm > 2 ? 128 : 64};
  plan.lines = pieces::lines_of(plan.columns);
  const int sharing = plan.columns == 64 && device.blocks_that_fit(80 << 10) >= 2 ? 2 : 1;
  const size_t shared_bytes = (device.shared_bytes + device.reserved_bytes) / sharing - device.reserved_bytes;
  choose_turns(plan, count, g.taps(), shared_bytes);
  choose_window(plan, g, shared_bytes);
  const int64_t tiles = int64_t{ceil_div(columns, plan.columns)} * launch.groups;
  const int64_t blocks =
      launch.input.size(0) * ceil_div(g.output[1], plan.lines) * ceil_div(g.output[2], kLinePixels) * tiles;
  const int64_t split_bytes = pixels * tiles * plan.columns * sizeof(float);
  plan.splits = static_cast<int>(std::max<int64_t>(
      1, std::min<int64_t>({launch.call.tactic.splits ? launch.call.tactic.splits : sharing * device.sm_count / blocks,
                            plan.turns, gemm::kMaxSplits, static_cast<int64_t>(launch.scratch.left()) / split_bytes})));
  dispatch_dtype(HalfTypes{}, launch.input.type,
                 [&](auto element) { pieces::launch<decltype(element)>(launch, plan); });
  return true;
}

}  // namespace trtconv
