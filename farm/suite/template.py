"""Fills in `${{ name }}` placeholders. In a command, the shell never splits a value or reads it as syntax."""

import re
from collections.abc import Mapping

PLACEHOLDER = re.compile(r"\$\{\{\s*(?!\s)('\$\{\{'|[^{}\s]+(?:\s+[^{}\s]+)*|)\s*\}\}")
LITERAL = "'${{'"
"""`${{ '${{' }}` stands for the three characters themselves."""
NODE_NAMES = ("job.dir", "stage.port", "stage.master_addr", "stage.gpus", "stage.nodes", "node.rank")
"""The placeholders whose values are known only once the stage has its nodes."""

_SHELL_SAFE = re.compile(r"[A-Za-z0-9_@%+:,./-]+")
_HEREDOC = re.compile(r"<<-?[ \t]*(?:(['\"])(.+?)\1|(\\?)([A-Za-z_][\w.-]*))")
_ENDS_IN_VARIABLE = re.compile(r"\$\w*\Z")
_REFERENCE = {"plain": '"${%s}"', '"': "${%s}", "'": "'\"${%s}\"'", "$'": "'\"${%s}\"$'", "heredoc": "${%s}"}


def literal(text: str) -> str:
    """Escapes text, so that rendering it gives the same text back."""
    return text.replace("${{", f"${{{{ {LITERAL} }}}}")


def render_text(text: str, values: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: _value(match[1], values), text)


def _value(name: str, values: Mapping[str, str]) -> str:
    return "${{" if name == LITERAL else values[name]


def render_command(command: str, values: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """Returns the bash script, and the environment variables that it needs.

    A value with any special character is passed in a variable, so the shell never reads it as syntax.
    """
    shell = _Quoting()
    script, variables, position = "", {}, 0
    for number, match in enumerate(PLACEHOLDER.finditer(command)):
        before, position = command[position : match.start()], match.end()
        shell.read(before)
        script += before
        value, context = _value(match[1], values), shell.context
        if context == "literal" or (_SHELL_SAFE.fullmatch(value) and not _ENDS_IN_VARIABLE.search(before)):
            script += value
        elif context != "#":
            variables[f"FARM_VALUE_{number}"] = value
            script += _REFERENCE[context] % f"FARM_VALUE_{number}"
        shell.read("_")
    return script + command[position:], variables


class _Quoting:
    """Tracks the kind of quoting at each point of a bash script, which decides how to refer to a variable there."""

    def __init__(self) -> None:
        self._contexts = ["plain"]
        """A stack of `plain`, a quote mark, `#`, `heredoc`, or `literal` for a heredoc that expands nothing."""
        self._heredocs: list[tuple[str, str]] = []
        self._line: list[str] = []
        """The tokens of the present line, so far."""

    @property
    def context(self) -> str:
        return "plain" if self._contexts[-1] == "`" else self._contexts[-1]

    def read(self, text: str) -> None:
        index = 0
        while index < len(text):
            taken = self._take(text, index)
            token = text[index : index + taken]
            if token.endswith("\n"):
                self._line.clear()
            else:
                self._line.append(token)
            index += taken

    def _take(self, text: str, index: int) -> int:
        """Reads the token at `index`, and returns its length."""
        character, inside = text[index], self._contexts[-1]
        if inside in ("heredoc", "literal"):
            if character == "\n" and "".join(self._line).strip() == self._heredocs[0][0]:
                self._contexts.pop()
                del self._heredocs[0]
                self._begin_heredoc()
        elif character == "\n" and inside in ("#", "plain"):
            if inside == "#":
                self._contexts.pop()
            self._begin_heredoc()
        elif character == "\\" and inside not in ("'", "#"):
            return 2
        elif inside != "plain" and character == inside[-1] and inside != "#":
            self._contexts.pop()
        elif inside in ("plain", "`", '"'):
            return self._take_syntax(text, index)
        return 1

    def _take_syntax(self, text: str, index: int) -> int:
        character = text[index]
        if text.startswith("$(", index):
            self._contexts.append("plain")
            return 2
        if character == "`":
            self._contexts.append("`")
        elif self._contexts[-1] == '"':
            pass
        elif text.startswith("$'", index):
            self._contexts.append("$'")
            return 2
        elif text.startswith("<<<", index):
            return 3
        elif heredoc := _HEREDOC.match(text, index):
            self._heredocs.append((heredoc[2] or heredoc[4], "literal" if heredoc[1] or heredoc[3] else "heredoc"))
            return len(heredoc[0])
        elif character in "'\"" or (character == "#" and "".join(self._line[-1:])[-1:] in " \t;"):
            self._contexts.append(character)
        elif character == "(":
            self._contexts.append("plain")
        elif character == ")" and len(self._contexts) > 1:
            self._contexts.pop()
        return 1

    def _begin_heredoc(self) -> None:
        if self._heredocs:
            self._contexts.append(self._heredocs[0][1])
