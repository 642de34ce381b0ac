"""A plugin's fingerprint changes with every edit that changes its result, and with few others."""

import importlib
import runpy
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from captioner.config.fingerprint import Dependency, compute_fingerprint

SOURCE = """
import functools, math
from math import sin as activation
RATE = 2  # a comment
SCALE = {"x": 1}
WORDS = {"a"}
def scale(x): return x * RATE * SCALE["x"] + len(WORDS)
def make_metric(k):
    return lambda x: k * x * ("a" in WORDS)
double = make_metric(2)
def plugin(x):
    length = double(x)
    return activation(scale(length)) * math.tau
"""
RESULT_CHANGING = [
    "RATE = 3",
    "RATE += 1",
    'SCALE["x"] = 1000',
    'SCALE["x"] += 1',
    'WORDS.update("bc")',
    'WORDS |= {"b"}',
    'removed = WORDS.discard("a")',
    "from math import cos as activation",
    "try:\n    def scale(x): return 0\nexcept ImportError: pass",
    "if True:\n    from math import cos as activation",
    "plugin.lower_is_better = True",
    'setattr(plugin, "lower_is_better", True)',
    'alias = SCALE\nalias["x"] = 5',
    'tables = [SCALE]\ntables[0]["x"] = 5',
    'for table in (SCALE,): table["x"] = 5',
    "def configure():\n    global RATE\n    RATE = 9\nconfigure()",
    'def configure(table): table["x"] = 4\nunused = configure(SCALE)',
    "def mark(f): f.lower_is_better = True\nmark(plugin)",
    'def register(f): WORDS.add("z")\n@register\ndef unrelated(): ...',
    'class Setup:\n    SCALE["x"] = 7',
    'def unrelated(default=WORDS.add("q")): ...',
    'globals()["RATE"] = 11',
    "[RATE := 12 for _ in range(1)]",
    "math.tau = 1.0",
    "import math as m\nm.tau = 1.0",
    "module = math\nmodule.tau = 1.0",
    "def patch(): math.tau = 1.0\npatch()",
    "match 13:\n    case RATE: pass",
]
UNRELATED = [
    "# another comment",
    "import math",
    "from math import cos",
    "import json\ndef other(x): return json.dumps(scale(x) + SCALE['x'])",
    "def length(x): return 7",
    "def other(x): return 7\nother.lower_is_better = True",
    "OTHER_RATE = RATE * 2",
    'OTHER_WORDS = set()\nOTHER_WORDS.update("xy")',
    'MORE_WORDS = WORDS | {"b"}',
    "triple = make_metric(3)",
    "cached = functools.cache(scale)",
    "@functools.cache\ndef other(x, rate=RATE): return plugin(x)",
    "class Other:\n    size = RATE\n    def run(self): return scale(1)",
    'if __name__ == "__main__":\n    print(plugin(1))',
]


def fingerprint_file(path):
    return compute_fingerprint(Dependency("", path, frozenset(["plugin"])))


def evaluate_source(path, source):
    """Returns the plugin's fingerprint, and its behaviour when the file is executed."""
    path.write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("math.tau", 6.0)
        namespace = {"__name__": "plugin_module"}
        exec(source, namespace)
        behaviour = namespace["plugin"](0.3), dict(vars(namespace["plugin"]))
    return fingerprint_file(path), behaviour


@pytest.mark.parametrize("addition", RESULT_CHANGING)
def test_edit_that_changes_the_result_changes_the_fingerprint(tmp_path, addition):
    before = evaluate_source(tmp_path / "plugin.py", SOURCE)
    after = evaluate_source(tmp_path / "plugin.py", SOURCE + addition)
    assert after[1] != before[1]
    assert after[0] != before[0]


@pytest.mark.parametrize("addition", UNRELATED)
def test_unrelated_addition_keeps_the_fingerprint(tmp_path, addition):
    path = tmp_path / "plugin.py"
    assert evaluate_source(path, SOURCE + addition) == evaluate_source(path, SOURCE)


@settings(max_examples=60)
@given(st.lists(st.sampled_from(RESULT_CHANGING + UNRELATED), min_size=1, max_size=4), st.data())
def test_equal_fingerprints_imply_equal_behaviour(tmp_path_factory, additions, data):
    path = tmp_path_factory.getbasetemp() / "random_plugin.py"
    edited = data.draw(st.permutations(additions))[data.draw(st.integers(0, 1)) :]
    first = evaluate_source(path, SOURCE + "\n".join(additions))
    second = evaluate_source(path, SOURCE + "\n".join(edited))
    assert first[0] != second[0] or first[1] == second[1]


@pytest.mark.parametrize(
    "source",
    [
        "from lab_helpers.weights import get_weight\ndef plugin(): return get_weight()",
        "from lab_helpers import get_weight\ndef plugin(): return get_weight()",
        "from lab_helpers import weights\ndef plugin(): return weights.get_weight()",
        "import lab_helpers.weights\ndef plugin(): return lab_helpers.weights.get_weight()",
        "def plugin():\n    import lab_helpers as lab\n    return lab.get_weight()",
    ],
)
def test_fingerprint_follows_imports_of_user_modules(tmp_path, monkeypatch, source):
    (tmp_path / "lab_helpers").mkdir()
    (tmp_path / "lab_helpers/__init__.py").write_text("from .weights import get_weight")
    (path := tmp_path / "plugin.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def evaluate(weight, addition=""):
        helper = f"WEIGHT = {weight}\ndef get_weight(): return WEIGHT\n{addition}"
        (tmp_path / "lab_helpers/weights.py").write_text(helper)
        importlib.invalidate_caches()
        fingerprint = fingerprint_file(path)
        assert runpy.run_path(path)["plugin"]() == weight
        assert fingerprint_file(path) == fingerprint
        del sys.modules["lab_helpers"], sys.modules["lab_helpers.weights"]
        return fingerprint

    assert evaluate(1) == evaluate(1, "def unrelated(): return 5") != evaluate(2)
