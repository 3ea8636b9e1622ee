use ckpt_audit_sdk::text::list;
use ckpt_audit_sdk::{Finding, Observation, Observed, Report, Result, Rule, Run};

pub const RULE: Rule = Rule::new(
    "unsafe-pickle",
    "Loading the file in Python would run a command or code",
    "A pickle is a program: it names functions and calls them as it loads. audit only reads it. This rule is an error \
     when the pickle reaches for the shell, the interpreter, the network or the file system.\n\n\
     Classes from outside PyTorch and its usual companions are a note: loading needs their code, and \
     weights_only=False. No list of dangerous names is complete, so a pass is no proof that a stranger's file is \
     safe.\n\n\
     Do not load the file. Ask for safetensors, which hold no code.",
);

/// Modules that no checkpoint has a use for.
const DANGEROUS_MODULES: &[&str] = &[
    "os",
    "posix",
    "nt",
    "subprocess",
    "_posixsubprocess",
    "sys",
    "socket",
    "_socket",
    "ssl",
    "shutil",
    "runpy",
    "importlib",
    "imp",
    "zipimport",
    "pty",
    "ctypes",
    "_ctypes",
    "pdb",
    "bdb",
    "timeit",
    "cProfile",
    "codeop",
    "webbrowser",
    "requests",
    "httpx",
    "aiohttp",
    "httplib",
    "urllib2",
    "ftplib",
    "smtplib",
    "marshal",
    "pickle",
    "_pickle",
    "cPickle",
    "pip",
    "ensurepip",
    "venv",
    "pkgutil",
    "pydoc",
    "doctest",
    "idlelib",
    "asyncio",
];
/// Beginnings of dangerous names, in modules that also have harmless ones or that a project might reuse the name of.
const DANGEROUS_NAMES: &[&str] = &[
    "code.Interactive",
    "code.interact",
    "commands.get",
    "profile.run",
    "profile.Profile",
    "trace.Trace",
    "http.client.",
    "urllib.request.",
    "urllib.url",
    "io.open",
    "_io.open",
    "io.FileIO",
    "_io.FileIO",
    "codecs.open",
    "platform.popen",
    "types.CodeType",
    "types.FunctionType",
    "operator.attrgetter",
    "operator.methodcaller",
    "_operator.attrgetter",
    "_operator.methodcaller",
    "multiprocessing.util.spawn",
    "multiprocessing.context.Process",
    "dill.load",
    "dill._dill.load",
    "dill._dill._create_code",
    "dill._dill._create_filehandle",
    "cloudpickle.cloudpickle._make_function",
    "joblib.load",
    "pandas.read_pickle",
    "pandas.io.pickle.",
    "yaml.load",
    "yaml.unsafe_load",
    "numpy.load",
    "numpy.testing.",
    "numpy.f2py.",
    "torch.load",
    "torch.serialization.load",
    "torch.hub.",
    "torch.utils.cpp_extension.",
    "torch.utils.collect_env.",
    "torch.utils.bottleneck.",
    "torch._dynamo.guards.",
    "torch._inductor.codecache.",
    "torch.jit.unsupported_tensor_ops.",
];
const DANGEROUS_BUILTINS: &[&str] = &[
    "eval",
    "exec",
    "execfile",
    "compile",
    "open",
    "file",
    "input",
    "breakpoint",
    "globals",
    "locals",
    "vars",
    "apply",
];
/// Attributes that lead from any object to the interpreter, or write files.
const DANGEROUS_ATTRIBUTES: &[&str] = &[
    "__import__",
    "__globals__",
    "__builtins__",
    "__subclasses__",
    "__getattribute__",
    "__code__",
    "<computed>",
    "os",
    "subprocess",
    "system",
    "popen",
    "write_text",
    "write_bytes",
    "unlink",
];
const HARMLESS_NAMES: &[&str] =
    &["os.stat_result", "posix.stat_result", "os.terminal_size", "os.path.", "ctypes.c_", "ssl.Purpose"];
const FAMILIAR_MODULES: &[&str] = &[
    "torch",
    "__torch__",
    "numpy",
    "collections",
    "builtins",
    "_codecs",
    "copyreg",
    "argparse",
    "pathlib",
    "datetime",
    "transformers",
    "trl",
    "accelerate",
    "peft",
    "deepspeed",
    "<object>",
];

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    for file in run.files() {
        let globals = || file.observations.iter().filter(|seen| seen.kind == Observed::PickleGlobal);
        let dangerous: Vec<_> = globals().filter(|seen| is_dangerous(&seen.subject)).collect();
        let foreign: Vec<_> = globals().filter(|seen| !FAMILIAR_MODULES.contains(&module_of(&seen.subject))).collect();
        let finding = if !dangerous.is_empty() {
            let uses = dangerous.iter().map(|seen| if seen.amount > 0 { &seen.detail } else { &seen.subject });
            Finding::error(&RULE, format!("loading it in Python would run {}", list(uses, 4)))
                .fix("do not load it with torch.load or pickle; ask its author for safetensors")
                .evidence("globals", names(&dangerous))
        } else if !foreign.is_empty() {
            Finding::note(&RULE, format!("loading it in Python needs the code of {}", list(names(&foreign), 4)))
                .fix("if you trust the file, make that code importable and allow it with torch.serialization.add_safe_globals")
                .evidence("globals", names(&foreign))
        } else {
            continue;
        };
        report.add(finding.file(file));
    }
    Ok(())
}

fn names<'a>(globals: &[&'a Observation]) -> Vec<&'a str> {
    globals.iter().map(|seen| seen.subject.as_str()).collect()
}

fn module_of(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

fn is_dangerous(name: &str) -> bool {
    let parts: Vec<_> = name.split('.').collect();
    let starts_with_any = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    // Protocol 4 follows dots, so any module that imports `os` leads to it. A project's own `system.py` does not.
    let is_reached = |(at, part): (usize, &&str)| {
        DANGEROUS_ATTRIBUTES.contains(part) && (*part != "system" || at + 1 == parts.len())
    };
    parts.iter().enumerate().skip(1).any(is_reached)
        || parts.windows(2).any(|pair| pair[0] == "builtins" && DANGEROUS_BUILTINS.contains(&pair[1]))
        || (DANGEROUS_MODULES.contains(&parts[0]) || starts_with_any(DANGEROUS_NAMES))
            && !starts_with_any(HARMLESS_NAMES)
}

#[cfg(test)]
mod tests {
    use super::is_dangerous;

    #[test]
    fn ways_to_the_interpreter_are_dangerous() {
        for name in [
            "posix.system",
            "builtins.eval",
            "builtins.__import__",
            "torch.serialization.os.system",
            "<object>.__globals__",
            "runpy._run_code",
        ] {
            assert!(is_dangerous(name), "{name}");
        }
    }

    #[test]
    fn lookalikes_are_not() {
        for name in [
            "builtins.getattr",
            "builtins.set",
            "code.models.Net",
            "lab.system.Trainer",
            "oscar.Model",
            "<object>.forward",
            "os.stat_result",
        ] {
            assert!(!is_dangerous(name), "{name}");
        }
    }
}
