use super::gives;
use crate::harness::Scratch;

/// `T` stands for a training command whose last flag is the dtype.
#[track_caller]
fn dtypes(cases: &[(&str, &str)]) {
    let spell = |text: &str| text.replace("T ", "python train.py --optim adamw_torch --torch_dtype ");
    gives("a.sh", "dtype", &cases.iter().map(|(text, wanted)| (spell(text), *wanted)).collect::<Vec<_>>());
}

#[test]
fn only_the_training_command_counts() {
    let others = [
        "python eval.py --torch_dtype float32",
        "python tools/merge_sft_lora.py --torch_dtype float32",
        "python sft_infer.py --torch_dtype float32",
        "python prepare_train_data.py --torch_dtype float32",
        "python report.py --torch_dtype float32",
        "python train.py --do_eval --torch_dtype float32",
        "python train.py --do_train false --lr 1 --torch_dtype float32",
        "accelerate launch -m lm_eval --torch_dtype float32",
        "swift export --torch_dtype float32",
        "llamafactory-cli chat --torch_dtype float32",
        "vllm serve out --dtype float32",
        ": '\nT float32\n'",
        ": <<'END'\nT float32\nEND",
        "cat > next.sh <<END\nT float32\nEND",
        "echo \"T float32\" # T float32",
        "unused() { T float32; }",
        "if false; then T float32; fi",
        "M=a; [ $M = b ] && T float32",
        "while false; do T float32; done",
    ];
    for other in others {
        dtypes(&[(&format!("T float16\n{other}"), "float16"), (&format!("{other}\nT float16"), "float16")]);
    }
    dtypes(&[
        ("T float16\nexit 0\nT float32", "float16"),
        ("exec T float16\nT float32", "float16"),
        ("if [ -f a ]; then T float16; exit; else exit 1; fi\nT float32", "float16"),
        ("f() { T float16; return; T float32; }; f", "float16"),
        ("(exit 1); T float16", "float16"),
        ("python main.py --torch_dtype float16\npython eval.py --torch_dtype float32", "float16"),
        ("python run.py --lr 1 --torch_dtype float16\npython other.py --torch_dtype float32", "float16"),
        ("--lr 1\n--torch_dtype float16", "float16"),
    ]);
}

#[test]
fn every_branch_that_can_run_counts() {
    dtypes(&[
        ("T float16; T float32", "float16 float32"),
        ("T bfloat16 || T float16", "bfloat16 float16"),
        ("if [ -f a ]; then T float16; elif [ -f b ]; then T bfloat16; else T float32; fi", "float16 bfloat16 float32"),
        ("D=float32; [[ $GPU == *V100* ]] && D=float16; T $D", "float16 float32"),
        ("D=float32; nvidia-smi | grep -q A100 || D=float16; T $D", "float32 float16"),
        ("case $1 in a|b) D=float16;; c) D=bfloat16;; *) exit 1;; esac; T $D", "float16 bfloat16"),
        ("for d in float16 float32; do T $d; done", "float16 float32"),
        ("for d in {float,bfloat}16; do T $d; done", "float16 bfloat16"),
        ("A=(float16 float32); T ${A[$SLURM_ARRAY_TASK_ID]}", "float16 float32"),
        ("A=(float16 float32); for ((i = 0; i < 2; i++)); do T ${A[i]}; done", "float16 float32"),
        ("A=(float16 float32); i=0; while [ $i -lt 2 ]; do T ${A[$i]}; i=$((i + 1)); done", "float16 float32"),
        ("A=(float32); if [ -f a ]; then A+=(--torch_dtype float16); fi; T \"${A[@]}\"", "float16 float32"),
        ("run() { local d=$1; shift; T $d \"$@\"; }; run float16; run float32 --seed 1", "float16 float32"),
        ("f() { if [ -f a ]; then D=float16; return; fi; D=float32; }; f; T $D", "float16 float32"),
        ("M=${1:-full}; if [ $M = half ]; then D=float16; else D=float32; fi; T $D", "float32 float16"),
        ("H=${H:-false}; if $H; then D=float16; else D=float32; fi; T $D", "float32 float16"),
        ("if [ -f a ]; then T float32; else python main.py --torch_dtype float16; fi", "float32 float16"),
    ]);
}

#[test]
fn a_branch_that_cannot_run_does_not() {
    dtypes(&[
        ("M=full; if [ \"$M\" = half ]; then D=float16; else D=float32; fi; T $D", "float32"),
        ("N=8; D=float32; if (( N < 2 )) || [[ $N -le 1 || $N =~ ^x ]]; then D=float16; fi; T $D", "float32"),
        ("M=Yes; case $M in [Nn]*) D=float16;; *) D=float32;; esac; T $D", "float32"),
        ("D=float32; if [ $G = a ]; then D=float16; fi; if [ $G != a ]; then T $D; fi", "float32"),
        ("D=float32; if [ -f a ]; then D=float16; exit; fi; T $D", "float32"),
        ("for d in float16 float32; do [ $d = float16 ] && continue; T $d; done", "float32"),
        ("for d in float32 float16; do T $d; break; done", "float32"),
        ("D=float32; (D=float16); f() { local D=float16; }; f; D=float16 true; T $D", "float32"),
    ]);
}

#[test]
fn a_command_is_found_however_it_is_run() {
    dtypes(&[
        ("CMD=\"T float16\"; echo $CMD; eval \"$CMD\"", "float16"),
        ("CMD='T float16'; $CMD > log 2>&1 &", "float16"),
        ("srun --nodes 2 bash -lc \"cd /w && T float16\"", "float16"),
        ("sbatch --wrap=\"T float16\"", "float16"),
        ("sbatch <<END\n#!/bin/bash\nT float16\nEND", "float16"),
        ("ssh node 'T float16'", "float16"),
        ("CUDA_VISIBLE_DEVICES=0 nohup env A=1 time T float16 |& tee log", "float16"),
        ("A=$(cat <<END\n--torch_dtype float16\nEND\n)\npython train.py $A", "float16"),
        ("declare -A M=([a]=float16 [b]=float32); T ${M[a]}", "float16"),
        ("P=x/FLOAT16.txt; P=${P##*/}; P=${P%.*}; T ${P,,}", "float16"),
        ("until T float16; do sleep 9; done", "float16"),
        ("T float16 --run_name 'not --torch_dtype float32'", "float16"),
    ]);
}

#[test]
fn defaults_count_and_the_rest_is_unresolved() {
    dtypes(&[
        ("T ${D:-float16}", "float16"),
        (": ${D:=float16}; T $D", "float16"),
        ("[ -z \"$D\" ] && D=float16; T $D", "float16"),
        ("D=float16; while [ $# -gt 0 ]; do case $1 in -d) D=$2; shift 2;; *) shift;; esac; done; T $D", "float16"),
        ("T $D", "?"),
        ("T $(pick)", "?"),
        ("[ -f a ] && D=float16; T $D", "float16 ?"),
        ("if [ $D = float16 ]; then T $D; fi", "float16"),
        ("python train.py --lr 1 $ARGS", "?"),
        ("python train.py --lr 1 --do_train \"$@\"", "?"),
        ("torchrun $LAUNCH_ARGS train.py --lr 1 --output_dir $OUT", "-"),
        ("if [ -f a ]; then F='--torch_dtype float16'; fi; python train.py --lr 1 $F", "float16 -"),
    ]);
}

#[test]
fn branches_that_the_command_does_not_depend_on_cost_nothing() {
    let noise: String =
        (0..200).map(|n| format!("if [ -f a{n} ]; then V{n}=1; else V{n}=2; fi; [ -d b{n} ] || exit\n")).collect();
    dtypes(&[(&format!("{noise}T float16"), "float16")]);
    let added = |flag: &str| (1..40).map(|n| format!("[ -f a{n} ] && A+=({flag}{n})\n")).collect::<String>();
    let half = "[ -f b ] && A+=(--torch_dtype float16)";
    dtypes(&[
        (&format!("A=(float32)\n{}{half}\nT \"${{A[@]}}\"", added("--flag")), "float16 float32"),
        (
            &format!(
                "A=(float16)\n{}T \"${{A[@]}}\"",
                added("--lr ").lines().take(9).map(|it| format!("{it}\n")).collect::<String>()
            ),
            "float16",
        ),
    ]);
}

#[test]
fn a_flag_is_cited_where_it_was_written() {
    let scratch = Scratch::new();
    let scripts = [
        "A=(\n # --torch_dtype float32\n --torch_dtype float16\n)\npython train.py --optim adamw_torch \"${A[@]}\"",
        "A=\"é \\\n --optim adamw_torch \\\n --torch_dtype float16\"\neval \"python train.py $A\"",
        "python train.py \\\n --optim adamw_torch \\\n --torch_dtype float16",
    ];
    for script in scripts {
        scratch.write("a.sh", script).json("@tiny-llama --config a.sh").finds(&[super::HALF_ADAM]).says("a.sh:3");
    }
    scratch.write("a.sh", "python train.py --lr 1e-5 \\\n # --seed 1 \\\n --bf16");
    scratch.run("@tiny-llama --config a.sh").says("a.sh:3: --bf16 and what follows it reach no program");
}

#[test]
fn a_script_that_cannot_be_followed_is_refused() {
    let scratch = Scratch::new();
    let calls: String = (0..15).map(|n| format!("f{n}() {{ {}}}\n", format!("f{}; ", n + 1).repeat(9))).collect();
    let scripts = [
        "if [ -f a ]; then".to_owned(),
        "(".repeat(100),
        "$(".repeat(200_000),
        "if a; then ".repeat(50_000),
        "case a in a) ".repeat(100),
        format!("[[ {}a ]]", "! ".repeat(200_000)),
        "a 99999999999>b".to_owned(),
        format!("{calls}f0"),
    ];
    for script in scripts {
        scratch
            .write("a.sh", format!("python train.py --lr 1\n{script}"))
            .run("@tiny-llama --config a.sh")
            .fails("a.sh:");
    }
}
