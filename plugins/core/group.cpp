#include "core/group.h"

#include <algorithm>
#include <map>

#include "core/branches.h"
#include "core/layer.h"

namespace trtconv {
namespace {

constexpr int kMostMembers = 64;

}  // namespace

void Operator::launch_group(const Members& members) const {
  std::map<int, Members> by_branch;
  for (const Member& member : members) by_branch[member.call.branch].push_back(member);
  std::vector<Branch> branches;
  for (const auto& branch : by_branch) {
    branches.push_back([&branch] {
      for (const Member& member : branch.second) member.op->launch(member.call);
    });
  }
  launch_branches(members.front().call.stream, branches);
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
