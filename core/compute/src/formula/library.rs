//! A crate's formulas, and the CUDA source that is printed from them.

use std::fmt::Write;

use super::trace::{Step, Steps};
use super::{Fate, Program};

pub struct Library {
    /// One of each formula, with constants that make it a fair test. A formula whose steps depend on its constants is
    /// listed once for each way that they can go.
    pub programs: Vec<Box<dyn Program>>,
    /// [`Library::source`], compiled.
    pub ptx: &'static str,
}

impl Library {
    /// Each program with the name of its kernel.
    pub(crate) fn kernels(&self) -> impl Iterator<Item = (String, &dyn Program)> {
        self.programs.iter().enumerate().map(|(at, program)| {
            let earlier = self.programs[..at].iter().filter(|other| other.name() == program.name()).count();
            (format!("map_{}_{earlier}", program.name()), &**program)
        })
    }

    pub fn source(&self) -> String {
        let mut source = "// Printed from the crate's formulas. After changing one, run `.ci/cuda --write`.\n\n\
                          #include \"map.cuh\"\n"
            .to_owned();
        for (name, program) in self.kernels() {
            let (trace, fates) = (program.trace(), program.fates());
            let (operands, results) = (trace.operands(), fates.len());
            let kept = fates.iter().filter(|&&fate| fate != Fate::Total).count();
            let fate = |(at, fate): (usize, &Fate)| match fate {
                Fate::Each => format!("at == {at} ? EACH : "),
                Fate::RowSum => format!("at == {at} ? ROW_SUM : "),
                Fate::RowMax => format!("at == {at} ? ROW_MAX : "),
                Fate::Total => String::new(),
            };
            let (fates, body): (String, _) = (fates.iter().enumerate().map(fate).collect(), body(&trace.steps));
            _ = write!(
                source,
                "\nstruct Of_{name} {{\n    \
                     static const int OPERANDS = {operands}, RESULTS = {results}, KEPT = {kept};\n    \
                     static INLINE Fate fate(int at) {{ return {fates}TOTAL; }}\n    \
                     static INLINE void apply(const Lanes *operands, const unsigned *constants, Lanes *results) {{\n\
                 {body}    }}\n\
                 }};\n\
                 FORMULA_KERNEL({name}, Of_{name})\n"
            );
        }
        source
    }
}

fn body(Steps { steps, results }: &Steps) -> String {
    let step = |(at, step): (usize, &Step)| {
        let value = match *step {
            Step::Operand => return format!("        [[maybe_unused]] const Lanes v{at} = operands[{at}];\n"),
            Step::Constant(place) => format!("constant(constants[{place}])"),
            Step::Round(x, place) => format!("rounded(v{x}, constants[{place}])"),
            Step::Unary(function, x) => format!("{function}(v{x})"),
            Step::Binary(function, a, b) => format!("{function}(v{a}, v{b})"),
            Step::Pick(flag, yes, no) => format!("pick(v{flag}, v{yes}, v{no})"),
        };
        format!("        const Lanes v{at} = {value};\n")
    };
    let result = |(at, place)| format!("        results[{at}] = v{place};\n");
    steps.iter().enumerate().map(step).chain(results.iter().enumerate().map(result)).collect()
}
