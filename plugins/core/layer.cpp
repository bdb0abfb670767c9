#include "core/layer.h"

#include <algorithm>

namespace trtconv {
namespace {

const OperatorSpec& find_spec(std::string_view name) {
  for (const OperatorSpec& spec : operator_specs()) {
    if (name == spec.name) return spec;
  }
  fail("this trtconv has no operator '", name, "'");
}

DataType usual_type(Role role, Arithmetic arithmetic) {
  if (role == Role::kIndices) return DataType::kInt32;
  if (role == Role::kFloats || arithmetic == Arithmetic::kFp32 || arithmetic == Arithmetic::kTf32)
    return DataType::kFloat;
  return arithmetic == Arithmetic::kFp16 ? DataType::kHalf : DataType::kBFloat16;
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
    : spec_(find_spec(operator_name)), attributes_(std::move(attributes)) {
  const int32_t version = attributes_.integer("version", 1);
  require(version <= kNodeVersion, "the node has version ", version, ", and this trtconv reads up to ", kNodeVersion,
          ". Upgrade trtconv");
  require(attributes_.all().count("arithmetic") != 0,
          "the node has no precision yet. Build with `trtconv build`, or first run `trtconv convert --precision`");
  arithmetic_ = static_cast<Arithmetic>(attributes_.choice("arithmetic", {"fp32", "tf32", "fp16", "bf16"}));

  const Attributes::Ints& types = attributes_.integers("input_types", 0);
  require(types.size() <= spec_.inputs.size(), "the node has more inputs than ", spec_.name, " takes");
  for (size_t i = 0; i < spec_.inputs.size(); ++i) {
    const Port& port = spec_.inputs[i];
    const auto type = i < types.size() ? static_cast<DataType>(types[i]) : DataType::kAbsent;
    if (type == DataType::kAbsent) {
      require(port.optional, "the input '", port.name, "' is missing");
      continue;
    }
    require(type == usual_type(port.role, arithmetic_) || (port.role == Role::kPositions && type == DataType::kFloat),
            "the input '", port.name, "' cannot have ONNX type ", types[i], " with this arithmetic");
    slots_.push_back({&port, static_cast<int>(i), type});
  }
  input_count_ = static_cast<int>(slots_.size());
  for (const Port& port : spec_.outputs) {
    slots_.push_back({&port, output_count(), usual_type(port.role, arithmetic_)});
  }
  operator_ = spec_.create(attributes_);
}

std::vector<const char*> Layer::attribute_names(const OperatorSpec& spec) {
  std::vector<const char*> names = {"version", "arithmetic", "input_types"};
  names.insert(names.end(), spec.attributes.begin(), spec.attributes.end());
  return names;
}

Layout Layer::preferred_layout(int position, int rank) const {
  const Slot& slot = slots_.at(position);
  const bool image_or_volume = is_map(*slot.port) && (rank == 4 || rank == 5);
  return image_or_volume && size_of(slot.type) == 2 ? Layout::kChannelsLast : Layout::kLinear;
}

Call Layer::bind(const std::vector<Tensor>& tensors) const {
  Call call{arithmetic_};
  for (int position = 0; position < static_cast<int>(tensors.size()); ++position) {
    const Slot& slot = slots_.at(position);
    Tensor& tensor = (position < input_count_ ? call.inputs : call.outputs).at(slot.index);
    tensor = tensors[position];
    tensor.name = slot.port->name;
    tensor.type = slot.type;
    require_within_limits(tensor);
  }
  return call;
}

std::vector<Shape> Layer::output_shapes(const std::vector<Tensor>& inputs) const {
  require(static_cast<int>(inputs.size()) == input_count_, "got ", inputs.size(), " inputs instead of ", input_count_);
  const Call call = bind(inputs);
  for (const Tensor& input : call.inputs) {
    for (int axis = 0; axis < input.shape.rank(); ++axis) {
      require(!input.shape[axis].known() || input.size(axis) >= 0, input.name, " has the impossible shape ",
              input.shape);
    }
  }
  return operator_->output_shapes(call.inputs);
}

Call Layer::checked_call(const std::vector<Tensor>& tensors) const {
  require(tensors.size() == slots_.size(), "got ", tensors.size(), " tensors instead of ", slots_.size());
  for (size_t position = 0; position < tensors.size(); ++position) {
    const Tensor& tensor = tensors[position];
    const Port& port = *slots_[position].port;
    require(tensor.type == slots_[position].type, port.name, " has another type than the node declares");
    require(tensor.layout == Layout::kLinear || (tensor.layout == Layout::kChannelsLast && is_map(port)), port.name,
            " has a layout that the operator does not take");
    for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
      require(tensor.size(axis) >= 0, port.name, " has the impossible shape ", tensor.shape);
    }
  }
  Call call = bind(tensors);
  const std::vector<Shape> shapes = operator_->output_shapes(call.inputs);
  for (size_t i = 0; i < shapes.size(); ++i) call.outputs[i].require_shape(shapes[i]);
  return call;
}

void Layer::check(const std::vector<Tensor>& tensors) const { checked_call(tensors); }

size_t Layer::workspace_bytes(const std::vector<Tensor>& tensors) const {
  require(tensors.size() == slots_.size(), "got ", tensors.size(), " tensors instead of ", slots_.size());
  return operator_->workspace_bytes(bind(tensors));
}

void Layer::launch(const std::vector<Tensor>& tensors, void* workspace, cudaStream_t stream, Tactic tactic) const {
  Call call = checked_call(tensors);
  const auto empty = [](const Tensor& tensor) { return tensor.volume() == 0; };
  if (std::all_of(tensors.begin() + input_count_, tensors.end(), empty)) return;

  const auto aligned = [](const void* data) { return data != nullptr && reinterpret_cast<uintptr_t>(data) % 16 == 0; };
  for (size_t position = 0; position < tensors.size(); ++position) {
    require(empty(tensors[position]) || aligned(tensors[position].data), slots_[position].port->name,
            " must have an address that is a multiple of 16");
  }
  call.workspace = workspace;
  call.workspace_bytes = operator_->workspace_bytes(call);
  require(call.workspace_bytes == 0 || aligned(workspace),
          "the workspace must have an address that is a multiple of 16");
  call.stream = stream;
  call.tactic = tactic;
  operator_->launch(call);
}

}  // namespace trtconv
