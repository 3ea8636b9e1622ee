// Printed from the crate's formulas. After changing one, run `.ci/cuda --write`.

#include "map.cuh"

struct Of_map_Same_0 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        results[0] = v0;
    }
};
FORMULA_KERNEL(map_Same_0, Of_map_Same_0)

struct Of_map_Constant_0 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        const Lanes v1 = constant(constants[0]);
        results[0] = v1;
    }
};
FORMULA_KERNEL(map_Constant_0, Of_map_Constant_0)

struct Of_map_Sum_0 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = add(v0, v1);
        results[0] = v2;
    }
};
FORMULA_KERNEL(map_Sum_0, Of_map_Sum_0)

struct Of_map_Difference_0 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = subtract(v0, v1);
        results[0] = v2;
    }
};
FORMULA_KERNEL(map_Difference_0, Of_map_Difference_0)

struct Of_map_Product_0 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = multiply(v0, v1);
        results[0] = v2;
    }
};
FORMULA_KERNEL(map_Product_0, Of_map_Product_0)

struct Of_map_Scale_0 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        const Lanes v1 = constant(constants[0]);
        const Lanes v2 = multiply(v0, v1);
        results[0] = v2;
    }
};
FORMULA_KERNEL(map_Scale_0, Of_map_Scale_0)

struct Of_map_RowSums_0 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? ROW_SUM : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        results[0] = v0;
    }
};
FORMULA_KERNEL(map_RowSums_0, Of_map_RowSums_0)

struct Of_map_RowMaxima_0 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? ROW_MAX : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        results[0] = v0;
    }
};
FORMULA_KERNEL(map_RowMaxima_0, Of_map_RowMaxima_0)

struct Of_map_RowDots_0 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? ROW_SUM : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = multiply(v0, v1);
        results[0] = v2;
    }
};
FORMULA_KERNEL(map_RowDots_0, Of_map_RowDots_0)

struct Of_map_Exponentials_0 {
    static const int OPERANDS = 2, RESULTS = 2, KEPT = 2;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : at == 1 ? ROW_SUM : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = subtract(v0, v1);
        const Lanes v3 = exponential(v2);
        results[0] = v3;
        results[1] = v3;
    }
};
FORMULA_KERNEL(map_Exponentials_0, Of_map_Exponentials_0)

struct Of_map_Dots_0 {
    static const int OPERANDS = 2, RESULTS = 3, KEPT = 0;
    static INLINE Fate fate(int at) { return TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = constant(constants[0]);
        const Lanes v3 = multiply(v0, v2);
        const Lanes v4 = constant(constants[1]);
        const Lanes v5 = multiply(v1, v4);
        const Lanes v6 = multiply(v3, v3);
        const Lanes v7 = multiply(v5, v5);
        const Lanes v8 = multiply(v3, v5);
        results[0] = v6;
        results[1] = v7;
        results[2] = v8;
    }
};
FORMULA_KERNEL(map_Dots_0, Of_map_Dots_0)
