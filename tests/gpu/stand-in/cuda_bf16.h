// What the kernels use of the toolkit's header.
#pragma once

struct __nv_bfloat16 {
    unsigned short bits;
};
