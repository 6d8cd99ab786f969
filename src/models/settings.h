#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace stoker {

// Typed access to the keys of a JSON object that start with a prefix. A null value counts as absent; a value
// of the wrong kind throws an Error that names the file and the key. Remembers what was read, so that the
// rest can be refused. The object must outlive this.
class Settings {
 public:
  Settings(const nlohmann::json& object, std::string file, std::string prefix = "");

  bool mentions(std::string_view key) const;  // Even as null.
  bool was_read(std::string_view key) const { return read_.contains(key); }
  bool is_list(std::string_view key) const;

  // Above zero, as are numbers. Without `if_absent`, the key is required.
  int count(std::string_view key, std::optional<int> if_absent = std::nullopt);
  double number(std::string_view key);
  std::string text(std::string_view key);

  std::optional<int> find_count(std::string_view key);
  std::optional<int> find_integer(std::string_view key, int lowest);
  std::optional<double> find_number(std::string_view key);
  std::optional<double> find_number(std::string_view key, double lowest, double highest);
  std::optional<bool> find_flag(std::string_view key);
  std::optional<std::string> find_text(std::string_view key);
  std::optional<Settings> find_object(std::string_view key);
  std::vector<std::string> find_texts(std::string_view key);
  std::vector<bool> find_flags(std::string_view key);
  std::vector<float> find_numbers(std::string_view key);                // Of any sign: one, or a list.
  std::vector<int> find_integers(std::string_view key);                 // One, or a list.
  std::vector<int64_t> long_integers(std::string_view key, int count);  // Exact, and none negative.

  void ignore(std::string_view key);
  void refuse_if_on(std::string_view key);  // On: neither null, false nor zero.
  void refuse_unread_if_on() const;
  [[noreturn]] void refuse(std::string_view key) const;
  [[noreturn]] void reject(std::string_view key, std::string_view expected) const;

 private:
  const nlohmann::json* peek(std::string_view key) const;
  const nlohmann::json* take(std::string_view key);
  std::string label(std::string_view key) const;

  const nlohmann::json* object_;
  std::string file_;
  std::string prefix_;
  std::string parents_;  // "rope_scaling."
  std::set<std::string, std::less<>> read_;
};

}  // namespace stoker
