#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What a launch of any engine will take of a machine, and whether that is wise.
namespace stoker {

enum class Verdict { kOk, kWarn, kRefuse };

struct MemoryPart {
  enum class Kind {
    kExact,
    kEstimate,
    kCeiling,  // A cache, which may never fill.
    kMapped,   // Pages of a file, which the kernel can drop and read again.
  };

  std::string name;
  uint64_t bytes = 0;
  Kind kind = Kind::kExact;
  uint64_t least_bytes = 0;  // How much of an estimate is certain.

  uint64_t certain_bytes() const { return kind == Kind::kExact ? bytes : least_bytes; }
};

// RAM, or one card.
struct MemoryUse {
  std::string name;
  uint64_t capacity_bytes = 0;
  std::vector<MemoryPart> parts;

  void add(MemoryPart part);  // Leaves out an empty one.

  uint64_t peak_bytes() const;       // All parts.
  uint64_t committed_bytes() const;  // All but the mapped ones.
  uint64_t least_bytes() const;      // The lower bound.
};

struct Note {
  Verdict verdict;
  std::string text;
};

// One user's tokens come no faster than the slower memory yields their weights.
struct DecodeCeiling {
  struct Reading {
    uint64_t bytes_per_token = 0;
    std::optional<double> bytes_per_second;  // Unknown for another machine.
  };

  Reading ram;
  Reading gpus;
};

struct MemoryReport {
  MemoryUse ram{.name = "RAM"};
  std::vector<MemoryUse> gpus;
  int64_t kv_tokens = 0;
  int64_t max_model_len = 0;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int64_t states = 0;                    // Recurrent ones.
  uint64_t state_bytes = 0;              // Of one.
  std::optional<uint64_t> max_kv_bytes;  // The largest KV cache that draws no warning.
  std::optional<DecodeCeiling> decode;
  std::vector<Note> notes;

  void note(std::string text) { notes.push_back({Verdict::kOk, std::move(text)}); }
  void warn(std::string text) { notes.push_back({Verdict::kWarn, std::move(text)}); }
  void refuse(std::string text) { notes.push_back({Verdict::kRefuse, std::move(text)}); }

  Verdict verdict() const;  // The worst of the notes'.
  bool fits_gpus() const;
};

std::string describe(const MemoryUse& use);  // One line, for a log.
std::string format_table(const MemoryReport& report);
std::string format_json(const MemoryReport& report);

}  // namespace stoker
