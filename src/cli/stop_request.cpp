#include "cli/stop_request.h"

#include <csignal>
#include <cstdlib>

#include <semaphore.h>

namespace stoker::cli::stop_request {
namespace {

// Posting to a POSIX semaphore is among the few things that a signal handler may do.
sem_t requested;

void handle_both(void (*handler)(int)) {
  std::signal(SIGTERM, handler);
  std::signal(SIGINT, handler);
}

}  // namespace

void exit_on_signal() {
  sem_init(&requested, 0, 0);
  handle_both([](int) { std::_Exit(0); });
}

void defer_signal() {
  handle_both([](int) {
    handle_both([](int signal) { std::_Exit(128 + signal); });
    sem_post(&requested);
  });
}

void wait() {
  while (sem_wait(&requested) != 0) continue;
}

void raise() { sem_post(&requested); }

}  // namespace stoker::cli::stop_request
