"""How plugins arrive, and what becomes of a faulty one."""

import sys
from pathlib import Path

import pytest

import clforget
from clforget import Metric, Strategy, UserError, hookimpl
from clforget.plugin_system.registry import Registry

STRATEGY = """
from clforget import Strategy, hookimpl, option

class Mine(Strategy):
    '''Does its own thing.'''
    name = {name!r}
    pace: int = option(3, "how fast")

@hookimpl
def register_strategies(register):
    register(Mine)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves what pip would: a module, and a package's entry point that names it."""
    monkeypatch.syspath_prepend(tmp_path)
    modules = []

    def write(package, code):
        modules.append(package)
        Path(f"{package}.py").write_text(code)
        (info := Path(f"{package}-1.2.dist-info")).mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[clforget]\nentry = {package}\n")

    yield write
    for module in modules:
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"after_tsak": hookimpl(lambda self: None)}, "Did you mean 'after_task'"),
        ({"after_task": lambda self: None}, "Mark it with @hookimpl"),
        ({"after_task": hookimpl(lambda self, tsk: None)}, "Did you mean 'task'"),
        ({"after_task": hookimpl(lambda self, task=None: None)}, "Remove its default"),
        ({"name": "ewc", "after_task": lambda self: None}, "Mark it with @hookimpl"),
        ({"name": "my-idea"}, "lower-case name"),
        ({"name": "train"}, "taken by the training settings"),
    ],
)
def test_a_silent_slip_is_reported_and_the_name_is_refused(members, message, caplog):
    mine = type("Mine", (Strategy,), {"name": "mine", **members})
    known = Registry([mine]).strategies
    assert "plugin Mine: " in caplog.text
    with pytest.raises(UserError, match=f"plugin Mine.*{message}"):
        known[mine.name]
    assert known["lora"].name == "lora"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("import no_such_module", "no_such_module"),
        ("raise SystemExit(3)", "SystemExit"),
        ("", "register_strategies"),
        (STRATEGY.format(name="mine").replace("strategies", "stratgies"), "Did you mean 'register_strategies'"),
        (STRATEGY.format(name="mine").replace("(Mine)", "(Mine())"), "not a subclass of Strategy"),
    ],
)
@pytest.mark.parametrize("installed", [False, True])
def test_a_broken_plugin_is_named_and_the_others_load(code, message, installed, install):
    install("sound", STRATEGY.format(name="sound"))
    install("faulty", code) if installed else Path("faulty.py").write_text(code)
    registry = Registry([] if installed else ["faulty.py"])
    (problem,) = registry.problems
    assert "faulty" in problem
    assert message in problem
    assert {"sound", "lora"} <= registry.strategies.keys()
    with pytest.raises(UserError, match=f"(?s)'mine'.*faulty.*{message}"):
        registry.strategies["mine"]


@pytest.mark.parametrize("origin", ["theirs 1.2", "theirs.py"])
def test_a_plugin_keeps_a_name_that_is_built_in_too(install, origin):
    code, files = STRATEGY.format(name="ewc"), [origin] * origin.endswith(".py")
    Path(origin).write_text(code) if files else install("theirs", code)
    registry = Registry(files)
    assert (registry.problems, registry.strategies.origins["ewc"]) == ([], origin)
    assert registry.strategies["ewc"]().pace == 3
    assert clforget.catalog(plugins=files)["strategies"]["ewc"]["origin"] == f"{origin}, in place of the built-in"


def test_objects_with_built_in_names_are_the_ones_that_run(scenario):
    class Free(clforget.Classification):
        def losses(self, logits, targets):
            return 0 * logits.sum(1)

    seen = []
    mine = type("Mine", (Strategy,), {"name": "lora", "after_update": hookimpl(lambda _, step: seen.append(step.loss))})
    plugins = [mine, Metric("accuracy", lambda targets, predictions: 0.125), Free("text-classification", "text")]
    tasks = [scenario["tasks"][0] | {"kind": "text-classification", "metrics": ["accuracy"]}]
    (run,) = clforget.run(scenario | {"tasks": tasks, "probes": []}, strategies=["lora"], plugins=plugins).runs
    assert (run.scores["first"][-1], {loss.item() for loss in seen}) == (0.125, {0})


def test_a_built_in_that_is_passed_stays_built_in():
    known = Registry([Registry().strategies["ewc"]]).strategies
    assert (known.origins["ewc"], known.replaced) == ("built in", set())


def test_two_plugins_cannot_share_a_name(install):
    install("aaa", STRATEGY.format(name="ewc"))
    install("bbb", STRATEGY.format(name="ewc").replace("3", "4"))
    registry = Registry()
    assert registry.problems == ["plugin entry (bbb 1.2): strategy ewc: the name is taken (aaa 1.2). Give it another."]
    assert registry.strategies["ewc"]().pace == 3
    with pytest.raises(UserError, match=r"taken \(aaa 1.2\)"):
        Registry([type("Mine", (Strategy,), {"name": "ewc"})]).strategies["ewc"]


def test_a_package_may_also_be_passed_by_its_file(install):
    install("mine", STRATEGY.format(name="mine"))
    assert Registry(["mine.py"]).problems == []


def test_a_subclasss_default_that_would_be_ignored_is_refused():
    strong = type("Strong", (Registry().strategies["ewc"],), {"name": "strong", "strength": 5.0})
    assert "its value for strength would be ignored" in Registry([strong]).problems[0]


def test_a_missing_file_is_an_error():
    with pytest.raises(UserError, match="plugin mine.py: there is no such Python file"):
        Registry(["mine.py"])


def test_list_shows_options_defaults_and_origin_and_warns_of_the_broken(cli, install):
    install("packaged", STRATEGY.format(name="theirs"))
    install("faulty", "1 / 0")
    Path("file.py").write_text(STRATEGY.format(name="mine"))
    done = cli("list", "--plugin", "file.py")
    lines = [" ".join(line.split()) for line in done.out.splitlines()]
    assert {"theirs Does its own thing. packaged 1.2", "mine Does its own thing. file.py", "pace=3 how fast"} <= {
        *lines
    }
    assert any(line.startswith("vefa ") and line.endswith("built in") for line in lines)
    assert done.status == 0
    assert done.err == "warning: plugin entry (faulty 1.2): ZeroDivisionError: division by zero\n"


def test_an_object_is_listed_as_from_python():
    listed = clforget.catalog(plugins=[Metric("half", lambda targets, predictions: 0.5, "always a half")])
    assert listed["metrics"]["half"] == {"description": "always a half", "origin": "Python"}
