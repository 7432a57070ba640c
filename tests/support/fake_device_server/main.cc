// kernelwire-server on a fake device, which it has to poll as it does a GPU. The device takes its
// orders from stdin, and echoes each once it is carried out:
//
//   flow         Work runs as it comes. This is how the device starts.
//   hold         Work that comes from now on does not finish.
//   finish N     Runs the work that is Nth oldest among the held, from 0.
//   started N    Only waits until that work has come.
//   fail N       Reports a fatal error for it instead.
//   capacity N   The device has room for N bytes more.

#include <poll.h>
#include <unistd.h>

#include <cstdint>
#include <iostream>
#include <optional>
#include <sstream>
#include <stop_token>
#include <string>
#include <thread>
#include <utility>

#include "absl/log/check.h"
#include "server/app/serve.h"
#include "tests/support/fake_device.h"

namespace kernelwire {
namespace {

std::optional<std::string> ReadOrder(int timeout_ms) {
  pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
  if (poll(&input, 1, timeout_ms) <= 0) return std::nullopt;
  std::string line;
  for (char next = 0; read(STDIN_FILENO, &next, 1) == 1; line += next) {
    if (next == '\n') return line;
  }
  return std::nullopt;
}

void Drive(const std::stop_token& stop, FakeDevice* device) {
  bool flows = true;
  while (!stop.stop_requested()) {
    const bool has_work = flows && device->running() > 0;
    if (has_work) device->Finish();
    const std::optional<std::string> line = ReadOrder(has_work ? 0 : 1);
    if (!line) continue;

    std::string order;
    int64_t number = 0;
    std::istringstream(*line) >> order >> number;
    if (order == "finish") {
      device->Finish(number);
    } else if (order == "fail") {
      device->Finish(number, absl::UnavailableError("an illegal memory access was encountered"));
    } else if (order == "started") {
      while (std::cmp_less_equal(device->running(), number)) std::this_thread::yield();
    } else if (order == "capacity") {
      device->set_capacity_bytes(device->allocated_bytes() + number);
    } else {
      CHECK(order == "flow" || order == "hold") << *line;
      flows = order == "flow";
    }
    std::cout << "device: " + *line + "\n" << std::flush;
  }
}

}  // namespace
}  // namespace kernelwire

int main(int argc, char** argv) {
  kernelwire::FakeDevice device(/*is_polled=*/true);
  const std::jthread driver(kernelwire::Drive, &device);
  return kernelwire::Serve(argc, argv, &device);
}
