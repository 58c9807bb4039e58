// For the units that define ops. The build gives each the namespace of its library: TLE_NAMESPACE.
#pragma once

#include <torch/csrc/stable/library.h>

// One more expansion, so that torch's macros see the values of ours.
#define TLE_LIBRARY(name, library) STABLE_TORCH_LIBRARY_FRAGMENT(name, library)
#define TLE_LIBRARY_IMPL(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, key, library)
#define TLE_QUOTED(word) #word
#define TLE_TEXT(word) TLE_QUOTED(word)
