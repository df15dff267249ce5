#include "checkpoint.h"
#include "output_folder.h"

#include <cmath>

namespace distill {
namespace {

/// A run in 16 bits has each weight more exactly in the optimizer's master.
StateDict weights_for(DType dtype, const Checkpoint& checkpoint) {
  StateDict weights = checkpoint.model;
  for (auto& [name, x] : weights) {
    const auto master = checkpoint.optimizer.find(name + ".master");
    if (x.defined() && x.dtype() != dtype && master != checkpoint.optimizer.end())
      x = master->second;
  }
  return weights;
}

}  // namespace

void export_model(const Settings& s) {
  const fs::path path =
      fs::is_directory(s.run) ? fs::path(s.run) / checkpoint_name : fs::path(s.run);
  // It takes no lock on the run, which may be going on: a checkpoint is replaced whole.
  const Checkpoint checkpoint = Checkpoint::load(path);
  if (checkpoint.model.empty() || !checkpoint.model.begin()->second.defined())
    fail("{}: it has no weights", path.native());
  Tokenizer tokenizer{path, checkpoint.files};
  if (Tokenizer named = named_tokenizer(s, nn::read_spec(checkpoint.recipe.config).vocab_size);
      named.exists()) {
    require_same_ids(tokenizer, named, s);
    named.add_stop_ids(tokenizer.stop_ids());
    tokenizer = std::move(named);
  }

  OutputFolder folder(s.out, s);
  if (folder.has(checkpoint_name) || folder.has("log.jsonl"))
    fail("{}: this folder holds a run; choose another --out", s.out);
  if (!fs::is_empty(folder.path()) && !folder.has_manifest() && !s.overwrite)
    fail("{}: the folder is not empty; pass --overwrite", s.out);
  const DType dtype =
      s.flags.is_given(s.dtype) ? s.dtype : checkpoint.model.begin()->second.dtype();
  const auto model = at_place(path, [&] {
    return nn::Decoder::from_state_dict(checkpoint.recipe.config, weights_for(dtype, checkpoint),
                                        dtype);
  });
  for (const auto& [name, x] : model->state_dict()) {
    if (!std::isfinite(sum(x * 0).item<double>()))
      fail("{}: {} is not finite in {}", path.native(), name, to_string(dtype));
  }
  model->set_tokenizer(tokenizer);
  folder.require_room_for(model->tokenizer().files, false);
  folder.save_model(*model, s.overwrite);
  folder.warn_if_it_has_no_tokenizer();
  fmt::print("{}: the student after {} steps\n", s.out, checkpoint.step);
}

}  // namespace distill
