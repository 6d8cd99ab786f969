#include "state/tiers/ram_budget.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"

namespace stoker {

void RamBudget::set_room(uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  room_ = bytes;
  notify_all();
}

uint64_t RamBudget::total() const {
  uint64_t bytes = 0;
  for (const Account* account : accounts_) bytes += account->bytes_;
  return bytes;
}

const RamBudget::Account* RamBudget::next_to_give_way() const {
  const Account* largest = nullptr;
  for (const Account* account : accounts_) {
    if (account->bytes_ > account->least_bytes_ && (!largest || account->bytes_ > largest->bytes_))
      largest = account;
  }
  return largest;
}

void RamBudget::notify_all() const {
  for (const Account* account : accounts_) account->on_change_();
}

RamBudget::Account::Account(std::shared_ptr<RamBudget> budget, uint64_t least_bytes,
                            std::function<void()> on_change)
    : budget_(std::move(budget)),
      least_bytes_(least_bytes),
      bytes_(least_bytes),
      on_change_(std::move(on_change)) {
  const std::scoped_lock lock(budget_->mutex_);
  budget_->accounts_.push_back(this);
  budget_->notify_all();
}

RamBudget::Account::~Account() {
  const std::scoped_lock lock(budget_->mutex_);
  std::erase(budget_->accounts_, this);
  budget_->notify_all();
}

// The one that gives way must still hold as much as this one afterwards, or the two would trade for ever.
bool RamBudget::Account::is_entitled_to(uint64_t bytes) const {
  const uint64_t lacking = saturating_subtract(budget_->total() + bytes, budget_->room_);
  if (lacking == 0) return true;
  const Account* largest = budget_->next_to_give_way();
  return largest && largest->bytes_ >= std::max(bytes_ + bytes, largest->least_bytes_) + lacking;
}

bool RamBudget::Account::can_take(uint64_t bytes) const {
  const std::scoped_lock lock(budget_->mutex_);
  return is_entitled_to(bytes);
}

bool RamBudget::Account::take(uint64_t bytes) {
  const std::scoped_lock lock(budget_->mutex_);
  if (!is_entitled_to(bytes)) return false;
  bytes_ += bytes;
  if (budget_->total() > budget_->room_) budget_->notify_all();
  return true;
}

bool RamBudget::Account::is_covered() const {
  const std::scoped_lock lock(budget_->mutex_);
  return budget_->total() <= budget_->room_;
}

bool RamBudget::Account::must_give_way() const {
  const std::scoped_lock lock(budget_->mutex_);
  return budget_->total() > budget_->room_ && budget_->next_to_give_way() == this;
}

void RamBudget::Account::give_back(uint64_t bytes) {
  const std::scoped_lock lock(budget_->mutex_);
  bytes_ -= bytes;
  budget_->notify_all();
}

}  // namespace stoker
