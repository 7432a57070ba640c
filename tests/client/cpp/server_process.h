#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace kernelwire::client {

// A kernelwire-server on the CPU device: the one beside this program, or else the one on PATH.
class ServerProcess {
 public:
  // Returns once it listens.
  explicit ServerProcess(const std::string& address = "127.0.0.1:0",
                         std::vector<std::string> flags = {});
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;
  // Kills it, as a crash would.
  ~ServerProcess();

  const std::string& address() const { return address_; }

  // Stops it, so that it keeps its connections and answers nothing.
  void Freeze() const;
  void Thaw() const;

 private:
  pid_t pid_ = 0;
  std::string address_;
};

}  // namespace kernelwire::client
