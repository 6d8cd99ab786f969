#pragma once

#include "base/quota.h"
#include "base/tenant.h"

namespace stoker {

// Whose a request is, and the memory that it may draw on.
struct Client {
  TenantId tenant = kSoleTenant;
  Quota memory = Quota::unlimited();
};

}  // namespace stoker
