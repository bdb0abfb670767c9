#include "core/layer.h"

#include <algorithm>

#include "core/group.h"

namespace trtconv {
namespace {

const OperatorSpec& find_spec(std::string_view name) {
  for (const OperatorSpec& spec : operator_specs()) {
    if (name == spec.name) return spec;
  }
  fail("this trtconv has no operator '", name, "'");
}

int32_t checked_version(const OperatorSpec& spec, const Attributes& attributes) {
  const int32_t version = attributes.integer("version", 1);
  require(version <= spec.version, "the node has version ", version, ", and this trtconv reads ", spec.name,
          " up to version ", spec.version, ". Upgrade trtconv");
  return version;
}

const Precision& find_precision(const Attributes& attributes) {
  require(attributes.all().count("arithmetic") != 0,
          "the node has no precision yet. Build with `trtconv build`, or first run `trtconv convert --precision`");
  const std::string& name = attributes.text("arithmetic");
  for (const Precision& precision : kPrecisions) {
    if (name == precision.name) return precision;
  }
  fail("the attribute 'arithmetic' has the unknown value '", name, "'");
}

DataType usual_type(Role role, const Precision& precision) {
  switch (role) {
    case Role::kFeatures:
    case Role::kPositions:
    case Role::kWeights: return precision.type;
    case Role::kFloats: return DataType::kFloat;
    case Role::kIndices: return DataType::kInt32;
  }
  fail("a tensor has an unknown role");
}

bool may_have(const Port& port, DataType type, const Precision& precision) {
  return type == usual_type(port.role, precision) || (port.role == Role::kPositions && type == DataType::kFloat);
}

// An operator with optional outputs has the attribute `output_types`, which is to them what `input_types` is to inputs.
DataType output_type(const OperatorSpec& spec, size_t index, const Attributes& attributes, const Precision& precision) {
  const Port& port = spec.outputs[index];
  if (!port.optional) return usual_type(port.role, precision);
  const Attributes::Ints& types = attributes.integers("output_types", 0);
  require(types.size() == spec.outputs.size(), "'output_types' must hold ", spec.outputs.size(), " numbers");
  const auto type = static_cast<DataType>(types[index]);
  require(type == DataType::kAbsent || may_have(port, type, precision), "the output '", port.name,
          "' cannot have ONNX type ", types[index], " with this arithmetic");
  return type;
}

// A default never stands in while there is an attribute of an unknown name, which may be its own, misspelt.
Attributes with_defaults(const OperatorSpec& spec, const Attributes& given) {
  Attributes all = given;
  for (const AttributeSpec& attribute : spec.attributes) {
    if (attribute.default_value && !given.all().count(attribute.name))
      all.set(attribute.name, *attribute.default_value);
  }
  if (all.all().size() == given.all().size()) return all;
  const std::vector<const char*> known = Layer::attribute_names(spec);
  for (const auto& [name, value] : given.all()) {
    require(std::find(known.begin(), known.end(), name) != known.end(), spec.name, " has no attribute '", name, "'");
  }
  return all;
}

bool is_map(const Port& port) {
  return port.channels_first && (port.role == Role::kFeatures || port.role == Role::kPositions);
}

// Within these limits an operator may hold a size in an int, and multiply sizes and bytes in 64 bits.
void require_within_limits(const Tensor& tensor) {
  double elements = 1;
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    const int64_t size = tensor.shape[axis].known() ? tensor.size(axis) : 1;
    elements *= std::max<int64_t>(size, 1);
    require(size < (int64_t{1} << 31) - 1024 && elements <= 0x1p44, tensor.name, " of shape ", tensor.shape,
            " is too large: an axis must be shorter than 2^31, and all hold at most 2^44 elements");
  }
}

}  // namespace

Layer::Layer(std::string_view operator_name, Attributes attributes)
    : Layer(operator_name == group_spec().name ? group_spec() : find_spec(operator_name), std::move(attributes)) {}

Layer::Layer(const OperatorSpec& spec, Attributes attributes)
    : spec_(spec), attributes_(std::move(attributes)), member_spec_(&spec) {
  checked_version(spec, attributes_);
  precision_ = find_precision(attributes_);
  timed_ = TimedTactic(attributes_);
  if (&spec == &group_spec()) {
    member_spec_ = &find_spec(attributes_.text("operator"));
    for (const Attributes& member : member_attributes(attributes_)) add_member(member);
  } else {
    add_member(attributes_);
  }
  input_count_ = static_cast<int>(bindings_.size());
  for (int member = 0; member < static_cast<int>(members_.size()); ++member) {
    for (int index = 0; index < static_cast<int>(member_spec_->outputs.size()); ++index) {
      const DataType type = output_type(*member_spec_, index, attributes_, precision_);
      if (type != DataType::kAbsent) bindings_.push_back({&member_spec_->outputs[index], member, index, type});
    }
  }
}

void Layer::add_member(const Attributes& attributes) {
  const OperatorSpec& spec = *member_spec_;
  const int32_t version = checked_version(spec, attributes);
  require(spec.types.empty() || std::count(spec.types.begin(), spec.types.end(), precision_.type) != 0, spec.name,
          " has no kernel for ", name_of(precision_.type), ". Keep the layer in FP32, or use another precision");

  const Attributes::Ints& types = attributes.integers("input_types", 0);
  require(types.size() <= spec.inputs.size(), "the node has more inputs than ", spec.name, " takes");
  for (size_t i = 0; i < spec.inputs.size(); ++i) {
    const Port& port = spec.inputs[i];
    const auto type = i < types.size() ? static_cast<DataType>(types[i]) : DataType::kAbsent;
    if (type == DataType::kAbsent) {
      require(port.optional, "the input '", port.name, "' is missing");
      continue;
    }
    require(may_have(port, type, precision_), "the input '", port.name, "' cannot have ONNX type ", types[i],
            " with this arithmetic");
    bindings_.push_back({&port, static_cast<int>(members_.size()), static_cast<int>(i), type});
  }
  members_.push_back({spec.create(with_defaults(spec, attributes)), version});
}

std::vector<const char*> Layer::attribute_names(const OperatorSpec& spec) {
  std::vector<const char*> names = {"version", "arithmetic", "input_types", "tactic"};
  for (const AttributeSpec& attribute : spec.attributes) names.push_back(attribute.name);
  return names;
}

Layout Layer::preferred_layout(int position, int rank) const {
  const Binding& binding = bindings_.at(position);
  const bool image_or_volume = is_map(*binding.port) && (rank == 4 || rank == 5);
  return image_or_volume && size_of(binding.type) == 2 ? Layout::kChannelsLast : Layout::kLinear;
}

Members Layer::bind(const std::vector<Tensor>& tensors) const {
  Members members;
  for (const OwnedMember& member : members_) {
    members.push_back(
        {member.op.get(),
         {member.version, precision_, Tensors(member_spec_->inputs.size()), Tensors(member_spec_->outputs.size())}});
    members.back().call.branch = static_cast<int>(members.size() - 1) % branches();
  }
  for (int position = 0; position < static_cast<int>(tensors.size()); ++position) {
    const Binding& binding = bindings_.at(position);
    Call& call = members[binding.member].call;
    Tensor& tensor = (position < input_count_ ? call.inputs : call.outputs).at(binding.index);
    tensor = tensors[position];
    tensor.name = binding.port->name;
    tensor.type = binding.type;
    require_within_limits(tensor);
  }
  return members;
}

std::vector<Shape> Layer::output_shapes(const std::vector<Tensor>& inputs) const {
  require(static_cast<int>(inputs.size()) == input_count_, "got ", inputs.size(), " inputs instead of ", input_count_);
  std::vector<std::vector<Shape>> by_member;
  for (const auto& [op, call] : bind(inputs)) {
    for (const Tensor& input : call.inputs) {
      for (int axis = 0; axis < input.shape.rank(); ++axis) {
        require(!input.shape[axis].known() || input.size(axis) >= 0, input.name, " has the impossible shape ",
                input.shape);
      }
    }
    by_member.push_back(op->output_shapes(call.inputs));
  }
  std::vector<Shape> shapes;
  for (size_t position = input_count_; position < bindings_.size(); ++position)
    shapes.push_back(by_member[bindings_[position].member].at(bindings_[position].index));
  return shapes;
}

Members Layer::checked_calls(const std::vector<Tensor>& tensors) const {
  require(tensors.size() == bindings_.size(), "got ", tensors.size(), " tensors instead of ", bindings_.size());
  for (size_t position = 0; position < tensors.size(); ++position) {
    const Tensor& tensor = tensors[position];
    const Port& port = *bindings_[position].port;
    require(tensor.type == bindings_[position].type, port.name, " has another type than the node declares");
    require(tensor.layout == Layout::kLinear || (tensor.layout == Layout::kChannelsLast && is_map(port)), port.name,
            " has a layout that the operator does not take");
    for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
      require(tensor.size(axis) >= 0, port.name, " has the impossible shape ", tensor.shape);
    }
  }
  Members members = bind(tensors);
  for (const auto& [op, call] : members) {
    const std::vector<Shape> shapes = op->output_shapes(call.inputs);
    for (size_t i = 0; i < shapes.size(); ++i) call.outputs[i].require_shape(shapes[i]);
  }
  return members;
}

void Layer::check(const std::vector<Tensor>& tensors) const { checked_calls(tensors); }

int Layer::branches() const { return std::min<int>(members_.size(), members_.front().op->group_branches()); }

size_t Layer::branch_bytes(const Members& members) {
  constexpr size_t kAlignment = 256;
  size_t most = 0;
  for (const auto& [op, call] : members) most = std::max(most, op->workspace_bytes(call));
  return members.size() == 1 ? most : (most + kAlignment - 1) / kAlignment * kAlignment;
}

size_t Layer::workspace_bytes(const std::vector<Tensor>& tensors) const {
  require(tensors.size() == bindings_.size(), "got ", tensors.size(), " tensors instead of ", bindings_.size());
  return branches() * branch_bytes(bind(tensors));
}

void Layer::launch(const std::vector<Tensor>& tensors, void* workspace, cudaStream_t stream, Tactic tactic,
                   const char* name) const {
  Members members = checked_calls(tensors);
  const auto empty = [](const Tensor& tensor) { return tensor.volume() == 0; };
  if (std::all_of(tensors.begin() + input_count_, tensors.end(), empty)) return;

  const auto aligned = [](const void* data) { return data != nullptr && reinterpret_cast<uintptr_t>(data) % 16 == 0; };
  for (size_t position = 0; position < tensors.size(); ++position) {
    require(empty(tensors[position]) || aligned(tensors[position].data), bindings_[position].port->name,
            " must have an address that is a multiple of 16");
  }
  // No more than the host asked for, since the size follows the node's version and does not shrink as shapes grow.
  const size_t bytes = branch_bytes(members);
  require(bytes == 0 || aligned(workspace), "the workspace must have an address that is a multiple of 16");
  Members busy;
  for (auto& [op, call] : members) {
    call.workspace = static_cast<char*>(workspace) + call.branch * bytes;
    call.workspace_bytes = bytes;
    call.stream = stream;
    call.tactic = tactic;
    call.layer_name = name ? name : spec_.name;
    if (!std::all_of(call.outputs.begin(), call.outputs.end(), empty)) busy.push_back({op, std::move(call)});
  }
  const auto& [op, call] = busy.front();
  if (busy.size() > 1) return op->launch_group(busy);
  if (!timed_.try_launch(*op, call)) op->launch(call);
}

}  // namespace trtconv
