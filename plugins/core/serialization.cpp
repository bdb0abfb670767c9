#include "core/serialization.h"

#include <cstring>

namespace trtconv {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "blobs are little-endian");

constexpr std::string_view kMagic = "TCNV";
constexpr uint32_t kBlobVersion = 1;

// FNV-1a.
uint32_t checksum(std::string_view bytes) {
  uint32_t hash = 2166136261u;
  for (unsigned char byte : bytes) hash = (hash ^ byte) * 16777619u;
  return hash;
}

void write_word(std::string& out, uint32_t word) { out.append(reinterpret_cast<const char*>(&word), sizeof word); }

template <class Sequence>
void write_sequence(std::string& out, const Sequence& items) {
  write_word(out, static_cast<uint32_t>(items.size()));
  if (!items.empty()) out.append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof items[0]);
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }
  std::string_view take(size_t count) {
    require(count <= rest_.size(), "the stored plugin is cut short. Build the engine again");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  uint32_t word() {
    uint32_t value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  template <class Sequence>
  Sequence sequence() {
    const size_t count = word();
    const std::string_view bytes = take(count * sizeof(typename Sequence::value_type));
    Sequence items(count, {});
    if (count != 0) std::memcpy(items.data(), bytes.data(), bytes.size());
    return items;
  }

 private:
  std::string_view rest_;
};

Attributes::Value read_value(Reader& reader) {
  switch (const uint32_t kind = reader.word()) {
    case 0: return reader.sequence<Attributes::Ints>();
    case 1: return reader.sequence<Attributes::Floats>();
    case 2: return reader.sequence<std::string>();
    default: fail("the stored plugin has an attribute of the unknown kind ", kind);
  }
}

}  // namespace

std::string serialize(const Layer& layer) {
  std::string body;
  write_sequence(body, std::string_view(layer.spec().name));
  for (const auto& [name, value] : layer.attributes().all()) {
    write_sequence(body, name);
    write_word(body, static_cast<uint32_t>(value.index()));
    std::visit([&](const auto& items) { write_sequence(body, items); }, value);
  }
  std::string blob(kMagic);
  write_word(blob, kBlobVersion);
  write_word(blob, checksum(body));
  write_sequence(blob, body);
  return blob;
}

std::shared_ptr<const Layer> deserialize(std::string_view operator_name, std::string_view blob) {
  Reader header(blob);
  require(header.take(kMagic.size()) == kMagic, "the stored plugin was not written by trtconv");
  const uint32_t version = header.word();
  require(version >= 1 && version <= kBlobVersion, "the stored plugin has format version ", version,
          ", and this trtconv reads up to ", kBlobVersion, ". Upgrade trtconv");
  const uint32_t expected_checksum = header.word();
  Reader body(header.take(header.word()));
  require(checksum(body.rest()) == expected_checksum, "the stored plugin is damaged. Build the engine again");

  const auto stored_name = body.sequence<std::string>();
  require(stored_name == operator_name, "the stored plugin is a ", stored_name, ", not a ", operator_name);
  Attributes attributes;
  while (!body.rest().empty()) {
    const auto name = body.sequence<std::string>();
    attributes.set(name, read_value(body));
  }
  return std::make_shared<const Layer>(operator_name, std::move(attributes));
}

}  // namespace trtconv
