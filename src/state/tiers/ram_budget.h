#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace stoker {

// The RAM for the prefix caches of all of a server's models. Each takes what it needs while there is room.
// After that, the one that holds the most gives way to one that holds less. Safe from any thread.
class RamBudget {
 public:
  class Account;

  explicit RamBudget(uint64_t most_bytes) : most_bytes_(most_bytes), room_(most_bytes) {}

  uint64_t most_bytes() const { return most_bytes_; }  // Of any one account.

  // For all accounts together. It depends on which models are loaded.
  void set_room(uint64_t bytes);

 private:
  // These need the mutex.
  uint64_t total() const;
  const Account* next_to_give_way() const;  // Null if none can.
  void notify_all() const;

  const uint64_t most_bytes_;
  mutable std::mutex mutex_;  // Guards the accounts too.
  uint64_t room_;
  std::vector<const Account*> accounts_;
};

// One model's part of a budget, until this dies.
class RamBudget::Account {
 public:
  // It starts with `least_bytes`, and never has to go below them. `on_change` is called on any thread, when
  // `is_covered` or `must_give_way` may have become true. It must not use the budget.
  Account(std::shared_ptr<RamBudget> budget, uint64_t least_bytes, std::function<void()> on_change);
  Account(const Account&) = delete;
  Account& operator=(const Account&) = delete;
  ~Account();

  // What is taken may be used only once `is_covered`, since another account may have to give it back first.
  bool can_take(uint64_t bytes) const;
  bool take(uint64_t bytes);
  bool is_covered() const;

  bool must_give_way() const;
  void give_back(uint64_t bytes);

 private:
  friend class RamBudget;

  bool is_entitled_to(uint64_t bytes) const;  // Needs the mutex.

  std::shared_ptr<RamBudget> budget_;
  uint64_t least_bytes_;
  uint64_t bytes_;
  std::function<void()> on_change_;
};

}  // namespace stoker
