"""The manual's commands and Python, run page by page as they are written, and its links, flags and paths.

Commands in `sh` blocks are run. Those in `bash` blocks need what a test lacks, such as a hosted API or the reader's own
logs, so only their flags are checked.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
import time

import pytest
import typer

import replay
from replay.cli.main import app
from replay.sim.child import simulated_server
from tests.support import ROOT, cli, environment, need_ray, start_cli
from tools import reference

MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "traces/README.md")), *MANUAL]
COMMANDS = typer.main.get_command(app).commands
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
BASELINES = "http://(localhost|old|server):8000"
CANDIDATES = "http://(localhost:8001|new:8000)"


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks_in(page, language):
    return [text for kind, text in FENCED.findall(page.read_text()) if kind == language]


def commands_in(page, language="sh"):
    indented = re.findall(r"^    (.*)", FENCED.sub("", page.read_text()), re.M) if language == "sh" else []
    lines = "\n".join([*blocks_in(page, language), *indented]).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("replay ")]


@pytest.fixture(scope="module")
def here():
    """Puts what this machine has in place of the manual's servers, cluster and tokenizers.

    The second server is the quicker by far, so that no noise can trip a gate.
    """
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(simulated_server(step_ms=3, decode_ms=0))
        new = stack.enter_context(simulated_server(step_ms=0.5, decode_ms=0, prefill_ms=0))
        stand_ins = {
            BASELINES: old,
            CANDIDATES: new,
            "head:6379": "local",
            r"--port \d+": "--port 0",
            "(openai-community/)?gpt2|YOUR_MODEL|HuggingFaceTB/SmolLM2-135M-Instruct": "words",
            "(?<= -n )200": "24",
        }

        def here(text):
            for pattern, stand_in in stand_ins.items():
                text = re.sub(pattern, stand_in, text)
            assert set(re.findall(r"https?://[\w.:]+", text)) <= {old, new}
            return text

        yield here


@pytest.fixture(scope="module")
def earlier_work(here, tmp_path_factory):
    """The files that a page takes its reader to have."""
    folder = tmp_path_factory.mktemp("earlier")
    shutil.copytree(ROOT / "traces", folder / "traces")
    recipe = {"tokenizer": "words", "n": 24, "rate": 50, "traffic": [{"input_tokens": 40, "output_tokens": 8}]}
    trace = replay.compile_trace(recipe, folder / "chat.parquet")
    old, new = here("http://old:8000"), here("http://new:8000")
    for name, url in {"result": old, "before": old, "after": new, "runs/a/1": old, "runs/b/1": new}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        replay.run_trace(trace, folder / f"{name}.parquet", url=url)
    with start_cli("run", trace, "--url", old, "-o", "killed.parquet", "--speed", 0.01, cwd=folder) as run:
        journal = folder / "killed.parquet.journal"
        while run.poll() is None and not (journal.exists() and journal.stat().st_size):
            time.sleep(0.05)
        run.kill()
    return folder


def with_marks(page):
    """A sweep exits with an error if a starved server leaves a run without the TPOT that its SLO limits."""
    sweeps = any(line.startswith("replay sweep") for line in commands_in(page))
    return pytest.param(page, id=name_of(page), marks=[pytest.mark.timed] if sweeps else [])


@pytest.mark.slow
@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if commands_in(page)])
def test_a_pages_commands_work_in_order(page, here, earlier_work, tmp_path):
    ignored = ["chat.parquet"] if page.parent.name == "traces" else []  # that page makes it
    shutil.copytree(earlier_work, tmp_path, ignore=shutil.ignore_patterns(*ignored), dirs_exist_ok=True)
    for line in commands_in(page):
        _, *args = shlex.split(here(line), comments=True)
        if "--ray" in args:
            need_ray()
        if args[0] in ("sim", "record"):
            with start_cli(*args, cwd=tmp_path) as server:
                url = server.stdout.readline()
                server.terminate()
            assert url.startswith("http://") and server.returncode == 0
        else:
            cli(*args, cwd=tmp_path, timeout=600)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_commands_have_only_flags_that_exist(page):
    for line in commands_in(page) + commands_in(page, "bash"):
        _, name, *args = shlex.split(line, comments=True)
        if not name.startswith("-"):
            known = {flag for each in COMMANDS[name].params for flag in (*each.opts, *each.secondary_opts)}
            assert {arg.partition("=")[0] for arg in args if re.match("--?[a-z]", arg)} - known <= {"--help"}, line


def test_the_recipe_compiles(here, tmp_path):
    shutil.copy(ROOT / "traces/example_chats.jsonl", tmp_path)
    recipe, *_ = blocks_in(ROOT / "docs/recipes.md", "toml")
    (tmp_path / "recipe.toml").write_text(here(recipe))
    trace = replay.load(replay.compile_trace(tmp_path / "recipe.toml", tmp_path / "trace.parquet"))
    assert set(trace["tag"].to_pylist()) == {"chat", "summaries"}


@pytest.mark.slow
@pytest.mark.timed  # its gate is inconclusive if the client lags
def test_the_python_works_in_order(here, tmp_path):
    (tmp_path / "test_page.py").write_text(here("\n".join(blocks_in(ROOT / "docs/python.md", "python"))))
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--basetemp", "temp", "test_page.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_and_paths_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    for path in re.findall(r"\b(?:\w+/)+\w+\.(?:py|sh|toml|jsonl)\b", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "replay" / path).exists(), path
    for target in re.findall(r"`make ([a-z-]+)`", page.read_text()):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def test_every_flag_is_in_the_manual_and_every_page_in_the_readme():
    manual = " ".join(page.read_text() for page in PAGES)
    flags = [[*each.opts, *each.secondary_opts] for command in COMMANDS.values() for each in command.params]
    missing = [names for names in flags if names[0][0] == "-" and not any(name in manual for name in names)]
    assert len(flags) > 100 and not missing
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == ["index.md"]


@pytest.mark.parametrize("page", reference.TABLES)
def test_the_tables_that_come_from_the_code_are_current(page):
    assert (ROOT / "docs" / page).read_text() == reference.current_text(page), "Run: python tools/reference.py"


def test_the_example_of_a_plain_call_converts(tmp_path):
    (call,) = blocks_in(ROOT / "docs/logs.md", "json")
    (tmp_path / "calls.jsonl").write_text(call)
    recipe = {"tokenizer": "words", "traffic": [{"source": str(tmp_path / "calls.jsonl")}]}
    trace = replay.load(replay.compile_trace(recipe, tmp_path / "trace.parquet"))
    assert trace.select(["input_tokens", "output_tokens"]).to_pylist() == [{"input_tokens": 420, "output_tokens": 35}]
