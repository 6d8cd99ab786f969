#include "cli/command.h"

#include <algorithm>
#include <string_view>
#include <vector>

namespace stoker::cli {
namespace {

// Built on first use, since registrations run before main in no fixed order.
std::vector<RegisteredCommand>& registry() {
  static std::vector<RegisteredCommand> commands;
  return commands;
}

}  // namespace

void register_command(const RegisteredCommand& command) {
  const auto name = [](const RegisteredCommand& entry) { return std::string_view(entry.info.name); };
  registry().insert(std::ranges::upper_bound(registry(), name(command), {}, name), command);
}

std::span<const RegisteredCommand> registered_commands() { return registry(); }

}  // namespace stoker::cli
