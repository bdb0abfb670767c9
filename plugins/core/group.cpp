#include "core/group.h"

#include <algorithm>

#include "core/layer.h"

namespace trtconv {
namespace {

constexpr int kMostMembers = 64;

using Nodes = std::vector<cudaGraphNode_t>;

// What the stream's next launch would wait for, or nothing if it is not captured.
std::optional<Nodes> last_captured(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  const cudaGraphNode_t* nodes = nullptr;
  size_t count = 0;
#if CUDART_VERSION >= 13000
  const cudaError_t result = cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, nullptr, &count);
#else
  const cudaError_t result = cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &count);
#endif
  // It fails where an earlier node has an edge of a special kind, which only this stream's own order keeps.
  if (result != cudaSuccess) cudaGetLastError();
  if (result != cudaSuccess || status != cudaStreamCaptureStatusActive) return std::nullopt;
  return Nodes(nodes, nodes + count);
}

void continue_after(cudaStream_t stream, Nodes nodes) {
#if CUDART_VERSION >= 13000
  const cudaError_t result = cudaStreamUpdateCaptureDependencies(stream, nodes.data(), nullptr, nodes.size(),
                                                                 cudaStreamSetCaptureDependencies);
#else
  const cudaError_t result =
      cudaStreamUpdateCaptureDependencies(stream, nodes.data(), nodes.size(), cudaStreamSetCaptureDependencies);
#endif
  check_cuda(result, "branch a graph");
}

}  // namespace

void Operator::launch_group(const Members& members) const {
  const cudaStream_t stream = members.front().call.stream;
  const std::optional<Nodes> start = group_branches() > 1 ? last_captured(stream) : std::nullopt;
  if (!start) {
    for (const Member& member : members) member.op->launch(member.call);
    return;
  }
  Nodes ends;
  for (auto first = members.begin(); first != members.end(); ++first) {
    const auto shares = [&](const Member& member) { return member.call.branch == first->call.branch; };
    if (std::any_of(members.begin(), first, shares)) continue;
    continue_after(stream, *start);
    for (const Member& member : members) {
      if (shares(member)) member.op->launch(member.call);
    }
    const std::optional<Nodes> end = last_captured(stream);
    require(end.has_value(), "the capture of a graph has failed");
    for (cudaGraphNode_t node : *end) {
      if (std::find(ends.begin(), ends.end(), node) == ends.end()) ends.push_back(node);
    }
  }
  continue_after(stream, ends);
}

const OperatorSpec& group_spec() {
  static const auto* spec = [] {
    auto* made = new OperatorSpec{"TrtconvGroup", /*version=*/1, {}, {}, {}, {"operator", "members", "member_version"}};
    for (const OperatorSpec& member : operator_specs()) {
      for (const AttributeSpec& attribute : member.attributes) {
        const auto same = [&](const AttributeSpec& known) { return std::string_view(known.name) == attribute.name; };
        if (std::none_of(made->attributes.begin(), made->attributes.end(), same))
          made->attributes.emplace_back(attribute.name);
      }
    }
    return made;
  }();
  return *spec;
}

std::vector<Attributes> member_attributes(const Attributes& group) {
  std::vector<Attributes> members(group.integer("members", 1, kMostMembers));
  for (const auto& attribute : group.all()) {
    const std::string& name = attribute.first;
    if (name == "version" || name == "operator" || name == "members") continue;
    for (size_t i = 0; i < members.size(); ++i) {
      const auto part = [&](const auto& all) -> Attributes::Value {
        using Items = std::decay_t<decltype(all)>;
        if (std::is_same_v<Items, std::string>) return all;
        require(all.size() % members.size() == 0, "the attribute '", name, "' does not have a part for each member");
        const size_t size = all.size() / members.size();
        return Items(all.begin() + i * size, all.begin() + (i + 1) * size);
      };
      members[i].set(name == "member_version" ? "version" : name, std::visit(part, attribute.second));
    }
  }
  return members;
}

}  // namespace trtconv
