#include "checkpoint.h"
#include "output_folder.h"

namespace distill {

void export_model(const Settings& s) {
  const fs::path path =
      fs::is_directory(s.run) ? fs::path(s.run) / checkpoint_name : fs::path(s.run);
  // It takes no lock on the run, which may be going on: a checkpoint is replaced whole.
  const Checkpoint checkpoint = Checkpoint::load(path);
  if (checkpoint.model.empty() || !checkpoint.model.begin()->second.defined())
    fail("{}: it has no weights", path.native());
  Files files = checkpoint.files;
  if (!s.tokenizer.empty()) {
    const nn::ModelSpec student = nn::read_spec(checkpoint.student_config());
    const Tokenizer kept{path, files}, named = Tokenizer::named(s, student.vocab_size);
    require_same_ids(kept, named, s);
    files = files_for_student(student, kept, named);
  }

  OutputFolder folder(s.out, s);
  if (folder.has(checkpoint_name) || folder.has("log.jsonl"))
    fail("{}: this folder holds a run; choose another --out", s.out);
  if (!fs::is_empty(folder.path()) && !s.overwrite)
    fail("{}: the folder is not empty; pass --overwrite", s.out);
  folder.require_room_for(files, false);
  const auto model = at_place(path, [&] {
    return nn::Decoder::from_state_dict(checkpoint.student_config(), checkpoint.model,
                                        checkpoint.model.begin()->second.dtype());
  });
  folder.save_model(*model, files);
  folder.warn_if_it_has_no_tokenizer();
  fmt::print("{}: the student after {} steps\n", s.out, checkpoint.step);
}

}  // namespace distill
