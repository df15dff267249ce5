// Path::logits. Both sides are in memory already, so one launch reads each row once and writes its
// gradient. The kernel itself passes over skipped rows, so the host never waits.

#include <fusel/losses/detail/pass.h>

namespace fusel::losses {

void run_logits(Pass& pass) {
  pass.row_loss({.order = nullptr, .first = 0, .count = pass.problem.rows});
}

}  // namespace fusel::losses
