#include <fusel/train/detail/upgrade.h>

namespace fusel::training {
namespace {

/// Version 1 numbers the optimizer's state in the order of the model's parameters.
void name_the_state(Checkpoint& old) {
  StateDict named;
  const auto model = nn::Decoder::from_state_dict(old.config, old.model);
  for (Int number = 0; const auto& [name, p] : model->named_parameters()) {
    for (const char* kind : {".steps", ".moment1", ".moment2", ".master"}) {
      if (auto found = old.optimizer.extract(std::to_string(number) + kind))
        named[name + kind] = found.mapped();
    }
    ++number;
  }
  old.optimizer.merge(named);
}

}  // namespace

// The old recipe is one flat object, without paths, and without the flags that were not used.
void upgrade(Checkpoint& old, int version) {
  Json flags = at_place("its recipe", [&] { return parse_object(old.recipe); });
  if (!member(flags, "student config").is_string()) fail("its recipe has no student config");
  old.config = flags["student config"];
  const nn::ModelSpec student = at_place("its recipe", [&] { return nn::read_spec(old.config); });
  if (version == 1) name_the_state(old);

  for (const char* input : {"--student", "--teacher", "--tokens or --cache"}) {
    const std::string hash = flags[input].is_string() ? flags[input] : Json(unknown_hash);
    old.hashes[input] = hash.empty() || version > 1 ? hash : unknown_hash;
    flags.erase(input);
  }
  if (old.hashes["--student"].empty()) old.hashes.erase("--student");  // a config, or none
  const auto count = [&](const char* flag, Int most = INT32_MAX) {
    return integer_in(member(flags, flag), fmt::format("its recipe's {}", flag), 1, most);
  };
  old.steps = count("--steps");
  if (member(flags, "--vocab-size") == 0) flags["--vocab-size"] = student.vocab_size;
  const Int step_rows = count("--batch") * count("--accumulate"),
            trained_ids = count("--vocab-size", student.vocab_size);
  flags.erase("--batch");
  flags.erase("student config");
  Json all{{"--layers", student.layers.size()},
           {"--width", student.hidden_size},
           {"--heads", student.layers[0].attention.num_heads},
           {"--ffn", student.layers[0].mlp.intermediate_size},
           {"--size", nullptr},
           {"--keep-layers", Json::array()},
           {"--freeze", Json::array()},
           {"--hidden-weight", 0},
           {"--on-policy", 0},
           {"--schedule", "cosine"},
           {"--step-tokens", nullptr}};
  all.update(flags);
  old.recipe = Json{{"flags", all}, {"step_rows", step_rows}}.dump();

  // The student kept the ids past --vocab-size, though they were never trained.
  old.config = with_vocabulary(student, trained_ids).given.dump();
  for (StateDict* state : {&old.model, &old.optimizer})
    cut_vocabulary(*state, student, trained_ids);
}

void upgrade(ModelFolder& folder, const nn::Tokenizer& tokenizer) {
  if (folder.has_manifest() || !folder.has(checkpoint_name) || !folder.has("config.json")) return;
  const Checkpoint last = Checkpoint::load(folder.path());
  Json saved = read_object(folder.path() / "config.json"), given = parse_object(last.config);
  if (folder.has("model.safetensors")) {
    StateDict weights = load_safetensors(folder.path() / "model.safetensors").tensors;
    cut_vocabulary(weights, read_config(folder.path()), nn::read_spec(last.config).vocab_size);
    if (hash_of(weights) == hash_of(last.model)) folder.claim("model.safetensors");
  }
  for (const char* key :
       {"dtype", "torch_dtype", "tie_word_embeddings", "architectures", "vocab_size"})
    saved.erase(key), given.erase(key);
  if (saved == given) folder.claim("config.json");
  for (const auto& [name, bytes] : nn::Tokenizer::read(tokenizer.origin).files) {
    if (nn::is_tokenizer_file(name) && folder.has(name) &&
        MappedFile(folder.path() / name).text() == bytes)
      folder.claim(name);
  }
}

std::string version_1_hash(const fs::path& path, std::optional<int> token_bits) {
  std::vector<fs::path> files{path};
  const bool folder = fs::is_directory(path);
  if (folder) {
    files.clear();
    for (const fs::path& file : fs::directory_iterator(path)) {
      if (file.extension() == ".safetensors" || file.filename() == "config.json")
        files.push_back(file);
    }
    std::ranges::sort(files);
  }
  std::uint64_t hash = 0xcbf29ce484222325;  // This is FNV-1a.
  const auto mix = [&](std::uint64_t value) { hash = (hash ^ value) * 0x100000001b3; };
  for (const fs::path& name : files) {
    if (!fs::is_regular_file(name)) continue;
    const MappedFile file(name);
    // The same text, prepared again today, has notes where its header had zeros.
    if (!folder && file.size >= 1024 &&
        file.text().substr(256).starts_with(R"({"format": "fusel-tokens")"))
      std::fill_n(file.data.get() + 256, 768, 0);
    mix(file.size);
    constexpr std::size_t sample = 4096;
    for (std::size_t at = 0; at < file.size; at += std::max(sample, folder ? file.size / 256 : 0)) {
      for (const char byte : file.text().substr(at, sample)) mix(static_cast<unsigned char>(byte));
    }
  }
  if (token_bits && *token_bits > 16)
    mix(*token_bits);  // Bare ids were always read as 16 bits then.
  return fmt::format("{:016x}", hash);
}

}  // namespace fusel::training
