"""The commands of Podman, Docker and Apptainer, and the choice among them."""

import csv
import hashlib
import io
import json
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from farm.model.paths import slug
from farm.util.errors import FarmError
from farm.util.masking import shorten

ENGINE_VARIABLE = "FARM_CONTAINER_ENGINE"
_ANSWER_SECONDS = 120


class Image(NamedTuple):
    reference: str
    """What the engine is told to run. Unlike a tag, it cannot come to mean another image."""
    digest: str


class Mount(NamedTuple):
    target: Path
    source: Path
    read_only: bool = False

    def option(self) -> str:
        """All three engines read this as a row of CSV, so a path may hold commas and colons."""
        fields = ["type=bind", f"source={self.source}", f"destination={self.target}", *["ro"] * self.read_only]
        csv.writer(row := io.StringIO()).writerow(fields)
        return "--mount=" + row.getvalue().removesuffix("\r\n")


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    name: str
    image: str
    variable: str
    """One NAME=VALUE, which the container's first process must start with."""
    mounts: Sequence[Mount]
    gpus: bool
    read_only: bool
    options: Sequence[str]
    """The node's own additions to the command."""
    bash_arguments: Sequence[str]


def last_line(text: str) -> str:
    # Docker ends its errors with a pointer to its help.
    lines = [line.strip() for line in text.splitlines() if line.strip() and "--help'" not in line]
    return shorten(lines[-1], 400) if lines else "it gave no reason"


@dataclass
class Podman:
    program: str
    env: dict[str, str]
    folder: Path
    """Where a relative path to an image starts."""
    cache: Path
    name = "podman"

    def ask(self, *arguments: str) -> "subprocess.CompletedProcess[str]":
        try:
            return subprocess.run(
                [self.program, *arguments],
                env=self.env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_ANSWER_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return subprocess.CompletedProcess(arguments, 1, "", str(error))

    def refusal(self, image: str) -> str:
        """Why this engine cannot run the image, or an empty string."""
        is_apptainers = image.endswith(".sif") or "://" in image.removeprefix("docker://")
        return "only Apptainer runs such an image" if is_apptainers else ""

    def find(self, image: str) -> Image | None:
        """Returns None if the node does not have the image."""
        answer = self.ask("image", "inspect", image.removeprefix("docker://"))
        if answer.returncode:
            return None
        facts = json.loads(answer.stdout)[0]
        # Docker knows no digest for an image that never was in a registry.
        digest = facts.get("Digest") or min(facts.get("RepoDigests") or [facts["Id"]])
        return Image(facts["Id"], digest.rpartition("@")[2])

    def pull(self, image: str) -> list[list[str]]:
        return [[self.program, "pull", image.removeprefix("docker://")]]

    def run(self, spec: ContainerSpec) -> list[str]:
        # The ranks meet through the node's network and shared memory, and the runner knows them by their process ids.
        words = [self.program, "run", "--rm", f"--name={spec.name}", "--network=host", "--ipc=host", "--pid=host"]
        # SELinux would refuse the mounted folders, and a trainer's threads count toward the limit on processes.
        words += ["--security-opt=label=disable", "--pids-limit=-1", "--no-healthcheck", f"--env={spec.variable}"]
        words += [*self._user(), *self._gpus() * spec.gpus, *["--read-only"] * spec.read_only]
        words += [mount.option() for mount in spec.mounts]
        return [*words, *spec.options, "--entrypoint=bash", spec.image, *spec.bash_arguments]

    def remove(self, name: str) -> list[str]:
        """The arguments that remove a container, if it needs any."""
        return ["rm", "--force", name]

    def _user(self) -> list[str]:
        # Podman's root is whoever runs it.
        return ["--user=0:0"]

    def _gpus(self) -> list[str]:
        return ["--device=nvidia.com/gpu=all"]


class Docker(Podman):
    name = "docker"
    _is_rootless = False

    def refusal(self, image: str) -> str:
        if reason := super().refusal(image):
            return reason
        # Many machines have the client, and no daemon that this user may reach.
        answer = self.ask("info", "--format={{.SecurityOptions}}")
        self._is_rootless = "rootless" in answer.stdout
        return last_line(answer.stderr) if answer.returncode else ""

    def _user(self) -> list[str]:
        if self._is_rootless:
            return super()._user()
        return [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in os.getgroups())]

    def _gpus(self) -> list[str]:
        return ["--gpus=all"]


class Apptainer(Podman):
    name = "apptainer"

    def refusal(self, image: str) -> str:
        return ""

    def _file(self, image: str) -> Path:
        is_file = image.endswith(".sif") and "://" not in image
        return self.folder / os.path.expanduser(image) if is_file else self.cache / f"{slug(image)}.sif"

    def find(self, image: str) -> Image | None:
        file, digest = self._file(image), hashlib.sha256()
        if not file.is_file():
            if file.parent != self.cache:
                raise FarmError(f"this node has no image file {file}")
            return None
        with file.open("rb") as opened:
            while chunk := opened.read(1 << 20):
                digest.update(chunk)
        return Image(str(file), f"sha256:{digest.hexdigest()}")

    def pull(self, image: str) -> list[list[str]]:
        self.cache.mkdir(parents=True, exist_ok=True)
        file, uri = self._file(image), image if "://" in image else f"docker://{image}"
        # A pull that is cut short must not leave what looks like the image.
        partial = f"{file}.{os.getpid()}"
        return [[self.program, "pull", "--force", partial, uri], ["mv", partial, str(file)]]

    def run(self, spec: ContainerSpec) -> list[str]:
        words = [self.program, "exec", "--cleanenv", "--no-mount=home,tmp,cwd", "--pwd=/", f"--env={spec.variable}"]
        words += [*["--nv"] * spec.gpus, *(mount.option() for mount in spec.mounts)]
        return [*words, *spec.options, spec.image, "bash", *spec.bash_arguments]

    def remove(self, name: str) -> list[str]:
        return []


def choose_engine(image: str, env: dict[str, str], settings: Mapping[str, str], folder: Path, cache: Path) -> Podman:
    """The first engine on the node that can run the image, unless the node's `settings` name one."""
    kinds = {kind.name: kind for kind in (Podman, Docker, Apptainer)}
    if (wanted := settings.get(ENGINE_VARIABLE)) and wanted not in kinds:
        raise FarmError(f"{ENGINE_VARIABLE} must be podman, docker or apptainer, not {wanted!r}")
    reasons = []
    for name in [wanted] if wanted else kinds:
        program = shutil.which(name, path=env.get("PATH", os.defpath))
        engine = kinds[name](program or name, env, folder, cache)
        if not (reason := engine.refusal(image) if program else "not installed"):
            return engine
        reasons.append(f"{name}: {reason}")
    raise FarmError(f"no container engine on this node can run {image} ({'; '.join(reasons)})")
