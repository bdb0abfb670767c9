// The pixels of several feature maps, one map after the other, as [batch, token, channel].
#include "core/operator.h"
#include "kernels/map_runs.cuh"

namespace trtconv {
namespace {

using MapTokensTypes = FloatTypes;

constexpr int kMostMaps = 6;

template <class T>
struct TokenSources {
  FeatureMap<T> maps[kMostMaps];
  int ends[kMostMaps];  // Of each map's tokens within an image.
};

template <class T>
void join_maps(const Call& call) {
  Tensor rows = call.outputs[0];
  const Divisor tokens(rows.size(1));
  require(rows.size(0) * rows.size(1) <= INT32_MAX, "the maps have 2^31 pixels or more. Split the batch");
  rows.shape = {rows.size(0) * rows.size(1), rows.size(2)};
  TokenSources<T> sources;
  for (int i = 0, end = 0; i < kMostMaps; ++i) {
    sources.maps[i] = FeatureMap<T>(call.inputs[i]);
    sources.ends[i] = end += call.inputs[i] ? static_cast<int>(call.inputs[i].volume(2)) : 0;
  }
  const FeatureMap<T> output(rows);
  for_each_run(rows, call.stream, [=] __device__(int row, int channel, int count) {
    const Divisor::Result token = tokens.divide(row);
    int level = 0, start = 0;
    while (token.remainder >= sources.ends[level]) start = sources.ends[level++];
    float values[kRunWidth];
    const int pixel = token.quotient * (sources.ends[level] - start) + token.remainder - start;
    sources.maps[level].load(pixel, channel, count, values);
    output.store(row, channel, count, values);
  });
}

class MapTokens final : public Operator {
 public:
  explicit MapTokens(const Attributes&) {}

  std::vector<Shape> output_shapes(const Tensors& maps) const override {
    Dim tokens = 0;
    for (const Tensor& map : maps) {
      if (!map) continue;
      map.require_rank(4);
      map.require_shape({maps[0].shape[0], maps[0].shape[1], map.shape[2], map.shape[3]});
      tokens = tokens + map.shape.volume(2);
    }
    return {{maps[0].shape[0], tokens, maps[0].shape[1]}};
  }

  void launch(const Call& call) const override {
    dispatch_dtype(MapTokensTypes{}, call.precision.type, [&](auto element) { join_maps<decltype(element)>(call); });
  }
};

}  // namespace

OperatorSpec map_tokens_spec() {
  return {"TrtconvMapTokens",
          /*version=*/1,
          MapTokensTypes::all(),
          {{"map0", Role::kFeatures},
           {"map1", Role::kFeatures, true},
           {"map2", Role::kFeatures, true},
           {"map3", Role::kFeatures, true},
           {"map4", Role::kFeatures, true},
           {"map5", Role::kFeatures, true}},
          {{"tokens", Role::kFeatures, false, /*channels_first=*/false}},
          {},
          make_operator<MapTokens>};
}

}  // namespace trtconv
