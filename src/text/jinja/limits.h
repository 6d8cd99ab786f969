#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

// What one template may use. A conversation of a million tokens in 10,000 messages takes under a fifth.
namespace stoker::jinja {

constexpr uint64_t kMaxSteps = 30'000'000;        // A step is one expression, item or 16 bytes scanned.
constexpr size_t kMaxTextBytes = 128 << 20;       // Any one string, the output included.
constexpr size_t kMaxAllocatedBytes = 512 << 20;  // All values made by one rendering.
constexpr size_t kMaxSourceBytes = 1 << 20;
constexpr int kMaxSyntaxDepth = 300;    // Nested tags and brackets, and operators in one chain.
constexpr int kMaxDataDepth = 300;      // Lists and dicts inside each other.
constexpr int kMaxCallDepth = 1500;     // Tags and expressions being evaluated, through macros.
constexpr int64_t kMaxRange = 100'000;  // As in Jinja's sandbox.
constexpr size_t kMaxArguments = 300;   // Of one call. It bounds the depth of `map('map', 'map', ...)` too.

// For steps that are dearer than they count, such as looking up a key of many megabytes.
constexpr std::chrono::milliseconds kMaxTime{10'000};

}  // namespace stoker::jinja
