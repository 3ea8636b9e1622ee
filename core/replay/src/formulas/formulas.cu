// Printed from the crate's formulas. After changing one, run `.ci/cuda --write`.

#include "map.cuh"

struct Of_map_Activate_0 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        const Lanes v1 = constant(constants[0]);
        const Lanes v2 = constant(constants[1]);
        const Lanes v3 = multiply(v0, v2);
        const Lanes v4 = exponential(v3);
        const Lanes v5 = constant(constants[2]);
        const Lanes v6 = add(v4, v5);
        const Lanes v7 = divide(v1, v6);
        const Lanes v8 = multiply(v0, v7);
        results[0] = v8;
    }
};
FORMULA_KERNEL(map_Activate_0, Of_map_Activate_0)

struct Of_map_Differentiate_0 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = constant(constants[0]);
        const Lanes v3 = constant(constants[1]);
        const Lanes v4 = multiply(v1, v3);
        const Lanes v5 = exponential(v4);
        const Lanes v6 = constant(constants[2]);
        const Lanes v7 = add(v5, v6);
        const Lanes v8 = divide(v2, v7);
        const Lanes v9 = multiply(v0, v8);
        const Lanes v10 = constant(constants[3]);
        const Lanes v11 = subtract(v10, v8);
        const Lanes v12 = multiply(v1, v11);
        const Lanes v13 = constant(constants[4]);
        const Lanes v14 = add(v12, v13);
        const Lanes v15 = multiply(v9, v14);
        results[0] = v15;
    }
};
FORMULA_KERNEL(map_Differentiate_0, Of_map_Differentiate_0)

struct Of_map_Activate_1 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        const Lanes v1 = constant(constants[0]);
        const Lanes v2 = exceeds(v0, v1);
        const Lanes v3 = multiply(v0, v2);
        results[0] = v3;
    }
};
FORMULA_KERNEL(map_Activate_1, Of_map_Activate_1)

struct Of_map_Differentiate_1 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = constant(constants[0]);
        const Lanes v3 = exceeds(v1, v2);
        const Lanes v4 = multiply(v0, v3);
        results[0] = v4;
    }
};
FORMULA_KERNEL(map_Differentiate_1, Of_map_Differentiate_1)

struct Of_map_Activate_2 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        const Lanes v1 = constant(constants[0]);
        const Lanes v2 = magnitude(v0);
        const Lanes v3 = constant(constants[1]);
        const Lanes v4 = multiply(v2, v3);
        const Lanes v5 = constant(constants[2]);
        const Lanes v6 = add(v4, v5);
        const Lanes v7 = divide(v1, v6);
        const Lanes v8 = constant(constants[3]);
        const Lanes v9 = multiply(v7, v8);
        const Lanes v10 = constant(constants[4]);
        const Lanes v11 = add(v9, v10);
        const Lanes v12 = multiply(v11, v7);
        const Lanes v13 = constant(constants[5]);
        const Lanes v14 = add(v12, v13);
        const Lanes v15 = multiply(v14, v7);
        const Lanes v16 = constant(constants[6]);
        const Lanes v17 = add(v15, v16);
        const Lanes v18 = multiply(v17, v7);
        const Lanes v19 = constant(constants[7]);
        const Lanes v20 = add(v18, v19);
        const Lanes v21 = multiply(v20, v7);
        const Lanes v22 = multiply(v0, v0);
        const Lanes v23 = constant(constants[8]);
        const Lanes v24 = multiply(v22, v23);
        const Lanes v25 = exponential(v24);
        const Lanes v26 = multiply(v21, v25);
        const Lanes v27 = constant(constants[9]);
        const Lanes v28 = multiply(v26, v27);
        const Lanes v29 = constant(constants[10]);
        const Lanes v30 = exceeds(v0, v29);
        const Lanes v31 = constant(constants[11]);
        const Lanes v32 = multiply(v30, v31);
        const Lanes v33 = constant(constants[12]);
        const Lanes v34 = add(v32, v33);
        const Lanes v35 = multiply(v28, v34);
        const Lanes v36 = add(v30, v35);
        const Lanes v37 = multiply(v0, v36);
        results[0] = v37;
    }
};
FORMULA_KERNEL(map_Activate_2, Of_map_Activate_2)

struct Of_map_Differentiate_2 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = constant(constants[0]);
        const Lanes v3 = magnitude(v1);
        const Lanes v4 = constant(constants[1]);
        const Lanes v5 = multiply(v3, v4);
        const Lanes v6 = constant(constants[2]);
        const Lanes v7 = add(v5, v6);
        const Lanes v8 = divide(v2, v7);
        const Lanes v9 = constant(constants[3]);
        const Lanes v10 = multiply(v8, v9);
        const Lanes v11 = constant(constants[4]);
        const Lanes v12 = add(v10, v11);
        const Lanes v13 = multiply(v12, v8);
        const Lanes v14 = constant(constants[5]);
        const Lanes v15 = add(v13, v14);
        const Lanes v16 = multiply(v15, v8);
        const Lanes v17 = constant(constants[6]);
        const Lanes v18 = add(v16, v17);
        const Lanes v19 = multiply(v18, v8);
        const Lanes v20 = constant(constants[7]);
        const Lanes v21 = add(v19, v20);
        const Lanes v22 = multiply(v21, v8);
        const Lanes v23 = multiply(v1, v1);
        const Lanes v24 = constant(constants[8]);
        const Lanes v25 = multiply(v23, v24);
        const Lanes v26 = exponential(v25);
        const Lanes v27 = multiply(v22, v26);
        const Lanes v28 = constant(constants[9]);
        const Lanes v29 = multiply(v27, v28);
        const Lanes v30 = constant(constants[10]);
        const Lanes v31 = exceeds(v1, v30);
        const Lanes v32 = constant(constants[11]);
        const Lanes v33 = multiply(v31, v32);
        const Lanes v34 = constant(constants[12]);
        const Lanes v35 = add(v33, v34);
        const Lanes v36 = multiply(v29, v35);
        const Lanes v37 = add(v31, v36);
        const Lanes v38 = multiply(v1, v1);
        const Lanes v39 = constant(constants[13]);
        const Lanes v40 = multiply(v38, v39);
        const Lanes v41 = exponential(v40);
        const Lanes v42 = multiply(v1, v41);
        const Lanes v43 = constant(constants[14]);
        const Lanes v44 = multiply(v42, v43);
        const Lanes v45 = add(v37, v44);
        const Lanes v46 = multiply(v0, v45);
        results[0] = v46;
    }
};
FORMULA_KERNEL(map_Differentiate_2, Of_map_Differentiate_2)

struct Of_map_Activate_3 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        const Lanes v1 = constant(constants[0]);
        const Lanes v2 = multiply(v0, v1);
        const Lanes v3 = multiply(v0, v0);
        const Lanes v4 = rounded(v3, constants[1]);
        const Lanes v5 = multiply(v4, v0);
        const Lanes v6 = rounded(v5, constants[2]);
        const Lanes v7 = constant(constants[3]);
        const Lanes v8 = multiply(v6, v7);
        const Lanes v9 = rounded(v8, constants[4]);
        const Lanes v10 = add(v0, v9);
        const Lanes v11 = rounded(v10, constants[5]);
        const Lanes v12 = constant(constants[6]);
        const Lanes v13 = multiply(v11, v12);
        const Lanes v14 = rounded(v13, constants[7]);
        const Lanes v15 = constant(constants[8]);
        const Lanes v16 = multiply(v14, v15);
        const Lanes v17 = constant(constants[9]);
        const Lanes v18 = constant(constants[10]);
        const Lanes v19 = multiply(v16, v18);
        const Lanes v20 = exponential(v19);
        const Lanes v21 = constant(constants[11]);
        const Lanes v22 = add(v20, v21);
        const Lanes v23 = divide(v17, v22);
        const Lanes v24 = constant(constants[12]);
        const Lanes v25 = multiply(v23, v24);
        const Lanes v26 = constant(constants[13]);
        const Lanes v27 = add(v25, v26);
        const Lanes v28 = rounded(v27, constants[14]);
        const Lanes v29 = constant(constants[15]);
        const Lanes v30 = add(v28, v29);
        const Lanes v31 = rounded(v30, constants[16]);
        const Lanes v32 = multiply(v2, v31);
        results[0] = v32;
    }
};
FORMULA_KERNEL(map_Activate_3, Of_map_Activate_3)

struct Of_map_Differentiate_3 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = multiply(v1, v1);
        const Lanes v3 = rounded(v2, constants[0]);
        const Lanes v4 = multiply(v3, v1);
        const Lanes v5 = rounded(v4, constants[1]);
        const Lanes v6 = constant(constants[2]);
        const Lanes v7 = multiply(v5, v6);
        const Lanes v8 = rounded(v7, constants[3]);
        const Lanes v9 = add(v1, v8);
        const Lanes v10 = rounded(v9, constants[4]);
        const Lanes v11 = constant(constants[5]);
        const Lanes v12 = multiply(v10, v11);
        const Lanes v13 = rounded(v12, constants[6]);
        const Lanes v14 = constant(constants[7]);
        const Lanes v15 = multiply(v13, v14);
        const Lanes v16 = constant(constants[8]);
        const Lanes v17 = constant(constants[9]);
        const Lanes v18 = multiply(v15, v17);
        const Lanes v19 = exponential(v18);
        const Lanes v20 = constant(constants[10]);
        const Lanes v21 = add(v19, v20);
        const Lanes v22 = divide(v16, v21);
        const Lanes v23 = constant(constants[11]);
        const Lanes v24 = multiply(v22, v23);
        const Lanes v25 = constant(constants[12]);
        const Lanes v26 = add(v24, v25);
        const Lanes v27 = rounded(v26, constants[13]);
        const Lanes v28 = multiply(v0, v1);
        const Lanes v29 = constant(constants[14]);
        const Lanes v30 = multiply(v28, v29);
        const Lanes v31 = rounded(v30, constants[15]);
        const Lanes v32 = multiply(v27, v27);
        const Lanes v33 = constant(constants[16]);
        const Lanes v34 = subtract(v33, v32);
        const Lanes v35 = multiply(v31, v34);
        const Lanes v36 = rounded(v35, constants[17]);
        const Lanes v37 = constant(constants[18]);
        const Lanes v38 = multiply(v36, v37);
        const Lanes v39 = rounded(v38, constants[19]);
        const Lanes v40 = constant(constants[20]);
        const Lanes v41 = multiply(v39, v40);
        const Lanes v42 = rounded(v41, constants[21]);
        const Lanes v43 = multiply(v1, v1);
        const Lanes v44 = rounded(v43, constants[22]);
        const Lanes v45 = constant(constants[23]);
        const Lanes v46 = multiply(v44, v45);
        const Lanes v47 = rounded(v46, constants[24]);
        const Lanes v48 = multiply(v42, v47);
        const Lanes v49 = constant(constants[25]);
        const Lanes v50 = add(v27, v49);
        const Lanes v51 = rounded(v50, constants[26]);
        const Lanes v52 = multiply(v0, v51);
        const Lanes v53 = rounded(v52, constants[27]);
        const Lanes v54 = constant(constants[28]);
        const Lanes v55 = multiply(v53, v54);
        const Lanes v56 = add(v55, v39);
        const Lanes v57 = rounded(v48, constants[29]);
        const Lanes v58 = add(v56, v57);
        results[0] = v58;
    }
};
FORMULA_KERNEL(map_Differentiate_3, Of_map_Differentiate_3)

struct Of_map_Activate_4 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        const Lanes v1 = multiply(v0, v0);
        const Lanes v2 = constant(constants[0]);
        const Lanes v3 = multiply(v1, v2);
        const Lanes v4 = constant(constants[1]);
        const Lanes v5 = add(v3, v4);
        const Lanes v6 = multiply(v5, v1);
        const Lanes v7 = constant(constants[2]);
        const Lanes v8 = add(v6, v7);
        const Lanes v9 = multiply(v8, v1);
        const Lanes v10 = constant(constants[3]);
        const Lanes v11 = add(v9, v10);
        const Lanes v12 = multiply(v11, v1);
        const Lanes v13 = magnitude(v0);
        const Lanes v14 = constant(constants[4]);
        const Lanes v15 = exceeds(v13, v14);
        const Lanes v16 = constant(constants[5]);
        const Lanes v17 = multiply(v0, v16);
        const Lanes v18 = constant(constants[6]);
        const Lanes v19 = constant(constants[7]);
        const Lanes v20 = multiply(v17, v19);
        const Lanes v21 = exponential(v20);
        const Lanes v22 = constant(constants[8]);
        const Lanes v23 = add(v21, v22);
        const Lanes v24 = divide(v18, v23);
        const Lanes v25 = constant(constants[9]);
        const Lanes v26 = multiply(v24, v25);
        const Lanes v27 = constant(constants[10]);
        const Lanes v28 = add(v26, v27);
        const Lanes v29 = multiply(v0, v12);
        const Lanes v30 = add(v29, v0);
        const Lanes v31 = pick(v15, v28, v30);
        results[0] = v31;
    }
};
FORMULA_KERNEL(map_Activate_4, Of_map_Activate_4)

struct Of_map_Differentiate_4 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = constant(constants[0]);
        const Lanes v3 = multiply(v1, v2);
        const Lanes v4 = constant(constants[1]);
        const Lanes v5 = constant(constants[2]);
        const Lanes v6 = multiply(v3, v5);
        const Lanes v7 = exponential(v6);
        const Lanes v8 = constant(constants[3]);
        const Lanes v9 = add(v7, v8);
        const Lanes v10 = divide(v4, v9);
        const Lanes v11 = constant(constants[4]);
        const Lanes v12 = multiply(v10, v11);
        const Lanes v13 = constant(constants[5]);
        const Lanes v14 = add(v12, v13);
        const Lanes v15 = constant(constants[6]);
        const Lanes v16 = multiply(v1, v15);
        const Lanes v17 = constant(constants[7]);
        const Lanes v18 = constant(constants[8]);
        const Lanes v19 = multiply(v16, v18);
        const Lanes v20 = exponential(v19);
        const Lanes v21 = constant(constants[9]);
        const Lanes v22 = add(v20, v21);
        const Lanes v23 = divide(v17, v22);
        const Lanes v24 = constant(constants[10]);
        const Lanes v25 = multiply(v23, v24);
        const Lanes v26 = constant(constants[11]);
        const Lanes v27 = add(v25, v26);
        const Lanes v28 = multiply(v14, v27);
        const Lanes v29 = constant(constants[12]);
        const Lanes v30 = subtract(v29, v28);
        const Lanes v31 = multiply(v0, v30);
        results[0] = v31;
    }
};
FORMULA_KERNEL(map_Differentiate_4, Of_map_Differentiate_4)

struct Of_map_Activate_5 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        const Lanes v1 = constant(constants[0]);
        const Lanes v2 = constant(constants[1]);
        const Lanes v3 = multiply(v0, v2);
        const Lanes v4 = exponential(v3);
        const Lanes v5 = constant(constants[2]);
        const Lanes v6 = add(v4, v5);
        const Lanes v7 = divide(v1, v6);
        results[0] = v7;
    }
};
FORMULA_KERNEL(map_Activate_5, Of_map_Activate_5)

struct Of_map_Differentiate_5 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = constant(constants[0]);
        const Lanes v3 = constant(constants[1]);
        const Lanes v4 = multiply(v1, v3);
        const Lanes v5 = exponential(v4);
        const Lanes v6 = constant(constants[2]);
        const Lanes v7 = add(v5, v6);
        const Lanes v8 = divide(v2, v7);
        const Lanes v9 = multiply(v0, v8);
        const Lanes v10 = constant(constants[3]);
        const Lanes v11 = constant(constants[4]);
        const Lanes v12 = multiply(v1, v11);
        const Lanes v13 = exponential(v12);
        const Lanes v14 = constant(constants[5]);
        const Lanes v15 = add(v13, v14);
        const Lanes v16 = divide(v10, v15);
        const Lanes v17 = constant(constants[6]);
        const Lanes v18 = subtract(v17, v16);
        const Lanes v19 = multiply(v9, v18);
        results[0] = v19;
    }
};
FORMULA_KERNEL(map_Differentiate_5, Of_map_Differentiate_5)

struct Of_map_Mask_0 {
    static const int OPERANDS = 5, RESULTS = 2, KEPT = 2;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : at == 1 ? ROW_MAX : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        [[maybe_unused]] const Lanes v4 = operands[4];
        const Lanes v5 = constant(constants[0]);
        const Lanes v6 = add(v3, v5);
        const Lanes v7 = exceeds(v4, v6);
        const Lanes v8 = exceeds(v2, v4);
        const Lanes v9 = add(v7, v8);
        const Lanes v10 = constant(constants[1]);
        const Lanes v11 = subtract(v10, v9);
        const Lanes v12 = multiply(v1, v11);
        const Lanes v13 = constant(constants[2]);
        const Lanes v14 = add(v4, v13);
        const Lanes v15 = exceeds(v14, v3);
        const Lanes v16 = multiply(v12, v15);
        const Lanes v17 = constant(constants[3]);
        const Lanes v18 = multiply(v0, v17);
        const Lanes v19 = rounded(v18, constants[4]);
        const Lanes v20 = constant(constants[5]);
        const Lanes v21 = subtract(v20, v16);
        const Lanes v22 = constant(constants[6]);
        const Lanes v23 = multiply(v21, v22);
        const Lanes v24 = add(v19, v23);
        const Lanes v25 = rounded(v24, constants[7]);
        results[0] = v25;
        results[1] = v25;
    }
};
FORMULA_KERNEL(map_Mask_0, Of_map_Mask_0)

struct Of_map_Share_0 {
    static const int OPERANDS = 3, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        const Lanes v3 = divide(v0, v1);
        const Lanes v4 = constant(constants[0]);
        const Lanes v5 = exceeds(v2, v4);
        const Lanes v6 = multiply(v3, v5);
        results[0] = v6;
    }
};
FORMULA_KERNEL(map_Share_0, Of_map_Share_0)

struct Of_map_ScoreGradient_0 {
    static const int OPERANDS = 3, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        const Lanes v3 = subtract(v0, v2);
        const Lanes v4 = multiply(v3, v1);
        const Lanes v5 = rounded(v4, constants[0]);
        const Lanes v6 = constant(constants[1]);
        const Lanes v7 = multiply(v5, v6);
        results[0] = v7;
    }
};
FORMULA_KERNEL(map_ScoreGradient_0, Of_map_ScoreGradient_0)

struct Of_map_Capped_0 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        const Lanes v1 = constant(constants[0]);
        const Lanes v2 = multiply(v0, v1);
        const Lanes v3 = rounded(v2, constants[1]);
        const Lanes v4 = constant(constants[2]);
        const Lanes v5 = divide(v3, v4);
        const Lanes v6 = rounded(v5, constants[3]);
        const Lanes v7 = multiply(v6, v6);
        const Lanes v8 = constant(constants[4]);
        const Lanes v9 = multiply(v7, v8);
        const Lanes v10 = constant(constants[5]);
        const Lanes v11 = add(v9, v10);
        const Lanes v12 = multiply(v11, v7);
        const Lanes v13 = constant(constants[6]);
        const Lanes v14 = add(v12, v13);
        const Lanes v15 = multiply(v14, v7);
        const Lanes v16 = constant(constants[7]);
        const Lanes v17 = add(v15, v16);
        const Lanes v18 = multiply(v17, v7);
        const Lanes v19 = magnitude(v6);
        const Lanes v20 = constant(constants[8]);
        const Lanes v21 = exceeds(v19, v20);
        const Lanes v22 = constant(constants[9]);
        const Lanes v23 = multiply(v6, v22);
        const Lanes v24 = constant(constants[10]);
        const Lanes v25 = constant(constants[11]);
        const Lanes v26 = multiply(v23, v25);
        const Lanes v27 = exponential(v26);
        const Lanes v28 = constant(constants[12]);
        const Lanes v29 = add(v27, v28);
        const Lanes v30 = divide(v24, v29);
        const Lanes v31 = constant(constants[13]);
        const Lanes v32 = multiply(v30, v31);
        const Lanes v33 = constant(constants[14]);
        const Lanes v34 = add(v32, v33);
        const Lanes v35 = multiply(v6, v18);
        const Lanes v36 = add(v35, v6);
        const Lanes v37 = pick(v21, v34, v36);
        const Lanes v38 = rounded(v37, constants[15]);
        const Lanes v39 = constant(constants[16]);
        const Lanes v40 = multiply(v38, v39);
        results[0] = v40;
    }
};
FORMULA_KERNEL(map_Capped_0, Of_map_Capped_0)

struct Of_map_CapGradient_0 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = constant(constants[0]);
        const Lanes v3 = multiply(v1, v2);
        const Lanes v4 = rounded(v3, constants[1]);
        const Lanes v5 = constant(constants[2]);
        const Lanes v6 = divide(v4, v5);
        const Lanes v7 = rounded(v6, constants[3]);
        const Lanes v8 = multiply(v7, v7);
        const Lanes v9 = constant(constants[4]);
        const Lanes v10 = multiply(v8, v9);
        const Lanes v11 = constant(constants[5]);
        const Lanes v12 = add(v10, v11);
        const Lanes v13 = multiply(v12, v8);
        const Lanes v14 = constant(constants[6]);
        const Lanes v15 = add(v13, v14);
        const Lanes v16 = multiply(v15, v8);
        const Lanes v17 = constant(constants[7]);
        const Lanes v18 = add(v16, v17);
        const Lanes v19 = multiply(v18, v8);
        const Lanes v20 = magnitude(v7);
        const Lanes v21 = constant(constants[8]);
        const Lanes v22 = exceeds(v20, v21);
        const Lanes v23 = constant(constants[9]);
        const Lanes v24 = multiply(v7, v23);
        const Lanes v25 = constant(constants[10]);
        const Lanes v26 = constant(constants[11]);
        const Lanes v27 = multiply(v24, v26);
        const Lanes v28 = exponential(v27);
        const Lanes v29 = constant(constants[12]);
        const Lanes v30 = add(v28, v29);
        const Lanes v31 = divide(v25, v30);
        const Lanes v32 = constant(constants[13]);
        const Lanes v33 = multiply(v31, v32);
        const Lanes v34 = constant(constants[14]);
        const Lanes v35 = add(v33, v34);
        const Lanes v36 = multiply(v7, v19);
        const Lanes v37 = add(v36, v7);
        const Lanes v38 = pick(v22, v35, v37);
        const Lanes v39 = rounded(v38, constants[15]);
        const Lanes v40 = constant(constants[16]);
        const Lanes v41 = multiply(v0, v40);
        const Lanes v42 = rounded(v41, constants[17]);
        const Lanes v43 = multiply(v39, v39);
        const Lanes v44 = constant(constants[18]);
        const Lanes v45 = subtract(v44, v43);
        const Lanes v46 = multiply(v42, v45);
        const Lanes v47 = rounded(v46, constants[19]);
        const Lanes v48 = constant(constants[20]);
        const Lanes v49 = divide(v47, v48);
        const Lanes v50 = rounded(v49, constants[21]);
        const Lanes v51 = constant(constants[22]);
        const Lanes v52 = multiply(v50, v51);
        results[0] = v52;
    }
};
FORMULA_KERNEL(map_CapGradient_0, Of_map_CapGradient_0)

struct Of_map_Centre_0 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = constant(constants[0]);
        const Lanes v3 = multiply(v1, v2);
        const Lanes v4 = subtract(v0, v3);
        results[0] = v4;
    }
};
FORMULA_KERNEL(map_Centre_0, Of_map_Centre_0)

struct Of_map_InverseRoot_0 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        const Lanes v1 = constant(constants[0]);
        const Lanes v2 = constant(constants[1]);
        const Lanes v3 = multiply(v0, v2);
        const Lanes v4 = constant(constants[2]);
        const Lanes v5 = add(v3, v4);
        const Lanes v6 = root(v5);
        const Lanes v7 = divide(v1, v6);
        results[0] = v7;
    }
};
FORMULA_KERNEL(map_InverseRoot_0, Of_map_InverseRoot_0)

struct Of_map_Normalise_0 {
    static const int OPERANDS = 3, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        const Lanes v3 = multiply(v0, v1);
        const Lanes v4 = rounded(v3, constants[0]);
        const Lanes v5 = multiply(v4, v2);
        results[0] = v5;
    }
};
FORMULA_KERNEL(map_Normalise_0, Of_map_Normalise_0)

struct Of_map_ToNormalised_0 {
    static const int OPERANDS = 4, RESULTS = 2, KEPT = 2;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : at == 1 ? ROW_SUM : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        const Lanes v4 = multiply(v0, v3);
        const Lanes v5 = rounded(v4, constants[0]);
        const Lanes v6 = multiply(v1, v2);
        const Lanes v7 = multiply(v5, v6);
        results[0] = v5;
        results[1] = v7;
    }
};
FORMULA_KERNEL(map_ToNormalised_0, Of_map_ToNormalised_0)

struct Of_map_InputGradient_0 {
    static const int OPERANDS = 4, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        const Lanes v4 = multiply(v1, v2);
        const Lanes v5 = constant(constants[0]);
        const Lanes v6 = multiply(v3, v5);
        const Lanes v7 = multiply(v4, v6);
        const Lanes v8 = subtract(v0, v7);
        const Lanes v9 = multiply(v8, v2);
        results[0] = v9;
    }
};
FORMULA_KERNEL(map_InputGradient_0, Of_map_InputGradient_0)

struct Of_map_Rotate_0 {
    static const int OPERANDS = 4, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        const Lanes v4 = multiply(v0, v2);
        const Lanes v5 = rounded(v4, constants[0]);
        const Lanes v6 = multiply(v1, v3);
        const Lanes v7 = rounded(v6, constants[1]);
        const Lanes v8 = constant(constants[2]);
        const Lanes v9 = multiply(v7, v8);
        const Lanes v10 = add(v5, v9);
        results[0] = v10;
    }
};
FORMULA_KERNEL(map_Rotate_0, Of_map_Rotate_0)

struct Of_map_Normaliser_0 {
    static const int OPERANDS = 4, RESULTS = 2, KEPT = 2;
    static INLINE Fate fate(int at) { return at == 0 ? ROW_SUM : at == 1 ? ROW_SUM : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        const Lanes v4 = subtract(v0, v1);
        const Lanes v5 = exponential(v4);
        const Lanes v6 = equals(v2, v3);
        const Lanes v7 = constant(constants[0]);
        const Lanes v8 = pick(v6, v0, v7);
        results[0] = v5;
        results[1] = v8;
    }
};
FORMULA_KERNEL(map_Normaliser_0, Of_map_Normaliser_0)

struct Of_map_LogitGradient_0 {
    static const int OPERANDS = 6, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        [[maybe_unused]] const Lanes v4 = operands[4];
        [[maybe_unused]] const Lanes v5 = operands[5];
        const Lanes v6 = equals(v3, v4);
        const Lanes v7 = constant(constants[0]);
        const Lanes v8 = multiply(v6, v7);
        const Lanes v9 = constant(constants[1]);
        const Lanes v10 = add(v8, v9);
        const Lanes v11 = subtract(v0, v1);
        const Lanes v12 = exponential(v11);
        const Lanes v13 = divide(v12, v2);
        const Lanes v14 = subtract(v10, v13);
        const Lanes v15 = multiply(v14, v5);
        results[0] = v15;
    }
};
FORMULA_KERNEL(map_LogitGradient_0, Of_map_LogitGradient_0)

struct Of_map_PreparedSquare_0 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 0;
    static INLINE Fate fate(int at) { return TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        const Lanes v1 = constant(constants[0]);
        const Lanes v2 = multiply(v0, v1);
        const Lanes v3 = rounded(v2, constants[1]);
        const Lanes v4 = constant(constants[2]);
        const Lanes v5 = multiply(v3, v4);
        const Lanes v6 = rounded(v5, constants[3]);
        const Lanes v7 = multiply(v6, v6);
        results[0] = v7;
    }
};
FORMULA_KERNEL(map_PreparedSquare_0, Of_map_PreparedSquare_0)

struct Of_map_Squares_0 {
    static const int OPERANDS = 1, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        const Lanes v1 = constant(constants[0]);
        const Lanes v2 = multiply(v0, v1);
        const Lanes v3 = rounded(v2, constants[1]);
        const Lanes v4 = constant(constants[2]);
        const Lanes v5 = multiply(v3, v4);
        const Lanes v6 = rounded(v5, constants[3]);
        const Lanes v7 = multiply(v6, v6);
        const Lanes v8 = constant(constants[4]);
        const Lanes v9 = add(v7, v8);
        results[0] = v9;
    }
};
FORMULA_KERNEL(map_Squares_0, Of_map_Squares_0)

struct Of_map_Blend_0 {
    static const int OPERANDS = 2, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = constant(constants[0]);
        const Lanes v3 = multiply(v0, v2);
        const Lanes v4 = constant(constants[1]);
        const Lanes v5 = multiply(v1, v4);
        const Lanes v6 = add(v3, v5);
        results[0] = v6;
    }
};
FORMULA_KERNEL(map_Blend_0, Of_map_Blend_0)

struct Of_map_Direction_0 {
    static const int OPERANDS = 4, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        const Lanes v4 = constant(constants[0]);
        const Lanes v5 = multiply(v0, v4);
        const Lanes v6 = rounded(v5, constants[1]);
        const Lanes v7 = constant(constants[2]);
        const Lanes v8 = multiply(v6, v7);
        const Lanes v9 = rounded(v8, constants[3]);
        const Lanes v10 = divide(v1, v2);
        const Lanes v11 = root(v10);
        const Lanes v12 = divide(v9, v11);
        const Lanes v13 = root(v3);
        const Lanes v14 = divide(v12, v13);
        results[0] = v14;
    }
};
FORMULA_KERNEL(map_Direction_0, Of_map_Direction_0)

struct Of_map_Descend_0 {
    static const int OPERANDS = 2, RESULTS = 4, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        const Lanes v2 = constant(constants[0]);
        const Lanes v3 = multiply(v0, v2);
        const Lanes v4 = constant(constants[1]);
        const Lanes v5 = multiply(v1, v4);
        const Lanes v6 = subtract(v3, v5);
        const Lanes v7 = rounded(v6, constants[2]);
        const Lanes v8 = constant(constants[3]);
        const Lanes v9 = multiply(v1, v8);
        const Lanes v10 = constant(constants[4]);
        const Lanes v11 = equals(v9, v10);
        const Lanes v12 = constant(constants[5]);
        const Lanes v13 = subtract(v12, v11);
        const Lanes v14 = equals(v7, v0);
        const Lanes v15 = multiply(v13, v14);
        const Lanes v16 = constant(constants[6]);
        const Lanes v17 = multiply(v7, v16);
        const Lanes v18 = constant(constants[7]);
        const Lanes v19 = equals(v17, v18);
        const Lanes v20 = constant(constants[8]);
        const Lanes v21 = subtract(v20, v19);
        results[0] = v7;
        results[1] = v13;
        results[2] = v15;
        results[3] = v21;
    }
};
FORMULA_KERNEL(map_Descend_0, Of_map_Descend_0)

struct Of_map_Adam_0 {
    static const int OPERANDS = 4, RESULTS = 10, KEPT = 3;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : at == 1 ? EACH : at == 2 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        const Lanes v4 = constant(constants[0]);
        const Lanes v5 = multiply(v3, v4);
        const Lanes v6 = rounded(v5, constants[1]);
        const Lanes v7 = constant(constants[2]);
        const Lanes v8 = multiply(v6, v7);
        const Lanes v9 = rounded(v8, constants[3]);
        const Lanes v10 = constant(constants[4]);
        const Lanes v11 = multiply(v2, v10);
        const Lanes v12 = rounded(v11, constants[5]);
        const Lanes v13 = constant(constants[6]);
        const Lanes v14 = multiply(v9, v13);
        const Lanes v15 = multiply(v14, v9);
        const Lanes v16 = add(v12, v15);
        const Lanes v17 = rounded(v16, constants[7]);
        const Lanes v18 = subtract(v9, v1);
        const Lanes v19 = constant(constants[8]);
        const Lanes v20 = multiply(v18, v19);
        const Lanes v21 = add(v1, v20);
        const Lanes v22 = rounded(v21, constants[9]);
        const Lanes v23 = root(v17);
        const Lanes v24 = rounded(v23, constants[10]);
        const Lanes v25 = constant(constants[11]);
        const Lanes v26 = multiply(v24, v25);
        const Lanes v27 = rounded(v26, constants[12]);
        const Lanes v28 = constant(constants[13]);
        const Lanes v29 = add(v27, v28);
        const Lanes v30 = rounded(v29, constants[14]);
        const Lanes v31 = constant(constants[15]);
        const Lanes v32 = multiply(v22, v31);
        const Lanes v33 = divide(v32, v30);
        const Lanes v34 = constant(constants[16]);
        const Lanes v35 = multiply(v0, v34);
        const Lanes v36 = rounded(v35, constants[17]);
        const Lanes v37 = subtract(v36, v33);
        const Lanes v38 = rounded(v37, constants[18]);
        const Lanes v39 = rounded(v22, constants[19]);
        const Lanes v40 = rounded(v17, constants[20]);
        const Lanes v41 = magnitude(v39);
        const Lanes v42 = constant(constants[21]);
        const Lanes v43 = exceeds(v41, v42);
        const Lanes v44 = constant(constants[22]);
        const Lanes v45 = equals(v33, v44);
        const Lanes v46 = constant(constants[23]);
        const Lanes v47 = subtract(v46, v45);
        const Lanes v48 = constant(constants[24]);
        const Lanes v49 = equals(v33, v48);
        const Lanes v50 = constant(constants[25]);
        const Lanes v51 = subtract(v50, v49);
        const Lanes v52 = equals(v38, v0);
        const Lanes v53 = multiply(v51, v52);
        const Lanes v54 = constant(constants[26]);
        const Lanes v55 = multiply(v38, v54);
        const Lanes v56 = constant(constants[27]);
        const Lanes v57 = equals(v55, v56);
        const Lanes v58 = constant(constants[28]);
        const Lanes v59 = subtract(v58, v57);
        const Lanes v60 = constant(constants[29]);
        const Lanes v61 = multiply(v39, v60);
        const Lanes v62 = add(v61, v40);
        const Lanes v63 = constant(constants[30]);
        const Lanes v64 = multiply(v62, v63);
        const Lanes v65 = constant(constants[31]);
        const Lanes v66 = equals(v64, v65);
        const Lanes v67 = constant(constants[32]);
        const Lanes v68 = subtract(v67, v66);
        const Lanes v69 = constant(constants[33]);
        const Lanes v70 = equals(v30, v69);
        const Lanes v71 = constant(constants[34]);
        const Lanes v72 = equals(v40, v71);
        const Lanes v73 = multiply(v43, v72);
        results[0] = v38;
        results[1] = v39;
        results[2] = v40;
        results[3] = v47;
        results[4] = v53;
        results[5] = v59;
        results[6] = v68;
        results[7] = v70;
        results[8] = v43;
        results[9] = v73;
    }
};
FORMULA_KERNEL(map_Adam_0, Of_map_Adam_0)

struct Of_map_Amsgrad_0 {
    static const int OPERANDS = 5, RESULTS = 10, KEPT = 3;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : at == 1 ? EACH : at == 2 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        [[maybe_unused]] const Lanes v4 = operands[4];
        const Lanes v5 = constant(constants[0]);
        const Lanes v6 = multiply(v3, v5);
        const Lanes v7 = rounded(v6, constants[1]);
        const Lanes v8 = constant(constants[2]);
        const Lanes v9 = multiply(v7, v8);
        const Lanes v10 = rounded(v9, constants[3]);
        const Lanes v11 = constant(constants[4]);
        const Lanes v12 = multiply(v2, v11);
        const Lanes v13 = rounded(v12, constants[5]);
        const Lanes v14 = constant(constants[6]);
        const Lanes v15 = multiply(v10, v14);
        const Lanes v16 = multiply(v15, v10);
        const Lanes v17 = add(v13, v16);
        const Lanes v18 = rounded(v17, constants[7]);
        const Lanes v19 = subtract(v10, v1);
        const Lanes v20 = constant(constants[8]);
        const Lanes v21 = multiply(v19, v20);
        const Lanes v22 = add(v1, v21);
        const Lanes v23 = rounded(v22, constants[9]);
        const Lanes v24 = root(v4);
        const Lanes v25 = rounded(v24, constants[10]);
        const Lanes v26 = constant(constants[11]);
        const Lanes v27 = multiply(v25, v26);
        const Lanes v28 = rounded(v27, constants[12]);
        const Lanes v29 = constant(constants[13]);
        const Lanes v30 = add(v28, v29);
        const Lanes v31 = rounded(v30, constants[14]);
        const Lanes v32 = constant(constants[15]);
        const Lanes v33 = multiply(v23, v32);
        const Lanes v34 = divide(v33, v31);
        const Lanes v35 = constant(constants[16]);
        const Lanes v36 = multiply(v0, v35);
        const Lanes v37 = rounded(v36, constants[17]);
        const Lanes v38 = subtract(v37, v34);
        const Lanes v39 = rounded(v38, constants[18]);
        const Lanes v40 = rounded(v23, constants[19]);
        const Lanes v41 = rounded(v18, constants[20]);
        const Lanes v42 = magnitude(v40);
        const Lanes v43 = constant(constants[21]);
        const Lanes v44 = exceeds(v42, v43);
        const Lanes v45 = constant(constants[22]);
        const Lanes v46 = equals(v34, v45);
        const Lanes v47 = constant(constants[23]);
        const Lanes v48 = subtract(v47, v46);
        const Lanes v49 = constant(constants[24]);
        const Lanes v50 = equals(v34, v49);
        const Lanes v51 = constant(constants[25]);
        const Lanes v52 = subtract(v51, v50);
        const Lanes v53 = equals(v39, v0);
        const Lanes v54 = multiply(v52, v53);
        const Lanes v55 = constant(constants[26]);
        const Lanes v56 = multiply(v39, v55);
        const Lanes v57 = constant(constants[27]);
        const Lanes v58 = equals(v56, v57);
        const Lanes v59 = constant(constants[28]);
        const Lanes v60 = subtract(v59, v58);
        const Lanes v61 = constant(constants[29]);
        const Lanes v62 = multiply(v40, v61);
        const Lanes v63 = add(v62, v41);
        const Lanes v64 = constant(constants[30]);
        const Lanes v65 = multiply(v63, v64);
        const Lanes v66 = constant(constants[31]);
        const Lanes v67 = equals(v65, v66);
        const Lanes v68 = constant(constants[32]);
        const Lanes v69 = subtract(v68, v67);
        const Lanes v70 = constant(constants[33]);
        const Lanes v71 = equals(v31, v70);
        const Lanes v72 = constant(constants[34]);
        const Lanes v73 = equals(v41, v72);
        const Lanes v74 = multiply(v44, v73);
        results[0] = v39;
        results[1] = v40;
        results[2] = v41;
        results[3] = v48;
        results[4] = v54;
        results[5] = v60;
        results[6] = v69;
        results[7] = v71;
        results[8] = v44;
        results[9] = v74;
    }
};
FORMULA_KERNEL(map_Amsgrad_0, Of_map_Amsgrad_0)

struct Of_map_Greatest_0 {
    static const int OPERANDS = 4, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        const Lanes v4 = constant(constants[0]);
        const Lanes v5 = multiply(v3, v4);
        const Lanes v6 = rounded(v5, constants[1]);
        const Lanes v7 = constant(constants[2]);
        const Lanes v8 = multiply(v6, v7);
        const Lanes v9 = rounded(v8, constants[3]);
        const Lanes v10 = constant(constants[4]);
        const Lanes v11 = multiply(v2, v10);
        const Lanes v12 = rounded(v11, constants[5]);
        const Lanes v13 = constant(constants[6]);
        const Lanes v14 = multiply(v9, v13);
        const Lanes v15 = multiply(v14, v9);
        const Lanes v16 = add(v12, v15);
        const Lanes v17 = rounded(v16, constants[7]);
        const Lanes v18 = exceeds(v0, v17);
        const Lanes v19 = pick(v18, v0, v17);
        results[0] = v19;
    }
};
FORMULA_KERNEL(map_Greatest_0, Of_map_Greatest_0)

struct Of_map_Adam_1 {
    static const int OPERANDS = 4, RESULTS = 10, KEPT = 3;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : at == 1 ? EACH : at == 2 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        const Lanes v4 = constant(constants[0]);
        const Lanes v5 = multiply(v3, v4);
        const Lanes v6 = rounded(v5, constants[1]);
        const Lanes v7 = constant(constants[2]);
        const Lanes v8 = multiply(v6, v7);
        const Lanes v9 = rounded(v8, constants[3]);
        const Lanes v10 = constant(constants[4]);
        const Lanes v11 = multiply(v0, v10);
        const Lanes v12 = add(v9, v11);
        const Lanes v13 = rounded(v12, constants[5]);
        const Lanes v14 = constant(constants[6]);
        const Lanes v15 = multiply(v2, v14);
        const Lanes v16 = rounded(v15, constants[7]);
        const Lanes v17 = constant(constants[8]);
        const Lanes v18 = multiply(v13, v17);
        const Lanes v19 = multiply(v18, v13);
        const Lanes v20 = add(v16, v19);
        const Lanes v21 = rounded(v20, constants[9]);
        const Lanes v22 = subtract(v13, v1);
        const Lanes v23 = constant(constants[10]);
        const Lanes v24 = multiply(v22, v23);
        const Lanes v25 = add(v1, v24);
        const Lanes v26 = rounded(v25, constants[11]);
        const Lanes v27 = root(v21);
        const Lanes v28 = rounded(v27, constants[12]);
        const Lanes v29 = constant(constants[13]);
        const Lanes v30 = multiply(v28, v29);
        const Lanes v31 = rounded(v30, constants[14]);
        const Lanes v32 = constant(constants[15]);
        const Lanes v33 = add(v31, v32);
        const Lanes v34 = rounded(v33, constants[16]);
        const Lanes v35 = constant(constants[17]);
        const Lanes v36 = multiply(v26, v35);
        const Lanes v37 = divide(v36, v34);
        const Lanes v38 = constant(constants[18]);
        const Lanes v39 = multiply(v0, v38);
        const Lanes v40 = rounded(v39, constants[19]);
        const Lanes v41 = subtract(v40, v37);
        const Lanes v42 = rounded(v41, constants[20]);
        const Lanes v43 = rounded(v26, constants[21]);
        const Lanes v44 = rounded(v21, constants[22]);
        const Lanes v45 = magnitude(v43);
        const Lanes v46 = constant(constants[23]);
        const Lanes v47 = exceeds(v45, v46);
        const Lanes v48 = constant(constants[24]);
        const Lanes v49 = equals(v37, v48);
        const Lanes v50 = constant(constants[25]);
        const Lanes v51 = subtract(v50, v49);
        const Lanes v52 = constant(constants[26]);
        const Lanes v53 = equals(v37, v52);
        const Lanes v54 = constant(constants[27]);
        const Lanes v55 = subtract(v54, v53);
        const Lanes v56 = equals(v42, v0);
        const Lanes v57 = multiply(v55, v56);
        const Lanes v58 = constant(constants[28]);
        const Lanes v59 = multiply(v42, v58);
        const Lanes v60 = constant(constants[29]);
        const Lanes v61 = equals(v59, v60);
        const Lanes v62 = constant(constants[30]);
        const Lanes v63 = subtract(v62, v61);
        const Lanes v64 = constant(constants[31]);
        const Lanes v65 = multiply(v43, v64);
        const Lanes v66 = add(v65, v44);
        const Lanes v67 = constant(constants[32]);
        const Lanes v68 = multiply(v66, v67);
        const Lanes v69 = constant(constants[33]);
        const Lanes v70 = equals(v68, v69);
        const Lanes v71 = constant(constants[34]);
        const Lanes v72 = subtract(v71, v70);
        const Lanes v73 = constant(constants[35]);
        const Lanes v74 = equals(v34, v73);
        const Lanes v75 = constant(constants[36]);
        const Lanes v76 = equals(v44, v75);
        const Lanes v77 = multiply(v47, v76);
        results[0] = v42;
        results[1] = v43;
        results[2] = v44;
        results[3] = v51;
        results[4] = v57;
        results[5] = v63;
        results[6] = v72;
        results[7] = v74;
        results[8] = v47;
        results[9] = v77;
    }
};
FORMULA_KERNEL(map_Adam_1, Of_map_Adam_1)

struct Of_map_Amsgrad_1 {
    static const int OPERANDS = 5, RESULTS = 10, KEPT = 3;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : at == 1 ? EACH : at == 2 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        [[maybe_unused]] const Lanes v4 = operands[4];
        const Lanes v5 = constant(constants[0]);
        const Lanes v6 = multiply(v3, v5);
        const Lanes v7 = rounded(v6, constants[1]);
        const Lanes v8 = constant(constants[2]);
        const Lanes v9 = multiply(v7, v8);
        const Lanes v10 = rounded(v9, constants[3]);
        const Lanes v11 = constant(constants[4]);
        const Lanes v12 = multiply(v0, v11);
        const Lanes v13 = add(v10, v12);
        const Lanes v14 = rounded(v13, constants[5]);
        const Lanes v15 = constant(constants[6]);
        const Lanes v16 = multiply(v2, v15);
        const Lanes v17 = rounded(v16, constants[7]);
        const Lanes v18 = constant(constants[8]);
        const Lanes v19 = multiply(v14, v18);
        const Lanes v20 = multiply(v19, v14);
        const Lanes v21 = add(v17, v20);
        const Lanes v22 = rounded(v21, constants[9]);
        const Lanes v23 = subtract(v14, v1);
        const Lanes v24 = constant(constants[10]);
        const Lanes v25 = multiply(v23, v24);
        const Lanes v26 = add(v1, v25);
        const Lanes v27 = rounded(v26, constants[11]);
        const Lanes v28 = root(v4);
        const Lanes v29 = rounded(v28, constants[12]);
        const Lanes v30 = constant(constants[13]);
        const Lanes v31 = multiply(v29, v30);
        const Lanes v32 = rounded(v31, constants[14]);
        const Lanes v33 = constant(constants[15]);
        const Lanes v34 = add(v32, v33);
        const Lanes v35 = rounded(v34, constants[16]);
        const Lanes v36 = constant(constants[17]);
        const Lanes v37 = multiply(v27, v36);
        const Lanes v38 = divide(v37, v35);
        const Lanes v39 = constant(constants[18]);
        const Lanes v40 = multiply(v0, v39);
        const Lanes v41 = rounded(v40, constants[19]);
        const Lanes v42 = subtract(v41, v38);
        const Lanes v43 = rounded(v42, constants[20]);
        const Lanes v44 = rounded(v27, constants[21]);
        const Lanes v45 = rounded(v22, constants[22]);
        const Lanes v46 = magnitude(v44);
        const Lanes v47 = constant(constants[23]);
        const Lanes v48 = exceeds(v46, v47);
        const Lanes v49 = constant(constants[24]);
        const Lanes v50 = equals(v38, v49);
        const Lanes v51 = constant(constants[25]);
        const Lanes v52 = subtract(v51, v50);
        const Lanes v53 = constant(constants[26]);
        const Lanes v54 = equals(v38, v53);
        const Lanes v55 = constant(constants[27]);
        const Lanes v56 = subtract(v55, v54);
        const Lanes v57 = equals(v43, v0);
        const Lanes v58 = multiply(v56, v57);
        const Lanes v59 = constant(constants[28]);
        const Lanes v60 = multiply(v43, v59);
        const Lanes v61 = constant(constants[29]);
        const Lanes v62 = equals(v60, v61);
        const Lanes v63 = constant(constants[30]);
        const Lanes v64 = subtract(v63, v62);
        const Lanes v65 = constant(constants[31]);
        const Lanes v66 = multiply(v44, v65);
        const Lanes v67 = add(v66, v45);
        const Lanes v68 = constant(constants[32]);
        const Lanes v69 = multiply(v67, v68);
        const Lanes v70 = constant(constants[33]);
        const Lanes v71 = equals(v69, v70);
        const Lanes v72 = constant(constants[34]);
        const Lanes v73 = subtract(v72, v71);
        const Lanes v74 = constant(constants[35]);
        const Lanes v75 = equals(v35, v74);
        const Lanes v76 = constant(constants[36]);
        const Lanes v77 = equals(v45, v76);
        const Lanes v78 = multiply(v48, v77);
        results[0] = v43;
        results[1] = v44;
        results[2] = v45;
        results[3] = v52;
        results[4] = v58;
        results[5] = v64;
        results[6] = v73;
        results[7] = v75;
        results[8] = v48;
        results[9] = v78;
    }
};
FORMULA_KERNEL(map_Amsgrad_1, Of_map_Amsgrad_1)

struct Of_map_Greatest_1 {
    static const int OPERANDS = 4, RESULTS = 1, KEPT = 1;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        const Lanes v4 = constant(constants[0]);
        const Lanes v5 = multiply(v3, v4);
        const Lanes v6 = rounded(v5, constants[1]);
        const Lanes v7 = constant(constants[2]);
        const Lanes v8 = multiply(v6, v7);
        const Lanes v9 = rounded(v8, constants[3]);
        const Lanes v10 = constant(constants[4]);
        const Lanes v11 = multiply(v1, v10);
        const Lanes v12 = add(v9, v11);
        const Lanes v13 = rounded(v12, constants[5]);
        const Lanes v14 = constant(constants[6]);
        const Lanes v15 = multiply(v2, v14);
        const Lanes v16 = rounded(v15, constants[7]);
        const Lanes v17 = constant(constants[8]);
        const Lanes v18 = multiply(v13, v17);
        const Lanes v19 = multiply(v18, v13);
        const Lanes v20 = add(v16, v19);
        const Lanes v21 = rounded(v20, constants[9]);
        const Lanes v22 = exceeds(v0, v21);
        const Lanes v23 = pick(v22, v0, v21);
        results[0] = v23;
    }
};
FORMULA_KERNEL(map_Greatest_1, Of_map_Greatest_1)

struct Of_map_Lion_0 {
    static const int OPERANDS = 3, RESULTS = 6, KEPT = 2;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : at == 1 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        const Lanes v3 = constant(constants[0]);
        const Lanes v4 = multiply(v2, v3);
        const Lanes v5 = rounded(v4, constants[1]);
        const Lanes v6 = constant(constants[2]);
        const Lanes v7 = multiply(v5, v6);
        const Lanes v8 = rounded(v7, constants[3]);
        const Lanes v9 = constant(constants[4]);
        const Lanes v10 = subtract(v1, v8);
        const Lanes v11 = constant(constants[5]);
        const Lanes v12 = multiply(v10, v11);
        const Lanes v13 = add(v8, v12);
        const Lanes v14 = subtract(v1, v8);
        const Lanes v15 = constant(constants[6]);
        const Lanes v16 = multiply(v14, v15);
        const Lanes v17 = add(v8, v16);
        const Lanes v18 = exceeds(v13, v9);
        const Lanes v19 = exceeds(v9, v13);
        const Lanes v20 = subtract(v18, v19);
        const Lanes v21 = constant(constants[7]);
        const Lanes v22 = multiply(v13, v21);
        const Lanes v23 = add(v20, v22);
        const Lanes v24 = constant(constants[8]);
        const Lanes v25 = multiply(v0, v24);
        const Lanes v26 = rounded(v25, constants[9]);
        const Lanes v27 = constant(constants[10]);
        const Lanes v28 = multiply(v23, v27);
        const Lanes v29 = subtract(v26, v28);
        const Lanes v30 = rounded(v29, constants[11]);
        const Lanes v31 = constant(constants[12]);
        const Lanes v32 = multiply(v23, v31);
        const Lanes v33 = constant(constants[13]);
        const Lanes v34 = equals(v32, v33);
        const Lanes v35 = constant(constants[14]);
        const Lanes v36 = subtract(v35, v34);
        const Lanes v37 = equals(v30, v0);
        const Lanes v38 = multiply(v36, v37);
        const Lanes v39 = constant(constants[15]);
        const Lanes v40 = multiply(v30, v39);
        const Lanes v41 = constant(constants[16]);
        const Lanes v42 = equals(v40, v41);
        const Lanes v43 = constant(constants[17]);
        const Lanes v44 = subtract(v43, v42);
        const Lanes v45 = constant(constants[18]);
        const Lanes v46 = multiply(v17, v45);
        const Lanes v47 = constant(constants[19]);
        const Lanes v48 = equals(v46, v47);
        const Lanes v49 = constant(constants[20]);
        const Lanes v50 = subtract(v49, v48);
        results[0] = v30;
        results[1] = v17;
        results[2] = v36;
        results[3] = v38;
        results[4] = v44;
        results[5] = v50;
    }
};
FORMULA_KERNEL(map_Lion_0, Of_map_Lion_0)

struct Of_map_RmsProp_0 {
    static const int OPERANDS = 4, RESULTS = 8, KEPT = 3;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : at == 1 ? EACH : at == 2 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        const Lanes v4 = constant(constants[0]);
        const Lanes v5 = multiply(v3, v4);
        const Lanes v6 = rounded(v5, constants[1]);
        const Lanes v7 = constant(constants[2]);
        const Lanes v8 = multiply(v6, v7);
        const Lanes v9 = rounded(v8, constants[3]);
        const Lanes v10 = constant(constants[4]);
        const Lanes v11 = multiply(v0, v10);
        const Lanes v12 = add(v9, v11);
        const Lanes v13 = rounded(v12, constants[5]);
        const Lanes v14 = constant(constants[6]);
        const Lanes v15 = multiply(v1, v14);
        const Lanes v16 = rounded(v15, constants[7]);
        const Lanes v17 = constant(constants[8]);
        const Lanes v18 = multiply(v13, v17);
        const Lanes v19 = multiply(v18, v13);
        const Lanes v20 = add(v16, v19);
        const Lanes v21 = rounded(v20, constants[9]);
        const Lanes v22 = root(v21);
        const Lanes v23 = rounded(v22, constants[10]);
        const Lanes v24 = constant(constants[11]);
        const Lanes v25 = add(v23, v24);
        const Lanes v26 = rounded(v25, constants[12]);
        const Lanes v27 = constant(constants[13]);
        const Lanes v28 = multiply(v13, v27);
        const Lanes v29 = divide(v28, v26);
        const Lanes v30 = subtract(v0, v29);
        const Lanes v31 = rounded(v30, constants[14]);
        const Lanes v32 = constant(constants[15]);
        const Lanes v33 = equals(v29, v32);
        const Lanes v34 = constant(constants[16]);
        const Lanes v35 = subtract(v34, v33);
        const Lanes v36 = equals(v31, v0);
        const Lanes v37 = multiply(v35, v36);
        const Lanes v38 = constant(constants[17]);
        const Lanes v39 = multiply(v31, v38);
        const Lanes v40 = constant(constants[18]);
        const Lanes v41 = equals(v39, v40);
        const Lanes v42 = constant(constants[19]);
        const Lanes v43 = subtract(v42, v41);
        const Lanes v44 = constant(constants[20]);
        const Lanes v45 = multiply(v21, v44);
        const Lanes v46 = constant(constants[21]);
        const Lanes v47 = equals(v45, v46);
        const Lanes v48 = constant(constants[22]);
        const Lanes v49 = subtract(v48, v47);
        const Lanes v50 = constant(constants[23]);
        const Lanes v51 = equals(v26, v50);
        results[0] = v31;
        results[1] = v21;
        results[2] = v2;
        results[3] = v35;
        results[4] = v37;
        results[5] = v43;
        results[6] = v49;
        results[7] = v51;
    }
};
FORMULA_KERNEL(map_RmsProp_0, Of_map_RmsProp_0)

struct Of_map_RmsProp_1 {
    static const int OPERANDS = 4, RESULTS = 8, KEPT = 3;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : at == 1 ? EACH : at == 2 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        [[maybe_unused]] const Lanes v3 = operands[3];
        const Lanes v4 = constant(constants[0]);
        const Lanes v5 = multiply(v3, v4);
        const Lanes v6 = rounded(v5, constants[1]);
        const Lanes v7 = constant(constants[2]);
        const Lanes v8 = multiply(v6, v7);
        const Lanes v9 = rounded(v8, constants[3]);
        const Lanes v10 = constant(constants[4]);
        const Lanes v11 = multiply(v0, v10);
        const Lanes v12 = add(v9, v11);
        const Lanes v13 = rounded(v12, constants[5]);
        const Lanes v14 = constant(constants[6]);
        const Lanes v15 = multiply(v1, v14);
        const Lanes v16 = rounded(v15, constants[7]);
        const Lanes v17 = constant(constants[8]);
        const Lanes v18 = multiply(v13, v17);
        const Lanes v19 = multiply(v18, v13);
        const Lanes v20 = add(v16, v19);
        const Lanes v21 = rounded(v20, constants[9]);
        const Lanes v22 = root(v21);
        const Lanes v23 = rounded(v22, constants[10]);
        const Lanes v24 = constant(constants[11]);
        const Lanes v25 = add(v23, v24);
        const Lanes v26 = rounded(v25, constants[12]);
        const Lanes v27 = constant(constants[13]);
        const Lanes v28 = multiply(v2, v27);
        const Lanes v29 = rounded(v28, constants[14]);
        const Lanes v30 = divide(v13, v26);
        const Lanes v31 = add(v29, v30);
        const Lanes v32 = rounded(v31, constants[15]);
        const Lanes v33 = constant(constants[16]);
        const Lanes v34 = multiply(v32, v33);
        const Lanes v35 = subtract(v0, v34);
        const Lanes v36 = rounded(v35, constants[17]);
        const Lanes v37 = constant(constants[18]);
        const Lanes v38 = equals(v34, v37);
        const Lanes v39 = constant(constants[19]);
        const Lanes v40 = subtract(v39, v38);
        const Lanes v41 = equals(v36, v0);
        const Lanes v42 = multiply(v40, v41);
        const Lanes v43 = constant(constants[20]);
        const Lanes v44 = multiply(v36, v43);
        const Lanes v45 = constant(constants[21]);
        const Lanes v46 = equals(v44, v45);
        const Lanes v47 = constant(constants[22]);
        const Lanes v48 = subtract(v47, v46);
        const Lanes v49 = constant(constants[23]);
        const Lanes v50 = multiply(v21, v49);
        const Lanes v51 = constant(constants[24]);
        const Lanes v52 = equals(v50, v51);
        const Lanes v53 = constant(constants[25]);
        const Lanes v54 = subtract(v53, v52);
        const Lanes v55 = constant(constants[26]);
        const Lanes v56 = equals(v26, v55);
        results[0] = v36;
        results[1] = v21;
        results[2] = v32;
        results[3] = v40;
        results[4] = v42;
        results[5] = v48;
        results[6] = v54;
        results[7] = v56;
    }
};
FORMULA_KERNEL(map_RmsProp_1, Of_map_RmsProp_1)

struct Of_map_Sgd_0 {
    static const int OPERANDS = 3, RESULTS = 6, KEPT = 2;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : at == 1 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        const Lanes v3 = constant(constants[0]);
        const Lanes v4 = multiply(v2, v3);
        const Lanes v5 = rounded(v4, constants[1]);
        const Lanes v6 = constant(constants[2]);
        const Lanes v7 = multiply(v5, v6);
        const Lanes v8 = rounded(v7, constants[3]);
        const Lanes v9 = constant(constants[4]);
        const Lanes v10 = multiply(v0, v9);
        const Lanes v11 = add(v8, v10);
        const Lanes v12 = rounded(v11, constants[5]);
        const Lanes v13 = constant(constants[6]);
        const Lanes v14 = multiply(v1, v13);
        const Lanes v15 = rounded(v14, constants[7]);
        const Lanes v16 = add(v15, v12);
        const Lanes v17 = rounded(v16, constants[8]);
        const Lanes v18 = constant(constants[9]);
        const Lanes v19 = multiply(v17, v18);
        const Lanes v20 = subtract(v0, v19);
        const Lanes v21 = rounded(v20, constants[10]);
        const Lanes v22 = rounded(v17, constants[11]);
        const Lanes v23 = constant(constants[12]);
        const Lanes v24 = equals(v19, v23);
        const Lanes v25 = constant(constants[13]);
        const Lanes v26 = subtract(v25, v24);
        const Lanes v27 = equals(v21, v0);
        const Lanes v28 = multiply(v26, v27);
        const Lanes v29 = constant(constants[14]);
        const Lanes v30 = multiply(v21, v29);
        const Lanes v31 = constant(constants[15]);
        const Lanes v32 = equals(v30, v31);
        const Lanes v33 = constant(constants[16]);
        const Lanes v34 = subtract(v33, v32);
        const Lanes v35 = constant(constants[17]);
        const Lanes v36 = multiply(v22, v35);
        const Lanes v37 = constant(constants[18]);
        const Lanes v38 = equals(v36, v37);
        const Lanes v39 = constant(constants[19]);
        const Lanes v40 = subtract(v39, v38);
        results[0] = v21;
        results[1] = v22;
        results[2] = v26;
        results[3] = v28;
        results[4] = v34;
        results[5] = v40;
    }
};
FORMULA_KERNEL(map_Sgd_0, Of_map_Sgd_0)

struct Of_map_Sgd_1 {
    static const int OPERANDS = 3, RESULTS = 6, KEPT = 2;
    static INLINE Fate fate(int at) { return at == 0 ? EACH : at == 1 ? EACH : TOTAL; }
    static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {
        [[maybe_unused]] const Lanes v0 = operands[0];
        [[maybe_unused]] const Lanes v1 = operands[1];
        [[maybe_unused]] const Lanes v2 = operands[2];
        const Lanes v3 = constant(constants[0]);
        const Lanes v4 = multiply(v2, v3);
        const Lanes v5 = rounded(v4, constants[1]);
        const Lanes v6 = constant(constants[2]);
        const Lanes v7 = multiply(v5, v6);
        const Lanes v8 = rounded(v7, constants[3]);
        const Lanes v9 = constant(constants[4]);
        const Lanes v10 = multiply(v0, v9);
        const Lanes v11 = add(v8, v10);
        const Lanes v12 = rounded(v11, constants[5]);
        const Lanes v13 = constant(constants[6]);
        const Lanes v14 = multiply(v1, v13);
        const Lanes v15 = rounded(v14, constants[7]);
        const Lanes v16 = add(v15, v12);
        const Lanes v17 = rounded(v16, constants[8]);
        const Lanes v18 = constant(constants[9]);
        const Lanes v19 = multiply(v17, v18);
        const Lanes v20 = add(v12, v19);
        const Lanes v21 = rounded(v20, constants[10]);
        const Lanes v22 = constant(constants[11]);
        const Lanes v23 = multiply(v21, v22);
        const Lanes v24 = subtract(v0, v23);
        const Lanes v25 = rounded(v24, constants[12]);
        const Lanes v26 = rounded(v17, constants[13]);
        const Lanes v27 = constant(constants[14]);
        const Lanes v28 = equals(v23, v27);
        const Lanes v29 = constant(constants[15]);
        const Lanes v30 = subtract(v29, v28);
        const Lanes v31 = equals(v25, v0);
        const Lanes v32 = multiply(v30, v31);
        const Lanes v33 = constant(constants[16]);
        const Lanes v34 = multiply(v25, v33);
        const Lanes v35 = constant(constants[17]);
        const Lanes v36 = equals(v34, v35);
        const Lanes v37 = constant(constants[18]);
        const Lanes v38 = subtract(v37, v36);
        const Lanes v39 = constant(constants[19]);
        const Lanes v40 = multiply(v26, v39);
        const Lanes v41 = constant(constants[20]);
        const Lanes v42 = equals(v40, v41);
        const Lanes v43 = constant(constants[21]);
        const Lanes v44 = subtract(v43, v42);
        results[0] = v25;
        results[1] = v26;
        results[2] = v30;
        results[3] = v32;
        results[4] = v38;
        results[5] = v44;
    }
};
FORMULA_KERNEL(map_Sgd_1, Of_map_Sgd_1)
