#pragma once

#include <memory>
#include <string>

#include "cli/command.h"

namespace stoker::cli {

// The registered command that the arguments name, with its settings taken from flags, else from its config
// file, else from the environment. Null if help or the version was asked for and has been printed.
// Throws UsageError.
std::unique_ptr<Command> parse_command_line(int argc, char** argv, std::string (*describe_version)());

}  // namespace stoker::cli
