import re
import shutil
from importlib import metadata
from pathlib import Path

import pytest

from treadle_codegen import emit_ops, emit_tests, schemas, selection
from treadle_common.errors import UserError


@pytest.fixture
def source(tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "aten", tmp_path / "aten", copy_function=shutil.copyfile))


def edit(source, change, name="native_functions.yaml"):
    path = source / "native" / name
    path.write_bytes(change(path.read_text()).encode())


def generate(source, **names):
    overloads = selection.select(schemas.load(source), **names).overloads
    return emit_ops.emit(overloads), emit_tests.emit(overloads)


def test_overloads_that_are_not_neighbours_share_one_registration(source):
    ops, _ = generate(source)
    (registration,) = [line for line in ops.splitlines() if line.startswith("const Registration kOutVariant")]
    assert '{"aten::blend", general_blend, direct_blend}, {"aten::blend.mode",' in registration


def test_the_order_of_the_entries_does_not_matter(source):
    before = generate(source)
    edit(source, lambda text: "\n\n".join(reversed(text.split("\n\n"))))
    assert generate(source) == before


def test_a_file_saved_on_windows_reads_the_same(source):
    before = generate(source)
    for name in ("native_functions.yaml", "tags.yaml"):
        edit(source, lambda text: "\ufeff" + text.replace("\n", "\r\n"), name)
    assert generate(source) == before


def test_a_default_string_cannot_end_the_literal_round_it(source):
    edit(source, lambda text: text.replace('"soft"', "'a)script\";b'"))
    _, tests = generate(source, only=["blend.mode"])
    assert tests.count(')script"') == 1
    assert r'mode = "a\051script\042\073b"' in tests


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("- func: [unclosed\n- func: b", r":20: broken YAML: .* starts on line 19"),
        ("- func: a(Tensor self) -> Tensor\n  tags: shiny", r":19: a: .*shiny"),
        ("- func: a(Tensr self) -> Tensor", r":19: a: .*Tensr"),
        ("- func: a(Tensor self) -> Tensor\n  colour: red", r":19: a: .*colour"),
        ("- func: a(Tensor self)", r":19: a: "),
        ("- func: count(Tensor other) -> int", r":19: count is defined twice; it is also on line 18"),
        ("- func: blend.again(Tensor self, Tensor other) -> Tensor", r":(2|19): blend"),
        ("- func: a(Tensor self) -> Tensor\n  structured_delegate: a.out", r":19: a: .*a\.out is missing"),
        ("- func: a(Tensor self) -> int\n  func: b(Tensor self) -> int", r":19: .*func"),
        ('- func: a.b"c(Tensor self) -> Tensor', r":19: .* is not an operator name"),
        ("- variants: method", r":19: this entry needs a `func:`"),
        ("- a(Tensor self) -> Tensor", r": entry 9, 'a\(Tensor self\) -> Tensor', must start with `- func:`"),
    ],
)
def test_a_bad_entry_is_named_in_one_line(source, addition, message):
    edit(source, lambda text: text + addition + "\n")
    with pytest.raises(UserError, match=r"native_functions\.yaml" + message) as caught:
        schemas.load(source)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("folder", "name", "text", "advice"),
    [
        ("aten/src/ATen", "version.txt", "2.3.0a0\n", "from torch 2.3.0 and needs .*torchgen: .* PYTHONPATH={root}$"),
        ("torchgen/packaged/ATen", "torch/version.py", "__version__ = '2.8.0+cpu'", "from torch 2.8.0 and needs"),
        ("aten/src/ATen", "README", "", "if the folder is from another version, put that version's torchgen"),
    ],
)
def test_a_folder_of_another_version_is_told_its_torchgen(source, tmp_path, folder, name, text, advice):
    edit(source, lambda text: text + "- func: a(Tensor self, RetiredType dim) -> Tensor\n")
    root = tmp_path / "pytorch"
    for package in ("torch", "torchgen"):
        (root / package).mkdir(parents=True)
    (root / name).write_text(text)
    with pytest.raises(UserError, match=advice.format(root=re.escape(str(root.resolve())))) as caught:
        schemas.load(shutil.copytree(source, root / folder))
    assert f"in use is from torch {metadata.version('torch').partition('+')[0]};" in str(caught.value)


def test_a_bad_tag_is_named(source):
    edit(source, lambda text: text + "- tag: shiny\n", "tags.yaml")
    with pytest.raises(UserError, match=r"tags\.yaml:7: shiny: .*description"):
        schemas.load(source)


def test_an_empty_file_is_refused(source):
    edit(source, lambda text: "")
    with pytest.raises(UserError, match=r"native_functions\.yaml:1: expected a list"):
        schemas.load(source)


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        (["blend"], ["blend", "blend.mode"]),
        (["blend.default"], ["blend"]),
        (["aten::Blend.MODE", "window"], ["blend.mode", "window"]),
        (["blend.mode_out"], ["blend.mode"]),
    ],
)
def test_only(source, only, expected):
    assert [overload.name for overload in selection.select(schemas.load(source), only).overloads] == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [("blnd", "did you mean blend"), ("shuffle", "it is random"), ("count", "no out variant and is not a view")],
)
def test_only_refuses_a_name_that_would_yield_nothing(source, name, message):
    with pytest.raises(UserError, match=message):
        selection.select(schemas.load(source), ["window", name])
