// Adds to `total` how many of the values lie beyond `limit` on either side. `.ci/cuda --write` makes count_ptx.h of it.
extern "C" __global__ void count_beyond(const float *values, unsigned long long count, float limit,
                                        unsigned long long *total) {
    const unsigned long long threads = (unsigned long long)gridDim.x * blockDim.x;
    unsigned found = 0;
    for (unsigned long long at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += threads) {
        found += fabsf(__ldg(values + at)) > limit;
    }
    for (int distance = 16; distance > 0; distance /= 2) found += __shfl_xor_sync(0xffffffff, found, distance);
    if (threadIdx.x % 32 == 0 && found > 0) atomicAdd(total, (unsigned long long)found);
}
