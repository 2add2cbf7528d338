#pragma once
#include <vector>

#include "kernels.h"

namespace forerun {

// The instruction sets that this build holds and this machine runs, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace forerun
