#include "batches.h"

#include <fstream>
#include <numeric>
#include <random>

namespace distill {

using namespace fusel;
namespace fs = std::filesystem;

void each_batch(const data::TokenFile& tokens, Int first, Int end, Int vocab,
                const Settings& settings, const std::function<void(const Tensor&)>& f) {
  while (first < end) {
    const Int time = std::min(settings.seq_len, end - first),
              count = std::min(settings.batch, (end - first) / time);
    f(from_vector(tokens.read(first, count * time, vocab), {count, time}).to(settings.device));
    first += count * time;
  }
}

std::string fingerprint(const std::string& path) {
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
  std::uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  const auto mix = [&](std::uint64_t value) { hash = (hash ^ value) * 0x100000001b3; };
  for (const fs::path& file : files) {
    std::error_code unreadable;  // whoever reads the file will say why
    const std::uint64_t size = fs::file_size(file, unreadable);
    if (unreadable) continue;
    mix(size);
    std::ifstream in(file, std::ios::binary);
    std::array<char, 4096> block{};
    for (std::uint64_t at = 0; at < size;
         at += std::max<std::uint64_t>(block.size(), folder ? size / 256 : 0)) {
      in.seekg(static_cast<std::streamoff>(at)).read(block.data(), block.size());
      for (const char byte : std::string_view(block.data(), in.gcount()))
        mix(static_cast<unsigned char>(byte));
    }
  }
  return fmt::format("{:016x}", hash);
}

Batches::Batches(const Settings& settings, Int vocab) : settings_(settings), vocab_(vocab) {
  if (!settings.cache.empty()) {
    list_cached_windows(cache_.emplace(settings.cache));
    if (windows_.empty()) refuse("{}: the cache has no rows to learn from", settings.cache);
    return;
  }
  const data::TokenFile& file = tokens_.emplace(settings.tokens);
  file.require_below(vocab);
  for (Int first = 0; first + 1 < file.size(); first += settings.seq_len) {
    windows_.push_back({0, first, std::min(settings.seq_len, file.size() - 1 - first)});
  }
  if (windows_.empty()) refuse("{}: at least 2 tokens are needed", settings.tokens);
}

void Batches::list_cached_windows(const data::TeacherCache& cache) {
  // With --vocab-size, the loss leaves out a wider teacher's other ids.
  const bool cut = settings_.objective.vocab_size && vocab_ < cache.info().vocab_size;
  cache.require(cut ? cache.info().vocab_size : vocab_, settings_.objective.temperature);
  for (Int sequence = 0; sequence < cache.size(); ++sequence) {
    // Cut from the end, where a response is, so that it keeps as much of its prompt as fits.
    for (Int end = cache.length(sequence) - 1; end > 0; end -= settings_.seq_len) {
      const Tensor ids = cache.read(sequence, end - 1, 1).ids;
      const Int first = std::max<Int>(0, end - settings_.seq_len);
      if (sum(ids >= 0).item<Int>() == 0 &&
          sum(cache.read(sequence, first, end - first).ids >= 0).item<Int>() == 0)
        continue;
      windows_.push_back({sequence, first, end - first});
    }
  }
}

Batches::Window Batches::window(Int number) {
  const Int count = std::ssize(windows_);
  if (pass_ != number / count) {
    pass_ = number / count;
    order_.resize(count);
    std::iota(order_.begin(), order_.end(), 0);
    // Not std::shuffle, whose order differs between standard libraries.
    std::mt19937_64 random(settings_.seed * 1000003 + pass_);
    for (Int i = count - 1; i > 0; --i) std::swap(order_[i], order_[random() % (i + 1)]);
  }
  return windows_[order_[number % count]];
}

Batch Batches::operator[](Int number) {
  // Each has one token more than it has rows: the last row's label.
  std::vector<data::CachedSequence> pieces;
  Int time = 0, k = 0;
  for (Int i = 0; i < settings_.batch; ++i) {
    const Window w = window(number * settings_.batch + i);
    if (cache_) pieces.push_back(cache_->read(w.sequence, w.first, w.rows + 1));
    if (tokens_) pieces.push_back({from_vector(tokens_->read(w.first, w.rows + 1, vocab_))});
    if (const auto last = max(pieces.back().tokens).item<Int>(); last >= vocab_) {
      refuse("{}: sequence {} has token {}, outside the vocabulary of {}", settings_.cache,
             w.sequence, last, vocab_);
    }
    time = std::max(time, w.rows);
    if (cache_) k = std::max(k, pieces.back().ids.size(1));
  }
  const auto padded = [&](Tensor data::CachedSequence::* part, Int ahead, double padding,
                          DType dtype) {
    if (!(pieces[0].*part).defined()) return Tensor{};
    const Shape rows{settings_.batch, time};
    Tensor all = full((pieces[0].*part).dim() == 2 ? rows.appending(k) : rows, padding, dtype);
    for (Int i = 0; i < settings_.batch; ++i) {
      const Tensor own = narrow(pieces[i].*part, 0, ahead, pieces[i].tokens.numel() - 1);
      narrow(narrow(select(all, 0, i), 0, 0, own.size(0)), -1, 0, own.size(-1)).copy_(own);
    }
    return all;
  };
  const auto moved = [&](const Tensor& x) { return x.defined() ? x.to(settings_.device) : x; };
  using Piece = data::CachedSequence;
  Tensor labels = padded(&Piece::tokens, 1, -100, DType::i64);
  std::optional<TopK> teacher;
  if (cache_) {
    const Tensor ids = padded(&Piece::ids, 0, -1, DType::i32);
    labels = where(sum(ids >= 0, -1) > 0, labels, -100);
    teacher = {moved(ids), moved(padded(&Piece::logprobs, 0, 0, DType::f32)), settings_.tail,
               moved(padded(&Piece::tail_logprob, 0, 0, DType::f32))};
  }
  return {moved(padded(&Piece::tokens, 0, 0, DType::i64)), moved(labels), teacher,
          sum(labels >= 0).item<Int>()};
}

}  // namespace distill
