#pragma once

#include "commands.h"

#include <nlohmann/json.hpp>

#include <fstream>

namespace distill {

using Json = nlohmann::ordered_json;

/// A training run's folder: its checkpoint, its log, and in the end the model.
class RunFolder {
 public:
  /// Refuses a folder that is in use, or that holds anything unless told to resume or overwrite.
  /// `recipe` is all that decides the weights; a run resumes only with the same.
  RunFolder(const Settings& settings, Json recipe);
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  /// Loads the checkpoint if there is one to resume, opens the log, and returns the steps done.
  Int start(const fusel::nn::Module& model, fusel::nn::Optimizer& optimizer);
  void log(const Json& record);
  void save(Int step, const fusel::nn::Module& model, const fusel::nn::Optimizer& optimizer) const;
  /// Writes the model, with the student's or else the teacher's tokenizer.
  void finish(const fusel::nn::Decoder& model, const Settings& settings) const;

 private:
  Int restore(const fusel::nn::Module& model, fusel::nn::Optimizer& optimizer) const;

  std::filesystem::path folder_, checkpoint_, log_path_;
  bool resume_;
  Json recipe_;
  int lock_;
  std::ofstream log_;
};

}  // namespace distill
