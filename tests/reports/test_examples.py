import pytest
import yaml

SRUN = 'srun() { echo "srun $*"; }; source train.sbatch'


@pytest.fixture
def trains_in(project):
    for name in ["audit.toml", "train.sbatch"]:
        project.copy(f"docs/examples/{name}", name)
    project.copy("checkpoints/tiny-llama", "model")
    project.copy("checkpoints/train.jsonl", "train.jsonl")
    script = 'python train.py --torch_dtype {} --learning_rate 2e-5 "$@"'
    return lambda dtype: (project.path / "train.sh").write_text(script.format(dtype))


def save(project, sample, step):
    project.copy(f"checkpoints/{sample}", f"out/checkpoint-{step}")
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]:
        project.copy(f"checkpoints/tiny-llama/{name}", f"out/checkpoint-{step}/{name}")


def test_the_slurm_job_trains_only_a_sound_recipe(project, trains_in):
    trains_in("float32")
    assert project.shell(SRUN).stdout.endswith("srun bash train.sh\n")
    trains_in("float16")
    ran = project.shell(SRUN)
    assert (ran.returncode, "fp16-adam" in ran.stdout, "srun" in ran.stdout) == (1, True, False)


def test_the_slurm_job_resumes_only_from_a_healthy_save(project, trains_in):
    trains_in("float32")
    save(project, "half-adamw/checkpoint-3", 3)
    ran = project.shell(SRUN)
    assert (ran.returncode, "No save is healthy" in ran.stderr, "srun" in ran.stdout) == (1, True, False)
    save(project, "healthy-run", 2)
    assert project.shell(SRUN).stdout.endswith("srun bash train.sh --resume_from_checkpoint out/checkpoint-2\n")


def test_the_slurm_job_is_not_misled_by_what_else_the_saves_hold(project, trains_in):
    trains_in("float32")
    for step in [1, 2, 3]:
        save(project, "healthy-run", step)
    project.copy("checkpoints/healthy.pth", "out/checkpoint-1/predictions.pt")
    project.copy("checkpoints/tiny-llama", "out/checkpoint-1/merged")
    (project.path / "out/checkpoint-1/merged/model.gguf").write_text("GGUF")
    (project.path / "out/checkpoint-4").mkdir()
    assert project.shell(SRUN).stdout.endswith("srun bash train.sh --resume_from_checkpoint out/checkpoint-3\n")


@pytest.mark.parametrize(("dtype", "code"), [("float32", 0), ("float16", 1)])
def test_the_ci_job_fails_a_doomed_recipe_and_leaves_its_reports(project, root, trains_in, dtype, code):
    trains_in(dtype)
    steps = yaml.safe_load((root / "docs/examples/audit.yml").read_text())["jobs"]["audit"]["steps"]
    assert [project.shell(step["run"]).returncode for step in steps if "run" in step] == [code, code]
    assert all((project.path / name).stat().st_size > 1000 for name in steps[-1]["with"]["path"].split())


def test_the_ci_job_is_a_valid_workflow(project, root):
    ran = project.shell(f"check-jsonschema --builtin-schema vendor.github-workflows {root}/docs/examples/audit.yml")
    assert ran.returncode == 0, ran.stdout + ran.stderr
