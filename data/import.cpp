#include <fusel/data/detail/logprob_line.h>
#include <fusel/data/import.h>
#include <fusel/io/detail/file.h>
#include <fusel/tensor/factories.h>

#include <algorithm>
#include <cmath>

namespace fusel::data {
namespace {

constexpr std::size_t most_line_bytes = std::size_t{1} << 31;
constexpr Int most_slots = Int{1} << 28;
/// Log-probabilities that were rounded to 16 bits or to two decimals may sum to a little over 1.
constexpr double most_mass = 1.05;

/// Appends a part, so that `whole` has an entry for each of its tokens.
void append(Scored& whole, Scored part) {
  if (part.entries.size() > part.tokens.size())
    fail("there are {} entries for {} tokens", part.entries.size(), part.tokens.size());
  whole.tokens.insert(whole.tokens.end(), part.tokens.begin(), part.tokens.end());
  whole.entries.resize(whole.tokens.size() - part.entries.size());
  std::ranges::move(part.entries, std::back_inserter(whole.entries));
}

/// An entry describes its own token, and a cache's row the next one, so each moves back by one.
CachedSequence to_rows(Scored whole) {
  const Int length = std::ssize(whole.tokens);
  Int k = 0;
  for (const Entry& entry : whole.entries) k = std::max(k, std::ssize(entry));
  if (length * k > most_slots) fail("{} tokens of {} ids are over the limit of 2^28", length, k);
  std::vector<std::int32_t> ids(length * k, -1);
  std::vector<float> logprobs(length * k, -std::numeric_limits<float>::infinity());
  for (Int token = 1; token < length; ++token) {
    std::ranges::stable_sort(whole.entries[token], std::greater{}, &Slot::logprob);
    double mass = 0;
    for (Int at = (token - 1) * k; const Slot& slot : whole.entries[token]) {
      ids[at] = slot.id;
      logprobs[at++] = slot.logprob;
      mass += std::exp(slot.logprob);
    }
    if (mass > most_mass) {
      fail("the probabilities for token {} sum to {:.3g}, so these are not log-probabilities",
           token, mass);
    }
  }
  return {from_vector(whole.tokens), from_vector(ids, {length, k}),
          from_vector(logprobs, {length, k})};
}

/// The one temperature of all the entries that a sample has left.
std::optional<double> temperature_of(const Sample& sample, const ImportOptions& options) {
  if (sample.generated.taught() == 0)
    return sample.prompt.taught() > 0 ? std::optional(1.0) : std::nullopt;
  const auto generated =
      options.generated_temperature ? options.generated_temperature : sample.temperature;
  if (sample.prompt.taught() > 0 && generated && *generated != 1) {
    fail(
        "the prompt is scored at temperature 1 and the generated tokens at {}, and a cache has "
        "only one temperature",
        *generated);
  }
  return generated;
}

void read_line(std::string_view line, const std::function<void(const CachedSequence&)>& take,
               const ImportOptions& options, ImportSummary& summary) {
  if (line.size() > most_line_bytes) fail("the line is over the limit of 2 GiB");
  std::vector<std::int32_t> previous_prompt;
  for (Sample& sample : read_samples(parse_line(line), options.keep_generated)) {
    // The choices of one request share their prompt, which should be taught once.
    const bool scored = sample.prompt.taught() > 0;
    const bool repeated =
        std::exchange(previous_prompt, sample.prompt.tokens) == sample.prompt.tokens;
    if (repeated) sample.prompt.entries.clear();
    if (scored && !options.keep_generated)
      summary.left_out_rows += std::exchange(sample.generated, {}).taught();
    if (sample.generated.entries.empty()) sample.generated = {};
    if (repeated && sample.generated.tokens.empty()) continue;

    summary.prompt_rows += sample.prompt.taught();
    summary.generated_rows += sample.generated.taught();
    if (sample.renormalized) summary.renormalized_rows += sample.generated.taught();
    const std::optional<double> temperature = temperature_of(sample, options);
    Scored whole;
    append(whole, std::move(sample.prompt));
    append(whole, std::move(sample.generated));
    CachedSequence sequence = to_rows(std::move(whole));
    sequence.temperature = temperature;
    take(sequence);
  }
}

}  // namespace

ImportSummary read_logprob_lines(const std::filesystem::path& path,
                                 const std::function<void(const CachedSequence&)>& take,
                                 const ImportOptions& options) {
  ImportSummary summary;
  const MappedFile file(path);
  bool any = false;
  std::string_view rest = file.text();
  for (Int number = 1; !rest.empty(); ++number) {
    file.stamp.require_unchanged();
    const std::string_view line =
        rest.substr(0, rest.substr(0, most_line_bytes + 1).find_first_of("\r\n"));
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<std::size_t>(rest.size(), 1));
    if (line.find_first_not_of(" \t\r\xef\xbb\xbf") == std::string_view::npos) continue;
    at_place(fmt::format("{}:{}", path.native(), number),
             [&] { read_line(line, take, options, summary); });
    any = true;
  }
  file.stamp.require_unchanged();
  if (!any) fail("{}: the file is empty", path.native());
  return summary;
}

}  // namespace fusel::data
