#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <sys/types.h>

#include "base/units.h"

// Other programs, started without a shell. The first argument names the program and is looked up in PATH.
// An exit status is as a shell reports it: 128 plus the number of the signal, if one ended the program.
namespace stoker {

using Arguments = std::vector<std::string>;

// A program in a process group of its own, with no input. The group is killed when this object dies, and the
// program also when the thread that started it does. Used by one thread at a time.
class ChildProcess {
 public:
  // A daemon has a session of its own, and outlives both the terminal and a crash of this process.
  enum class Role { kWorker, kDaemon };

  // Both outputs are appended to `log`. Throws Error if the program cannot be started.
  ChildProcess(const Arguments& arguments, const std::filesystem::path& log, Role role = Role::kWorker);
  // Both outputs go to the file descriptor, which stays the caller's.
  ChildProcess(const Arguments& arguments, int output, Role role = Role::kWorker);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  pid_t id() const { return id_; }  // Also that of the group.

  // The exit status, within milliseconds of the program's end; nothing if it outlasts `timeout`.
  std::optional<int> wait_for(Seconds timeout) const;

  // Sends the group SIGTERM, and SIGKILL once the program has ended or `grace` is over. The exit status.
  int stop(Seconds grace) const;

  void leave_running() { left_running_ = true; }  // For a daemon: it then outlives this object.

 private:
  pid_t id_;
  bool left_running_ = false;
};

struct CapturedRun {
  std::optional<int> exit_status;  // Nothing if it was killed for taking too long or writing too much.
  std::string output;              // Both outputs, up to about 4 MiB.
};

// Throws Error if the program cannot be started.
CapturedRun run_and_capture(const Arguments& arguments, Seconds timeout);

// Turns this process into the program, with the same id, environment and open streams. Throws Error.
[[noreturn]] void replace_process(const Arguments& arguments);

}  // namespace stoker
