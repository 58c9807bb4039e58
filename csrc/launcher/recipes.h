// Finds and starts the compiled code for a problem.
//
// A recipe is a line that says what to compile, which _cuda/recipes.py reads. The first call that
// needs one on a device throws it to Python, which compiles it, provides the result and calls
// again.
#pragma once

#include <string>

#include "launcher/choice.h"
#include "launcher/functions.h"

namespace tle {

struct Functions {
  const Function* main;
  const Function* redo;  // for Choice::redo
};

std::string recipe_of(const char* kernel, int dtype, Problem p, const Layout& layout,
                      const Choice& choice);

Functions functions_for(const std::string& recipe, int device);
void provide(const std::string& recipe, Functions functions);

void start(Functions functions, const Choice& choice, const Launch& launch, void* stream);

}  // namespace tle
