"""Gives a revision's copy the data that git does not track, without the working tree's code or earlier outputs."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

from farm.model.paths import is_generated
from farm.model.plan import Plan
from farm.revisions.repository import Repository
from farm.util.errors import InputError
from farm.util.git import git

MAX_COPIED_BYTES = 256 << 20
"""Each trial gets its own copy of this much data, smallest files first, and links to the rest."""
MAX_FILES = 50_000
"""In a folder with more files than this, whole subfolders are linked."""

_SOURCE = re.compile(r".*\.(py|sh|ipynb|cu|cc|cpp|[chR]|jl|lua|js)")
_CODE = re.compile(rf"{_SOURCE.pattern}|.*\.(py[cdiowx]|so(\.\d+)*|dylib|[oa]|whl|egg|egg-link|jar)")
_BUILT = re.compile(r"build|dist|node_modules|site-packages|\.(tox|nox|eggs|idea|vscode|\w+_cache)|.*\.(egg|dist)-info")
_DATA = re.compile(r"(.*[-_.])?(data|datasets?|corpus|corpora)([-_.\d].*)?", re.IGNORECASE)
_INPUT_FOLDER = re.compile(
    r"(.*[-_.])?(tokeni[sz]e(d|rs?)|vocab|(pre)?processed|demos|demonstrations|features)([-_.\d].*)?"
    r"|pretrained([-_](models?|weights))?",
    re.IGNORECASE,
)
_OUTPUT_FOLDER = re.compile(
    r"(.*[-_.])?(out|outputs?|runs?|logs?|logdir|results?|saved?|saves|exps?|experiments?|snapshots?|work_?dirs?"
    r"|wandb|mlruns|multirun|tensorboard|tb)([-_.\d].*)?",
    re.IGNORECASE,
)
_CHECKPOINT = re.compile(
    r"(.*[-_.])?(checkpoints?|ckpts?)([-_.\d].*)?|events\.out\.tfevents.*"
    r"|(.*[-_])?(last|latest|best|resume|snapshot|optimizer)([-_].*)?\.(pt|pth|pth\.tar|pkl|safetensors)",
    re.IGNORECASE,
)
# Data sets use these names too.
_LIKE_A_CHECKPOINT = re.compile(
    r"(global_)?(step|epoch|iter)[-_=]?\d+.*|latest|(.*[-_])?state([-_].*)?\.(pt|pth|pth\.tar|pkl|safetensors)",
    re.IGNORECASE,
)
# torch.save writes through a link without Python's knowledge, so these files are not linked.
_SAVED_BY_TORCH = (".pt", ".pth")


class UntrackedData:
    """The files are listed once, and then placed in every trial's copy."""

    def __init__(self, repository: Repository, plan: Plan) -> None:
        self._root = repository.root
        self.left_out: list[Path] = []
        """The files and folders that were taken for the output of earlier runs."""
        stages = [stage for job in plan.jobs for stage in job.stages]
        written = [path for s in stages for path in (s.info.checkpoint, *s.info.outputs, *s.metrics) if path]
        self._written = [os.path.normpath(plan.folder.resolve() / path) for path in written]
        commands = [job.setup or "" for job in plan.jobs] + [text for s in stages for text in (s.run, *s.env.values())]
        self._tops = (*_untracked(self._root), *_beside(self._root, commands))
        self.asked_for: list[Path] = []
        """What looked like output, but is given because a good revision failed for lack of it."""
        self._empty_folders: set[Path] = set()
        self._list_files()

    def _list_files(self) -> None:
        self.left_out.clear()
        self._aliases: dict[Path, Path] = {}
        sizes: dict[Path, int] = {}
        self._linked: list[Path] = []
        for top in self._tops:
            files = list(islice(self._walk(top, frozenset()), MAX_FILES + 1))
            if len(files) > MAX_FILES:
                files = [each for each in top.iterdir() if self._is_data(each)]
                self._linked += filter(Path.is_dir, files)
            sizes |= {each: each.stat().st_size for each in files if each.is_file()}
        self._copied: list[Path] = []
        total = 0
        for file in sorted(sizes, key=sizes.__getitem__):
            total += sizes[file]
            may_be_saved = file.suffix in _SAVED_BY_TORCH and not self._in_data_folder(file)
            (self._copied if total <= MAX_COPIED_BYTES or may_be_saved else self._linked).append(file)

    def ask_for(self, path: Path) -> bool:
        """Takes a path that a good revision named as it crashed. Returns True if copies will now have more of it."""
        if not any(map(path.is_relative_to, self.left_out)) or not os.path.exists(path) or path in self.asked_for:
            return False
        # The revision may only have wanted to write there, and must not then find a file to resume from.
        if (folder := path if path.is_dir() else path.parent) not in self._empty_folders:
            self._empty_folders.add(folder)
            return True
        if any(self._is_declared_output(each) for each in (path, *path.parents)):
            return False
        self.asked_for.append(path)
        self._list_files()
        return True

    def _walk(self, path: Path, parents: frozenset[Path]) -> Iterator[Path]:
        with suppress(OSError, RuntimeError):
            real = path.resolve()
            if real in parents or self._root.is_relative_to(real) or not self._is_data(path):
                return
            if path.is_symlink() and real.is_relative_to(self._root):
                self._aliases[path] = real
            elif path.is_dir():
                for child in sorted(path.iterdir()):
                    yield from self._walk(child, parents | {real})
            elif os.access(path, os.R_OK):
                yield path

    def _in_data_folder(self, path: Path) -> bool:
        return any(map(_DATA.fullmatch, Path(os.path.relpath(path.parent, self._root)).parts))

    def _is_data(self, path: Path) -> bool:
        if self._is_code(path) or (path.is_dir() and (is_generated(path) or (path / "conda-meta").exists())):
            return False
        if path.name == ".git" or (_BUILT.fullmatch(path.name) and not self._in_data_folder(path)):
            return False
        if self._is_declared_output(path) or (self._looks_like_output(path) and not self._leads_to_input(path)):
            self.left_out.append(path)
            return False
        return True

    def _is_code(self, path: Path) -> bool:
        """Source files deep in a data folder are a data set of code, unless they make up a package."""
        is_sample = _SOURCE.fullmatch(path.name) and self._in_data_folder(path.parent)
        return is_code(path) and not (is_sample and not (path.parent / "__init__.py").exists())

    def _is_declared_output(self, path: Path) -> bool:
        return any(fnmatch(str(path), pattern) for pattern in self._written)

    def _looks_like_output(self, path: Path) -> bool:
        """The innermost name that says anything decides: `out/tokenized` is data, and `data/checkpoints` is not."""
        is_output = in_data = False
        reached = self._root
        for name in Path(os.path.relpath(path, self._root)).parts:
            reached = reached.parent if name == ".." else reached / name
            is_folder = reached != path or path.is_dir()
            may_be_data = in_data and not name.endswith(_SAVED_BY_TORCH)
            # Among outputs, a name such as `data_aug` is that of an experiment.
            words = re.split(r"[-_]", name) if is_output else [name]
            if self._was_asked_for(reached):
                is_output, in_data = False, True
            elif _CHECKPOINT.fullmatch(name) or (_LIKE_A_CHECKPOINT.fullmatch(name) and not may_be_data):
                # Part of one checkpoint, such as its tokenizer, would make a trainer try to resume from it.
                if re.search(r"\d", name) and not any(each.is_relative_to(reached) for each in self.asked_for):
                    return True
                is_output, in_data = True, False
            elif is_folder and all(_DATA.fullmatch(word) or _INPUT_FOLDER.fullmatch(word) for word in words):
                is_output, in_data = False, True
            elif is_folder and _OUTPUT_FOLDER.fullmatch(name) and not in_data:
                is_output = True
        return is_output

    def _was_asked_for(self, path: Path) -> bool:
        """One file stands for its like in the same folder, such as the other shards of a data set."""
        alike = (each for each in self.asked_for if (each.parent, each.suffix) == (path.parent, path.suffix))
        is_shard = any(map(Path.is_file, alike)) and path.is_file() and not _CHECKPOINT.fullmatch(path.name)
        return path in self.asked_for or (is_shard and path.suffix not in _SAVED_BY_TORCH)

    def _leads_to_input(self, path: Path) -> bool:
        if any(each.is_relative_to(path) for each in self.asked_for):
            return True
        with suppress(OSError):
            return any(each.is_dir() and not self._looks_like_output(each) for each in path.iterdir())
        return False

    def place(self, trial: Path) -> None:
        """Adds the data to a trial's folder. The revision's own files are never replaced."""
        for files, add in ((self._copied, shutil.copy2), (self._linked, os.symlink), (list(self._aliases), None)):
            for file in files:
                target = within(trial, file)
                # A tracked link may lead out of the copy, and a tracked file may stand where a folder is now.
                if not os.path.lexists(target) and target.parent.resolve().is_relative_to(trial):
                    with suppress(FileNotFoundError, FileExistsError, NotADirectoryError):
                        target.parent.mkdir(parents=True, exist_ok=True)
                        if add:
                            add(file, target)
                        else:
                            target.symlink_to(os.path.relpath(within(trial, self._aliases[file]), target.parent))
        for folder in self._empty_folders:
            if within(trial, folder).resolve().is_relative_to(trial):
                with suppress(FileExistsError, NotADirectoryError):
                    within(trial, folder).mkdir(parents=True, exist_ok=True)


def within(trial: Path, path: Path) -> Path:
    """A trial's folder repeats whole paths, so that `../data` leads to the same place as in the working tree."""
    return trial / path.relative_to(path.anchor)


def is_code(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file() and os.access(path, os.X_OK):
            with path.open("rb") as file:
                if file.read(4).startswith((b"#!", b"\x7fELF")):
                    return True
    return bool(_CODE.fullmatch(path.name)) and not path.is_dir()


def _untracked(root: Path) -> list[Path]:
    """Untracked and ignored files and folders, in submodules too."""
    paths = [root / name for name in git(root, "ls-files", "-z", "--others", "--directory").split("\0") if name]
    for entry in git(root, "ls-files", "-z", "--stage").split("\0"):
        if entry.startswith("160000") and ((submodule := root / entry.partition("\t")[2]) / ".git").exists():
            paths += _untracked(submodule)
    return paths


def _beside(root: Path, commands: list[str]) -> list[Path]:
    """The files and folders above the repository that its files or the suite's commands mention."""
    lines = list(commands)
    with suppress(InputError):
        lines += git(root, "grep", "-hIE", r"\.\.[/\"']|pardir|\.parent|dirname").splitlines()
    links = (entry.partition("\t")[2] for entry in git(root, "ls-files", "-sz").split("\0") if entry.startswith("12"))
    lines += [os.readlink(root / name) for name in links if (root / name).is_symlink()]
    text = "\n".join(lines)
    mentions = [(len(ups) // 3, name) for ups, name in re.findall(r"((?:\.\./)+)([\w.@+=-]+)", text)]
    mentions += [(1, name) for name in re.findall(r"[\"']([\w@+=-][\w.@+=-]*)[\"'/]", text)]
    with suppress(OSError):
        mentions += [(1, name) for name in os.listdir(root.parent) if name.lower() in ("data", "dataset", "datasets")]
    paths = {parent / name for ups, name in mentions if name.strip(".") for parent in root.parents[:ups]}
    return sorted(path for path in paths if os.path.exists(path) and not root.is_relative_to(path))
