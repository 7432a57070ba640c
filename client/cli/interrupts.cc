#include "client/cli/interrupts.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "client/cpp/internal/lease.h"

namespace kernelwire::cli {
namespace {

enum class State { kRunning, kDeferring, kEnding };

// A signal handler can reach only globals.
std::atomic<State> state = State::kRunning;
std::atomic<int> caught_signal = 0;
sem_t caught;

void Catch(int signal) {
  caught_signal = signal;
  State expected = State::kRunning;
  if (state.compare_exchange_strong(expected, State::kEnding)) sem_post(&caught);
}

void EndWhenCaught() {
  while (sem_wait(&caught) != 0) {
  }
  client::Lease::CloseAll();
  std::raise(caught_signal);  // So that a shell sees how the command ended.
}

}  // namespace

void HandleInterrupts() {
  sem_init(&caught, /*pshared=*/0, /*value=*/0);
  std::thread(EndWhenCaught).detach();
  const bool is_under_nohup = std::signal(SIGHUP, SIG_IGN) == SIG_IGN;

  struct sigaction action = {};
  action.sa_handler = Catch;
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  if (!is_under_nohup) sigaction(SIGHUP, &action, nullptr);
}

void DeferInterrupts() {
  State expected = State::kRunning;
  state.compare_exchange_strong(expected, State::kDeferring);
  while (state == State::kEnding) pause();
}

bool WasInterrupted() { return caught_signal != 0; }

}  // namespace kernelwire::cli
