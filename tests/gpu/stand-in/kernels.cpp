// The kernels that a module may ask for, from the sources that their PTX is made of.

#include "device.h"

#include "../../../core/scan/src/cuda/tally.cu"
#include "../../../plugins/examples/gpu-outliers/count.cu"

STAND_IN_KERNEL(tally_tiles);
STAND_IN_KERNEL(count_beyond);
