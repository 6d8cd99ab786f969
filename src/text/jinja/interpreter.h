#pragma once

#include "text/jinja/syntax.h"

namespace stoker::jinja {

// Runs a template. Only reads `program`, so threads may share it. Throws Error with the line.
MarkedText render(Arena& arena, const Block& program, const Dict& variables);

}  // namespace stoker::jinja
