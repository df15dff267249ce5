#include <fusel/train/detail/common.h>
#include <fusel/train/detail/signals.h>

#include <fstream>

namespace fusel::training {
namespace {

using namespace std::chrono_literals;
using TimePoint = std::chrono::steady_clock::time_point;

std::atomic<bool> requested = false;
std::atomic<TimePoint> first_ctrl_c{}, signalled_by_parent{};

struct sigaction handle(int signal, void (*handler)(int, siginfo_t*, void*)) {
  struct sigaction action{}, earlier{};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(signal, &action, &earlier);
  return earlier;
}

void request_stop(int signal, siginfo_t* sent, void* /*context*/) {
  requested = true;
  const TimePoint now = std::chrono::steady_clock::now();
  if (TimePoint first{}; signal == SIGINT && !first_ctrl_c.compare_exchange_strong(first, now)) {
    // `timeout` and the like send one signal twice, faster than a hand can.
    if (now - first < 100ms) return;
    std::signal(SIGINT, SIG_DFL);
    std::raise(SIGINT);
  }
  // A launcher passes the user's signals on, and lets the ranks live.
  if (TimePoint first{}; sent->si_pid == getppid() && signal != SIGUSR1 && signal != SIGUSR2)
    signalled_by_parent.compare_exchange_strong(first, now);
}

/// The fault lies in a plain read of memory, so no lock of the C library is held.
void name_the_file(int /*signal*/, siginfo_t* sent, void* /*context*/) {
  const auto address = reinterpret_cast<std::uintptr_t>(sent->si_addr);
  std::ifstream maps("/proc/self/maps");
  std::string path = "an input";
  for (std::string line; std::getline(maps, line);) {
    char* dash = nullptr;
    if (std::strtoull(line.c_str(), &dash, 16) <= address &&
        address < std::strtoull(dash + 1, nullptr, 16) && line.find('/') != line.npos)
      path = line.substr(line.find('/'));
  }
  std::fprintf(stderr,
               "%s: %s: this file has changed since it was opened, or its disk has failed\n",
               program_invocation_short_name, path.c_str());
  std::_Exit(1);
}

}  // namespace

void turn_signals_into_errors() {
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGPIPE, SIG_IGN);  // Ctrl-C also ends a `tee`, and the checkpoint is yet to come.
  handle(SIGBUS, name_the_file);
}

StopRequest::StopRequest() {
  requested = false;
  first_ctrl_c = signalled_by_parent = TimePoint{};
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGHUP})
    earlier_[signal] = handle(signal, request_stop);
  // Under nohup, a run is to go on.
  if (earlier_[SIGHUP].sa_handler == SIG_IGN) std::signal(SIGHUP, SIG_IGN);

  using dist::Launcher;
  const Launcher launcher = dist::Job::from_environment().launcher;
  // RANK and WORLD_SIZE may have been set by hand, and the parent then be a shell.
  const bool under_torchrun = std::getenv("TORCHELASTIC_RUN_ID") != nullptr;
  if (launcher != Launcher::mpirun && !under_torchrun) return;
  holder_ = std::jthread([this, under_torchrun](const std::stop_token& stop) {
    hold_launcher(stop, under_torchrun ? 25s : 500ms);
  });
}

StopRequest::~StopRequest() {
  for (const auto& [signal, action] : earlier_) sigaction(signal, &action, nullptr);
}

bool StopRequest::check() {
  const Clock::time_point now = Clock::now();
  longest_step_ = std::max(longest_step_.load(), now - std::exchange(last_check_, now));
  return requested;
}

void StopRequest::hold_launcher(const std::stop_token& stop, Clock::duration patience) const {
  const auto wait_until = [&](const auto& condition) {
    while (!stop.stop_requested() && !condition()) std::this_thread::sleep_for(20ms);
    return !stop.stop_requested();
  };
  const pid_t launcher = getppid();
  const auto waited = [] {
    const TimePoint since = signalled_by_parent;
    return since == TimePoint{} ? Clock::duration{} : Clock::now() - since;
  };
  if (!wait_until([&] { return waited() > patience; }) || getppid() != launcher) return;
  kill(launcher, SIGSTOP);
  wait_until(
      [&] { return !all_ranks_stop_ && waited() > patience + 2 * longest_step_.load() + 5s; });
  kill(launcher, SIGCONT);
}

}  // namespace fusel::training
