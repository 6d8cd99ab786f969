#pragma once

#include "text/jinja/syntax.h"

namespace stoker::jinja {

// Throws Error, with the line, for bad syntax and for the parts of Jinja that chat templates do without:
// inheritance, includes, `call`, `with`, recursive loops and unpacked arguments.
Block parse(std::string_view source);

}  // namespace stoker::jinja
