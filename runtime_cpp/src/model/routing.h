// Checks a call, and finds the profile, the variant and the bucket that serve it.
#pragma once

#include "call.h"

namespace trtcompile::model {

/// `table` holds the declared profiles, and `profile` is one of them or kAuto.
Route find_route(const Table& table, std::vector<Variant>& variants, const Input* inputs,
                 size_t count, int profile);

/// Throws if an input has no memory, or shares it with one that the model writes to.
void check_memory(const Route& route, const Input* inputs);

}  // namespace trtcompile::model
