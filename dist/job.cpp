#include <fusel/dist/detail/backend.h>
#include <fusel/tensor/detail/fail.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

namespace fusel::dist {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// A variable that is not set counts as `least`.
int number_in(const char* name, int least, int most = INT32_MAX) {
  const std::string text = variable(name);
  int value = least;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool is_number = text.empty() || (error == std::errc{} && *end == 0);
  if (!is_number || value < least || value > most)
    fail("{} is \"{}\", but must be a number from {} to {}", name, text, least, most);
  return value;
}

/// The first host of a list such as "gpu[07-09,12],login1" or "rack[1-2]n[3-4]".
std::string first_host(const std::string& list) {
  std::string host;
  for (std::size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] != '[') {
      host += list[i];
      continue;
    }
    host += list.substr(i + 1, list.find_first_of(",-]", i) - i - 1);
    i = std::min(list.find(']', i), list.size());
  }
  return host;
}

}  // namespace

Job Job::from_environment() {
  struct Names {
    Launcher launcher;
    const char *rank, *size, *local_rank, *local_size;
  };
  // A batch script has SLURM_NTASKS too, though it is one process. Only srun sets the step's count.
  static constexpr std::array<Names, 3> all{
      {{Launcher::torchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
       {Launcher::mpirun, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
       {Launcher::srun, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
        "SLURM_STEP_TASKS_PER_NODE"}}};
  for (const Names& names : all) {
    if (variable(names.rank).empty() || variable(names.size).empty()) continue;
    const int size = number_in(names.size, 1);
    return {names.launcher, number_in(names.rank, 0, size - 1), size,
            number_in(names.local_rank, 0), variable(names.local_size) == variable(names.size)};
  }
  return {};
}

Device Job::device() const {
  // Slurm may show each rank only its own GPU.
  const int gpus = cuda_device_count();
  return size == 1 || gpus == 0 ? Device::best() : Device::cuda(local_rank % gpus);
}

bool stays_on_loopback(const Job& job) {
  const std::string interface = variable("NCCL_SOCKET_IFNAME");
  return job.is_local && variable("NCCL_COMM_ID").empty() &&
         (interface.empty() || interface == "lo");
}

std::string rendezvous(const Job& job) {
  if (std::string given = variable("NCCL_COMM_ID"); !given.empty()) return given;
  if (job.launcher == Launcher::mpirun) return "";
  const auto at = [&](const std::string& host, Int port) {
    return fmt::format("{}:{}", stays_on_loopback(job) ? "127.0.0.1" : host, port);
  };
  std::string host = variable("MASTER_ADDR");
  if (!host.empty() && !variable("MASTER_PORT").empty()) {
    if (host.find(':') != std::string::npos && host[0] != '[') host = '[' + host + ']';
    // torchrun's own store listens on MASTER_PORT, and a second job's often on the next port.
    constexpr int offset = 1009;
    return at(host, number_in("MASTER_PORT", 1, 65535 - offset) + offset);
  }
  if (job.launcher == Launcher::srun && host.empty())
    host = first_host(variable("SLURM_STEP_NODELIST"));
  if (job.launcher != Launcher::srun || host.empty())
    fail("the ranks have no address at which to meet; set MASTER_ADDR and MASTER_PORT");
  // Jobs and steps that share a node should not share a port.
  const Int step = Int{number_in("SLURM_JOB_ID", 0)} * 16 + number_in("SLURM_STEP_ID", 0);
  return at(host, 20000 + step % 10000);
}

}  // namespace fusel::dist
