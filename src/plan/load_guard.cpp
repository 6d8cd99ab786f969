#include "plan/load_guard.h"

#include <algorithm>

#include "base/log.h"
#include "base/units.h"

namespace stoker {
namespace {

std::string share_of_ram(uint64_t bytes, const MemoryUse& ram) {
  return fmt::format("{} of RAM, {:.0f} % of {}", format_size(bytes),
                     100.0 * bytes / std::max<uint64_t>(ram.capacity_bytes, 1),
                     format_size(ram.capacity_bytes));
}

}  // namespace

void guard_ram(const LoadGuard& guard, MemoryReport& report) {
  const MemoryUse& ram = report.ram;
  if (ram.least_bytes() > refusal_level(ram.capacity_bytes)) {
    const std::string problem = fmt::format("This load needs at least {}, and the limit is 90 %. {}",
                                            share_of_ram(ram.least_bytes(), ram), guard.way_out);
    if (!guard.doubt.empty()) {
      report.warn(problem + " " + guard.doubt);
    } else if (!guard.enforced) {
      report.warn(problem + " It starts because the load guard is off.");
    } else {
      report.refuse(problem + " To start anyway, pass --load-guard off or set LOAD_GUARD=off.");
    }
  } else if (ram.committed_bytes() > warning_level(ram.capacity_bytes)) {
    report.warn(fmt::format("This load may take {}. Above 80 %, it risks swapping or being killed. {}",
                            share_of_ram(ram.committed_bytes(), ram), guard.way_out));
  }
}

void throw_if_refused(const MemoryReport& report) {
  std::string reasons;
  for (const Note& note : report.notes) {
    if (note.verdict == Verdict::kRefuse) reasons += note.text + "\n";
  }
  if (reasons.empty()) return;
  for (const MemoryUse& gpu : report.gpus) reasons += describe(gpu) + "\n";
  throw LoadRefused(reasons + describe(report.ram));
}

void log_report(const MemoryReport& report) {
  for (const MemoryUse& gpu : report.gpus) {
    if (!gpu.parts.empty()) log::info("{}", describe(gpu));
  }
  if (!report.ram.parts.empty()) log::info("{}", describe(report.ram));
  for (const Note& note : report.notes) {
    if (note.verdict == Verdict::kOk) log::info("{}", note.text);
    if (note.verdict == Verdict::kWarn) log::warning("{}", note.text);
  }
}

}  // namespace stoker
