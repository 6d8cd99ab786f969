#pragma once

// SIGTERM and SIGINT, for a program that winds down by itself. A second signal ends the process at once.
namespace stoker::cli::stop_request {

// Comes first. A signal then ends the process at once, with status 0, since nothing can be lost in start-up.
void exit_on_signal();

// From now on a signal ends `wait`.
void defer_signal();

void wait();

// Ends `wait` as a signal would. Safe from any thread.
void raise();

}  // namespace stoker::cli::stop_request
