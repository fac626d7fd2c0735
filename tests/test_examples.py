"""The examples of the high level, run as a user runs them. Each exits with an error if its own check fails."""

import importlib.util
import re
import runpy

import pytest
from support.project import ROOT, run_python

pytestmark = pytest.mark.gpu


def run_example(name, *arguments, needs=(), then=""):
    for package in needs:
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    command = [str(ROOT / "examples" / name), *arguments]
    return run_python(
        f"import runpy, sys; sys.argv = {command}; runpy.run_path(sys.argv[0], run_name='__main__'); {then}"
    )


@pytest.mark.parametrize(("dtype", "limit", "most"), [("float32", 1e-5, 106), ("float16", 1e-2, 70)])
def test_resnet50_has_the_logits_of_torchvision(dtype, limit, most):
    output = run_example("resnet50.py", "--dtype", dtype, "--explain", needs=["torchvision"])
    steps, error = re.search(r"(\d+) steps; the logits differ .* by (\S+)", output).groups()
    print(steps, error)
    assert float(error) < limit
    assert int(steps) < most  # 53 convolutions, each with its batch norm; on tensor cores with its ReLU too
    assert "25,557,032 parameters" in output


def test_the_transformer_block_runs():
    output = run_example("transformer_block.py")
    print(output)
    assert output.count("gradient of") == 13


def test_the_gradients_of_the_transformer_block_are_pytorchs():
    torch = pytest.importorskip("torch")
    example = runpy.run_path(str(ROOT / "examples/transformer_block.py"))
    x, weights, dy = example["random_arguments"]()
    results = example["with_gradients"](x, weights, dy)

    width, length = example["WIDTH"], example["LENGTH"]
    twin = torch.nn.TransformerEncoderLayer(
        width, example["HEADS"], 4 * width, 0.0, "gelu", batch_first=True, norm_first=True, dtype=torch.float64
    )
    names = {"qkv.": "self_attn.in_proj_", "projection": "self_attn.out_proj", "up": "linear1", "down": "linear2"}
    theirs = {name: re.sub("|".join(names), lambda found: names[found[0]], name) for name in weights}
    twin.load_state_dict({theirs[name]: torch.tensor(weight) for name, weight in weights.items()})
    x = torch.tensor(x).double().requires_grad_()
    y = twin(x, torch.ones(length, length, dtype=torch.bool).triu(1))
    y.backward(torch.tensor(dy).double())
    expected = {"y": y.detach(), "x": x.grad} | {name: twin.get_parameter(theirs[name]).grad for name in weights}
    for name, value in expected.items():
        assert (torch.tensor(results[name]) - value).abs().max() < 1e-2 * value.abs().max(), name


def test_digits_are_learned_without_pytorch():
    output = run_example("train_digits.py", needs=["cupy", "sklearn"], then="assert 'torch' not in sys.modules")
    print(output)
    assert float(re.search(r"held-out images: (\S+)%", output)[1]) > 95


def test_a_fused_block_trains_inside_pytorch():
    output = run_example("train_in_pytorch.py", needs=["torch"])
    print(output)
    assert "of PyTorch's own at every step" in output


def test_two_processes_train_under_torchrun():
    pytest.importorskip("torch")
    command = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", "examples/train_distributed.py"]
    output = run_python(f"from torch.distributed.run import main; main({command})", ROOT, GLOO_SOCKET_IFNAME="lo")
    print(output)
    assert "rank 0 of 2" in output
    assert "rank 1 of 2" in output


@pytest.mark.alone
def test_memory_stays_flat_in_a_short_soak():
    code = "import sys, soak; sys.argv[1:] = ['--calls', '50000', '--descriptors', '50000']; soak.main()"
    assert "Growth" in run_python(code, ROOT / "benchmarks")
