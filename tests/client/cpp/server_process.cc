#include "tests/client/cpp/server_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/log/check.h"

namespace kernelwire::client {
namespace {

std::string FindServer() {
  const std::filesystem::path beside =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("kernelwire-server");
  return exists(beside) ? beside : beside.filename();
}

}  // namespace

ServerProcess::ServerProcess(const std::string& address, std::vector<std::string> flags) {
  const std::string program = FindServer();
  flags.insert(flags.begin(),
               {program, "--listen=" + address, "--device=cpu", "--lease_grace_seconds=0"});
  std::vector<char*> argv;
  for (std::string& word : flags) argv.push_back(word.data());
  argv.push_back(nullptr);
  std::array<int, 2> pipe_ends = {};
  PCHECK(pipe2(pipe_ends.data(), O_CLOEXEC) == 0);
  const auto [from_server, to_us] = pipe_ends;

  pid_ = fork();
  PCHECK(pid_ >= 0);
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // A test that crashes leaves no server behind.
    dup2(to_us, STDOUT_FILENO);
    execvp(program.c_str(), argv.data());
    _exit(127);
  }
  close(to_us);
  std::string line;
  for (char byte = 0; read(from_server, &byte, 1) == 1 && byte != '\n';) line += byte;
  close(from_server);

  constexpr std::string_view kReady = "listening on ";
  CHECK(line.starts_with(kReady)) << program << " did not start";
  address_ = line.substr(kReady.size());
}

void ServerProcess::Freeze() const {
  kill(pid_, SIGSTOP);
  waitpid(pid_, nullptr, WUNTRACED);
}

void ServerProcess::Thaw() const { kill(pid_, SIGCONT); }

ServerProcess::~ServerProcess() {
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

}  // namespace kernelwire::client
