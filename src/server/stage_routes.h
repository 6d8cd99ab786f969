#pragma once

#include "server/wire.h"

namespace stoker::api {

// POST /stages/next. Holds its thread until the stage has been fetched.
Outcome next_stage(const Field& body, const ServedModel& model);

// The body of /health, for an engine that serves at any stage.
std::string describe_health(const Engine& engine);

}  // namespace stoker::api
