#include <cstdio>
#include <exception>
#include <new>

#include "cli/command_line.h"
#include "device/cuda/cuda.h"
#include "host/instruction_set.h"
#include "plan/load_guard.h"

namespace {

std::string describe_version() {
  return fmt::format("stoker {}\nCommit: {}\nCPU: {}\nCUDA: {}", STOKER_VERSION, STOKER_COMMIT,
                     display_name(stoker::best_instruction_set()), stoker::why_no_cuda().value_or("ready"));
}

int report(const char* message, int exit_status) {
  std::fprintf(stderr, "error: %s\n", message);
  return exit_status;
}

}  // namespace

int main(int argc, char** argv) {
  using namespace stoker::cli;
  try {
    const auto command = parse_command_line(argc, argv, describe_version);
    return command ? command->run() : 0;
  } catch (const UsageError& error) {
    return report(error.what(), kExitUsage);
  } catch (const stoker::LoadRefused& error) {
    return report(error.what(), stoker::kExitRefused);
  } catch (const std::bad_alloc&) {
    return report("Out of memory.", kExitFailure);
  } catch (const std::exception& error) {
    return report(error.what(), kExitFailure);
  }
}
