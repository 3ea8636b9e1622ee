"""The operation, the line and the rows that are named for a NaN. Each line at fault ends in `# at fault`."""

import ckpt_audit
import pytest
import torch
from ckpt_audit._follow.tape import Tape
from support import DEVICE, Apply, broken_step, first_non_finite, fixes, line_of, manifest, refused
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

ROWS = 6


class Net(nn.Module):
    def __init__(self, middle=lambda x, given: x):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 4, bias=False), Apply(middle), nn.Linear(4, 3)

    def forward(self, x, given=None):
        return self.last(self.middle(self.first(x), given))


def rows(zeroed=()):
    x = torch.randn(ROWS, 4)
    x[list(zeroed)] = 0
    return x


def root_in_distance():
    def spread(x, _):
        squares = (x[:, None] - x[None]).square().sum(-1) + torch.eye(len(x))
        return x * squares.sqrt().mean()  # at fault

    model, x = Net(spread), rows()
    x[4] = x[1]
    return model, lambda: model(x).square().mean(), ("backward", "SqrtBackward0", [2, 5], "eps under the root")


def root_in_loss():
    model, x = Net(), rows(zeroed=[2])
    model.last.bias = None

    def loss():
        errors = model(x).square().sum(-1)
        return errors.sqrt().mean()  # at fault

    return model, loss, ("backward", "SqrtBackward0", [3], "eps under the root")


def acos_at_one():
    def angle(x, _):
        return torch.acos(torch.exp(-x.square()))  # at fault

    model, x = Net(angle), rows(zeroed=[0])
    return model, lambda: model(x).mean(), ("backward", "AcosBackward0", [1], "clamp(-1 + 1e-6")


def log_of_silence():
    class Speech(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv1d(1, 2, 3)

        def forward(self, wave):
            energy = torch.log(wave.square())  # at fault
            return self.convolution(energy[:, None]).softmax(-1)

    model, x = Speech(), rows(zeroed=[3])
    return model, lambda: model(x).square().mean(), ("forward", "log", [4], "clamp its input")


def log_of_probability():
    model, x, y = Net(), rows(), torch.zeros(ROWS, dtype=torch.long)
    x[5] *= 1e5

    def loss():
        probabilities = model(x).softmax(-1)
        return F.nll_loss(probabilities.log(), y)  # at fault

    y[5] = model(x)[5].argmin()
    return model, loss, ("loss", "log", [6], "log_softmax")


def log_in_entropy():
    model, x = Net(), rows()
    x[[1, 2]] *= 1e5

    def loss():
        p = model(x).softmax(-1)
        return -(p * torch.log(p)).sum(-1).mean()  # at fault

    return model, loss, ("loss", "log", [2, 3], "log_softmax")


def root_under_where():
    def gate(x, sign):
        x = x.square() * sign + sign
        return torch.where(x > 0, x.sqrt(), 0)  # at fault

    model, x, sign = Net(gate), rows(), torch.ones(ROWS, 1)
    sign[4] = -1
    return model, lambda: model(x, sign).mean(), ("backward", "sqrt", [5], "torch.where on its result is not enough")


def masked_softmax():
    def attend(x, seen):
        scores = x.masked_fill(~seen, -torch.inf)
        return scores.softmax(-1) * x  # at fault

    model, x, seen = Net(attend), rows(), torch.ones(ROWS, 4, dtype=torch.bool).tril()
    seen[2] = False
    return model, lambda: model(x, seen).mean(), ("forward", "softmax", [3], "let every row see one position")


def mean_of_nothing():
    model, x, is_good = Net(), rows(), torch.ones(ROWS, dtype=torch.bool)

    def loss():
        scores = model(x).sum(-1)
        bad = scores[~is_good].mean()  # at fault
        return bad - scores[is_good].mean()

    return model, loss, ("loss", "mean", [1, 2, 3, 4, 5, 6], "clamped to 1")


def long_ctc_target():
    model, x = Net(), torch.randn(ROWS, 5, 4)
    targets, frames, lengths = torch.ones(ROWS, 4, dtype=torch.long), torch.full((ROWS,), 5), torch.full((ROWS,), 2)
    lengths[3] = 4

    def loss():
        scores = model(x).log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(scores, targets, frames, lengths)  # at fault

    return model, loss, ("loss", "ctc_loss", [4], "target is too long")


def exp_overflows():
    def weigh(x, _):
        weights = x.abs().exp()  # at fault
        return weights / weights.sum(-1, keepdim=True)

    model, x = Net(weigh), rows()
    x[1] *= 1e4
    return model, lambda: model(x).mean(), ("forward", "exp", [2], "subtract the maximum")


def division_after_a_harmless_logarithm():
    def attend(x, length):
        bias = torch.tensor([1.0, 1, 1, 0]).log()
        unused = (x / 0).nan_to_num(0, 0, 0).detach()
        return (x + unused + bias).softmax(-1) / length  # at fault

    model, x, length = Net(attend), rows(), torch.ones(ROWS, 1)
    length[0] = 0
    return model, lambda: model(x, length).mean(), ("forward", "div", [1], "eps to the divisor")


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.save_for_backward(count)
        return x.sum(-1) / 2

    @staticmethod
    def backward(ctx, gradient):
        return (gradient / ctx.saved_tensors[0])[:, None].expand(-1, 3), None  # at fault


def own_backward_in_loss():
    model, x, count = Net(), rows(), torch.ones(ROWS)
    count[2] = 0
    return model, lambda: Halved.apply(model(x), count).mean(), ("backward", "HalvedBackward", [3], "divisor")


def checkpointed_root():
    def root(x):
        return x.abs().sqrt()  # at fault

    model, x = Net(lambda x, _: checkpoint(root, x, use_reentrant=False)), rows(zeroed=[1, 5])
    return model, lambda: model(x).mean(), ("backward", "SqrtBackward0", [2, 6], "eps under the root")


def penalty_before_the_model():
    model, x = Net(), rows()
    nn.init.zeros_(model.last.bias)

    def loss():
        penalty = model.last.bias.square().sum().sqrt()  # at fault
        return model(x).mean() + penalty

    return model, loss, ("backward", "SqrtBackward0", [1, 2, 3, 4, 5, 6], "eps under the root")


def batch_size_written_in():
    model, x = Net(), rows(zeroed=[4])
    model.last.bias = None
    return model, lambda: model(x).view(ROWS * 3).abs().log().mean(), ("loss", "log", [5], "clamp")  # at fault


CASES = [root_in_distance, root_in_loss, acos_at_one, log_of_silence, log_of_probability, log_in_entropy]
CASES += [root_under_where, masked_softmax, mean_of_nothing, long_ctc_target, exp_overflows]
CASES += [division_after_a_harmless_logarithm, own_backward_in_loss, checkpointed_root, penalty_before_the_model]
CASES += [batch_size_written_in]


@pytest.mark.parametrize("tool", ["watch", "capture", "replay"])
@pytest.mark.parametrize("case", CASES)
def test_the_operation_line_and_rows_are_named(case, tool, replay):
    model, loss, (phase, op, culprits, advice) = case()
    optimizer = torch.optim.AdamW(model.parameters())
    if tool == "watch":
        finding, report = broken_step(model, loss, optimizer)
    elif tool == "replay":
        report = ckpt_audit.replay(model, optimizer, loss)
        finding = report.findings[0]
    else:
        with ckpt_audit.capture(model, optimizer, "step"):
            loss().backward()
            optimizer.step()
        finding, report = first_non_finite(), replay(code=1)
    evidence = finding.evidence
    assert (evidence["phase"], evidence["op"], evidence["rows"]) == (phase, op, culprits)
    assert line_of(evidence["source"]).endswith("# at fault") and evidence["source"] in finding.message
    assert advice in finding.fix
    dropping = {f"drop_rows={','.join(map(str, culprits))}": "confirmed"}
    assert fixes(report) == (dropping if len(culprits) < ROWS else {})


def test_running_statistics_that_the_step_spoilt_are_neither_blamed_nor_left_so():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), rows()
    x[3, 0] = torch.inf
    finding, report = broken_step(model, lambda: model(x).square().mean())
    assert (finding.evidence["site"], finding.evidence["rows"]) == ("input", [4])
    assert fixes(report) == {"drop_rows=4": "confirmed"} and model[1].running_var.isfinite().all()


def test_a_row_that_is_only_padded_beside_others_is_named_alone():
    def normalise(x, lengths):
        padded = x * (lengths == lengths.max())
        return padded / padded.norm(dim=-1, keepdim=True)

    model, x, lengths = Net(normalise), rows(), torch.tensor([5, 5, 2, 5, 5, 5])[:, None]
    assert broken_step(model, lambda: model(x, lengths).mean())[0].evidence["rows"] == [3]


def test_the_operands_range_is_that_of_the_forward_pass():
    model, loss, _ = root_in_loss()
    (operand,) = broken_step(model, loss)[0].evidence["operands"]
    errors = model(ckpt_audit.load_batch("step", DEVICE)[0]["x"]).square().sum(-1)
    assert (operand["min"], operand["max"], operand["shape"]) == (0, errors.max().item(), [ROWS])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Apply(lambda x: x / (x * x).sum(-1, keepdim=True) * (x * x))  # at fault
        self.out = nn.Linear(4, 4)

    def forward(self, pixels):
        return self.out(self.norm(pixels))


def test_a_bad_input_is_followed_into_the_encoder_that_made_it():
    encoder, model, pixels = Encoder().half(), Net(), rows().half()
    pixels[3] = 400

    def loss():
        with torch.no_grad():
            latents = encoder(pixels).float() * 0.18
        return model(latents + torch.randn_like(latents)).square().mean()

    finding, report = broken_step(model, loss)
    assert (finding.evidence["site"], finding.evidence["op"], finding.evidence["rows"]) == ("Encoder.norm", "mul", [4])
    assert line_of(finding.evidence["source"]).endswith("# at fault") and "under no_grad" in finding.message
    assert list(fixes(report).items())[-1] == ("float32_modules=Encoder.norm", "confirmed")


def test_a_bad_input_from_the_data_is_named_with_its_place_in_the_dataset():
    data = torch.randn(40, 4, device="cpu")
    data[23, 1] = torch.nan
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(ckpt_audit.AuditFailed, match=r"dataset\[23\]") as raised, torch.device("cpu"):
        ckpt_audit.watch(model, optimizer, "step")
        for at, x in enumerate(torch.utils.data.DataLoader(data, 4, shuffle=True, num_workers=1)):
            model(x.to(DEVICE)).mean().backward()
            if at % 2:
                optimizer.step()
                optimizer.zero_grad()
    evidence = first_non_finite().evidence
    assert (evidence["site"], evidence["dataset_rows"]) == ("input", [23])
    kept = torch.cat([call["x"] for call in ckpt_audit.load_batch("step")])
    assert len(kept) == 8 and kept[evidence["rows"][0] - 1].isnan().any()
    assert fixes(raised.value.report) == {f"drop_rows={evidence['rows'][0]}": "confirmed"}


def test_an_exception_that_nan_causes_is_explained(caplog):
    def scale(x, _):
        return x.abs().log() * 0  # at fault

    model = Net(scale)
    with pytest.raises(ValueError, match="invalid values"):
        with ckpt_audit.watch(model, torch.optim.AdamW(model.parameters()), "step"):
            torch.distributions.Normal(model(rows(zeroed=[2])), 1.0, validate_args=True)
    evidence = first_non_finite().evidence
    assert line_of(evidence["source"]).endswith("# at fault") and evidence["rows"] == [3]
    assert "step 0 raised" in caplog.text


def test_a_loop_that_stops_itself_at_a_nan_loss_is_explained():
    model, loss, _ = log_in_entropy()
    with pytest.raises(AssertionError), ckpt_audit.watch(model, torch.optim.AdamW(model.parameters()), "step"):
        assert loss().isfinite()
    assert first_non_finite().evidence["op"] == "log"


@pytest.mark.asserts_on_device
def test_an_exception_on_finite_values_names_its_operation():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 1))
    with refused(IndexError), ckpt_audit.watch(model, torch.optim.AdamW(model.parameters()), "step"):
        model(torch.tensor([[1, 12]])).sum().item()
    (reason,) = [it.reason for it in ckpt_audit.check("step").skipped if it.rule.endswith("first-non-finite")]
    assert "device-side assert" in reason if DEVICE != "cpu" else "embedding at" in reason and "1 to 12" in reason


def test_the_batch_outlives_a_device_side_assert(monkeypatch):
    def assert_on_device(input_ids, labels):
        input_ids.zero_()
        raise RuntimeError("CUDA error: device-side assert triggered")

    class Model(nn.Embedding):
        forward = staticmethod(assert_on_device)

    # As on a GPU, the ids are copied to the host before the call.
    to = torch.Tensor.to
    monkeypatch.setattr(Tape, "has_accelerator", True)
    monkeypatch.setattr(torch.Tensor, "to", lambda it, *args, **options: to(it, *args, **options).clone())
    model, ids = Model(9, 4), torch.tensor([[1, 2, 3], [4, 12, 5]])
    with pytest.raises(RuntimeError), ckpt_audit.watch(model, torch.optim.AdamW(model.parameters()), "step"):
        model(ids, ids.clone())
    (finding,) = [it for it in ckpt_audit.check("step").findings if it.severity == "error"]
    assert finding.rule == "label-mask/out-of-range" and "row 2" in finding.message


def test_an_exception_from_elsewhere_writes_nothing(tmp_path):
    model = Net()
    with pytest.raises(KeyError), ckpt_audit.watch(model, torch.optim.AdamW(model.parameters()), "step"):
        model(rows()).mean()
        raise KeyError
    assert list(tmp_path.iterdir()) == []


def test_a_loss_that_cannot_be_followed_gets_its_line_and_no_verdict():
    def keep(x, _):
        kept.append(x.abs().sqrt())  # at fault
        return x + kept[-1]

    model, kept, x = Net(keep), [], rows(zeroed=[1])
    finding, report = broken_step(model, lambda: model(x).mean() + kept[-1].mean())
    assert line_of(finding.evidence["source"]).endswith("# at fault")
    assert "fixes" not in report.json and "cannot be followed" in manifest()["left_out"][0]
