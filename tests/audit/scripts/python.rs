use super::gives;
use crate::harness::Scratch;

/// `HALF` and `FULL` stand for loading a model in float16 and float32.
#[track_caller]
fn dtypes(cases: &[(&str, &str)]) {
    let spell = |text: &str| {
        let text = text.replace("HALF", "LOAD(torch.float16)").replace("FULL", "LOAD(torch.float32)");
        format!("lr = 1e-5\n{}", text.replace("LOAD(", "AutoModel.from_pretrained('m', dtype="))
    };
    gives("a.py", "dtype", &cases.iter().map(|(text, wanted)| (spell(text), *wanted)).collect::<Vec<_>>());
}

#[test]
fn settings_survive_what_is_done_to_a_model() {
    let halves = [
        "model = HALF.cuda()",
        "m = HALF.to(device).train()",
        "model = HALF\nmodel = model.to('cuda:0')",
        "model = HALF\nmodel = accelerator.prepare(model)",
        "model = HALF\nmodel, optimizer, rows = accelerator.prepare(model, optimizer, rows)",
        "model = HALF\nmodel = DDP(torch.compile(model), device_ids=[0])",
        "model = HALF\nmodel = prepare_model_for_kbit_training(model)",
        "model = HALF\nmodel = customise(model)",
        "model, tokenizer = HALF",
        "tokenizer, model = Tokenizer(), HALF",
        "HALF",
        "model = FULL\nmodel.half()",
        "model = FULL\nmodel.cuda().to(device, torch.float16)",
        "model = FULL.to(dtype=torch.half)",
        "model = Net().half().cuda()",
        "dtype = torch.float32\nmodel = LOAD(dtype)\nmodel.half()",
        "model = HALF\nmodel.lm_head.float()\nloss = logits.float()",
        "model = HALF\nref_model = FULL",
        "model = LOAD(getattr(torch, 'float16'))",
        "kw = dict(dtype=torch.float32)\nkw.update(dtype=torch.float16)\nmodel = A.from_pretrained('m', **kw)",
    ];
    dtypes(&halves.map(|text| (text, "float16")));
    dtypes(&[
        ("model = HALF\nmodel = model.float()", "float32"),
        ("model = FULL\nx = batch.half()\nwith torch.autocast('cuda', dtype=torch.float16):\n model(x)", "float32"),
        ("model = FULL\nmodel.to(args.dtype)", "?"),
        ("model = LOAD(pick(prefer='half'))", "?"),
        ("model = AutoModel.from_pretrained('m', **kwargs)", "?"),
        ("trainer = Trainer(model=model, args=TrainingArguments(**load()))", "?"),
    ]);
}

#[test]
fn blocks_and_functions_are_followed() {
    let halves = [
        "def main():\n with a() as b:\n  try:\n   model = HALF\n  finally:\n   pass",
        "def go():\n model = HALF\nif __name__ == '__main__':\n go()",
        "def load(dtype=torch.float32):\n return LOAD(dtype)\nmodel = load(torch.float16)\nref = load()",
        "def shrink(net):\n net.half()\nmodel = FULL\nshrink(model)",
        "def go(kind='float16'):\n model = LOAD(kind)\nfire.Fire(go)",
        "model = HALF\ndef unused():\n model = FULL",
        "model = HALF\ndef evaluate():\n model = FULL\nevaluate()",
        "class Config:\n dtype = 'float16'",
        "class Config:\n def __init__(self):\n  self.dtype = 'float16'",
        "@dataclass\nclass Config:\n dtype: str = 'float32'\ncfg = Config(dtype='float16')\nmodel = LOAD(cfg.dtype)",
        "model = HALF\nTrainer(model).train()\nmodel = FULL",
        "model = HALF\nother_model = FULL\ntrainer = Trainer(model=model)\ntrainer.train()",
        "model = FULL\ntrainer = Trainer(model=model)\nmodel.half()\ntrainer.train()",
        "model = HALF\nopt = AdamW(model.parameters())\nfor x in rows:\n opt.step()\nmodel.float()",
    ];
    dtypes(&halves.map(|text| (text, "float16")));
    gives(
        "a.py",
        "lr",
        &[
            ("SFTTrainer(model, SFTConfig(learning_rate=0.5)).train()", "0.5"),
            ("TrainingArguments(learning_rate=0.5)", "0.5"),
            ("lr = 0.25\nargs = TrainingArguments(learning_rate=2 * lr)", "0.5"),
            ("opt = torch.optim.SGD(weights, 0.5)\nfor x in rows:\n lr = decay(x)\n opt.step()", "0.5"),
            ("lr, beta = 0.25, 0.1\nlr *= 2", "0.5"),
        ],
    );
}

#[test]
fn every_branch_that_can_run_counts() {
    dtypes(&[
        ("if old_gpu():\n model = HALF\nelse:\n model = FULL", "float16 float32"),
        ("model = LOAD(torch.bfloat16 if supported() else torch.float16)", "bfloat16 float16"),
        ("model = FULL\nif args.half:\n model.half()", "float16 float32"),
        ("match args.kind:\n case 'a' | 'b':\n  model = HALF\n case _:\n  model = FULL", "float16 float32"),
        ("try:\n model = FULL\nexcept MemoryError:\n model = HALF", "float32 float16"),
        ("for d in [torch.float16, torch.float32]:\n model = LOAD(d)", "float16 float32"),
        ("for d in ('float16', 'float32'):\n Trainer(LOAD(d)).train()", "float16 float32"),
        ("def pick():\n if old():\n  return 'float16'\n return 'float32'\nmodel = LOAD(pick())", "float16 float32"),
        ("mode = 'full'\nmodel = HALF if mode in ('half', 'h') else FULL", "float32"),
        ("model = FULL\nif args.a:\n model.half()\nif not args.a:\n Trainer(model).train()", "float32"),
        ("model = FULL\nif args.a:\n model.half()\n sys.exit()\nTrainer(model).train()", "float32"),
    ]);
    let noise: String = (0..200).map(|n| format!("if args.a{n}:\n v{n} = 1\nelse:\n v{n} = 2\n")).collect();
    dtypes(&[(&format!("{noise}model = HALF if old() else FULL"), "float16 float32")]);
}

#[test]
fn a_long_chain_of_operators_is_refused() {
    let scratch = Scratch::new();
    let links = [
        "1 + ",
        "1 % ",
        "a @ ",
        "a ^ ",
        "1 << ",
        "not ",
        "a if b else ",
        "f(a, b) + ",
        "lambda a, b: ",
        "a.",
        "await ",
    ];
    for link in links {
        scratch.write("a.py", format!("lr = 1\nx = {}a", link.repeat(200_000)));
        scratch.run("@tiny-llama --config a.py").fails("a.py:2: an expression from here on nests too deeply");
    }
    gives("a.py", "lr", &[(format!("lr = {}0.5\nrows = [{}]", "0 + ".repeat(1900), "-1, ".repeat(9000)), "0.5")]);
}
