#pragma once

#include <cstdint>
#include <string>

#include "base/error.h"
#include "plan/report.h"

// Stops a load that would drive the machine into swap or the out-of-memory killer.
namespace stoker {

constexpr int kExitRefused = 78;  // EX_CONFIG: starting again will not help.

// The program ends with kExitRefused.
class LoadRefused : public Error {
 public:
  using Error::Error;
};

constexpr uint64_t warning_level(uint64_t ram_bytes) { return ram_bytes / 10 * 8; }
constexpr uint64_t refusal_level(uint64_t ram_bytes) { return ram_bytes / 10 * 9; }

struct LoadGuard {
  bool enforced = true;
  std::string doubt;    // Why nothing may be refused, as a sentence; empty if the lower bound is sure.
  std::string way_out;  // A sentence that names the safer settings.
};

// Adds a warning or a refusal to the report, if its RAM calls for one.
void guard_ram(const LoadGuard& guard, MemoryReport& report);

// Throws LoadRefused with the notes that refuse, if there are any.
void throw_if_refused(const MemoryReport& report);

// Logs all that does not refuse.
void log_report(const MemoryReport& report);

}  // namespace stoker
