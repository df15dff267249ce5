// libFuzzer targets, one for each parser; FUSEL_FUZZ_TARGET names the one to run. Anything but a
// result or a one-line fusel::Error is a finding.

#include <fusel/fusel.h>
#include <fusel/nn/models/spec.h>

#include <unistd.h>

#include <fstream>

namespace {

using namespace fusel;
namespace fs = std::filesystem;

struct Scratch {
  fs::path folder = fs::temp_directory_path() / ("fusel-fuzz-" + std::to_string(getpid()));

  Scratch() { fs::create_directories(folder); }
  ~Scratch() { fs::remove_all(folder); }
};

void run(std::string_view target, std::string_view bytes) {
  static const Scratch scratch;
  const auto file = [&](const char* name) {
    std::ofstream(scratch.folder / name, std::ios::binary) << bytes;
    return scratch.folder / name;
  };
  if (target == "safetensors" || target == "index") {
    for (const auto& [name, x] :
         load_safetensors(file(target == "index" ? "index.json" : "file")).tensors) {
      if (x.defined()) x.to_vector<double>();
    }
  } else if (target == "tokens") {
    data::TokenFile(file("file")).require_below(60000);
  } else if (target == "cache") {
    const data::TeacherCache cache(file("shard-00000.safetensors").parent_path());
    for (std::int64_t i = 0; i < cache.size(); ++i) cache.read(i);
  } else if (target == "lines") {
    data::read_logprob_lines(file("file"), [](const data::CachedSequence&) {});
  } else if (target == "config") {
    nn::read_spec(nn::read_spec(bytes).complete.dump());
  } else {
    throw std::invalid_argument(
        "FUSEL_FUZZ_TARGET is safetensors, index, tokens, cache, lines or config");
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  const char* target = std::getenv("FUSEL_FUZZ_TARGET");
  try {
    run(target != nullptr ? target : "", {data, size});
  } catch (const Error& error) {
    if (std::string_view(error.what()).find('\n') != std::string_view::npos) throw;
  }
  return 0;
}
