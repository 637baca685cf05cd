"""Copying and storing each kind of layer, after it has run."""

import copy
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.layer_kinds import KINDS, gradients, loss, make, results, sequences
from support.stored_models import Looping, fused_objects, wrapped_layers
from torch.testing import assert_close

import anyorder

RELEASES = sorted((Path(__file__).parent / "fixtures").iterdir())


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def loaded(kind, state_dict):
    module = make(kind, seed=1)
    module.load_state_dict(state_dict)
    return module


COPIES = {
    "deepcopy": lambda kind, module: copy.deepcopy(module),
    "pickle": lambda kind, module: pickle.loads(pickle.dumps(module)),
    "torch.save": lambda kind, module: through_torch_save(module, weights_only=False),
    "state_dict": lambda kind, module: loaded(kind, through_torch_save(module.state_dict())),
    "safetensors": lambda kind, module: loaded(
        kind, safetensors.torch.load(safetensors.torch.save(module.state_dict()))
    ),
}


def names_in_pickle(value):
    return [name for op, name, _ in pickletools.genops(pickle.dumps(value, 2)) if op.name == "GLOBAL"]


def our_modules_in_pickle(value):
    return {name.split()[0] for name in names_in_pickle(value) if name.startswith("anyorder")}


def stored_files(name):
    files = [release / name for release in RELEASES if (release / name).exists()]
    return pytest.mark.parametrize("file", files, ids=lambda file: file.parent.name)


def test_every_public_layer_is_covered():
    public = {name: getattr(anyorder.nn, name) for name in anyorder.nn.__all__}
    assert set(KINDS) == {name for name, kind in public.items() if issubclass(kind, torch.nn.Module)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_computes_the_same_from_its_own_weights(kind):
    module, x = make(kind), sequences()
    expected = results(module, x), gradients(module, x)
    duplicates = {way: duplicate(kind, module) for way, duplicate in COPIES.items()}
    for parameter in module.parameters():
        parameter.data.fill_(torch.nan)
    assert {type(duplicate) for duplicate in duplicates.values()} == {type(module)}
    with anyorder.backend("cpu"):
        found = {way: (results(other, x), gradients(other, x)) for way, other in duplicates.items()}
    assert_close(found, dict.fromkeys(COPIES, expected), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_names_the_public_class_and_nothing_of_the_compiler(kind):
    module = make(kind)
    gradients(module, sequences())
    assert names_in_pickle(module)[0] == f"anyorder.nn {kind}"
    assert our_modules_in_pickle(module) == {"anyorder.nn"}


@pytest.mark.parametrize("build", [wrapped_layers, fused_objects])
def test_a_pickle_of_anything_else_names_the_same_module(build):
    for each in build().values():
        assert our_modules_in_pickle(each) == {"anyorder.nn"}


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_files_from_every_release_still_open(release):
    """tools/store_fixtures.py wrote these. If this fails, mend the code and leave the files alone."""
    stored = torch.load(release / "checkpoints.pt")
    modules = torch.load(release / "modules.pt", weights_only=False)
    assert modules.keys() == stored["state_dicts"].keys()
    for kind, state_dict in stored["state_dicts"].items():
        assert type(modules[kind]) is getattr(anyorder.nn, kind)
        for module in (modules[kind], loaded(kind, state_dict)):
            assert_close(results(module, stored["input"]), stored["results"][kind])


@stored_files("wrapped.pt")
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_wrapped_layers_from_every_release_still_open(file):
    stored, x = torch.load(file, weights_only=False), sequences()
    for module, expected in stored.values():
        assert_close(results(module, x), expected)
    assert isinstance(stored["a converted subclass"][0], anyorder.nn.GRU)

    private = torch.load(file, weights_only=False)["under Opacus"][0]
    stock = torch.nn.LSTM(x.shape[-1], x.shape[-1])
    stock.load_state_dict(private._module.state_dict())
    loss(private, x).backward()
    rows = [gradients(stock, x[:, row]) for row in range(x.shape[1])]
    found = [parameter.grad_sample for parameter in private.parameters()]
    assert_close(found, [torch.stack(by_row) for by_row in zip(*rows, strict=True)])


@stored_files("fused.pt")
def test_fused_objects_from_every_release_are_still_fused(file):
    for each, expected in torch.load(file, weights_only=False).values():
        assert our_modules_in_pickle(each) == {"anyorder.nn"}
        with anyorder.backend("eager"):
            account = anyorder.explain(results, each, sequences())
        assert_close(account.result, expected)
        assert account.launches
        if isinstance(each, torch.nn.Module):
            assert type(each) in (Looping, torch.nn.Sequential)
            assert not anyorder.explain(anyorder.revert(each), sequences()).loops


@stored_files("program.pt2")
def test_exported_programs_from_every_release_still_open(file):
    program, plain, x = torch.export.load(file).module(), Looping(), torch.randn(7, 5, 6)
    plain.load_state_dict(program.state_dict())
    assert_close(results(program, x), results(plain, x))
    assert_close(gradients(program, x), gradients(plain, x))


def test_this_release_has_stored_every_kind():
    stored = torch.load(RELEASES[0].parent / anyorder.__version__ / "checkpoints.pt")
    assert stored["state_dicts"].keys() == KINDS.keys()
