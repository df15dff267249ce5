#pragma once

namespace fusel {

/// Whether ops on this thread record their history.
bool is_grad_enabled();

/// Sets is_grad_enabled() for this thread and scope.
class GradMode {
 public:
  explicit GradMode(bool enabled);
  ~GradMode();
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;

 private:
  bool previous_;
};

/// A scope in which ops record nothing, save nothing and do no gradient work.
class NoGrad : public GradMode {
 public:
  NoGrad() : GradMode(false) {}
};

}  // namespace fusel
