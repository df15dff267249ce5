// What a process makes of each launcher's environment, and when it gives a job up.

#include <fusel/dist/detail/backend.h>
#include <fusel/dist/detail/watchdog.h>

#include "support.h"

namespace fusel::test {
namespace {

using dist::Job, dist::Launcher;

class Launchers : public testing::Test {
 protected:
  void set(std::initializer_list<std::pair<const char*, const char*>> variables) {
    for (const auto& [name, value] : variables) setenv(names_.emplace_back(name), value, 1);
  }
  void TearDown() override {
    for (const char* name : names_) unsetenv(name);
  }
  static auto place() {
    const Job job = Job::from_environment();
    return std::tuple{job.launcher, job.rank, job.size, job.local_rank};
  }
  static std::string address() { return dist::rendezvous(Job::from_environment()); }

 private:
  std::vector<const char*> names_;
};

TEST_F(Launchers, TorchrunComesBeforeMpirunAndThatBeforeSrun) {
  set({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}});  // This is a batch script.
  EXPECT_EQ(place(), std::tuple(Launcher::none, 0, 1, 0));
  set({{"SLURM_PROCID", "5"}, {"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_LOCALID", "1"}});
  EXPECT_EQ(place(), std::tuple(Launcher::srun, 5, 8, 1));
  set({{"OMPI_COMM_WORLD_RANK", "3"},
       {"OMPI_COMM_WORLD_SIZE", "4"},
       {"OMPI_COMM_WORLD_LOCAL_RANK", "2"}});
  EXPECT_EQ(place(), std::tuple(Launcher::mpirun, 3, 4, 2));
  set({{"RANK", "6"}, {"WORLD_SIZE", "7"}, {"LOCAL_RANK", "3"}});
  EXPECT_EQ(place(), std::tuple(Launcher::torchrun, 6, 7, 3));
  EXPECT_TRUE(
      throws([] { dist::Communicator::world(Device::cpu()); }, {"ranks on the CPU need mpirun"}));
  set({{"RANK", "0"}, {"WORLD_SIZE", "1"}});
  EXPECT_EQ(dist::Communicator::world(Device::cpu()).size(), 1);
}

TEST_F(Launchers, ABadNumberIsNamed) {
  for (const char* rank : {"2", "-1", "1x", "99999999999"}) {
    set({{"RANK", rank}, {"WORLD_SIZE", "2"}});
    EXPECT_TRUE(throws([] { place(); }, {"RANK is \"" + std::string(rank) +
                                         "\", but must be a number from 0 to 1"}));
  }
}

TEST_F(Launchers, NcclMeetsBesideTheMasterPort) {
  set({{"RANK", "1"}, {"WORLD_SIZE", "2"}});
  EXPECT_TRUE(throws([] { address(); }, {"set MASTER_ADDR and MASTER_PORT"}));
  set({{"MASTER_ADDR", "node"}, {"MASTER_PORT", "29500"}});
  EXPECT_EQ(address(), "node:30509");
  set({{"MASTER_ADDR", "::1"}});
  EXPECT_EQ(address(), "[::1]:30509");
  set({{"NCCL_COMM_ID", "other:7"}});
  EXPECT_EQ(address(), "other:7");
}

TEST_F(Launchers, NcclStaysOnLoopbackIfAllRanksAreLocal) {
  set({{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_STEP_NODELIST", "gpu"}});
  set({{"SLURM_STEP_TASKS_PER_NODE", "2(x2)"}});
  EXPECT_EQ(address(), "gpu:20000");
  set({{"SLURM_STEP_TASKS_PER_NODE", "4"}});
  EXPECT_EQ(address(), "127.0.0.1:20000");
  set({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "node"}, {"MASTER_PORT", "29500"}});
  set({{"LOCAL_WORLD_SIZE", "1"}});
  EXPECT_EQ(address(), "node:30509");
  set({{"LOCAL_WORLD_SIZE", "2"}});
  EXPECT_EQ(address(), "127.0.0.1:30509");
  set({{"NCCL_SOCKET_IFNAME", "ib0"}});
  EXPECT_EQ(address(), "node:30509");
}

TEST_F(Launchers, NcclMeetsOnSlurmsFirstNodeOrAsksMpi) {
  set({{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}});
  set({{"SLURM_JOB_ID", "67000001"}, {"SLURM_STEP_ID", "2"}});
  for (const auto& [list, first] : {std::pair{"gpu-a", "gpu-a"},
                                    {"a,b", "a"},
                                    {"gpu-[07-09,12],login1", "gpu-07"},
                                    {"gpu[3,5]", "gpu3"},
                                    {"rack[1-2]n[3-4]", "rack1n3"}}) {
    set({{"SLURM_STEP_NODELIST", list}});
    EXPECT_EQ(address(), first + std::string(":20018"));
  }
  set({{"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "2"}});
  set({{"MASTER_ADDR", "node"}, {"MASTER_PORT", "29500"}});
  EXPECT_EQ(address(), "");
}

TEST(WatchdogDeathTest, EndsTheProcessThoughItsOwnLookIsStuck) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto hang = [] { std::this_thread::sleep_for(std::chrono::minutes(1)); };
  const auto stuck_in_the_driver = [&] {
    dist::Watchdog watchdog(3, Device::cpu(), std::chrono::seconds(1));
    watchdog.poll([&] { return hang(), std::string(); });
    watchdog.watch("all_reduce", hang);
  };
  EXPECT_EXIT(stuck_in_the_driver(), testing::ExitedWithCode(1), "rank 3: the GPU's driver");
}

}  // namespace
}  // namespace fusel::test
