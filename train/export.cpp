#include <fusel/train/detail/run_folder.h>

namespace fusel::training {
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

Int export_model(const ExportOptions& o) {
  const fs::path path =
      fs::is_directory(o.run) ? fs::path(o.run) / checkpoint_name : fs::path(o.run);
  // It takes no lock on the run, which may be going on: a checkpoint is replaced whole.
  const Checkpoint checkpoint = Checkpoint::load(path);
  if (checkpoint.config.empty() || checkpoint.model.empty() ||
      !checkpoint.model.begin()->second.defined())
    fail("{}: it has no weights of a Decoder", path.native());
  Tokenizer tokenizer{path, checkpoint.files};
  if (Tokenizer named = named_tokenizer(o.tokenizer, nn::read_spec(checkpoint.config).vocab_size,
                                        o.allow_tokenizer_mismatch);
      named.exists()) {
    if (!o.allow_tokenizer_mismatch) require_same_ids(tokenizer, named);
    named.add_stop_ids(tokenizer.stop_ids());
    tokenizer = std::move(named);
  }

  ModelFolder folder(o.out, {o.run, o.tokenizer});
  if (folder.has(checkpoint_name) || folder.has("log.jsonl"))
    fail("{}: this folder holds a run; choose another --out", o.out);
  if (!fs::is_empty(folder.path()) && !folder.has_manifest() && !o.overwrite)
    fail("{}: the folder is not empty; pass --overwrite", o.out);
  const DType dtype = o.dtype.value_or(checkpoint.model.begin()->second.dtype());
  const auto model = at_place(path, [&] {
    return nn::Decoder::from_state_dict(checkpoint.config, weights_for(dtype, checkpoint), dtype);
  });
  for (const auto& [name, x] : model->state_dict()) {
    if (!is_finite(x)) fail("{}: {} is not finite in {}", path.native(), name, to_string(dtype));
  }
  model->set_tokenizer(tokenizer);
  folder.require_room_for(model->tokenizer().files, false);
  folder.save_model({*model, folder.path()}, o.overwrite);
  folder.warn_if_it_has_no_tokenizer();
  return checkpoint.step;
}

}  // namespace fusel::training
