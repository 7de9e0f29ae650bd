import pytest

from rlvr_lab import InputError
from rlvr_lab.kernels import Problem, load_problem, load_problems
from tests.kernels.making import problem

SIZES = """
batch = 2048 * 2
height = width = 128
rows, columns = 1 << 10, 3
shape = (batch, 7)
kernel = (300, 5)
scale = 0.5
vast = 9 ** 9 ** 9 ** 9
"""


def values(made):
    space = {}
    exec(made.source.partition("vast")[0], space)
    return [
        space[name] for name in ("batch", "height", "width", "rows", "columns", "shape", "kernel", "scale")
    ]


@pytest.fixture
def sized():
    return Problem("sized", SIZES + problem().source)


def test_sizes_are_set_or_cut_and_what_depends_on_them_follows(sized):
    assert values(sized.resized({"batch": 2, "height": 9})) == [2, 9, 128, 1024, 3, (2, 7), (300, 5), 0.5]
    assert values(sized.resized({"columns": 99}, max_size=16)) == [16, 16, 16, 16, 99, (16, 7), (16, 5), 0.5]
    assert sized.resized({"batch": 4096}) is sized


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"shape": 3}, r"no size 'shape' \(found: batch, height"),
        ({"batch": 0}, "whole number above 0"),
        ({"batch": (1, 2)}, "a whole number"),
        ({"kernel": 1.5}, "whole numbers"),
    ],
)
def test_a_bad_size_is_named(sized, sizes, message):
    with pytest.raises(InputError, match=message):
        sized.resized(sizes)


def test_a_size_of_a_suite_is_set_wherever_it_is_found():
    sizes = {each.name: each.sizes for each in load_problems(sizes={"inner": 3})}
    assert (len(sizes), sizes["matmul"]["inner"], "inner" in sizes["relu"]) == (8, 3, False)
    with pytest.raises(InputError, match="No problem has a size 'inne'"):
        load_problems(sizes={"inne": 3})


def test_a_candidate_is_given_the_inputs_and_not_the_reference():
    relu = load_problem("relu")
    assert "torch.relu" in relu.source
    assert "torch.relu" not in relu.inputs_source
    assert relu.inputs_source.split("\n").index("def get_inputs():") == relu.source.split("\n").index(
        "def get_inputs():"
    )


def test_a_file_from_windows_is_the_same_problem(tmp_path):
    relu = load_problem("relu")
    (file := tmp_path / "relu.py").write_bytes(relu.source.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_problem(file) == relu


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"class ModelNew: pass", "does not define Model.*before the candidate"),
        (b"def (", "not Python"),
        (b"(" * 5000, "not Python"),
        ("x = 1".encode("utf-16"), "Save it as UTF-8"),
        ("x = 1".encode("utf-16-le"), "Save it as UTF-8"),
        (b"#" * 200_001, "over 200,000 bytes"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "p.py").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_problem(tmp_path / "p.py")
