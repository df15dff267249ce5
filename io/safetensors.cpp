// The format: the header's length in 8 bytes, the header in JSON, and then the tensors' bytes.

#include <fusel/io/detail/archive.h>
#include <fusel/io/detail/json.h>
#include <fusel/io/safetensors.h>
#include <fusel/tensor/detail/check.h>
#include <fusel/tensor/detail/impl.h>
#include <fusel/tensor/factories.h>

#define XXH_INLINE_ALL  // Users of the static library then have one library less to link.
#include <xxhash.h>

#include <bit>
#include <cstring>

namespace fusel {
namespace {

static_assert(std::endian::native == std::endian::little);

namespace fs = std::filesystem;

constexpr std::uint64_t most_header_bytes = 100'000'000;
const std::string checksum_key = "fusel_checksum", file_prefix = "fusel_file/",
                  e4m3_name = "F8_E4M3";

struct Extent {
  Int begin, end;
  std::string name;

  auto operator<=>(const Extent&) const = default;
};

Extent extent_of(const std::string& name, const Json& entry, Int available) {
  const Json& offsets = member(entry, "data_offsets");
  if (!offsets.is_array() || offsets.size() != 2)
    fail("data_offsets is {}, not a pair", brief(offsets));
  const Int begin = integer_in(offsets[0], "its offset", 0, INT64_MAX);
  const Int end = integer_in(offsets[1], "its end", begin, INT64_MAX);
  if (end > available) fail("it ends at byte {} of {}: the file is truncated", end, available);
  return {begin, end, name};
}

Tensor tensor_of(const Json& entry, char* bytes, Int size, const MappedFile& file) {
  const Json &type = member(entry, "dtype"), &sizes = member(entry, "shape");
  if (!type.is_string() || !sizes.is_array()) fail("it needs a dtype and a shape");
  const auto* known =
      std::ranges::find(dtype_table, type == e4m3_name ? "BOOL" : type.get<std::string>(),
                        &DTypeTraits::safetensors_name);
  if (known == dtype_table.end()) return {};
  const DType dtype = known->dtype;
  Shape shape;
  for (const Json& n : sizes) shape = shape.appending(integer_in(n, "a size", 0, INT64_MAX));
  if (shape.numel() * size_of(dtype) != size) fail("{} of {} is not {} bytes", shape, dtype, size);

  if (type == "BOOL") return from_vector(std::vector<bool>(bytes, bytes + size), shape);
  if (reinterpret_cast<std::uintptr_t>(bytes) % size_of(dtype) != 0)
    return from_array(bytes, shape.numel(), shape, dtype);
  return from_blob(bytes, shape, dtype, {.owner = file.data});
}

/// The checksum is the hash of a JSON object that has the metadata, and this for each tensor.
Json summary_of(const Json& entry, std::string_view bytes) {
  return {member(entry, "dtype"), member(entry, "shape"), hash_of(bytes)};
}

Archive parse(const MappedFile& file, Verify verify) {
  std::uint64_t length = 0;
  if (file.size < sizeof length) fail("{} bytes are too few for a safetensors file", file.size);
  std::memcpy(&length, file.data.get(), sizeof length);
  if (length > most_header_bytes) {
    fail("the header claims {} bytes, over the limit of 100 MB; is this a safetensors file?",
         length);
  }
  if (length > file.size - 8) fail("the header needs {} bytes: the file is truncated", length);
  const Json header =
      at_place("the header", [&] { return parse_object(file.text().substr(8, length)); });
  char* bytes = file.data.get() + 8 + length;

  Archive content;
  content.stamp = file.stamp;
  for (const auto& item : member(header, "__metadata__").items()) {
    if (!item.value().is_string()) fail("the metadata {} is not a string", brief(item.key()));
    content.metadata[item.key()] = item.value();
  }
  const auto stored = content.metadata.extract(checksum_key);
  const bool hashes = verify == Verify::always || (verify == Verify::if_stored && !stored.empty());
  Json summary{{"__metadata__", content.metadata}};

  std::vector<Extent> extents;
  const auto available = static_cast<Int>(file.size - 8 - length);
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    at_place("tensor " + brief(item.key()),
             [&] { extents.push_back(extent_of(item.key(), item.value(), available)); });
  }
  std::ranges::sort(extents);
  for (const Extent* last = nullptr; const Extent& at : extents) {
    at_place("tensor " + brief(at.name), [&] {
      if (at.begin < at.end && last != nullptr && at.begin < last->end)
        fail("it overlaps {} at byte {}", brief(last->name), at.begin);
      const Tensor tensor = tensor_of(header[at.name], bytes + at.begin, at.end - at.begin, file);
      const std::string_view own(bytes + at.begin, at.end - at.begin);
      if (hashes) summary[at.name] = summary_of(header[at.name], own);
      const bool is_file = at.name.starts_with(file_prefix);
      if (!is_file) content.tensors[at.name] = tensor;
      if (header[at.name]["dtype"] == e4m3_name)
        std::swap(content.tensors[at.name], content.e4m3[at.name]);
      if (verify != Verify::always || header[at.name]["dtype"] != "U8") return;
      (is_file ? content.files[at.name.substr(file_prefix.size())] : content.bytes[at.name]) = own;
    });
    if (at.begin < at.end) last = &at;
  }
  content.checksum = hashes ? hash_of(summary.dump()) : stored.empty() ? "" : stored.mapped();
  if (!stored.empty() && stored.mapped() != content.checksum)
    fail("the file is damaged: its content does not match its {}", checksum_key);
  return content;
}

Safetensors load_file(const fs::path& path) { return load_archive(path, Verify::if_stored); }

Safetensors load_shards(const fs::path& index) {
  const Json listing = read_object(index);
  const Json& places = member(listing, "weight_map");
  if (!places.is_object()) fail("{}: there is no weight_map", index.native());
  Safetensors all;
  std::map<std::string, Safetensors> shards;
  for (const auto& item : places.items()) {
    const std::string name = item.value().is_string() ? item.value() : "";
    if (name.empty() ||
        std::ranges::any_of(name, [](unsigned char c) { return c == '/' || c < ' '; })) {
      fail("{}: the shard {} is not a file in this folder", index.native(), brief(item.value()));
    }
    const fs::path path = index.parent_path() / name;
    if (!shards.contains(name))
      shards[name] = at_place(index.native() + ": a shard", [&] { return load_file(path); });
    Safetensors& shard = shards[name];
    if (!shard.tensors.contains(item.key()))
      fail("{}: it lacks {}, which the index puts there", path.native(), brief(item.key()));
    all.tensors[item.key()] = shard.tensors[item.key()];
    all.e4m3.merge(shard.e4m3);
    all.metadata.merge(shard.metadata);
  }
  return all;
}

Json entry_of(const Tensor& x) {
  return {{"dtype", traits_of(x.dtype()).safetensors_name},
          {"shape", std::vector(x.shape().begin(), x.shape().end())}};
}

std::size_t size_in_bytes(const Tensor& x) { return x.numel() * size_of(x.dtype()); }

/// Contiguous and on the CPU. Callers hold only one such copy at a time.
Tensor on_host(const Tensor& x) {
  return x.device().is_cpu() ? packed(x) : copy_of(x, x.dtype(), Device::cpu());
}

std::string_view bytes_of(const Tensor& host) {
  return {static_cast<const char*>(host.data_ptr()), size_in_bytes(host)};
}

void write(const OutputFile& file, const Safetensors& content, const Files& files,
           bool with_checksum) {
  std::vector<std::pair<std::string, Tensor>> order(content.tensors.begin(), content.tensors.end());
  for (const auto& [name, x] : order) {
    require_defined("save_safetensors", x, name.c_str());
    if (name == "__metadata__" || name.starts_with(file_prefix))
      fail("save_safetensors: no tensor can be called {}", name);
  }
  // The widest dtypes go first, so that every tensor is aligned.
  std::ranges::stable_sort(order, std::greater{},
                           [](const auto& entry) { return size_of(entry.second.dtype()); });
  Json header = Json::object(), summary{{"__metadata__", content.metadata}};
  std::size_t offset = 0;
  const auto place = [&](const std::string& name, const Json& entry, std::size_t size) {
    (header[name] = entry)["data_offsets"] = {offset, offset + size};
    offset += size;
  };
  for (const auto& [name, x] : order) place(name, entry_of(x), size_in_bytes(x));
  for (const auto& [name, bytes] : files)
    place(file_prefix + name, {{"dtype", "U8"}, {"shape", Json::array({bytes.size()})}},
          bytes.size());

  if (!content.metadata.empty()) header["__metadata__"] = content.metadata;
  const auto header_bytes = [&](const std::string& checksum) {
    if (with_checksum) header["__metadata__"][checksum_key] = checksum;
    try {
      std::string text = header.dump();
      const std::uint64_t length = (text.size() + 7) / 8 * 8;
      text.resize(length, ' ');
      return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
    } catch (const Json::type_error&) {
      fail("save_safetensors: a name or the metadata is not UTF-8");
    }
  };
  const auto append = [&](const std::string& name, std::string_view bytes) {
    file.write(bytes);
    if (with_checksum) summary[name] = summary_of(header[name], bytes);
  };
  // The checksum is known only at the end, so the header first gets another of the same length.
  file.write(header_bytes(hash_of(std::string_view())));
  for (const auto& [name, x] : order) append(name, bytes_of(on_host(x)));
  for (const auto& [name, bytes] : files) append(file_prefix + name, bytes);
  if (!with_checksum) return;
  file.rewind();
  file.write(header_bytes(hash_of(summary.dump())));
}

}  // namespace

Archive load_archive(const fs::path& path, Verify verify) {
  const MappedFile file(path);
  return at_place(path, [&] { return parse(file, verify); });
}

void write_archive(const OutputFile& file, const Archive& content) {
  write(file, content, content.files, true);
}

std::string hash_of(std::string_view bytes) {
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

std::string hash_of(const StateDict& tensors) {
  Json summary;
  for (const auto& [name, x] : tensors) {
    if (x.defined()) summary[name] = summary_of(entry_of(x), bytes_of(on_host(x)));
  }
  return hash_of(summary.dump());
}

Safetensors load_safetensors(const fs::path& path) {
  std::error_code absent;
  if (!fs::is_directory(path, absent))
    return path.extension() == ".json" ? load_shards(path) : load_file(path);
  const fs::path single = path / "model.safetensors", index = path / "model.safetensors.index.json";
  return fs::exists(index, absent) && !fs::exists(single, absent) ? load_shards(index)
                                                                  : load_file(single);
}

void save_safetensors(const fs::path& path, const Safetensors& content) {
  OutputFile file(path);
  write(file, content, {}, false);
  file.commit();
}

}  // namespace fusel
