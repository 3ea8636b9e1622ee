// The kernels that a module may ask for, from the sources that their PTX is made of.

#include "device.h"

// Apart, as their own names meet those of the others.
namespace scan {
#include "../../../core/scan/src/cuda/tally.cu"
STAND_IN_KERNEL(tally_tiles);
}

namespace example {
#include "../../../plugins/examples/gpu-outliers/count.cu"
STAND_IN_KERNEL(count_beyond);
}

#include "formulas.cu"
#include "sums.cu"
#include "tensor_cores.cu"
#include "tiled.cu"

#include "../../../core/replay/src/formulas/formulas.cu"
