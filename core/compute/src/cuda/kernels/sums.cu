// Sums whose order is fixed by their sizes alone, so that the same input always gives the same bits.

#include "map.cuh"

struct PartialsArguments {
    // `count` float64 for each total.
    Index partials, count, figures;
};

// One warp a total.
KERNEL(add_partials, PartialsArguments, WARP) {
    double sum = 0;
    for (Index at = lane(); at < job.count; at += WARP) {
        sum += in_memory<double>(job.partials + (blockIdx.x * job.count + at) * sizeof(double));
    }
    sum = over_warp(TOTAL, sum);
    if (lane() == 0) in_memory<Figures>(job.figures).totals[blockIdx.x] = sum;
}

struct RowsArguments {
    // Both are row after row with no gaps.
    Index source, result, rows, width;
    // The source's rows that are listed from starts[r] to before starts[r + 1] are added to row r of the result.
    Index starts, listed;
    unsigned source_precision, result_precision;
};

// Gather, and scatter-add with its indices sorted by the host. One warp a row of the result.
KERNEL(add_rows, RowsArguments, MAP_THREADS) {
    const Index from_size = job.source_precision == F32 ? 4 : 2, to_size = job.result_precision == F32 ? 4 : 2;
    ROLLED for (Index row = this_warp(); row < job.rows; row += all_warps()) {
        const Index first = in_memory<Index>(job.starts + row * sizeof(Index));
        const Index end = in_memory<Index>(job.starts + (row + 1) * sizeof(Index));
        ROLLED for (Index start = 0; first < end && start < job.width; start += LANES * WARP) {
            const int count = of_this_lane<LANES>(before(job.width, start, LANES * WARP));
            const Index to = job.result + (row * job.width + start + lane()) * to_size;
            Bits<LANES> bits;
            Lanes sum, values;
            bits.load(to, WARP * to_size, count, job.result_precision);
            sum.widen(bits, job.result_precision);
            ROLLED for (Index at = first; at < end; at++) {
                const Index from = in_memory<Index>(job.listed + at * sizeof(Index)) * job.width + start + lane();
                bits.load(job.source + from * from_size, WARP * from_size, count, job.source_precision);
                values.widen(bits, job.source_precision);
                sum = add(sum, values);
            }
            store(sum.narrowed(job.result_precision), to, WARP * to_size, count, job.result_precision);
        }
    }
}
